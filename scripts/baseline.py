"""The usual Pillow and torchvision pipeline, with the augmentations of a solo config."""

import random
from collections.abc import Callable

import torch
from PIL import Image, ImageFilter
from torchvision import transforms as T

from solo.config import Config
from solo.config.fields import known
from solo.config.schema import View


def _transform(view: View, cfg: Config) -> Callable[[Image.Image], torch.Tensor]:
    jitter, blur = view.color_jitter, view.gaussian_blur

    def blurred(image: Image.Image) -> Image.Image:
        sigma = random.uniform(blur.min_sigma, known(blur.max_sigma))
        return image.filter(ImageFilter.GaussianBlur(sigma))

    scale = view.rrc.crop_min_scale, view.rrc.crop_max_scale
    colours = T.ColorJitter(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
    optional = [
        (jitter.prob, T.RandomApply([colours], jitter.prob)),
        (view.grayscale.prob, T.RandomGrayscale(view.grayscale.prob)),
        (blur.prob, T.RandomApply([blurred], blur.prob)),
        (view.solarization.prob, T.RandomSolarize(128, view.solarization.prob)),
        (view.equalization.prob, T.RandomEqualize(view.equalization.prob)),
        (view.horizontal_flip.prob, T.RandomHorizontalFlip(view.horizontal_flip.prob)),
    ]
    crop = T.RandomResizedCrop(view.crop_size, scale, interpolation=T.InterpolationMode.BICUBIC)
    finish = T.ToTensor(), T.Normalize(cfg.data.mean, cfg.data.std)
    return T.Compose([crop, *(step for prob, step in optional if prob), *finish])


def view_maker(cfg: Config) -> Callable[[Image.Image], list[torch.Tensor]]:
    each = [_transform(view, cfg) for view in cfg.augmentations for _ in range(view.num_crops)]
    return lambda image: [transform(image) for transform in each]
