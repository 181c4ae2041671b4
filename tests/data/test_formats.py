"""Image files as they really come."""

import io
import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import solo
from solo import DataError
from solo.data import pretrain_batches, read_image
from tests.support import photo

RGB = np.asarray(Image.fromarray(photo(6, 8)).resize((32, 24), Image.Resampling.BICUBIC))
GREY = np.asarray(Image.fromarray(RGB).convert("L"))[..., None]
DEEP = np.random.default_rng(0).integers(0, 2**16, (24, 32, 13), np.uint16)


def gap(ours, theirs):
    assert ours.shape == np.broadcast_shapes(theirs.shape, (1, 1, 3)) and ours.dtype == np.uint8
    return np.abs(ours.astype(int) - theirs).mean()


@pytest.mark.parametrize(
    ("kind", "mode", "options", "levels"),
    [
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0, "quality": 98}, 2),
        ("JPEG", "CMYK", {"quality": 98}, 2),
        ("JPEG", "L", {"quality": 98}, 2),
        *[("PNG", mode, {}, 0) for mode in ("RGB", "RGBA", "L", "LA")],
        *[("TIFF", mode, {"compression": "tiff_lzw"}, 0) for mode in ("RGB", "RGBA", "L", "CMYK")],
        *[(kind, "P", {}, 8) for kind in ("PNG", "GIF", "TIFF")],
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("BMP", "RGB", {}, 0),
        ("AVIF", "RGB", {"quality": 100, "subsampling": "4:4:4"}, 2),
        ("HEIF", "RGB", {"quality": 100, "chroma": 444}, 2),
    ],
)
def test_eight_bit_files_under_a_wrong_extension(kind, mode, options, levels):
    pytest.importorskip("pillow_heif").register_heif_opener()
    image = Image.fromarray(RGB)
    (image.quantize() if mode == "P" else image.convert(mode)).save("a.JPG", kind, **options)
    assert gap(read_image("a.JPG"), GREY if mode.startswith("L") else RGB) <= levels
    assert read_image("a.JPG", channels=1).shape == (24, 32, 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name, as_kind in (("reference", "PNG"), ("a", kind)):
        Image.fromarray(RGB).save(name, as_kind, exif=exif, lossless=True)
    assert gap(read_image("a"), np.asarray(ImageOps.exif_transpose(Image.open("reference")))) == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_tiffs_fourth_band_is_opacity_only_if_it_cuts_out(dtype):
    bands = np.dstack([photo(24, 32), photo(24, 32, 1)[..., 0]]).astype(dtype)
    bands[:18, :, 3] = 0
    tifffile.imwrite("a.tif", bands, photometric="rgb")
    assert np.array_equal(read_image("a.tif"), bands)
    bands[19:, :, 3] = 1 if dtype == np.float32 else np.iinfo(dtype).max
    tifffile.imwrite("a.tif", bands, photometric="rgb")
    assert read_image("a.tif").shape[2] == 3


def test_what_is_fully_transparent_is_white():
    pixels = np.dstack(
        [RGB, np.where(np.arange(32) < 9, 0, 200)[None].repeat(24, 0).astype(np.uint8)]
    )
    Image.fromarray(pixels).save("a.png")
    assert (read_image("a.png")[:, :9] == 255).all() and (
        read_image("a.png")[:, 9:] == RGB[:, 9:]
    ).all()
    assert np.array_equal(read_image("a.png", channels=4), pixels)


def write_png(path, pixels):
    Path(path).write_bytes(imagecodecs.png_encode(np.squeeze(pixels).copy()))


def write_npy(path, pixels):
    with open(path, "wb") as file:
        np.save(file, pixels)


def write_dicom(path, pixels, **tags):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(pixels[..., 0]), "MONOCHROME2", 16)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)


WRITERS = {
    "png": (write_png, 3),
    "grey png": (write_png, 1),
    "ppm": (
        lambda p, x: Path(p).write_bytes(b"P6\n# a\n32 24\n65535\n" + x.astype(">u2").tobytes()),
        3,
    ),
    "pgm": (lambda p, x: Path(p).write_bytes(b"P5 32 24 65535\n" + x.astype(">u2").tobytes()), 1),
    "tiff": (
        lambda p, x: tifffile.imwrite(p, x, photometric="rgb", compression="lzw", byteorder=">"),
        3,
    ),
    "bands": (
        lambda p, x: tifffile.imwrite(p, x, photometric="minisblack", planarconfig="contig"),
        13,
    ),
    "planes": (
        lambda p, x: tifffile.imwrite(
            p, x.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"
        ),
        4,
    ),
    "pages": (lambda p, x: tifffile.imwrite(p, x.transpose(2, 0, 1), photometric="minisblack"), 13),
    "npy": (write_npy, 13),
    "npy, bands first": (lambda p, x: write_npy(p, x.transpose(2, 0, 1)), 3),
    "dicom": (write_dicom, 1),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_sixteen_bits_arrive_whole(kind):
    write, channels = WRITERS[kind]
    write("a", DEEP[..., :channels])
    assert np.array_equal(read_image("a", channels), DEEP[..., :channels])


def test_dicom_is_in_its_modalitys_units():
    write_dicom("a", DEEP, RescaleSlope=2, RescaleIntercept=-1024)
    assert np.array_equal(read_image("a", 1), DEEP[..., :1] * 2.0 - 1024)


@pytest.mark.parametrize(
    ("module", "content", "extra"),
    [("pydicom", bytes(128) + b"DICM", "dicom"), ("pillow_heif", b"\0\0\0\0ftypheic", "heic")],
)
def test_a_missing_extra_is_named_and_not_skipped(module, content, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name, write in (
        ("a.jpg", lambda p: Path(p).write_bytes(content)),
        ("b.png", Image.fromarray(RGB).save),
    ):
        write(name)
    with pytest.raises(DataError, match=rf"a\.jpg.*solo-ssl\[{extra}\]"):
        pretrain_batches({"data": {"train_path": "."}})


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_truncated_file_is_unreadable(kind, share):
    Image.fromarray(photo(64, 64)).save(file := io.BytesIO(), kind)
    Path("a.img").write_bytes(file.getvalue()[: int(file.tell() * share)])
    with pytest.raises(DataError, match=r"a\.img"):
        read_image("a.img")


def test_arrays_of_objects_are_not_unpickled():
    np.save("a.npy", np.array([[{}, {}]] * 2))
    with pytest.raises(DataError, match=r"a\.npy"):
        read_image("a.npy")


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    Image.fromarray(RGB).save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png.getvalue()[24:29]
    Path("a.png").write_bytes(
        png.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + png.getvalue()[33:]
    )
    Image.fromarray(RGB).save(jpeg := io.BytesIO(), "JPEG")
    Path("a.jpg").write_bytes(
        jpeg.getvalue().replace(struct.pack(">HH", 24, 32), struct.pack(">HH", side, side), 1)
    )
    for name in ("a.png", "a.jpg"):
        with pytest.raises(DataError, match=r"data\.max_pixels"):
            read_image(name)


def views_of(count, executor="workers", view=None, **data):
    views = [{"crop_size": 24, "num_crops": 2, **(view or {"rrc": {"enabled": False}})}]
    data = {"train_path": ".", "executor": executor, **data}
    [(indexes, views, _)] = pretrain_batches(
        {"data": data, "augmentations": views, "optimizer": {"batch_size": count}}
    )
    return views[0][indexes.argsort()].permute(0, 2, 3, 1)


@pytest.mark.parametrize("executor", ["workers", "device"])
def test_depths_mix_in_a_batch_and_none_is_cut_or_clipped(executor):
    floats = (DEEP[..., :1].astype(np.float32) - 30000) / 10
    (
        write_png("0.png", GREY),
        write_png("1.png", DEEP[..., :1]),
        tifffile.imwrite("2.tif", floats[..., 0]),
    )
    expected = np.stack([GREY / 255, DEEP[..., :1] / 65535, floats])[:, :, 4:28]
    plain = {"channels": 1, "mean": [0], "std": [1]}
    torch.testing.assert_close(
        views_of(3, executor, **plain), torch.from_numpy(expected).float(), atol=1e-6, rtol=1e-5
    )
    everything = {name: {"prob": 1} for name in ("color_jitter", "solarization", "equalization")}
    augmented = views_of(3, executor, everything, **plain)[2]
    assert augmented.min() < -1000 and augmented.max() > 1000


def test_any_shape_and_mode_in_one_folder():
    shapes = [(1, 1), (1, 3000), (2500, 2), (7, 9), (300, 200)]
    for i, (shape, mode) in enumerate(
        zip(
            shapes * 2,
            ["RGB", "L", "CMYK", "RGB", "L", "P", "RGBA", "1", "LA", "I;16"],
            strict=True,
        )
    ):
        Image.new("RGB", shape, "white").convert(mode).save(
            f"{i}.{'jpg' if i < 5 else 'png'}"
        ) if mode != "I;16" else Image.new(mode, shape, 65535).save(f"{i}.png")
    views = views_of(10, view={"gaussian_blur": {"prob": 1}}, mean=[0] * 3, std=[1] * 3)
    torch.testing.assert_close(views, torch.ones(10, 24, 24, 3))


@pytest.mark.matrix
def test_a_hundred_megapixels():
    for name in ("a.jpg", "b.png"):
        Image.new("L", (10_000, 10_000), 255).save(name)
    assert views_of(2, mean=[0] * 3, std=[1] * 3).min() > 0.999


@pytest.mark.parametrize(("channels", "method"), [(1, "mae"), (13, "simclr")])
def test_other_channels_train_with_their_own_statistics(channels, method):
    from tests.support import tiny

    Path("train").mkdir()
    for i in range(8):
        write_npy(f"train/{i}.npy", np.roll(DEEP[..., :channels] // 16, i))
    data = {"val_path": None, "channels": 1 if channels == 1 else "auto"}
    net = solo.load_backbone(
        solo.pretrain(tiny(Path(), method, data=data, optimizer={"global_batch_size": 4}))
    )
    assert net(torch.zeros(1, channels, 16, 16)).shape == (1, 12)
    pixels = np.concatenate([np.load(f"train/{i}.npy") for i in range(8)]) / 65535
    assert net.spec.std == pytest.approx(pixels.std((0, 1)).tolist(), rel=0.01)
