# Linear evaluation of what the quickstart recipe trained.
name: quickstart-linear
pretrained_feature_extractor: null
data: {dataset: sample}
augmentations: [{rrc: {enabled: false}, horizontal_flip: {prob: 0.5}}]
optimizer: {global_batch_size: 128, lr: 0.1}
max_steps: 230
check_val_every_n_epoch: 5
