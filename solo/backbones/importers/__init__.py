"""Other projects' weights, read into a backbone spec and tensors under timm's names.

An importer is one file with the two functions of `Importer`, and one line in a table below.
`moco.py` is the one to copy for a new checkpoint layout.
"""

from pathlib import Path
from typing import Any, Protocol

from solo.backbones.importers import (
    any_prefix,
    dino,
    ijepa,
    lightly,
    moco,
    solo_learn,
    timm_folder,
    transformers_folder,
    vissl,
)
from solo.backbones.spec import Hints, Stored
from solo.errors import DataError

__all__ = ["CHECKPOINTS", "FOLDERS", "Importer", "import_checkpoint", "import_folder"]


class Importer(Protocol):
    """`content` is what a checkpoint file holds, or a folder's config.json."""

    def accepts(self, path: Path, content: Any, hints: Hints, /) -> bool:
        """Whether this is the importer's layout."""

    def imported(self, path: Path, content: Any, hints: Hints, /) -> Stored:
        """The backbone. Raises a DataError that names the file if it cannot be read."""


# The first importer that accepts a file gets it, so the general one comes last.
CHECKPOINTS: tuple[Importer, ...] = (
    solo_learn,
    dino,
    moco,
    lightly,
    ijepa,
    vissl,
    any_prefix,
)
FOLDERS: tuple[Importer, ...] = (
    timm_folder,
    transformers_folder,
)
_NO_HINTS = Hints()


def import_checkpoint(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    for importer in CHECKPOINTS:
        if importer.accepts(path, checkpoint, hints):
            return importer.imported(path, checkpoint, hints)
    raise DataError(
        f"{path} holds a {type(checkpoint).__name__}, not named tensors. Save the network with "
        "torch.save(net.state_dict(), path)."
    )


def import_folder(folder: Path, config: dict[str, Any], hints: Hints = _NO_HINTS) -> Stored:
    for importer in FOLDERS:
        if importer.accepts(folder, config, hints):
            try:
                return importer.imported(folder, config, hints)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise DataError(
                    f"The weights in {folder} do not fit its config.json: {error!r}."
                ) from error
    raise DataError(
        f"{folder / 'config.json'} is neither timm's nor transformers': it has no `architecture` "
        "and no `model_type`. Give the file of weights itself."
    )
