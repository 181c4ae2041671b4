import torch.nn.functional as F
from torch import Tensor

from solo.losses.dino import Centering
from solo.nn import full_precision


class IBOTPatchLoss(Centering):
    """DINO's cross-entropy on hidden patches, each against the teacher's (Zhou et al., 2022)."""

    def __init__(
        self,
        num_prototypes: int,
        student_temp: float = 0.1,
        center_momentum: float = 0.9,
        defer_center: bool = False,
        sinkhorn: bool = False,
    ) -> None:
        super().__init__(num_prototypes, center_momentum, defer_center, sinkhorn)
        self.student_temp = student_temp

    @full_precision
    def forward(
        self,
        student: Tensor,
        teacher: Tensor,
        weights: Tensor,
        images: int,
        teacher_temp: float | Tensor,
        center_on: Tensor | None = None,
    ) -> Tensor:
        """The (N, K) logits of the hidden patches of this rank's `images`, and their (N,) weights:
        1 over the number hidden in that image, or 0 for a row that only pads.

        The centre follows the hidden patches, or else the (M, K) logits `center_on`.
        """
        targets = self.targets(teacher, teacher_temp, weights > 0, center_on)
        terms = (targets * F.log_softmax(student / self.student_temp, dim=-1)).sum(1)
        return -(terms * weights.to(terms.dtype)).sum() / images
