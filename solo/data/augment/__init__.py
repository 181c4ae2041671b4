"""Augmentation: random parameters, and the CPU and device kernels that apply them."""
