"""The statements after the loop over the blocks are captured."""

import copy
import functools
import traceback

import pytest
import torch
from models import build, rows, wan_inputs
from support import FP32
from test_patch import close
from test_patch_handover import Stack, gradients, joins, scales, stacks
from torch.utils.checkpoint import checkpoint

import fusechain as fc
from fusechain.patching import loops

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(loops, "LARGE", 64)


def doubled(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs) * 2

    return wrapper


@doubled
def modulates(self, x, shift=0.5, *, is_pair=False):
    for layer in self.layers:
        x = layer(x)
    if is_pair:
        other = x[0]
    bounded = x.tanh()
    y = bounded * (1 + self.table) + shift
    return y + other if is_pair else y


def tails(report):
    return sum(runs for entry, runs in report.fused.items() if "tanh" in entry.operations)


def test_large_arithmetic_after_the_loop_is_fused(small_is_large):
    (model, patched, report), x = stacks(modulates), rows()
    close(gradients(patched, x), gradients(model, x))
    close(patched(x, 3.0, is_pair=True), model(x, 3.0, is_pair=True))
    assert tails(report) == 2, report
    close(patched(x[:1, :1]), model(x[:1, :1]))
    with fc.unfused():
        close(patched(x), model(x))
    with torch.no_grad():
        close(patched(x), model(x))
    assert tails(report) == 3 and joins(report) == 2


@torch.no_grad()
def test_wans_last_modulation_is_one_chain(small_is_large):
    (model, _), inputs = build("wan", FP32), wan_inputs(dtype=FP32)
    report = fc.patch(patched := copy.deepcopy(model))
    close(patched(**inputs).sample, model(**inputs).sample)
    assert any("layer_norm" in x.operations and "mul" in x.operations and runs == 1 for x, runs in report.fused.items())


@torch.no_grad()
def test_hooks_and_a_replaced_forward_take_effect_on_the_tail(small_is_large):
    (model, patched, report), x = stacks(modulates), rows()
    patched(x)
    for each in (model, patched):
        each.register_forward_hook(lambda module, args, y: y + 1)
    close(patched(x), model(x))
    model, patched, report = stacks(modulates)
    patched(x)
    type(model).forward = scales
    close(patched(x), model(x))
    assert tails(report) == 1


def test_a_hook_may_go_between_a_checkpoints_forward_and_its_backward(small_is_large):
    (model, patched, report), x = stacks(modulates), rows()
    for each in (model, patched):
        with each.register_forward_hook(lambda *unused: None):
            y = checkpoint(each, x, use_reentrant=False)
        y.square().sum().backward()
    close(patched.table.grad, model.table.grad)
    assert report.fused


def rebinds_for_an_inner_function(self, x):
    def read():
        return x

    for layer in self.layers:
        x = layer(x)
    x = x.tanh() * 2
    return read() + 1


def counts_in_an_inner_function(self, x):
    def count():
        nonlocal total
        total += 1

    total = 1
    for layer in self.layers:
        x = layer(x)
    count()
    return x.tanh() * total


def calls_blocks_in_its_tail(self, x):
    for layer in self.layers:
        x = layer(x)
    return self.layers[0](x.tanh() * 2)


class Private(Stack):
    __factor = 3

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.tanh() * self.__factor


@torch.no_grad()
def test_a_tail_that_would_mean_something_else_alone_stays_in_place(small_is_large):
    forwards = rebinds_for_an_inner_function, counts_in_an_inner_function, calls_blocks_in_its_tail
    for model in (*(stacks(forward)[0] for forward in forwards), Private()):
        report, x = fc.patch(patched := copy.deepcopy(model)), rows()
        close(patched(x), model(x))
        assert joins(report) == 2 and not tails(report)


@torch.no_grad()
def test_a_source_that_has_changed_since_its_import_isnt_used(small_is_large, tmp_path):
    path, namespace = tmp_path / "edited.py", {}
    source = "def forward(self, x):\n    for layer in self.layers:\n        x = layer(x)\n    return x.tanh() * 2\n"
    path.write_text(source.replace("* 2", "* 3"))
    exec(compile(source, path, "exec"), namespace)
    (model, patched, report), x = stacks(namespace["forward"]), rows()
    close(patched(x), model(x))
    assert report.fused and not tails(report)


@torch.no_grad()
def test_annotations_that_are_put_off_stay_so(small_is_large, tmp_path):
    path, namespace = tmp_path / "annotated.py", {}
    lines = ["def forward(self, x):", "def twice(y: Unknown): return y * 2", "for layer in self.layers: x = layer(x)"]
    path.write_text("from __future__ import annotations\n" + "\n    ".join([*lines, "return twice(x.tanh() + 1)"]))
    exec(compile(path.read_text(), path, "exec"), namespace)
    (model, patched, report), x = stacks(namespace["forward"]), rows()
    close(patched(x), model(x))
    assert tails(report) == 1


@torch.no_grad()
def test_after_prewarm_with_a_small_example_a_large_call_captures_nothing(small_is_large):
    model, patched, report = stacks(modulates)
    fc.prewarm(patched, rows(1))
    count, x = len(report.records), rows(9)
    close(patched(x), model(x))
    assert len(report.records) == count and tails(report)


def test_an_error_in_the_tail_names_its_line(small_is_large):
    errors, x = [], rows()
    for model in stacks(modulates)[:2]:
        with pytest.raises(RuntimeError, match="size") as caught:
            model(x, x[..., :3])
        errors.append([frame.line for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__][-1])
    assert errors[0] == errors[1]
