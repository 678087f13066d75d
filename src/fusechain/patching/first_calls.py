"""What the first calls of a patched model's parts show: the row work outside them, and blocks that aren't fused."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from ..internals import pytorch
from .parts import Part
from .report import Entry, Report

if TYPE_CHECKING:
    from .census import Census

FEW_LAUNCHES = 3  # A block with no more than these, and no chain, is worth no warning.
OUTSIDE = "it lies outside the blocks; to fuse it, move it into a function under @fc.fuse"


class FirstCalls:
    def __init__(self, report: Report) -> None:
        self.waiting: set[Any] = set()  # The calls to capture that haven't run yet.
        self.has_run_block = False
        self._report, self._thread = report, threading.local()
        self._fused_classes, self._has_warned = set[type](), False

    @property
    def census(self) -> Census | None:
        """During the model's first call."""
        return getattr(self._thread, "census", None)

    @contextlib.contextmanager
    def watching(self, call: Any, module: nn.Module, part: Part, *, is_root: bool) -> Iterator[None]:
        report, kind = self._report, type(module)
        self.has_run_block |= part is Part.MAIN
        before = self._counts()
        with self._counting(module) if is_root and part is Part.PLAIN else contextlib.nullcontext():
            yield
        chains, graphs, launches = (now - then for now, then in zip(self._counts(), before))
        if part is Part.MAIN and chains:
            self._fused_classes.add(kind)
            report.unfused_blocks.discard(kind.__name__)
        elif part is Part.MAIN and kind not in self._fused_classes and (not graphs or launches > FEW_LAUNCHES):
            report.unfused_blocks.add(kind.__name__)
        is_last = is_root or self.waiting == {call}  # A wrapper such as PEFT's may go round the model's own call.
        self.waiting.discard(call)
        if is_last and (report.unfused_blocks or not report.fused) and not self._has_warned:
            self._has_warned = True
            report.warn()

    def _counts(self) -> tuple[int, int, int]:
        report = self._report
        return report.fused.total(), sum(record.runs for record in report.records), report.launches_after

    @contextlib.contextmanager
    def _counting(self, model: nn.Module) -> Iterator[None]:
        from .census import Census  # It imports Dynamo.

        # Under any mode, PyTorch's own attention leaves its fast path, which gives other results for padding.
        if not pytorch.top_function_mode or any(isinstance(each, nn.MultiheadAttention) for each in model.modules()):
            yield
            return
        with contextlib.ExitStack() as undo:
            self._thread.census = census = undo.enter_context(Census())
            undo.callback(delattr, self._thread, "census")
            yield
        for where, names in census.operations.items():
            entry = Entry(" ".join(dict.fromkeys(names)), where, census.launches[where], OUTSIDE)
            self._report.outside.entries.append(entry)
            self._report.outside.bytes[entry] = census.bytes[where]
