"""FSDP's checkpoints, and nodes that share no disk."""

# ruff: noqa: SIM118 (a bucket is no dict)

import contextlib
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import solo
from solo import distributed, storage
from solo.checkpoints import read_checkpoint, read_outline
from solo.checkpoints.rows import Rows
from solo.methods import METHODS
from solo.runs import checkpoint_files
from solo.runs.checkpoint_files import SafeCheckpointIO
from solo.runs.work_folder import WorkFolder
from tests.support import on_ranks, saved_backbone, tiny
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.slow

FSDP = "strategy=fsdp"


def recipe(images):
    saving = {"every_n_steps": 2}
    config = tiny(images, "byol", "vit", optimizer={"name": "adamw", "lr": 0.01}, checkpoint=saving)
    return config | {"check_val_every_n_epoch": 0}


def assert_same_state(ours, theirs, tolerance=1e-9):
    a, b = (read_checkpoint(storage.as_path(run) / "last.ckpt") for run in (ours, theirs))
    for state in (a, b):
        state["optimizer"] = state["optimizer_states"][0]["state"]
    for key in ("global_step", "state_dict", "optimizer"):
        torch.testing.assert_close(a[key], b[key], atol=tolerance, rtol=tolerance)


@contextlib.contextmanager
def only_on_first_node(folder):
    """The other ranks find nothing in `folder`, and fail if they open or make anything there."""
    active, stat = [distributed.rank() > 0], os.stat

    def is_hidden(path):
        return active[0] and isinstance(path, str | Path) and str(path).startswith(str(folder))

    def audit(event, arguments):
        if event in ("open", "os.mkdir", "os.scandir", "os.listdir"):
            assert not is_hidden(arguments[0]), arguments

    def hidden_stat(path, **options):
        return stat("/no/such/file" if is_hidden(path) else path, **options)

    sys.addaudithook(audit)
    try:
        with mock.patch.object(os, "stat", hidden_stat):
            yield
    finally:
        active[0] = False


@contextlib.contextmanager
def bytes_read():
    """Of shard files, by their names."""
    read, found = storage.read_range, {}

    def counted(path, offset, length):
        if str(path).endswith(".bin"):
            found[Path(path).name] = found.get(Path(path).name, 0) + length
        return read(path, offset, length)

    with mock.patch.object(storage, "read_range", counted):
        yield found


def copy_run(source, target):
    distributed.on_first_rank(lambda: shutil.copytree(source, target))
    return f"run_dir={target}"


def flip_a_bit(run):
    shards = read_outline(run / "last.ckpt")["shards"]["folder"]
    file = run / "checkpoint-shards" / shards / "rank-1.bin"
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content)


def on_a_shared_disk(images, root):
    config = recipe(images)
    callback = ModelCheckpoint(root / "callback", every_n_train_steps=6)
    keys = [FSDP, f"run_dir={root / 'whole'}", "checkpoint.keep_prev=true"]
    solo.pretrain(config, keys, callbacks=callback)
    with mock.patch.object(distributed, "whole", side_effect=_only_plain):
        stop_after(3, config, FSDP, f"run_dir={root / 'stopped'}")

    resumed = copy_run(root / "stopped", root / "resumed")
    with bytes_read() as read:
        stop_after(4, config, FSDP, resumed)
    assert set(read) == {f"rank-{distributed.rank()}.bin"}
    solo.pretrain(config, [FSDP, resumed])

    damaged = copy_run(root / "stopped", root / "damaged")
    distributed.on_first_rank(lambda: flip_a_bit(root / "damaged"))
    solo.pretrain(config, [FSDP, damaged])
    _refuses_what_is_not_finite_on_one_rank(root / "nan")


def _only_plain(tensor):
    assert not distributed.is_sharded(tensor)
    return tensor


def _refuses_what_is_not_finite_on_one_rank(folder):
    values = torch.full((1,), torch.nan if distributed.rank() else 1.0)
    parts = {"global_step": 1}, {"state_dict/w": Rows(values, distributed.rank(), torch.Size([2]))}
    io = SafeCheckpointIO(WorkFolder(folder))
    with io.sharded(True, 60), mock.patch.object(checkpoint_files, "split", return_value=parts):
        io.save_checkpoint({}, folder / "last.ckpt")
    with pytest.raises(solo.TrainingError, match="w is not finite after step 1"):
        io.check()
    assert not (folder / "last.ckpt").exists()


def without_a_shared_disk(images, shared, root, bucket):
    config = recipe(images)
    disk = root / "first node"
    os.environ["SOLO_CACHE_DIR"] = str((root if distributed.rank() else disk) / "cache")
    stopped = copy_run(shared / "stopped", disk / "run")
    solo.load_config(config)  # whose imports register tiny_cnn
    start = distributed.on_first_rank(lambda: saved_backbone(disk / "start", "tiny_cnn"))
    with only_on_first_node(disk):
        with pytest.raises(solo.ConfigError, match="the nodes do not share"):
            solo.pretrain(config, [FSDP, stopped])
        solo.pretrain(config, [stopped])

        stop_after(1, config, f"run_dir={bucket}/run")
        stop_after(3, config, FSDP, f"run_dir={bucket}/run")
        solo.pretrain(config, [FSDP, f"run_dir={bucket}/run"])

        net = distributed.on_first_rank(lambda: solo.load_backbone(start))
        before = net.state_dict()["0.weight"].clone()
        asked = {"name": "auto", "weights": start, "frozen_share": 0.0}
        tuned = tiny(images, max_steps=2, backbone=asked)
        solo.pretrain(tuned, [f"run_dir={disk / 'tuned'}"], backbone=net)
        weights = distributed.gather_objects(net.state_dict()["0.weight"])
        assert torch.equal(*weights)
        assert not torch.equal(weights[0], before)


@pytest.fixture(scope="module")
def root(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    solo.pretrain(recipe(images), [f"run_dir={root / 'one'}"])
    on_ranks(2, on_a_shared_disk, images, root)
    return root


def steps_with_shards(run):
    return sorted(int(path.name.split("-")[1]) for path in (run / "checkpoint-shards").iterdir())


@pytest.mark.matrix
def test_shards_resume_bit_for_bit_and_fall_back(root):
    assert_same_state(root / "whole", root / "one")
    assert_same_state(root / "resumed", root / "whole", 0)
    assert_same_state(root / "damaged", root / "whole", 0)
    assert (root / "damaged/last.ckpt.damaged").exists()


def test_only_the_shards_of_kept_checkpoints_stay(root):
    assert steps_with_shards(root / "resumed") == [4, 6]
    assert steps_with_shards(root / "whole") == [2, 4, 6]
    assert read_checkpoint(root / "whole/step-2.ckpt")["global_step"] == 2


@pytest.mark.matrix
def test_nodes_need_no_shared_disk(root, images, tmp_path, bucket):
    on_ranks(2, without_a_shared_disk, images, root, tmp_path, str(bucket))
    assert_same_state(tmp_path / "first node/run", root / "one")
    assert_same_state(f"{bucket}/run", root / "one")
    shards = [key.split("-")[2] for key in bucket.keys() if key.endswith(".bin")]
    assert shards == ["4", "4", "6", "6"]


def test_shards_resume_in_one_process(root, images):
    run = solo.pretrain(recipe(images), [copy_run(root / "stopped", Path("run").absolute())])
    assert_same_state(run, root / "one")
    assert not (run / "checkpoint-shards").exists()


@pytest.mark.matrix
def test_shards_resume_on_more_ranks_than_some_tensors_have_rows(root, images, tmp_path):
    config = recipe(images)
    run = copy_run(root / "stopped", tmp_path / "run")
    on_ranks(4, stop_after, 4, config, FSDP, run)
    assert_same_state(solo.pretrain(config, [run]), root / "one")


def test_a_sharded_checkpoint_is_a_model(root, bucket):
    bucket.put_folder(root / "resumed", "run")
    expected = solo.load_backbone(root / "one").state_dict()
    size = sum(tensor.numel() * 8 for tensor in expected.values())
    for model in (root / "whole/last.ckpt", f"{bucket}/run/last.ckpt"):
        with bytes_read() as read:
            torch.testing.assert_close(solo.load_backbone(model).state_dict(), expected)
        assert sum(read.values()) == size
        method = METHODS["byol"].load_from_checkpoint(model)
        torch.testing.assert_close(method.backbone.state_dict(), expected)
    for model in (root / "whole", *(root / "callback").iterdir()):
        torch.testing.assert_close(solo.load_backbone(model).state_dict(), expected)


def test_a_checkpoint_without_its_shards_says_so(root):
    shutil.copy(root / "whole/last.ckpt", "copy.ckpt")
    with pytest.raises(solo.DataError, match=r"strategy=fsdp.*checkpoint-shards.*Copy that folder"):
        solo.load_backbone("copy.ckpt")
