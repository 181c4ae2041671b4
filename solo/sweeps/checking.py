"""Finding, before the first point starts, what would stop a later one."""

import json
from pathlib import Path

from solo.config.convert import plain
from solo.config.schema import LINEAR
from solo.config.sweep import Point, describe
from solo.data.dataset import Dataset
from solo.errors import SoloError
from solo.train.api import check_before_launch
from solo.train.launch.layout import find_layout
from solo.train.output.folder import Manifest, check_same, read_manifest
from solo.train.plan import inputs_of, make_plan
from solo.train.preparation import open_data


def check_points(points: list[Point], out: Path, here: bool = True) -> None:
    """Open each point's data and build its model. `here` says that they run on this machine."""
    opened: dict[str, Dataset] = {}
    for point in points:
        cfg, folder = point.cfg, out / point.name
        try:
            check_before_launch(cfg)
            key = json.dumps([plain(cfg.data), cfg.method == LINEAR])
            if key not in opened:
                opened = {key: open_data(cfg)}  # only the last, since they can be large
            plan = make_plan(cfg, find_layout(cfg, check_hardware=here), opened[key].facts)
            if saved := read_manifest(folder):
                inputs = inputs_of(plan.cfg, opened[key])
                wanted = Manifest.of(plan.cfg, inputs, ["precision", "data.executor"])
                check_same(folder, saved, plan.cfg, wanted, "Give another --out.")
        except SoloError as error:
            raise type(error)(f"At {describe(point.values)}: {error}") from None
