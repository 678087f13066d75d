"""Seeded random chains, shapes, strides, broadcasts, aliasing and dtypes: the kernel against the function.

Set FUSECHAIN_RANDOM_CHAINS to the number of chains. Half of them write in place or to buffers, and half have gradients.
"""

import contextlib
import os
import random
import re

import pytest
import torch
from random_chains import ACROSS_ROWS, POINTWISE, Operands, draw_chain, draw_shape
from support import FP32, eager, numbers, tensors

import fusechain as fc
from fusechain.kernel import build

COUNT = int(os.environ.get("FUSECHAIN_RANDOM_CHAINS", 40))
# On a GPU these meet fp8 casts of equal values, a reduction of a turned tile, and a pipeline of broadcast rows.
SEEDS = sorted({*range(COUNT), 769, 1954, 1757, 1751})
MOST_LINES = 250


def assert_within(error, ours, theirs):
    """With no `error`, equal. Otherwise that error may also tip a rounding."""
    for a, b in zip(tensors(ours), tensors(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        unit = torch.finfo(a.dtype).eps if error else 0
        torch.testing.assert_close(numbers(a), numbers(b), rtol=unit, atol=error)


class TooLongError(Exception):
    pass


def with_a_random_chain(compare, seed, kernels, monkeypatch):
    """Cuts that cross groups can make thousands of lines, which take minutes to compile. Such a chain is drawn anew."""
    rng, whole_build = random.Random(seed), build.build

    def short_build(*args):
        try:
            program = whole_build(*args)
        except fc.UnsupportedError as error:
            if re.search("more than 256 pieces|too long a chain", str(error)):
                raise TooLongError from None
            raise
        if any(kernel.source.count("\n") > MOST_LINES for kernel in program.kernels):
            raise TooLongError
        return program

    monkeypatch.setattr(build, "build", short_build)
    shape = draw_shape(rng)
    for _ in range(10):
        print(shape, chain := draw_chain(rng, shape))
        kernels.clear()
        with contextlib.suppress(TooLongError):
            return compare(chain, shape, seed, rng, kernels)
    pytest.fail("ten chains in a row were too long")


def assigning(function):
    def assign(x, *others):
        first, *rest = function(x, *others)
        x[...] = first
        return x, *rest

    return assign


def compare_results(chain, shape, seed, rng, kernels):
    place = rng.choice(["new", "buffer", "out=x", "assigned"])
    function = fc.fuse(assigning(chain.function()) if place == "assigned" else chain.function())

    def call(operands):
        x = operands.inputs[0]
        out = operands.draw(x.shape, x.dtype) if place == "buffer" else x if place == "out=x" else None
        return function(*operands.inputs, out=(out, None, None))

    # The second call meets the plan of the first.
    for sizes in (shape, (*(size - (size > 2) for size in shape[:-1]), shape[-1])):
        ours, theirs, before = Operands(seed, sizes), Operands(seed, sizes), len(kernels)
        try:
            results = call(ours)
        except (ValueError, fc.UnsupportedError) as refusal:
            assert place in ("out=x", "assigned"), refusal
            assert_within(0, ours.memory, theirs.memory)
            place, function = "new", fc.fuse(chain.function())
            results = call(ours)
            if ours.sharing == "overlapping":
                assert "partly overlaps" in str(refusal)
            else:  # Only other rows, or a later pass of a loop, can need the old values.
                assert "is changed in place while" in str(refusal) and chain.names - set(POINTWISE)
                assert chain.names & set(ACROSS_ROWS) or re.search(r"tl\.range|cluster", kernels[-1].source)
        expected = eager(call, theirs)
        assert len(kernels) == before + 1
        assert_within(chain.error, [results[0], ours.memory], [expected[0], theirs.memory])
        assert_within(0, results[1:], expected[1:])


def compare_gradients(chain, shape, seed, rng, kernels):
    operands = Operands(seed, shape)
    *floats, index = operands.inputs
    wanted = [True, *(rng.random() < 0.7 for _ in floats[1:])]
    rng.shuffle(wanted)
    leaves = [x.detach().requires_grad_(needed) for x, needed in zip(floats, wanted)]
    wide = [x.detach().to(FP32).requires_grad_(needed) for x, needed in zip(floats, wanted)]

    results, expected = fc.fuse(chain.function())(*leaves, index), eager(chain.function(), *leaves, index)
    assert len(kernels) == 1
    assert_within(chain.error, results[0], expected[0])
    assert_within(0, results[1:], expected[1:])

    exact = eager(chain.function(in_fp32=True), *wide, index)
    incoming = [
        (n, operands.draw(y.shape or [1], y.dtype).view(y.shape).clamp_(-1, 1)) for n, y in enumerate(results[:2])
    ]
    memory = [whole.clone() for whole in operands.memory]
    for outputs in (results, exact):
        # A result that depends on a leaf only through an empty slice has no gradient under fuse, and zeros in PyTorch.
        if given := [(outputs[place], gradient) for place, gradient in incoming if outputs[place].requires_grad]:
            torch.autograd.backward(*zip(*given))
    for leaf, reference in zip(leaves, wide):
        ours, theirs = (torch.zeros_like(leaf) if x.grad is None else x.grad.to(leaf.dtype) for x in (leaf, reference))
        assert_within(chain.error * chain.gain * (floats[0].numel() / leaf.numel()) ** 0.5, ours, theirs)
    assert_within(0, operands.memory, memory)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 2 == 0])
def test_results(seed, kernels, monkeypatch):
    with_a_random_chain(compare_results, seed, kernels, monkeypatch)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 2])
def test_gradients(seed, kernels, monkeypatch, request):
    if seed % 4 == 1:
        request.getfixturevalue("without_clusters")
    with_a_random_chain(compare_gradients, seed, kernels, monkeypatch)
