# solo-learn's protocol for a ViT from MAE. Give pretrained_feature_extractor=RUN.
defaults: [../_views/plain]
pretrained_feature_extractor: null
data: {fit: center}
probe: {holdout_fraction: 0, balance_classes: false}
finetune: true
backbone: {kwargs: {drop_path_rate: 0.1}}
optimizer: {name: adamw, global_batch_size: 512, lr: 5e-4, weight_decay: 0.05, layer_decay: 0.75}
scheduler: {warmup_epochs: 10, warmup_start_lr: 0}
label_smoothing: 0.1
mixup: 0.8
cutmix: 1.0
max_epochs: 100
