import pytest
import torch
from support import (
    BF16,
    DEVICE,
    E4M3,
    FLOATS,
    FP32,
    assert_agrees,
    assert_same,
    check,
    check_formula,
    compiled,
    eager,
    randn,
    refused,
    rms,
    tensor,
)

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def rotated(x, cos, sin, interleaved=False):
    """By explicit columns, with tables that already broadcast."""
    half = cos.shape[-1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    out = x.to(cos.dtype, copy=True)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out.to(x.dtype)


def tables(length, dim):
    return fc.rope_tables(length, dim, device=DEVICE)


def test_tables():
    cos, sin = fc.rope_tables(7, 6, base=100.0)
    angles = (
        torch.arange(7.0)[:, None] * torch.tensor([100.0 ** (-i / 3) for i in range(3)], dtype=torch.float64).float()
    )
    assert_same((cos, sin), (angles.cos(), angles.sin()))
    with pytest.raises(ValueError, match="dim is 5"):
        fc.rope_tables(7, 5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("split", [(16, 24, 24), (44, 42, 42), (2, 2, 2), (0, 6, 10)])
def test_rope_3d_is_bit_identical(dtype, split):
    grid = (2, 3, 4)
    q, k = randn(2, *grid, 3, sum(split), dtype=dtype), randn(2, *grid, 1, sum(split), dtype=dtype)
    compact = tuple(tables(length, dim) for length, dim in zip(grid, split))
    places = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    cos, sin = (torch.cat([pair[n][place] for pair, place in zip(compact, places)], -1)[..., None, :] for n in (0, 1))
    assert_same(check(fc.rope_3d, q, k, compact, exact=True), [rotated(x, cos, sin, True) for x in (q, k)])


def test_rope_3d_in_place_at_any_size(kernels):
    for batch, *grid in [(2, 2, 3, 4), (1, 1, 1, 1), (1, 5, 2, 1)]:
        q, k, _ = randn(batch, *grid, 3, 4, 64).unbind(-3)
        compact = [tables(length, dim) for length, dim in zip(grid, (16, 24, 24))]
        check(fc.rope_3d, q, k, compact, out=(q, k), exact=True)
    assert len(compiled(kernels)) == 1


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head", "rotary"), [(64, 64), (80, 32), (128, 96), (6, 2)])
@pytest.mark.parametrize("form", ["shared", "per sample", "positions", "heads first"])
def test_rope_forms(interleaved, head, rotary, form):
    q, k = randn(2, 5, 4, head), randn(2, 5, 2, head)
    cos, sin = tables(40, rotary)
    positions = torch.randint(40, (2, 5), device=DEVICE) if form != "shared" else torch.arange(5, device=DEVICE)
    expected = [rotated(x, cos[positions][..., None, :], sin[positions][..., None, :], interleaved) for x in (q, k)]
    options = {"interleaved": interleaved, "rotary_dim": rotary, "exact": True}
    if form == "positions":
        result = check(fc.rope, q, k, cos, sin, positions=positions, **options)
    elif form == "heads first":
        result = check(
            fc.rope, q.transpose(1, 2), k.transpose(1, 2), cos[positions], sin[positions], heads_axis=1, **options
        )
        result = [x.transpose(1, 2) for x in result]
    else:
        result = check(fc.rope, q, k, cos[positions], sin[positions], **options)
    assert_same(result, expected)


def test_rope_without_k():
    q, (cos, sin) = randn(5, 3, 16), tables(5, 16)
    new_q, new_k = check(fc.rope, q, None, cos.bfloat16(), sin.bfloat16(), exact=True)
    assert new_k is None and new_q.shape == q.shape


def test_multi_axis_positions():
    q, k, (cos, sin) = randn(7, 4, 128), randn(7, 2, 128), tables(30, 128)
    positions = torch.randint(30, (3, 7), device=DEVICE)
    picked = [
        torch.cat([part[axis] for axis, part in enumerate(table[positions].split([16, 24, 24], -1))], -1)[:, None]
        for table in (cos, sin)
    ]
    result = check(fc.rope, q, k, cos, sin, positions=positions, position_sections=(16, 24, 24), exact=True)
    assert_same(result, [rotated(x, *picked) for x in (q, k)])


def test_a_position_out_of_range_poisons_its_row():
    q, positions = randn(4, 2, 16), tensor([1, 8, -1, 2**40], torch.int64)
    result, _ = check(fc.rope, q, None, *tables(8, 16), positions=positions, exact=True)
    assert result.isnan().flatten(1).all(1).tolist() == [False, True, True, True]


def packed(tokens, dtype=BF16):
    qkv = randn(tokens, (8 + 2 + 2) * 128, dtype=dtype)
    return qkv, *(part.unflatten(-1, (-1, 128)) for part in qkv.split([1024, 256, 256], -1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_qk_norm_rope_in_place_on_a_packed_qkv(dtype, interleaved):
    qkv, q, k, v = packed(5, dtype)
    wq, wk, (cos, sin), old_v = randn(128, dtype=dtype), randn(128, dtype=dtype), tables(5, 128), v.clone()

    def formula(q, k, wq, wk, cos, sin):
        return [rotated(rms(x) * w, cos[:, None], sin[:, None], interleaved) for x, w in ((q, wq), (k, wk))]

    expected = check_formula(fc.qk_norm_rope, formula, q, k, wq, wk, cos, sin, interleaved=interleaved)
    result = check(fc.qk_norm_rope, q, k, wq, wk, cos, sin, interleaved=interleaved, out=(q, k))
    assert result[0] is q and result[1] is k
    assert_agrees(qkv, torch.cat([*expected, old_v], 1).flatten(1))


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
@pytest.mark.parametrize("layout", ["flat", "paged", "k and v in one"])
def test_the_chain_ends_in_a_paged_cache(cache_dtype, layout, kernels):
    both = randn(6, 2, 4, 2, 128).to(cache_dtype)
    caches = both.unbind(1) if layout == "k and v in one" else [half.clone() for half in both.unbind(1)]
    caches = [cache.flatten(0, 1) for cache in caches] if layout == "flat" else caches
    wq, wk, (cos, sin) = randn(128), randn(128), tables(50, 128)
    scales = [tensor(0.5), tensor([0.25])] if cache_dtype == E4M3 else [None, None]
    for listed in ([7, -1, 23, 0, 12], [3]):
        (_, q, k, v), slots = packed(len(listed)), tensor(listed, torch.int64)
        new_q, new_k = eager(fc.qk_norm_rope, q, k, wq, wk, cos, sin, positions=slots + 1)
        expected = [cache.float().reshape(24, 2, 128) for cache in caches]
        for cache, x, scale in zip(expected, (new_k, v), scales):
            cache[slots[slots >= 0]] = (x.float() / (1 if scale is None else scale)).to(cache_dtype).float()[slots >= 0]
        options = {"k_scale": scales[0], "v_scale": scales[1], "positions": slots + 1, "out": q}
        assert_agrees(check(fc.qk_norm_rope_cache, q, k, v, wq, wk, cos, sin, *caches, slots, **options), new_q)
        assert_agrees([cache.reshape(24, 2, 128) for cache in caches], [cache.to(cache_dtype) for cache in expected])
    assert len(compiled(kernels)) == 1


def test_a_slot_past_the_cache_is_not_written():
    (_, q, k, v), cache, slots = packed(2), randn(2, 4, 2, 128), tensor([4, 1], torch.int32)
    result = check(fc.qk_norm_rope_cache, q, k, v, None, None, *tables(2, 128), cache[0], cache[1], slots)
    assert result.isnan().flatten(1).all(1).tolist() == [True, False]
    assert_same(cache[1, 1], v[1])
    check(fc.write_cache, cache[0].to(FP32), slots, v, exact=True)


def test_bad_operands():
    q, k, (cos, sin) = randn(5, 4, 16), randn(5, 2, 16), tables(5, 16)
    fc.rope(q, k, cos, sin)
    refused(ValueError, "tables have 16 columns, but rotary_dim 16 needs 8", fc.rope, q, k, *tables(5, 32))
    refused(ValueError, r"tokens of shape \[4\]", fc.rope, q, k, cos[:4], sin[:4])
    refused(ValueError, "cos has shape", fc.rope, q, k, cos, sin[:4])
    refused(ValueError, "k has shape", fc.rope, q, k[:3], cos, sin)
    refused(ValueError, "18 columns are to turn", fc.rope, q, k, cos, sin, rotary_dim=18)
    refused(ValueError, "heads_axis is -1", fc.rope, q, k, cos, sin, heads_axis=-1)
    refused(TypeError, "positions is torch.float32", fc.rope, q, k, cos, sin, positions=cos[:, 0])
    refused(ValueError, "q_weight has 8 values, but q has 16", fc.qk_norm_rope, q, k, cos[0], None, cos, sin)
    video, compact = randn(1, 2, 3, 4, 2, 12), [tables(n, 4) for n in (2, 3, 4)]
    refused(ValueError, "tables for frames", fc.rope_3d, video, video, compact[::-1])
    refused(ValueError, "cover 12 columns, but q has 8", fc.rope_3d, video[..., :8], None, compact)
    refused(ValueError, r"must be \[batch", fc.rope_3d, video[0], None, compact)
    refused(ValueError, "cache has shape", fc.write_cache, q.clone(), tensor([0] * 5, torch.int64), k)


def test_an_uneven_count_of_heads_stays_in_one_program():
    source = fc.explain(fc.rope, randn(5, 28, 128), randn(5, 28, 128), *fc.rope_tables(5, 128, device=DEVICE)).source
    assert "col = tl.arange(0, 64)" in source
