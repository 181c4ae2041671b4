"""Boxes read the same from every format, and what is in doubt is refused with its key."""

import json
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import solo
from solo.cli import main
from solo.config import load_config
from solo.data.dataset import open_sources
from solo.data.sources.list_writer import write_list
from solo.data.sources.locate import open_collection
from solo.data.sources.splits import choose_split, split_names
from solo.reports.overlays import colour_of, draw_boxes, draw_mask
from tests.data.box_files import (
    NAMES,
    ONE_FOLDER,
    TRAIN,
    WRITERS,
    Scene,
    centred,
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
    xywh,
    yolo,
)


def reads_back(name, seed, same_names):
    def assert_has(source, some):
        found, wanted = read(source), expected(some)
        if name == "parquet":  # whose images are known by their rows
            found, wanted = (sorted(each[1:] for each in side) for side in (found, wanted))
        assert found == wanted, (name, paths)

    every = scenes(seed, same_names=same_names and name not in ONE_FOLDER)
    with tempfile.TemporaryDirectory() as folder:
        for paths in WRITERS[name](Path(folder, "set"), every):
            whole = opened(paths)
            assert_has(whole, every)
            assert set(whole.targets.names) <= set(NAMES) and not whole.classes
            for number, split in enumerate(("train", "val")):
                if paths[1:]:
                    assert_has(opened(paths[number]), of(split, every))
                elif name != "label_studio" and Path(paths[0]).suffix not in (".csv", ".xml"):
                    assert_has(choose_split(whole, split, [], ""), of(split, every))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_boxes(name):
    reads_back(name, 0, same_names=True)


@pytest.mark.matrix
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(1, 10**6), same_names=st.booleans())
def test_any_boxes_read_back_from_every_format(seed, same_names):
    for name in WRITERS:
        reads_back(name, seed, same_names)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["coco_2017", "ultralytics", "voc", "corners"])
def test_boxes_in_a_bucket(name, bucket):
    every = scenes(count=3)
    ways = WRITERS[name](Path("set"), every)
    for path in Path("set").rglob("*.*"):
        solo.storage.write_bytes(f"{bucket}/{path}", path.read_bytes())
    for paths in (paths for paths in ways if "tar" not in Path(paths[0]).suffix):
        assert read(opened([f"{bucket}/{path}" for path in paths])) == expected(every)


def test_one_key_names_both_sides_annotations():
    every = scenes(same_names=True)
    for split in ("train", "val"):
        drawn(of(split, every), f"photos/{split}")
        put(f"elsewhere/{split}.json", json.dumps(coco(of(split, every))))
    for boxes in ("elsewhere", "elsewhere/*.json", ["elsewhere/val.json", "elsewhere/train.json"]):
        for split in ("train", "val"):
            assert read(opened(f"photos/{split}", boxes=boxes)) == expected(of(split, every))
    assert opened("photos/val", boxes="elsewhere/train.json", for_validation=True).targets is None
    os.rename("elsewhere/train.json", "elsewhere/boxes.json")
    refused("may be about", "photos/val", boxes="elsewhere/boxes.json")
    refused(r"data\.boxes.*no file or folder", "photos", boxes="nowhere")
    refused(r"data\.boxes.*no annotations", "photos", boxes=put("other.json", "{}"))


@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("xyxy", lambda box: list(box[1:])),
        ("cxcywh", lambda box: [(box[1] + box[3]) / 2, (box[2] + box[4]) / 2, *xywh(box)[2:]]),
    ],
)
def test_coco_with_other_numbers_is_in_doubt(layout, numbers):
    put("d/a.json", json.dumps(coco(drawn(), numbers)))
    refused(rf"as {layout}.*data\.box_format")
    assert read(opened("d", box_format=layout)) == expected(TRAIN)


@pytest.mark.parametrize("sign", [{"area": 30}, {"segmentation": [[4, 4, 9, 4, 9, 10]]}])
def test_corners_that_fit_as_sizes_are_shown_by_area_or_polygon(sign):
    whole = coco(drawn([Scene("", "a", 60, 60, [("no", 4, 4, 9, 10)])]), lambda box: box[1:])
    whole["annotations"][0] |= sign
    put("d/a.json", json.dumps(whole))
    refused(r"data\.box_format")


def test_yolo_in_pixels_is_refused():
    for s in drawn():
        rows = (" ".join(map(str, [NAMES.index(b[0]), *b[1:]])) for b in s.boxes)
        put(f"d/{s.stem}.txt", "\n".join(rows))
    put("d/classes.txt", "\n".join(NAMES))
    refused(r"from 0 to 1.*data\.box_format")
    assert read(opened("d", box_format="xyxy")) == expected(TRAIN)


def test_a_table_without_telling_headers_needs_the_data_or_the_key():
    rows = [[f"{s.stem}.jpg", box[0], str(xywh(box))] for s in drawn() for box in s.boxes]
    assert read(opened(sheet("d/t.csv", ["image", "label", "bbox"], rows))) == expected(TRAIN[:-1])
    rows = [[f"{s.stem}.jpg", "no", 10, 12, 6, 4] for s in TRAIN]
    sheet("d/t.csv", ["image", "label", "x", "y", "w", "h"], rows)
    refused(r"\[10, 12, 6, 4\].*data\.box_format")
    assert read(opened("d", box_format="cxcywh"))[0][3] == [("no", 7, 10, 13, 14)]


STUDIO = {"x": 10, "y": 20, "width": 20, "height": 40, "rectanglelabels": ["cat"]}


@pytest.mark.parametrize(
    "cells",
    [
        {"label": json.dumps([STUDIO | {"original_width": 50, "original_height": 25}])},
        {
            "region_shape_attributes": '{"name":"rect","x":5,"y":5,"width":10,"height":10}',
            "region_attributes": '{"animal":"cat"}',
        },
        {"annotations": "[{'xmin': 5, 'ymin': 5, 'xmax': 15, 'ymax': 15, 'label': 'cat'}]"},
        {"label_name": "cat", "bbox_x": 5, "bbox_y": 5, "bbox_width": 10, "bbox_height": 10},
    ],
)
def test_other_tools_tables(cells):
    draw("d", Scene("", "a", 50, 25, []))
    sheet("d/export.csv", ["image", *cells], [["a.jpg", *cells.values()]])
    assert read(opened("d")) == [("a", 50, 25, [("cat", 5, 5, 15, 15)])]


def test_a_tables_paths_may_start_above_it():
    rows = [[f"images/{s.stem}.jpg", *b] for s in drawn(folder="d/images") for b in s.boxes]
    path = sheet("d/lists/t.csv", ["path", "label", "x1", "y1", "x2", "y2"], rows)
    assert read(opened(path)) == expected(TRAIN[:-1])


def test_tables_of_labels_are_not_taken_for_boxes():
    names = [f"{scene.stem}.jpg" for scene in drawn()]
    sheet("d/a.csv", None, zip(names, ["box", "3 cats", "objects"] * 3, strict=True))
    sheet("d/b.csv", ["path", "objects"], zip(names, ['["cat"]', "[]", '["a"]'] * 3, strict=True))
    put("d/c.txt", "\n".join(f"{name} {n % 2} 0 1 {n // 5}" for n, name in enumerate(names)))
    for path in ("d/a.csv", "d/b.csv", "d/c.txt", "d"):
        assert opened(path).description == open_collection(path, "").description


def test_a_table_without_a_header():
    rows = [[f"{s.stem}.jpg", *box[1:], box[0]] for s in drawn() for box in s.boxes]
    assert read(opened(sheet("d/t.csv", None, rows), box_format="xyxy")) == expected(TRAIN[:-1])


def test_percent_without_a_sign_is_in_doubt():
    large = drawn([scene._replace(width=400, height=300) for scene in TRAIN])
    rows = [[f"{s.stem}.jpg", b[0], *np.add(b[1:], 0.5)] for s in large for b in s.boxes]
    refused("percent", sheet("d/t.csv", ["path", "label", "xmin", "ymin", "xmax", "ymax"], rows))


def test_a_column_of_classes_is_not_passed_over():
    rows = [[f"{s.stem}.jpg", *box] for s in drawn() for box in s.boxes]
    path = sheet("d/t.csv", ["path", "species", "x1", "y1", "x2", "y2"], rows)
    refused(r"data\.label_column.*species", path)
    assert read(opened(path, label_column="species")) == expected(TRAIN[:-1])
    assert opened(path, label_column="none").targets.names == ["object"]


def test_predictions_read_back_only_where_they_are_named():
    rows = [
        [os.path.abspath(f"d/{s.stem}.jpg"), b[0], 0.9, *b[1:], 0.9]
        for s in drawn()
        for b in s.boxes
    ]
    rows.append([os.path.abspath(f"d/{TRAIN[-1].stem}.jpg"), *[""] * 7])
    path = sheet(
        "d/found.csv", ["path", "label", "confidence", "xmin", "ymin", "xmax", "ymax", "p_no"], rows
    )
    assert read(opened(path)) == read(opened("d", boxes=path)) == expected(TRAIN)
    assert opened("d").targets is None


def test_edges_crowds_and_boxes_without_an_area():
    boxes = [
        ("no", -4, 5, 20, 70),
        ("no", 5, 5, 5, 9),
        ("no", 70, 5, 80, 9),
        ("zébra", 20, 9, 18, 2),
    ]
    whole = coco(drawn([*TRAIN, Scene("", "z", 60, 50, boxes)]))
    whole["annotations"][-1]["iscrowd"] = 1
    put("d/a.json", json.dumps(whole))
    source = opened("d")
    assert read(source)[-1][3] == [("no", 0, 5, 20, 50), ("zébra", 18, 2, 20, 9)]
    assert source.targets.of(len(TRAIN), 50, 60).is_crowd.tolist() == [False, True]
    report = solo.check("d", out="sheet.png")["boxes"]
    name = os.path.abspath("d/z.jpg")
    assert (report["cut"], report["dropped"], report["tiny"][name]) == ({name: 1}, {name: 2}, 1)
    assert (report["crowds"], report["empty_images"]) == (1, 1)
    names = [box[0] for scene in TRAIN for box in scene.boxes] + ["no"]
    assert report["classes"] == {name: names.count(name) for name in NAMES}


def test_resized_images(caplog):
    for scene in TRAIN:
        draw("d", scene._replace(width=2 * scene.width, height=2 * scene.height))
        put(f"d/{scene.stem}.xml", voc(scene))
    doubled = [[(b[0], *np.multiply(b[1:], 2)) for b in scene.boxes] for scene in TRAIN]
    assert [each[3] for each in read(opened("d"))] == doubled and "scaled" in caplog.text
    for scene in drawn():  # here the sizes are wrong, as the boxes show
        put(f"d/{scene.stem}.xml", voc(scene, size=(20, 20)))
    assert read(opened("d")) == expected(TRAIN)
    for scene in TRAIN:
        put(f"d/{scene.stem}.xml", voc(scene, size=(416, 416)))
    refused("416×416.*which size")
    for scene in TRAIN:
        draw("d", scene._replace(width=scene.width // 3, height=scene.height // 3))
        put(f"d/{scene.stem}.xml", voc(scene, size=(0, 0)))
    refused("outside their images.*resized")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_and_polygons_on_the_stored_pixels_turn_with_the_image(orientation):
    pixels = np.zeros((30, 50), np.uint8)
    pixels[4:10, 6:26] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    os.mkdir("d")
    Image.fromarray(pixels).save("d/a.jpg", exif=exif, quality=100)
    upright = np.array(ImageOps.exif_transpose(Image.open("d/a.jpg"))) > 128
    box = ("no", *Image.fromarray(upright).getbbox())
    whole = coco([Scene("", "a", 50, 30, [("no", 6, 4, 26, 10)])])
    whole["annotations"][0]["segmentation"] = [[6, 4, 26, 4, 26, 10, 6, 10]]
    put("d/a.json", json.dumps(whole))
    assert read(opened("d")) == [("a", 30, 50, [box])]
    assert np.array_equal(opened("d").targets.as_masks().read(0), upright)
    put("d/a.json", json.dumps(coco([Scene("", "a", 30, 50, [box])])))
    assert read(opened("d")) == [("a", 30, 50, [box])]


@pytest.mark.parametrize(("suffix", "text"), [("xml", voc), ("txt", yolo)])
def test_an_image_without_a_file_is_in_doubt(suffix, text):
    for scene in drawn()[:-1]:
        put(f"d/{scene.stem}.{suffix}", text(scene))
    put("d/classes.txt", "\n".join(NAMES))
    refused(r"t8\.jpg.*data\.empty_labels")
    assert read(opened("d", empty_labels="absent")) == expected(TRAIN)
    assert read(opened("d", empty_labels="unknown"))[-1][3] is None


def test_a_split_without_annotations_is_never_empty():
    WRITERS["ultralytics"](Path("d"), scenes())
    drawn(TRAIN[:2], "d/images/test")
    put("d/data.yaml", Path("d/data.yaml").read_text("utf-8").replace("test:", "test: images/test"))
    for meaning in ("auto", "absent"):
        source = opened("d", empty_labels=meaning)
        assert not choose_split(source, "test", [], "").targets.known.any()


BOMB = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><annotation>&b;</annotation>'


@pytest.mark.parametrize(
    ("suffix", "text", "words"),
    [
        ("xml", BOMB, "DOCTYPE"),
        ("xml", voc(TRAIN[0])[:-9], r"t0\.xml"),
        ("xml", "", r"t0\.xml is not VOC"),
        ("xml", voc(TRAIN[0]._replace(boxes=[("no", 1, 2, "nan", 4)])), "not finite"),
        ("xml", voc(TRAIN[0]._replace(boxes=[("", 1, 2, 3, 4)])), "no class"),
        ("txt", "3 0.5 0.5 0.1 0.1", "line 1.*no class 3"),
        ("txt", "0 0.5 0.5 0.1 0.1\n0 0.5 0.5", "line 2"),
        ("txt", "0 0,5 0,5 0,1 0,1", r"t0\.txt"),
        ("txt", "0 0.5 0.5 0.1 0.1 0.5 0.5 2", "kpt_shape"),
    ],
)
def test_a_damaged_file_is_named(suffix, text, words):
    for scene in drawn():
        put(f"d/{scene.stem}.{suffix}", {"xml": voc, "txt": yolo}[suffix](scene))
    put("d/classes.txt", "\n".join(NAMES))
    put(f"d/t0.{suffix}", text)
    refused(words)
    assert opened("d", boxes="none").targets is None and len(open_collection("d", "")) == 9


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_changed_value_in_coco_is_read_or_refused(data):
    whole = coco(TRAIN[:2])
    whole["annotations"][0]["segmentation"] = [[1, 1, 9, 1, 9, 9]]
    entry = whole[data.draw(st.sampled_from(sorted(whole)))][0]
    values = [
        None,
        "x",
        -1,
        1e308,
        [],
        [[]],
        {},
        [1, 2, 3],
        [[1e30] * 6],
        {"size": [9, 9], "counts": "zz"},
    ]
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(st.sampled_from(values))
    with tempfile.TemporaryDirectory() as folder:
        drawn(TRAIN[:2], folder)
        put(f"{folder}/a.json", json.dumps(whole))
        try:
            source = opened(folder)
            masks = source.targets.as_masks()
            assert not (masks and masks.known[0]) or masks.read(0).shape == source.read(0).shape[:2]
        except solo.SoloError as error:
            assert error.exit_status == 2


def test_two_sets_of_annotations():
    put("d/a.json", json.dumps(coco(drawn())))
    for scene in TRAIN:
        put(f"d/{scene.stem}.txt", yolo(scene))
    assert read(opened("d")) == expected(TRAIN)  # by the format that names its classes
    put("d/fixed.json", json.dumps(coco([TRAIN[0]._replace(boxes=[("no", 1, 1, 5, 5)])])))
    refused(r"different things.*data\.boxes")
    assert read(opened("d", boxes="a.json")) == expected(TRAIN)


def test_other_files_beside_class_folders_change_nothing():
    for number, scene in enumerate(TRAIN):
        folder = f"d/{'ab'[number % 2]}"
        draw(folder, scene)
        put(f"{folder}/{scene.stem}.txt", f"{number} cats on 2 mats" * (number > 0))
        put(f"{folder}/{scene.stem}.json", '{"width": 3, "caption": "bbox"')
        put(f"{folder}/{scene.stem}.xml", "<annotation><obj")
    plain = open_collection("d", "")
    assert opened("d").targets is None and opened("d").fingerprint() == plain.fingerprint()
    refused(r"\.xml", sought="boxes")
    for number, scene in enumerate(TRAIN):
        put(f"d/{'ab'[number % 2]}/{scene.stem}.xml", voc(scene))
    for source in (open_collection("d", ""), opened("d", "classes")):
        assert (source.targets, source.description) == (None, plain.description)
    assert read(opened("d")) == expected(TRAIN) and opened("d").classes == ["a", "b"]


def test_masks_go_before_boxes_and_each_has_its_splits():
    every = scenes()
    WRITERS["voc"](Path("d"), every)
    os.mkdir("d/SegmentationClass")
    for scene in every[2:7]:
        Image.new("L", scene[2:4], 1).save(f"d/SegmentationClass/{scene.stem}.png")
    put("d/ImageSets/Segmentation/train.txt", "t2\nt3\nt4")
    put("d/ImageSets/Segmentation/val.txt", "v0\nv1")
    assert opened("d").targets.kind == "masks" and "other" in split_names(opened("d"))
    for source in (opened("d", "boxes"), opened("d", boxes="Annotations")):
        assert read(choose_split(source, "val", [], "")) == expected(of("val", every))


@pytest.mark.parametrize(
    ("name", "way"), [("voc", 0), ("coco_2017", 2), ("corners", 1), ("metadata", 0)]
)
def test_a_list_that_solo_writes_keeps_the_boxes(name, way):
    every = scenes()
    paths = WRITERS[name](Path("d"), every)[way]
    source = opened(paths, "classes", label_type="none")
    write_list(Path("keep.csv"), source, [0, 2, 4, 6])
    assert read(opened("keep.csv")) == expected(every[0:8:2])


def test_a_pack_takes_the_images_and_refuses_to_be_given_boxes():
    WRITERS["voc"](Path("d"), scenes())
    with pytest.raises(solo.SoloError, match=r"does not keep.*data\.boxes"):
        solo.pack("d", "packed", boxes="d/Annotations")
    assert len(opened(solo.pack("d", "packed", workers=1))) == 10


@pytest.mark.parametrize("name", ["voc", "coco_2017", "ultralytics", "metadata", "parquet"])
def test_a_pack_says_that_it_lacks_the_boxes(name, caplog):
    for number, paths in enumerate(WRITERS[name](Path("d"), scenes())):
        caplog.clear()
        packed = solo.pack(paths, f"packed{number}", workers=1)
        assert "does not keep" in caplog.text, paths
        assert "boxes" in " ".join(opened(packed).description.notes)


def test_fine_tuning_on_a_pack_takes_no_classes_in_place_of_its_boxes(caplog):
    for number, scene in enumerate(TRAIN):
        draw(f"d/{'ab'[number % 2]}", scene)
    solo.pack("d", "plain", workers=1)
    assert "does not keep" not in caplog.text
    put("d/a.json", json.dumps(coco(TRAIN)))
    solo.pack(solo.pack("d", "first", workers=1), "packed", workers=1)

    def sources(path, kind):
        return open_sources(
            load_config(None, [f"data.train_path={path}"]), (None, None), True, kind
        )

    for kind in ("auto", "boxes"):
        with pytest.raises(solo.SoloError, match=r"pack.*boxes.*task=classes"):
            sources("packed", kind)
    assert sources("packed", "classes")[0].classes == sources("plain", "auto")[0].classes


def test_boxes_go_to_other_processes():
    put("d/a.json", json.dumps(coco(drawn())))
    source = opened("d/a.json")
    assert source.document is None and read(pickle.loads(pickle.dumps(source))) == expected(TRAIN)


def test_check_draws_a_sheet_where_it_does_no_harm(capsys, monkeypatch):
    scene = Scene("", "a", 400, 300, [("zébra", 100, 120, 300, 200)])
    put("d/a.txt", f"2 {' '.join(map(str, centred(scene.boxes[0], scene)))}")
    put("d/classes.txt", "\n".join(NAMES))
    draw("d", scene)
    assert main(["check", "d"]) == 0 and "zébra: 1" in capsys.readouterr().out
    rows, columns = np.nonzero((np.array(Image.open("annotations.png")) == colour_of(2)).all(2))
    assert (columns.min() - 4, columns.max() - 3, rows.max() - 3) == (100, 300, 200)
    put("annotations.png", "mine")
    assert main(["check", "d"]) == 0 and Path("annotations.png").read_text() == "mine"
    assert main(["check", "d", "--out", "annotations.png"]) == 2
    monkeypatch.chdir("d")
    assert main(["check", "."]) == 0 and not Path("annotations.png").exists()


def test_overlays_show_whole_names_in_any_script():
    picture = Image.new("RGB", (40, 30))
    classes = np.array([[0, 1, 2]])
    tinted = draw_mask(picture, classes, ["a", "a name that is wider than the picture"])
    assert tinted.width > 150 and tinted.getpixel((39, 0)) == (0, 0, 0)
    assert tinted.getpixel((20, 0)) == tuple(value // 2 for value in colour_of(1))
    wide = Image.new("RGB", (90, 40))
    cat, dog = (draw_boxes(wide, [[2, 20, 30, 30]], [0], [name]) for name in "猫犬")
    assert cat != dog


def test_names_go_below_a_picture_whose_boxes_they_would_hide():
    picture = Image.new("RGB", (200, 200))
    starts = np.mgrid[0:200:20, 0:200:20].reshape(2, -1).T
    for corners in (np.hstack([starts, starts + 16]), np.hstack([starts, starts + 16])[:1]):
        whole = np.array(draw_boxes(picture, corners, [0] * len(corners), ["red blood cell"]))
        assert not whole[corners[:, 1] + 8, corners[:, 0] + 8].any()
        assert (len(whole) > 200) == (len(corners) > 1)
