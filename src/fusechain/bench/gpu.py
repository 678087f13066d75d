"""Everything that the benchmark asks of CUDA: graphs, events, profiles and memory."""

import gc
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..tools import timeline
from .case import Call


@dataclass
class Graph:
    replay: Call
    calls: int
    results: list[Any]


class Gpu:
    device = "cuda"

    def __init__(self) -> None:
        # The default stream can't be captured, and autograd ties each node to the stream that it was made on.
        torch.cuda.set_stream(torch.cuda.Stream())
        self.l2_bytes: int = torch.cuda.get_device_properties(0).L2_cache_size

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def peak_bytes(self, call: Call) -> int:
        gc.collect()  # A first call leaves garbage.
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated()

    def profile(self, call: Call, count: int) -> list[tuple[str, float, float]]:
        return timeline.record(call, count)

    def require_health(self) -> None:
        """Raise if a stray access or a broken capture has left this process unable to go on."""
        torch.randn(1, device=self.device).item()
        self.capture([lambda: torch.zeros(1, device=self.device)]).replay()
        self.synchronize()
        self.release_memory()

    def capture(self, calls: Sequence[Call], passes: int = 1) -> Graph:
        """Record passes over calls that are warmed up. Each call's results stay allocated until its next turn."""
        graph = torch.cuda.CUDAGraph()
        results: list[Any] = [None] * len(calls)
        self.synchronize()
        gc.disable()  # Collecting an older graph would break this capture.
        try:
            graph.capture_begin()
            try:
                for _ in range(passes):
                    for index, call in enumerate(calls):
                        results[index] = None
                        results[index] = call()
            finally:
                graph.capture_end()
        finally:
            gc.enable()
        return Graph(graph.replay, passes * len(calls), results)

    def time(self, graphs: dict[str, Graph], rounds: int, *, warm: bool = False) -> dict[str, float]:
        """Median µs per call. The graphs take turns in changing order, so that drift and neighbours favour none.

        With `warm`, each timed replay follows an untimed one, so that it finds its own data in the L2 cache.
        """
        order = random.Random(0)
        turns = [name for _ in range(rounds) for name in order.sample(list(graphs), len(graphs))]
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in turns]
        # These upload the graphs. Nothing waits for them, so the host stays ahead and launches cost the GPU no time.
        for graph in [*graphs.values()] * 2:
            graph.replay()
        for name, (start, end) in zip(turns, events, strict=True):
            if warm:
                graphs[name].replay()
            start.record()
            graphs[name].replay()
            end.record()
        self.synchronize()
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        for name, (start, end) in zip(turns, events, strict=True):
            samples[name].append(1000 * start.elapsed_time(end) / graphs[name].calls)
        return {name: statistics.median(times) for name, times in samples.items()}
