import csv
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn

import solo
from solo import distributed, run_files
from solo.data.dataset import open_dataset
from solo.eval import lidar, rankme
from solo.methods import METHODS, Output
from solo.train import ranking
from tests.support import ALL_METHODS, TRIED, build, on_ranks, tiny

ON = {"enabled": True, "lidar_images": 40, "lidar_views": 3}


def config(images, *words, **changes):
    defaults = {"rank_eval": ON, "max_steps": 2, "check_val_every_n_epoch": 0}
    return tiny(images, *words, **(defaults | changes))


def figures(folder):
    metrics = run_files.final_metrics(folder)
    return metrics["rankme"], metrics["lidar"]


@pytest.fixture(scope="module")
def source(images):
    return open_dataset(solo.load_config(tiny(images))).train


def measured(model, source, **options):
    found = ranking.measure_ranks(model, source, **options)
    return found["rankme"], found["lidar"]


def test_a_run_has_the_ranks_of_its_projected_images(images, source, monkeypatch):
    logger = CSVLogger("logs")
    run = solo.pretrain(config(images), logger=logger)
    with open(logger.experiment.metrics_file_path) as file:
        last = list(csv.DictReader(file))[-1]
    assert (float(last["rankme"]), float(last["lidar"])) == figures(run)
    used = {"features": "projector", "rankme_images": 130, "lidar_images": 40, "lidar_views": 3}
    assert run_files.read_summary(run)["rank_eval"] == used

    model = METHODS["simclr"].load_from_checkpoint(run / "last.ckpt").double().eval()
    seen = []
    encode = model.encode
    monkeypatch.setattr(
        model, "encode", lambda views, net: seen.append(views) or encode(views, net)
    )
    assert measured(model, source) == pytest.approx(figures(run), rel=1e-4)
    [plain], [views] = seen
    monkeypatch.undo()
    with torch.no_grad():
        z, of_views = model(plain)["z"], model(views)["z"].view(3, 40, -1).transpose(0, 1)
    assert len(views.flatten(1).unique(dim=0)) == 120
    assert (rankme(z), lidar(of_views)) == pytest.approx(figures(run), rel=1e-4)


def test_the_same_weights_have_the_same_ranks_at_any_batch_and_seed(images):
    start = solo.pretrain(config(images, "simclr", "vit"))
    found = []
    for batch, seed, steps in ((16, 1, 2), (128, 2, 1)):
        cfg = config(images, "simclr", "vit", seed=seed, max_steps=steps)
        cfg["backbone"] = {"weights": str(start)}
        cfg["rank_eval"] = ON | {"features": "backbone"}
        cfg["optimizer"] |= {"global_batch_size": batch, "lr": 1e-30}
        cfg["scheduler"] = {"warmup_start_lr": 0}
        found.append(run_files.final_metrics(solo.pretrain(cfg)))
    for name in ranking.FIGURES:
        assert found[0][name] == pytest.approx(found[1][name], rel=1e-9)
    assert found[0]["effective_rank"] != pytest.approx(found[1]["effective_rank"], rel=0.01)


@pytest.mark.parametrize(
    "method", [m if m in TRIED else pytest.param(m, marks=pytest.mark.matrix) for m in ALL_METHODS]
)
def test_every_method_is_measured_and_stays_as_it_was(method, source):
    model = build(method, rank_eval={"rankme_images": 20, "lidar_images": 10, "lidar_views": 3})
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    found = ranking.measure_ranks(model, source)
    assert 1 < found["rankme"] < 20.1 and 1 < found["lidar"] < 9.1
    has_head = hasattr(model, "projector") or method in ("dino", "dinov2", "dinov3", "ibot")
    assert found["rank_eval"]["features"] == "projector" or not has_head
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("network", ["student", "teacher"])
def test_dino_is_measured_before_the_prototypes_of_the_result(network, source):
    model = build("dino", rank_eval=ON, momentum={"network": network})
    prefix = "momentum_" if network == "teacher" else ""
    head = getattr(model, f"{prefix}head")
    before = measured(model, source)
    for other in (head.last_layer, model.head if prefix else model.momentum_head):
        for weight in other.parameters():
            nn.init.ones_(weight)
    assert measured(model, source) == before
    nn.init.zeros_(head.mlp[-1].weight[2:])
    assert measured(model, source)[0] < 2.01 < before[0]


def test_a_head_that_takes_no_pooled_features_is_left_out(source):
    model = build(rank_eval=ON)
    model.projector = nn.Conv2d(model.features_dim, 4, 1)
    found = ranking.measure_ranks(model, source)
    assert found["rank_eval"]["features"] == "backbone" and found["lidar"] > 1


class Gathering(solo.methods.BaseMethod):
    """Its head looks across ranks, also in eval mode."""

    def build(self, cfg):
        self.head = nn.Linear(self.features_dim, 8)

    def project(self, feats):
        z = self.head(feats)
        return {"z": z - distributed.gather(z).mean(0)}

    def compute_loss(self, batch):
        feats = self.encode(batch.views)
        return Output(F.mse_loss(*(self.project(each)["z"] for each in feats)), feats)


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return Image.fromarray(np.random.default_rng(index).integers(0, 255, (20, 20, 3), np.uint8))


def two_sizes(image):
    corners = np.random.randint(0, 4, 3)
    return [image.crop((c, c, c + s, c + s)) for c, s in zip(corners, (16, 16, 8), strict=True)]


def runs_on_any_layout(images, folder, strategy):
    def run(name, *words, own=None, **changes):
        cfg = config(None if own else images, *words, **changes)
        cfg |= {"strategy": strategy, "run_dir": f"{folder}/{name}"}
        return figures(solo.pretrain(cfg, **(own or {})))

    with solo.rng.seeded("own"):
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    own = {"dataset": Pictures(), "transform": two_sizes, "backbone": net}
    solo.methods.register("gathering")(Gathering)
    try:
        return [
            *run("teacher", "dino", "vit", momentum={"network": "teacher"}),
            *run("own", "dino", own=own, data={"num_classes": None}),
            *run("gathering", "gathering"),
        ]
    finally:
        del METHODS["gathering"]


def runs_on_ranks(images, folder):
    return [runs_on_any_layout(images, folder / name, name) for name in ("ddp", "fsdp")]


@pytest.mark.matrix
def test_ddp_and_fsdp_give_the_ranks_of_one_process(images, tmp_path):
    alone = runs_on_any_layout(images, tmp_path / "alone", "auto")
    for together in on_ranks(2, runs_on_ranks, images, tmp_path):
        assert together == pytest.approx(alone, rel=1e-6)


@pytest.mark.matrix
def test_a_bucket_gives_the_ranks_of_a_disk(images, bucket):
    bucket.put_folder(images / "train", "train")
    cfg = config(images, data={"val_path": None})
    local = solo.pretrain(cfg)
    remote = solo.pretrain(cfg, [f"data.train_path={bucket}/train", f"run_dir={bucket}/run"])
    assert figures(remote) == figures(local)


def test_unreadable_images_are_left_out(images, tmp_path):
    shutil.copytree(images / "train", tmp_path / "train")
    (tmp_path / "train/ant/zzz.png").write_bytes(b"no image")
    damaged = open_dataset(solo.load_config(tiny(tmp_path, data={"val_path": None}))).train
    whole = open_dataset(solo.load_config(tiny(images, data={"val_path": None}))).train
    model = build(rank_eval={"lidar_views": 2})
    assert len(damaged) == 131
    assert measured(model, damaged)[0] == pytest.approx(measured(model, whole)[0], rel=1e-5)


@pytest.mark.parametrize("trouble", ["failure", "signal", "brief signal"])
def test_trouble_in_measuring_does_not_lose_the_run(images, monkeypatch, trouble):
    add = ranking.RankMe.add

    def troubled(self, embeddings):
        if trouble == "failure":
            raise torch.OutOfMemoryError("out of memory")
        os.kill(os.getpid(), signal.SIGTERM)
        add(self, embeddings)

    monkeypatch.setattr(ranking.RankMe, "add", troubled)
    monkeypatch.setattr(ranking, "_SECONDS_AFTER_SIGNAL", 0 if trouble == "signal" else 600)
    summary = run_files.read_summary(solo.pretrain(config(images)))
    assert summary["step"] == 2
    warned = any("RankMe and LiDAR were not measured" in text for text in summary["warnings"])
    assert warned == (summary["lidar"] is None) == (trouble != "brief signal")


def test_auto_follows_the_number_of_images_alone():
    sizes = [len(ranking._sample(n, "auto", 512, 25_600)) for n in (100, 6000, 50_000, 2_000_000)]
    assert sizes == [100, 512, 1000, 25_600]


@pytest.mark.gpu
def test_a_gpu_gives_the_ranks_of_a_cpu(images):
    on_gpu = solo.pretrain(config(images, accelerator="gpu", devices=1, compile=False))
    model = METHODS["simclr"].load_from_checkpoint(on_gpu / "last.ckpt", map_location="cpu")
    source = open_dataset(solo.load_config(tiny(images))).train
    assert figures(on_gpu) == pytest.approx(measured(model.double(), source), rel=1e-4)
