import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.nn import full_precision
from solo.nn.clustering import sinkhorn_across_ranks


@full_precision
def msn_loss_func(
    student: Tensor,
    teacher: Tensor,
    temperature: float = 0.1,
    teacher_temperature: float = 0.025,
    sk_iters: int = 3,
    prior_weight: float = 1.0,
    prior_exponent: float = 0.0,
) -> Tensor:
    """Cross-entropy of (V, B, K) cosines with the prototypes against the teacher's (B, K), and the
    KL divergence of the mean prediction from a prior (Assran et al., 2022).

    The prior of the k-th prototype is in proportion to k to the power of `-prior_exponent`.
    """
    log_targets = F.log_softmax(teacher.detach() / teacher_temperature, dim=1)
    targets = sinkhorn_across_ranks(log_targets, None, sk_iters)
    log_p = F.log_softmax(student / temperature, dim=2)
    cross_entropy = -(targets * log_p).sum(2).mean()

    mean = distributed.all_sum(log_p.exp().mean((0, 1))) / distributed.world_size()
    ranks = torch.arange(1, len(mean) + 1, device=mean.device, dtype=mean.dtype)
    log_prior = F.log_softmax(-prior_exponent * ranks.log(), dim=0)
    log_mean = mean.clamp(min=torch.finfo(mean.dtype).tiny).log()
    return cross_entropy + prior_weight * (mean * (log_mean - log_prior)).sum()
