"""What the loop does around a step: it follows validation, and it seeds torch's generator."""

from unittest import mock

import pytest
import torch

import solo
from solo.methods.byol import BYOL
from tests.support import rows, tiny
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.slow


def test_reduce_cuts_the_learning_rate_on_a_plateau_and_remembers_it(images):
    """The probe does not learn, so `val_loss` is ln 3 at every validation."""
    config = tiny(
        images,
        optimizer={"lr": 0.2, "lr_scaling": "none", "classifier_lr": 0, "global_batch_size": 4},
        scheduler={"name": "reduce"},
        val_check_interval=1,
        max_steps=14,
    )
    stop_after(7, config)
    logged = rows(solo.pretrain(config))
    assert len({row["val_loss"] for row in logged}) == 1
    # The first validation is the best, and the eleventh after it is one more than the patience.
    assert [row["lr"] for row in logged] == pytest.approx([0.2] * 12 + [0.02] * 2)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_method_that_calls_torch_rand_follows_the_seed_across_a_stop(images, accelerator):
    draws = []
    compute_loss = BYOL.compute_loss

    def drawing(model, batch):
        draws.append(torch.rand((), device=batch.views[0].device))
        return compute_loss(model, batch)

    def drawn(*overrides):
        draws.clear()
        torch.manual_seed(len(overrides))  # whatever the program has done before
        solo.pretrain(config, overrides)
        return [draw.item() for draw in draws]

    config = tiny(images, "byol", max_steps=2, accumulate_grad_batches=2)
    config |= {"accelerator": accelerator, "devices": 1}
    with mock.patch.object(BYOL, "compute_loss", drawing):
        whole = drawn("run_dir=whole")
        assert len(set(whole)) == 4  # another for each part of each step
        stop_after(1, config)
        assert drawn() == whole[2:]
        assert not set(drawn("seed=6", "run_dir=other")) & set(whole)
