# Linear evaluation of what the quickstart recipe trained.
name: quickstart-linear
pretrained_feature_extractor: null
data: {dataset: sample}
precompute: true
optimizer: {global_batch_size: 128}
check_val_every_n_epoch: 5
