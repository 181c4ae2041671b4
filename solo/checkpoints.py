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


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            flawed = archive.testzip()  # torch.load does not compare the checksums
        if flawed:
            raise zipfile.BadZipFile(f"wrong checksum for {flawed}")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{path} holds Python objects other than tensors, and solo does not unpickle those."
        ) from error
    except PermissionError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damage can surface as nearly any kind of error
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint ({error}).") from error
    check_version(content, path, FORMAT_VERSION)
    return content
