# solo-learn's protocol. Give pretrained_feature_extractor=RUN.
pretrained_feature_extractor: null
augmentations: [{rrc: {crop_min_scale: 0.08}, horizontal_flip: {prob: 0.5}}]
optimizer: {name: sgd, global_batch_size: 256, lr: 0.1, weight_decay: 0}
scheduler: {name: step, lr_decay_steps: [60, 80]}
max_epochs: 100
