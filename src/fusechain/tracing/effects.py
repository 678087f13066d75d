"""What a function does beside its tensors. It runs only when it is traced, so later calls would drop such an effect."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from ..graph import tree
from ..graph.errors import UnsupportedError
from .closure_scan import ClosureScan

# Python's C functions that act on the world, or answer differently each time.
_IMPURE_MODULES = {"random", "_random", "time", "datetime", "_datetime", "posix", "nt", "io", "_io", "_socket"}
_IMPURE_BUILTINS = (print, input)
_EXCUSED = ("importlib", "_frozen_importlib", "warnings", "_py_warnings")  # These act only the first time anyway.
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_MISSING = object()
T = TypeVar("T")

_errors = ContextVar[list[Exception]]("errors")


def note_error(error: Exception) -> None:
    """The function may catch it and go on, along a path that eager PyTorch wouldn't take."""
    _errors.get([]).append(error)


def refuse(reason: str) -> NoReturn:
    note_error(error := UnsupportedError(reason))
    raise error


@contextlib.contextmanager
def refused(name: str, scan: ClosureScan, arguments: Any, variables: set[str]) -> Iterator[None]:
    """Raise if the function within has any effect. The environment `variables` that it reads are noted."""
    errors: list[Exception] = []
    token, raised_before = _errors.set(errors), sys.exc_info()[1]
    containers = [*_watch_containers([arguments, *scan.objects])] if scan.has_user_code else []
    names = [*_watch_names(scan)] if scan.has_user_code else []
    # Only one profiler can be set, and the user's comes first.
    is_profiled = scan.has_user_code and sys.getprofile() is None
    is_tracked = any(x.requires_grad for x in tree.tensors_in(arguments))
    if scan.has_user_code and not is_profiled and any(_needs_watching(x, is_tracked) for x in scan.reachable):
        raise UnsupportedError(f"{name} can't be traced while a profiler is on; call it once before profiling")
    try:
        if is_profiled:
            sys.setprofile(functools.partial(_watch_calls, name, sys._getframe(2), variables, is_tracked))
        yield
    finally:
        if is_profiled:
            sys.setprofile(None)
        _errors.reset(token)
        changes = [watch for watch in (*containers, *names) if watch.has_changed()]
        if sys.exc_info()[1] is not raised_before:
            _restore(changes)
    if changes:
        raise _ChangeError(name, changes, is_doubtful=not any(watch in names for watch in changes))
    if errors and isinstance(errors[0], UnsupportedError):
        raise errors[0]
    if errors:
        raise UnsupportedError(f"{name} catches an operation's error; catch it outside the function") from errors[0]


class _ChangeError(UnsupportedError):
    def __init__(self, name: str, changes: list[Watch], *, is_doubtful: bool) -> None:
        super().__init__(f"{name} changes {changes[0].what}, which later calls wouldn't; return the value instead")
        self.changes, self.is_doubtful = changes, is_doubtful


def unless_repeated(attempt: Callable[[], T]) -> T:
    """Another thread may have changed a container. Only a change that comes again is the function's, and is undone."""
    try:
        return attempt()
    except _ChangeError as error:
        changes, refusal = error.changes, UnsupportedError(str(error))
        if error.is_doubtful:
            with contextlib.suppress(Exception):
                return attempt()
    _restore(changes)
    raise refusal


def _restore(changes: list[Watch]) -> None:
    for watch in changes:
        watch.restore()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the tracer's own work, which the profiler would slow down."""
    watcher = sys.getprofile()
    is_ours = getattr(watcher, "func", None) is _watch_calls
    try:
        if is_ours:
            sys.setprofile(None)
        yield
    finally:
        if is_ours:
            sys.setprofile(watcher)


def _watch_calls(
    name: str, root: Any, variables: set[str], is_tracked: bool, frame: Any, event: str, called: Any
) -> None:
    if event == "call" and frame.f_code is _ENVIRONMENT and not is_excused(frame, root):
        variables.add(frame.f_locals["key"])
    elif event == "c_call" and is_impure(called) and not is_excused(frame, root):
        reason = f"{name} calls {called.__qualname__}, which would run only once; call it outside the function"
        note_error(UnsupportedError(reason))
    elif event == "c_call" and is_tracked and torch.is_grad_enabled() and _is_custom_function(called):
        reason = f"{name} calls {called.__self__.__name__}, whose own backward can't be fused; call it outside"
        note_error(UnsupportedError(reason))


def _needs_watching(value: Any, is_tracked: bool) -> bool:
    if isinstance(owner := getattr(value, "__self__", value), type) and issubclass(owner, torch.autograd.Function):
        return is_tracked and torch.is_grad_enabled()
    if isinstance(value, types.ModuleType):
        return value is os or value.__name__ in _IMPURE_MODULES
    return value is os.environ or value is os.getenv or (inspect.isroutine(value) and is_impure(value))


def _is_custom_function(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def is_impure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    return module in _IMPURE_MODULES or function in _IMPURE_BUILTINS


def is_excused(frame: Any, root: types.FrameType, *also: str) -> bool:
    while frame and frame is not root:
        if frame.f_globals.get("__name__", "").startswith((*_EXCUSED, *also)):
            return True
        frame = frame.f_back
    return False


class Watch(NamedTuple):
    what: str
    has_changed: Callable[[], bool]
    restore: Callable[[], None]


def _watch_containers(values: list[Any]) -> Iterator[Watch]:
    for value in values:
        is_container = isinstance(value, list | dict | set)
        if (held := value if is_container else tree.branch(value) and getattr(value, "__dict__", None)) is not None:
            yield _watch_contents(held, f"a {type(value).__name__} from outside")
        elif (found := tree.branch(value)) and found.is_record and not isinstance(value, tuple):  # It has slots.
            yield from (_watch_attribute(value, key, f"{type(value).__name__}.{key}") for key in found.keys)
        yield from _watch_containers(tree.contents(value))


def _watch_contents(container: Any, what: str) -> Watch:
    before = container.copy()

    def has_changed() -> bool:
        if isinstance(container, set):  # A copy may have another order.
            return container != before
        return list(map(id, tree.contents(container))) != list(map(id, tree.contents(before)))

    def restore() -> None:
        container.clear()
        container.extend(before) if isinstance(container, list) else container.update(before)

    return Watch(what, has_changed, restore)


def _watch_names(scan: ClosureScan) -> Iterator[Watch]:
    return itertools.starmap(_watch_attribute, scan.assignable())


def _watch_attribute(holder: Any, key: str, what: str) -> Watch:
    def read() -> Any:
        if isinstance(holder, dict | type | types.ModuleType):
            return (holder if isinstance(holder, dict) else vars(holder)).get(key, _MISSING)
        return getattr(holder, key, _MISSING)

    def restore() -> None:
        if isinstance(holder, dict):
            holder.pop(key, None) if before is _MISSING else holder.update({key: before})
        elif read() is not before:
            delattr(holder, key) if before is _MISSING else setattr(holder, key, before)

    before = read()
    # An import adds a module to its package.
    return Watch(what, lambda: read() is not before and not isinstance(read(), types.ModuleType), restore)
