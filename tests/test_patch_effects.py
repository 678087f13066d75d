"""Cutting a graph keeps the order of changes in place, modes and random numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import Block, residual, rows
from torch.utils.checkpoint import checkpoint

import fusechain as fc


def changes_its_argument(self, x):
    before = x * 2 + 1
    x += 1
    return self.linear(before), x * 3 - 1


def changes_a_view(self, x):
    y = self.linear(x)
    half, before = y[..., :16], y.sin() * 2
    half.mul_(2)
    return before + y, half


def changes_what_a_view_sees(self, x):
    y = self.linear(x) * 2 + 1
    flat = y.flatten(1)
    y += 1
    return flat, y.tanh()


def adds_in_place(self, x):
    y = self.linear(x)
    y += x
    normed = self.norm(y.clone())
    y.add_(self.linear(normed))
    return F.relu(y, inplace=True)


def changes_a_result_later(self, x):
    h = x + self.linear(x)
    y = self.linear(self.norm(h.double().float()))
    h[0] *= 2
    return h, y


def pauses_gradients(self, x):
    h = self.linear(x) * 2 + 1
    with torch.no_grad():
        scale = h.abs().amax(-1, keepdim=True)
    return h / scale * 3


def first_reads_a_view_without_gradients(self, x):
    groups = self.linear(x).unflatten(-1, (2, 16))
    with torch.no_grad():
        scale = groups.abs().amax(-1, keepdim=True)
    return groups / scale * self.norm.weight[:16]


def clamps_without_gradients(self, x):
    h = self.linear(x)
    with torch.no_grad():
        h.clamp_(-0.1, 0.1)
        h.mul_(2)
    return h * 3 + self.norm.bias


def changes_what_an_idle_dropout_returns(self, x):
    h = F.dropout(x, 0.5, training=False)
    h += 1
    return self.linear(h * 2 + x)


def renormalises_a_table(self, x):
    before = self.linear.weight * 2 + 1
    return F.embedding(torch.arange(5, device=x.device), self.linear.weight.detach(), max_norm=0.1) * x + before[0]


def draws_numbers(self, x):
    first = F.dropout(x.exp() + 1, 0.5)
    return first * torch.rand_like(x) + F.dropout(self.linear(x), 0.5)


def branches_on_values(self, x):
    y = residual(self, x)
    return y.relu() * 2 if y[0, 0, 0] > 0 else y.sigmoid() * 2


def transposes(self, x):
    y = self.linear(x).transpose(1, 2)
    return (y * 2 + 1).transpose(1, 2).view(10, 32), residual(self, x).transpose(0, 1).exp().transpose(0, 1).view(-1)


def calls_a_fused_function(self, x):
    return fc.rms_norm(self.linear(x), self.norm.weight) * 2 + 1


def checkpoints(self, x):
    return checkpoint(lambda x: F.dropout(residual(self, x), 0.5) * x, x, use_reentrant=False)


BODIES = [
    *(changes_its_argument, changes_a_view, changes_what_a_view_sees, adds_in_place, changes_a_result_later),
    *(pauses_gradients, draws_numbers, branches_on_values, transposes, calls_a_fused_function, checkpoints),
    *(first_reads_a_view_without_gradients, clamps_without_gradients, changes_what_an_idle_dropout_returns),
    renormalises_a_table,
]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("way", ["patch", "backend"])
def test_effects_keep_their_order(kernels, body, way):
    def run(model, x, is_training):
        torch.manual_seed(1)
        with torch.set_grad_enabled(is_training):
            results = model(x)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(result.square().sum() for result in results)
        return x, results, is_training and torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    torch._dynamo.reset()
    model, x = Block(body), rows()
    ours = copy.deepcopy(model)
    ours = fc.patch(ours) and ours if way == "patch" else torch.compile(ours, backend="fusechain")
    # PyTorch itself has no gradient where a saved tensor is changed.
    for is_training in [False] if body in (changes_a_view,) else [False, True]:
        with fc.unfused():
            expected = run(model, x.clone(), is_training)
        torch.testing.assert_close(run(ours, x.clone(), is_training), expected, rtol=1e-4, atol=1e-4)
    assert kernels
