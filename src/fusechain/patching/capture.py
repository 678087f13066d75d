"""Which of the functions that a block calls are captured, and which run as they are."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from ..graph.tree import tensors_in
from ..internals import dynamo
from . import boundaries, wrappers
from .definitions import Definitions
from .report import Report, place

CAPTURES = 64  # For one function. Then further kinds of call stay with PyTorch.
NODES = 1000  # In one graph. More come from a loop over tokens, which would be unrolled anew for each length.

_log = logging.getLogger(__name__)


class Capture(dynamo.Capturer):
    def __init__(
        self, backend: Callable[..., Any], report: Report, modules: Callable[[], list[Module]], methods: Definitions
    ) -> None:
        super().__init__(functools.partial(boundaries.screened, backend))
        self._report, self._modules, self._methods = report, modules, methods
        self._settled: dict[int, tuple[types.CodeType, Any]] = {}  # By identity, as hashing code is slow.
        self._state_classes: set[type] = set()
        self._shapes: dict[Any, list[Any]] = {}  # Of each function's tensors, at its first capture.
        self.opens_sizes = False  # A capture then takes three times as long.

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside, settled = dynamo.set_callback(self), len(self._settled)
        try:
            return function(*args, **kwargs)
        except Exception:
            dynamo.set_callback(None)
            while len(self._settled) > settled:  # A bad call mustn't cost later ones their capture.
                self._report.uncaptured.pop(_name(self._settled.popitem()[1][0]), None)
            raise
        finally:
            dynamo.set_callback(outside)

    def __call__(self, frame: Any, cache_entry: Any, *unused: Any) -> Any:
        """Dynamo calls this for each frame that no capture fits."""
        if settled := self._settled.get(id(frame.f_code)):
            return settled[1]
        try:
            if skipped := dynamo.skip_if_pytorchs(frame.f_code):
                return skipped
            with hurried():
                return self._capture(frame, cache_entry)
        except Exception as error:  # If the call is at fault, PyTorch will raise the error that the user knows.
            return self._settle(frame.f_code, str(getattr(error, "inner_exception", error)).strip().partition("\n")[0])

    def _capture(self, frame: Any, cache_entry: Any) -> Any:
        code, modules, arguments = frame.f_code, self._modules(), list(frame.f_locals.values())
        if any(isinstance(argument, Module) for argument in arguments):
            self._state_classes.update(boundaries.state_classes(arguments))
        opaque = dict(boundaries.opaque_functions(modules, self._state_classes))
        for function, reason in opaque.items():
            if function.__code__ is code:
                return self._settle(code, reason, callees_too=reason is not boundaries.WRAPS)
        around = {function.__code__ for function, reason in opaque.items() if reason is boundaries.WRAPS}
        if not dynamo.has_tensor(frame) or (around and wrappers.is_wrappers_own(code, around, modules)):
            return self._settle(code)
        if reason := boundaries.frame_objection(frame):
            return self._settle(code, reason, callees_too=True)
        if self.count(code) == CAPTURES:
            return self._settle(code, f"it was captured {CAPTURES} times, and other calls run in PyTorch")
        if _log.isEnabledFor(logging.INFO):
            _log.info("capturing %s: %s", _name(code), self.why_missed(frame))
        # A cache in a list may only be filling up, as that of a video decoder does in its first calls.
        is_early = self.count(code) < 3
        shapes = [x.shape for x in tensors_in([x for x in arguments if not (is_early and type(x) is list)])]
        earlier = self._shapes.setdefault((id(code), *map(len, shapes)), shapes)
        self.opens_sizes |= earlier != shapes  # Once one size has changed, the others will.
        options: Any = {"open_sizes": self.opens_sizes, "open_ints": boundaries.layer_numbers(modules)}
        if not (verdict := self.convert(frame, cache_entry, opaque=opaque, objection=_objection, **options)):
            return self._settle(code, "Dynamo can't take it whole, so what it calls is captured apart")
        inner = [module for argument in arguments if isinstance(argument, Module) for module in argument.modules()]
        self._methods.watch([*arguments, *(inner or modules)], self.traced)
        return verdict

    def _settle(self, code: types.CodeType, reason: str = "", *, callees_too: bool = False) -> Any:
        """From now on this function runs as it is."""
        if reason:
            _log.info("leaving %s to PyTorch: %s", _name(code), reason)
            self._report.uncaptured[_name(code)] = reason
        self._settled[id(code)] = code, dynamo.run_plainly(callees_too=callees_too)
        return self._settled[id(code)][1]


def _objection(nodes: int, frames: dynamo.Frames) -> str:
    if nodes > NODES:
        raise OverflowError(f"it has over {NODES} operations, so what it calls is captured apart")
    # A graph runs outside the Python that it was captured from, so no handler there would see its errors.
    return "it may catch an operation's error" if any(boundaries.may_catch(*frame) for frame in frames) else ""


def _name(code: types.CodeType) -> str:
    return f"{getattr(code, 'co_qualname', code.co_name)} ({place(code.co_filename, code.co_firstlineno)})"


@contextlib.contextmanager
def hurried() -> Iterator[None]:
    """Collecting garbage would take a fifth of a capture. Triton starts meanwhile, and needs the GIL often."""
    with dynamo.lock:
        collects, interval = gc.isenabled(), sys.getswitchinterval()
        gc.disable()
        sys.setswitchinterval(min(interval, 1e-4))
        try:
            yield
        finally:
            sys.setswitchinterval(interval)
            if collects:
                gc.enable()
