"""Seeded random chains over images in any layout, with products, picks and sums across rows.

As in `random_chains`, each step gives small integers, so results and gradients are exact in any order of adding.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from random_chains import wrapped
from support import DEVICE, FP32, eager
from test_random_chains import COUNT, assert_within

import fusechain as fc


def channels(table, x):
    return table[: x.shape[1]].view(-1, *[1] * (x.ndim - 2))


def space(x):
    return tuple(range(2, x.ndim))


def padded(mode):
    return lambda x, table, matrix: F.pad(x, (1, 0, 1, 1, 0, 1)[: 2 * x.ndim - 4], mode)


def product(x, table, matrix):
    return F.linear(x.movedim(1, -1), matrix[: x.shape[1], : x.shape[1]]).movedim(-1, 1)


STEPS = {
    "scale": lambda x, table, matrix: x * channels(table, x),
    "square": lambda x, table, matrix: x * x.detach() + x,
    "sum of channels": lambda x, table, matrix: x - x.sum(1, keepdim=True),
    "largest channel": lambda x, table, matrix: x + x.detach().amax(1, keepdim=True),
    "pick": lambda x, table, matrix: x + x.gather(1, x.detach().argmin(1, keepdim=True)),
    "sum over the image": lambda x, table, matrix: x + x.sum(space(x), keepdim=True),
    "sum over the batch": lambda x, table, matrix: x + x.sum((0, *space(x)), keepdim=True),
    "sum of columns": lambda x, table, matrix: x + x.sum(-2, keepdim=True),
    "upsample": lambda x, table, matrix: F.interpolate(x, scale_factor=(*[1.0] * (x.ndim - 3), 2.0)),
    "zeros around": padded("constant"),
    "replicate": padded("replicate"),
    "first frame again": lambda x, table, matrix: torch.cat([x[:, :, :1], x], 2),
    "last frames": lambda x, table, matrix: torch.cat([x[:, :, -2:], -x], 2),
    "swap halves": lambda x, table, matrix: torch.cat(x.chunk(2, 1)[::-1], 1),
    "turn": lambda x, table, matrix: x.transpose(-1, -2).contiguous(),
    "channels last": lambda x, table, matrix: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "product": product,
}


def draw(rng, generator, shape):
    axes = list(range(len(shape)))
    order = rng.choice([axes, axes[:1] + axes[2:] + axes[1:2], rng.sample(axes, len(axes))])
    gap = rng.choice([0, 0, 1, 8])
    stored = [shape[axis] for axis in order]
    whole = torch.randint(-3, 4, [*stored[:-1], stored[-1] + gap], generator=generator).to(DEVICE, FP32)
    return whole[..., gap:].permute([order.index(axis) for axis in axes])


@pytest.mark.parametrize("seed", range(COUNT // 4))
def test_results_and_gradients(seed, kernels):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    names, width, axes = (
        rng.choices(list(STEPS), k=rng.randint(1, 3)),
        rng.choice([2, 6, 16, 40]),
        rng.choice([2, 2, 3]),
    )

    def chain(x, other, table, matrix):
        h = x = x + other
        for name in names:
            x = wrapped(STEPS[name](x, table, matrix))
        return x, h

    fused = fc.fuse(chain)
    for _ in range(2):  # The second call may meet the plan of the first.
        shape = rng.choice([1, 2, 3]), width, *(rng.choice([1, 2, 3, 4, 8]) for _ in range(axes))
        print(names, shape)
        layouts, found = random.Random(seed), []
        operands = [draw(layouts, generator, each) for each in (shape, shape, (width,), (width, width))]
        for run in (fused, lambda *leaves: eager(chain, *leaves)):
            leaves = [x.detach().requires_grad_() for x in operands]
            results = run(*leaves)
            found.append(
                [*results, *torch.autograd.grad(results[0], leaves, results[0].detach().sign(), materialize_grads=True)]
            )
        assert_within(0, *found)
    assert kernels
