"""`generate()` of a patched transformers model, with its one-token step replayed from a CUDA graph.

Only `loop` and `caches` know transformers, and importing them imports it.
"""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING

from torch import nn

from ... import internals
from ..report import Report

if TYPE_CHECKING:
    from .steps import Steps

# Each patch owns one of these. Steps hold on to parts of their model, so a global one would keep the model alive.
Replays = weakref.WeakKeyDictionary[nn.Module, "Steps"]
# transformers looks its loops up on the class, so only there can they be wrapped. This tells the wrappers who replays.
_steps: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Steps]] = weakref.WeakKeyDictionary()


def steps_of(module: nn.Module) -> Steps | None:
    return _steps[module]() if module in _steps else None


def attach(module: nn.Module, report: Report, owned: Replays) -> None:
    """If the module has transformers' `generate()`, it replays from now on."""
    if not isinstance(module, getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())):
        return
    try:
        from . import loop, steps

        loop.install(steps_of)
    except (ImportError, AttributeError):
        return internals.report_moved("transformers' caches and its loop of sampling")
    _steps[module] = weakref.ref(owned.setdefault(module, steps.Steps(report)))


def detach(module: nn.Module) -> None:
    if steps := steps_of(module):
        del _steps[module]
        if not steps.lock.locked():  # Otherwise a running call still needs them, and they go with the patch.
            steps.release()
