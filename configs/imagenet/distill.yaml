# A ResNet-50 from DINOv2. No paper has this setting; the rest is the method's defaults.
defaults: [_base]
method: distill
optimizer: {global_batch_size: 1024}
