"""Kernels compile for GPUs that needn't be here, and the code for an H100 has wide loads and no spills."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import BF16, E4M3, E5M2, FP16, FP32
from test_decompositions import CLOSE, EXACT, WITH_NUMBERS

import fusechain as fc
from fusechain.graph import expr
from fusechain.kernel.build import build
from fusechain.kernel.launch import compiler, driver
from fusechain.kernel.target import Target
from fusechain.tracing import gradient
from fusechain.tracing.trace import trace

triton = pytest.importorskip("triton")

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def table(length, half):
    return empty(length, half, dtype=FP32), empty(length, half, dtype=FP32)


def packed_qkv():
    q, k, v = empty(9, 48, 128).split([32, 8, 8], 1)
    caches, index = (empty(4, 16, 8, 128, dtype=E4M3) for _ in "kv"), empty(9, dtype=torch.int64)
    return (q, k, v, empty(128), empty(128), *table(99, 64), *caches, index), {"positions": index, "out": q}


def residual(width, dtype=BF16, **options):
    return (*(empty(9, width, dtype=dtype) for _ in "xr"), *(empty(width, dtype=dtype) for _ in "wb")), options


def keeps_many_values(x):
    values = [x.exp(), x.tanh(), x.sigmoid(), x.erf(), x.abs().sqrt()]
    return math.prod(value - sum(values).mean(-1, keepdim=True) for value in values)


CALLS = {
    "segments": (fc.rms_norm, (empty(9, 5120), empty(3, 5120)), {"segments": (4, 0, 5)}),
    "l2_norm": (fc.l2_norm, (empty(9, 16, 128, dtype=FP16),), {"out_dtype": FP32}),
    "swiglu to e4m3": (fc.swiglu, (empty(9, 28672),), {"quant": E4M3, "quant_scale": empty(1, dtype=FP32)}),
    "swiglu to e5m2": (fc.swiglu, (empty(9, 5760),), {"quant": E5M2, "quant_scale": empty(1), "interleaved": True}),
    "add_layer_norm to int8": (fc.add_layer_norm, *residual(8192, quant=torch.int8, input_bias=empty(8192))),
    "fp32": (fc.add_layer_norm, *residual(768, FP32, post_norm=True)),
    "rope_3d": (fc.rope_3d, (*(empty(1, 2, 3, 4, 8, 64) for _ in "qk"), [table(2, 8), table(3, 12), table(4, 12)]), {}),
    "cache": (fc.qk_norm_rope_cache, *packed_qkv()),
    "block fp8": (fc.add_rms_norm, *residual(7168, quant=fc.FP8_BLOCK.with_layout("column"))),
    "mxfp8": (fc.quantize, (empty(9, 7168), fc.MXFP8.with_layout("tiled")), {}),
    "nvfp4": (fc.rms_norm, (empty(9, 4096),), {"quant": fc.NVFP4}),
    "widest in registers": (fc.rms_norm, (empty(9, 32768), empty(32768)), {}),
    "looped": (fc.add_layer_norm, *residual(262144)),
    "odd width": (fc.add_layer_norm, *residual(8199)),
}
WIDE_CALLS = {
    f"{width} wide, {dtype}": (fc.add_layer_norm, *residual(width, dtype, quant=torch.int8))
    for width, dtype in [
        (16384, BF16),
        (20480, BF16),
        (28672, BF16),
        (32768, BF16),
        (16384, FP32),
        (32768, FP32),
        (13653, BF16),
        (32767, BF16),
        (100001, BF16),
        (65536, FP32),
    ]
}
WIDE_CALLS |= {
    "fp8, 262143 wide": (fc.rms_norm, (empty(4, 262143), empty(262143)), {"quant": E4M3}),
    "fp4, 262144 wide": (fc.rms_norm, (empty(4, 262144), empty(262144)), {"quant": fc.NVFP4}),
    "tiled fp4, 262144 wide": (fc.add_layer_norm, *residual(262144, BF16, quant=fc.NVFP4.with_layout("tiled"))),
    "argmax, 262144 wide": (fc.fuse(lambda x: x.max(-1)), (empty(4, 262144),), {}),
    "argmax, 256000 wide": (fc.fuse(lambda x: x.max(-1)), (empty(4, 256000),), {}),
    "fp32, 131072 wide": (fc.layer_norm, residual(131072, FP32)[0][1:], {}),
    "int8, 49151 wide": (fc.add_layer_norm, *residual(49151, quant=torch.int8, input_bias=empty(49151))),
    "int8, 196604 wide": (fc.add_layer_norm, *residual(196604, FP32, quant=torch.int8, input_bias=empty(196604))),
    "9084 wide": (fc.add_layer_norm, *residual(9084)),
    "mxfp8, 12288 wide": (fc.rms_norm, (empty(9, 12288), empty(12288)), {"quant": fc.MXFP8.with_layout("tiled")}),
    "many values, 131072 wide": (fc.fuse(keeps_many_values), (empty(9, 131072, dtype=FP32),), {}),
    "five rows, 16383 wide": (fc.add_ada_layer_norm, empty(5, 2, 4, 16383).unbind(), {}),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_operations_compile(name, target):
    function, args, kwargs = CALLS[name]
    (kernel,) = fc.explain(function, *args, **kwargs).compile(target)
    assert len(kernel.kernel) > 0 and kernel.metadata.shared <= Target.named(target).shared_bytes


@pytest.mark.parametrize("target", TARGETS)
def test_every_spelling_compiles(target):
    names = [
        "arithmetic",
        "rounding",
        "casts",
        "fp8",
        "where",
        "max with indices",
        "look-ups",
        "bits",
        "strided_writes",
    ]
    functions = [*(EXACT[name] for name in names), *WITH_NUMBERS.values(), *CLOSE.values()]
    for function in functions:
        assert all(fc.explain(function, empty(3, 5, 24), empty(3, 5, 24)).compile(target))


def backward_kernels(function, *args, target="sm_90"):
    traced = trace(function, args, {}, args[0].device)
    chain, *_ = gradient.backward(traced.chain, traced.chain.inputs, dict.fromkeys(traced.chain.outputs), ())
    operands = [empty(*expr.substitute(node.shape, traced.values), dtype=node.dtype) for node in chain.inputs]
    return build(chain, operands, traced.values, Target.named(target), {}).kernels


def spills(compiled):
    return compiler.usage(compiled).spilled


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", [128, 4096, 16384, 40000])
def test_backward_compiles(target, width):
    kernels = backward_kernels(fc.add_rms_norm, empty(9, width), empty(9, width), empty(width), target=target)
    compiled = [driver.compile(kernel, Target.named(target)) for kernel in kernels]
    assert len(compiled) == 2 and compiled[0].metadata.shared <= Target.named(target).shared_bytes


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize(("widths", "dtype"), [([5120] * 2, BF16), ([5120] * 3, FP32), ([12288, 10240], BF16)])
def test_the_backward_of_several_norms_fits_in_shared_memory(widths, dtype, target):
    operands = [empty(*shape, dtype=dtype) for width in widths for shape in [(9, width), (width,)]]
    kernel, _ = backward_kernels(lambda *xs: list(map(fc.rms_norm, xs[::2], xs[1::2])), *operands, target=target)
    assert driver.compile(kernel, Target.named(target)).metadata.shared <= Target.named(target).shared_bytes


@pytest.mark.parametrize("name", CALLS | WIDE_CALLS)
def test_hopper_code_has_wide_loads_and_no_spills(name):
    function, args, kwargs = (CALLS | WIDE_CALLS)[name]
    kernel, *later = fc.explain(function, *args, **kwargs).compile("sm_90")
    assert len(later) == name.startswith("argmax, 2") and not any(map(spills, [kernel, *later]))
    assert args[0].shape[-1] % 8 or re.search(r"ld\.global[\w.:]*\.v[24]\.b32", kernel.asm["ptx"])
    # Fusing a product into a sum would drop a rounding.
    assert not re.search(r"\b(mul|add)\.f32", kernel.asm["ptx"])


@pytest.mark.parametrize("width", [32769, 50257, 100002, 262144])
@pytest.mark.parametrize("function", [fc.rms_norm, lambda x, w: x.softmax(-1), lambda x, w: fc.layer_norm(x.sin(), w)])
def test_a_loop_without_a_cluster_does_not_spill(function, width):
    assert not spills(fc.explain(function, empty(9, width), empty(width)).compile("sm_80")[0])


@pytest.mark.parametrize(("width", "is_looped"), [(8192, False), (12288, False), (32768, True)])
def test_a_backward_without_a_cluster_reads_a_row_once_if_it_nearly_fits(width, is_looped):
    kernel, _ = backward_kernels(fc.rms_norm, empty(9, width), empty(width), target="sm_80")
    assert ("for start" in kernel.source) == is_looped


def test_a_kernel_that_spills_is_compiled_again_with_more_registers():
    """Under this limit, 32 values in each thread must spill."""
    (kernel,) = fc.explain(fc.layer_norm, empty(9, 4096, dtype=FP32)).on("sm_90")._built.kernels
    job = driver.job(replace(kernel, registers=24), Target.named("sm_90"))
    assert spills(job._compile(job.options)) and not spills(job.compile())


@pytest.mark.parametrize("width", [6656, 8192, 13652, 32768, 65536, 81920, 131072])
@pytest.mark.parametrize("function", [fc.layer_norm, lambda x, w, b: fc.layer_norm(x + fc.rms_norm(x * x, w), b)])
def test_a_wide_backward_does_not_spill(function, width):
    kernel, _ = backward_kernels(function, empty(9, width), empty(width), empty(width))
    assert not spills(driver.compile(kernel, Target.named("sm_90")))


def test_a_backward_compiles_whose_load_waits_for_its_cluster():
    function = lambda x, w, table: x * w * table[(x.sum(-1) > 0).long()].detach()  # noqa: E731
    kernel, _ = backward_kernels(function, empty(3, 8200), empty(8200), empty(2, 8200))
    assert kernel.cluster > 1 and driver.compile(kernel, Target.named("sm_90")).asm["ptx"].count("st.async") == 1


def test_threads_lie_along_the_columns_of_narrow_misaligned_rows():
    (kernel,) = fc.explain(fc.bias_gelu, empty(65, 65)[:, 1:], empty(64)).compile()
    assert set(re.findall(r"order = \[\d, \d\]", kernel.asm["ttgir"])) == {"order = [1, 0]"}


def test_threads_lie_along_the_columns_of_narrow_odd_rows():
    (kernel,) = fc.explain(fc.bias_gelu, empty(65, 63), empty(63)).compile()
    orders = re.findall(r"order = \[([\d, ]+)\]", kernel.asm["ttgir"])
    assert orders and all(int(order[0]) == order.count(",") for order in orders)


def test_folded_rows_are_reduced_within_a_few_threads():
    """This fails if a release of Triton deals out a tile's sides in another order."""
    (kernel,) = fc.explain(fc.l2_norm, empty(9, 110)).compile()
    assert kernel.asm["ptx"].count("shfl.sync") <= 8 and "bar.sync" not in kernel.asm["ptx"]


def test_heads_with_gaps_between_them_keep_wide_loads():
    q = empty(9, 16, 192)[..., :128]
    (kernel,) = fc.explain(fc.rope, q, None, *empty(2, 9, 64, dtype=FP32)).compile()
    assert not re.search(r"ld\.global[\w.:]*\.b16", kernel.asm["ptx"])


def test_no_sum_of_shares_takes_them_one_by_one():
    _, sums = backward_kernels(fc.layer_norm, empty(9, 64), empty(64), empty(64))
    assert re.findall(r"tl.range\(0, \w+, (\d+)\)", sums.source) == ["256", "256"]


def test_a_thread_divides_for_only_a_few_rows():
    found = fc.explain(lambda x, pad: F.pad(x, pad), torch.empty(1, 3, 3, dtype=torch.uint8, device="meta"), (1,) * 6)
    assert "arange(0, 8192)" not in found.source.partition("elif")[0] and found.compile()
