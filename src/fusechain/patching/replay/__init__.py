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

# The models that replay. transformers looks its loops up on the class, so only there can they be wrapped.
REPLAYED: weakref.WeakKeyDictionary[nn.Module, Steps] = weakref.WeakKeyDictionary()


def attach(module: nn.Module, report: Report) -> None:
    """If the module has transformers' `generate()`, it replays from now on."""
    if not isinstance(module, getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())):
        return
    try:
        from . import loop, steps

        loop.install()
    except (ImportError, AttributeError):
        return internals.report_moved("transformers' caches and its loop of sampling")
    if module not in REPLAYED or REPLAYED[module].report is not report:
        REPLAYED[module] = steps.Steps(report)
