"""What the compiler emits for a dozen calls on an H100, one for each way in which a kernel can be shaped.
And the tiling of each of the benchmark's cases: where a line changes, that case's figures need a new run.

After a change that is meant to alter them, `FUSECHAIN_GOLDEN=write pytest tests/test_golden.py` writes them anew.
"""

import contextlib
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP32

import fusechain as fc
from fusechain.bench import suites
from fusechain.internals import triton


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


X, W, Q, TABLE = empty(64, 4096), empty(4096), empty(64, 32, 128), empty(512, 64, dtype=FP32)
POSITIONS = empty(64, dtype=torch.int64)
WEIGHTS = empty(14336, 4096), empty(14336, 4096), empty(4096, 14336)


def mlp(h, norm, gate, up, down):
    x = fc.rms_norm(h, norm)
    return h + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


# Each with its options, and whether it is the backward that is shown.
CALLS = {
    "pointwise": (fc.swiglu, (empty(64, 28672),), {}, False),
    "resident": (fc.add_rms_norm, (X, empty(64, 4096), W), {}, False),
    "narrow_rows": (fc.layer_norm, (empty(64, 110), empty(110)), {}, False),
    "cluster": (fc.rms_norm, (empty(64, 65536), empty(65536)), {}, False),
    "looped": (fc.rms_norm, (empty(64, 300000),), {}, False),
    "long_softmax": (lambda logits: logits.softmax(-1), (empty(64, 152000),), {}, False),
    "block_fp8": (fc.rms_norm, (X, W), {"quant": fc.FP8_BLOCK}, False),
    "sections": (fc.rope, (Q, empty(64, 8, 128), TABLE, TABLE), {"positions": POSITIONS}, False),
    "pairs": (fc.rope, (Q, None, TABLE[:64], TABLE[:64]), {"interleaved": True}, False),
    "in_place": (fc.rms_norm, (X, W), {"out": X}, False),
    "one_row_product": (mlp, (X[:1], W, *WEIGHTS), {}, False),
    "few_rows_product": (mlp, (X[:4], W, *WEIGHTS), {}, False),
    "backward": (fc.rms_norm, (X, W), {}, True),
    "pointwise_backward": (fc.bias_gelu, (X, W), {}, True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_kernel_is_as_recorded(monkeypatch, name):
    monkeypatch.setattr(triton, "is_3_6", lambda: False)
    function, args, kwargs, is_backward = CALLS[name]
    explanation = fc.explain(function, *args, **kwargs)
    stages = (explanation.backward() if is_backward else explanation).stages
    text = "".join(
        f"{part}\n\n" for part in re.split(r"\n\n(?=# )", stages) if part.startswith(("# Tiling", "# Source"))
    )
    compare(name, text)


def test_the_benchmarks_tilings_are_as_recorded():
    cases = {(x.job.name, x.job.backward, x.size[-1], x.dtype): x for x in suites.catalog().values()}
    lines = []
    for case in cases.values():
        found = [case.explain()]
        with contextlib.suppress(fc.UnsupportedError):  # As for RoPE's tables, whose gradient the case doesn't take.
            found += [found[0].backward()] if case.job.backward else []
        tilings = [x for each in found for kernel in each._built.kernels for x in kernel.tilings.values()]
        texts = (f"{x.schedule} {[x.rows, *x.blocks.values()]}, {x.threads} threads" for x in tilings)
        lines.append(f"{case.name}: {'; '.join(texts)}")
    compare("benchmark", "\n".join(lines))


def compare(name, text):
    path = Path(__file__).parent / "golden" / f"{name}.txt"
    if os.environ.get("FUSECHAIN_GOLDEN") == "write":
        path.write_text(text.rstrip() + "\n")
    assert text.rstrip() == path.read_text().rstrip()
