"""What lies between the QKV projection and attention. A size is tokens x query heads x key heads x head size."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusechain as fc

from .. import reference as ref
from ..case import Job
from ..inputs import Draw, Rotary
from ..peers import flashinfer, liger, sglang
from ..reference import EPS, FP8, POSITION_SECTIONS

Pair = tuple[Tensor, Tensor]
PAGE_SIZE = 16


def packed_qkv(draw: Draw, tokens: int, q_heads: int, k_heads: int, size: int) -> tuple[Tensor, ...]:
    return draw(tokens, q_heads + 2 * k_heads, size).split((q_heads, k_heads, k_heads), 1)


def q_and_k(q: Tensor, k: Tensor, *_: Any) -> Pair:
    return q, k


def rope(q: Tensor, k: Tensor, rotary: Rotary) -> Pair:
    cos, sin = rotary.cos[rotary.positions, None], rotary.sin[rotary.positions, None]
    return ref.rotate_halves(q, cos, sin), ref.rotate_halves(k, cos, sin)


ROPE = Job(
    "rope",
    inputs=lambda draw, *size: (*packed_qkv(draw, *size)[:2], draw.rotary(size[0], size[-1])),
    reference=rope,
    ours=lambda q, k, r: partial(fc.rope, q, k, r.cos, r.sin, positions=r.positions),
    peers=[flashinfer.rope, sglang.rope],
    out=q_and_k,
)


def rope_partial(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    halves = (x.chunk(2, -1) for x in (q, k))
    return tuple(torch.cat((ref.rotate_neighbours(x, cos[:, None], sin[:, None]), rest), -1) for x, rest in halves)


ROPE_PARTIAL = Job(
    "rope_partial_neighbours",
    inputs=lambda draw, *size: (*packed_qkv(draw, *size)[:2], *draw.angles(size[0], size[-1] // 4)),
    reference=rope_partial,
    ours=lambda q, *others: partial(fc.rope, q, *others, interleaved=True, rotary_dim=q.shape[-1] // 2),
)


def multi_axis_inputs(draw: Draw, *size: int) -> tuple[Any, ...]:
    q, k, rotary = ROPE.inputs(draw, *size)
    return q, k, rotary._replace(positions=torch.stack([rotary.positions.roll(axis) for axis in range(3)]))


def rope_multi_axis(q: Tensor, k: Tensor, rotary: Rotary) -> Pair:
    def gather(table: Tensor) -> Tensor:
        sections = table[rotary.positions].split(POSITION_SECTIONS, -1)
        return torch.cat([section[axis] for axis, section in enumerate(sections)], -1)[:, None]

    cos, sin = gather(rotary.cos), gather(rotary.sin)
    return ref.rotate_halves(q, cos, sin), ref.rotate_halves(k, cos, sin)


ROPE_MULTI_AXIS = Job(
    "rope_multi_axis",
    inputs=multi_axis_inputs,
    reference=rope_multi_axis,
    ours=lambda *inputs: partial(ROPE.ours(*inputs), position_sections=POSITION_SECTIONS),
    peers=[sglang.rope_multi_axis],
    out=q_and_k,
)


def heads_first_inputs(draw: Draw, tokens: int, q_heads: int, k_heads: int, size: int) -> tuple[Tensor, ...]:
    """Two samples, each with its own tables, laid out as transformers has them."""
    each = max(tokens // 2, 1)
    q, k = (draw(2, each, heads, size).transpose(1, 2) for heads in (q_heads, k_heads))
    return q, k, *(table.repeat(1, 1, 2).to(draw.dtype) for table in draw.angles(2, each, size // 2))


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rope_transformers(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


ROPE_TRANSFORMERS = Job(
    "rope_transformers",
    inputs=heads_first_inputs,
    reference=rope_transformers,
    ours=partial(partial, fc.fuse(rope_transformers)),
    peers=[liger.rope_transformers],
    out=q_and_k,
)


def rope_diffusers(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos[None, :, None] + rotated.float() * sin[None, :, None]).to(x.dtype)


ROPE_DIFFUSERS = Job(  # tokens x heads x head size, here and in the next two
    "rope_diffusers",
    inputs=lambda draw, t, h, d: (draw(1, t, h, d), *(a.repeat_interleave(2, -1) for a in draw.angles(t, d // 2))),
    reference=rope_diffusers,
    ours=partial(partial, fc.fuse(rope_diffusers)),
)


def rope_complex(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.unsqueeze(1)).flatten(3).type_as(x)


ROPE_COMPLEX = Job(
    "rope_complex",
    inputs=lambda draw, t, h, d: (draw(1, t, h, d), torch.complex(*draw.angles(t, d // 2))),
    reference=rope_complex,
    ours=partial(partial, fc.fuse(rope_complex)),
)


def wan_norm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One norm across all heads, then a rotation of each, stored through strided writes."""
    heads = ref.rms_norm(x, weight).unflatten(-1, (-1, 2 * cos.shape[-1]))
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    y = torch.empty_like(heads)
    y[..., 0::2] = even * cos - odd * sin
    y[..., 1::2] = even * sin + odd * cos
    return y


WAN_NORM_ROPE = Job(
    "wan_norm_rope",
    inputs=lambda draw, t, h, d: (draw(1, t, h * d), draw.near(1, h * d), *draw.angles(1, t, 1, d // 2)),
    reference=wan_norm_rope,
    ours=partial(partial, fc.fuse(wan_norm_rope)),
    operations=2,
)


def weights_and_tables(draw: Draw, tokens: int, size: int) -> tuple[Any, ...]:
    return draw.near(1, size), draw.near(1, size), draw.rotary(tokens, size)


def qk_norm_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rotary: Rotary) -> Pair:
    return rope(ref.rms_norm(q, q_weight), ref.rms_norm(k, k_weight), rotary)


QK_NORM_ROPE = Job(
    "qk_norm_rope",
    inputs=lambda draw, *size: (*packed_qkv(draw, *size)[:2], *weights_and_tables(draw, size[0], size[-1])),
    reference=qk_norm_rope,
    ours=lambda *xs: partial(fc.qk_norm_rope, *xs[:4], xs[4].cos, xs[4].sin, eps=EPS, positions=xs[4].positions),
    peers=[sglang.qk_norm_rope],
    out=q_and_k,
    operations=3,
)


def cache_inputs(draw: Draw, *size: int, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    tokens, _, k_heads, head_size = size
    pages = 2 * tokens // PAGE_SIZE + 16
    shape = pages, PAGE_SIZE, k_heads, head_size
    caches = (torch.zeros(shape, dtype=dtype or draw.dtype, device=draw.device) for _ in "kv")
    slots = draw.distinct(tokens, pages * PAGE_SIZE)
    return *packed_qkv(draw, *size), *weights_and_tables(draw, tokens, head_size), *caches, slots


def qk_norm_rope_cache(q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor, k_weight: Tensor, *others: Any) -> Tensor:
    rotary, k_cache, v_cache, slots, *scales = others
    q, k = qk_norm_rope(q, k, q_weight, k_weight, rotary)
    if scales:
        k, v = ref.quantize(k, FP8, scales[0])[0], ref.quantize(v, FP8, scales[1])[0]
    page, offset = slots // PAGE_SIZE, slots % PAGE_SIZE
    k_cache[page, offset], v_cache[page, offset] = k, v
    return q


def our_qk_norm_rope_cache(*inputs: Any) -> partial[Any]:
    qkv_and_weights, (cos, sin, positions), caches_and_slots = inputs[:5], inputs[5], inputs[6:9]
    options = {"eps": EPS, "positions": positions, **dict(zip(("k_scale", "v_scale"), inputs[9:]))}
    return partial(fc.qk_norm_rope_cache, *qkv_and_weights, cos, sin, *caches_and_slots, **options)


QK_NORM_ROPE_CACHE = Job(
    "qk_norm_rope_cache",
    inputs=cache_inputs,
    reference=qk_norm_rope_cache,
    ours=our_qk_norm_rope_cache,
    peers=[sglang.qk_norm_rope_cache],
    out=lambda q, *_: q,
    writes=(6, 7),
    operations=4,
)

QK_NORM_ROPE_CACHE_FP8 = Job(
    "qk_norm_rope_cache_fp8",
    inputs=lambda draw, *size: (*cache_inputs(draw, *size, dtype=FP8), draw.scalar(0.02), draw.scalar(0.03)),
    reference=qk_norm_rope_cache,
    ours=our_qk_norm_rope_cache,
    writes=(6, 7),
    operations=5,
)


def write_cache(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    cache[slots] = x


WRITE_CACHE = Job(  # tokens x heads x head size
    "write_cache",
    inputs=lambda draw, t, h, d: (draw(2 * t, h, d), draw.distinct(t, 2 * t), draw(t, h, d)),
    reference=write_cache,
    ours=partial(partial, fc.write_cache),
    writes=(0,),
)

ONE_TOKEN, DECODE, PROMPT, PREFILL = ((tokens, 32, 8, 128) for tokens in (1, 32, 2048, 16384))
CASES = [
    *ROPE.cases(small=[DECODE], large=[PREFILL]),
    *ROPE_PARTIAL.cases(large=[PREFILL]),
    *ROPE_MULTI_AXIS.cases(large=[(16384, 28, 4, 128)]),
    *ROPE_TRANSFORMERS.cases(large=[PREFILL], first_call=True),
    *ROPE_DIFFUSERS.cases(large=[(16384, 24, 128)]),
    *ROPE_COMPLEX.cases(large=[(16384, 24, 128)]),
    *WAN_NORM_ROPE.cases(large=[(16380, 40, 128)]),
    *QK_NORM_ROPE.cases(small=[ONE_TOKEN, DECODE], medium=[PROMPT], large=[PREFILL]),
    *QK_NORM_ROPE_CACHE.cases(small=[DECODE], large=[PREFILL], first_call=True),
    *QK_NORM_ROPE_CACHE_FP8.cases(large=[PREFILL]),
]
