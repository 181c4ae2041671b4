"""Reading checkpoints safely: only tensors and plain values, and only from a whole file."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from solo.errors import DataError
from solo.files import check_version

FORMAT_VERSION = 1


class DamagedCheckpoint(DataError):
    """The file is cut short, or its bytes are not the ones that were written."""


class _Inert:
    """Stands in for whatever else a file names, such as a scheduler's `functools.partial`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _mapping(*_: Any) -> dict[Any, Any]:
    return {}


def read_checkpoint(path: Path) -> dict[str, Any]:
    """One of ours."""
    content = read_tensors(path)
    check_version(content, path, FORMAT_VERSION)
    return content


def read_tensors(path: Path) -> Any:
    """Anyone's. Nothing that the file names is imported or called."""
    try:
        with zipfile.ZipFile(path) as archive:
            flawed = archive.testzip()  # torch.load does not compare the checksums
        if flawed:
            raise zipfile.BadZipFile(f"wrong checksum for {flawed}")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [
            (_mapping if name.endswith(".defaultdict") else _Inert, name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{path} holds Python objects other than tensors, and solo does not unpickle those."
        ) from error
    except PermissionError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damage can surface as nearly any kind of error
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint ({error}).") from error
