# DINO's protocol for a ViT-B: the last class token beside the mean of the patch tokens.
defaults: [dino]
probe: {features: class_token_and_mean_patch, last_blocks: 1}
