# solo-learn's 100-epoch setting. MoCo v2 with a symmetric loss has no code by MoCo's authors.
defaults: [_base, ../_methods/mocov2plus, ../_views/weak]
method_kwargs: {queue_size: 65536}
optimizer: {global_batch_size: 128, classifier_lr: 0.4, scale_classifier_lr: true, weight_decay: 3e-5}
scheduler: {warmup_includes_peak: true}
