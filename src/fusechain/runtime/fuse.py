"""The decorator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ..graph import sizes
from ..graph.chain import UnsupportedError
from ..graph.expr import source
from ..kernel import driver, layout
from ..kernel.target import Target
from ..tracing.arguments import PLAIN
from ..tracing.captured import plain_function
from ..tracing.trace import Trace, leaves, trace
from . import results, torch_internals
from .autograd import Differentiable
from .destinations import with_out
from .plan import MISS, Plan, Plans, PlanWriter, check_operands, program_for
from .runner import Runner

R = TypeVar("R")

_UNFUSED = ContextVar("unfused", default=False)


def fuse(function: Callable[..., R]) -> Callable[..., R]:
    """Run a function of row operations as one GPU kernel, with eager PyTorch's numbers.

    On other devices the function itself runs. It gains a keyword ``out``, for the caller's own result buffers.
    """
    fused = Fused(function)
    plans, is_compiling, is_unfused = fused.plans, torch.compiler.is_compiling, _UNFUSED.get

    @functools.wraps(fused.function)
    def call(*args: Any, **kwargs: Any) -> R:
        if is_compiling() or is_unfused():
            return fused.function(*args, **kwargs)
        misses = 0
        for plan in plans.recent:
            result = plan(args, kwargs)
            if result is not MISS:
                if misses > 3:
                    plans.promote(plan)
                return result
            misses += 1
        return fused.first_call(args, kwargs)

    call.fused = fused  # type: ignore[attr-defined]
    return call


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Within this block, fused functions run as the plain PyTorch that they are."""
    token = _UNFUSED.set(True)
    try:
        yield
    finally:
        _UNFUSED.reset(token)


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.plans = with_out(plain_function(function)), Plans()
        self.name = getattr(self.function, "__name__", "the function")

    def device(self, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        devices = {leaf.device: None for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{self.name} got tensors on {' and '.join(map(str, devices))}; move them to one device")
        return next(iter(devices), None)

    def first_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        prepared = None if sizes.ACTIVE.get() else self.prepare(args, kwargs)
        if prepared is None:
            return self.function(*args, **kwargs)
        result = prepared[0](args, kwargs)
        assert result is not MISS, "a plan refused the call that it was made for"
        return result

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Plan, Trace, Differentiable | None] | None:
        """Make the plan for a call. There is none where PyTorch runs the function."""
        device = self.device(args, kwargs)
        target = driver.target_of(device) if device else None
        tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        if device is None or target is None or not PLAIN.issuperset(map(type, tensors)):
            return None
        if torch_internals.transforms_active() or torch_internals.forward_ad._current_level >= 0:
            raise UnsupportedError(f"{self.name} is fused, and can't run under torch.func or forward-mode AD")
        traced = trace(self.function, args, kwargs, device)
        check_operands(traced.chain, traced.operands)
        plan, differentiable = _write_plan(traced, target, device)
        self.plans.promote(plan)
        return plan, traced, differentiable


def _write_plan(traced: Trace, target: Target, device: torch.device) -> tuple[Plan, Differentiable | None]:
    chain, code, operands = traced.chain, traced.code, traced.operands
    writer = PlanWriter(code, operands)
    writer.bind_sizes(traced.numbers)
    writer.require(map(source, traced.guards))
    transforms, forward_ad = map(code.constant, (torch_internals.transforms_active, torch_internals.forward_ad))
    writer.require([f"not {transforms}()", f"{forward_ad}._current_level < 0"])
    grad_mode = f"{code.constant(torch.is_grad_enabled)}()"
    floats = [operand for operand in operands if operand.node.dtype.is_floating_point]
    wanted = [place for place, operand in enumerate(operands) if operand.tensor.requires_grad]
    tensors, differentiable = [operand.tensor for operand in operands], None
    if wanted and torch.is_grad_enabled():
        writer.require([grad_mode, *(f"{o.variable}.requires_grad is {o.tensor.requires_grad}" for o in floats)])
        differentiable = Differentiable(chain, wanted, lambda chain: Runner(chain, traced.names))
        for slot, operand in enumerate(operands):
            writer.check_layout(operand.node, layout.of_tensor(operand.node, operand.tensor, slot))
        outputs = [code.name("out") for _ in chain.outputs]
        variables = ", ".join(operand.variable for operand in operands)
        code.add(f"[{', '.join(outputs)}] = {code.constant(differentiable)}([{variables}], {list(chain.symbols)})")
        writer.variables |= dict(zip(chain.outputs, outputs))
    else:
        any_tracked = " or ".join(f"{operand.variable}.requires_grad" for operand in floats)
        writer.require([f"not ({grad_mode} and ({any_tracked}))"] if floats else [])
        writer.launch(chain, program_for(chain, tensors, traced.values, target, traced.names), target, device)
    return writer.finish(results.render(traced.result, writer.variables, code)), differentiable
