"""Images that cannot be read for now end a run on all ranks, with its last whole step saved."""

import contextlib
import itertools
from pathlib import Path
from unittest import mock

import pytest

import solo
from solo import distributed
from solo.data.augment.views import Augmented
from solo.data.loader import Pipeline
from solo.errors import AccessError, StorageError
from tests.support import assert_same_run, checkpoint, on_ranks, tiny


@contextlib.contextmanager
def failing(rank, training, number, kind):
    """That rank cannot read its batch of this number, of training or of the other passes."""
    streamed = Pipeline.streamed
    numbers = itertools.count()

    def unreliable(self, source, view_set, *args, **options):
        is_meant = distributed.rank() == rank and isinstance(view_set, Augmented) == training
        with contextlib.closing(streamed(self, source, view_set, *args, **options)) as batches:
            for batch in batches:
                if is_meant and next(numbers) == number:
                    raise kind("The store is down.")
                yield batch

    with (
        mock.patch.object(Pipeline, "streamed", unreliable),
        mock.patch("solo.data.resident.RESIDENT_EVALUATION_BYTES", 0),
    ):
        yield


def stop(config, *failure):
    """What each rank ended with, and the step that is saved."""
    with failing(*failure), pytest.raises(StorageError) as error:
        solo.pretrain(config, ["run_dir=run"])
    step = checkpoint("run")["global_step"] if Path("run/last.ckpt").exists() else None
    return distributed.gather_objects((error.value.exit_status, str(error.value))), step


def stop_often(config, failures):
    stops = [stop(config, *failure) for failure in failures]
    for name in ("run", "whole"):
        solo.pretrain(config, [f"run_dir={name}"])
    flags = [(False, False), (True, False), (False, False), (True, True), (False, True)]
    agreed = [distributed._any_in_store(pair[distributed.rank()]) for pair in flags]  # as on GPUs
    return stops, agreed == [any(pair) for pair in flags]


@pytest.mark.matrix
def test_one_ranks_error_stops_all_with_the_last_whole_step(images, bucket):
    """Two batches make a step, and the fourth step ends an epoch."""
    packs = {part: solo.pack(images / part, part, workers=1) for part in ("train", "val")}
    data = {f"{part}_path": bucket.put_folder(pack, part) for part, pack in packs.items()}
    config = tiny(images, "mocov2plus", data=data, accumulate_grad_batches=2, log_every_n_steps=3)
    saved_after = {
        (1, True, 1, StorageError): None,  # in the first step
        (1, True, 5, StorageError): 2,
        (1, False, 0, StorageError): 4,  # in the validation
        (0, True, 2, AccessError): 5,
    }
    stops, agrees = on_ranks(2, stop_often, config, list(saved_after))
    assert agrees
    for (failure, step), ((first, second), saved) in zip(saved_after.items(), stops, strict=True):
        assert first == second and first[0] == failure[-1].exit_status
        assert saved == step and first[1].startswith("The store is down.")
        assert (f"Step {step} is saved in {Path('run').absolute()}." in first[1]) == bool(step)
    assert_same_run("run", "whole", tolerance=0)


def test_local_images_save_only_between_steps(images):
    config = tiny(images, accumulate_grad_batches=2, max_steps=2)
    assert stop(config, 0, True, 3, StorageError)[1] is None
    assert stop(config, 0, True, 2, StorageError)[1] == 1
    assert_same_run(*(solo.pretrain(config, [f"run_dir={name}"]) for name in ("run", "whole")), 0)
