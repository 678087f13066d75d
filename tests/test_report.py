"""What the report and the profile tell a user."""

import random

import pytest
import torch
from models import Block, language_model, residual, rows, tokens
from support import DEVICE, needs_gpu
from torch import nn

import fusechain as fc
from fusechain.bench.architectures import survey, tiny
from fusechain.kernel.launch import driver
from fusechain.tools import timeline

pytestmark = pytest.mark.usefixtures("kernels")


class Stack(nn.Module):
    def __init__(self, *bodies):
        super().__init__()
        self.blocks = nn.ModuleList(type(f"Block{n}", (Block,), {})(body) for n, body in enumerate(bodies))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.repeat(1, 9, 1).exp()


def test_it_opens_with_the_share_and_the_largest_things_left():
    report = fc.patch(model := Stack(residual))
    for _ in range(2):
        model(rows())
    # Of 33 rows' worth, the chain has 5 and the norm's weights, and the last line has 28.
    first, _, _, largest = str(report).splitlines()[:4]
    assert report.fused_share == pytest.approx(5.2 / 33.2) and "16% of the row work" in first
    assert "84.3%  repeat exp (test_report.py:" in largest and "@fc.fuse" in largest


def test_a_block_that_isnt_fused_gives_a_warning():
    report = fc.patch(model := Stack(residual, torch.compiler.disable(residual)))
    with pytest.warns(UserWarning, match="fused nothing in Block1"):
        model(rows())
    assert report.unfused_blocks == {"Block1"}


def test_places_are_the_users():
    report = fc.patch(model := nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, device=DEVICE))
    model(rows())
    assert {entry.where.partition(":")[0] for entry in report.fused + report.unfused} <= {
        "test_report.py",
        "transformer.py",
    }


def test_a_profile_adds_up_each_kind_of_kernel(monkeypatch):
    runs = [
        [("nvjet_tst", 0, 3000), ("at::native::reduce", 3000, 9000), ("pytorch_flash::flash_fwd<>", 9000, 9600)],
        [("nvjet_tst", 0, 3000), ("add_kernel", 2000, 3900), ("at::native::gelu", 4000, 4300)],
    ]
    monkeypatch.setattr(timeline, "record", lambda call, count: [call() for _ in range(count)] and runs.pop(0))
    monkeypatch.setattr(driver, "loaded_names", lambda: {"add_kernel"})
    found = fc.profile(model := Block(residual), rows())
    assert found.ms == {
        "products": (1, 1),
        "attention": (0.2, 0),
        "fusechain": (0, 0.3),
        "left": (2, 0.1),
        "all": (3.2, 1.4),
    }
    assert "at::native::gelu" in str(found) and fc.report(model).fused.total() == 4 and model.linear.weight.grad is None


@needs_gpu
def test_a_profile_on_a_gpu():
    found = fc.profile(language_model("llama"), **tokens()).ms
    assert found["fusechain"][0] == 0 and all(found[kind][1] > 0 for kind in ("products", "attention", "fusechain"))


def test_a_seeded_handful_of_architectures():
    outcomes = [
        survey.check(name, DEVICE) for name in random.Random(0).sample(tiny.names(), 3 if DEVICE == "cpu" else 4)
    ]
    built = [outcome for outcome in outcomes if not outcome.unbuilt]
    assert built and all(not outcome.fault and min(outcome.shares) > 0 for outcome in built), survey.render(outcomes)
