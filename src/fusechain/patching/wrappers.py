"""Other libraries' wrappers around a module's `forward`: offload, caches and checkpointing.

A wrapper, and all that it calls, runs as it is, until the module's own `forward` starts.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch.nn import Module

# Where transformers keeps the function through which a layer's class checkpoints its `forward`.
_CHECKPOINT = "_gradient_checkpointing_func"


def wrappers_of(module: Module) -> Iterator[Any]:
    if isinstance(forward := vars(module).get("forward"), functools.partial) and hasattr(forward, "__wrapped__"):
        yield forward
    if checkpoints_itself(module):
        yield type(module).forward


def checkpoints_itself(module: Module) -> bool:
    if _CHECKPOINT not in vars(module) or not module.training:
        return False
    forward: Any = type(module).forward
    return hasattr(forward, "__wrapped__") and _CHECKPOINT in forward.__code__.co_names


@contextlib.contextmanager
def entering_checkpoint(module: Module, enter: Callable[..., Any]) -> Iterator[None]:
    """A checkpoint switches capturing off, so have it call ``enter(function, *args)`` for ``function(*args)``."""
    attributes = vars(module)
    checkpoint = attributes[_CHECKPOINT]

    def entering(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(enter, function), *args, **kwargs)

    attributes[_CHECKPOINT] = entering
    try:
        yield
    finally:
        attributes[_CHECKPOINT] = checkpoint


def is_wrappers_own(code: types.CodeType, wrappers: Collection[types.CodeType], modules: Iterable[Module]) -> bool:
    """Whether a function that is about to run is no `forward`, and a wrapper lies nearer on the stack than any."""
    forwards = (getattr(inspect.unwrap(type(module).forward), "__code__", None) for module in modules)
    starts = {_start(forward) for forward in forwards if forward}
    frame: Any = sys._getframe()
    while frame and code not in wrappers and _start(code) not in starts:
        code, frame = frame.f_code, frame.f_back
    return code in wrappers


def _start(code: types.CodeType) -> tuple[str, int]:
    """It is the same for Dynamo's copy of the code."""
    return code.co_filename, code.co_firstlineno
