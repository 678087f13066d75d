"""DTensors. The chain tells which axes of the operands go together, and each rank runs the function on its own part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..graph.chain import Node, UnsupportedError
from ..tracing.axes import Axes, Place
from ..tracing.trace import Trace, leaves, map_leaves


class Sharded:
    def __init__(self, call: Callable[..., Any], traced: Trace) -> None:
        self.call, self.chain, self.axes = call, traced.chain, Axes(traced)
        self.results = [leaf for leaf in leaves(traced.result) if isinstance(leaf, Node)]

    def __call__(self, tensors: Sequence[Tensor], shapes: Sequence[Any], args: Any, kwargs: Any) -> Any:
        """`tensors` are the chain's inputs, and `shapes` the whole shapes of its results."""
        meshes = {tensor.device_mesh: None for tensor in tensors if isinstance(tensor, DTensor)}
        if len(meshes) > 1:
            raise ValueError(f"{self.chain.name} got DTensors on different meshes; move them to one")
        mesh = next(iter(meshes))
        spread = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, run_check=False) for x in tensors]
        splits = [self._splits(spread, dim) for dim in range(mesh.ndim)]

        def placements(node: Node, otherwise: Callable[[], Placement] = Replicate) -> list[Placement]:
            places = [self.axes.places(node, split) for split in splits]
            return [
                Shard(own[0]) if own else otherwise() if split else Replicate() for own, split in zip(places, splits)
            ]

        local: dict[int, list[Tensor]] = {}
        for node, given, tensor in zip(self.chain.inputs, tensors, spread):
            if list(tensor.placements) != placements(node):
                if node in self.chain.written:
                    raise UnsupportedError(f"{node.attrs[0]} is written, so it must be placed as {placements(node)}")
                tensor = tensor.redistribute(mesh, placements(node))
            # What every rank holds whole, such as a weight, gets only that rank's rows' share of its gradient.
            local.setdefault(id(given), []).append(tensor.to_local(grad_placements=placements(node, Partial)))
        parts = {key: itertools.cycle(found) for key, found in local.items()}  # A tensor may be passed twice.
        args, kwargs = map_leaves(lambda leaf: next(parts[id(leaf)]) if id(leaf) in parts else leaf, (args, kwargs))
        described = zip(self.results, shapes)

        def whole(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            node, shape = next(described)
            if node in self.chain.inputs:
                return tensors[self.chain.inputs.index(node)]
            return DTensor.from_local(leaf, mesh, placements(node), shape=shape, stride=_strides(shape, leaf))

        return map_leaves(whole, self.call(*args, **kwargs))

    def _splits(self, tensors: Sequence[DTensor], mesh_dim: int) -> set[Place]:
        """The axes that this dimension of the mesh divides, such as q's heads and k's. Any others are gathered."""
        splits, nodes = set[Place](), (*self.chain.inputs, *self.results)
        for node, tensor in zip(self.chain.inputs, tensors):
            placement = tensor.placements[mesh_dim]
            if type(placement) is not Shard:
                continue
            if placement.dim == node.ndim - 1 and isinstance(node.shape[-1], int):
                raise UnsupportedError(
                    f"{node.attrs[0]} is sharded on its last axis, but {self.chain.name} needs whole rows; "
                    "shard a leading axis, or redistribute it first"
                )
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


def _strides(shape: Sequence[int], local: Tensor) -> tuple[int, ...]:
    """Dense strides for `shape`, in the local tensor's order."""
    order = sorted(range(local.ndim), key=lambda axis: (local.stride(axis), -axis))
    steps = dict(zip(order, itertools.accumulate((shape[axis] for axis in order), lambda a, b: a * b, initial=1)))
    return tuple(steps[axis] for axis in range(local.ndim))
