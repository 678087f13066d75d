"""Losses over a vocabulary, from the hidden states. The logits never exist whole."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.fuse import fuse


def _logits(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> Tensor:
    if target.shape != x.shape[:-1]:
        raise ValueError(f"target has shape {list(target.shape)}, but x has rows of shape {list(x.shape[:-1])}")
    logits = F.linear(x, weight, bias)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


@fuse
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross entropy of ``F.linear(x, weight, bias)``, in fp32. `softcap` first bounds the logits by a tanh."""
    logits = _logits(x, weight, target, bias)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    rows, classes = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
    loss = F.cross_entropy(
        rows, classes, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return loss.view(target.shape) if reduction == "none" else loss


@fuse
def linear_log_probs(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *, temperature: float = 1.0
) -> Tensor:
    """Each target's log-probability under ``softmax(F.linear(x, weight, bias) / temperature)``, in fp32."""
    logs = (_logits(x, weight, target, bias) / temperature).log_softmax(-1)
    return logs.gather(-1, target.unsqueeze(-1)).squeeze(-1)
