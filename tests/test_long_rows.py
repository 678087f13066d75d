"""Rows too long for a cluster: reductions with a state are combined in parts, and a backward reuses statistics."""

import math

import pytest
import torch
from support import BF16, FP32, assert_agrees, assert_same, check, eager, randn, tensor
from test_backward import check_gradients

import fusechain as fc
from fusechain.graph.nodes import Reducer, Step

pytestmark = pytest.mark.usefixtures("kernels")

VOCABULARY = 152_000
FUNCTIONS = {
    "softmax": lambda x: (x.float() / 0.7).softmax(-1),
    "logsumexp": lambda x: x.float().logsumexp(-1),
    "log_softmax": lambda x: x.float().log_softmax(-1),
    "max": lambda x: tuple(x.max(-1)),
    "argmin": lambda x: x.argmin(-1),
}


def passes(kernels, name):
    """How often the kernels go through the row of this operand. Their sections each take another part of it."""
    found = 0
    for kernel in kernels:
        section, tiling = next(iter(kernel.tilings.items()))
        if any(read.buffer.name == name for read in section.reads):
            found += kernel.source.count("for start") if tiling.looped else 1
    return found


@pytest.mark.parametrize("width", [VOCABULARY, 4096 * 40, 4096 * 33 + 1])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_long_row_is_read_at_most_twice(kernels, name, width):
    check(fc.fuse(FUNCTIONS[name]), randn(2, width), launches=2)
    assert passes(kernels, "x") == (2 if name.endswith("softmax") else 1)


@pytest.mark.parametrize("width", [24, VOCABULARY])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_infinities_nans_and_ties(name, width):
    x = randn(6, width, dtype=FP32)
    x[0, : width // 2], x[1], x[2, 5], x[3, [7, -1]] = -math.inf, -math.inf, math.inf, math.nan
    x[4, [3, -2]], x[5, [3, -2]] = 9.0, -9.0
    assert_agrees(fc.fuse(FUNCTIONS[name])(x), eager(FUNCTIONS[name], x))


def test_a_long_softmax_works_in_place_and_without_clusters(without_clusters):
    check(fc.fuse(lambda x: x.copy_(x.softmax(-1))), randn(2, 40_000), launches=2)


@pytest.mark.parametrize("shape", [(300, 64), (2, VOCABULARY)])
def test_a_bf16_logsumexp_rounds_as_eagers_steps_do(kernels, shape):
    check(fc.fuse(lambda x: x.logsumexp(-1)), randn(*shape) * 3)
    assert passes(kernels, "x") <= 2


def test_the_gradient_of_logsumexp_at_infinities_and_masked_rows():
    def gradient(function):
        x = tensor([[0, math.inf, 1], [-1e9] * 3]).requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)

    assert_agrees(gradient(fc.fuse(FUNCTIONS["logsumexp"])), gradient(FUNCTIONS["logsumexp"]))


def test_groups_that_dont_fit_the_parts_keep_one_kernel(without_clusters):
    check(fc.fuse(lambda x: fc.rms_norm(x.unflatten(-1, (-1, 96))).flatten(1).softmax(-1)), randn(1, 30720, dtype=FP32))


def test_no_rows():
    assert_same(fc.fuse(FUNCTIONS["logsumexp"])(randn(0, VOCABULARY)), randn(0, dtype=FP32))


@pytest.mark.parametrize(
    ("function", "backward_passes"),
    [(lambda x: x.softmax(-1), 2), (lambda x: x.float().logsumexp(-1), 1), (fc.layer_norm, 3)],
)
def test_a_backward_reuses_its_forwards_statistics(kernels, function, backward_passes):
    function, x = fc.fuse(function), randn(2, VOCABULARY, dtype=BF16)
    check_gradients(function, x, launches=1 if backward_passes == 3 else 2)  # Beside the forward's first.
    assert passes({k.key: k for k in kernels if "backward" in k.name}.values(), "x") == backward_passes


def test_a_short_row_saves_no_statistics(kernels):
    fc.layer_norm(randn(2, 4096).requires_grad_())
    assert kernels[0].source.count("tl.store") == 1


def test_a_name_can_be_taken_only_once():
    for make in (lambda: Step("add", "{0} - {1}"), lambda: Reducer("mul", lambda fold, x: [x])):
        with pytest.raises(ValueError, match="already"):
            make()
