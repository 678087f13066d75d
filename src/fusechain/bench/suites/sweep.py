"""Cases that nobody tuned for: the other suites' jobs at sizes, dtypes, layouts and ways in drawn from a seed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import fusechain as fc

from ..case import LARGE_BYTES, SLOW_TO_BUILD, SMALL_TOKENS, SWEEP, Bind, Call, Case, Job, Size, compiled
from ..inputs import MISALIGNED, STRIDED
from ..reference import EPS, GROUP_SIZE
from . import attention, backward, blocks, core, formats, images, losses

MOST_TOKENS, MOST_BYTES = 1_000_000, 512e6
NARROWEST, WIDEST = 32, 131072
MODEL_WIDTHS = (896, 1152, 2880, 3584, 7168, 13652, 18944)
DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
VIEWS = ("", "", "", "", STRIDED, MISALIGNED)

Form = Callable[[Random], Size]  # Draws the numbers of a size that follow its tokens.


def _between(random: Random, low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _width(random: Random, multiple: int = 1) -> Size:
    width = _between(random, NARROWEST, WIDEST)
    ordinary = random.choice(MODEL_WIDTHS), random.choice(MODEL_WIDTHS), 2 ** round(math.log2(width)), width // 8 * 8
    return (math.ceil(random.choice([*ordinary, width]) / multiple) * multiple,)


def _heads(random: Random) -> Size:
    k_heads = random.choice((1, 2, 4, 8))
    return k_heads * random.choice((1, 2, 4, 5, 7, 8)), k_heads, random.choice((64, 80, 96, 128, 128, 256))


FORMS: list[tuple[Form, list[Job]]] = [
    (_width, [core.RMS_NORM, core.LAYER_NORM, core.L2_NORM, blocks.GATED_RMS_NORM, blocks.CUSTOM_CHAIN]),
    (_width, [core.ADD_RESIDUAL, core.ADD_RMS_NORM, core.ADD_LAYER_NORM, blocks.SANDWICH, backward.LLAMA_RMS_NORM]),
    (_width, [core.SWIGLU, core.SWIGLU_GPT_OSS, blocks.GEGLU, blocks.BIAS_GELU, blocks.SQUARED_RELU]),
    (_width, [core.QUANTIZE_STATIC, core.QUANTIZE_FP8, core.QUANTIZE_INT8, formats.SMOOTH_INT8, core.SWIGLU_FP8]),
    (_width, [core.ADD_RMS_NORM_FP8, core.BIAS_ADD_LAYER_NORM_INT8, blocks.ADA_LAYER_NORM, blocks.ADD_ADA_LAYER_NORM]),
    (_width, [formats.GELU_FP8]),
    (partial(_width, multiple=32), [formats.RMS_NORM_MXFP8, formats.QUANTIZE_NVFP4]),
    (partial(_width, multiple=128), [formats.ADD_RMS_NORM_BLOCK_FP8, formats.SWIGLU_BLOCK_FP8]),
    (partial(_width, multiple=GROUP_SIZE), [blocks.GATED_GROUP_NORM]),
    (lambda r: (r.randrange(16), r.randrange(16), *_width(r)), [core.SEGMENTS]),
    (lambda r: (r.randint(1, 8), *_width(r)), [blocks.ADA_RMS_NORM, blocks.ADD_ADA_RMS_NORM_FP8]),
    (_heads, [attention.ROPE, attention.ROPE_PARTIAL, attention.ROPE_TRANSFORMERS, attention.QK_NORM_ROPE]),
    (_heads, [attention.QK_NORM_ROPE_CACHE, attention.QK_NORM_ROPE_CACHE_FP8]),
    (lambda r: _heads(r)[1:], [attention.WRITE_CACHE]),
    (lambda r: _heads(r)[::2], [attention.ROPE_DIFFUSERS, attention.WAN_NORM_ROPE]),
    (lambda r: (*_heads(r)[:2], 128), [attention.ROPE_MULTI_AXIS]),
    (lambda r: (*(_between(r, 2, 32) for _ in range(3)), sum(core.AXIS_COLUMNS)), [core.ROPE_3D]),
    (lambda r: (_between(r, 8, 1024), images.GROUPS * r.choice((3, 4, 6, 8, 10, 12, 16, 20, 32))), images.JOBS),
    (lambda r: (r.randint(1, 8), r.choice((384, 768, *MODEL_WIDTHS[:3]))), [images.TRANSPOSED]),
    (lambda r: (_between(r, 30_000, 270_000),), [losses.CROSS_ENTROPY]),
]
FORM_OF = {job.name: form for form, jobs in FORMS for job in jobs}
JOBS = [*(job for _, jobs in FORMS for job in jobs if not job.backward), *backward.JOBS]


def _module(make: Callable[[int], torch.nn.Module], *parameters: str) -> Bind:
    """For a job whose last inputs are the module's parameters. They stay the tensors that get the gradients."""

    def bind(x: Tensor, *others: Any) -> Call:
        module, count = make(x.shape[-1]), len(others) - len(parameters)
        for name, value in zip(parameters, others[count:]):
            delattr(module, name)
            setattr(module, name, value)
        return partial(module, x, *others[:count])

    return bind


_RMS_NORM = _module(partial(fc.nn.RMSNorm, eps=EPS), "weight")
_LAYER_NORM = _module(partial(fc.nn.LayerNorm, eps=EPS), "weight", "bias")
MODULES = {
    core.RMS_NORM.name: _RMS_NORM,
    core.ADD_RMS_NORM.name: _RMS_NORM,
    core.LAYER_NORM.name: _LAYER_NORM,
    core.ADD_LAYER_NORM.name: _LAYER_NORM,
    core.L2_NORM.name: _module(lambda _: fc.nn.L2Norm(eps=EPS)),
    core.SWIGLU.name: _module(lambda _: fc.nn.SwiGLU()),
    blocks.GEGLU.name: _module(lambda _: fc.nn.GeGLU(approximate="tanh")),
    blocks.GATED_RMS_NORM.name: _module(partial(fc.nn.GatedRMSNorm, eps=EPS), "weight"),
}
# The jobs whose reference, as it stands, also serves as a user's chain.
PLAIN = {job.name for form, jobs in FORMS if form is _width for job in jobs}


def ways_in(job: Job) -> dict[str, Job]:
    """The job as its suite calls it, and through each other way in that it has."""

    def under_compile(*inputs: Any) -> Call:
        call = job.ours(*inputs)
        return partial(compiled(call.func), *call.args, **call.keywords)

    other = replace(job, out=None, peers=[peer for peer in job.peers if not peer.in_place])
    ways = {"": job, "compiled": replace(other, wrapped=under_compile)}
    if job.name in PLAIN:
        ways["fuse"] = replace(other, ours=partial(partial, fc.fuse(job.reference)))
    if job.name in MODULES:
        ways["module"] = replace(other, wrapped=MODULES[job.name])
    return ways


@cache
def catalog(count: int, seed: int) -> dict[str, Case]:
    """The jobs take turns, so that all are drawn before any repeats. A larger count only adds cases."""
    random, cases = Random(seed), dict[str, Case]()
    while len(cases) < count:
        for job in random.sample(JOBS, len(JOBS))[: count - len(cases)]:
            case = _draw(random, job)
            cases[case.name] = case
    return cases


def _draw(random: Random, job: Job) -> Case:
    ways, rest, view = ways_in(job), FORM_OF[job.name](random), random.choice(VIEWS)
    way = random.choice(["", *ways])
    # These load whole vectors, and a misaligned one would take their process down.
    unsafe = {"sglang", SLOW_TO_BUILD} if view == MISALIGNED or rest[-1] % 8 else set()
    name = "-".join(filter(None, (job.name, "backward" * job.backward, way)))
    job = replace(ways[way], name=name, peers=[peer for peer in ways[way].peers if peer.name not in unsafe])
    case = Case(job, (4096, *rest), "", random.choice(DTYPES), suite=SWEEP, view=view)

    token_bytes = case.bytes_moved() / case.size[0]
    small, medium = _between(random, 1, SMALL_TOKENS), _between(random, 1e6, LARGE_BYTES) / token_bytes
    large = _between(random, LARGE_BYTES, MOST_BYTES) / token_bytes
    tokens = math.ceil(min(random.choice((small, medium, large, large)), MOST_BYTES / token_bytes, MOST_TOKENS))
    case = replace(case, size=(tokens, *rest))
    kind = "large" if case.bytes_moved() >= LARGE_BYTES else "small" if tokens <= SMALL_TOKENS else "medium"
    return replace(case, kind=kind)
