"""Models on the Hugging Face Hub, by name."""

import functools
import os
import re
from pathlib import Path

import huggingface_hub
import timm
from huggingface_hub import errors

from solo.backbones.published import WEIGHTS
from solo.errors import DataError

_NAME = re.compile(r"(hf[-_]hub:)?(\w[\w.-]*)/(\w[\w.-]*(?:@[\w.-]+)?)", re.ASCII)
_FILES = (".ckpt", ".pt", ".pth", ".tar", ".bin", ".safetensors", ".onnx", ".pkl")


def repository(text: str) -> str | None:
    """OWNER/NAME, unless `text` looks like a mistyped path."""
    if text.endswith(_FILES):
        return None
    if found := _NAME.fullmatch(text):
        return f"{found[2]}/{found[3]}" if found[1] or not os.path.isdir(found[2]) else None
    if re.fullmatch(r"\w+(\.\w+)?", text) and timm.is_model(text):
        return f"timm/{text}" if "." in text else f"timm/{text}.{_default_tag(text)}"
    return None


def _default_tag(name: str) -> str:
    return getattr(timm.get_pretrained_cfg(name), "tag", None) or "untrained"


@functools.cache
def download(name: str) -> Path:
    """The folder, in the Hub client's cache, that has the model's description and weights."""
    repo, _, revision = name.partition("@")

    def fetch(file: str) -> str | None:
        try:
            return huggingface_hub.hf_hub_download(repo, file, revision=revision or None)
        except errors.EntryNotFoundError:
            if file == "config.json":
                raise
            return None

    try:
        config = Path(str(fetch("config.json")))
        if '"model_type"' in config.read_text("utf-8", "replace"):
            fetch("preprocessor_config.json")
        any(map(fetch, WEIGHTS))
    except Exception as error:  # the client passes on its HTTP library's errors too
        raise DataError(
            f"There is no file or folder {name}, and the Hugging Face Hub did not give a model of "
            f"that name: {str(error).splitlines()[0]}"
        ) from error
    return config.parent
