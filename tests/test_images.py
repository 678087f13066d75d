"""Images and videos: any order of axes in memory, norms over channels, upsampling and padding."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP32, assert_accurate, assert_agrees, check, compiled, eager, randn, tensors
from test_backward import gradients

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

CHANNELS = 12


def image(*shape, is_last=False, dtype=FP32):
    x = randn(*shape, dtype=dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x


def per_channel(w, x):
    return w.view(-1, *[1] * (x.ndim - 2))


def residual_group_norm(x, w):
    h = x + x.detach().sin() + per_channel(w, x)
    return F.silu(F.group_norm(h, 4, w, w * 2)), h


def to_channels_last(x, w):
    memory_format = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return (x * per_channel(w, x)).contiguous(memory_format=memory_format)


def causal(x, w):
    """As in Wan: the last frames are kept for the next call, and those of the last call come first."""
    y = F.silu(F.normalize(x, dim=1) * per_channel(w, x))
    return F.pad(torch.cat([x[:, :, 1:], y], 2), (1, 1, 1, 1, 1, 0)[: 2 * x.ndim - 4]), y[:, :, -2:].clone()


CHAINS = {
    "group norm": residual_group_norm,
    "named group norm": lambda x, w: fc.group_norm(x, 3, w),
    "layer norm": lambda x, w: F.layer_norm(x.movedim(1, -1), (CHANNELS,), w).movedim(-1, 1) + x,
    "batch norm": lambda x, w: F.batch_norm(x, w.detach(), w.detach().abs(), w, w).relu(),
    "statistics": lambda x, w: torch.var_mean(x * per_channel(w, x), list(range(2, x.ndim))),
    "copy": to_channels_last,
    "upsampling": lambda x, w: F.interpolate(x + per_channel(w, x), scale_factor=2.0),
    "causal": causal,
    "replicate": lambda x, w: F.pad(x * per_channel(w, x), (1, 1, 2, 0, 0, 1)[: 2 * x.ndim - 4], "replicate"),
    "reflect": lambda x, w: F.pad(x * per_channel(w, x), (2, 1, 0, 1, 0, 0)[: 2 * x.ndim - 4], "reflect"),
    "shuffle": lambda x, w: F.pixel_shuffle(x + per_channel(w, x), 2),
    "unshuffle": lambda x, w: F.pixel_unshuffle(x + per_channel(w, x), 2),
}
IN_3D = ["group norm", "causal", "upsampling"]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("name", "frames"), [*((name, ()) for name in CHAINS), *((name, (3,)) for name in IN_3D)])
def test_values_layouts_and_gradients_at_any_size(kernels, name, frames, is_last):
    function, w = CHAINS[name], randn(CHANNELS, dtype=FP32)
    fused = fc.fuse(function)
    x = image(2, CHANNELS, *frames, 4, 16, is_last=is_last)
    found, expected = fused(x, w), eager(function, x, w)
    assert_agrees(found, expected)
    assert [y.stride() for y in tensors(found)] == [y.stride() for y in tensors(expected)]
    assert_agrees(gradients(fused, [x, w]), eager(gradients, function, [x, w]))

    before, x = compiled(kernels), image(1, CHANNELS, *(n + 1 for n in frames), 6, 32, is_last=is_last)
    assert_agrees(fused(x, w), eager(function, x, w))
    assert compiled(kernels) == before


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1, 1), (3, 6, 37), (2, 6, 5, 3), (0, 6, 4, 4), (1, 6, 40, 41)])
def test_group_norm_of_any_shape(shape):
    args = image(*shape), randn(6, dtype=FP32), randn(6, dtype=FP32)
    exact = F.group_norm(args[0].double(), 2, *(each.double() for each in args[1:]))
    assert_accurate(fc.group_norm(args[0], 2, *args[1:]), F.group_norm(args[0], 2, *args[1:]), exact)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_groups_variance_is_stable(is_last):
    x = image(1, 8, 28, 28, is_last=is_last) + 3000
    x[..., 0, 0], x[..., 4, 20] = 0, 1e4
    exact = F.group_norm(x.double(), 2)
    assert (fc.group_norm(x, 2) - exact).norm() < 1e-5 * exact.norm()
    assert fc.group_norm(x * 0 + 1234.5, 2).count_nonzero() == 0


OUTLIERS = {
    "the first": (0, 0),
    "a lattice": (slice(7, None, 14), slice(7, None, 14)),
    "the top row": (0, slice(None)),
    "none": (slice(0), slice(0)),
}


@pytest.mark.parametrize("places", OUTLIERS)
@pytest.mark.parametrize("is_last", [False, True])
def test_outliers_cost_a_variance_no_digits_wherever_they_lie(places, is_last):
    x = image(1, 2, 224, 224, is_last=is_last)
    x[:, 1] = 0.3
    x[..., OUTLIERS[places][0], OUTLIERS[places][1]] = 1.2345e6
    found = fc.fuse(lambda x: x.var((2, 3)))(x)
    torch.testing.assert_close(found, x.double().var((2, 3)).float(), rtol=1e-6, atol=1e-25)


@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (1e4, 0.01)])
def test_a_large_mean_costs_a_variance_no_digits(mean, spread):
    x = randn(20_000, 32, dtype=FP32) * spread + mean
    torch.testing.assert_close(fc.fuse(lambda x: x.var(0))(x), x.double().var(0).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("axes", [1, (2, 3)])
def test_the_mean_beside_a_variance_neither_overflows_nor_loses_small_values(axes):
    x = image(2, 16, 32, 32).fill_(3e37)
    x[1], x[1, 0, 0, 0] = 0.01, 1e6
    expected = [each.float() for each in torch.var_mean(x.double(), axes)]
    torch.testing.assert_close(fc.fuse(lambda x: torch.var_mean(x, axes))(x), expected)


@pytest.mark.parametrize("space", [(3, 4), (2, 3, 4)])
def test_a_norm_over_many_channels_is_one_launch_beside_a_table_that_has_its_own_axes(kernels, space):
    def norm(x, bias):
        return (h := x + bias) * torch.rsqrt(h.pow(2).mean(1, keepdim=True))

    args = image(2, 128, *space), randn(128, *[1] * len(space), dtype=FP32)
    torch.testing.assert_close(fc.fuse(norm)(*args), norm(*args))
    assert len(kernels) == 1


def test_a_video_padded_with_its_own_frames_is_stored_in_one_pass_over_the_others(kernels):
    def padded(x):
        y = F.normalize(h := x * 2)
        return h, torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y], 2).contiguous(memory_format=torch.channels_last_3d)

    x = image(2, 8, 3, 2, 4, is_last=True)
    torch.testing.assert_close(fc.fuse(padded)(x), padded(x))
    assert [len(section.loads) for section in kernels[0].tilings] == [1, 1]


def test_sums_of_sums_across_rows_keep_to_a_small_tile(kernels):
    def nested(x):
        return x.sum(0).exp().sum(0).sin().sum(0).cos().sum(0)

    x = randn(2, 2, 2, 2, 3, dtype=FP32)
    torch.testing.assert_close(fc.fuse(nested)(x), nested(x))
    assert max(tiling.size(tiling.blocks) for kernel in kernels for tiling in kernel.tilings.values()) <= 4096


VARIANCES = {
    "of all": lambda x: x.var(),
    "of rows and heads": lambda x: x.unflatten(1, (3, -1)).std((0, 1)),
    "of pieces": lambda x: torch.cat([x, x[:, :4] * 2], 1).var(),
    "of padding": lambda x: F.pad(x, (3, 2)).var(),
    "after a norm": lambda x: F.layer_norm(x, x.shape[1:]).var(0),
    "of a variance": lambda x: ((x - x.mean(0)) / x.std(0) * x).var(0),
    "in place": lambda x: (y := x * 1).mul_(y.var(0)),
}


@pytest.mark.parametrize("name", VARIANCES)
def test_variances_across_rows(name):
    x = (randn(70, 24, dtype=torch.float32) + 5).requires_grad_(name != "in place")
    found, expected = fc.fuse(VARIANCES[name])(x), VARIANCES[name](x)
    torch.testing.assert_close(found, expected)
    if x.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))


def test_a_variance_across_rows_is_of_the_values_before_a_change():
    @fc.fuse
    def spread_and_clear(x):
        spread = x.var(0)
        x.fill_(1e6)
        return spread

    x = randn(70, 24, dtype=torch.float32)
    torch.testing.assert_close(x.var(0), spread_and_clear(x))


def test_a_sum_across_the_frames_of_an_upsampled_video():
    def function(x):
        x = F.interpolate(x, scale_factor=2.0)
        return x + x.sum(2, keepdim=True)

    x = image(2, 4, 4, 2, 4, is_last=True)
    assert_agrees(fc.fuse(function)(x), function(x))


def test_tokens_that_become_an_image_keep_their_layout():
    function, tokens = fc.fuse(lambda x: x.transpose(1, 2).reshape(2, 8, 3, 4) * 2), randn(2, 12, 8)
    assert check(function, tokens).stride() == eager(function, tokens).stride()
    function, h = fc.fuse(lambda x, h: x.transpose(1, 2).reshape(h.shape) + h), randn(2, 8, 3, 4)
    assert check(function, tokens, h).stride() == eager(function, tokens, h).stride()


def test_a_wide_transposed_row_is_changed_in_place():
    check(fc.fuse(lambda x: x.copy_(x.roll(1, -1))), randn(3072, 5, dtype=FP32).T, exact=True)


def test_a_scale_for_each_head_makes_no_image():
    function = fc.fuse(lambda q, s: q * q.square().mean(-1, keepdim=True).rsqrt() * s)
    check(function, randn(2, 4, 5, 128, dtype=FP32), randn(4, 1, 1, dtype=FP32))
    check(function, image(2, 4, 5, 128, is_last=True), randn(4, 1, 1, dtype=FP32))


def test_the_module_loads_its_twins_state():
    twin, ours = (kind(2, 8, device=randn().device, dtype=BF16) for kind in (torch.nn.GroupNorm, fc.nn.GroupNorm))
    twin.weight.data.normal_()
    ours.load_state_dict(twin.state_dict())
    x = image(2, 8, 4, 4, is_last=True, dtype=BF16)
    assert_accurate(y := ours(x), twin(x), twin.double()(x.double()))
    assert y.stride() == x.stride()


@pytest.mark.parametrize("width", [24, 5000])
def test_a_transposed_stream(width, kernels):
    def block(h, x, w):
        h = h + x
        return F.layer_norm(h, (width,), w), h

    fused = fc.fuse(block)
    args = [randn(2, width, 12, dtype=FP32).transpose(1, 2), randn(2, 12, width, dtype=FP32), randn(width, dtype=FP32)]
    assert_agrees(fused(*args), block(*args))
    assert len(kernels) == 1 + (width > 1024)  # A first launch turns wide rows.
    assert fused(*args)[1].stride() == args[0].stride()
    assert_agrees(gradients(fused, args), eager(gradients, block, args))
    assert all(fc.explain(block, *args).compile())


@pytest.mark.parametrize(
    ("block", "launches"),
    [
        (lambda h, x: F.rms_norm(h + x, h.shape[-1:]), 2),
        (lambda h, x: (F.layer_norm(s := h + x * 2, h.shape[-1:]) * x, s, s + 1), 1),
        (lambda h, x: (F.layer_norm(s := h + x, h.shape[-1:]) * s, s[:, 1:]), 2),
        (lambda h, x: (x + h).softmax(-1), 2),
        (lambda h, x: (h * x).sum(-1), 1),
        (lambda h, x: F.layer_norm(h.add_(x), h.shape[-1:]), 1),
    ],
)
def test_other_chains_over_a_wide_transposed_stream(block, launches):
    check(fc.fuse(block), randn(2, 1100, 5, dtype=FP32).mT, randn(2, 5, 1100, dtype=FP32), launches=launches)


@pytest.mark.parametrize("is_last", [False, True])
def test_the_second_pass_of_a_group_norm_reads_the_residuals_sum(is_last, kernels):
    def block(x, residual, w):
        h = x + per_channel(w, x) + residual
        return F.group_norm(h, 4, w) + h, h

    args = [*(image(2, CHANNELS, 4, 6, is_last=is_last) for _ in range(2)), randn(CHANNELS, dtype=FP32)]
    check(fused := fc.fuse(block), *args, launches=3)
    first, _, second = kernels
    assert "residual_ptr" in first.source and "residual_ptr" not in second.source
    assert_agrees(gradients(fused, args), eager(gradients, block, args))
