"""Plain PyTorch under `fuse`, against the same function in eager mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FLOATS,
    FP16,
    FP32,
    assert_agrees,
    assert_same,
    check,
    eager,
    needs_gpu,
    randn,
    refused,
    tensor,
)

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def strided_writes(x, y):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 1::2] * y[..., 0::2]
    out[..., 1::2] = -x[..., 0::2]
    return out


def in_place_on_values(x, y):
    h = x * y
    view = h.view(*h.shape[:-1], 2, -1)
    h += x
    view[..., 0, :].mul_(y[..., :12]).clamp_(min=-1)
    h[..., 3] = 0
    h[..., 5::7] = y[..., :3]
    return view, F.relu(h.clone(), inplace=True) + 0


def in_place_on_arguments(x, y):
    x.add_(y)
    y[..., :8] *= x[..., 8:16]
    x[..., 4:].neg_()
    return x, y[..., 2:6].unsqueeze(0), x - y


def swap_halves_in_place(x, y):
    x.copy_(torch.cat(x.chunk(2, -1)[::-1], -1))


def sizes_read_back(x, y):
    batch, tokens, width = x.shape
    flat = (x + y).view(batch * tokens, width) * y.reshape(-1, width)
    return flat.view(int(batch), int(tokens), 3, -1) + torch.zeros(batch, tokens, 1, 1, device=x.device)


# Single operations, casts and data movement: bit for bit.
EXACT = {
    "arithmetic": lambda x, y: ((x + y) * x - y / x, -x, abs(x), x * 0, 1 - x, x.square(), x.sign()),
    "rounding": lambda x, y: ((x * 4).round(), x.floor(), x.ceil(), (x * 8).to(torch.int8), (x * 8).long() // 3 % 5),
    "casts": lambda x, y: (x.half() * y.bfloat16(), x.type_as(y.float()), x.to(y.half()), x.double() / y, x.bool()),
    "fp8": lambda x, y: ((x * 256).to(E4M3), (x.float() * 32768).to(E5M2), x.to(E4M3).float()),
    "where": lambda x, y: (torch.where(x > y, x, 0.25), x.where(~(x <= 0.5), y), x.masked_fill((x < 0) & (y != 0), 2)),
    "extremes": lambda x, y: (x.clamp(-0.5, 0.25), x.clamp(min=y), torch.maximum(x, y), x.min(y), x.amax(-1), x.relu()),
    "max with indices": lambda x, y: (*x.round().max(dim=-1, keepdim=True), y.min(-1).indices),
    "slices": lambda x, y: (x[..., 3:17] * y[..., -14:], x[..., 1::3] + 1, x[..., -1] * 2, x[:, 1:] * y[:, :-1]),
    "chunk and cat": lambda x, y: torch.cat(
        [a * b for a, b in zip(x.chunk(3, -1), y.split([8, 8, 8], dim=-1)[::-1])], -1
    ),
    "uneven cat": lambda x, y: torch.cat([x[..., :5], -y, x[..., 7:].float()], dim=-1) * 2,
    "cat of rows": lambda x, y: torch.cat([x * 2, y[:, :2]], dim=1) + 1,
    "stack and unbind": lambda x, y: torch.stack(
        [a + 1 for a in x.unflatten(-1, (-1, 3)).unbind(-1)[::-1]], -1
    ).flatten(-2),
    "stack in front": lambda x, y: torch.stack([x, y, x * y]),
    "regrouping": lambda x, y: (x.unflatten(-1, (4, 6)).transpose(-1, -2).flatten(-2) * y, x.flatten(1) + 1),
    "permutes": lambda x, y: ((x * y).permute(2, 0, 1), x.transpose(0, 1) + 1, x.mT.contiguous(), x[0].T * 2),
    "broadcasts": lambda x, y: (x * y[:, :1], x[:1] + y[..., :1], x[..., None] * y[0, 0, :4], y[0, 0].expand_as(x) - x),
    "repeats": lambda x, y: (x[..., :12].repeat_interleave(2, dim=-1) * y, x[..., :8].repeat(1, 1, 3) * y),
    "tiles": lambda x, y: (x[..., :8].tile(3) * y, torch.tile(x[:, :1], dims=(5, 1)) * y),
    "rolls": lambda x, y: (x.roll(5, -1) * y, torch.roll(x, shifts=(-1, 24), dims=(1, 2)) + y),
    "flips": lambda x, y: (x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * y, torch.flip(x, dims=[1]) + y),
    "split by keyword": lambda x, y: x.split_with_sizes(split_sizes=[8, 16], dim=-1)[1] * y[..., :16],
    "idle dropout": lambda x, y: F.dropout(x, 0.1, training=False) * F.dropout(y, p=0.0),
    "range by keyword": lambda x, y: x * torch.arange(start=2, end=50, step=2, device=x.device) + y,
    "new tensors": lambda x, y: x * x.new_tensor([0.3]) + torch.ones_like(y, memory_format=torch.preserve_format),
    "padding": lambda x, y: F.pad(x * y, (2, 6), value=1.0),
    "ranges": lambda x, y: x * torch.arange(24, device=x.device) + torch.arange(x.size(1), device=x.device)[:, None],
    "constants": lambda x, y: (x + x.new_ones(24), torch.full_like(x, 3), x * torch.tensor([2.0], device=x.device)),
    "look-ups": lambda x, y: y[0][(x[..., 0] > 0).long() - 1] * x,
    "logic": lambda x, y: (x.relu().logical_xor(y > 0), (x > 0).logical_or(y.relu()), x.logical_and(y).logical_not()),
    "bits": lambda x, y: ((x.float().view(torch.int32) >> 3) & 0xFF00 | 1).to(torch.int16),
    **{f.__name__: f for f in (strided_writes, in_place_on_values, in_place_on_arguments, swap_halves_in_place)},
    "sizes read back": sizes_read_back,
}

# A CPU treats Python numbers in its own way, so these are bit for bit on a GPU alone.
WITH_NUMBERS = {
    "numbers": lambda x, y: (x * 0.1, x + 0.1, 0.1 - x, x / 3, x / 0.7, 3 / x, x > 0.1, x.clamp(max=0.1)),
    "powers": lambda x, y: (x**2, x.pow(3.0), x.abs() ** 0.5, x**-1, x**-2, x.abs().pow(-0.5), x.reciprocal()),
    "roots": lambda x, y: (x.abs().sqrt(), torch.rsqrt(x.abs()), x * y[0, 0, 0].float()),
}

CLOSE = {
    "activations": lambda x, y: (F.silu(x), x.sigmoid(), x.tanh(), F.gelu(x), F.gelu(x, approximate="tanh")),
    "more activations": lambda x, y: (F.softplus(x), F.leaky_relu(x, 0.25), x.erf(), x.softmax(-1)),
    "rarer activations": lambda x, y: (
        F.relu6(x * 4),
        F.hardswish(x.to(torch.float32 if x.itemsize > 4 else x.dtype) * 4),
        F.mish(x),
        F.logsigmoid(x),
        F.glu(y),
    ),
    "expm1": lambda x, y: (x.expm1(), torch.expm1(y * 2**-14)),
    "spreads with means": lambda x, y: (*torch.var_mean(x, -1, correction=0, keepdim=True), *torch.std_mean(y, dim=-1)),
    "transcendentals": lambda x, y: (
        x.exp(),
        x.exp2(),
        x.abs().log(),
        x.abs().log2(),
        x.abs().log1p(),
        x.sin(),
        x.cos(),
    ),
    "general powers": lambda x, y: (x.abs() ** 1.5, 2**x, x.abs() ** y),
    "compounds": lambda x, y: (torch.addcmul(x, x, y), x.addcmul(y, y, value=0.5), x.add(y, alpha=2), x.lerp(y, 0.25)),
    "sums": lambda x, y: (x.sum(-1), x.mean(-1, keepdim=True), x.sum((1, 2)), x.sum(1), (x > 0).sum(-1)),
    "spreads": lambda x, y: (x.var(-1), x.var(-1, unbiased=False, keepdim=True), x.std(dim=-1, correction=0)),
    "vector norms": lambda x, y: (x.norm(dim=-1), F.normalize(x, dim=-1), torch.linalg.vector_norm(x, 1, -1)),
    "layer norm": lambda x, y: (F.layer_norm(x, x.shape[-1:], y[0, 0], y[0, 1]), F.layer_norm(x, (5, 24), eps=0.5)),
    "rms norm": lambda x, y: F.rms_norm(x, (24,), y[0, 0], 1e-5),
    "complex": lambda x, y: torch.view_as_real(
        torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        * torch.polar(torch.ones_like(y[..., :12].float()), y[..., 12:].float()).conj()
    ).flatten(-2),
}


def operands(dtype):
    return randn(3, 5, 24, dtype=dtype), randn(3, 5, 24, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", EXACT)
def test_exact(name, dtype):
    check(fc.fuse(EXACT[name]), *operands(dtype), exact=True)


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_python_numbers(name):
    check(fc.fuse(WITH_NUMBERS[name]), *operands(FP32))


@needs_gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_python_numbers_bit_for_bit(name, dtype):
    check(fc.fuse(WITH_NUMBERS[name]), *(randn(30, 50, 24, dtype=dtype) for _ in range(2)), exact=True)


@pytest.mark.parametrize("dtype", [FP32, torch.float64, *([BF16] if DEVICE == "cuda" else [])])
@pytest.mark.parametrize("name", CLOSE)
def test_close(name, dtype):
    check(fc.fuse(CLOSE[name]), *operands(dtype))


@needs_gpu
@pytest.mark.parametrize("activation", [F.silu, torch.sigmoid, torch.tanh, lambda x: F.gelu(x, approximate="tanh")])
def test_activations_keep_eagers_bits(activation):
    x = randn(1024, 4096) * 2
    assert (fc.fuse(lambda x: activation(x))(x) == activation(x)).double().mean() >= 0.9999


@needs_gpu
def test_exact_gelu_differs_only_where_one_plus_erf_cancels():
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BF16).nan_to_num()
    differing = x[fc.fuse(lambda x: F.gelu(x))(x) != F.gelu(x)]
    assert len(differing) <= 11 and (differing < -2).all()


def test_gelu_by_tanh_equals_eagers_for_every_bf16_value():
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BF16).nan_to_num()
    differing = x[fc.fuse(lambda x: F.gelu(x, approximate="tanh"))(x) != F.gelu(x, approximate="tanh")]
    assert not len(differing) if DEVICE == "cuda" else (differing < -2).all()  # The host's tanh has other last bits.


def llama_block(x, residual, gate, scale, shift, w):
    h = residual + x * gate
    normed = w * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)
    return F.silu(normed * (1 + scale) + shift) * x, h


def test_a_chain_keeps_eagers_bits():
    args = [*(randn(2, 16, 4096) for _ in range(2)), *(randn(2, 1, 4096) for _ in range(3)), randn(4096)]
    assert (check(fc.fuse(llama_block), *args)[0] == llama_block(*args)[0]).double().mean() >= 0.9999


def test_special_values_pass_through():
    x = tensor([[0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 3e38, -1.0]]).expand(8, 8)

    @fc.fuse
    def function(x, y):
        return (
            x + y,
            x * y,
            x / y,
            -x,
            x.clamp(-1, 1).abs(),
            torch.maximum(x, y).abs(),
            x.amax(-1),
            x.isnan(),
            x.isinf(),
        )

    check(function, x, x.T, exact=True)
    check(fc.fuse(lambda x: (x.to(E4M3), x.to(E5M2), x.to(FP16), x.to(BF16))), x, exact=True)


@pytest.mark.parametrize("width", [4, 5, 57, 256, 4096])
def test_division_by_a_shared_value_is_exact(width, kernels):
    """Dividends and divisors of every size, so that quotients and remainders overflow and underflow."""
    edges = tensor([0.0, 1e-45, 1e-39, 1.1e-37, 1e-30, 1 - 2**-24, 1.0, 3.0, 6.0, 9e36, 3.4e38, math.inf, math.nan])
    rows = 2 ** (24 if DEVICE == "cuda" else 16) // max(width, 64) + 128
    x = torch.randint(-(2**31), 2**31, (rows, width), device=DEVICE).int().view(FP32)
    divisor = torch.randint(2**31, (rows, 1), device=DEVICE).int().view(FP32)
    edges = torch.cat([edges, -edges])
    x[:, 1], divisor[:26, 0] = edges[torch.randint(26, (rows,))], edges
    x[:52, 4:], x[:52:2, :4] = x[:52, 4:] * 0, 0  # A neighbour's full division would hide a zero's wrong sign.
    divisor[26:52, 0] = edges.roll(1)
    divide = fc.fuse(lambda x, divisor: x / divisor)
    check(divide, x, divisor, exact=True)
    check(divide, torch.randn_like(x) * divisor, divisor, exact=True)
    # The hardest reciprocal to round is that of a mantissa of all ones.
    check(divide, torch.ones_like(x), (divisor.view(torch.int32) | 0x7FFFFF).view(FP32), exact=True)
    assert "divide_row" in kernels[0].source


@pytest.mark.parametrize("divisor", [0.0, 1 - 4e-8, 1.99999992, -3.0])
def test_division_by_a_constant_tensor_is_exact(divisor):
    x = torch.cat([randn(3, 64, dtype=FP32), tensor([[1.0] * 64])])
    check(fc.fuse(lambda x: x / torch.full_like(x, divisor)), x, exact=True)
    check(fc.fuse(lambda x: x / (torch.full_like(x, divisor) * 1)), x, exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_to_num(dtype):
    x = tensor([[0.0, math.inf, -math.inf, math.nan, -1.0]], dtype)
    check(fc.fuse(lambda x: (x.nan_to_num(), torch.nan_to_num(x, nan=0.1, posinf=2.0, neginf=0))), x, exact=True)


def test_a_scalar_on_the_host_is_not_rounded_first():
    @fc.fuse
    def function(x):
        scale = torch.tensor(0.123456)
        return x * scale, x + torch.full((), 0.123456), x / torch.sqrt(torch.tensor(128.0)), x * (scale * 2).double()

    x = randn(16, 64)
    wide, scale = x.float(), tensor(0.123456)
    expected = [y.to(BF16) for y in (wide * scale, wide + scale, wide * 128**-0.5, wide * (scale * 2))]
    assert_agrees(function(x), expected)
    if DEVICE == "cuda":
        check(function, x)


def test_a_scalar_on_the_device_is_rounded_first():
    @fc.fuse
    def function(x):
        scale = torch.tensor(0.123456)
        scales = scale.to(x.device), scale.to(device=x.device, dtype=FP32), scale * torch.ones((), device=x.device)
        return [x * scale for scale in scales]

    x = randn(16, 64)
    assert_same(function(x), [x * tensor([0.123456], BF16)] * 3)


def test_sign_has_a_zero_gradient():
    x, w = (randn(4, 8).requires_grad_() for _ in range(2))
    assert fc.fuse(lambda x: x.sign())(x).requires_grad
    fc.fuse(lambda x, w: x.sign() * w)(x, w).backward(torch.ones_like(x))
    assert not x.grad.any() and torch.equal(w.grad, x.sign())


def test_dropout_that_drops_is_refused():
    with pytest.raises(fc.UnsupportedError, match="dropout while training"):
        fc.fuse(lambda x: F.dropout(x, 0.1))(randn(4, 8))


def test_a_like_can_be_contiguous():
    function = fc.fuse(lambda x: torch.empty_like(x, memory_format=torch.contiguous_format).copy_(x))
    assert check(function, randn(2, 3, 8).transpose(0, 1), exact=True).is_contiguous()


def test_a_timestep_embedding_as_diffusers_spells_it():
    embeddings = pytest.importorskip("diffusers.models.embeddings")
    check(fc.fuse(embeddings.get_timestep_embedding), tensor([0.0, 0.5, 1.0]), 32, flip_sin_to_cos=True)


def test_results_have_eagers_layout():
    function = fc.fuse(lambda x: (x * 2, torch.cat([x, x], -1), (x + 1).transpose(0, 1), x.contiguous() + 1))
    for x in (randn(2, 3, 4, 8).transpose(1, 2), randn(2, 4, 3, 8), randn(2, 3, 4, 16)[..., :8].transpose(1, 2)):
        assert [y.stride() for y in check(function, x)] == [y.stride() for y in eager(function, x)]


def test_rope_as_transformers_spells_it():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q, k = randn(2, 5, 4, 64).transpose(1, 2), randn(2, 5, 2, 64).transpose(1, 2)
    check(fc.fuse(llama.apply_rotary_pos_emb), q, k, randn(1, 5, 64), randn(1, 5, 64), exact=True)


@pytest.mark.parametrize("options", [{}, {"use_real_unbind_dim": -2}, {"sequence_dim": 1}, {"use_real": False}])
def test_rope_as_diffusers_spells_it(options):
    embeddings = pytest.importorskip("diffusers.models.embeddings")
    x, tables = randn(2, 5, 5, 64), (randn(5, 64, dtype=FP32), randn(5, 64, dtype=FP32))
    if "use_real" in options:
        tables = torch.complex(*tables)[None, :, :32]
    check(fc.fuse(embeddings.apply_rotary_emb), x, tables, exact="use_real" not in options, **options)


def test_wans_norm_across_heads_loads_the_row_once():
    @fc.fuse
    def wan(x, w, cos, sin):
        heads = fc.rms_norm(x, w).unflatten(2, (12, -1))
        return fc.rope(heads, None, cos, sin, interleaved=True)[0]

    args = randn(2, 3, 1536), randn(1536), *fc.rope_tables(3, 128, device=DEVICE)
    check(wan, *args)
    assert fc.explain(wan, *args).source.count("tl.load(x_ptr") == 1


def test_a_packed_qkv_changed_in_place_by_the_function():
    @fc.fuse
    def prepare(qkv, w, cos, sin):
        q, k, v = (part.unflatten(-1, (-1, 64)) for part in qkv.split([256, 128, 128], -1))
        return *fc.qk_norm_rope(q, k, w, w, cos, sin, out=(q, k)), v

    qkv = randn(5, 512)
    q, _, v = check(prepare, qkv, randn(64), *fc.rope_tables(5, 64, device=DEVICE))
    assert (q.data_ptr(), v.data_ptr()) == (qkv.data_ptr(), qkv[:, 384:].data_ptr())


def test_an_indexed_write():
    @fc.fuse
    def append(cache, slots, x):
        cache[slots] = x * 2

    check(append, randn(9, 2, 8), tensor([7, -1, 0], torch.int64), randn(3, 2, 8), exact=True)


def test_magihumans_split_and_cat(kernels):
    @fc.fuse
    def norm(x, w, lengths):
        return torch.cat([fc.rms_norm(run, weight + 1) for run, weight in zip(x.split(lengths), w.chunk(3))])

    for lengths in ([4, 2, 3], [2, 6, 5]):
        check(norm, randn(sum(lengths), 40), randn(120), lengths)
    assert len(norm.fused.plans.recent) == 1


def test_an_outer_product():
    check(fc.fuse(lambda a, b: torch.outer(a, b)), randn(5), randn(24), exact=True)
    refused(RuntimeError, "outer", fc.fuse(lambda a, b: torch.outer(a, b)), randn(5), randn(5, 24))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP32])
def test_a_cast_to_contiguous_memory_has_pytorchs_strides(dtype):
    function = fc.fuse(lambda x: x.to(dtype, memory_format=torch.contiguous_format) * 2)
    x = randn(3, 5, 24).transpose(0, 1)
    assert check(function, x, exact=True).stride() == eager(function, x).stride()
