"""The input path: sources, the keyed order of samples, augmentation and loading."""

from solo.data.decode.decoder import read_image
from solo.data.standalone import pretrain_batches

__all__ = ["pretrain_batches", "read_image"]
