"""`solo pack`: any collection as WebDataset shards with an index."""

import io
import json
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tqdm import tqdm

from solo import files
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.skipping import Skipped, too_many, write_list
from solo.data.sources import packs
from solo.data.sources.base import Source
from solo.data.sources.locate import open_images
from solo.errors import SoloError, log
from solo.files import Place, Places
from solo.machine import usable_cores


def pack(
    images: Places,
    out: Place,
    size: int | None = None,
    shard_size: int = 2000,
    workers: int | None = None,
) -> Path:
    """Write `images` into the folder `out`, or finish doing so. Unreadable images are left out.

    Args:
        size: shrink images whose shorter side is longer than this. Others are copied unchanged.
        shard_size: images in a shard.
        workers: shards that are written at a time; by default, one for each core.
    """
    for name, value in (("size", size), ("shard_size", shard_size), ("workers", workers)):
        if value is not None and value < 1:
            raise SoloError(f"{name} must be at least 1, not {value}.")
    source, folder = open_images(images, "IMAGES", in_order=True), Path(out)
    shards = -(-len(source) // shard_size)
    settings = {"format_version": packs.FORMAT_VERSION, "shards": shards, "shard_size": shard_size}
    _claim(
        folder, settings | {"size": size, "source": source.fingerprint(), "classes": source.classes}
    )
    stop, skipped = threading.Event(), Skipped()
    with tqdm(total=len(source), unit="image", disable=None) as bar:

        def write(number: int) -> Skipped:
            indexes = range(number * shard_size, min((number + 1) * shard_size, len(source)))
            left_out = _write_shard(source, indexes, packs.shard_paths(folder, number), size, stop)
            bar.update(len(indexes))
            return left_out

        with ThreadPoolExecutor(workers or usable_cores()) as pool:
            try:
                for left_out in pool.map(write, range(shards)):
                    skipped |= left_out
            finally:
                stop.set()
    if len(skipped) == len(source):
        raise too_many(skipped, "None of the images can be read.")
    if skipped:
        write_list(folder / "skipped_images.csv", skipped)
        log.warning(
            "%d unreadable images were left out: see %s.",
            len(skipped),
            folder / "skipped_images.csv",
        )
    return folder


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    manifest = folder / packs.MANIFEST
    if manifest.exists():
        if files.read_json(manifest, packs.FORMAT_VERSION) != settings:
            raise SoloError(
                f"{folder} holds a pack of other images or settings. Choose another --out."
            )
    elif folder.is_file() or (folder.is_dir() and any(folder.glob("[!.]*"))):
        raise SoloError(f"{folder} is not empty. Choose another --out.")
    else:
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        files.write_json(manifest, settings)


def _write_shard(
    source: Source,
    indexes: range,
    paths: tuple[Path, Path],
    size: int | None,
    stop: threading.Event,
) -> Skipped:
    shard, index_path = paths
    if shard.exists() and index_path.exists():
        done = files.read_json(index_path, packs.FORMAT_VERSION)
        if done["bytes"] == shard.stat().st_size:
            return done["skipped"]
    index: dict[str, Any] = {"names": [], "places": [], "classes": [], "skipped": {}}
    with files.atomic_write(shard) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for position in indexes:
            if stop.is_set():
                raise SoloError("Packing was stopped.")
            try:
                content, extension = _encoded(source, position, size)
            except UnreadableImage as error:
                index["skipped"][error.name] = error.reason
                continue
            key, label = f"{position:09}", source.label(position)
            index["names"].append(f"{key}.{extension}")
            index["places"].append((_add(archive, f"{key}.{extension}", content), len(content)))
            index["classes"].append(source.classes[label] if label >= 0 else "")
            if label >= 0:
                _add(archive, f"{key}.cls", str(label).encode())
            _add(archive, f"{key}.json", json.dumps({"source": source.name(position)}).encode())
    index |= {"format_version": packs.FORMAT_VERSION, "bytes": shard.stat().st_size}
    files.write_text(index_path, json.dumps(index))
    return index["skipped"]


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> int:
    """Returns the content's offset."""
    info = tarfile.TarInfo(name)
    info.size = len(content)
    start = archive.offset + tarfile.BLOCKSIZE
    archive.addfile(info, io.BytesIO(content))
    return start


def _encoded(source: Source, position: int, size: int | None) -> tuple[bytes, str]:
    """(content, extension). Only what was a JPEG is stored with a loss."""
    content, name = source.stored(position), source.name(position)
    assert isinstance(content, bytes)
    samples = Decoder().samples(content, name)
    extension = {"jpeg": "jpg", "mpo": "jpg", "dicom": "dcm", "jpeg2000": "jp2"}
    kind = samples.kind.split()[0].lower()
    height, width, channels = samples.pixels.shape
    if not size or min(height, width) <= size:
        return content, extension.get(kind, kind)
    pixels = Decoder(channels - samples.alpha).fitted(samples, name)
    shape = [round(length * size / min(height, width)) for length in (height, width)]
    out = io.BytesIO()
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image = image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)
        lossy = extension.get(kind) == "jpg"
        image.save(out, "JPEG" if lossy else "PNG", quality=95)
        return out.getvalue(), "jpg" if lossy else "png"
    from tifffile import imwrite

    planes = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    small = F.interpolate(planes, shape, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
    if pixels.dtype.kind == "u":
        small = small.round().clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)
    layout: Any = {"planarconfig": "contig"} if small.shape[2] > 1 else {}
    imwrite(out, small if layout else small[..., 0], photometric="minisblack", **layout)
    return out.getvalue(), "tiff"
