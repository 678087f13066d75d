import gc
import logging
import os
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch

from fusechain.kernel.launch import driver
from fusechain.runtime import attention, chunks
from fusechain.runtime.plan import Plans
from fusechain.tracing import logits

gc.set_threshold(20_000)  # With the default of 700, Python's collector takes 6% of the tests' time.


def pytest_collection_modifyitems(items):
    if support.DEVICE == "cpu" and not os.environ.get("FUSECHAIN_SLOW"):
        _, *slow = Path(__file__).with_name("slow.txt").read_text().splitlines()
        for item in items:
            if any(part in item.name for part in slow):
                item.add_marker(pytest.mark.skip(reason="slow without a GPU; set FUSECHAIN_SLOW=1"))


@pytest.fixture(scope="session")
def interpreter():
    return pytest.importorskip("interpreter", reason="kernels need a GPU, or Triton's interpreter").Interpreter()


@pytest.fixture
def without_clusters(kernels, monkeypatch):
    """As on a GPU that has none."""
    target_of = driver.target_of
    monkeypatch.setattr(driver, "target_of", lambda device: (found := target_of(device)) and replace(found, cluster=1))


@pytest.fixture
def kernels(request, monkeypatch):
    """Fused functions run their kernels: on the GPU, or else in Triton's interpreter. Yields the list of launches."""
    if support.DEVICE == "cpu":
        request.getfixturevalue("interpreter").install(monkeypatch)
    load, promote, used = driver.load, Plans.promote, []

    def counting_load(kernel, target, device):
        loaded = load(kernel, target, device)

        def run(programs, *rest):
            support.LAUNCHES.extend([kernel] * (programs > 0))
            loaded.run(programs, *rest)

        return driver.Loaded(run, loaded.leading, loaded.resident)

    monkeypatch.setattr(driver, "load", counting_load)
    monkeypatch.setattr(Plans, "promote", lambda self, plan: (used.append(self), promote(self, plan)))
    monkeypatch.setattr(attention, "_seen", set())  # Or `prewarm` would prepare every earlier test's attention too.
    support.LAUNCHES.clear()
    torch.manual_seed(0)
    yield support.LAUNCHES
    for plans in used:
        plans.recent = ()


@pytest.fixture
def log():
    lines, logger = [], logging.getLogger("fusechain")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def products(monkeypatch):
    """Chunks of 8 rows, for a vocabulary of 80 or more. Yields the rows of each product with the logits."""
    seen, linear, accumulate = [], chunks.linear, chunks.accumulate
    for module, name, value in [
        (logits, "LEAST_OUTPUTS", 80),
        (chunks, "ROW_UNIT", 8),
        (chunks, "CHUNK_BYTES", 1),
        (chunks, "GRADIENT_SHARE", 0),
        (chunks, "FEW_ROWS", 2),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(chunks, "linear", lambda out, x, *rest: (seen.append(len(x)), linear(out, x, *rest)))
    monkeypatch.setattr(
        chunks, "accumulate", lambda y, a, b, **rest: (seen.append(len(b)), accumulate(y, a, b, **rest))
    )
    return seen
