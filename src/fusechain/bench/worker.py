"""An object in a process of its own, which may crash or hang without harm to its parent."""

import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from .record import WHOLE_CASE, reason


class WorkerLost(Exception):
    pass


class Worker:
    """Builds `factory(announce, *args)` in a new process, and runs its methods there, one at a time."""

    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, factory, args))
        self._process.start()
        far_end.close()
        self.step = WHOLE_CASE  # What the object last announced, and so what a loss is blamed on.
        self._deadline = 0.0
        self._outcome: tuple[str, Any] | None = None

    def submit(self, method: str, *args: Any, timeout: float) -> None:
        self.step, self._deadline, self._outcome = WHOLE_CASE, time.monotonic() + timeout, None
        with suppress(OSError):  # If the process is gone, `result` will say so.
            self._pipe.send((method, args))

    def result(self) -> Any:
        """Wait for the submitted method. Raises WorkerLost, with the process stopped, if there will be no result."""
        first_finished([self])
        assert self._outcome
        kind, value = self._outcome
        if kind == "lost":
            self.stop()
            raise WorkerLost(value)
        return value

    def stop(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        assert self._process.pid
        with suppress(ProcessLookupError):  # The group holds the compilers that it started.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _has_finished(self) -> bool:
        is_alive = self._process.is_alive()  # Read first, so that its last words are in the pipe by now.
        try:
            while self._outcome is None and self._pipe.poll():
                kind, value = self._pipe.recv()
                if kind == "step":
                    self.step = value
                else:
                    self._outcome = kind, value
        except (EOFError, OSError):
            is_alive = False
        if self._outcome is None and not is_alive:
            self._process.join(5)
            self._outcome = "lost", f"its process died with status {self._process.exitcode}"
        if self._outcome is None and time.monotonic() > self._deadline:
            self._outcome = "lost", "its process gave no answer within the time limit"
        return self._outcome is not None


def first_finished(workers: Sequence[Worker]) -> Worker:
    while True:
        for worker in workers:
            if worker._has_finished():
                return worker
        wait([worker._pipe for worker in workers], timeout=0.5)


def stop_all(workers: Sequence[Worker]) -> None:
    """Return only when the processes are gone, since tearing down a CUDA context would disturb a measurement."""
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker._process.join(10)


def _serve(pipe: Connection, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
    os.setsid()
    os.dup2(2, 1)  # Standard output is for the tables, whatever a peer prints.
    warnings.simplefilter("ignore")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    try:
        target = factory(lambda step: pipe.send(("step", step)), *args)
        while True:
            method, arguments = pipe.recv()
            pipe.send(("done", getattr(target, method)(*arguments)))
    except BaseException as error:
        if not isinstance(error, (SystemExit, EOFError)):
            traceback.print_exc()
        with suppress(OSError):
            pipe.send(("lost", str(error) if isinstance(error, SystemExit) else reason(error)))
    os._exit(1)  # An orderly exit can hang on a ruined CUDA context.
