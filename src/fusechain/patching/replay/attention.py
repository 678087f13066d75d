"""Attention stays with PyTorch. What a model does around it for each layer needn't be done at all, or only once."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...internals.dynamo import set_value, value_of


def simplify(graph: fx.Graph) -> None:
    biases: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        query, key, value, *rest = node.args
        options = dict(node.kwargs)
        if None not in (shared := (_unrepeated(key), _unrepeated(value))) and not rest:
            (key, value), options["enable_gqa"] = shared, True
        mask, dtype = options.get("attn_mask"), value_of(query).dtype
        if isinstance(mask, fx.Node) and value_of(mask).dtype == torch.bool:  # PyTorch would convert it in each layer.
            if (mask, dtype) not in biases:
                with graph.inserting_before(node):
                    biases[mask, dtype] = graph.call_function(additive, (mask, dtype))
                set_value(biases[mask, dtype], additive(value_of(mask), dtype))
                biases[mask, dtype].meta["stack_trace"] = node.meta["stack_trace"]
            options["attn_mask"] = biases[mask, dtype]
        node.args, node.kwargs = (query, key, value, *rest), options


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)


def _unrepeated(node: fx.Node) -> fx.Node | None:
    """The keys or values of which this repeats each head, as ``x[:, :, None].expand(...).reshape(...)``."""
    steps = [node]
    for method in ("reshape", "expand", "__getitem__"):
        if steps[-1].target != method:
            return None
        steps.append(steps[-1].all_input_nodes[0])
    repeated, expanded, spaced, source = (tuple(value_of(step).shape) for step in steps)
    batch, heads, *rest = source
    is_repeated = spaced == (batch, heads, 1, *rest) and repeated == (batch, heads * expanded[2], *rest)
    return steps[-1] if is_repeated else None
