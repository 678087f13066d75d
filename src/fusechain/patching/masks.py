"""Lay out attention's additive masks as its fused kernels need them.

A table of position biases, as in T5, gives a mask whose heads are neighbours in memory. PyTorch then falls back to
attention written out in fp32, which is several times slower. The chain that makes the mask can make it contiguous.
"""

from __future__ import annotations

import functools
import inspect

import torch.nn.functional as F
from torch import fx

from ..graph.strides import memory_order
from ..internals import dynamo
from ..internals.dynamo import value_of
from ..kernel.launch import driver
from .layouts import adder, put_back
from .roles import classify, example, is_ordinary, switches_modes

ATTENTION = inspect.signature(
    lambda query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **rest: None
)


def prepare(graph: fx.Graph) -> None:
    keeps_layouts = functools.cache(lambda: switches_modes(classify(graph)))
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given, result = ATTENTION.bind(*node.args, **node.kwargs), value_of(node)
        mask = given.arguments.get("attn_mask")
        # Another kernel would draw other random numbers, and in fp32 or in a backward it would be less exact.
        is_plain = is_ordinary(result) and result.itemsize == 2 and not result.requires_grad
        if not (mask and is_plain and not given.arguments.get("dropout_p") and driver.target_of(result.device)):
            continue
        bias, eager = example(value_of(mask)), example(result)
        if mask.op != "placeholder" and bias.dtype == result.dtype and bias.ndim == 4 and min(bias.stride()[2:]) > 1:
            if keeps_layouts():
                return
            with graph.inserting_before(node):
                given.arguments["attn_mask"] = adder(node)("contiguous", mask)
            node.args, node.kwargs = given.args, given.kwargs
            dynamo.compute_value(node)
            if eager.is_contiguous() or eager.stride() != example(value_of(node)).stride():
                put_back(node, result, memory_order(eager.shape, eager.stride()))
