"""`--devices`, and the commands under torchrun."""

import contextlib
import json
import os
import signal
import socket
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import solo
from solo.cli import main
from solo.data.sources.base import ArraySource
from solo.errors import warnings_once
from solo.inference import sharing, team
from solo.inference.devices import on_devices
from solo.inference.features import Extractor
from solo.inference.team import Seat, Team
from tests.support import finish, make_folders, members, photo, saved_backbone, start, wait_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("model"), "small_cnn")


def every_command(model, out):
    """What each gives, and the warnings."""
    options = {"device": "cpu", "batch_size": 7, "size": 8}
    with warnings_once() as warnings:
        arrays = np.load(solo.embed(model, "train", f"{out}.npz", patches=True, **options))
        folder = solo.embed(model, "train", f"{out}/parts", fit="tiles", tile_size=9, **options)
        results = [
            {name: array.tobytes() for name, array in arrays.items()},
            pq.read_table(folder).to_pydict(),
            solo.knn(model, "train", "val", **options),
            solo.search(model, "train", "val/ant/000.png", **options),
            solo.evaluate(model, "train", "val", "all", out=f"{out}/e", **options).as_json(),
            solo.predict(f"{out}/e", "train", f"{out}/p.csv", **options).read_text(),
            solo.curate(model, "train", f"{out}/c", **options).pick,
        ]
    return results, warnings


class Pictures:
    """A Dataset that works only in the process that made it."""

    def __init__(self, fault=None):
        self.home, self.fault = os.getpid(), fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.fault == "killed" and os.getpid() != self.home:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault and os.getpid() != self.home:
            raise self.fault("only here")
        return photo(16, 16, index)


def on_helpers(count, command):
    def when_ready():
        team.current.get().are_ready(wait=True)
        return command()

    return on_devices(when_ready, count, "cpu")


@pytest.mark.matrix
def test_results_and_warnings_are_those_of_one_process(model, tmp_path, monkeypatch):
    make_folders(tmp_path, 90, 15)
    for path in [*sorted(Path("train/ant").iterdir())[7:14], Path("train/cat/089.png")]:
        path.write_bytes(b"damaged")  # a whole batch, and one more
    here = []
    run = Extractor._run
    monkeypatch.setattr(Extractor, "_run", lambda *a: here.append(1) or run(*a))
    alone = every_command(model, "alone")
    batches = len(here)

    def together():
        here.clear()
        assert every_command(model, "together") == alone
        assert 0.35 < len(here) / batches < 0.65
        with pytest.raises(solo.DataError, match="same path on every node"):
            solo.embed(model, Pictures(FileNotFoundError), "lacking.npz", batch_size=4)
        return team.current.get().children

    assert all(child.returncode is not None for child in on_helpers(2, together))
    assert "Left out 8 images" in " ".join(alone[1]) and not Path("lacking.npz").exists()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "said"), [("killed", "Rank 1 has ended unexpectedly"), (KeyError, "only here")]
)
def test_a_helpers_failure_ends_the_command(model, fault, said):
    with pytest.raises(solo.TrainingError, match=said):
        on_helpers(2, lambda: solo.embed(model, Pictures(fault), "f.npz", batch_size=4))
    assert not Path("f.npz").exists()


def test_a_small_job_does_not_wait_for_its_helpers(model, images, monkeypatch):
    monkeypatch.setattr(team, "_HELPER", "import time; time.sleep(600)")
    assert (
        main(["embed", model, str(images / "val"), "--out=f.npz", "--devices=2", "--batch-size=2"])
        == 0
    )
    assert len(np.load("f.npz")["paths"]) == 11


@pytest.mark.parametrize("words", ["0", "two", "0,0", "1.5", "2 --device cuda:1"])
def test_wrong_devices_are_refused(model, words, capsys):
    assert main(["embed", model, ".", "--out=f.npz", "--devices", *words.split()]) == 2
    assert "--devices" in capsys.readouterr().err


def test_each_process_has_its_own_gpu():
    assert [Seat(index, 2).gpu(4) for index in (0, 1)] == [0, 1]
    assert [Seat(index, 2, (3, 1)).gpu(4) for index in (0, 1)] == [3, 1]
    assert Seat(1, 2, may_have_own_gpu=True).gpu(1) == 0
    with pytest.raises(solo.ConfigError, match="asks for GPU 1, but this node has 1"):
        Seat(0, 2).gpu(1)


@pytest.mark.gpu
def test_a_listed_gpu_is_used(model, images):
    devices = on_devices(lambda: Extractor(model).device, [0], "auto")
    assert str(devices) == "cuda:0"
    on_gpu = np.load(solo.embed(model, images / "val", "gpu.npz", devices=[0], workers=0))
    on_cpu = np.load(solo.embed(model, images / "val", "cpu.npz", device="cpu"))
    np.testing.assert_allclose(on_gpu["embeddings"], on_cpu["embeddings"], atol=1e-2)


@pytest.mark.parametrize("batch_size", [7, 128, 1000])
def test_nodes_share_no_block_and_keep_the_batches(batch_size):
    source = ArraySource("images", np.zeros((9001, 1, 1, 1)), [0] * 9001, ["a"])
    source.remote_bytes = 1
    runs = sharing.runs_of(source, batch_size)
    apart, together = (
        sharing.tasks_of(source, runs, batch_size, Team(is_one_node=is_one, helpers=[None]))
        for is_one in (False, True)
    )
    blocks = [np.unique(source.blocks().of(np.array(task.what))) for task in apart]
    assert len(apart) > 1 and np.concatenate(blocks).tolist() == list(range(len(source.blocks())))
    batches = [
        [batch for task in tasks for batch in sharing.slices(task.what, batch_size)]
        for tasks in (apart, together)
    ]
    assert batches[0] == batches[1]
    assert [index for batch in batches[0] for index in batch] == list(range(9001))


@contextlib.contextmanager
def started(*words, **how):
    process = start(*words, **how)
    try:
        yield process
    finally:
        for pid in members(process.pid):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.matrix
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_no_helper_outlives_a_stopped_command(model, images, signum):
    words = ["embed", model, images / "train", "--out=emb", "--size=700", "--devices=2"]
    with started(*words, "--device=cpu", "--batch-size=1") as process:
        wait_for(Path("emb/UNFINISHED.txt").exists, process)
        assert len(members(process.pid)) >= 2
        (os.killpg if signum == signal.SIGINT else os.kill)(process.pid, signum)
        _, err = finish(process, 130 if signum == signal.SIGINT else -signum)
        wait_for(lambda: not members(process.pid), seconds=30)
    assert "Traceback" not in err


ON_EACH_NODE = """
import json, sys, solo
from solo.cli import main
bucket, model = sys.argv[1:]
common = ["--device=cpu", "--batch-size=32"]
statuses = [
    main(["embed", model, f"{bucket}/tars", f"--out={bucket}/emb", *common]),
    main(["embed", model, f"{bucket}/tars", "--out=own.npz", *common]),
    main(["embed", model, "only-here", "--out=lacking.npz", "--device=cpu", "--batch-size=2"]),
]
matches = solo.search(model, f"{bucket}/emb", "only-here/ant/000.png", k=1, device="cpu")
json.dump([statuses, matches[0].path], open("outcome.json", "w"))
"""


@pytest.mark.matrix
def test_two_nodes_without_a_shared_disk(model, tmp_path, bucket):
    """Each has its own folder and cache, and the second has neither the model nor some images."""
    make_folders(tmp_path, 400, 9)
    files = sorted(Path("train").rglob("*.png"))
    for number in range(4):
        with tarfile.open("shard.tar", "w") as archive:
            for path in files[number::4]:
                archive.add(path, path.name)
        bucket.put(f"tars/{number}.tar", Path("shard.tar").read_bytes())
    for node in ("node0", "node1"):
        Path(node).mkdir()
    Path("val").rename("node0/only-here")
    Path("node0/model").symlink_to(model)
    # Each node sees its own folder under this path.
    script = ON_EACH_NODE.replace('"only-here"', '"/proc/self/cwd/only-here"')
    Path("script.py").write_text(script)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        nodes = []
        for rank in (0, 1):
            words = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1"]
            words += [f"--master-port={port}", tmp_path / "script.py", bucket, "model"]
            env = {"SOLO_CACHE_DIR": str(tmp_path / f"cache{rank}")}
            how = {"program": ("-m", "torch.distributed.run"), "env": env, "cwd": f"node{rank}"}
            nodes.append(stack.enter_context(started(*words, **how)))
        (out, err), (others_out, others_err) = map(finish, nodes)
    assert out.count("Embeddings:") == 2 and "same path on every node" in err
    assert not others_out and "Error" not in others_err
    outcomes = [json.loads(Path(f"node{rank}/outcome.json").read_text()) for rank in (0, 1)]
    assert outcomes[0] == outcomes[1] and outcomes[0][0] == [0, 0, 2]
    assert os.listdir("node1") == ["outcome.json"]
    assert Path("cache1/drafts").exists()  # where it made the parts that it uploaded
    alone = np.load(solo.embed(model, f"{bucket}/tars", "alone.npz", batch_size=32))
    np.testing.assert_array_equal(np.load("node0/own.npz")["embeddings"], alone["embeddings"])
    for part in solo.embed(model, f"{bucket}/tars", "parts", batch_size=32).glob("*.parquet"):
        assert bucket.get(f"emb/{part.name}") == part.read_bytes()


DIES_ONCE = """
import os, sys
from solo.cli import main
from solo.inference.features import Extractor
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    run, left = Extractor._run, [1] * 8
    Extractor._run = lambda *a: run(*a) if left and left.pop() else os.kill(os.getpid(), 9)
sys.exit(main())
"""


@pytest.mark.matrix
def test_torchrun_restarts_a_job_whose_rank_has_died(model, images):
    Path("script.py").write_text(DIES_ONCE)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    words += [f"--master-port={port}", "script.py", "embed", model, images / "train"]
    words += ["--out=emb", "--batch-size=4", "--device=cpu"]
    with started(*words, program=("-m", "torch.distributed.run")) as process:
        out, err = finish(process)
    assert out == "Embeddings: emb\n" and err.count("IMAGES:") == 2
    alone = solo.embed(model, images / "train", "alone", batch_size=4)
    assert pq.read_table("emb").equals(pq.read_table(alone))
