"""DTensors. The chain tells which axes of the operands go together, and each rank runs the function on its own part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

from ...graph import expr
from ...graph.errors import UnsupportedError
from ...graph.expr import Expr
from ...graph.nodes import Node
from ...graph.tree import leaves, map_leaves
from ...internals import pytorch
from ...kernel.launch import driver
from ...tracing import gradient
from ...tracing.arguments import example_value
from ...tracing.trace import Trace, trace
from ..autograd import PUBLISH
from .axes import Axes, NodeAxis


class Sharded:
    LIMIT = 1024  # Of remembered verdicts. Each set of sizes and numbers has its own.

    def __init__(self, call: Any, traced: Trace) -> None:
        self.call, self.chain, self.axes = call, traced.chain, Axes(traced)
        self.results = [leaf for leaf in leaves(traced.result) if isinstance(leaf, Node)]
        given = (*(node.shape for node in self.chain.inputs), *(size for _, size in traced.numbers))
        self.symbols = list(dict.fromkeys(expr.symbols(given)))
        active = gradient.dependents(self.chain, [x.node for x in traced.operands if x.tensor.requires_grad])
        self._has_fed_results = any(gradient.fed_results(self.chain, active, self.chain.outputs))
        self._verdicts: dict[Any, bool] = {}

    def __call__(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], shapes: Iterable[Any], args: Any, kwargs: Any
    ) -> Any:
        """`tensors` are the chain's inputs, `numbers` the values of `symbols`, and `shapes` its whole results'."""
        meshes = {tensor.device_mesh: None for tensor in tensors if isinstance(tensor, DTensor)}
        if len(meshes) > 1:
            raise ValueError(f"{self.chain.name} got DTensors on different meshes; move them to one")
        mesh = next(iter(meshes))
        spread = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, run_check=False) for x in tensors]
        splits = [self._splits(spread, dim) for dim in range(mesh.ndim)]
        values = dict(zip(self.symbols, map(example_value, numbers)))
        key = (*values.values(), mesh.shape, *map(frozenset, splits))
        if (can_split := self._verdicts.get(key)) is None:
            can_split = not any(splits) or all(
                self._runs_on_part(tensors, values, shares, (args, kwargs))
                for shares in self._shares(values, splits, mesh.shape)
            )
            if len(self._verdicts) >= self.LIMIT:
                self._verdicts.clear()
            self._verdicts[key] = can_split
        splits = splits if can_split else [set() for _ in splits]

        def placements(node: Node, otherwise: Callable[[], Placement] = Replicate) -> list[Placement]:
            places = [self.axes.places(node, split) for split in splits]
            return [
                Shard(own[0]) if own else otherwise() if split else Replicate() for own, split in zip(places, splits)
            ]

        placed, local = [], []
        for node, tensor in zip(self.chain.inputs, spread):
            moves = list(tensor.placements) != placements(node)
            if moves and node in self.chain.written:
                raise UnsupportedError(f"{node.name} is written, so it must be placed as {placements(node)}")
            placed.append(tensor.redistribute(mesh, placements(node)) if moves else tensor)
            # What every rank holds whole, such as a weight, gets only that rank's rows' share of its gradient.
            part = placed[-1].to_local(grad_placements=placements(node, Partial))
            # PyTorch 2.11 leaves padding in an uneven axis that it gathers, which `view` would refuse.
            local.append(part.contiguous() if moves and placed[-1].is_contiguous() else part)
        if self._has_fed_results and torch.is_grad_enabled() and not driver.target_of(tensors[0].device):
            # With no kernel there is no tap, so only DTensor's own operations can lead one result into another.
            args, kwargs = _replaced((args, kwargs), tensors, placed)
            with implicit_replication():
                return self.call.fused.function(*args, **kwargs)
        args, kwargs = _replaced((args, kwargs), tensors, local)
        shapes, published = list(shapes), dict[int, Tensor]()
        described = zip(self.results, shapes)

        def joined(part: Tensor, node: Node, shape: Any) -> DTensor:
            placed = placements(node)
            # Under torch.compile, the comparison would guard on the sizes.
            assert torch.compiler.is_compiling() or part.shape == _local_shape(shape, mesh, placed), (
                f"{self.chain.name} made a part of shape {list(part.shape)} for {list(shape)} placed as {placed}"
            )
            order = sorted(range(part.ndim), key=lambda axis: (-part.stride()[axis], axis))
            return DTensor.from_local(part, mesh, placed, shape=shape, stride=_strides(shape, order))

        def publish(position: int, part: Tensor) -> tuple[Tensor, Tensor]:
            if (node := self.chain.outputs[position]) not in self.results:
                return part, part
            tensor = joined(part, node, shapes[self.results.index(node)])
            alias = tensor.to_local()
            published[id(alias)] = tensor
            return tensor, alias

        def whole(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            node, shape = next(described)
            if node in self.chain.inputs:
                return tensors[self.chain.inputs.index(node)]
            return published[id(leaf)] if id(leaf) in published else joined(leaf, node, shape)

        token = PUBLISH.set(publish)
        try:
            return map_leaves(whole, self.call(*args, **kwargs))
        finally:
            PUBLISH.reset(token)

    def _shares(
        self, values: Mapping[Expr, Any], splits: Sequence[set[NodeAxis]], counts: Sequence[int]
    ) -> list[dict[NodeAxis, Fraction]]:
        """Each different part that a rank gets, as its shares of the divided axes."""
        whole = {
            axis: size
            for node in self.chain.inputs
            for own, size in enumerate(expr.substitute(node.shape, values))
            if size and (axis := self.axes.find(node, own)) in set().union(*splits)
        }
        parts = {tuple(whole.values())}
        for split, count in zip(splits, counts):
            parts = {
                tuple(_chunk(size, count, rank) if axis in split else size for axis, size in zip(whole, part))
                for part in parts
                for rank in range(count)
            }
        return [{axis: Fraction(size, whole[axis]) for axis, size in zip(whole, part)} for part in parts]

    def _runs_on_part(
        self, tensors: Sequence[Tensor], values: Mapping[Expr, Any], shares: Mapping[NodeAxis, Fraction], arguments: Any
    ) -> bool:
        """Trace the function on a part's sizes. Guards can't tell, as a static size, such as the heads, has none."""
        parts, device = [], tensors[0].device
        with pytorch.without_dispatch_modes():
            for node, tensor in zip(self.chain.inputs, tensors):
                shape = [int(size) for size in self.axes.shape(node, values, shares)]
                part = torch.empty_strided(shape, _strides(shape, node.order), dtype=node.dtype, device="meta")
                parts.append(part.requires_grad_(tensor.requires_grad))
            args, kwargs = _replaced(arguments, tensors, parts)
            try:
                return self.axes.is_part(trace(self.call.fused.function, args, kwargs, device), values, shares)
            except Exception:  # The function may refuse these sizes with any error.
                return False

    def _splits(self, tensors: Sequence[DTensor], mesh_dim: int) -> set[NodeAxis]:
        """The axes that this dimension of the mesh divides, such as q's heads and k's. Any others are gathered."""
        splits, nodes = set[NodeAxis](), (*self.chain.inputs, *self.results)
        for node, tensor in zip(self.chain.inputs, tensors):
            placement = tensor.placements[mesh_dim]
            if type(placement) is not Shard:
                continue
            if placement.dim == node.ndim - 1 and isinstance(node.shape[-1], int):
                raise UnsupportedError(
                    f"{node.name} is sharded on its last axis, but {self.chain.name} needs whole rows; "
                    "shard a leading axis, or redistribute it first"
                )
            if node.shape[placement.dim] == 1:  # It may be broadcast, and then every rank needs it.
                continue
            axis, is_even = (
                self.axes.find(node, placement.dim),
                tensor.shape[placement.dim] % tensor.device_mesh.size() == 0,
            )
            if self.axes.can_divide(axis, evenly=is_even) and all(
                len(self.axes.places(n, {*splits, axis})) < 2 for n in nodes
            ):
                splits.add(axis)
        # A tensor that all ranks hold whole can't take one rank's writes, and would send each the whole gradient.
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        divided = [*self.chain.written, *(self.results if is_tracked else ())]
        return splits if all(self.axes.places(node, splits) for node in divided) else set()


def _replaced(tree: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    found: dict[int, list[Tensor]] = {}
    for tensor, part in zip(old, new):
        found.setdefault(id(tensor), []).append(part)
    parts = {key: itertools.cycle(own) for key, own in found.items()}  # A tensor may be passed twice.
    return map_leaves(lambda leaf: next(parts[id(leaf)]) if id(leaf) in parts else leaf, tree)


def _chunk(size: int, count: int, rank: int) -> int:
    """How much of an axis a rank gets. The last ones may get less, or nothing."""
    step = -(-size // count)
    return max(0, min(step, size - step * rank))


def _local_shape(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[int, ...]:
    sizes = list(shape)
    for placement, count, rank in zip(placements, mesh.shape, mesh.get_coordinate() or ()):
        if isinstance(placement, Shard):
            sizes[placement.dim] = _chunk(sizes[placement.dim], count, rank)
    return tuple(sizes)


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for `shape`. `order` lists its axes from the outermost to the innermost."""
    order = order[::-1]
    steps = dict(zip(order, itertools.accumulate((shape[axis] for axis in order), lambda a, b: a * b, initial=1)))
    return tuple(steps[axis] for axis in range(len(shape)))
