"""Each stage of the compiler can be seen, and the log says why work is done again."""

import logging
from pathlib import Path

import pytest
import torch
from models import Block, residual, rows
from support import BF16, randn

import fusechain as fc


def test_the_architecture_page_shows_the_real_printouts():
    x = torch.empty(32, 4096, dtype=BF16, device="meta")
    explanation = fc.explain(fc.add_rms_norm, x, torch.empty_like(x), x[0])
    page = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    source = explanation.source[explanation.source.index("@triton") :]
    for text in (explanation.chain, explanation.lowered, explanation.tiling, source):
        assert text in page and text in explanation.stages


def test_look_ups_cats_and_clusters_print():
    x, table, positions = randn(3, 65536), randn(9, 32768), torch.arange(3)
    found = fc.explain(lambda x, t, p: fc.rms_norm(x * torch.cat([t[p], -t[p]], -1)), x, table, positions)
    assert "gather(t, " in found.chain and "cat(" in found.chain
    assert "t[" in found.lowered and "a cluster of" in found.tiling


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


def test_the_log_says_why_a_function_is_traced_again(kernels, log):
    @fc.fuse
    def scaled(x):
        return x * 2 + 1

    for shape in [(3, 8), (5, 8), (3, 16)]:
        scaled(randn(*shape))
    traces = [line for line in log if line.startswith("tracing")]
    assert traces == ["tracing scaled: this is its first call", "tracing scaled: in this call, size1 != 8"]
    assert len(kernels) == 3


def test_the_log_says_why_a_block_is_captured_again(kernels, log):
    model = Block(residual)
    fc.patch(model)
    model(rows(2, 5)), model(rows(2, 7))
    first, second = (line for line in log if line.startswith("capturing"))
    assert first.endswith("this is its first call") and "expected 5, actual 7" in second
