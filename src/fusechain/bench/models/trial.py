"""One contender on one model, in a process of its own. The methods are the stages of a run, in order."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ...tools import timeline
from ..case import EAGER, LIGER, OURS
from ..compare import relative_error
from ..inputs import Draw
from ..measure import Settings
from ..record import Figures
from .cases import GENERATE, PRODUCTS, ModelCase, Step, speed_up

TURN_S, TURN_STEPS, PROFILED_STEPS = 0.15, 3, 3
ENOUGH_S = 1.2  # Once a case's timed steps add up to this, it takes no more turns.


class Trial:
    """Its cases are sizes of the same model. With an empty `cache`, it times a first call. `cores` limits Inductor."""

    def __init__(
        self,
        announce: Callable[[str], None],
        settings: Settings,
        cases: Sequence[ModelCase],
        contender: str,
        cache: Path | None,
        cores: int | None,
    ) -> None:
        del os.environ["TORCHINDUCTOR_COMPILE_THREADS"]
        if cores:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(cores)
        if cache:
            os.environ.update(TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"))
        self.cases, self.contender, self.is_cold = cases, contender, cache is not None
        self.gpu, self.steps = settings.gpu(), list[tuple[Step, Step]]()
        self.all_figures, self.wall_ms = [Figures() for _ in cases], list[float]()
        self.expected: list[Sequence[torch.Tensor]] = []
        # These two see a new length in each step, for which cuDNN would plan anew. So they go without it.
        self.has_growing_cache = cases[0].kind == GENERATE and contender in (EAGER, LIGER)
        torch.backends.cuda.enable_cudnn_sdp(not self.has_growing_cache)

    def run(self, stage: str, index: int) -> Figures:
        self.index, self.figures = index, self.all_figures[index]
        getattr(self, stage)()
        self.gpu.synchronize()
        # A generation's turn is a single call, which mustn't pay for getting its memory back.
        if stage != "time" or self.cases[index].kind != GENERATE or self.cases[index].is_heavy:
            self.gpu.release_memory()
        return self.figures

    def step(self) -> Sequence[torch.Tensor]:
        return self.steps[self.index][0]()

    def checked(self) -> Sequence[torch.Tensor]:
        return self.steps[self.index][1]()

    def load(self) -> None:
        first, *others = self.cases
        self.model, step, checked = first.build(self.gpu.device)
        draw = Draw(self.gpu.device, torch.bfloat16)
        self.steps = [(step, checked), *(case.steps(self.model, draw) for case in others)]
        self.speed_up = speed_up(self.contender, first)

    def run_eagerly(self) -> None:
        """This also pays for PyTorch's own start-up, such as cuBLAS's and cuDNN's plans."""
        self.expected.append(self.checked())

    def first_call(self) -> None:
        start, self.wall_ms = time.perf_counter(), []
        if not self.index:
            self.report = self.speed_up(self.model)
        if not self.has_growing_cache:
            self.step()
            self.gpu.synchronize()
            if self.is_cold and self.contender != EAGER and not self.index:
                self.figures.first_call_s = time.perf_counter() - start

    def check(self) -> None:
        if self.contender != PRODUCTS:
            self.figures.error = relative_error(self.checked(), self.expected[0])
        del self.expected[0]
        if self.cases[0].kind != GENERATE:
            self.figures.peak_mb = self.gpu.peak_bytes(self.step) / 1e6
        if self.contender == OURS and self.report:
            self.figures.report = str(self.report)

    def time(self) -> None:
        if sum(self.wall_ms) > 1000 * ENOUGH_S:
            return
        first = self._timed_step()  # The allocator gets its memory back.
        is_long = self.cases[0].kind == GENERATE
        turn = [first] if is_long else []
        while not is_long and (len(turn) < TURN_STEPS or sum(turn) < TURN_S):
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
