# What the papers' protocols share. Give pretrained_feature_extractor, data.train_path and
# data.val_path.
defaults: [../_views/plain]
pretrained_feature_extractor: null
data: {fit: center}
backbone: {network: paper}
probe: {init_std: 0.01, holdout_fraction: 0, balance_classes: false}
optimizer: {weight_decay: 0}
scheduler: {name: warmup_cosine, warmup_epochs: 0, warmup_start_lr: 0}
