"""Collections of images: each is a length and, at each position, an image and a label."""
