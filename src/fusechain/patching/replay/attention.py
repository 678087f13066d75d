"""A recorded step's calls of PyTorch's attention become calls of our kernel for one token."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import fx

from ...internals.dynamo import value_of
from ...runtime import attention
from ..masks import ATTENTION


def replace_attention(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given = ATTENTION.bind(*node.args, **node.kwargs).arguments
        query, *cached, mask = map(given.get, ("query", "key", "value", "attn_mask"))
        shared = [_unrepeated(each) for each in cached]
        operands: tuple[Any, ...] = (query, *(shared if all(shared) else cached), mask)
        q, k, v, bias = (value_of(each) if each else each for each in operands)
        if not (given.get("dropout_p") or given.get("is_causal")) and attention.suits(q, k, v, bias):
            node.target, node.args, node.kwargs = attention.prepare(q, k, v, bias, given.get("scale")), operands, {}
            node.target.__name__ = "attention"


def _unrepeated(node: Any) -> fx.Node | None:
    """The keys or values of which this repeats each head, as ``x[:, :, None].expand(...).reshape(...)``."""
    steps = [node]
    for method in ("reshape", "expand", "__getitem__"):
        if steps[-1].target != method:
            return None
        steps.append(steps[-1].all_input_nodes[0])
    repeated, expanded, _, source = (tuple(value_of(step).shape) for step in steps)
    batch, heads, *rest = source
    whole = slice(None)
    is_spaced = steps[2].args[1] in [(whole, whole, None, *[whole] * count) for count in range(3)]
    return steps[-1] if is_spaced and repeated == (batch, heads * expanded[2], *rest) else None
