import torch.nn.functional as F
from torch import Tensor

from solo.losses.mocov2plus import mocov2plus_loss_func
from solo.nn import full_precision
from solo.nn.precision import exact_matmul
from solo.nn.tokens import take


@full_precision
def densecl_loss_func(
    query: Tensor,
    key: Tensor,
    query_feats: Tensor,
    key_feats: Tensor,
    queue: Tensor,
    temperature: float = 0.2,
) -> Tensor:
    """InfoNCE of each of (B, L, D) patches against a (D, K) queue (Wang et al., 2021).

    A patch's positive is the key whose backbone features, (B, L, W), are most like its own.
    """
    cosines = exact_matmul(query_feats.detach(), F.normalize(key_feats.detach(), dim=2).mT)
    positives = take(F.normalize(key.detach(), dim=2), cosines.argmax(2))
    queries = F.normalize(query, dim=2)
    return mocov2plus_loss_func(queries.flatten(0, 1), positives.flatten(0, 1), queue, temperature)
