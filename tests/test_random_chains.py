"""Seeded random chains, shapes and layouts: the kernel against the function, forward and backward.

The values are small integers, so that every sum is exact and results must be equal in any order of adding.
Set FUSECHAIN_RANDOM_CHAINS to run more of them.
"""

import os
import random

import pytest
import torch
from support import DEVICE, FLOATS, assert_same, copied, eager, tensors

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

WIDTHS = [1, 2, 3, 8, 12, 30, 64, 96, 128, 200, 384, 769, 1024, 2880, 4096, 5126]


def operand(rng, shape, dtype):
    layout = rng.choice(["dense", "dense", "padded", "shifted", "permuted"])
    order = rng.sample(range(len(shape)), len(shape)) if layout == "permuted" else list(range(len(shape)))
    stored = [shape[axis] for axis in order]
    extra = {"padded": rng.choice([1, 8, 64]), "shifted": 8}.get(layout, 0)
    x = torch.randint(-2, 3, [*stored[:-1], stored[-1] + extra]).to(DEVICE, dtype)
    start = rng.choice([1, 2, 4]) if layout == "shifted" else 0
    return x[..., start : start + stored[-1]].permute([order.index(axis) for axis in range(len(shape))])


def grouped(x, size):
    return x.unflatten(-1, (-1, size))


def draw_step(rng, width):
    """A function of two rows that gives a row of the same width."""
    cut, size = rng.randrange(width + 1), rng.choice([n for n in (1, 2, 3, 4, 16, 32, 128, width) if width % n == 0])

    def overwritten(a, b):
        a = a.clone()
        a[..., cut::2] = b[..., cut::2]
        return a

    steps = [
        lambda a, b: a + b,
        lambda a, b: a * b,
        lambda a, b: torch.where(a > b, a, -b),
        lambda a, b: a - b.sum(-1, keepdim=True),
        lambda a, b: a + b.detach().amax(-1, keepdim=True),
        lambda a, b: torch.cat([a[..., cut:], -b[..., :cut]], -1),
        lambda a, b: (grouped(a, size) + grouped(b, size).sum(-1, keepdim=True)).flatten(-2),
        lambda a, b: (grouped(a, size) * grouped(b, size).detach().amin(-2, keepdim=True)).flatten(-2),
        lambda a, b: grouped(a, size).transpose(-1, -2).flatten(-2) + b,
        lambda a, b: a + b[..., cut % width, None],
        overwritten,
    ]
    if width % 2 == 0:
        steps += [
            lambda a, b: torch.stack([a[..., 1::2], b[..., ::2]], -1).flatten(-2),
            lambda a, b: torch.cat([-a.chunk(2, -1)[1], b.chunk(2, -1)[0]], -1),
        ]
    return rng.choice(steps)


def draw_case(seed):
    rng = random.Random(seed)
    width, rows = rng.choice(WIDTHS), [rng.choice([1, 2, 3, 5, 17]) for _ in range(rng.randint(1, 3))]
    rows = [min(size, 3) for size in rows] if width > 400 else rows
    shapes = [[*rows, width]] + [
        [size if rng.random() < 0.6 else 1 for size in rows[rng.randint(0, len(rows)) :]] + [width] for _ in range(2)
    ]
    inputs = [operand(rng, shape, rng.choice(FLOATS)) for shape in shapes]
    program = [(draw_step(rng, width), rng.randrange(3 + n), rng.randrange(3 + n)) for n in range(rng.randint(1, 4))]

    def function(*values, program):
        values = [value.float() for value in values]
        for step, first, second in program:
            a, b = (values[place].expand_as(values[0]) for place in (first, second))
            values.append(step(a, b).clamp(-3, 3))
        return (values[-1] + 0).to(inputs_dtype), values[3].sum(-1) + 0

    inputs_dtype = inputs[0].dtype
    return fc.fuse(function), inputs, {"program": program}


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSECHAIN_RANDOM_CHAINS", 80))))
def test_a_random_chain(seed, kernels):
    function, inputs, options = draw_case(seed)
    expected = eager(function, *inputs, **options)
    assert_same(function(*inputs, **options), expected)
    assert len(kernels) == 1
    changed = copied(inputs)
    try:
        assert_same(function(*changed, **options, out=(changed[0], None)), expected)
    except fc.UnsupportedError:  # A looped row can't be rearranged in place.
        assert "tl.range" in kernels[0].source

    leaves = [x.detach().requires_grad_() for x in inputs]
    incoming = [torch.randint(-1, 2, y.shape).to(y) for y in expected]
    ours, theirs = (
        torch.autograd.grad(tensors(results), leaves, incoming, materialize_grads=True)
        for results in (function(*leaves, **options), eager(function, *leaves, **options))
    )
    assert_same([x + 0 for x in ours], [x + 0 for x in theirs])
