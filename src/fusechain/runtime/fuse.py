"""The decorator, and the choice of a path for a call that no plan takes."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch

from ..graph import sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node
from ..graph.tree import tensors_in
from ..internals import pytorch
from ..kernel.launch import driver
from ..tracing.arguments import PLAIN
from ..tracing.closure_scan import plain_function
from ..tracing.trace import Trace, trace
from . import modes, routes
from .destinations import with_out
from .plan import MISS, Plans
from .routes import Prepared

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_log = logging.getLogger(__name__)
_INDICES = (torch.int32, torch.int64)


class FusedFunction(Protocol[P, R]):
    """A function's own signature, and the same with ``out``."""

    __name__: str
    fused: Fused

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., R]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> R: ...


def fuse(function: Callable[P, R]) -> FusedFunction[P, R]:
    """Run a function of row operations as one GPU kernel, with eager PyTorch's numbers.

    On other devices the function itself runs. It gains a keyword ``out``, for the caller's own result buffers.
    """
    return caller(Fused(function))


def caller(fused: Fused) -> Any:
    """The function that users call. It tries each plan, and makes a new one if none takes the call."""
    plans, is_unfused = fused.plans, modes.UNFUSED.get

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from . import compiled

            return compiled.call(call, args, kwargs)
        if is_unfused():
            modes.keep_for_recomputation()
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


def fused_call(subject: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """For a tool that takes any function or method: the fused function, and all its positional arguments."""
    if isinstance(subject, types.MethodType) and hasattr(subject, "fused"):
        return subject.__func__, (subject.__self__, *args)
    return subject if hasattr(subject, "fused") else fuse(subject), args


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.plans = with_out(plain_function(function)), Plans()
        self.name = getattr(self.function, "__name__", "the function")
        self.objects = types.ModuleType("objects")  # What compiled graphs refer to by token.

    def device(self, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        """As in PyTorch, scalars and indices may lie on the host, beside tensors on a GPU."""
        tensors = tensors_in([args, kwargs])
        devices = {x.device: None for x in tensors if not (x.is_cpu and (x.dtype in _INDICES or not x.ndim))}
        devices = devices or {x.device: None for x in tensors}
        if len(devices) > 1:
            may_be_valid = all(x.dtype in (torch.bool, torch.uint8) for x in tensors if x.is_cpu)  # Masks can index.
            kind = UnsupportedError if may_be_valid and torch.device("cpu") in devices else ValueError
            raise kind(f"{self.name} got tensors on {' and '.join(map(str, devices))}; move them to one device")
        return next(iter(devices), None)

    def private_buffers(self, traced: Trace) -> Collection[Node] | None:
        """For a chain in a captured graph, the inputs and outputs that nobody outside the graph can see."""
        return None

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
        tensors = tensors_in([args, kwargs])
        device, kinds = self.device(args, kwargs), set(map(type, tensors)) - PLAIN
        # Nobody has a DTensor without having imported this, which is slow.
        is_sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None) in kinds
        target = device and driver.target_of(device)
        if not (device and pytorch.CAN_FUSE and (is_sharded or (target and kinds <= pytorch.TRACER_TENSORS))):
            return None
        # A kernel takes a scalar on the host as a number, which has no gradient, and which a compiler can't read.
        is_tracked = torch.is_grad_enabled()
        if any(x.device != device and (kinds or (is_tracked and x.requires_grad)) for x in tensors):
            return None
        if torch.jit.is_tracing():
            return None
        if pytorch.is_transformed():
            raise UnsupportedError(f"{self.name} is fused, and can't run under torch.func or forward-mode AD")
        if _log.isEnabledFor(logging.INFO):
            _log.info("tracing %s: %s", self.name, self.plans.why_missed(args, kwargs))
        is_watched = bool(pytorch.dispatch_modes())
        with pytorch.without_dispatch_modes() if is_watched else contextlib.nullcontext():
            traced = trace(self.function, args, kwargs, device, unbatched)
        if traced.needs_pytorch and torch.is_grad_enabled():
            prepared = routes.in_pytorch(traced, self.function)
        elif is_sharded:
            prepared = routes.sharded(traced, call)
        elif kinds or is_watched:
            prepared = routes.through_operator(traced, is_compiled=bool(kinds))
        else:
            prepared = routes.direct(traced, device, self.private_buffers(traced))
        if not torch.compiler.is_compiling() and (is_sharded or not kinds):
            self.plans.promote(prepared.plan)
        return prepared
