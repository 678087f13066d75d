"""One contender on one model, in a process of its own. The methods are the stages of a run, in order."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from ..case import EAGER, OURS
from ..compare import relative_error
from ..measure import Settings
from ..record import Figures
from . import timeline
from .cases import ModelCase, speed_up

TURN_S, TURN_STEPS, PROFILED_STEPS = 0.15, 3, 3
LONG_STEP_S = 0.4


class Trial:
    def __init__(
        self, announce: Callable[[str], None], settings: Settings, case: ModelCase, contender: str, cache: Path | None
    ) -> None:
        del os.environ["TORCHINDUCTOR_COMPILE_THREADS"]
        if cache:
            os.environ.update(TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"))
        self.case, self.contender, self.is_cold = case, contender, cache is not None
        self.gpu, self.figures = settings.gpu(), Figures()
        self.wall_ms: list[float] = []

    def run(self, stage: str) -> Figures:
        getattr(self, stage)()
        self.gpu.synchronize()
        self.gpu.release_memory()
        return self.figures

    def load(self) -> None:
        self.model, self.step, self.checked = self.case.build(self.gpu.device)
        self.speed_up = speed_up(self.contender, self.case)

    def run_eagerly(self) -> None:
        """This also pays for PyTorch's own start-up, such as cuBLAS's and cuDNN's plans."""
        self.expected = self.checked()

    def first_call(self) -> None:
        start = time.perf_counter()
        self.report = self.speed_up(self.model)
        self.step()
        self.gpu.synchronize()
        if self.is_cold and self.contender != EAGER:
            self.figures.first_call_s = time.perf_counter() - start

    def check(self) -> None:
        self.figures.error = relative_error(self.checked(), self.expected)
        del self.expected
        self.figures.peak_mb = self.gpu.peak_bytes(self.step) / 1e6
        if self.contender == OURS:
            self.figures.report = str(self.report)

    def time(self) -> None:
        first = self._timed_step()  # The allocator gets its memory back, which is nothing beside a long step.
        turn = [first] if first > LONG_STEP_S else []
        while first <= LONG_STEP_S and (len(turn) < TURN_STEPS or sum(turn) < TURN_S):
            turn.append(self._timed_step())
        self.wall_ms += [1000 * seconds for seconds in turn]
        self.figures.wall_ms = statistics.median(self.wall_ms)

    def start_profiler(self) -> None:
        """It is slow to start, and slows every later launch."""
        self.gpu.profile(self.step, 1)

    def profile(self) -> None:
        self._timed_step()
        self.figures.kernels = timeline.summarise(self.gpu.profile(self.step, PROFILED_STEPS), PROFILED_STEPS)

    def _timed_step(self) -> float:
        start = time.perf_counter()
        self.step()
        self.gpu.synchronize()
        return time.perf_counter() - start
