"""Kernels are built in the background: by threads, and for a model by other processes."""

import os
import subprocess
import sys

import pytest
import torch

import fusechain as fc
from fusechain.kernel import driver, workers
from fusechain.kernel.target import Target

pytest.importorskip("triton")

TARGET = Target.named("sm_90")

AFTER_THE_MAIN_THREAD = """
import threading, torch, fusechain as fc
from fusechain.kernel import driver
from fusechain.kernel.target import Target
target = Target.named("sm_90")
(kernel,) = fc.explain(fc.l2_norm, torch.empty(2, 8))._build(target).kernels
def serve():
    threading.main_thread().join()
    print(driver.start(kernel, target, torch.device("cuda", 0))[0].result().name)
threading.Thread(target=serve).start()
"""


def job(function):
    (kernel,) = fc.explain(function, torch.empty(2, 64))._build(TARGET).kernels
    return driver.job(kernel, TARGET)


def test_a_worker_fills_the_cache_and_its_death_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(3))
    monkeypatch.setattr(workers, "_idle", [])
    workers.hire(job(fc.squared_relu))
    workers.precompile(job(fc.layer_norm))
    (binary,) = tmp_path.glob("*/layer_norm_kernel.cubin")
    assert job(fc.layer_norm).compile().metadata_group[binary.name] == str(binary)

    (worker,) = workers._idle
    worker.kill()
    workers.precompile(job(fc.l2_norm))
    assert not workers._idle and job(fc.l2_norm).compile().name == "l2_norm_kernel"


def test_a_thread_can_compile_after_the_main_one_has_ended():
    assert subprocess.check_output([sys.executable, "-c", AFTER_THE_MAIN_THREAD], text=True) == "l2_norm_kernel\n"
