"""Losses over classes. Each is a value for each row, and then perhaps a sum across rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node, detach, reshape
from .activations import exp
from .arithmetic import add, div, equal, log, mul, neg, not_equal, sub, where
from .casts import as_eager, cast, wide
from .indexing import take
from .norms import log_softmax
from .picking import pick
from .reductions import count_of, row_axes, sum_of, total
from .registry import decomposes, static
from .views import permute, unsqueeze


def _with_class_zero(loss: Callable[..., Any]) -> Callable[..., Any]:
    """For the probe, whose tiny input may have only one class."""
    return lambda input, target, *args, **kwargs: loss(input, target * 0, *args, **kwargs)


def _classes_last(x: Node, target: Node, weight: Node | None, legacy: tuple[Any, Any]) -> Node:
    known = sizes.current()
    if legacy != (None, None) or not x.ndim or not x.dtype.is_floating_point:
        raise UnsupportedError("size_average, reduce, or an input that has no axis of floats")
    rows = permute(x, [0, *range(2, x.ndim), 1]) if x.ndim > 2 else x
    classes, wanted = known.pin(rows.shape[-1]), x.shape if target.dtype.is_floating_point else rows.shape[:-1]
    if known.hint(wanted) != known.hint(target.shape) or not classes:
        raise UnsupportedError(f"a target of shape {list(known.hint(target.shape))}, for {list(known.hint(x.shape))}")
    if weight and tuple(map(known.pin, weight.shape)) != (classes,):
        raise RuntimeError(f"weight has shape {list(known.hint(weight.shape))}, but there are {classes} classes")
    known.note_rows(rows.shape[:-1])
    for own, given in zip(wanted, target.shape):
        known.unify(own, given)
    return rows


def _over_rows(values: Node) -> Node:
    return reshape(sum_of(values, row_axes(values, None, across_rows=True)), ())


def _reduced(losses: Node, reduction: str, divisor: Callable[[], Any], dtype: torch.dtype) -> Node:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    result = losses if reduction == "none" else _over_rows(losses)
    return cast(div(result, divisor()) if reduction == "mean" else result, dtype)


def _loss_dtype(terms: Node) -> torch.dtype:
    """A GPU's autocast widens the sums, but not the logarithms and products before them."""
    return wide(terms.dtype) if torch.is_autocast_enabled("cuda") else terms.dtype


def _of_classes(
    logs: Node, target: Node, weight: Node | None, ignore_index: int, reduction: str, smoothing: float = 0
) -> Node:
    """From logarithms of probabilities, with the classes last, and each row's right class."""
    if logs.ndim == 1 and weight and reduction == "mean":
        raise UnsupportedError("a weighted mean without a batch, which PyTorch's devices treat differently")
    dtype, target = wide(logs.dtype), cast(target, torch.int64)
    counts = not_equal(target, ignore_index)
    index = where(counts, target, 0)
    losses = neg(cast(reshape(pick(logs, logs.ndim - 1, unsqueeze(index, index.ndim)), index.shape), dtype))
    weights = weight and cast(detach(take(weight, 0, index)), dtype)
    losses = mul(losses, weights) if weights else losses
    if smoothing:
        weighted = cast(as_eager(mul, logs, weight) if weight else logs, dtype)
        spread = reshape(total(weighted, [logs.ndim - 1]), index.shape)
        losses = sub(mul(losses, 1 - smoothing), mul(spread, smoothing / sizes.current().pin(logs.shape[-1])))

    def divisor() -> Node:
        return cast(_over_rows(where(counts, weights, 0) if weights else cast(counts, torch.int64)), dtype)

    return _reduced(where(counts, losses, 0), reduction, divisor, _loss_dtype(logs))


@decomposes("F.nll_loss", probe=_with_class_zero(F.nll_loss))
def _nll_loss(
    input: Node,
    target: Node,
    weight: Node | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Node:
    logs = _classes_last(input, target, weight, (size_average, reduce))
    return _of_classes(logs, target, weight, ignore_index, reduction)


@decomposes("F.cross_entropy", probe=_with_class_zero(F.cross_entropy))
def _cross_entropy(
    input: Node,
    target: Node,
    weight: Node | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    logs, smoothing = (
        log_softmax(_classes_last(input, target, weight, (size_average, reduce)), -1),
        static(label_smoothing),
    )
    if not target.dtype.is_floating_point:
        return _of_classes(logs, target, weight, ignore_index, reduction, max(smoothing, 0))
    shares = permute(target, [0, *range(2, target.ndim), 1]) if target.ndim > 2 else target
    if smoothing > 0:
        shares = as_eager(add, as_eager(mul, shares, 1 - smoothing), smoothing / sizes.current().pin(logs.shape[-1]))
    terms = as_eager(mul, logs, shares)
    terms = as_eager(mul, terms, weight) if weight else terms
    losses = neg(reshape(total(cast(terms, wide(terms.dtype)), [terms.ndim - 1]), terms.shape[:-1]))
    return _reduced(losses, reduction, lambda: count_of(losses, range(losses.ndim)), _loss_dtype(terms))


@decomposes("F.kl_div")
def _kl_div(
    input: Node,
    target: Node,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Node:
    if (size_average, reduce) != (None, None) or not (input.dtype.is_floating_point and target.dtype.is_floating_point):
        raise UnsupportedError("size_average, reduce, or operands that aren't floats")
    if log_target:
        terms = as_eager(mul, as_eager(exp, target), as_eager(sub, target, input))
    else:
        own = as_eager(lambda share: mul(share, where(equal(share, 0), 0, log(share))), target)
        terms = as_eager(sub, own, as_eager(mul, target, input))
    divisor = input.shape[:1] if reduction == "batchmean" else terms.shape
    losses, reduction = cast(terms, wide(terms.dtype)), "mean" if reduction == "batchmean" else reduction
    return _reduced(losses, reduction, lambda: expr.product(*divisor), terms.dtype)
