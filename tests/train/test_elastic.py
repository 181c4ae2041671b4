"""Under torchrun: what an elastic job refuses, and ranks that are idle."""

import json
import signal
from pathlib import Path
from unittest import mock

import pytest

import solo
from solo import torchrun
from solo.errors import StorageError
from solo.train import elastic
from solo.train.launch.layout import Layout
from tests.support import finish, saved_backbone, start, tiny


@pytest.fixture
def as_worker(monkeypatch):
    """The only process of a job that may grow."""
    settings = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 PET_NNODES=1:2 TORCHELASTIC_RUN_ID=a"
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        (["optimizer.batch_size=16"], r"optimizer.global_batch_size in its place \(16 "),
        (["auto_resume.enabled=false"], "give a new run_dir"),
        (["num_nodes=2"], "Set num_nodes=1"),
        (["sync_batchnorm=false"], "Set sync_batchnorm=true"),
        (["optimizer.micro_batch_size=8"], "Use accumulate_grad_batches"),
        (["backbone.name=resnet18", "backbone.kwargs.drop_rate=0.5"], "Turn those layers off"),
    ],
)
def test_keys_that_tie_the_result_to_the_layout_are_refused(as_worker, images, keys, remedy):
    with pytest.raises(solo.ConfigError, match=remedy):
        solo.pretrain(tiny(images, run_dir="run"), keys)
    assert not Path("run").exists()


def test_a_batch_that_is_cut_to_the_layout_is_refused(as_worker, images):
    keys = [f"data.train_path={images}/val", f"data.val_path={images}/train"]
    keys.append(f"backbone.weights={saved_backbone('m', 'small_cnn')}")
    with pytest.raises(solo.ConfigError, match=r"Set optimizer\.global_batch_size=10\."):
        solo.linear({}, keys)


def test_torchruns_harmful_defaults_are_named(as_worker, images, monkeypatch, caplog):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    solo.pretrain(tiny(images, max_steps=1))
    assert "--max-restarts" in caplog.text and torchrun.OWN_STORE in caplog.text


def test_a_folder_on_one_nodes_disk_is_refused():
    Path("run.json").write_text('{"run_id": "ours"}')
    elastic.check_folder_is_shared(Path(), "ours", 0)
    for folder in (Path(), Path("missing")):
        with pytest.raises(solo.ConfigError, match="Set run_dir to a bucket's URL"):
            elastic.check_folder_is_shared(folder, "another", 0)


@pytest.mark.parametrize(
    ("keys", "available", "working"),
    [([], 8, 8), ([], 7, 6), (["accumulate_grad_batches=4"], 5, 3), (["mixup=0.2"], 8, 6)],
)
def test_the_most_ranks_work_that_divide_the_batch(keys, available, working):
    cfg = solo.load_config({}, ["optimizer.global_batch_size=24", *keys], linear=True)
    last = elastic.with_idle_ranks(cfg, Layout((), 1, available, available - 1, local_rank=0))
    assert (last.world_size, last.processes) == (working, available)
    assert last.is_idle == (working < available)


@pytest.mark.parametrize(
    ("error", "ends"), [(solo.ConfigError("a"), True), (StorageError(), False)]
)
def test_only_a_mistake_ends_the_agent(monkeypatch, error, ends):
    monkeypatch.setattr(torchrun, "find_agent", lambda: torchrun.Agent(77, "1:2", 9))
    with mock.patch("os.kill") as kill:
        torchrun.prevent_restarts(error)
    assert kill.mock_calls == [mock.call(77, signal.SIGTERM)] * ends


@pytest.mark.matrix
def test_an_idle_rank_waits_and_all_end_alike():
    """The runs follow each other in the agent's store, as restarts do."""
    options = ["--nnodes", "1:1", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1"]
    program = ("-m", "torch.distributed.run", *options, "-m", "tests.train.roster_cases")
    agent = start(program=program, env={"GLOO_SOCKET_IFNAME": "lo"})
    finish(agent)
    endings = ["2 No rights.", "143 Stopped by SIGTERM. Saved.", "sum-3"]
    for rank in range(3):
        assert json.loads(Path(f"{rank}.json").read_text()) == [endings, "1:1", agent.pid]
