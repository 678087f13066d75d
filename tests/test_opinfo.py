"""Every traced operation against eager PyTorch, on PyTorch's own samples.

A seeded share of them runs by default. FUSECHAIN_OPINFO=1 runs them all.
"""

import collections
import math
import os
import random

import opinfo
import pytest
import torch

from fusechain.steps import DECOMPOSITIONS

SHARE = float(os.environ.get("FUSECHAIN_OPINFO", 0.008))
PARTS = math.ceil(8 * SHARE)  # Of each operation's samples, so that workers can share a long one.


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("name", opinfo.OPERATIONS)
def test_each_sample_is_right_or_refused(name, part, kernels, record_property):
    calls = [call for dtype in opinfo.DTYPES for call in opinfo.calls(name, dtype)]
    places = sorted(random.Random(name).sample(range(len(calls)), min(len(calls), max(round(SHARE * len(calls)), 3))))
    share = math.ceil(len(places) / PARTS)  # Neighbours have the same kernels, so they stay together.
    drawn = [calls[place] for place in places[part * share :][:share] or places[:1]]
    outcomes, failures = collections.Counter(), []
    for call in drawn:
        try:
            outcomes[opinfo.check(call)] += 1
        except AssertionError as error:
            failures.append(str(error).partition("\n")[0])
    record_property("outcomes", dict(outcomes))
    assert drawn and not failures, f"{len(failures)} of {len(drawn)}:\n" + "\n".join(
        failures[:: len(failures) // 8 + 1]
    )


def test_the_table_covers_what_is_traced_and_its_samples_reach_kernels(kernels):
    covered = {function for op in opinfo.OPERATIONS.values() for function in (op.op, op.method_variant)}
    names = {op.name.rpartition(".")[2] for op in opinfo.OPERATIONS.values()} | {
        getattr(f, "__name__", "") for f in covered
    }
    names |= {alias.name.rpartition(".")[2] for op in opinfo.OPERATIONS.values() for alias in op.aliases}
    traced = {f.__name__ for f in DECOMPOSITIONS if not (getattr(f, "__module__", None) or "").startswith("fusechain")}
    missing = {name.strip("_") for name in traced if not name.startswith("__")} - {name.strip("_") for name in names}
    # PyTorch's table has no entry for these. test_decompositions and test_eager_edges have.
    assert missing <= {"copy", "detach", "new_tensor", "tensor", "type", "type_as", "log_sigmoid", "special_logsumexp"}
    for name in ("add", "clamp", "nn.functional.layer_norm", "std", "cat"):
        assert "fused" in map(opinfo.check, opinfo.calls(name, torch.float32))
