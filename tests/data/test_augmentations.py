"""Both executors against torchvision: each operation, and the distribution of its parameters."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision import transforms
from torchvision.transforms import functional as TF

from solo.config.convert import convert
from solo.config.schema import View
from solo.data.augment import device, draws, kernels
from tests.support import photo

BICUBIC = transforms.InterpolationMode.BICUBIC
OPERATIONS = "color_jitter", "grayscale", "gaussian_blur", "solarization", "equalization"
EVERYTHING = convert(
    {name: {"prob": 0.5} for name in (*OPERATIONS, "horizontal_flip", "vertical_flip", "rotate90")},
    View,
)
JITTER = {
    draws.BRIGHTNESS: TF.adjust_brightness,
    draws.CONTRAST: TF.adjust_contrast,
    draws.SATURATION: TF.adjust_saturation,
    draws.HUE: TF.adjust_hue,
}


def in_workers(image, row, size):
    out = np.empty((size, size, image.shape[2]), np.uint8)
    kernels.render(image, 1, row, False, out, 1.0)
    return torch.from_numpy(out).permute(2, 0, 1).float()


def on_device(image, row, size):
    rows = torch.from_numpy(row).float()[None]
    crops = device.crop(tensor(image)[None], rows, size)
    return device.apply(crops, rows, device.Operations.of([EVERYTHING], crops.shape[2:]))[0]


def tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1).float()


def row_with(changes):
    row = draws.plain_rows(np.array([[40, 40]]))[0]
    for column, value in changes.items():
        row[column] = value
    return row


def assert_within(ours, theirs, levels):
    assert (ours - theirs).abs().max() <= levels


executors = pytest.mark.parametrize("execute", [in_workers, on_device])
IMAGE = photo(40, 40)
ROUNDING = 0.55


@executors
@pytest.mark.parametrize(
    "box", [(0, 0, 90, 120), (7, 11, 20, 25), (30, 5, 47, 100), (89, 0, 1, 2), (3, 3, 32, 32)]
)
def test_crop(execute, box):
    image = photo(90, 120)
    ours = execute(image, row_with(dict(enumerate(box))), 32)
    assert_within(
        ours, TF.resized_crop(tensor(image), *box, [32, 32], BICUBIC).clamp(0, 255), ROUNDING
    )
    pillow = TF.pil_to_tensor(TF.resized_crop(Image.fromarray(image), *box, [32, 32], BICUBIC))
    assert (ours - pillow).abs().mean() < 0.4


@executors
@pytest.mark.parametrize("column", JITTER)
@pytest.mark.parametrize("amount", [-0.5, -0.07, 0.2, 0.5])
def test_each_jitter(execute, column, amount):
    factor = amount if column == draws.HUE else 1 + 2 * amount
    expected = JITTER[column](tensor(IMAGE) / 255, factor) * 255
    assert_within(execute(IMAGE, row_with({column: factor}), 40), expected, ROUNDING)


@executors
def test_jitter_in_every_order(execute):
    factors = dict(zip(JITTER, (1.5, 0.6, 1.7, 0.15), strict=True))
    for order in itertools.permutations(JITTER):
        expected = tensor(IMAGE) / 255
        for column in order:
            expected = JITTER[column](expected, factors[column])
        row = row_with(factors | dict(enumerate(order, draws.ORDER)))
        assert_within(execute(IMAGE, row, 40), expected * 255, ROUNDING)


@executors
@pytest.mark.parametrize("sigma", [0.1, 0.45, 0.8, 1.3, 2.0])
def test_blur(execute, sigma):
    expected = TF.gaussian_blur(tensor(IMAGE), [23, 23], [sigma, sigma])
    assert_within(execute(IMAGE, row_with({draws.SIGMA: sigma}), 40), expected, 1)


@executors
@pytest.mark.parametrize(
    ("column", "reference"),
    [
        (draws.GRAY, lambda x: TF.rgb_to_grayscale(x.float(), 3)),
        (draws.SOLARIZE, lambda x: TF.solarize(x, 128)),
        (draws.EQUALIZE, TF.equalize),
        (draws.FLIP, TF.hflip),
        (draws.FLIP_DOWN, TF.vflip),
    ],
)
def test_switches(execute, column, reference):
    assert_within(
        execute(IMAGE, row_with({column: 1}), 40), reference(tensor(IMAGE).byte()), ROUNDING
    )


def drawn(view, count, size, number=0, epoch=0):
    keys = draws.sample_keys(1, epoch, np.arange(count))
    return draws.draw(view, number, keys, np.tile(size, (count, 1)))


@pytest.mark.parametrize("bands", [[0, 1, 2], [0], [0, 1, 2, 1, 0]], ids=len)
def test_the_executors_agree_on_whole_views(bands):
    image = np.ascontiguousarray(photo(50, 70)[..., bands])
    for row in drawn(EVERYTHING, 100, (50, 70)):
        gap = (in_workers(image, row, 24) - on_device(image, row, 24)).abs()
        # Equalising can widen a rounding difference in a rare pixel.
        assert gap.mean() < 0.3 and (row[draws.EQUALIZE] or gap.max() <= ROUNDING)


@executors
def test_quarter_turns(execute):
    rows = drawn(
        convert({"rrc": {"enabled": False}, "rotate90": {"prob": 0.75}}, View), 400, (40, 40)
    )
    turned = torch.stack([tensor(IMAGE).rot90(k, (1, 2)) for k in range(4)])
    found = sum((turned - execute(IMAGE, row, 40)).abs().amax((1, 2, 3)) < 0.1 for row in rows)
    assert found.sum() == 400 and found.min() > 70


@executors
@pytest.mark.parametrize("column", JITTER)
def test_bands_get_brightness_and_contrast_only(execute, column):
    bands = np.ascontiguousarray(IMAGE[..., :2])
    expected = torch.cat([JITTER[column](band[None] / 255, 0.4) for band in tensor(bands)]) * 255
    assert_within(execute(bands, row_with({column: 0.4, draws.GRAY: 1}), 40), expected, ROUNDING)


def same_distribution(ours, theirs):
    return stats.ks_2samp(ours, theirs, method="asymp").pvalue > 0.001


@pytest.mark.parametrize(
    ("size", "scale"),
    [
        ((375, 500), (0.08, 1)),
        ((32, 32), (0.08, 1)),
        ((500, 200), (0.05, 0.4)),
        ((10, 400), (0.5, 1)),
    ],
)
def test_crops_are_distributed_as_torchvisions(size, scale):
    view = convert({"rrc": {"crop_min_scale": scale[0], "crop_max_scale": scale[1]}}, View)
    torch.manual_seed(0)
    image = torch.empty(1, *size)
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(4000)]
    )
    ours = drawn(view, 4000, size)[:, :4]
    for measure in (
        *(lambda b, i=i: b[:, i] for i in range(4)),
        lambda b: b[:, 2] * b[:, 3],
        lambda b: b[:, 2] / b[:, 3],
    ):
        assert same_distribution(measure(ours), measure(theirs))
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()


def test_colours_are_distributed_as_torchvisions():
    amounts = {"brightness": 1.5, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
    view = convert({"color_jitter": {"prob": 1, **amounts}, "gaussian_blur": {"prob": 1}}, View)
    ours, jitter = drawn(view, 4000, (32, 32)), transforms.ColorJitter(**amounts)
    torch.manual_seed(0)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    theirs = np.array([jitter.get_params(*ranges)[1:] for _ in range(4000)])
    assert all(map(same_distribution, ours[:, draws.BRIGHTNESS : draws.ORDER].T, theirs.T))
    sigmas = [transforms.GaussianBlur.get_params(0.1, 2.0) for _ in range(4000)]
    assert same_distribution(ours[:, draws.SIGMA], sigmas)
    _, counts = np.unique(ours[:, draws.ORDER : draws.GRAY], axis=0, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_each_operation_has_its_own_independent_chance():
    chances = dict(
        zip((*OPERATIONS, "horizontal_flip"), (0.8, 0.2, 0.5, 0.1, 0.3, 0.6), strict=True)
    )
    rows = drawn(convert({name: {"prob": p} for name, p in chances.items()}, View), 20000, (8, 8))
    applied = rows[:, [draws.HUE, *range(draws.GRAY, draws.FLIP + 1)]] != 0
    assert applied.mean(0) == pytest.approx(list(chances.values()), abs=0.012)
    assert np.abs(np.corrcoef(applied.T) - np.eye(6)).max() < 0.03


def test_views_and_epochs_draw_afresh():
    first = drawn(EVERYTHING, 50, (300, 300))
    for other in (
        drawn(EVERYTHING, 50, (300, 300), number=1),
        drawn(EVERYTHING, 50, (300, 300), epoch=1),
    ):
        assert (first != other).any(axis=1).all()


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 35),
    st.integers(1, 5),
    st.integers(0, 99),
)
def test_the_executors_agree_at_sizes_that_fill_no_tile(height, width, size, channels, seed):
    image = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    [row] = draws.draw(EVERYTHING, 0, np.array([seed]), np.array([[height, width]]))
    row[draws.EQUALIZE] = 0  # it turns a difference in rounding into a whole step
    assert_within(in_workers(image, row, size), on_device(image, row, size), 1)


@pytest.mark.matrix
@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 4), st.integers(0, 99))
def test_deep_images_and_oblong_views_are_as_on_the_device(height, width, channels, seed):
    image = np.random.default_rng(seed).integers(0, 256, (37, 45, channels), np.uint8)
    [row] = draws.draw(EVERYTHING, 0, np.array([seed]), np.array([[37, 45]]))
    row[[draws.EQUALIZE, draws.TRANSPOSE]] = 0
    out = np.empty((height, width, channels), np.float32)
    kernels.render(image.astype(np.uint16) * 257, 1, row, False, out, 1 / 257)
    assert_within(tensor(out), on_device(image, row, (height, width)), 0.3)
