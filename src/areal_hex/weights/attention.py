"""Causal attention, for the trainer and the embedded engine."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each is [sequence, head, position, dim]. Several query heads may share a key-value head.

    Where there are fewer queries than keys, `mask` must say what is causal.
    """
    if q.is_cuda and q.dtype == torch.float32:
        # No fused 32-bit kernel takes grouped heads; the plain one is quadratic in memory.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grouped = k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
