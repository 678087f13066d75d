"""A block's last add joins the next block's norm."""

import copy
import gc
import weakref

import pytest
import torch
from models import rows, tokens
from support import DEVICE
from test_patch import close, twins
from torch import nn

import fusechain as fc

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
