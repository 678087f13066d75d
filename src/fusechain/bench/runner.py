"""A run on a GPU: all processes compile at once, and then one at a time measures while the others sleep."""

import time
from collections import Counter
from collections.abc import Callable

from . import first_call
from .case import SLOW_TO_BUILD
from .measure import Measurer, OutOfTime, Settings
from .record import WHOLE_CASE, Report, Row, progress, reason
from .worker import Worker, WorkerLost, first_finished, stop_all

GRACE_S = 15  # How long after the time limit a process has to stop by itself.
TIMING_LIMIT_S = 60


def run(report: Report, settings: Settings, save: Callable[[], None]) -> None:
    if settings.parts != {"first-call"}:
        pool = _Pool(report.rows, settings, save)
        try:
            while pool.waiting:  # More than once only if a process is lost with cases that were ready.
                pool.prepare()
                pool.time()
        finally:
            stop_all(pool.started)
    if "first-call" in settings.parts:
        first_call.run(report, settings, save)


class _Pool:
    def __init__(self, rows: list[Row], settings: Settings, save: Callable[[], None]) -> None:
        self.settings, self.save, self.total = settings, save, len(rows)
        self.builds, self.waiting = _schedule(rows, settings)
        self.started: list[Worker] = []
        self.prepared: dict[Worker, list[Row]] = {}  # Has a key for each process that is alive.

    def prepare(self) -> None:
        deadline = time.time() + self.settings.time_limit
        busy: dict[Worker, Row | None] = {}
        while True:
            while (self.builds or self.waiting) and len(busy) < self.settings.jobs and time.time() < deadline:
                worker = next((idle for idle in self.prepared if idle not in busy), None) or self._start()
                timeout = deadline - time.time() + GRACE_S
                if self.builds:
                    busy[worker] = None
                    worker.submit("build", self.builds.pop(), SLOW_TO_BUILD, deadline, timeout=timeout)
                else:
                    busy[worker] = self.waiting.pop(0)
                    worker.submit("prepare", busy[worker], deadline, timeout=timeout)
            if not busy:
                break
            worker = first_finished(list(busy))
            row = busy.pop(worker)
            if self._collect(worker, row) and row:
                if WHOLE_CASE not in row.failures:
                    self.prepared[worker].append(row)
                self._report("checked", self.total - len(self.waiting) - sum(map(bool, busy.values())), row)
        # Cases that were ready and went down with their process get another round, which warm caches make short.
        for row in self.waiting:
            if not row.prepare_s:
                row.failures[WHOLE_CASE] = reason(OutOfTime())
        self.waiting = [row for row in self.waiting if row.prepare_s]
        self.builds.clear()

    def time(self) -> None:
        for worker, rows in list(self.prepared.items()):
            while worker in self.prepared and rows:
                row = rows.pop(0)
                worker.submit("time", row, timeout=TIMING_LIMIT_S)
                if self._collect(worker, row):
                    self._report("timed", self.total - len(self.waiting) - sum(map(len, self.prepared.values())), row)

    def _start(self) -> Worker:
        self.started.append(worker := Worker(Measurer, self.settings))
        self.prepared[worker] = []
        return worker

    def _collect(self, worker: Worker, row: Row | None) -> bool:
        """Take a result. If the process is lost, its cases wait for another, without the contender that was at work."""
        try:
            result = worker.result()
        except WorkerLost as error:
            progress(f"lost a process to {worker.step} in {row.name if row else 'a build'}: {error}")
            self.waiting += self.prepared.pop(worker)
            if row:
                if worker.step != WHOLE_CASE and worker.step not in row.failures:
                    self.waiting.append(row)
                else:
                    row.failures[WHOLE_CASE] = str(error)
                row.failures[worker.step] = str(error)
            return False
        if row:
            vars(row).update(vars(result))
        return True

    def _report(self, verb: str, count: int, row: Row) -> None:
        failed = f" (failed: {', '.join(row.faults)})" if row.faults else ""
        progress(f"{verb} {count}/{self.total} {row.name}{failed}")
        self.save()


def _schedule(rows: list[Row], settings: Settings) -> tuple[list[Row], list[Row]]:
    """One case for each slow build, to start at once, and the order in which to prepare them all.

    A process idles while another builds the kernel that it needs. So the cases of one job are spread out, and those
    that need a slow build come last. A job's largest case leads, since some peers tune once for all sizes.
    """
    cases = settings.catalog()
    builds, ranks = {}, {}
    seen: Counter[str] = Counter()
    for row in reversed(rows):
        job = cases[row.name].job
        slow = [peer for peer in job.peers if peer.name == SLOW_TO_BUILD and peer.name in settings.rivals]
        builds.update(dict.fromkeys(slow, row))
        ranks[row.name] = bool(slow), seen[job.name]
        seen[job.name] += 1
    return list(builds.values()), sorted(rows, key=lambda row: ranks[row.name])
