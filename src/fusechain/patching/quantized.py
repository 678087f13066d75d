"""Linear layers that torchao has quantised, as plain operations with the same numbers, which chains can take in.

The activation's quantisation then joins the chain that makes it, once for all the layers that read it. torchao is never
imported: its tensors are known by their class's name and their attributes.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..internals import dynamo, pytorch
from ..internals.dynamo import value_of
from ..steps.products import linear_in_fp32
from ..steps.quantization import for_thin_product, saturate, unscale
from ..steps.registry import traceable
from .roles import Role, adopted, classify, has_few_rows, linear_operands, storages_of, switches_modes, thin_rows

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Activations(NamedTuple):
    """How a layer quantises its input."""

    dtype: torch.dtype
    by_row: bool
    bounds: tuple[float | None, float | None] = (None, None)  # Of the largest magnitude.


class Scheme(NamedTuple):
    activations: Activations | None  # None if only the weight is quantised.
    dtype: torch.dtype  # Of the layer's input and result.
    is_fp8: bool
    accumulates_fast: bool = False


def scheme_of(x: Tensor, weight: Any) -> Scheme | None:
    """None for any weight, setting or call whose numbers this file doesn't know."""
    kind, settings = type(weight), getattr(weight, "act_quant_kwargs", None)
    if not kind.__module__.startswith("torchao.") or kind.__name__ not in ("Float8Tensor", "Int8Tensor"):
        return None
    is_fp8, columns = kind.__name__ == "Float8Tensor", weight.shape[-1]
    is_plain = (
        weight.ndim == 2 and weight.qdata.is_contiguous() and list(weight.block_size) in ([1, columns], [*weight.shape])
    )
    is_usual = x.ndim > 1 and x.dtype == weight.dtype and not torch.is_autocast_enabled(x.device.type)
    extras = [getattr(weight, name, None) for name in ("act_pre_scale", "act_quant_scale", "act_quant_zero_point")]
    if not (is_plain and is_usual) or any(extra is not None for extra in extras):
        return None
    if settings is None:
        return Scheme(None, x.dtype, is_fp8)
    grain = type(settings.granularity).__name__
    by_row = grain == "PerRow" and settings.granularity.dim == -1
    if (
        not (by_row or grain == "PerTensor")
        or (x.requires_grad and torch.is_grad_enabled())
        or any(n % 16 for n in weight.shape)
    ):
        return None
    if not is_fp8:
        is_symmetric = settings.mapping_type.name == "SYMMETRIC" and not settings.reduce_range
        return Scheme(Activations(torch.int8, by_row), x.dtype, is_fp8) if is_symmetric and pytorch.int_mm else None
    # With the package mslk, torchao has other kernels.
    is_pytorchs = weight.kernel_preference.name == settings.kernel_preference.name == "TORCH" or not _has_mslk()
    if not (is_pytorchs and pytorch.scaled_mm and settings.float8_dtype in _FP8) or by_row != (
        weight.scale.numel() > 1
    ):
        return None
    activations = Activations(settings.float8_dtype, by_row, (settings.hp_value_lb, settings.hp_value_ub))
    return Scheme(activations, x.dtype, is_fp8, weight.mm_config.use_fast_accum)


@functools.cache
def _has_mslk() -> bool:
    return importlib.util.find_spec("mslk") is not None


def _quantized(x: Any, how: Activations, *, is_thin: bool) -> tuple[Any, Any]:
    """The values and their scale. Each step rounds where torchao's does."""
    peak = x.abs().amax(-1, keepdim=True)
    peak = peak if how.by_row else peak.amax()
    if how.dtype == torch.int8:
        scale = (peak / 127.5).clamp(min=torch.finfo(torch.float32).eps).float()
        values = (x.float() * scale.reciprocal()).round().clamp(-128, 127).to(torch.int8)
    else:
        scale = ((peak if how.bounds == (None, None) else peak.clamp(*how.bounds)) / torch.finfo(how.dtype).max).float()
        values = saturate(unscale(x.float(), scale), how.dtype)
    return (for_thin_product(values) if is_thin else values.contiguous()), scale


class Layers:
    """It runs on tensors, and on a graph's proxies."""

    def __init__(self) -> None:
        self.shared: dict[Any, tuple[Any, Any]] = {}  # The quantised activations. Any change in place must clear it.

    def linear(
        self, key: Any, scheme: Scheme, rows: Sequence[Any], x: Any, weight: Any, bias: Any, *, is_thin: bool
    ) -> Any:
        """`key` stands for `x`, and `rows` are its leading sizes."""
        data, scales, how = weight.qdata, weight.scale, scheme.activations
        if how is None:
            y = _by_weights_alone(x, data, scales, scheme)
            return y if bias is None else y + bias
        if (key := (key, how, is_thin)) not in self.shared:
            self.shared[key] = _quantized(x, how, is_thin=is_thin)
        values, scale = self.shared[key]
        if scheme.is_fp8 and not is_thin:
            own, bias = (None, bias) if scheme.dtype == torch.float32 else (bias, None)  # In fp32, it takes no bias.
            options = {"bias": own, "out_dtype": scheme.dtype, "use_fast_accum": scheme.accumulates_fast}
            y = pytorch.scaled_mm(values.flatten(0, -2), data.t(), scale.reshape(-1, 1), scales.t(), **options)
            return y.unflatten(0, rows) if bias is None else y.unflatten(0, rows) + bias
        y = (
            linear_in_fp32(values, data.half())
            if is_thin
            else integer_mm(values.flatten(0, -2), data).unflatten(0, rows)
        )
        y = (y * scale if scheme.is_fp8 else (y * scale).to(scheme.dtype)) * scales.flatten()
        return (y if bias is None else y + bias).to(scheme.dtype)


def _by_weights_alone(x: Any, data: Any, scales: Any, scheme: Scheme) -> Any:
    if scheme.is_fp8:
        return F.linear(x, (data.float() * scales).to(scheme.dtype))
    return F.linear(x, data.to(scheme.dtype)) * scales.to(scheme.dtype).flatten()


@traceable
def integer_mm(x: Tensor, weight: Tensor) -> Tensor:
    """PyTorch's product of int8 needs more than 16 rows."""
    if isinstance(rows := x.shape[0], torch.SymInt) or rows > 16:  # An open size is fake, and must stay open.
        return pytorch.int_mm(x, weight.t())
    return pytorch.int_mm(F.pad(x, (0, 0, 0, 32 - rows)), weight.t())[:rows]


def prepare(graph: fx.Graph) -> None:
    """Spell out each such layer in a graph that Dynamo has captured."""
    calls = {node: linear_operands(*node.args, **node.kwargs) for node in graph.nodes if node.target is F.linear}
    schemes = {node: scheme_of(value_of(x), value_of(weight)) for node, (x, weight, _) in calls.items()}
    if not any(schemes.values()):
        return
    operations, layers, tracer = classify(graph), Layers(), fx.proxy.GraphAppendingTracer(graph)
    if switches_modes(operations):
        return
    for node, operation in operations.items():
        if operation.role is Role.BARRIER or operation.updates:
            layers.shared.clear()
        if not (scheme := schemes.get(node)):
            continue
        x, weight, bias = (each and fx.Proxy(each, tracer) for each in linear_operands(*node.args, **node.kwargs))
        last, result = node.prev, value_of(node)
        # The comparison makes Dynamo guard an open batch.
        is_thin = has_few_rows(result) and bool(math.prod(result.shape[:-1]) <= thin_rows(result))
        with graph.inserting_before(node):
            rows = [n if isinstance(n, int) else x.size(axis) for axis, n in enumerate(value_of(node).shape[:-1])]
            y = layers.linear(x.node, scheme, rows, x, weight, bias, is_thin=is_thin)
        added = []
        while (last := last.next) is not node:
            added.append(adopted(last, node))
        # Later views have fake values in the old result's memory.
        for alias in [each for each in added if storages_of(each) & storages_of(y.node)]:
            dynamo.set_value(alias, value_of(node).view(value_of(alias).shape))
        node.replace_all_uses_with(y.node)
        graph.erase_node(node)
