"""A step's numbers. They stay on the device until someone asks, and then cross ranks at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from solo import distributed
from solo.batch import Output
from solo.eval import probe
from solo.eval.collapse import effective_rank, embedding_std

SAMPLE = 128  # collapse is measured on this many rows from the start of the global batch
_UNPREFIXED = ("dino_loss",)  # solo-learn logs these without train_; we log both names


class Reduced(NamedTuple):
    metrics: dict[str, float]
    first_bad_step: int | None  # the first step, from 1, whose loss was not finite on some rank
    notes: list[list[float]]  # what each rank passed along


class StepLog:
    def __init__(self) -> None:
        self._step = -1
        self._parts: list[tuple[dict[str, Tensor | float], Tensor | None]] = []
        self._samples: dict[str, Tensor] = {}
        self._bad_step: Tensor | None = None

    def add(self, step: int, output: Output, probe_sums: Tensor | None) -> None:
        """Record one accumulation part of `step`, which counts from 0."""
        if step != self._step:
            self._step, self._parts = step, []
        values: dict[str, Tensor | float] = {"train_loss": output.loss}
        values |= {f"train_{name}": value for name, value in output.metrics.items()}
        values |= {name: output.metrics[name] for name in _UNPREFIXED if name in output.metrics}
        kept = {k: v.detach() if isinstance(v, Tensor) else v for k, v in values.items()}
        self._parts.append((kept, None if probe_sums is None else probe_sums.detach()))
        if len(self._parts) == 1:
            samples = {"feats": output.feats[0] if len(output.feats) else None, "z": output.z}
            self._samples = {k: v.detach()[:SAMPLE] for k, v in samples.items() if v is not None}
        bad = torch.where(output.loss.detach().isfinite(), 0, step + 1)
        earlier = self._bad_step
        self._bad_step = bad if earlier is None else torch.where(earlier > 0, earlier, bad)

    def reduce(self, notes: Sequence[float] = (), collapse: bool = True) -> Reduced:
        """The last step's numbers over the global batch, in one collective and one wait."""
        assert self._bad_step is not None, "no step has been recorded"
        rank, ranks = distributed.rank(), distributed.world_size()
        zero = self._bad_step.new_zeros((), dtype=torch.float64)
        names = list(self._parts[0][0])
        totals = [zero + sum(values[name] for values, _ in self._parts) for name in names]
        pieces = {
            "means": torch.stack([t.reshape(()) for t in totals]) / (len(self._parts) * ranks)
        }
        pieces["probe"] = sum((s for _, s in self._parts if s is not None), zero.expand(4))
        # Sums are all that the collective does, so each rank fills in its own rows of zeros.
        pieces["ranks"] = zero.new_zeros((ranks, 1 + len(notes)))
        pieces["ranks"][rank] = torch.stack([zero + self._bad_step, *(zero + n for n in notes)])
        for name, rows in self._samples.items() if collapse else ():
            pieces[name] = zero.new_zeros((min(SAMPLE, len(rows) * ranks), rows.shape[1]))
            own = pieces[name][rank * len(rows) : (rank + 1) * len(rows)]
            own.copy_(rows[: len(own)])
        flat = distributed.all_sum(torch.cat([p.flatten() for p in pieces.values()])).cpu()
        cut = flat.split([piece.numel() for piece in pieces.values()])
        pieces = {name: c.view(p.shape) for (name, p), c in zip(pieces.items(), cut, strict=True)}

        metrics = dict(zip(names, pieces["means"].tolist(), strict=True))
        if pieces["probe"][-1]:
            probe_names = "train_class_loss", "train_acc1", "train_acc5"
            metrics |= zip(probe_names, probe.summary(pieces["probe"]), strict=True)
        if "z" in pieces and len(pieces["z"]) > 1:
            metrics["train_z_std"] = embedding_std(pieces["z"])
        if "feats" in pieces and len(pieces["feats"]) > 1:
            feats = pieces["feats"]
            metrics["embedding_std"] = embedding_std(feats)
            metrics["effective_rank"] = (
                effective_rank(feats) if feats.isfinite().all() else math.nan
            )
        bad_steps = [int(step) for step in pieces["ranks"][:, 0].tolist() if step]
        return Reduced(metrics, min(bad_steps, default=None), pieces["ranks"][:, 1:].tolist())
