"""What wandb and TensorBoard get."""

import shlex
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import solo
from solo.train.loggers import Tracker
from tests.support import finish, rows, start, tiny
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.slow


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    payload = b""
    while position + 7 <= len(content):  # LevelDB's log format, in blocks of 32 KiB
        if -position % 32768 < 7:
            position += -position % 32768
            continue
        size = int.from_bytes(content[position + 4 : position + 6], "little")
        kind = content[position + 6]
        payload += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def wandb_history(folder):
    """Run id -> the steps in its offline files."""
    found = {}
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(path):
            if any("train_loss" in (item.key, *item.nested_key) for item in record.history.item):
                found.setdefault(path.stem, []).append(record.history.step.num)
    return found


def wandb_tracker(folder, step=0):
    return Tracker(solo.load_config(tiny(None, wandb={"enabled": True})), Path(folder), "id", step)


@pytest.fixture
def online(monkeypatch):
    """A stand-in for wandb in online mode."""
    wandb = mock.MagicMock(run=None)
    wandb.setup().settings.mode = "online"
    wandb.init.return_value.configure_mock(dir="run/wandb/run-1/files", offline=False)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def test_wandb_never_gets_to_its_prompt(online, caplog):
    online.login.return_value = False
    wandb_tracker("run")
    online.login.assert_called_once_with(prompt=False, verify=False)
    assert [call.kwargs.get("mode") for call in online.init.call_args_list] == ["offline"]
    assert "wandb login" in caplog.text


def test_wandb_gets_tags_notes_the_commit_and_the_final_figures(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-secret")
    Path("run").mkdir()
    Path("run/run.json").write_text('{"git": {"commit": "abc123"}}')
    wandb = {"enabled": True, "tags": ["ablation", "x" * 70], "notes": "For ${oc.env:TOKEN}"}
    with Tracker(solo.load_config(tiny(None, wandb=wandb)), Path.cwd() / "run", "id", 0) as tracker:
        tracker.log({"step": 1, "train_loss": 1.0})
        Path("run/backbone").mkdir()
        Path("run/backbone/config.json").touch()
        Path("run/summary.json").write_text('{"format_version": 1, "step": 1, "lidar": 7.5}')
    [path] = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (list(run.tags), run.notes) == (["ablation", "x" * 64], "For ${oc.env:TOKEN}")
    assert "abc123" in next(item.value_json for item in run.config.update if item.key == "git")
    figures = {item.key: item.value_json for record in records for item in record.summary.update}
    assert figures["lidar"] == "7.5" and b"hunter2" not in path.read_bytes()


def test_a_slow_upload_is_given_up_with_the_command_that_completes_it(online, caplog):
    online.init.return_value.finish.side_effect = TimeoutError
    wandb_tracker("run").close(failed=False)
    settings = online.init.call_args.kwargs["settings"]
    assert 0 < settings["finish_timeout"] < 600 and settings["finish_timeout_raises"]
    assert "wandb sync run/wandb/run-1" in caplog.text


def test_the_printed_command_uploads_every_offline_start_as_one_resumed_run(capsys):
    Path("my run").mkdir()
    for step in (0, 1):
        tracker = wandb_tracker(Path("my run").absolute(), step)  # wandb's service has its own cwd
        tracker.log({"step": step + 1, "train_loss": 1.0})
        tracker.close(failed=False)
    starts = list(Path("my run/wandb").glob("offline-run-*/*.wandb"))
    runs = [next(r.run for r in wandb_records(path) if r.HasField("run")) for path in starts]
    assert [(run.run_id, run.resume) for run in runs] == [("id", True)] * 2
    command = shlex.split(capsys.readouterr().out.rpartition("with: ")[2])
    _, err = finish(start(*command, "--dry-run", program=["-m"]))
    assert "Would sync 2 run" in err


def test_tensorboard_continues_and_gets_the_pictures(images):
    config = tiny(images, tensorboard={"enabled": True}, report={"enabled": True})
    stop_after(3, config)
    run = solo.pretrain(config)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train_loss")}
    assert logged == pytest.approx({row["step"]: row["train_loss"] for row in rows(run)})
    assert "report/map" in events.Tags()["images"]


@pytest.mark.matrix
def test_wandb_without_a_login_logs_offline_with_group_and_pictures(images, tmp_path):
    import yaml

    wandb = {"enabled": True, "group": "my-group"}
    Path("c.yaml").write_text(
        yaml.dump(tiny(images, wandb=wandb, report={"enabled": True}, run_dir="run"))
    )
    nobody = dict.fromkeys(("HOME", "WANDB_CONFIG_DIR"), str(tmp_path)) | {"NETRC": "none"}
    with socket.socket() as closed:  # the only server that wandb is told of
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"WANDB_MODE": "online", "WANDB_API_KEY": "", "WANDB_BASE_URL": url}
        _, err = finish(start("pretrain", "--config=c.yaml", "--seed=1", env=env | nobody))
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert "not logged in" in err and len(rows("run")) == 6
    assert all(
        text in log.read_bytes() for text in (b"my-group", b"train_loss", b"proj_hidden_dim")
    )
    assert len(list(log.parent.rglob("*.png"))) == 3
