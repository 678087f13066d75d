"""Models on a GPU: a process for each contender of each case, and all of them taken through the same stages."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..case import COMPILE, EAGER, LIGER, OURS
from ..measure import Settings
from ..record import ModelRow, Report, progress
from ..runner import TIMING_LIMIT_S
from ..worker import Worker, WorkerLost, first_finished, stop_all
from .cases import GENERATE, ModelCase
from .trial import Trial

TURNS = 3
CORES_PER_FIRST_CALL, GIGABYTES_PER_JOB = 4, 4

Pair = tuple[ModelRow, str]  # A case and a contender.


def run(report: Report, cases: Mapping[str, ModelCase], settings: Settings, save: Callable[[], None]) -> None:
    rows = [row for row in report.models if not row.skipped]
    # In this order a time limit cuts ours last, and one case's activations aren't all in memory at once.
    order = (OURS, COMPILE, LIGER, EAGER).index
    for batch in _batches(
        [(row, name) for row in rows for name in cases[row.name].contenders(settings.rivals)], cases, settings
    ):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            trials = _Trials(settings, save)
            try:
                trials.start(sorted(batch, key=lambda trial: order(trial[1])), cases, Path(caches))
                trials.run(is_profiled=batch[0][0].kind != GENERATE)
            finally:
                stop_all(trials.started)


def _batches(trials: Sequence[Pair], cases: Mapping[str, ModelCase], settings: Settings) -> list[list[Pair]]:
    """As many at once as there is memory for. Whole generations aren't mixed with single steps."""
    batches: list[list[Pair]] = []
    for row, contender in trials:
        joined = [*(batches[-1] if batches else ()), (row, contender)]
        is_mixed = (joined[0][0].kind == GENERATE) != (row.kind == GENERATE)
        if (
            not batches
            or is_mixed
            or sum(cases[each.name].gigabytes for each, _ in joined) > GIGABYTES_PER_JOB * settings.jobs
        ):
            batches.append([])
        batches[-1].append((row, contender))
    return batches


class _Trials:
    def __init__(self, settings: Settings, save: Callable[[], None]) -> None:
        self.settings, self.save, self.is_cold = settings, save, "first-call" in settings.parts
        self.started: list[Worker] = []
        self.alive: dict[Worker, tuple[ModelRow, str]] = {}

    def start(self, trials: Sequence[Pair], cases: Mapping[str, ModelCase], caches: Path) -> None:
        for row, contender in trials:
            cache = caches / str(len(self.started)) if self.is_cold else None
            self.started.append(worker := Worker(Trial, self.settings, cases[row.name], contender, cache))
            self.alive[worker] = row, contender

    def run(self, *, is_profiled: bool) -> None:
        jobs, deadline = self.settings.jobs, time.monotonic() + self.settings.time_limit
        several = max(jobs // 2, 1)
        self._stage("load", len(self.alive), deadline)
        self._stage("run_eagerly", several, deadline)
        self._stage("first_call", max(jobs // CORES_PER_FIRST_CALL, 1) if self.is_cold else several, deadline)
        self._stage("check", several)
        if "host" in self.settings.parts:
            for _ in range(TURNS):
                self._stage("time", 1)
        if "gpu" in self.settings.parts and is_profiled:
            self._stage("start_profiler", several, blame="{}'s profile")
            self._stage("profile", 1, blame="{}'s profile")

    def _stage(self, stage: str, at_once: int, deadline: float | None = None, blame: str = "{}") -> None:
        waiting, busy = list(self.alive), list[Worker]()
        while waiting or busy:
            while waiting and len(busy) < at_once:
                busy.append(waiting.pop(0))
                busy[-1].submit("run", stage, timeout=deadline - time.monotonic() if deadline else TIMING_LIMIT_S)
            busy.remove(worker := first_finished(busy))
            row, contender = self.alive[worker]
            try:
                row.record(contender, worker.result())
            except WorkerLost as error:
                row.failures[blame.format(contender)] = str(error)
                progress(f"lost {contender} in {row.name}: {error}")
                del self.alive[worker]
            self.save()
        progress(f"models: {len(self.alive)} processes finished the stage {stage.replace('_', ' ')!r}")
