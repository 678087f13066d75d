"""Models on a GPU: a process for each contender of each case, and all of them taken through the same stages."""

import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path

from ..case import COMPILE, EAGER, LIGER, OURS
from ..measure import Settings
from ..record import ModelRow, Report, progress
from ..runner import TIMING_LIMIT_S
from ..worker import Worker, WorkerLost, first_finished, stop_all
from .cases import GENERATE, PRODUCTS, STALLS, ModelCase
from .trial import Trial

TURNS = 3
CORES_PER_FIRST_CALL, GIGABYTES_PER_JOB = 4, 4
CACHE_GIGABYTES = 12  # For each model that generates.
HEAVY_GIGABYTES = 20  # For the one heavy training step that runs at a time.

Entry = tuple[list[ModelRow], str]  # What one process measures: some sizes of one model, for one contender.


def run(report: Report, cases: Mapping[str, ModelCase], settings: Settings, save: Callable[[], None]) -> None:
    rows = [row for row in report.models if not row.skipped and row.kind != STALLS]
    # In this order a time limit cuts ours last, and one case's activations aren't all in memory at once.
    order = (OURS, PRODUCTS, COMPILE, LIGER, EAGER).index
    # Of a generation, only the first size has a first call of ours to compare with.
    generations = [row for row in rows if row.kind == GENERATE]
    firsts = {cases[row.name].job: row.name for row in reversed(generations)}
    later_sizes = {row.name for row in generations} - {*firsts.values()}
    for batch in _batches(rows, cases, settings):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            trials = _Trials(settings, cases, save)
            try:
                trials.start(sorted(batch, key=lambda entry: order(entry[1])), Path(caches), later_sizes)
                trials.run(is_generation=batch[0][0][0].kind == GENERATE)
            finally:
                stop_all(trials.started)


def _batches(rows: Sequence[ModelRow], cases: Mapping[str, ModelCase], settings: Settings) -> Iterator[list[Entry]]:
    """As many processes at once as there is memory for."""
    memory = GIGABYTES_PER_JOB * settings.jobs
    steps = [
        ([row], name) for row in rows if row.kind != GENERATE for name in cases[row.name].contenders(settings.rivals)
    ]
    generations, compilations = list[Entry](), list[Entry]()
    for job in dict.fromkeys(cases[row.name].job for row in rows if row.kind == GENERATE):
        sizes = [row for row in rows if row.kind == GENERATE and cases[row.name].job == job]
        case = cases[sizes[0].name]
        # Each size compiles for half a minute, so `torch.compile` gets several processes.
        copies = max(min(len(sizes), int((memory - CACHE_GIGABYTES) / case.gigabytes)), 1)
        compilations += [(sizes[first::copies], COMPILE) for first in range(copies) if COMPILE in settings.rivals]
        generations += [(sizes, name) for name in case.contenders(settings.rivals) if name != COMPILE]
    for entries in (steps, generations, compilations):
        batch: list[Entry] = []
        for position, entry in enumerate(entries):
            batch.append(entry)
            joined = [*batch, *entries[position + 1 : position + 2]]
            models = {cases[each[0].name].job for each, _ in joined if each[0].kind == GENERATE}
            needed = sum(cases[each[0].name].gigabytes for each, _ in joined) + CACHE_GIGABYTES * len(models)
            needed += HEAVY_GIGABYTES * (not models and any(cases[each[0].name].is_heavy for each, _ in joined))
            if len(joined) == len(batch) or needed > memory:
                yield batch
                batch = []


class _Trials:
    def __init__(self, settings: Settings, cases: Mapping[str, ModelCase], save: Callable[[], None]) -> None:
        self.settings, self.cases, self.save = settings, cases, save
        self.started: list[Worker] = []
        self.cold: list[Worker] = []  # Those that time their first call.
        self.alive: dict[Worker, Entry] = {}

    def start(self, entries: Sequence[Entry], caches: Path, later_sizes: Container[str]) -> None:
        untimed = sum(rows[0].name in later_sizes for rows, _ in entries)
        for rows, contender in entries:
            is_later = rows[0].name in later_sizes
            cache = caches / str(len(self.started)) if "first-call" in self.settings.parts and not is_later else None
            cores = max(self.settings.jobs // untimed, 1) if is_later else None
            cases = [self.cases[row.name] for row in rows]
            self.started.append(worker := Worker(Trial, self.settings, cases, contender, cache, cores))
            self.alive[worker] = rows, contender
            if cache:
                self.cold.append(worker)

    def run(self, *, is_generation: bool) -> None:
        jobs, deadline = self.settings.jobs, time.monotonic() + self.settings.time_limit
        several = jobs if is_generation else max(jobs // 2, 1)
        sizes = range(max(len(rows) for rows, _ in self.alive.values()))
        self._stage("load", 0, len(self.alive), deadline)
        for size in sizes:
            self._stage("run_eagerly", size, several, deadline)
        for size in sizes:
            cold = [] if size else self.cold
            self._stage("first_call", size, max(jobs // CORES_PER_FIRST_CALL, 1), deadline, among=cold)
            self._stage("first_call", size, several, deadline, among=self.alive.keys() - cold)
            self._stage("check", size, several)
            for _ in range(TURNS if "host" in self.settings.parts else 0):
                self._stage("time", size, 1)
            if "gpu" in self.settings.parts and not is_generation:
                self._stage("start_profiler", size, several, blame="{}'s profile")
                self._stage("profile", size, 1, blame="{}'s profile")

    def _stage(
        self,
        stage: str,
        size: int,
        at_once: int,
        deadline: float | None = None,
        blame: str = "{}",
        among: Container[Worker] | None = None,
    ) -> None:
        """Returns when every process has finished it, so that the next stage has the machine to itself."""
        among = self.alive if among is None else among
        waiting = [worker for worker, (rows, _) in self.alive.items() if worker in among and size < len(rows)]
        if not waiting:
            return
        count, busy = len(waiting), list[Worker]()
        heavy = {worker for worker in waiting if self.cases[self.alive[worker][0][size].name].is_heavy}
        while waiting or busy:
            for worker in list(waiting):
                if len(busy) < at_once and (worker not in heavy or heavy.isdisjoint(busy)):
                    waiting.remove(worker)
                    busy.append(worker)
                    worker.submit(
                        "run", stage, size, timeout=deadline - time.monotonic() if deadline else TIMING_LIMIT_S
                    )
            busy.remove(worker := first_finished(busy))
            rows, contender = self.alive[worker]
            try:
                rows[size].record(contender, worker.result())
            except WorkerLost as error:
                for row in rows[size * (stage != "run_eagerly") :]:
                    row.failures[blame.format(contender)] = str(error)
                progress(f"lost {contender} in {rows[size].name}: {error}")
                del self.alive[worker]
            self.save()
        progress(f"models: {count} processes finished the stage {stage.replace('_', ' ')!r}")
