"""The kNN bank's memory, its search over ranks, and a step's numbers."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from solo import distributed
from solo.batch import NO_LABEL, Output
from solo.config.schema import KNN
from solo.eval import knn, knn_accuracy
from solo.eval.classes import ClassTally
from solo.eval.steplog import StepLog
from solo.eval.validation import Validation
from tests.support import on_ranks

LIKE = torch.zeros(1)


class Watch(TorchDispatchMode):
    """Calls `look` with each operator and its outputs."""

    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.look(op, [t for t in tree_leaves(out) if isinstance(t, torch.Tensor)])
        return out


def test_nothing_keeps_the_tokens_alive():
    validation, log = Validation(KNN(enabled=True), 8), StepLog()
    tokens, labels = torch.randn(4, 197, 8), torch.arange(4)
    storage = weakref.ref(tokens.untyped_storage())
    validation.add_to_bank(tokens[:, 0], labels)
    validation.add(tokens[:, 0], None, labels)
    log.add(0, Output(tokens[0, 0, 0], [tokens[:, 0]], z=tokens[:, 1]), None)
    del tokens
    assert storage() is None
    assert validation.metrics(LIKE)["val_knn_acc1"] == 100


@pytest.mark.parametrize(("reserve", "most"), [(True, 1.0), (False, 1.25)])
def test_the_bank_holds_about_one_vector_for_each_image(reserve, most):
    validation = Validation(KNN(enabled=True), 16)
    if reserve:
        validation.reserve(5000, 100, 50)
    feats, labels = torch.randn(5000, 16).bfloat16(), torch.arange(5000)
    for batch in zip(feats.split(50), labels.split(50), strict=True):
        validation.add_to_bank(*batch)
    kept_alive = sum(each.untyped_storage().nbytes() for piece in validation.bank for each in piece)
    assert kept_alive <= most * 5000 * (16 * 4 + 8)
    kept, kept_labels = map(torch.cat, zip(*validation.bank, strict=True))
    assert torch.equal(kept[kept_labels != NO_LABEL], feats.float())


def tied_case(seed):
    """Few distinct features under many labels, so that the cut at k falls among equals."""
    generator = torch.Generator().manual_seed(seed)
    distinct = torch.randn(9, 37, generator=generator)
    feats = distinct[torch.randint(9, (420,), generator=generator)]
    labels = torch.randint(-1, 7, (420,), generator=generator)
    return feats[:300], labels[:300], feats[300:], labels[300:]


def validated_cases():
    found = []
    rank, ranks = distributed.rank(), distributed.world_size()
    with mock.patch.multiple(knn, _QUERIES=64, _BANK_ROWS=128):
        for seed, (distance, k) in enumerate([("cosine", 5), ("euclidean", 20), ("cosine", 999)]):
            bank, bank_labels, queries, labels = tied_case(seed)
            validation = Validation(KNN(enabled=True, k=k, distance_func=distance), 37)
            if seed < 2:
                validation.add_to_bank(bank[rank::ranks], bank_labels[rank::ranks])
                own = slice(rank, None, ranks)
                validation.add(queries[own], queries[own, :7], labels[own])
            elif rank == 0:  # and the others see no image
                validation.add_to_bank(bank, bank_labels)
                validation.add(queries, queries[:, :7], labels)
            found.append(validation.metrics(LIKE))
    log = StepLog()
    log.add(2**40, Output(torch.tensor(torch.nan if rank == ranks - 1 else 1.0), []), None)
    return found, log.reduce([2**40 + 1.5])[1:]


@pytest.mark.matrix
def test_ranks_share_the_search_and_agree_on_ties():
    shared, exchanged = on_ranks(2, validated_cases)
    for ours, alone in zip(shared, validated_cases()[0], strict=True):
        assert ours.pop("val_loss") == pytest.approx(alone.pop("val_loss"))
        assert ours == alone and 0 < ours["val_knn_acc1"] < 100
    assert exchanged == (2**40 + 1, [[2**40 + 1.5]] * 2)


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_the_order_of_the_bank_changes_nothing(distance, monkeypatch):
    monkeypatch.setattr(knn, "_BANK_ROWS", 128)
    bank, bank_labels, queries, labels = tied_case(0)
    bank_labels = bank_labels.clamp(min=0)
    orders = [torch.randperm(300, generator=torch.Generator().manual_seed(n)) for n in range(6)]
    found = {
        knn_accuracy(bank[order], bank_labels[order], queries, labels, 5, distance=distance)
        for order in orders
    }
    assert len(found) == 1


def test_neighbours_are_those_of_a_full_sort(monkeypatch):
    monkeypatch.setattr(knn, "_QUERIES", 64)
    monkeypatch.setattr(knn, "_BANK_ROWS", 128)
    bank, _, queries, _ = tied_case(1)
    cosines = (F.normalize(queries)[:, None] * F.normalize(bank)).sum(2)
    expected = cosines.sort(dim=1, descending=True, stable=True).indices[:, :50]
    assert torch.equal(knn.neighbours(queries, bank, 50, "cosine")[1], expected)


def test_the_search_turns_tf32_off_and_on_again():
    seen = []

    def look(op, _):
        if op is torch.ops.aten.mm.default:
            seen.append(torch.backends.cuda.matmul.fp32_precision)

    torch.set_float32_matmul_precision("high")
    try:
        with Watch(look):
            knn.neighbours(torch.randn(3, 4), torch.randn(5, 4), 2, "cosine")
        assert seen == ["ieee"] and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_estimate_is_near_the_peak_of_live_tensors():
    from solo.eval.validation import validation_bytes

    live, peak = weakref.WeakValueDictionary(), [0]

    def look(_, outputs):
        live.update({id(t.untyped_storage()): t.untyped_storage() for t in outputs})
        peak[0] = max(peak[0], sum(storage.nbytes() for storage in live.values()))

    validation = Validation(KNN(enabled=True), 128)
    validation.reserve(6000, 500, 500)
    with mock.patch.multiple(knn, _QUERIES=256, _BANK_ROWS=2048), Watch(look):
        for _ in range(12):
            validation.add_to_bank(torch.randn(500, 128), torch.arange(500) % 9)
        validation.add(torch.randn(500, 128), None, torch.arange(500) % 9)
        validation.metrics(LIKE)
        estimate = validation_bytes(validation.knn, 128, 6000, 500, batch_size=500)
    assert peak[0] <= estimate < 1.25 * peak[0]


def test_no_float64_on_the_models_device():
    """The meta device stands for MPS. What is brought to the CPU arrives as ones."""

    class Device(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._to_copy.default and args[0].is_meta:  # noqa: SIM102
                if kwargs.get("device") == torch.device("cpu"):
                    return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            out = op(*args, **(kwargs or {}))
            tensors = [t for t in tree_leaves(out) if isinstance(t, torch.Tensor)]
            assert not any(t.is_meta and t.dtype == torch.float64 for t in tensors), op
            return out

    feats = torch.empty(6, 5, device="meta")
    labels = torch.empty(6, dtype=torch.int64, device="meta")
    log, validation, tally = StepLog(), Validation(KNN(), 5), ClassTally(2, 5)
    with Device():
        log.add(0, Output(feats.sum(), [feats], metrics={"temp": 0.04}), feats[0, :4])
        validation.add(feats, feats, labels)
        tally.add([feats, feats], labels)
        assert "train_temp" in log.reduce([0.5]).metrics
        assert "val_loss" in validation.metrics(feats)
        assert "best_lr" in tally.metrics([1, 2], feats)[1]


def test_counts_and_host_numbers_stay_exact_in_float32():
    validation = Validation(KNN(), 2)
    for rows in (2**24, 1):
        validation.tally.add(torch.tensor([0.0, rows, rows, rows]))
    assert validation.tally.take(LIKE)[-1] == 2**24 + 1
    log = StepLog()
    for loss in (1.0, 2.0):
        log.add(7, Output(torch.tensor(loss), [], metrics={"temp": 0.04}), None)
    assert log.reduce().metrics == {"train_loss": 1.5, "train_temp": 0.04}


def test_most_logged_rows_need_no_svd():
    from solo.eval.steplog import effective_rank_is_due

    due = [step for step in range(5, 151, 5) if effective_rank_is_due(step, 5)]
    assert due == [5, 10, 15, 50, 100, 150]
    log = StepLog()
    log.add(0, Output(torch.tensor(1.0), [torch.randn(8, 4)]), None)
    with mock.patch("torch.linalg.svdvals", side_effect=AssertionError):
        assert set(log.reduce(with_rank=False).metrics) == {"train_loss", "embedding_std"}
