"""The kernel against the function, on the caller's own inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tracing.trace import map_leaves, tensors_in
from .fuse import fuse, unfused


@dataclass(frozen=True)
class Difference:
    name: str
    equal: float  # The share of elements with the same value.
    error: float  # The norm of the difference, over that of PyTorch's result.
    limit: float

    def __str__(self) -> str:
        verdict = "ok" if self.error <= self.limit else f"over the limit of {self.limit:.1e}"
        return f"{self.name}: {self.equal:.4%} equal, relative error {self.error:.1e}, {verdict}"


@dataclass(frozen=True)
class Verification:
    """True if the results agree."""

    differences: tuple[Difference, ...]
    ran_kernel: bool

    def __bool__(self) -> bool:
        return all(difference.error <= difference.limit for difference in self.differences)

    def __repr__(self) -> str:
        note = [] if self.ran_kernel else ["No kernel ran: these tensors take the PyTorch path."]
        return "\n".join([*map(str, self.differences), *note])


def verify(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    call: Any = function if hasattr(function, "fused") else fuse(function)
    # A deep copy keeps strides, alignment, and which tensors share memory.
    detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, [args, kwargs])
    ours, theirs = (copied(detached) for _ in range(2))
    with torch.no_grad():
        prepared = call.fused.prepare(call, *ours)
        results = [call(*ours[0], **ours[1])]
        with unfused():
            results.append(call(*theirs[0], **theirs[1]))
    nodes = prepared.traced.chain.nodes() if prepared else []
    limit = max([1e-5, *(torch.finfo(node.dtype).eps for node in nodes if node.dtype in (torch.bfloat16, torch.half))])
    found = [_difference(f"result {n}", a, b, limit) for n, (a, b) in enumerate(zip(*map(tensors_in, results)))]
    for n, (before, a, b) in enumerate(zip(*map(tensors_in, (detached, ours, theirs)))):
        if any(_difference("", before, after, 0).equal < 1 for after in (a, b)):
            found.append(_difference(f"tensor argument {n}", a, b, limit))
    return Verification(tuple(found), prepared is not None)


def copied(tree: Any) -> Any:
    memo: dict[int, Any] = {}
    return map_leaves(lambda leaf: copy.deepcopy(leaf, memo) if isinstance(leaf, Tensor) else leaf, tree)


def _difference(name: str, ours: Tensor, theirs: Tensor, limit: float) -> Difference:
    if ours.itemsize == 1 and ours.dtype != torch.bool:
        limit = max(limit, 2.0**-5)  # A value on a tie may go either way, and these steps are coarse.
    a, b = (
        torch.view_as_real(x) if x.is_complex() else x.view(torch.uint8) if x.dtype == torch.float4_e2m1fn_x2 else x
        for x in (ours, theirs)
    )
    a, b = a.double(), b.double()
    same = (a == b) | (a.isnan() & b.isnan())
    if same.all():
        return Difference(name, 1.0, 0.0, limit)
    error = torch.where(same, 0, a - b).norm() / b.nan_to_num(0, 0, 0).norm()
    return Difference(name, same.double().mean().item(), error.nan_to_num(torch.inf, torch.inf).item(), limit)
