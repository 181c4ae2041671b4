# Every method with its own defaults and one small budget. docs/reference/results.md has the table.
overrides:
  data.dataset: cifar10
  backbone.name: small_cnn
  max_steps: 600
  optimizer.global_batch_size: 128
  knn_eval.enabled: true
  val_check_interval: 600
points:
  - {method: simclr}
  - {method: byol}
  - {method: dino}
  - {method: barlow_twins}
  - {method: deepclusterv2}
  - {method: mocov2plus}
  - {method: mocov3}
  - {method: nnbyol}
  - {method: nnclr}
  - {method: nnsiam}
  - {method: ressl}
  - {method: simsiam}
  - {method: supcon}
  - {method: swav}
  - {method: vibcreg}
  - {method: vicreg}
  - {method: wmse}
  - {method: all4one}
  - {method: adapt}
  - {method: lejepa}
  - {method: distill}
  - {method: dcl}
  - {method: densecl}
  - {method: detcon}
  - {method: directclr}
  - {method: fastsiam}
  - {method: frossl}
  - {method: mmcr}
  - {method: smog}
  - {method: tico}
  - {method: vicregl}
  - {method: visreg}
  - method: mae
    backbone: &vit {name: vit_tiny, kwargs: {embed_dim: 96, depth: 4}}
    method_kwargs: {decoder_embed_dim: 64, decoder_depth: 1, decoder_num_heads: 2}
  - method: ijepa
    backbone: *vit
    method_kwargs: {predictor_dim: 64, predictor_depth: 1, predictor_num_heads: 2}
  - method: pixio
    backbone: *vit
    method_kwargs: {decoder_embed_dim: 64, decoder_depth: 2, decoder_num_heads: 2}
  # These run far more patches through the network, so theirs is smaller.
  - {method: ibot, backbone: &smaller {name: vit_tiny, kwargs: {embed_dim: 64, depth: 2, num_heads: 2}}}
  - {method: simmim, backbone: *smaller}
  - {method: aim, backbone: *smaller, method_kwargs: {decoder_embed_dim: 64, decoder_depth: 1}}
  - method: capi
    backbone: *smaller
    method_kwargs: {predictor_dim: 64, predictor_depth: 1, predictor_num_heads: 2}
  - {method: dinov2, backbone: *smaller}
  - {method: dinov3, backbone: *smaller}
  - {method: msn, backbone: *smaller}
  - {method: pmsn, backbone: *smaller}
