"""CUDA graphs that run beside the caller's stream, so that the host can wait for a token without waiting for them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """They share one pool of memory, so a result must be read before another graph runs."""

    def __init__(self) -> None:
        self._streams = functools.cache(torch.cuda.Stream)  # They are kept, as cuBLAS keeps memory for each.
        self.release()

    def release(self) -> None:
        self._last: torch.cuda.CUDAGraph | None = None  # PyTorch can't reuse a pool once all its graphs are gone.

    @contextlib.contextmanager
    def request(self, device: torch.device) -> Iterator[None]:
        """Its work follows that of the request before, though that may have come on another stream."""
        self._own, self._callers = self._streams(device), torch.cuda.current_stream(device)
        self._event = torch.cuda.Event()
        with torch.cuda.device(device):
            self.join()
            try:
                yield
            finally:
                self._order(self._callers, self._own)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that starts a replay. `function` is also run once, for its one-off set-up."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._own.device.index]

        def record() -> Tensor:
            function()
            # A capture would make the random state unusable for other threads until it ends. Give it a copy.
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(self._last.pool() if self._last else None, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            try:
                return function()
            finally:
                graph.capture_end()

        try:
            result, self._last = self._on_own_stream(record), graph
        finally:
            self.join()

        def replay() -> Tensor:
            self._on_own_stream(graph.replay)
            return result

        return replay

    def join(self) -> None:
        """Have the caller's stream wait for the replays so far. The host doesn't wait."""
        self._order(self._own, self._callers)

    def _order(self, first: torch.cuda.Stream, then: torch.cuda.Stream) -> None:
        self._event.record(first)
        self._event.wait(then)

    def _on_own_stream(self, function: Callable[[], Any]) -> Any:
        """`torch.cuda.stream` would cost each token several times as much."""
        self._order(self._callers, self._own)
        torch.cuda.set_stream(self._own)
        try:
            return function()
        finally:
            torch.cuda.set_stream(self._callers)
