# Teach a small network DINOv2's features of your own images. Give data.train_path.
name: distill-dinov2
method: distill
method_kwargs: {teacher: facebook/dinov2-small}
backbone: {name: resnet18}
optimizer: {global_batch_size: 128}
max_epochs: 100
