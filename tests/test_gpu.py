"""What only a GPU can show: `make test-gpu`."""

import math

import numpy as np
import pytest
import torch

import solo
from solo.data.augment.views import Augmented
from solo.data.dataset import open_dataset
from solo.data.loader import Pipeline
from solo.data.order import TrainOrder
from solo.plan.resolve import resolve_for_loading
from tests.support import (
    CASES,
    assert_same_run,
    build,
    checkpoint,
    make_folders,
    random_batch,
    rows,
    saved_backbone,
    tiny,
)
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.gpu
cases = pytest.mark.parametrize("case", CASES, ids="-".join)
GPU = {"accelerator": "gpu", "devices": 1}


@cases
@pytest.mark.parametrize("executor", ["workers", "device"])
def test_a_gpu_gives_the_cpus_result(images, case, executor):
    config = tiny(images, *case, data={"executor": executor}, knn_eval={"enabled": True})
    assert_same_run(solo.pretrain(config | GPU, ["run_dir=gpu"]), solo.pretrain(config), 1e-7)


@cases
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_one_gpus_result(images, case, strategy):
    config = tiny(images, *case, knn_eval={"enabled": True}, **GPU)
    two = solo.pretrain(config, ["devices=2", f"strategy={strategy}", "run_dir=two"])
    assert_same_run(two, solo.pretrain(config))


@cases
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_mixed_precision_resumes_exactly(images, case, precision):
    config = tiny(
        images,
        *case,
        precision=precision,
        deterministic=True,
        optimizer={"name": "adamw", "lr": 0.01},
        **GPU,
    )
    try:
        stop_after(3, config)
        assert_same_run(solo.pretrain(config), solo.pretrain(config, ["run_dir=whole"]), 0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(math.isfinite(row["train_loss"]) for row in rows("whole"))


@cases
@pytest.mark.parametrize("optimizer_name", ["adamw", "lars"])
def test_a_step_never_waits_for_the_gpu(case, optimizer_name):
    model = build(*case, optimizer={"name": optimizer_name}).cuda()
    indexes, views, targets = random_batch(model.cfg)
    batch, optimizer = (indexes.cuda(), [v.cuda() for v in views], targets.cuda()), model.prepare(6)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.training_step(batch)
            loss.backward()
            model.before_step()
            optimizer.step()
            model.after_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("size", [(20, 24), (200, 150)], ids=["resident", "streamed"])
def test_the_input_path_never_waits_and_gives_the_cpus_views(tmp_path, size):
    cfg = solo.load_config(
        tiny(make_folders(tmp_path, size=size), "dino", data={"executor": "device"})
    )
    dataset = open_dataset(cfg)
    cfg = resolve_for_loading(cfg, dataset.facts)
    how = dataset.train, Augmented(cfg.augmentations, 0), TrainOrder(0, 130, 32, range(6))
    on_gpu = Pipeline.of(cfg, torch.device("cuda"), 2).training(*how)
    batches = [next(on_gpu)]
    try:
        torch.cuda.set_sync_debug_mode("error")
        batches += on_gpu
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = list(Pipeline.of(cfg, torch.device("cpu"), 0).training(*how))
    torch.testing.assert_close(batches, expected, check_device=False)


def test_compiling(images):
    config = tiny(images, "dino", "vit", precision="32-true", **GPU)
    runs = (
        solo.pretrain(config, [f"compile={how}", f"run_dir={how}"]) for how in ("true", "false")
    )
    torch.testing.assert_close(
        *(checkpoint(run)["state_dict"] for run in runs), atol=1e-2, rtol=1e-2
    )


@pytest.mark.parametrize("name", ["small_cnn", "test_vit"])
def test_the_tools_give_the_cpus_result(images, name):
    model, found = saved_backbone("m", name), {}
    for device in ("cpu", "cuda"):
        arrays = np.load(solo.embed(model, images / "val", f"{device}.npz", True, device=device))
        accuracy = solo.knn(model, images / "train", images / "val", device=device)["acc1"]
        found[device] = arrays["embeddings"], arrays["patches"], accuracy
    torch.testing.assert_close(found["cuda"], found["cpu"], atol=1e-2, rtol=1e-2)


def test_a_precomputed_evaluation_and_its_report(images):
    config = {"pretrained_feature_extractor": saved_backbone("m", "small_cnn"), "precompute": True}
    config |= {"data": tiny(images)["data"], "precision": "64-true", "max_steps": 6}
    config |= {"optimizer": {"global_batch_size": 32}}
    run = solo.linear(config | GPU, ["run_dir=gpu"])
    assert_same_run(run, solo.linear(config, ["accelerator=cpu"]), 1e-7)
    assert 'id="map"' in (run / "report.html").read_text()
