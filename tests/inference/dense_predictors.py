"""Predictors of masks and boxes with random heads, whose answers vary across an image."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import solo
from solo import rng
from solo.backbones.levels import find_levels
from solo.backbones.store import read_model
from solo.inference.dense import DenseNetwork, DenseSpec
from solo.inference.predictor import Outputs, Predictor, save_predictor
from solo.nn.detector import Detector
from solo.nn.mask_decoder import MaskDecoder
from tests.support import photo, saved_backbone

NAMES = ["ant", "-bee", "cat"]
CORNERS = ["xmin", "ymin", "xmax", "ymax"]
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
SHAPES = [(32, 32), (75, 130), (101, 50), (9, 11), (12, 70), (1, 1)]


def dense_predictor(task, folder="run", vit=False, channels=3, scale=1.0, fed=None, **outputs):
    """It takes 32 px. `fed` changes the backbone's spec."""
    name, kwargs = ("vit_tiny", VIT) if vit else ("small_cnn", {})
    model = saved_backbone(f"{folder}-backbone", name, 32, channels, **kwargs)
    backbone = solo.load_backbone(model)
    strides = (Detector if task == "detection" else MaskDecoder).strides
    layers = [level.layer for level in find_levels(backbone, channels, (32, 32), strides)]
    spec = DenseSpec(layers, 64, convs=1, max_boxes=12, scale=scale)
    with rng.seeded("head"), torch.no_grad():
        network = DenseNetwork(backbone, task, spec, (channels, 32, 32), len(NAMES)).eval()
        if task == "detection":
            network.head.fcos.classification_head.cls_logits.weight.normal_(std=0.15)
            network.head.fcos.regression_head.bbox_reg.weight.normal_(std=0.03)
        else:
            network.head.logits.bias -= network(torch.randn(4, channels, 32, 32)).mean((0, 2, 3))
    usual = {"threshold": 0.2} if task == "detection" else {"mask_values": [[7], [0], [200]]}
    described = Outputs(
        task, NAMES, input_shape=[32, 32], fit="whole", resizer="pillow", dense=spec
    )
    stored = read_model(model)
    stored = stored._replace(spec=replace(stored.spec, **fed or {}))
    predictor = Predictor(None, replace(described, **usual | outputs), network=network)
    save_predictor(Path(folder), stored, predictor)
    return str(folder), network


def write_pictures(shapes=SHAPES):
    """The pixels of pictures/0.png and so on."""
    Path("pictures").mkdir()
    pictures = [photo(*shape, seed) for seed, shape in enumerate(shapes)]
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(f"pictures/{number}.png")
    return pictures


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def numbers(rows, columns):
    return np.array([[float(row[c]) for c in columns] for row in rows]).reshape(-1, len(columns))
