# solo-learn's 400-epoch setting.
defaults: [_base, ../_methods/mae, ../_views/plain]
backbone: {name: vit_base}
optimizer: {global_batch_size: 128, scale_classifier_lr: true}
scheduler: {warmup_start_lr: 0}
max_epochs: 400
