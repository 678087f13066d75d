"""Each stage of the compiler can be seen, and the log says why work is done again."""

import dataclasses
import re
from pathlib import Path

import torch
from models import Block, residual, rows
from support import BF16, randn

import fusechain as fc


def test_the_architecture_page_shows_the_real_printouts():
    x = torch.empty(32, 4096, dtype=BF16, device="meta")
    explanation = fc.explain(fc.add_rms_norm, x, torch.empty_like(x), x[0])
    page = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    stages = re.split(r"(?:^|\n\n)# .*\n", explanation.stages)[1:]
    assert len(stages) == 4 and all(text in page for text in stages)


def test_other_gpus_the_backward_and_methods_can_be_explained():
    @dataclasses.dataclass
    class Layer:
        weight: torch.Tensor
        norm = fc.fuse(lambda self, x: fc.rms_norm(x, self.weight))

    found = fc.explain(Layer(randn(65536)).norm, randn(3, 65536))
    assert "a cluster of" in found.stages and "looped" in found.on("sm_80").stages
    assert found.backward().launches == 2 and "column_sum" in found.backward().stages


def test_look_ups_cats_and_clusters_print():
    x, table, positions = randn(3, 65536), randn(9, 32768), torch.arange(3)
    found = fc.explain(lambda x, t, p: fc.rms_norm(x * torch.cat([t[p], -t[p]], -1)), x, table, positions)
    assert "gather(t, " in found.stages and "cat(" in found.stages and "t[" in found.stages


def test_the_log_says_why_a_function_is_traced_again(kernels, log):
    @fc.fuse
    def scaled(x):
        return x * 2 + 1

    for shape in [(3, 8), (5, 8), (3, 16)]:
        scaled(randn(*shape))
    traces = [line for line in log if line.startswith("tracing")]
    assert traces[1:] == ["tracing scaled: in this call x_size1 != 8, as x_size1 is 16"]
    assert len(kernels) == 3


def test_the_log_says_why_a_block_is_captured_again(kernels, log):
    model = Block(residual)
    fc.patch(model)
    model(rows(2, 5)), model(rows(2, 7))
    first, second = (line for line in log if line.startswith("capturing"))
    assert first.endswith("this is its first call") and "expected 5, actual 7" in second
