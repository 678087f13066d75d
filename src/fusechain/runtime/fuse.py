"""The decorator, and the choice of a path for a call that no plan takes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ..graph import sizes
from ..graph.chain import UnsupportedError
from ..kernel import driver
from ..tracing.arguments import PLAIN
from ..tracing.captured import plain_function
from ..tracing.trace import tensors_in, trace
from . import planning, torch_internals
from .destinations import with_out
from .plan import MISS, Plans
from .planning import Prepared

R = TypeVar("R")

UNFUSED = ContextVar("unfused", default=False)


def fuse(function: Callable[..., R]) -> Callable[..., R]:
    """Run a function of row operations as one GPU kernel, with eager PyTorch's numbers.

    On other devices the function itself runs. It gains a keyword ``out``, for the caller's own result buffers.
    """
    return caller(Fused(function))


def caller(fused: Fused) -> Callable[..., Any]:
    """The function that users call. It tries each plan, and makes a new one if none takes the call."""
    plans, is_unfused = fused.plans, UNFUSED.get

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from . import dynamo

            return dynamo.call(call, args, kwargs)
        if is_unfused():
            return fused.function(*args, **kwargs)
        misses = 0
        for plan in plans.recent:
            result = plan(args, kwargs)
            if result is not MISS:
                if misses > 3:
                    plans.promote(plan)
                return result
            misses += 1  # noqa: SIM113 (enumerate would cost every call 0.1 µs)
        return fused.first_call(call, args, kwargs)

    # Dynamo keeps its compiled code, and its allowance of recompilations, with the code object.
    call.__code__ = call.__code__.replace()
    call.fused = fused  # type: ignore[attr-defined]
    return functools.wraps(fused.function, updated=())(call)


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Within this block, fused functions run as the plain PyTorch that they are."""
    token = UNFUSED.set(True)
    try:
        yield
    finally:
        UNFUSED.reset(token)


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.plans = with_out(plain_function(function)), Plans()
        self.name = getattr(self.function, "__name__", "the function")

    def device(self, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        devices = {tensor.device: None for tensor in tensors_in([args, kwargs])}
        if len(devices) > 1:
            raise ValueError(f"{self.name} got tensors on {' and '.join(map(str, devices))}; move them to one device")
        return next(iter(devices), None)

    def first_call(self, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        prepared = None if sizes.ACTIVE.get() else self.prepare(call, args, kwargs)
        if prepared is None:
            return self.function(*args, **kwargs)
        result = prepared.plan(args, kwargs)
        assert result is not MISS, "a plan refused the call that it was made for"
        return result

    def prepare(
        self, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], unbatched: Collection[int] = ()
    ) -> Prepared | None:
        """Make the plan for a call. There is none where PyTorch runs the function."""
        device, kinds = self.device(args, kwargs), set(map(type, tensors_in([args, kwargs]))) - PLAIN
        # Nobody has a DTensor without having imported this, which is slow.
        is_sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None) in kinds
        target = device and driver.target_of(device)
        if not device or not (is_sharded or (target and kinds <= torch_internals.tracer_tensors())):
            return None
        if torch_internals.is_jit_tracing():
            return None
        if torch_internals.is_transformed():
            raise UnsupportedError(f"{self.name} is fused, and can't run under torch.func or forward-mode AD")
        is_watched = bool(torch_internals.dispatch_modes())
        with torch_internals.without_dispatch_modes() if is_watched else contextlib.nullcontext():
            traced = trace(self.function, args, kwargs, device, unbatched)
        if is_sharded:
            prepared = planning.sharded(traced, call)
        elif kinds or is_watched:
            prepared = planning.through_operator(traced)
        else:
            assert target
            prepared = planning.direct(traced, target, device)
        if not torch.compiler.is_compiling() and (is_sharded or not kinds):
            self.plans.promote(prepared.plan)
        return prepared
