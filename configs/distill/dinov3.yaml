# Teach a small network DINOv3's features of your own images. Give data.train_path. The teacher's
# weights are gated: accept their licence on the Hugging Face Hub and log in, or name your copy.
defaults: [dinov2]
name: distill-dinov3
method_kwargs: {teacher: facebook/dinov3-vits16-pretrain-lvd1689m}
