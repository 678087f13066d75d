"""Dynamo, set up to capture one model's blocks. Every use of its inner interfaces for that is here.

`torch.compile` can't serve: its settings are global, it captures each layer again for a KV cache's layer index, and it
misses hooks that are added later. This callback changes Dynamo's settings only while it captures.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import reset_code, set_eval_frame
from torch._dynamo import config, convert_frame, pgo, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx.experimental import _config as shape_config
from torch.nn import Module

from . import boundaries
from .report import Report, place

CAPTURES = 64  # For one function. Then further kinds of call stay with PyTorch.
NODES = 1000  # In one graph. More come from a loop over tokens, which would be unrolled anew for each length.

_SETTINGS = {
    "automatic_dynamic_shapes": True,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "optimize_ddp": False,
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,
    "suppress_errors": False,
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}
# Neither marks the function's code, which other models share.
_RUN = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT), apply_to_code=False)
_RUN_WHOLE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


class Capture:
    def __init__(self, backend: Callable[..., Any], report: Report, modules: Callable[[], list[Module]]) -> None:
        hooks = Hooks()
        # By this name Dynamo finds the backend, and keeps its captures apart from those of any other.
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(
            convert_frame.convert_frame(functools.partial(boundaries.screened, backend), hooks), hooks
        )
        self._report, self._modules = report, modules
        self._captured: dict[int, tuple[types.CodeType, int]] = {}  # These go by identity, as hashing code is slow.
        self._settled: dict[int, tuple[types.CodeType, ConvertFrameReturn]] = {}
        self._states: set[type] = set()
        self._sizes: Any = defaultdict(pgo.CodeState)  # The sizes that Dynamo has seen. One that changes is left open.
        self.opens_sizes = False  # From the first capture on. That takes three times as long.

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside, settled = set_eval_frame(self), len(self._settled)  # type: ignore[arg-type]
        try:
            return function(*args, **kwargs)
        except Exception:
            set_eval_frame(None)
            while len(self._settled) > settled:  # A bad call mustn't cost later ones their capture.
                self._report.uncaptured.pop(_name(self._settled.popitem()[1][0]), None)
            raise
        finally:
            set_eval_frame(outside)

    def forget(self) -> None:
        """Captures are kept with the code, where they would count against the limit of a later `torch.compile`."""
        for code, _ in self._captured.values():
            reset_code(code)

    def __call__(self, frame: Any, *cache: Any) -> ConvertFrameReturn:
        """Dynamo calls this for each frame that no capture fits."""
        if settled := self._settled.get(id(frame.f_code)):
            return settled[1]
        if trace_rules.check(frame.f_code):  # PyTorch's own.
            return ConvertFrameReturn()
        with convert_frame.compile_lock:
            return self._capture(frame, cache)

    def _capture(self, frame: Any, cache: tuple[Any, ...]) -> ConvertFrameReturn:
        code, modules, arguments = frame.f_code, self._modules(), list(frame.f_locals.values())
        if any(isinstance(argument, Module) for argument in arguments):
            self._states.update(boundaries.state_classes(arguments))
        opaque = dict(boundaries.opaque_functions(modules, self._states))
        for function, reason in opaque.items():
            if function.__code__ is code:
                return self._settle(code, _RUN_WHOLE, reason)
        if not convert_frame.has_tensor_in_frame(frame):
            return self._settle(code, _RUN)
        _, count = self._captured.get(id(code), (code, 0))
        # Another model's `forget` drops these too.
        count = min(count, len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)))
        if count == CAPTURES:
            return self._settle(code, _RUN, f"it was captured {CAPTURES} times, and other calls run in PyTorch")
        counters = ",".join(rf".*\.{name}$" for name in boundaries.layer_numbers(modules))
        try:
            with (
                config.patch(_SETTINGS | {"assume_static_by_default": not self.opens_sizes}),
                shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                torch.compiler.config.patch(dynamic_sources=counters),  # type: ignore[attr-defined]
                mock.patch.object(pgo, "_CODE_STATE", self._sizes),
                _hidden(opaque),
                _hurried(),
                mock.patch.object(SubgraphTracer, "create_node", _create_node),
            ):
                result = self._torchdynamo_orig_backend(frame, *cache)
        except Exception as error:  # If the call is at fault, PyTorch will raise the error that the user knows.
            return self._settle(code, _RUN, str(getattr(error, "inner_exception", error)).strip().partition("\n")[0])
        if result.guarded_code is None:
            return self._settle(code, _RUN, "Dynamo can't take it whole, so what it calls is captured apart")
        self._captured[id(code)] = code, count + 1
        return result

    def _settle(self, code: types.CodeType, how: ConvertFrameReturn, reason: str = "") -> ConvertFrameReturn:
        if reason:
            self._report.uncaptured[_name(code)] = reason
        self._settled[id(code)] = code, how
        return how


def _name(code: types.CodeType) -> str:
    return f"{getattr(code, 'co_qualname', code.co_name)} ({place(code.co_filename, code.co_firstlineno)})"


def _create_node(tracer: Any, *args: Any, _create: Any = SubgraphTracer.create_node, **kwargs: Any) -> Any:
    if len(tracer.graph.nodes) > NODES:
        raise OverflowError(f"it has over {NODES} operations, so what it calls is captured apart")
    return _create(tracer, *args, **kwargs)


def inlined(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo starts no capture in PyTorch's own modules, but follows a call into them."""
    return module._call_impl(*args, **kwargs)


@contextlib.contextmanager
def _hidden(functions: Iterable[Any]) -> Iterator[None]:
    """Dynamo ends a graph at a call to any of these, as at a function under `torch.compiler.disable`."""
    marked = [function for function in functions if not hasattr(function, "_torchdynamo_disable")]
    for function in marked:
        function._torchdynamo_disable = True
    try:
        yield
    finally:
        for function in marked:
            del function._torchdynamo_disable


@contextlib.contextmanager
def _hurried() -> Iterator[None]:
    """Collecting garbage would take a fifth of a capture. Triton starts meanwhile, and needs the GIL often."""
    collects, interval = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    sys.setswitchinterval(min(interval, 1e-4))
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if collects:
            gc.enable()
