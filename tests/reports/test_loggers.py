"""What wandb and TensorBoard get."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import solo
from tests.support import finish, rows, start, tiny
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.slow


def test_tensorboard_continues_and_gets_the_pictures(images):
    config = tiny(images, tensorboard={"enabled": True}, report={"enabled": True})
    stop_after(3, config)
    run = solo.pretrain(config)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train_loss")}
    assert logged == pytest.approx({row["step"]: row["train_loss"] for row in rows(run)})
    assert "report/map" in events.Tags()["images"]


def test_wandb_without_a_login_logs_offline_with_group_and_pictures(images, tmp_path):
    import yaml

    wandb = {"enabled": True, "group": "my-group"}
    Path("c.yaml").write_text(
        yaml.dump(tiny(images, wandb=wandb, report={"enabled": True}, run_dir="run"))
    )
    nobody = dict.fromkeys(("HOME", "WANDB_CONFIG_DIR"), str(tmp_path)) | {"NETRC": "none"}
    env = {"WANDB_MODE": "online", "WANDB_API_KEY": "", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    _, err = finish(start("pretrain", "--config=c.yaml", "--seed=1", env=env | nobody))
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert "logs offline" in err and len(rows("run")) == 6
    assert all(
        text in log.read_bytes() for text in (b"my-group", b"train_loss", b"proj_hidden_dim")
    )
    assert len(list(log.parent.rglob("*.png"))) == 3
