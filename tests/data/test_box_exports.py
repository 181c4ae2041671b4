"""What annotation tools add to the plain formats, and what lies around their files."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import solo
from solo.data.boxes.pairing import Pairing
from solo.data.labelled import match_names
from solo.data.sources.splits import choose_split, split_names
from tests.data.box_files import (
    NAMES,
    TRAIN,
    WRITERS,
    Scene,
    coco,
    draw,
    drawn,
    expected,
    of,
    opened,
    put,
    read,
    refused,
    scenes,
    sheet,
    voc,
    yolo,
)

BLANK = Scene("", "a", 100, 50, [])


def boxes_in(paths="d", **options):
    """Those of the first image."""
    return read(opened(paths, **options))[0][3]


def add_runs(project, every):
    """Ultralytics' plots, and its predictions for all images."""
    for name in ("labels", "results", "val_batch0_labels", "val_batch0_pred", "train_batch0"):
        draw(f"{project}/runs/detect/train", BLANK._replace(stem=name))
    put(f"{project}/runs/detect/train/args.yaml", "task: detect\nname: train\nval: true")
    for scene in every:
        draw(f"{project}/runs/detect/predict", scene)
        put(f"{project}/runs/detect/predict/labels/{scene.stem}.txt", "0 0.5 0.5 0.1 0.1")


@pytest.mark.parametrize("home", ["d", "d/datasets/cells"])
@pytest.mark.parametrize("name", ["ultralytics", "roboflow_yolo"])
def test_a_yolo_project_is_read_by_its_yaml(name, home):
    every = scenes()
    WRITERS[name](Path(home), every)
    add_runs("d", every)
    source = opened("d")
    assert read(source) == expected(every) and not source.classes
    assert read(choose_split(source, "val", [], "")) == expected(of("val", every))


def test_a_yaml_is_passed_over_for_masks_and_for_class_folders():
    every = scenes()
    WRITERS["ultralytics"](Path("d"), every)
    for scene in every:
        os.makedirs(f"d/masks/{scene.split}", exist_ok=True)
        Image.new("L", scene[2:4], 1).save(f"d/masks/{scene.split}/{scene.stem}.png")
        draw(f"c/{scene.split}/{'ab'[int(scene.stem[1]) % 2]}", scene)
    put("c/data.yaml", "train: train\nval: val\nnames: [a, b]")
    assert opened("d").targets.kind == "masks" and opened("d", "boxes").targets.kind == "boxes"
    assert opened("c").classes == ["a", "b"]


def test_a_folder_of_images_beside_other_pictures_is_no_class():
    put("d/a.json", json.dumps(coco(drawn(TRAIN[:3], "d/images"))))
    drawn(TRAIN[3:], "d/plots")
    source = opened("d")
    assert source.targets.known.sum() == 3 and not source.classes


def test_a_yaml_that_validates_on_its_training_images_has_no_validation_split():
    WRITERS["ultralytics"](Path("d"), TRAIN)
    path = put("d/data.yaml", f"train: images/train\nval: images/train\nnames: {NAMES}")
    assert read(opened(path)) == expected(TRAIN) and split_names(opened(path)) == ["train"]


def test_a_yolo_folder_without_any_annotations_is_unlabelled():
    WRITERS["ultralytics"](Path("d"), scenes())
    draw("d/images/train/to_do", BLANK)
    assert boxes_in() is None


def test_a_splits_own_order_of_classes_is_not_overruled():
    every = scenes()
    WRITERS["ultralytics"](Path("d"), every)
    put("d/labels/val/classes.txt", "\n".join(reversed(NAMES)))
    for path in ("d", "d/data.yaml"):
        refused(r"data\.yaml and .*classes\.txt name different", path)
    assert read(opened("d", boxes="d/data.yaml")) == expected(every)
    assert read(opened("d", boxes="d/labels")) != expected(every)


def test_sides_that_share_no_class_are_refused():
    for folder in "ab":
        for scene in drawn(folder=folder):
            put(f"{folder}/{scene.stem}.txt", yolo(scene))
    put("a/classes.txt", "\n".join(NAMES))
    with pytest.raises(solo.SoloError, match=r"no class in common.*classes\.txt"):
        match_names(opened("a"), opened("b"), "--train", "--val")


def test_two_spellings_in_one_collections_splits_are_refused():
    for split, name in (("train", "cat"), ("val", "Cat")):
        draw(f"d/{split}", BLANK)
        put(f"d/{split}/a.xml", voc(BLANK._replace(boxes=[(name, 1, 1, 9, 9), ("b", 1, 1, 5, 5)])))
    train, val = (choose_split(opened("d"), split, [], "") for split in ("train", "val"))
    with pytest.raises(solo.SoloError, match="spell them alike"):
        match_names(train, val, "--train", "--val")


def test_yolo_keypoints_are_no_polygon():
    draw("d", BLANK)
    put("d/a.txt", "0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.55 1")
    refused("kpt_shape")


def test_two_formats_that_name_other_classes_are_refused():
    put("d/a.json", json.dumps(coco(drawn([BLANK._replace(boxes=[("no", 1, 1, 9, 9)])]))))
    put("d/a.xml", voc(BLANK._replace(boxes=[("zébra", 1, 1, 9, 9)])))
    refused("different things")


def test_cvats_rotation_and_brush_in_coco_and_voc():
    scene = BLANK._replace(boxes=[("no", 30, 20, 70, 30), ("no", 0, 0, 1, 50)])
    whole = coco(drawn([scene]))
    brush = {"iscrowd": 1, "segmentation": {"size": [50, 100], "counts": [0, 50, 4950]}}
    whole["annotations"][0]["attributes"] = {"occluded": False, "rotation": 90.0}
    whole["annotations"][1] |= brush | {"attributes": {"occluded": False}}
    path = put("d/a.json", json.dumps(whole))
    assert boxes_in()[0] == ("no", 45, 5, 55, 45) and not opened("d").targets.is_crowd.any()
    os.remove(path)
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    put("d/a.xml", voc(scene).replace("</object>", f"{turn}</object>", 1))
    assert boxes_in()[0] == ("no", 45, 5, 55, 45)


def test_cvats_subsets_may_repeat_a_name():
    images = ""
    for subset, label in (("Train", "cat"), ("Test", "dog")):
        draw(f"d/images/{subset}", BLANK)
        box = f'<box label="{label}" xtl="1" ytl="1" xbr="9" ybr="9"/>'
        images += f'<image name="a.jpg" subset="{subset}">{box}</image>'
    put("d/annotations.xml", f"<annotations>{images}</annotations>")
    for split, label in (("train", "cat"), ("test", "dog")):
        assert read(choose_split(opened("d"), split, [], ""))[0][3] == [(label, 1, 1, 9, 9)]


def test_labelmes_groups_and_rotated_boxes():
    draw("d", BLANK)
    shapes = [
        {"label": "sofa", "group_id": 0, "points": [[1, 1], [9, 1], [9, 9]]},
        {"label": "sofa", "group_id": 0, "points": [[21, 1], [29, 1], [29, 19]]},
        {"label": "b", "shape_type": "rotation", "points": [[5, 0], [9, 4], [5, 8], [1, 4]]},
    ]
    put("d/a.json", json.dumps({"shapes": shapes, "imagePath": "a.jpg"}))
    assert boxes_in() == [("sofa", 1, 1, 29, 19), ("b", 1, 0, 9, 8)]
    assert opened("d").targets.as_masks().read(0)[2, 15::12].tolist()[:2] == [0, 2]


REGION = {"x": 10, "y": 20, "width": 20, "height": 40, "original_width": 100, "original_height": 50}


@pytest.mark.parametrize(
    "image", ["/data/upload/4/cb0618f6-a.jpg", "/data/local-files/?d=photos%2Fa.jpg"]
)
def test_label_studios_last_annotation_of_an_image_counts(image):
    draw("d", BLANK)
    regions = [[REGION | {"rectanglelabels": [name]}] for name in ("cat", "dog")]
    path = put("d/min.json", json.dumps([{"image": image, "label": each} for each in regions]))
    assert boxes_in() == [("dog", 10, 10, 30, 30)]
    os.remove(path)
    sheet("d/export.csv", ["image", "label"], [[image, json.dumps(each)] for each in regions])
    assert boxes_in() == [("dog", 10, 10, 30, 30)]


def test_label_studios_ellipses_and_separate_labels():
    draw("d", BLANK)
    ellipse = REGION | {"radiusX": 5, "radiusY": 10, "ellipselabels": ["egg"]}
    results = [{"value": each} for each in (ellipse, REGION, REGION | {"labels": ["cat"]})]
    task = {"data": {"note": "x", "photo": "a.jpg"}, "annotations": [{"result": results}]}
    put("d/export.json", json.dumps([task]))
    assert boxes_in() == [("egg", 5, 5, 15, 15), ("cat", 10, 10, 30, 30)]


def test_vias_class_is_not_just_its_first_attribute():
    draw("d", BLANK)
    header = ["filename", "region_shape_attributes", "region_attributes"]
    shape = '{"name":"rect","x":5,"y":5,"width":10,"height":10}'
    sheet("d/via.csv", header, [["a.jpg", shape, '{"quality":"blur","animal":"cat"}']])
    refused(r"data\.label_column.*quality and animal")
    for path in ("d", "d/via.csv"):
        assert boxes_in(path, label_column="region_attributes.animal") == [("cat", 5, 5, 15, 15)]


def test_a_row_that_marks_an_empty_image_adds_no_class():
    drawn([BLANK, BLANK._replace(stem="b")])
    rows = [["a.jpg", "cat", "1.000", 1, 1, 9, 9], ["b.jpg", "nothing", "1.000", 0, 0, 0, 0]]
    sheet("d/t.csv", ["path", "label", "confidence", "xmin", "ymin", "xmax", "ymax"], rows)
    assert opened("d").targets.names == ["cat"]


def photograph(stem, orientation, width=50):
    """Returns where its stored pixels from (36, 4) to (46, 10) are when it is upright."""
    pixels = np.zeros((30, width), np.uint8)
    pixels[4:10, 36:46] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    os.makedirs("d", exist_ok=True)
    Image.fromarray(pixels).save(f"d/{stem}.jpg", exif=exif, quality=100)
    return np.array(ImageOps.exif_transpose(Image.open(f"d/{stem}.jpg"))) > 128


@pytest.mark.parametrize("states_sizes", [True, False])
def test_a_tool_that_ignores_one_exif_rotation_ignores_all(states_sizes):
    uprights = [photograph(f"p{orientation}", orientation) for orientation in range(1, 9)]
    size = (50, 30) if states_sizes else (0, 0)
    whole = coco([Scene("", f"p{n}", *size, [("no", 36, 4, 46, 10)]) for n in range(1, 9)])
    for each in whole["annotations"]:
        each["segmentation"] = [[36, 4, 46, 4, 46, 10, 36, 10]]
    put("d/a.json", json.dumps(whole))
    source = opened("d")
    for index, upright in enumerate(uprights):
        assert read(source)[index][3] == [("no", *Image.fromarray(upright).getbbox())]
        assert np.array_equal(source.targets.as_masks().read(index), upright)


def test_names_that_repeat_in_many_folders_are_not_all_compared(monkeypatch):
    for number in range(40):
        draw(f"d/images/clip{number}", BLANK)
        put(f"d/labels/clip{number}/a.txt", f"{number} 0.5 0.5 0.2 0.2")
    calls = []
    scored = Pairing._scored
    monkeypatch.setattr(Pairing, "_scored", lambda *given: calls.append(1) or scored(*given))
    source = opened("d")
    labels = [source.targets.names[number] for number in source.targets.classes]
    assert all(f"clip{label}/" in source.name(index) for index, label in enumerate(labels))
    assert len(labels) == 40 and len(calls) < 200
