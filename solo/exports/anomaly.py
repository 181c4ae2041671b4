"""The ONNX graph of a PREDICTOR of anomalies, from an image's pixels to `solo predict`'s answer."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from solo.backbones.spec import Stored
from solo.backbones.store import Model
from solo.errors import ConfigError
from solo.exports import for_onnx
from solo.exports.equivalence import Written, difference
from solo.exports.onnx_operators import BOOL, FLOAT, INT64, Operators, Type
from solo.exports.onnx_preprocessing import add_preprocessing, image_size, pixels_in_words
from solo.inference import anomaly
from solo.inference.anomaly import PatchScores
from solo.inference.anomaly_maps import enlarged, heat
from solo.nn.tokens import Grid


class _Scores(nn.Module):
    """Images -> their (B,) scores, and the (B, rows, columns) scores of their patches."""

    def __init__(self, network: PatchScores, grid: Grid) -> None:
        super().__init__()
        self.network = network
        self.grid = grid

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        patch_scores = self.network(images)
        return anomaly.image_scores(patch_scores), patch_scores.unflatten(1, self.grid)


def check_anomaly_export(format: str, fit: str | None, tile_size: int | None) -> None:
    if format != "onnx":
        raise ConfigError(
            f"--format {format} cannot hold the bank of a predictor of anomalies. Use --format "
            "onnx. Its backbone alone is the MODEL that `solo evaluate` was given."
        )
    anomaly.check_whole_image(fit, tile_size)


def anomalies_to_onnx(net: nn.Module, stored: Stored, model: Model, path: Path) -> Written:
    """`net` and `stored` are the backbone of the predictor `model`."""
    network, grid, spec = anomaly.read_anomaly_predictor(model, net, stored.spec)
    scores = _Scores(network, grid).eval()
    usage = (
        f"It does all of its preprocessing itself. It takes {pixels_in_words(stored.spec)}. It "
        "gives `score` (1,), `patch_scores` (1, rows, columns), `is_defective` (1,), which says "
        f"whether the score is above {spec.threshold:.6g}, and `heat_map` (height, width), from 0 "
        "to 1 with 0.5 at that threshold."
    )

    def ending(op: Operators) -> dict[str, Type]:
        low, high = np.array(spec.heat_range, np.float32)
        op.Greater("score", np.float32(spec.threshold), output="is_defective")
        shares = op.Div(op.Sub(op.Squeeze("patch_scores", [0]), low), high - low)
        shares = op.Clip(shares, np.float32(0), np.float32(1))
        size = op.Cast(image_size(op, stored.spec), to=INT64)
        op.Resize(shares, "", "", size, mode="linear", output="heat_map")
        return {"is_defective": (BOOL, [1]), "heat_map": (FLOAT, ["height", "width"])}

    about = {"classes": anomaly.LABELS, **asdict(spec)}
    for_onnx.save_traced(scores, stored, ["score", "patch_scores"], path, about, usage)
    first_part = add_preprocessing(path, stored.spec, ending)
    session = for_onnx.session_of(path)

    def compare(images: Tensor, pixels: np.ndarray) -> float:
        """What follows from the scores is checked on the graph's own, where no rounding grows."""
        given = map(torch.from_numpy, for_onnx.run_on(session, pixels))
        score, patch_scores, is_defective, heat_map = given
        if not torch.equal(is_defective, score > spec.threshold):
            return np.inf
        true_heat = enlarged(heat(patch_scores[0], spec), pixels.shape)
        gaps = [*map(difference, scores(images), (score, patch_scores))]
        return float(np.max([*gaps, difference(1 + true_heat, 1 + heat_map)]))

    return for_onnx.gap_from_pixels(first_part, stored.spec, compare), usage
