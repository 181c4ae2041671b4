"""A run that was stopped under an earlier reading of its files never goes on with other data."""

import json
from pathlib import Path

import numpy as np
import pytest

import solo
from tests.data.scenes import lay_out, save, scene
from tests.support import tiny
from tests.train.test_resume import stop_after


def stopped_by_version_2(method, path, *reading):
    """`reading` has the overrides that read the files as that version did."""
    changes = {"optimizer": {"global_batch_size": 4}, "max_steps": 2, "run_dir": "run"}
    config = tiny(None, method, data={"train_path": path}, **changes)
    del config["data"]["num_classes"]
    stop_after(1, config, *reading)
    manifest = json.loads(Path("run/run.json").read_text()) | {"format_version": 2}
    del manifest["annotations"], manifest["data"]
    Path("run/run.json").write_text(json.dumps(manifest))
    return config


@pytest.mark.parametrize(("method", "path"), [("simclr", "set"), ("detcon", "set/all.txt")])
def test_masks_that_are_found_now_do_not_slip_in(method, path):
    lay_out("images/{n}.jpg", "gt/{n}.png")
    Path("set/all.txt").write_text("\n".join(f"images/{n:03}.jpg" for n in range(10)))
    config = stopped_by_version_2(method, path, "data.masks=none")
    with pytest.raises(solo.ConfigError, match=r"has changed since.*data\.masks=none"):
        solo.pretrain(config)
    assert (solo.pretrain(config, ["data.masks=none"]) / "summary.json").exists()


def test_nor_do_masks_whose_soft_edges_are_cut_now():
    for n in range(4):
        save(f"set/images/{n}.png", scene(n)[0])
        save(f"set/masks/{n}.jpg", np.uint8(255) * (scene(n)[1] > 0))
    with pytest.raises(solo.ConfigError, match=r"data\.masks points to has changed"):
        solo.pretrain(stopped_by_version_2("detcon", "set"))
