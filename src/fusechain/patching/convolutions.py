"""Prepare a captured graph's convolutions, so that all between two of them becomes one chain.

A convolution's bias becomes an addition of its own, as it is within PyTorch. Its input becomes channels-last, which
cuDNN would otherwise transpose to and from. That layout then spreads through the row operations. Memory that any other
operation reads, or that leaves the graph, is *fixed*: it is put back into eager PyTorch's layout where it is made.
"""

from __future__ import annotations

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..graph.tree import tensors_in
from ..internals import dynamo, pytorch
from ..internals.dynamo import value_of
from ..kernel.launch import driver
from .layouts import COPIES_BY_LAYOUT, adder, eager_orders, put_back
from .roles import Operation, Role, classify, example, is_known, is_ordinary, name_of, storages_of, switches_modes

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTION = inspect.signature(lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: None)
_PAD = inspect.signature(F.pad)
_TAKES_ANY_LAYOUT = re.compile(r"conv(_transpose)?[23]d|linear|_?(adaptive_)?(max|avg)_pool[23]d")
_SEES_LAYOUT = re.compile(r".*stride.*|is_contiguous|storage_offset|view_as_(real|complex)|update_part")
MOST_SHUFFLED = 64  # The pixels that a shuffle makes of one.
LEAST_TF32_CHANNELS = 64  # From this many on, cuDNN takes TF32 in either layout.
# A kernel of ours transposes a weight 2.5 times as fast as PyTorch if it has this many taps, and values in all.
LEAST_TAPS, LEAST_VALUES = 27, 2**21


def prepare(graph: fx.Graph) -> None:
    if not any(map(_is_convolution, graph.nodes)):
        return
    if not switches_modes(operations := classify(graph)):
        _ChannelsLast(graph, operations).run()


def keep_sizes_open(operations: dict[fx.Node, Operation]) -> None:
    """A view that makes an image of a row of tokens spells out its size. Within a chain, each size would compile."""
    if not any(map(_is_convolution, operations)):
        return
    for node, operation in operations.items():
        if operation.role is Role.FREE and name_of(node) in ("view", "reshape", "unflatten"):
            source, result = value_of(node.all_input_nodes[0]), value_of(node)
            if source.ndim == 3 < result.ndim:
                operations[node] = Operation(Role.FIXED)


def _is_convolution(node: fx.Node) -> bool:
    """One that goes to cuDNN in any layout. A depthwise one has kernels of its own, which add its bias."""
    if node.target not in (torch.conv2d, torch.conv3d):
        return False
    given, result = _CONVOLUTION.bind(*node.args, **node.kwargs).arguments, value_of(node)
    is_batched = result.ndim == value_of(given["weight"]).ndim
    is_plain = all(map(is_ordinary, tensors_in([value_of(x) for x in node.all_input_nodes])))
    is_narrow = result.dtype in (torch.float16, torch.bfloat16, torch.float32)
    is_dense = given.get("groups", 1) == 1
    return (
        is_batched and is_plain and is_narrow and is_dense and _may_move(node) and bool(driver.target_of(result.device))
    )


def _may_move(node: fx.Node) -> bool:
    """cuDNN rounds a convolution of a few fp32 channels to TF32 only in channels-last, so that keeps its layout."""
    if not name_of(node).startswith("conv"):
        return True
    given: Any = node.args[1] if len(node.args) > 1 else node.kwargs["weight"]
    weight, result = example(value_of(given)), value_of(node)
    return not (result.is_cuda and result.dtype == torch.float32) or min(weight.shape[:2]) >= LEAST_TF32_CHANNELS


def _is_slow_to_transpose(weight: Tensor) -> bool:
    return math.prod(weight.shape[2:]) >= LEAST_TAPS and weight.numel() >= LEAST_VALUES


def _is_shuffled(node: fx.Node) -> bool:
    """Whether it is an image in a copy of a tensor with more axes, whose channels were nearly neighbours in memory."""
    image, copy = value_of(node), node
    if not (isinstance(image, Tensor) and image.ndim in _FORMATS):
        return False
    while copy.all_input_nodes and storages_of(copy.all_input_nodes[0]) == storages_of(node):
        copy = copy.all_input_nodes[0]
    if name_of(copy) not in COPIES_BY_LAYOUT:
        return False
    image, parts = example(image), example(value_of(copy.all_input_nodes[0]))
    is_alike = parts.ndim > image.ndim and parts.shape[1] == image.shape[1]
    return is_alike and parts.stride(1) <= MOST_SHUFFLED and image.stride(1) > 1


def _fixed_storages(operations: Mapping[fx.Node, Operation]) -> set[Any]:
    fixed, holders = set(), defaultdict[Any, list[fx.Node]](list)
    for node, operation in operations.items():
        takes_any = operation.role is Role.ROW or (
            is_known(node) and _TAKES_ANY_LAYOUT.fullmatch(name_of(node)) and _may_move(node)
        )
        is_safe = operation.role is Role.FREE or (takes_any and isinstance(value_of(node), Tensor))
        if not is_safe or _SEES_LAYOUT.fullmatch(name_of(node)):
            fixed |= {storage for other in node.all_input_nodes for storage in storages_of(other)}
        for storage in storages_of(node):
            holders[storage].append(node)
    # In another layout a view may become a copy, and a copy a view. A change in place would show that.
    for storage, (first, *later) in holders.items():
        changes = [operations[node].updates for node in later]
        copies = [first, *(user for node in (first, *later) for user in node.users)]
        if any(changes) and (not all(changes) or any(name_of(node) in COPIES_BY_LAYOUT for node in copies)):
            fixed.add(storage)
    return fixed


class _ChannelsLast:
    def __init__(self, graph: fx.Graph, operations: Mapping[fx.Node, Operation]) -> None:
        self.graph, self.operations, self.fixed = graph, operations, _fixed_storages(operations)
        self.orders = eager_orders(operations)
        self.moved: set[fx.Node] = set()  # Those that may lie otherwise than in eager PyTorch.

    def run(self) -> None:
        for node, operation in list(self.operations.items()):
            eager, order = value_of(node), self.orders.get(node, ())
            is_fixed = not self.fixed.isdisjoint(storages_of(node))
            is_view = operation.role is Role.FREE or operation.updates
            reads_moved = not self.moved.isdisjoint(node.all_input_nodes[: 1 if is_view else None])
            if _is_convolution(node):
                node = self._convolve(node)
            elif not (reads_moved and tensors_in(eager)) or name_of(node) == "linear":
                continue
            elif is_view and node.target == "contiguous":  # It did nothing, and nothing needs it to now.
                node.replace_all_uses_with(node.all_input_nodes[0])
                self.graph.erase_node(node)
                continue
            else:
                if node.target in ("view", "view_as") and value_of(node.all_input_nodes[0]).dtype == eager.dtype:
                    node.target = str(node.target).replace("view", "reshape")
                    node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
                dynamo.compute_value(node)
            node.meta["takes_any_layout"] = True
            if is_fixed:
                put_back(node, eager, order)
            else:
                self.moved.add(self._kept_last(node))

    def _kept_last(self, node: fx.Node) -> fx.Node:
        """A pixel shuffle that is spelled out gives a contiguous image. The same chain can write it channels-last."""
        users = list(node.users)
        if not (_is_shuffled(node) and any(self.operations[x].launches for x in users if x in self.operations)):
            return node
        with self.graph.inserting_before(node.next):
            last = adder(node)("contiguous", node, memory_format=_FORMATS[value_of(node).ndim])
        for user in users:
            user.replace_input_with(node, last)
        # Each of the shuffle's pieces would need its own copy of the code that follows.
        last.meta |= {"takes_any_layout": True, "ends_chain": True}
        return last

    def _convolve(self, node: fx.Node) -> fx.Node:
        given, result = _CONVOLUTION.bind(*node.args, **node.kwargs), value_of(node)
        given.apply_defaults()
        named, add = given.arguments, adder(node)
        self._take_padding(node, named)
        with self.graph.inserting_before(node):
            named["input"] = add("contiguous", named["input"], memory_format=_FORMATS[result.ndim])
            if (weight := value_of(named["weight"])).requires_grad and result.requires_grad and weight.is_contiguous():
                # On its way back through these views, the weight's gradient becomes contiguous again.
                named["weight"] = add("view_as", add("view", named["weight"], -1), named["weight"])
            elif not result.requires_grad and _is_slow_to_transpose(example(weight)):
                named["weight"] = add("contiguous", named["weight"], memory_format=_FORMATS[result.ndim])
        bias, named["bias"] = named["bias"], None
        node.args, node.kwargs = given.args, {}
        dynamo.compute_value(node)
        if bias is not None:
            users = list(node.users)
            with self.graph.inserting_before(node.next):
                bias = add("to", bias, result.dtype) if value_of(bias).dtype != result.dtype else bias
                biased = add("add", node, add("view", bias, -1, *[1] * (result.ndim - 2)))
            for user in users:
                user.replace_input_with(node, biased)
            return biased
        return node

    def _take_padding(self, node: fx.Node, named: dict[str, Any]) -> None:
        """A convolution pads both ends of an axis with zeros at no cost."""
        pad, axes = named["input"], value_of(node).ndim - 2
        if pad.target not in (F.pad, pytorch.pad) or len(pad.users) > 1 or isinstance(named["padding"], str):
            return
        given = _PAD.bind(*pad.args, **pad.kwargs).arguments
        amounts, own = [*given["pad"], 0, 0, 0, 0][: 2 * axes], named["padding"]
        own = [own] * axes if isinstance(own, int) else list(own) * (axes // len(own))
        is_zeros = given.get("mode", "constant") == "constant" and given.get("value") in (None, 0)
        is_next = pad.next is node  # Nothing can have changed its input in between.
        if not (is_zeros and is_next and len(given["pad"]) <= 2 * axes and all(type(n) is int for n in own)):
            return
        ends = zip(amounts[::2], amounts[1::2])  # An amount that is open, as that of cached frames, stays in the pad.
        both = [min(pair) if all(type(n) is int and n >= 0 for n in pair) else 0 for pair in ends]
        named["padding"] = [a + b for a, b in zip(own, reversed(both))]
        rest = [amount - both[place // 2] if both[place // 2] else amount for place, amount in enumerate(amounts)]
        if any(rest) or value_of(node).requires_grad:  # The backward then keeps a copy, as it did.
            pad.args, pad.kwargs = (given["input"], rest), {}
            dynamo.compute_value(pad)
        else:
            named["input"] = given["input"]
