"""What a function does beside its tensors. It runs only when it is traced, so later calls would drop such an effect."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from ..graph import tree
from ..graph.chain import UnsupportedError
from .survey import Survey

# Python's C functions that act on the world, or answer differently each time.
_IMPURE_MODULES = {"random", "_random", "time", "datetime", "_datetime", "posix", "nt", "io", "_io", "_socket"}
_IMPURE_BUILTINS = (print, input)
_EXCUSED = ("importlib", "_frozen_importlib", "warnings", "_py_warnings")  # These act only the first time anyway.
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_MISSING = object()

_errors = ContextVar[list[Exception]]("errors")


def note_error(error: Exception) -> None:
    """The function may catch it and go on, along a path that eager PyTorch wouldn't take."""
    _errors.get([]).append(error)


def refuse(reason: str) -> NoReturn:
    note_error(error := UnsupportedError(reason))
    raise error


@contextlib.contextmanager
def refused(name: str, survey: Survey, arguments: Any, variables: set[str]) -> Iterator[None]:
    """Raise if the function within has any effect, and undo it. The environment `variables` that it reads are noted."""
    errors: list[Exception] = []
    token = _errors.set(errors)
    undo = [*_watch_containers([arguments, *survey.objects]), *_watch_names(survey)] if survey.has_user_code else []
    # Only one profiler can be set, and the user's comes first.
    is_profiled = survey.has_user_code and sys.getprofile() is None
    is_tracked = any(x.requires_grad for x in tree.tensors_in(arguments))
    try:
        if is_profiled:
            sys.setprofile(functools.partial(_watch_calls, name, sys._getframe(2), variables, is_tracked))
        yield
    finally:
        if is_profiled:
            sys.setprofile(None)
        _errors.reset(token)
        changed = [what for what, restore in undo if restore()]
    if changed:
        raise UnsupportedError(f"{name} changes {changed[0]}, which later calls wouldn't; return the value instead")
    if errors and isinstance(errors[0], UnsupportedError):
        raise errors[0]
    if errors:
        raise UnsupportedError(f"{name} catches an operation's error; catch it outside the function") from errors[0]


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
    if event == "call" and frame.f_code is _ENVIRONMENT and not _is_excused(frame, root):
        variables.add(frame.f_locals["key"])
    elif event == "c_call" and _is_impure(called) and not _is_excused(frame, root):
        reason = f"{name} calls {called.__qualname__}, which would run only once; call it outside the function"
        note_error(UnsupportedError(reason))
    elif event == "c_call" and is_tracked and torch.is_grad_enabled() and _is_custom_function(called):
        reason = f"{name} calls {called.__self__.__name__}, whose own backward can't be fused; call it outside"
        note_error(UnsupportedError(reason))


def _is_custom_function(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _is_impure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    return module in _IMPURE_MODULES or function in _IMPURE_BUILTINS


def _is_excused(frame: Any, root: types.FrameType) -> bool:
    while frame and frame is not root:
        if frame.f_globals.get("__name__", "").startswith(_EXCUSED):
            return True
        frame = frame.f_back
    return False


Undo = tuple[str, Callable[[], bool]]  # What is watched, and a function that restores it and says if it had changed.


def _watch_containers(values: list[Any]) -> Iterator[Undo]:
    for value in values:
        held = (
            value if isinstance(value, list | dict | set) else tree.branch(value) and getattr(value, "__dict__", None)
        )
        if held is not None:
            yield f"a {type(value).__name__} from outside", functools.partial(_restore_contents, held, held.copy())
        elif (found := tree.branch(value)) and found.is_record and not isinstance(value, tuple):  # It has slots.
            yield from (_watch_attribute(value, key, f"{type(value).__name__}.{key}") for key in found.keys)
        yield from _watch_containers(tree.contents(value))


def _restore_contents(container: Any, before: Any) -> bool:
    if list(map(id, tree.contents(container))) == list(map(id, tree.contents(before))):
        return False
    if isinstance(container, set) and container == before:  # A copy may have another order.
        return False
    container.clear()
    container.extend(before) if isinstance(container, list) else container.update(before)
    return True


def _watch_names(survey: Survey) -> Iterator[Undo]:
    for holder, key, label in survey.assignable():
        yield _watch_attribute(holder, key, label)


def _watch_attribute(holder: Any, key: str, label: str) -> Undo:
    def read() -> Any:
        if isinstance(holder, dict | type | types.ModuleType):
            return (holder if isinstance(holder, dict) else vars(holder)).get(key, _MISSING)
        return getattr(holder, key, _MISSING)

    def restore(before: Any = read()) -> bool:  # noqa: B008
        if read() is before or isinstance(read(), types.ModuleType):  # An import adds a module to its package.
            return False
        if isinstance(holder, dict):
            holder.pop(key) if before is _MISSING else holder.update({key: before})
        else:
            delattr(holder, key) if before is _MISSING else setattr(holder, key, before)
        return True

    return label, restore
