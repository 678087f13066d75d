"""Start-up costs, each in a fresh process: importing fusechain, and a chain's first call."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

import fusechain as fc

from .inputs import Draw
from .measure import Settings
from .record import Report, Row, progress
from .worker import Worker, WorkerLost, stop_all

FIRST_CALL = "fusechain-first-call"
LIMIT_S = 90
IMPORT_TIMER = """
import time, torch
input()
start = time.perf_counter()
import fusechain
print(time.perf_counter() - start)
"""


def _unrelated(x: Tensor) -> Tensor:
    return x * x.sum(-1, keepdim=True)


class Probe:
    def __init__(self, announce: Callable[[str], None], settings: Settings, name: str, cache: Path) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(cache)
        self.case, self.gpu = settings.catalog()[name], settings.gpu()
        self.inputs = self.case.inputs(self.gpu.device)
        torch.set_grad_enabled(self.case.job.backward)

    def load_triton(self, width: int) -> None:
        x = Draw(self.gpu.device, torch.bfloat16)(8, width).requires_grad_(self.case.job.backward)
        y = fc.fuse(_unrelated)(x)
        if y.requires_grad:  # PyTorch's first backward has start-up costs of its own.
            torch.autograd.grad(y, x, torch.ones_like(y))
        self.gpu.synchronize()

    def first_call(self) -> float:
        ours = self.case.contenders()[0]
        start = time.perf_counter()
        ours.bind(*self.inputs)()
        self.gpu.synchronize()
        return time.perf_counter() - start


def run(report: Report, settings: Settings, save: Callable[[], None]) -> None:
    """Processes start together, since importing torch takes seconds, and then measure one at a time."""
    cases = settings.catalog()
    rows = [row for row in report.rows if cases[row.name].first_call]
    if not rows:
        return
    batch = max(settings.jobs // 2, 1)
    command = [sys.executable, "-c", IMPORT_TIMER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as importer:
        try:
            for start in range(0, len(rows), batch):
                _measure(rows[start : start + batch], settings)
                save()
            with suppress(subprocess.TimeoutExpired, ValueError):  # The table then lacks the figure.
                report.import_s = float(importer.communicate("\n", LIMIT_S)[0])
        finally:
            importer.kill()


def _measure(rows: Sequence[Row], settings: Settings) -> None:
    workers: list[tuple[Row, str, Worker]] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for index, row in enumerate(rows):
                # The two share a cache. Their widths differ, so that each loads Triton's compiler by using it.
                for field, width in (("cold_call_s", 96), ("cached_call_s", 160)):
                    worker = Worker(Probe, settings, row.name, Path(caches, str(index)))
                    workers.append((row, field, worker))
                    worker.submit("load_triton", width, timeout=LIMIT_S)
            for row, _, worker in workers:
                _result(row, worker)
            for row, field, worker in workers:
                if FIRST_CALL not in row.failures:
                    worker.submit("first_call", timeout=LIMIT_S)
                    setattr(row, field, _result(row, worker))
                    progress(f"timed {field.removesuffix('_s').replace('_', ' ')} of {row.name}")
        finally:
            stop_all([worker for *_, worker in workers])


def _result(row: Row, worker: Worker) -> float | None:
    try:
        return worker.result()
    except WorkerLost as error:
        row.failures[FIRST_CALL] = str(error)
        return None
