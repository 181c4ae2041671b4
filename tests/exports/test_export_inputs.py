"""An export, used from image files as its own description says, answers as `solo predict` does."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tifffile
import timm
import torch
import torchvision
from PIL import Image

import solo
from solo.backbones.store import read_model, save_backbone
from solo.cli import main
from solo.data.preprocess import prepare
from solo.data.sources.folders import one_image
from solo.exports import formats, image_check, onnx_preprocessing
from solo.exports.onnx_operators import Operators
from solo.inference.features import Extractor
from solo.inference.predictor import Head, Outputs, Predictor, save_predictor
from tests.support import photo, saved_backbone

VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
NAMES = ["ant", "bee", "cat"]
MATRIX = pytest.mark.matrix
# Wide, tall, smaller than the input, and each of those along one side only.
SHAPES = [(48, 130), (101, 50), (9, 11), (12, 70)]


@pytest.fixture
def pictures():
    Path("pictures").mkdir()
    paths = [f"pictures/{number}.png" for number in range(len(SHAPES))]
    for number, (path, shape) in enumerate(zip(paths, SHAPES, strict=True)):
        Image.fromarray(photo(*shape, number)).save(path)
    return paths


def predictor(name="vit_tiny", kwargs=VIT, task="classes", **fed):
    stored = read_model(saved_backbone("backbone", name, 16, **kwargs))
    width = solo.load_backbone("backbone")(torch.zeros(1, 3, 16, 16)).shape[1]
    weight = torch.randn(3, width, generator=torch.Generator().manual_seed(0)) / width**0.5
    found = Predictor(Head(weight, torch.tensor([0.1, 0, -0.2])), Outputs(task, NAMES))
    save_predictor(Path("best"), stored._replace(spec=replace(stored.spec, **fed)), found)
    return "best"


def predicted(model, images="pictures", **options):
    with solo.predict(model, images, "p.csv", workers=0, **options).open() as file:
        return np.array([[float(row[f"p_{n}"]) for n in NAMES] for row in csv.DictReader(file)])


def assert_predicts(logits, expected, tolerance=2e-3):
    chances = torch.stack([torch.as_tensor(row).detach() for row in logits]).softmax(1)
    np.testing.assert_allclose(chances, expected, atol=tolerance)


def test_timms_own_transform_shows_the_whole_image(pictures):
    model = predictor()
    solo.export(model, "timm", "out")
    net = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    logits = [net(transform(Image.open(path))[None])[0] for path in pictures]
    assert_predicts(logits, predicted(model))
    assert np.abs(predicted(model, fit="center") - predicted(model)).max() > 0.02


@pytest.mark.parametrize(
    "fed",
    [{"fit": "whole"}, {"fit": "center", "crop_pct": 0.875}, {"fit": "center", "input_width": 24}],
    ids=str,
)
def test_a_predictor_sees_the_pixels_that_timm_and_onnx_make(fed):
    """A shift by part of a pixel, or a JPEG that is decoded smaller, changes near decisions."""
    extractor = Extractor(predictor("small_cnn", {}, resizer="pillow", **fed), workers=0)
    spec = extractor.spec
    transform = timm.data.create_transform(
        (3, *spec.input_shape),
        crop_mode="squash" if spec.fit == "whole" else "center",
        **{"crop_pct": spec.crop_pct, "mean": spec.mean, "std": spec.std},
        interpolation="bicubic",
    )
    onnx, runtime = (pytest.importorskip(name) for name in ("onnx", "onnxruntime"))
    versions = {"opset_imports": [onnx.helper.make_opsetid("", 18)], "ir_version": 10}
    empty = onnx.helper.make_model(onnx.GraphProto(), **versions)
    graph = onnx_preprocessing.with_preprocessing(Operators(onnx), empty, spec, None)
    session = runtime.InferenceSession(graph)
    tall = [(101, 50), (70, 12)] * (int(Image.__version__.split(".")[0]) >= 13)  # passes swap
    for shape in [(48, 130), (9, 11), (12, 70), (133, 211), *tall]:
        Image.fromarray(photo(*shape)).save("photo.jpg")
        [(_, ours)] = extractor.images(one_image("photo.jpg"), np.arange(1))
        image = Image.open("photo.jpg")
        for theirs in (transform(image), session.run(None, {"image": np.array(image)})[0]):
            assert ((ours - torch.as_tensor(theirs)).abs() > 1e-4).float().mean() < 0.02


def test_an_export_and_predict_take_the_input_that_the_head_was_fitted_on(pictures):
    """As in a run of `solo linear`, whose backbone states another."""
    expected = predicted(predictor("small_cnn", {}, fit="center", resizer="pillow"))
    stated = Path(predictor("small_cnn", {}), "predictor.json")
    changes = {"fit": "center", "resizer": "pillow"}
    stated.write_text(json.dumps(json.loads(stated.read_text()) | changes))
    np.testing.assert_array_equal(predicted("best"), expected)
    spec = solo.export("best", "state_dict", "net.pt").spec
    assert (spec.fit, spec.resizer) == ("center", "pillow")


def test_evaluate_fits_its_head_on_those_pixels(images):
    model = saved_backbone("model", "small_cnn")
    solo.evaluate(model, images / "train", images / "val", "all", out="compared", workers=0)
    assert solo.load_backbone("compared/best").spec.resizer == "pillow"


@pytest.mark.slow
def test_transformers_own_processor_shows_the_whole_image_at_the_trained_size(pictures):
    transformers = pytest.importorskip("transformers")
    model = predictor(kwargs=VIT | {"img_size": 40})
    advice = solo.export(model, "transformers", "out").advice
    assert "interpolate_pos_encoding=True" in advice and "last_hidden_state[:, 0]" in advice
    net = transformers.AutoModel.from_pretrained("out", add_pooling_layer=False)
    inputs = transformers.AutoImageProcessor.from_pretrained("out")(
        [Image.open(path) for path in pictures], return_tensors="pt"
    )
    feats = net(**inputs, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    head = safetensors.torch.load_file("out/head.safetensors")
    assert_predicts(feats @ head["weight"].T + head["bias"], predicted(model))


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_a_library_that_cannot_cut_tiles_is_refused(format):
    pytest.importorskip(format)
    with pytest.raises(solo.ConfigError, match=r"cannot express.*tiles.*--preprocess"):
        solo.export(predictor(fit="tiles"), format, "out")
    assert not Path("out").exists()


def test_an_export_whose_description_misleads_is_not_written(monkeypatch):
    save = formats.save_backbone

    def as_if_central(folder, stored, config):
        config["pretrained_cfg"]["crop_mode"] = "center"
        save(folder, stored, config)

    monkeypatch.setattr(formats, "save_backbone", as_if_central)
    with pytest.raises(solo.ConfigError, match="would answer differently"):
        solo.export(predictor(), "timm", "out")
    assert not Path("out").exists()


FED = [
    {"fit": "whole"},
    {"fit": "center", "crop_pct": 0.875},
    {"fit": "center", "input_width": 24},
    {"fit": "tiles"},
    {"fit": "tiles", "tile_size": 10, "input_width": 24, "resizer": "pillow"},
    pytest.param({"fit": "tiles", "tile_size": 2}, marks=MATRIX),  # over 1,024, so they grow
]


@pytest.mark.parametrize("fed", FED, ids=str)
def test_the_description_beside_a_state_dict_is_enough(fed, pictures):
    model = predictor("small_cnn", {}, **fed)
    solo.export(model, "state_dict", "net.pt")
    description = json.loads(Path("net.predictor.json").read_text())["input"]
    assert description["antialias"] and description["interpolation"] == "bicubic"
    net = solo.load_backbone(model)
    net.load_state_dict(torch.load("net.pt"), strict=True)
    ours = np.load(solo.embed(model, "pictures", "e.npz", workers=0))["embeddings"]
    theirs = [net(torch.tensor(prepare(path, description))).mean(0).detach() for path in pictures]
    np.testing.assert_allclose(theirs, ours, atol=1e-3 * np.abs(ours).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "fed", [*(pytest.param(fed, marks=MATRIX) for fed in FED[:4]), *FED[4:]], ids=str
)
def test_onnx_can_hold_the_preprocessing(fed, pictures):
    runtime = pytest.importorskip("onnxruntime")
    model = predictor(**fed)
    assert main(["export", model, "--format=onnx", "--preprocess", "--out=net.onnx"]) == 0
    session = runtime.InferenceSession("net.onnx")
    logits = [session.run(["logits"], {"image": np.array(Image.open(p))})[0] for p in pictures]
    assert_predicts(np.concatenate(logits), predicted(model), 3e-4)


DEEP = {"eight_bit": False, "nodata": "detect", "resizer": "pillow"}
WINDOW = {"value_range": [-160.0, 4000.0]}


def mixed_depths(fed):
    """A folder with a file of each depth. Returns each one's values, by its path."""
    Path("pictures").mkdir()
    black, white = fed.get("value_range", (0, 1))
    grey = photo(40, 60)[..., 0]
    values = {
        "pictures/0.png": grey,
        "pictures/1.png": grey.astype(np.uint16) * (16 if "value_range" in fed else 257),
        "pictures/2.tif": (black + grey / 255 * (white - black)).astype(np.float32),
    }
    for path, pixels in values.items():
        Image.fromarray(pixels).save(path)
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    "fed",
    [{}, *(pytest.param(WINDOW | {"fit": fit}, marks=MATRIX) for fit in ("center", "tiles"))],
    ids=str,
)
def test_onnx_takes_each_depth_as_its_file_holds_it(fed):
    runtime = pytest.importorskip("onnxruntime")
    model = predictor("small_cnn", {}, **DEEP, **fed)
    arrays = [np.dstack([grey] * 3) for grey in mixed_depths(fed).values()]
    exported = solo.export(model, "onnx", "n.onnx", preprocess=True)
    session = runtime.InferenceSession(exported.path)
    names = ["image", "image_uint16", "image_float32"]
    logits = [session.run(["logits"], {n: x})[0] for n, x in zip(names, arrays, strict=True)]
    assert_predicts(np.concatenate(logits), predicted(model), 3e-4)
    for text in (str(exported), session.get_modelmeta().custom_metadata_map["usage"]):
        assert all(f"`{name}`" in text for name in names)
    with pytest.raises(Exception, match="data type"):
        session.run(["logits"], {"image": arrays[0].astype(np.float32)})


@pytest.mark.parametrize("depth", [np.uint8, np.uint16, np.float32])
def test_an_export_is_checked_with_a_file_of_each_depth(depth):
    spec = solo.load_backbone(predictor("small_cnn", {}, **DEEP)).spec

    def follow(_, pixels):
        return prepare(pixels // 2 if pixels.dtype == depth else pixels, spec.to_dict())

    image_check.check_input("onnx", spec, lambda _, pixels: prepare(pixels, spec.to_dict()))
    with pytest.raises(solo.ConfigError, match="would answer differently"):
        image_check.check_input("onnx", spec, follow)


def run_model_card(path):
    code = Path("out/README.md").read_text().split("```python")[1].split("```")[0]
    names = {}
    exec(code.replace("FOLDER", "out").replace("photo.jpg", path), names)
    return names


@pytest.mark.parametrize("fed", [{}, WINDOW], ids=str)
def test_the_model_card_reads_each_depth(fed):
    model = predictor(**DEEP, **fed)
    paths = mixed_depths(fed)
    assert "8-bit values divided by 255" in str(solo.export(model, "timm", "out"))
    assert_predicts([run_model_card(path)["logits"][0] for path in paths], predicted(model))


def test_prepare_refuses_a_file_that_pillow_cuts_to_8_bits():
    tifffile.imwrite("deep.tif", photo(20, 20).astype(np.uint16) * 16, photometric="rgb")
    description = solo.load_backbone(predictor("small_cnn", {}, **DEEP, **WINDOW)).spec.to_dict()
    with pytest.raises(ValueError, match="as an array"):
        prepare("deep.tif", description)


@pytest.mark.parametrize(
    ("task", "result"), [("classes", "label"), ("multilabel", "labels"), ("regression", "targets")]
)
def test_the_model_card_says_what_the_head_returns(task, result, pictures):
    model = predictor(task=task)
    solo.export(model, "timm", "out")
    card = Path("out/README.md").read_text()
    assert json.dumps(NAMES) in card and "features" not in card
    names = run_model_card(pictures[0])
    with solo.predict(model, pictures[0], "p.csv", workers=0).open() as file:
        [row] = csv.DictReader(file)
    if task == "classes":
        assert names[result] == row["label"]
    elif task == "multilabel":
        assert names[result] == [name for name in NAMES if float(row[name]) > 0.5]
    else:
        assert names[result] == pytest.approx({n: float(row[n]) for n in NAMES}, abs=0.01)


@pytest.mark.parametrize(("name", "kwargs"), [("small_cnn", {}), ("vit_tiny", VIT)])
def test_a_segmentation_stores_the_input_that_it_saw(name, kwargs):
    for side, numbers in (("train", range(3)), ("val", range(3, 5))):
        for number in numbers:
            pixels = photo(32, 48, number)
            mask = (pixels[..., 0] > np.median(pixels[..., 0])).astype(np.uint8)
            for kind, values in (("images", pixels), ("masks", mask)):
                Path(side, kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(f"{side}/{kind}/{number}.png")
    model = str(saved_backbone("model", name, 16, **kwargs))
    stored = read_model(model)
    save_backbone(Path(model), stored._replace(spec=replace(stored.spec, fit="center")))
    solo.evaluate(model, "train", "val", "all", out="e", workers=0)
    in_results = json.loads(Path("e/results.json").read_text())["inputs"][model]
    for stated in (in_results, json.loads(Path("e/best/config.json").read_text())):
        assert (stated["input_size"], stated["input_width"], stated["fit"]) == (16, 24, "whole")
    masks = solo.predict("e/best", "val/images", "masks", workers=0)
    assert Image.open(masks / "3.png").size == (48, 32)
    with pytest.raises(solo.ConfigError, match="leave out --fit tiles"):
        solo.evaluate(model, "train", "val", fit="tiles")
    with pytest.raises(solo.ConfigError, match="leave out --fit tiles"):
        solo.predict("e/best", "val/images", "tiled", fit="tiles")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fed",
    [{"fit": "whole"}, {"fit": "center", "crop_pct": 0.875}, {"fit": "center", "input_width": 24}],
    ids=str,
)
def test_transformers_processor_makes_a_predictors_very_pixels(fed):
    transformers = pytest.importorskip("transformers")
    model = predictor(resizer="pillow", **fed)
    solo.export(model, "transformers", "out")
    processor = transformers.AutoImageProcessor.from_pretrained("out")
    extractor = Extractor(model, workers=0)
    for shape in [(48, 130), (101, 50), (54, 63), (200, 200)]:
        noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(noise).save("photo.png")
        [(_, ours)] = extractor.images(one_image("photo.png"), np.arange(1))
        theirs = processor(Image.open("photo.png"), return_tensors="pt").pixel_values
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
    assert solo.load_backbone("out").spec.input_shape == extractor.spec.input_shape


@pytest.mark.parametrize(
    ("format", "name", "out"),
    [
        ("state_dict", "small_cnn", "net.safetensors"),
        ("state_dict", "small_cnn", "net.pt"),
        ("torchvision", "resnet18", "net.pt"),
        pytest.param("torchvision", "torchvision/resnet18", "net.pt", marks=MATRIX),
    ],
)
def test_a_file_of_tensors_loads_as_it_was_trained(format, name, out, pictures, caplog):
    model = predictor(name, {}, fit="center", crop_pct=0.9)
    solo.export(model, format, out)
    ours, back = (
        dict(np.load(solo.embed(m, "pictures", "e.npz", workers=0))) for m in (model, out)
    )
    assert "assumed" not in caplog.text and str(back["input"]) == str(ours["input"])
    np.testing.assert_array_equal(back["embeddings"], ours["embeddings"])
    if format == "torchvision":
        theirs = torchvision.models.resnet18(num_classes=3)
        theirs.load_state_dict(torch.load(out))
        assert_predicts(theirs.fc(torch.tensor(ours["embeddings"])), predicted(model))


@pytest.mark.parametrize("out", ["my_finetuned.pt", "my_finetuned.safetensors"])
def test_an_export_spares_the_users_own_tensors(out, capsys):
    model = saved_backbone("model", "small_cnn")
    save = torch.save if out.endswith(".pt") else safetensors.torch.save_file
    words = ["export", model, "--format", "state_dict", "--out", out]
    for exports_first in (False, True):  # and is then fine-tuned in place
        if exports_first:
            Path(out).unlink()
            assert main(words) == 0 and main(words) == 0
        save({"weight": torch.ones(3)}, out)
        mine = Path(out).read_bytes()
        assert main(words) == 2
        assert "would replace" in capsys.readouterr().err and Path(out).read_bytes() == mine
