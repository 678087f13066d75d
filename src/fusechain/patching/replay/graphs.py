"""CUDA graphs that run beside the caller's stream, so that the host can wait for a token without waiting for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class Graphs:
    """They share one pool of memory, so a result must be read before another graph runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # PyTorch can't reuse a pool once all its graphs are gone.

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that starts a replay. `function` is also run once, for its one-off set-up."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._device.index]
        with self._beside():
            function()
            # A capture would make the random state unusable for other threads until it ends. Give it a copy.
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            try:
                result = function()
            finally:
                graph.capture_end()
                self._last = graph
        self.join()

        def replay() -> Tensor:
            with self._beside():
                graph.replay()
            return result

        return replay

    def join(self) -> None:
        """Have the caller's stream wait for the replays so far. The host doesn't wait."""
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @contextlib.contextmanager
    def _beside(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield
