"""What `patch` fuses in the forward that loops over the blocks: between two blocks, and after the last."""

import copy
import functools
import gc
import traceback
import weakref

import pytest
import torch
from models import build, rows, tokens, wan_inputs
from support import DEVICE, FP32
from test_patch import close, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusechain as fc
from fusechain.patching import loops

pytestmark = pytest.mark.usefixtures("kernels")


class Layer(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.weight, self.eps, self.linear = nn.Parameter(torch.randn(32)), eps, nn.Linear(32, 32)

    def forward(self, x):
        return x + self.linear(x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = nn.ModuleList(Layer() for _ in range(3)), nn.Parameter(torch.randn(32))
        self.to(DEVICE)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stacks(forward=Stack.forward):
    model = type("Stack", (Stack,), {"forward": forward})()
    patched = copy.deepcopy(model)
    return model, patched, fc.patch(patched)


def joins(report):
    return sum(runs for entry, runs in report.fused.items() if entry.where.endswith("into the next block"))


def gradients(model, x):
    model.zero_grad()
    (y := model(x)).square().sum().backward()
    return y, [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_blocks_last_add_joins_the_next_norm_from_the_first_call_on(kernels, mode):
    model, patched, report = stacks()
    with mode():
        for count, x in enumerate([rows(), rows(3, 7), rows(4, 2)], 1):
            close(patched(x), model(x))
            assert len(kernels) == 3 * count and joins(report) == 2 * count, report
    assert report.launches_after == 4 * 3 and report.launches_before == 7 * 9


def test_with_gradients_the_blocks_stay_apart():
    (model, patched, report), x = stacks(), rows()
    close(gradients(patched, x), gradients(model, x))
    assert report.fused.total() == 3 and not joins(report)


@torch.no_grad()
def test_verify_compares_the_joined_chain():
    found = fc.verify(stacks()[1], rows())
    assert found and any("into the next block" in difference.name for difference in found.differences)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss"])
@torch.no_grad()
def test_a_language_models_blocks_are_joined(kind):
    (model, patched, report), ids = twins(kind), tokens()
    close(patched(**ids).logits, model(**ids).logits)
    assert joins(report) == 1, report


def changes_data(self, x):
    for layer in self.layers:
        x = layer(x)
        x.data.mul_(2)
    return x


def assigns_data(self, x):
    for layer in self.layers:
        x = layer(x)
        x.data[0] = 1
    return x


def adds_in_place(self, x):
    for layer in self.layers:
        x = layer(x)
        x += 1
    return x


def scales(self, x):
    for layer in self.layers:
        x = layer(x) * 2
    return x


def loads_weights(self, x):
    def loaded():
        for layer in self.layers:
            layer.weight.data.neg_()
            yield layer

    for layer in loaded():
        x = layer(x)
    return x


def changes_data_between_loops(self, x):
    for layer in self.layers[:1]:
        x = layer(x)
    x.data.mul_(2).add_(1)
    for layer in self.layers[1:2]:
        x = layer(x)
    return x


def adds_in_an_outer_loop(self, x):
    for stage in range(2):
        for n, layer in enumerate(self.layers):
            if n // 2 == stage:
                x = layer(x)
        x += 1
    return x


def runs_backwards(self, x):
    for layer in reversed(self.layers):
        x = layer(x)
    return x


@pytest.mark.parametrize(
    "forward",
    [
        changes_data,
        assigns_data,
        adds_in_place,
        scales,
        loads_weights,
        changes_data_between_loops,
        adds_in_an_outer_loop,
        runs_backwards,
    ],
)
@torch.inference_mode()
def test_what_happens_between_two_blocks_is_seen(forward):
    (model, patched, report), x = stacks(forward), rows()
    close(patched(x), model(x))
    assert report.fused.total() >= 2 and not joins(report)


class Weightless(Layer):
    def forward(self, x):
        return x + self.linear(x * x.square().mean(-1, keepdim=True).rsqrt())


@torch.inference_mode()
def test_a_layer_that_works_in_place_between_two_blocks_is_seen():
    model, x = nn.Sequential(*(Weightless() for _ in range(3))).to(DEVICE), rows()
    report = fc.patch(patched := copy.deepcopy(model))
    for count in (2, 3):
        close(patched(x), model(x))
        assert joins(report) == count
        for each in (model, patched):
            each.insert(1, nn.ReLU(inplace=True))


class ChangesItsArgument(Layer):
    def forward(self, x):
        return super().forward(x.mul_(2).add_(1))


class ChangesItsResult(Layer):
    def forward(self, x):
        y = super().forward(x)
        y.view(-1)[::2].index_fill_(0, torch.arange(9, device=x.device), 3)
        return y


class ChangesItsWeight(Layer):
    def forward(self, x):
        y = self.linear(x * x.square().mean(-1, keepdim=True).rsqrt() * self.weight)
        self.weight.neg_()
        return x + y


@pytest.mark.parametrize(("kind", "count"), [(ChangesItsArgument, 0), (ChangesItsResult, 0), (ChangesItsWeight, 2)])
def test_blocks_that_change_a_tensor_in_place(kind, count):
    model, x = nn.Sequential(*(kind() for _ in range(3))).to(DEVICE), rows()
    for layer in model:
        layer.weight = model[0].weight
    report = fc.patch(patched := copy.deepcopy(model))
    with torch.inference_mode():
        close(patched(x.clone()), model(x.clone()))
    assert joins(report) == count and report.fused


def doubles_data(module, args):
    args[0].data.mul_(2).add_(1)


def wraps_forward(model):
    forward = model.layers[1].forward
    model.layers[1].forward = lambda x: (doubles_data(None, [x]), forward(x))[1]


def ends_graph(model):
    class Reducing(Layer):
        def forward(self, x):
            y = super().forward(x)
            torch.compiler.disable(doubles_data)(self, [y])
            return y

    for layer in model.layers:
        layer.__class__ = Reducing


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[1].register_forward_pre_hook(doubles_data),
        lambda model: setattr(model.layers[1], "eps", 10.0),
        lambda model: setattr(model.layers[1], "weight", nn.Parameter(model.layers[1].weight * 3)),
        lambda model: model.layers.__setitem__(1, copy.deepcopy(model.layers[0])),
        wraps_forward,
        ends_graph,
    ],
)
@torch.no_grad()
def test_a_change_to_the_next_block_takes_effect(change):
    (model, patched, report), x = stacks(), rows()
    patched(x)
    assert joins(report) == 2
    for each in (model, patched):
        change(each)
    close(patched(x), model(x))


@torch.no_grad()
def test_a_result_that_no_block_takes_is_freed():
    _, patched, _ = stacks(changes_data_between_loops)
    patched(rows())
    gc.disable()
    try:
        result = weakref.ref(patched(rows()))
        assert result() is None
    finally:
        gc.enable()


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
