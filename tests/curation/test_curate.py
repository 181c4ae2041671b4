"""`solo curate`, and its parts."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import solo
from solo.cli import main
from solo.curation import selection
from solo.data.sources.locate import open_images
from tests.curation.test_search import clusters
from tests.support import photo, saved_backbone

GROUPS = [
    {"0.png", "0_small.png", "0_same.png"},
    {"1.png", "1_compressed.jpg"},
    {"2.png", "2_cropped.png"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("model"), "small_cnn", 32)


@pytest.fixture
def photos():
    """20 pictures, and copies of the first three."""
    Path("photos").mkdir()
    pictures = [Image.fromarray(photo(80, 100, seed)) for seed in range(20)]
    for number, picture in enumerate(pictures):
        picture.save(f"photos/{number}.png")
    pictures[0].resize((50, 40)).save("photos/0_small.png")
    pictures[0].resize((90, 72)).save("photos/0_same.png")
    pictures[1].save("photos/1_compressed.jpg", quality=30)
    pictures[2].crop((6, 2, 98, 75)).save("photos/2_cropped.png")
    return "photos"


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def names(paths):
    return {Path(path).name for path in paths}


def test_the_command_finds_copies_and_changes_no_image(model, photos):
    before = {path: path.read_bytes() for path in Path(photos).iterdir()}
    assert main(["curate", model, photos, "--out=out", "--pick=5", "--workers=0"]) == 0
    groups = {}
    for row in read("out/duplicates.csv"):
        groups.setdefault(row["group"], set()).add(Path(row["path"]).name)
    assert list(groups.values()) == GROUPS
    keep = names(row["path"] for row in read("out/keep.csv"))
    assert len(keep) == len(open_images("out/keep.csv", "IMAGES")) == 20
    assert {"0.png", "2.png"} <= keep  # the largest of each group
    pick = names(row["path"] for row in read("out/pick.csv"))
    assert len(pick) == 5 and pick <= keep
    assert read("out/outliers.csv")
    page = Path("out/report.html").read_text()
    assert page.count("<img") >= 7 + 5 and "Keep 20 of the" in page
    assert str(Path(photos).absolute().parent) not in page
    assert {path: path.read_bytes() for path in Path(photos).iterdir()} == before


def test_copies_of_validation_images_are_not_kept(model, photos):
    Path("val").mkdir()
    Image.open("photos/5.png").resize((60, 48)).save("val/leak.jpg")
    Image.fromarray(photo(80, 100, 99)).save("val/new.png")
    curation = solo.curate(model, photos, "out", val="val", workers=0)
    assert [names(pair) for pair in curation.leaks] == [{"5.png", "leak.jpg"}]
    assert len(curation.keep) == 19
    assert not names(curation.keep + curation.pick) & {"5.png", "leak.jpg", "new.png"}


def test_stored_embeddings_give_the_same_lists(model, photos):
    direct = solo.curate(model, photos, "out", workers=0)
    stored = solo.curate(model, solo.embed(model, photos, "f.npz", workers=0), "out", workers=0)
    assert stored == direct


def test_keep_has_the_labels(model, images):
    solo.curate(model, images / "val", "out", workers=0)
    assert all(Path(row["path"]).parent.name == row["label"] for row in read("out/keep.csv"))


def test_blank_and_damaged_images(model, photos, caplog):
    for name, colour in (("black", 0), ("black_too", 0), ("white", 255)):
        Image.new("L", (40, 40), colour).save(f"photos/{name}.png")
    Path("photos/damaged.png").write_bytes(b"damaged")
    curation = solo.curate(model, photos, "out", pick=100, workers=0)
    assert list(map(names, curation.duplicates)) == [*GROUPS, {"black.png", "black_too.png"}]
    assert "white.png" in names(curation.outliers)
    assert "damaged.png" in caplog.text and "only 22 different images" in caplog.text


def test_more_copies_than_neighbours_are_one_group(model, photos):
    for number in range(15):
        shutil.copy("photos/7.png", f"photos/7_{number}.png")
        shutil.copy("photos/7.png", f"photos/7_{number}_again.png")
    Image.open("photos/7.png").save("photos/7_a.jpg", quality=40)
    for number in range(15):
        shutil.copy("photos/7_a.jpg", f"photos/7_a{number}.jpg")
    assert len(solo.curate(model, photos, "out", workers=0).duplicates[0]) == 47


@pytest.mark.parametrize("flag", ["--pick=0", "--threshold=2", "--out=photos"])
def test_mistakes_in_the_flags(model, photos, capsys, flag):
    assert main(["curate", model, photos, "--out=out", flag]) == 2
    assert flag.split("=")[0] in capsys.readouterr().err


def test_copies_of_an_outlier_do_not_hide_it():
    cosines = torch.tensor([[1, 0.2], [1, 0.2], [0.2, 0.2]])
    places = torch.tensor([[1, 2], [0, 2], [0, 1]])
    distances = selection.isolation(cosines, places, groups=np.array([0, 0, 2]))
    assert distances == pytest.approx([0.8, 0.8, 0.8])


def test_a_pick_has_an_image_of_each_cluster():
    picked = selection.typical(clusters(6, 30), np.arange(180), 6)
    assert sorted(picked // 30) == list(range(6))
