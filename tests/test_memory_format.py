"""Results lie in memory as eager PyTorch's do, also where an empty axis, one of size 1 or a step decides that."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, eager
from test_random_chains import COUNT

import fusechain as fc


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape, device=DEVICE).float()


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected)
    if expected.numel():
        assert all(a == b or size == 1 for a, b, size in zip(found.stride(), expected.stride(), expected.shape))


BEFORE = [
    lambda x: x / 2,
    lambda x: x + x,
    lambda x: x.half().float(),
    lambda x: x.clone(),
    lambda x: x.sum(tuple(range(2, x.ndim)), keepdim=True),
    lambda x: x - x.sum(1, keepdim=True),
    lambda x: x[:, :1],
    lambda x: x[:, :, :1],
    lambda x: x[:, :, ::2],
    lambda x: x[..., ::2],
    lambda x: x.flatten(2).unflatten(2, x.shape[2:]),
    lambda x: x[0][None],
    lambda x: x[:, :, 0] if x.ndim == 5 else x.unsqueeze(2),
    channels_last,
]
BY_FORMAT = [
    lambda x: torch.cat([x, -x], 1),
    lambda x: torch.cat([x, -x], -1),
    lambda x: torch.cat([x[:, :, :1] * 2, x[:, :, 1:]], 2),
    lambda x: torch.stack([x, x], 2),
    lambda x: F.pad(x, (1, 1, 1, 1)),
    lambda x: F.pad(x, (1, 1) * (x.ndim - 2), "replicate"),
    lambda x: F.interpolate(x, scale_factor=2.0),
    lambda x: x * 2,
]
LAYOUTS = [
    lambda x: x,
    channels_last,
    lambda x: channels_last(x)[0][None],
    lambda x: channels_last(x).view(x.shape),
    lambda x: channels_last(x)[:, :, ::2],
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
]


@pytest.mark.parametrize("seed", range(COUNT // 4))
def test_random_views_and_sizes(seed, kernels):
    rng = random.Random(seed)
    steps, axes = [*rng.choices(BEFORE, k=rng.randint(0, 2)), rng.choice(BY_FORMAT)], rng.choice([2, 2, 3])

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    fused, channels = fc.fuse(chain), rng.choice([1, 4, 4, 4])
    for _ in range(3):  # A later call may meet the plan of an earlier one.
        x = rng.choice(LAYOUTS)(whole_numbers(rng.choice([1, 2]), channels, *rng.choices([1, 1, 2, 3], k=axes)))
        assert_alike(fused(x), eager(chain, x))
    assert kernels


@pytest.mark.parametrize(
    "chain",
    [
        lambda x: torch.cat([x[:, :, :1] * 2, x[:, :, 1:]], 2),
        lambda x: torch.cat([x, torch.cat([x[:, :, -1:], x], 2)[:, :, ::2]], 2),
        lambda x: F.pad(x[0][None] / 255, (1, 1, 1, 1)),
        lambda x: x.roll(1, 2),
    ],
    ids=["an empty part", "a step", "a batch of one", "roll"],
)
def test_one_function_at_several_numbers_of_frames(chain, kernels):
    fused = fc.fuse(chain)
    for frames in (3, 1, 4):
        x = channels_last(whole_numbers(1, 4, frames, 2, 3))
        assert_alike(fused(x), eager(chain, x))
    assert kernels


@pytest.mark.parametrize(
    "chain",
    [lambda q, gate: q * gate.sigmoid(), lambda q, gate: torch.cat([q, q * gate], 1)],
    ids=["a gate for each head", "a prefix"],
)
def test_a_language_models_sizes_of_one_need_no_new_plan(chain, kernels):
    fused = fc.fuse(chain)
    for batch, tokens in [(2, 5), (2, 1), (1, 5), (1, 1)]:
        q, gate = whole_numbers(batch, tokens, 3, 8), whole_numbers(batch, tokens, 3, 1)
        assert_alike(fused(q, gate), eager(chain, q, gate))
    assert len(fused.fused.plans.recent) == 1


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["contiguous", "channels-last"])
def test_images_of_open_sizes_under_torch_compile_and_export(layout, kernels):
    class Block(torch.nn.Module):
        def forward(self, x, gate):
            return fused(x, gate)

    def chain(x, gate):
        return F.pad(torch.cat([x, x * gate], 1), (1, 1, 1, 1))

    fused, graphs = fc.fuse(chain), []
    calls = [(layout(whole_numbers(n, 4, n + 3, 6)), whole_numbers(n, 4, n + 3, 1)) for n in (2, 3)]
    compiled = torch.compile(
        Block(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    axes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Block(), calls[0], dynamic_shapes=(axes, axes)).module()
    for args in calls:
        assert_alike(compiled(*args), eager(chain, *args))
        assert_alike(exported(*args), eager(chain, *args))
    assert len(graphs) == 1 and len(kernels) == 4


@pytest.mark.parametrize("axes", [(None,), (None, slice(None), None)], ids=["an image", "one frame"])
def test_what_the_caller_makes_of_a_result_lies_as_eagers(axes, kernels):
    def chain(x):
        return x / 4 + 1

    x = whole_numbers(3, 5, 4).permute(2, 0, 1)[axes]
    found, expected = (F.pad(y, (1, 1)) for y in (fc.fuse(chain)(x), chain(x)))
    assert_alike(found, expected)
    assert kernels


def test_a_view_that_only_a_size_of_one_allows_isnt_taken_for_contiguous(kernels):
    def chain(x):
        return x.view(x.shape[0], -1, x.shape[-1]).contiguous() + 1

    x = whole_numbers(4, 1, 2, 5).mT
    assert_alike(fc.fuse(chain)(x), eager(chain, x))
    assert kernels


def test_a_copy_of_such_a_view_isnt_taken_for_the_argument(kernels):
    @fc.fuse
    def chain(x, lengths):
        return x[:, : lengths[0]].view(-1, x.shape[-1]).contiguous().add_(1)

    x = torch.zeros(2, 3, 4, device=DEVICE)
    with pytest.raises(fc.UnsupportedError, match="a view or a copy"):
        chain(x, [3])  # Eager PyTorch changes `x` with this length, and a copy with a length of 1.
    assert not x.any()
