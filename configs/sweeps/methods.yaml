# Every method with its own defaults and one small budget. docs/results.md has the table.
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
