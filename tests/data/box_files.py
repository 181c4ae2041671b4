"""One set of boxes, written as each annotation tool exports it."""

import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import solo
from solo.data.sources.locate import open_collection
from solo.data.sources.options import ReadOptions

NAMES = ["no", "red blood cell", "zébra"]
SPLITS = ("train", "val")


class Scene(NamedTuple):
    split: str
    stem: str
    width: int
    height: int
    boxes: list  # of (name, xmin, ymin, xmax, ymax)


def scenes(seed=0, count=5, same_names=False):
    """The last of each split is empty."""
    random = np.random.default_rng(seed)
    found = []
    for split in SPLITS:
        for number in range(count):
            width, height = random.integers(30, 90, 2).tolist()
            boxes = []
            for _ in range(random.integers(1, 5) * (number < count - 1)):
                xs, ys = (sorted(random.choice(n + 1, 2, False).tolist()) for n in (width, height))
                boxes.append((NAMES[random.integers(3)], xs[0], ys[0], xs[1], ys[1]))
            stem = f"{'im' if same_names else split[0]}{number}"
            found.append(Scene(split, stem, width, height, boxes))
    return found


def put(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding)
    return str(path)


def draw(folder, scene):
    Path(folder).mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(scene).encode())).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(noise).resize((scene.width, scene.height)).save(f"{folder}/{scene.stem}.jpg")


def sheet(path, header, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*filter(None, [header]), *rows])
    return str(path)


def xywh(box):
    return [box[1], box[2], box[3] - box[1], box[4] - box[2]]


def centred(box, scene):
    x, y, w, h = xywh(box)
    return [
        (x + w / 2) / scene.width,
        (y + h / 2) / scene.height,
        w / scene.width,
        h / scene.height,
    ]


def coco(some, numbers=xywh, ids=(3, 17, 90), prefix="", parent=False):
    categories = [
        {"id": i, "name": n, "supercategory": "all"} for i, n in zip(ids, NAMES, strict=True)
    ]
    return {
        "images": [
            {
                "id": s.stem,
                "file_name": f"{prefix}{s.stem}.jpg",
                "width": s.width,
                "height": s.height,
            }
            for s in some
        ],
        "categories": [{"id": 0, "name": "all", "supercategory": "none"}] * parent + categories,
        "annotations": [
            {"image_id": s.stem, "category_id": ids[NAMES.index(box[0])], "bbox": numbers(box)}
            for s in some
            for box in s.boxes
        ],
    }


def voc(scene, filename=None, size=None):
    def corners(box):
        tags = zip(("xmin", "ymin", "xmax", "ymax"), box[1:], strict=True)
        return "<bndbox>" + "".join(f"<{tag}>{n}</{tag}>" for tag, n in tags) + "</bndbox>"

    part = f"<part><name>head</name>{corners((0, 1, 1, 2, 2))}</part><difficult>1</difficult>"
    objects = "".join(
        f"<object>{part}<name>{b[0]}</name>{corners(b)}</object>" for b in scene.boxes
    )
    width, height = size or (scene.width, scene.height)
    return (
        f"<annotation><filename>{filename or scene.stem + '.jpg'}</filename><size><width>{width}"
        f"</width><height>{height}</height></size>{objects}</annotation>"
    )


def yolo(scene):
    rows = ([NAMES.index(box[0]), *centred(box, scene)] for box in scene.boxes)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def of(split, every):
    return [scene for scene in every if scene.split == split]


def _coco_2017(root, every):
    for split in SPLITS:
        some = of(split, every)
        put(root / f"annotations/instances_{split}2017.json", json.dumps(coco(some)))
        captions = coco(some) | {"annotations": [{"image_id": some[0].stem, "caption": "A cell."}]}
        put(root / f"annotations/captions_{split}2017.json", json.dumps(captions))
        people = coco([scene._replace(boxes=scene.boxes[:1]) for scene in some])
        put(root / f"annotations/person_keypoints_{split}2017.json", json.dumps(people))
        for scene in some:
            draw(root / f"{split}2017", scene)
    files = [root / f"annotations/instances_{split}2017.json" for split in SPLITS]
    return [root], [root / "train2017", root / "val2017"], files


def _roboflow_coco(root, every):
    for split, folder in zip(SPLITS, ("train", "valid"), strict=True):
        whole = coco(of(split, every), ids=(1, 2, 3), parent=True)
        put(root / folder / "_annotations.coco.json", json.dumps(whole), "utf-8-sig")
        for scene in of(split, every):
            draw(root / folder, scene)
    archive = shutil.make_archive(root, "zip", root)
    return [root], [root / "train", root / "valid/_annotations.coco.json"], [archive]


def _coco_in_one_folder(root, every):
    for split in SPLITS:
        whole = coco(of(split, every), ids=(0, 1, 2), prefix="C:\\Users\\me\\upload\\")
        put(root / f"{split}.json", json.dumps(whole), "utf-16")
    for scene in every:
        draw(root / "images", scene)
    return [root], [root / "images"], [root / "train.json", root / "val.json"]


def _voc(root, every):
    for scene in every:
        draw(root / "JPEGImages", scene)
        put(root / f"Annotations/{scene.stem}.xml", voc(scene))
    lists = [
        put(root / f"ImageSets/Main/{split}.txt", "\n".join(s.stem for s in of(split, every)))
        for split in SPLITS
    ]
    return [root], [shutil.make_archive(root, "tar", root)], lists


def _labelimg(root, every):
    for scene in every:
        draw(root / scene.split, scene)
        text = voc(scene, filename=f"{every[0].stem}.jpg", size=(0, 0))
        put(root / scene.split / f"{scene.stem}.xml", text)
    return [root], [root / "train", root / "val"]


def _ultralytics(root, every):
    for scene in every:
        draw(root / "images" / scene.split, scene)
        if scene.boxes:
            put(root / "labels" / scene.split / f"{scene.stem}.txt", yolo(scene))
    names = "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
    text = f"path: /content/gone\ntrain: images/train\nval: images/val\ntest:\nnames:\n{names}"
    return [root], [put(root / "data.yaml", text)], [root / "images" / s for s in SPLITS]


def _roboflow_yolo(root, every):
    for scene in every:
        folder = root / scene.split.replace("val", "valid")
        draw(folder / "images", scene)
        put(folder / "labels" / f"{scene.stem}.txt", yolo(scene).replace("\n", "\r\n"), "utf-8-sig")
    put(root / "README.roboflow.txt", "Exported in 2024\n")
    text = f"train: ../train/images\nval: ../valid/images\nnc: 3\nnames: {NAMES}"
    return [root], [put(root / "data.yaml", text)], [root / "train", root / "valid/images"]


def _darknet(root, every):
    for scene in every:
        folder = root / f"obj_{scene.split.replace('val', 'valid')}_data"
        draw(folder, scene)
        put(folder / f"{scene.stem}.txt", yolo(scene))
    put(root / "obj.names", "\n".join(NAMES))
    return [root], [root / "obj_train_data", root / "obj_valid_data"]


def _cvat(root, every):
    images = ""
    for s in every:
        draw(root / "images" / s.split, s)
        boxes = "".join(
            '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*b) for b in s.boxes
        )
        size = f'width="{s.width}" height="{s.height}"'
        images += f'<image name="{s.split}/{s.stem}.jpg" {size}>{boxes}</image>'
    return [root], [put(root / "annotations.xml", f"<annotations>{images}</annotations>")]


def _labelme(root, every):
    for s in every:
        draw(root / s.split, s)
        shapes = [
            {"label": b[0], "shape_type": "rectangle", "points": [b[3:], b[1:3]]} for b in s.boxes
        ]
        whole = {
            "shapes": shapes,
            "imagePath": "x.jpg",
            "imageHeight": s.height,
            "imageWidth": s.width,
        }
        put(root / s.split / f"{s.stem}.json", json.dumps(whole))
    return ([root],)


def _label_studio(root, every):
    tasks = []
    for s in every:
        draw(root / "images", s)
        results = []
        for box in s.boxes:
            percent = np.divide(xywh(box), [s.width, s.height] * 2) * 100
            value = dict(zip(("x", "y", "width", "height"), percent, strict=True))
            value["rectanglelabels"] = [box[0]]
            results.append({"original_width": s.width, "original_height": s.height, "value": value})
        tasks.append(
            {
                "data": {"image": f"/data/upload/1/{s.stem}.jpg"},
                "annotations": [{"result": results}],
            }
        )
    return [root], [put(root / "project-1.json", json.dumps(tasks))]


def _table(header, row_of):
    """`row_of` gives the cells after an image's path."""

    def write(root, every):
        rows = []
        for s in every:
            draw(root / "images" / s.split, s)
            cells = [row_of(box, s) for box in s.boxes] or [[""] * len(row_of((0,) * 5, s))]
            rows += [[f"images/{s.split}/{s.stem}.jpg", *each] for each in cells]
        return [root], [sheet(root / "boxes.csv", header and header.split(), rows)]

    return write


def _open_images(root, every):
    header = [
        "ImageID",
        "Source",
        "LabelName",
        "Confidence",
        "XMin",
        "XMax",
        "YMin",
        "YMax",
        "IsGroupOf",
    ]
    for split in SPLITS:
        rows = []
        for s in of(split, every):
            draw(root / split, s)
            rows += [
                [s.stem, "xclick", n, 1, a / s.width, c / s.width, b / s.height, d / s.height, 0]
                for n, a, b, c, d in s.boxes
            ] or [[s.stem, *[""] * 8]]
        sheet(root / f"{split}-annotations-bbox.csv", header, rows)
    return [root], [root / f"{split}-annotations-bbox.csv" for split in SPLITS]


def _objects(scene):
    return {"bbox": list(map(xywh, scene.boxes)), "category": [box[0] for box in scene.boxes]}


def _metadata(root, every):
    for split in SPLITS:
        for scene in of(split, every):
            draw(root / split, scene)
        rows = ({"file_name": f"{s.stem}.jpg", "objects": _objects(s)} for s in of(split, every))
        put(root / split / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return [root], [root / split / "metadata.jsonl" for split in SPLITS]


def _parquet(root, every):
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"objects": {"feature": {"bbox": {}, "category": {"names": NAMES}}}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    root.mkdir()
    for split in SPLITS:
        rows = []
        for s in of(split, every):
            draw(f"{root}-files", s)
            image = {
                "bytes": Path(f"{root}-files/{s.stem}.jpg").read_bytes(),
                "path": f"{s.stem}.jpg",
            }
            numbers = [NAMES.index(box[0]) for box in s.boxes]
            rows.append({"image": image, "objects": _objects(s) | {"category": numbers}})
        table = pa.Table.from_pylist(rows).replace_schema_metadata(about)
        pq.write_table(table, root / f"{split}-00000.parquet")
    return ([root],)


def _in_percent(box, scene):
    return [box[0], *np.divide(box[1:], [scene.width, scene.height] * 2) * 100]


# Each writes the scenes below a folder, and returns the lists of paths that open all of them.
WRITERS = {
    "coco_2017": _coco_2017,
    "roboflow_coco": _roboflow_coco,
    "coco_in_one_folder": _coco_in_one_folder,
    "voc": _voc,
    "labelimg": _labelimg,
    "ultralytics": _ultralytics,
    "roboflow_yolo": _roboflow_yolo,
    "darknet": _darknet,
    "cvat": _cvat,
    "labelme": _labelme,
    "label_studio": _label_studio,
    "corners": _table(
        "filename width height class xmin ymin xmax ymax", lambda b, s: [s.width, s.height, *b]
    ),
    "sizes": _table(
        "image label left top w h width height", lambda b, s: [b[0], *xywh(b), s.width, s.height]
    ),
    "centres": _table(
        "path label x_center y_center width height", lambda b, s: [b[0], *centred(b, s)]
    ),
    "percent": _table("path label x1% y1% x2% y2%", _in_percent),
    "open_images": _open_images,
    "metadata": _metadata,
    "parquet": _parquet,
}
ONE_FOLDER = {"coco_in_one_folder", "voc", "label_studio"}  # in which names cannot repeat


def opened(paths, sought="auto", **options):
    return open_collection(paths, "IMAGES", ReadOptions(**options).for_targets(sought))


def read(source):
    """Each image's stem and size, with its boxes; or with None if it is unlabelled."""
    found = []
    for index in range(len(source)):
        height, width = source.read(index).shape[:2]
        own = source.targets.of(index, height, width)
        boxes = [
            (source.targets.names[number], *corners)
            for number, corners in zip(own.classes, own.corners.round(4).tolist(), strict=True)
        ]
        stem = Path(source.name(index).split("from ")[-1]).stem
        found.append((stem, width, height, boxes if source.targets.known[index] else None))
    return sorted(found, key=lambda each: (each[:3], each[3] or []))


def expected(every):
    return sorted(tuple(scene[1:]) for scene in every)


TRAIN = of("train", scenes(count=9))


def drawn(some=TRAIN, folder="d"):
    for scene in some:
        draw(folder, scene)
    return some


def refused(words, paths="d", **options):
    with pytest.raises(solo.SoloError, match=words) as error:
        opened(paths, **options)
    assert error.value.exit_status == 2
