"""Polygons and run-length codes as masks."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as reference

import solo
from solo.data.boxes import outlines
from solo.data.class_masks import with_classes
from solo.data.labelled import prefer
from tests.data.box_files import NAMES, Scene, coco, draw, opened, put

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools
SCENE = Scene("", "a", 40, 30, [])
TRIANGLE = [3.5, 2, 30, 6.25, 12, 27]


def square(left, top, side):
    return [[left, top, left + side, top, left + side, top + side, left, top + side]]


def annotated(folder, *objects, names=NAMES):
    """Each object is its class, its segmentation, and any other keys."""
    whole = coco([SCENE])
    whole["categories"] = [{"id": n, "name": name} for n, name in enumerate(names, 5)]
    whole["annotations"] = [
        {"image_id": "a", "category_id": 5 + names.index(name), "segmentation": shape, **dict(rest)}
        for name, shape, *rest in objects
    ]
    draw(folder, SCENE)
    return put(f"{folder}/shapes.json", json.dumps(whole))


def masks_of(*paths, **options):
    """The classes' names, and each side's mask with a name for each pixel."""
    sides = {path: opened(path, "masks", **options) for path in paths}
    for side in sides.values():
        prefer(side, "masks")
    names = with_classes(sides).names
    return names, *(np.array([*names, ""])[side.targets.classes(0)] for side in sides.values())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=70), elements=st.integers(0, 1))
)
def test_run_length_codes_decode_as_pycocotools_encodes_them(pixels):
    code = reference.encode(np.asfortranarray(pixels))
    outline = outlines.of_runs(code | {"counts": code["counts"].decode()})
    assert np.array_equal(outlines._from_runs(outline), pixels)


def test_polygons_cover_what_pycocotools_does():
    inside = reference.decode(reference.frPyObjects([TRIANGLE], 30, 40))[..., 0] > 0
    path = annotated("d", ("zébra", [TRIANGLE]))
    draw("y/images", SCENE)
    put("y/labels/a.txt", "2 " + " ".join(map(str, np.divide(TRIANGLE, [40, 30] * 3))))
    put("y/classes.txt", "\n".join(NAMES))
    points = np.reshape(TRIANGLE, (3, 2)).tolist()
    draw("labelme", SCENE)
    shapes = [{"label": "zébra", "points": points}]
    put("labelme/a.json", json.dumps({"shapes": shapes, "imagePath": "a.jpg"}))
    draw("cvat", SCENE)
    polygon = f'<polygon label="zébra" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
    put("cvat/all.xml", f'<annotations><image name="a.jpg">{polygon}</image></annotations>')
    for names, mask in (masks_of("d", masks=path), *map(masks_of, ["d", "y", "labelme", "cvat"])):
        assert names == ["background", "zébra"] and np.array_equal(mask == "zébra", inside)
    assert opened("d").targets.of(0, 30, 40).corners.tolist() == [[3.5, 2, 30, 27]]
    assert solo.check("d", masks=path, out="sheet.png")["masks"]["classes"] == names


def test_small_objects_cover_large_ones_and_crowds_are_ignored():
    crowd = {"size": [30, 40], "counts": [30 * 15, 30 * 10, 30 * 15]}
    objects = [("no", square(5, 5, 4)), ("zébra", square(0, 0, 20)), ("no", crowd, ("iscrowd", 1))]
    annotated("d", *objects, ("no", [], ("bbox", [30, 20, 5, 5])))
    wanted = np.full((30, 40), "background")
    wanted[:, 15:25] = wanted[20:25, 30:35] = ""
    wanted[:20, :20] = "zébra"
    wanted[5:9, 5:9] = "no"
    assert np.array_equal(masks_of("d")[1], wanted)


def test_both_sides_number_their_classes_alike():
    annotated("a", ("cat, wild", square(0, 0, 9)), names=["dog", "cat, wild"])
    annotated(
        "b", ("dog", square(0, 0, 9)), ("cat, wild", square(20, 0, 9)), names=["cat, wild", "dog"]
    )
    names, first, second = masks_of("a", "b")
    assert names == ["background", "dog", "cat, wild"]
    assert (first[1, 1], second[1, 1], second[1, 21]) == ("cat, wild", "dog", "cat, wild")
    assert masks_of("a", "b", mask_values="0=ignore,1-2=pet")[0] == ["pet"]


def test_polygons_beside_mask_files_need_the_files_values():
    annotated("a", ("no", square(0, 0, 9)))
    draw("b/images", SCENE)
    os.mkdir("b/masks")
    Image.new("L", (40, 30), 7).save("b/masks/a.png")
    with pytest.raises(solo.SoloError, match=r"data\.mask_values"):
        masks_of("a", "b")
    assert masks_of("a", "b", mask_values="7=no")[0] == ["background", "no"]


@pytest.mark.parametrize(
    "shape",
    [
        [[0, 0, 1e9, 0, 5, 5]],
        [[0, 0, 5, 5, 9]],
        [[0, 0, 150, 150] * 9000],
        {"size": [30, 40], "counts": [5, 10**9]},
        {"size": [30, 40], "counts": [5]},
        {"size": [30, 40], "counts": "0o"},
        {"size": [10**9, 10**9], "counts": [1]},
        {"size": [3, 4], "counts": [2, 10]},
    ],
)
def test_a_damaged_outline_is_refused_and_its_box_is_not(shape):
    annotated("d", ("no", shape, ("bbox", [1, 1, 5, 5])))
    assert opened("d").targets.counts.tolist() == [1]
    with pytest.raises(solo.SoloError, match=r"a\.jpg \(polygons\)"):
        masks_of("d")


def test_boxes_are_no_masks():
    path = annotated("d", ("no", [], ("bbox", [1, 1, 5, 5])))
    with pytest.raises(solo.SoloError, match="no polygons"):
        opened("d", masks=path)
