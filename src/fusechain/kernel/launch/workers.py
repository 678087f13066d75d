"""Processes that compile a model's many kernels into Triton's disk cache, where this one then finds them.

Threads would wait for the GIL half of the time, and `multiprocessing` would run the user's script again. A worker only
saves time: whatever it fails to do is done in this process, which also reports any error.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from .compiler import Job

MOST, IDLE_S = 6, 30
PATIENCE_S = 20  # For one kernel, which mostly takes under a second.

# It gets this process's import path. The two packages whose own imports need PyTorch are replaced by bare ones.
_SCRIPT = """
import sys
root, *sys.path = sys.argv[1:]
for name, path in ("fusechain", root), ("fusechain.steps", root + "/steps"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [path]
from fusechain.kernel.launch.workers import serve
serve()
"""

_idle: list[Any] = []
_turns = threading.Semaphore(MOST)


def start(first: Job) -> None:
    """Start them, leaving two cores free. Each ends when it has been idle for a while."""
    # In a frozen or embedded program, `sys.executable` would start the application again.
    if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").lower().startswith("python"):
        return
    _idle[:] = [worker for worker in _idle if worker.poll() is None]
    root = str(Path(__file__).parents[2])
    for _ in range(min(len(os.sched_getaffinity(0)) - 2, MOST) - len(_idle)):
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with contextlib.suppress(OSError):
            worker = subprocess.Popen([sys.executable, "-c", _SCRIPT, root, *sys.path], **pipes)
            _send(worker, first, wants_answer=False)
            _idle.append(worker)


def precompile(job: Job) -> None:
    """Let a worker compile the job, if there is one."""
    with _turns, contextlib.suppress(IndexError, OSError):
        worker = _idle.pop()
        timer = threading.Timer(PATIENCE_S, worker.kill)  # That ends a write or a read that waits.
        timer.start()
        try:
            _send(worker, job, wants_answer=True)
            if worker.stdout.readline():
                _idle.append(worker)
        finally:
            timer.cancel()


def _send(worker: Any, job: Job, *, wants_answer: bool) -> None:
    worker.stdin.write(f"{json.dumps([wants_answer, *job])}\n".encode())
    worker.stdin.flush()


def serve() -> None:
    for line in sys.stdin:
        signal.alarm(0)
        wants_answer, *job = json.loads(line)
        Job(*job).compile()
        if wants_answer:
            print(flush=True)
        signal.alarm(IDLE_S)
