"""Compiling in the background: in threads, and in worker processes."""

import os
import subprocess
import sys
from concurrent.futures import wait

import pytest
import torch

import fusechain as fc
from fusechain.kernel.launch import driver, workers
from fusechain.kernel.target import Target

pytest.importorskip("triton")

TARGET = Target.named("sm_90")

AFTER_THE_MAIN_THREAD = """
import threading, torch, fusechain as fc
from fusechain.kernel.launch import driver
from fusechain.kernel.target import Target
target = Target.named("sm_90")
(kernel,) = fc.explain(fc.l2_norm, torch.empty(2, 8)).on("sm_90")._built.kernels
def serve():
    threading.main_thread().join()
    print(driver.start(kernel, target, torch.device("cuda", 0))[0].result().name)
threading.Thread(target=serve).start()
"""


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_started", {})
    monkeypatch.setattr(workers, "_idle", [])
    return fc.explain(fc.l2_norm, torch.empty(3, 64)).on("sm_90")._built.kernels[0]


def test_a_worker_fills_the_cache_and_a_dead_one_does_no_harm(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(3))
    job = driver.job(kernel, TARGET)
    workers.start(job)
    (worker,) = workers._idle
    workers.precompile(job)
    binaries = list(tmp_path.rglob("*.cubin"))
    assert len(binaries) == 1 and workers._idle == [worker]
    job.compile()
    assert list(tmp_path.rglob("*.cubin")) == binaries
    worker.kill()
    worker.wait()
    workers.precompile(job)
    assert not workers._idle


def test_a_build_that_failed_in_the_background_is_tried_again(kernel, monkeypatch):
    device = torch.device("cuda", 0)
    with monkeypatch.context() as patch:
        patch.setattr(driver.Job, "compile", None)
        wait(futures := driver.start(kernel, TARGET, device))
    assert futures[0].exception()
    assert driver.start(kernel, TARGET, device)[0].result().kernel


def test_a_thread_can_compile_after_the_main_one_has_ended():
    assert subprocess.check_output([sys.executable, "-c", AFTER_THE_MAIN_THREAD], text=True) == "l2_norm_kernel\n"


@pytest.mark.parametrize(("frozen", "executable"), [(True, sys.executable), (False, "/opt/app/server"), (False, "")])
def test_a_frozen_or_embedded_program_starts_no_worker(kernel, monkeypatch, frozen, executable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(subprocess, "Popen", None)
    workers.start(driver.job(kernel, TARGET))
    assert not workers._idle


def test_a_worker_that_never_answers_is_given_up(kernel, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(3))
    monkeypatch.setattr(workers, "_SCRIPT", "import time; time.sleep(600)")
    monkeypatch.setattr(workers, "PATIENCE_S", 0.2)
    workers.start(job := driver.job(kernel, TARGET))
    (worker,) = workers._idle
    workers.precompile(job)
    assert worker.wait(30) < 0 and not workers._idle
