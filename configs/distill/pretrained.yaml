# Teach DINOv2's features of your own images to a small network that starts from released weights.
# Give data.train_path. Any other MODEL can be the student, as backbone.weights.
name: distill-pretrained
method: distill
method_kwargs: {teacher: facebook/dinov2-small}
backbone:
  weights: timm/resnet18.a1_in1k
  freeze_batchnorm: false  # the student is retrained to give other features, at a high rate
optimizer: {global_batch_size: 32, lr: 3e-3, lr_scaling: sqrt}
max_epochs: 10
