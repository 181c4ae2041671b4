"""The backbone that a config asks for."""

from dataclasses import replace
from typing import Literal

from torch import nn

from solo.backbones.build import ALIASES, build_backbone, check_name, is_resnet, timm_arguments
from solo.backbones.spec import BackboneSpec, crop_share
from solo.backbones.store import Weights, load_weights, read_model
from solo.config import Config
from solo.config.auto import SMALL_SIDE
from solo.config.fields import AUTO, known
from solo.errors import ConfigError


def read_configured(cfg: Config) -> tuple[BackboneSpec, Weights]:
    return read_model(known(cfg.backbone.weights), cfg.pretrain_method, cfg.backbone.kwargs)


def spec_for(cfg: Config) -> BackboneSpec:
    """From a config whose views and normalisation have been resolved."""
    asked, size = cfg.backbone, known(cfg.augmentations[0].crop_size)
    mean, std = known(cfg.data.mean), known(cfg.data.std)
    crop_pct = crop_share(size)
    if not asked.weights:
        check_name(asked.name)
        small = size <= SMALL_SIDE and is_resnet(asked.name)
        stem: Literal["standard", "cifar", "cifar_padded"] = "cifar" if small else "standard"
        stem = stem if asked.stem == AUTO else asked.stem
        return BackboneSpec(asked.name, dict(asked.kwargs), stem, size, crop_pct, mean, std)

    stored, _ = read_configured(cfg)
    for key, ours, theirs in (
        ("name", asked.name, stored.architecture),
        ("stem", asked.stem, stored.stem),
    ):
        if ours != AUTO and ALIASES.get(ours, ours) != ALIASES.get(theirs, theirs):
            raise ConfigError(
                f"backbone.{key} is {ours}, but {asked.weights} holds {theirs}. Leave the key "
                "out: the weights say what they are."
            )
    kwargs = {**stored.kwargs, **asked.kwargs}
    if size != stored.input_size and "img_size" in timm_arguments(stored)[1]:
        kwargs.setdefault("img_size", stored.input_size)  # its position embeddings have that size
    return replace(stored, kwargs=kwargs, input_size=size, crop_pct=crop_pct, mean=mean, std=std)


def backbone_for(cfg: Config, spec: BackboneSpec) -> nn.Module:
    net = build_backbone(spec)
    if cfg.backbone.weights:
        load_weights(net, read_configured(cfg)[1], cfg.backbone.weights)
    return net
