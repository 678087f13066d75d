"""Dynamo, set up to capture one model's blocks. Every use of its inner interfaces for that is here.

`torch.compile` can't serve: its settings are global, it captures each layer again for a KV cache's layer index, and it
misses hooks that are added later. This callback changes Dynamo's settings only while it captures.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code, set_eval_frame
from torch._dynamo import config, convert_frame, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx.experimental import _config as shape_config
from torch.nn import Module

from .report import Report, place

CAPTURES, FAILURES = 64, 2  # For one function. Then further kinds of call stay with PyTorch.

_SETTINGS = {
    "assume_static_by_default": False,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "optimize_ddp": False,
    "suppress_errors": False,
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}
# Neither marks the function's code, which other models share.
_RUN = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT), apply_to_code=False)
_RUN_WHOLE = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


class Capture:
    def __init__(self, backend: Callable[..., Any], report: Report, modules: Callable[[], Iterable[Module]]) -> None:
        hooks = Hooks()
        # By this name Dynamo finds the backend, and keeps its captures apart from those of any other.
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(
            convert_frame.convert_frame(backend, hooks), hooks
        )
        self._report, self._modules = report, modules
        self._codes: dict[int, types.CodeType] = {}  # All by identity, since hashing code is slow.
        self._settled: dict[int, ConvertFrameReturn] = {}
        self._captures, self._failures = Counter[int](), Counter[int]()
        self._states: set[type] = set()

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside = set_eval_frame(self)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(outside)

    def forget(self) -> None:
        """Captures are kept with the code, where they would count against the limit of a later `torch.compile`."""
        for key in self._captures:
            reset_code(self._codes[key])

    def __call__(self, frame: Any, *cache: Any) -> ConvertFrameReturn:
        """Dynamo calls this for each frame that no capture fits."""
        code = frame.f_code
        if settled := self._settled.get(id(code)):
            return settled
        if trace_rules.check(code):  # PyTorch's own.
            return ConvertFrameReturn()
        with convert_frame.compile_lock:
            self._codes[id(code)] = code
            self._states.update(_states(frame.f_locals.values()))
            opaque = dict(_opaque(self._modules(), self._states))
            for function, reason in opaque.items():
                if function.__code__ is code:
                    return self._settle(code, _RUN_WHOLE, reason)
            if self._captures[id(code)] == CAPTURES:
                return self._settle(code, _RUN, f"it was captured {CAPTURES} times, and other calls run in PyTorch")
            try:
                with config.patch(_SETTINGS), shape_config.patch(use_duck_shape=False), _hidden(opaque):
                    result = self._torchdynamo_orig_backend(frame, *cache)
            except Exception as error:  # If the call is at fault, PyTorch will raise the error that the user knows.
                return self._failed(code, str(getattr(error, "inner_exception", error)).strip().partition("\n")[0])
            if result.guarded_code is None:
                return self._failed(code, "it has no tensor operations, or Dynamo can't follow it")
            self._captures[id(code)] += 1
            return result

    def _failed(self, code: types.CodeType, reason: str) -> ConvertFrameReturn:
        self._failures[id(code)] += 1
        return self._settle(code, _RUN, reason) if self._failures[id(code)] == FAILURES else _RUN

    def _settle(self, code: types.CodeType, how: ConvertFrameReturn, reason: str) -> ConvertFrameReturn:
        name = getattr(code, "co_qualname", code.co_name)
        self._report.uncaptured[f"{name} ({place(code.co_filename, code.co_firstlineno)})"] = reason
        self._settled[id(code)] = how
        return how


def inlined(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo starts no capture in PyTorch's own modules, but follows a call into them."""
    return module._call_impl(*args, **kwargs)


def hook_tables(module: Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def _states(values: Iterable[Any], depth: int = 2) -> Iterator[type]:
    """The classes of those objects that keep something for each layer, as a KV cache does."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from _states(value.values() if isinstance(value, dict) else value, depth - 1) if depth else ()
        elif not (callable(value) or isinstance(value, torch.Tensor | types.ModuleType)):
            held = getattr(value, "__dict__", {}).values()
            lists = [item.values() if isinstance(item, dict) else item for item in held if type(item) in (list, dict)]
            if any(not items or not all(isinstance(item, numbers.Number) for item in items) for items in lists):
                yield type(value)


def _opaque(modules: Iterable[Module], states: Iterable[type]) -> Iterator[tuple[Any, str]]:
    """The functions that run between captures, each with the reason."""
    shared: Any = torch.nn.modules.module
    calls = [
        (hook, "it is a hook") for hook in (shared._global_forward_pre_hooks | shared._global_forward_hooks).values()
    ]
    for module in modules:
        calls += [(hook, "it is a hook") for table in hook_tables(module) for hook in table.values()]
        if isinstance(forward := vars(module).get("forward"), functools.partial):
            calls.append((forward, "another library has taken over the module's forward"))
    for owner in (owner for kind in states for owner in kind.__mro__):
        calls += [(method, "its object keeps state for each layer") for method in vars(owner).values()]
    for call, reason in calls:
        while not isinstance(call, types.FunctionType) and (inner := _inner(call)):
            call = inner
        if isinstance(call, types.FunctionType):
            yield call, reason


def _inner(call: Any) -> Any:
    if isinstance(call, functools.partial | types.MethodType):
        return call.func if isinstance(call, functools.partial) else call.__func__
    method = inspect.getattr_static(type(call), "__call__", None)
    return method if isinstance(method, types.FunctionType) else None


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
