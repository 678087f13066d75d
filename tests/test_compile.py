"""`torch.compile`, `torch.export` and CUDA graphs."""

import contextlib
import functools
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    E4M3,
    FP32,
    assert_agrees,
    assert_same,
    copied,
    eager,
    needs_gpu,
    randn,
    tensor,
    tensors,
)
from test_backward import gradients
from torch.fx.experimental.proxy_tensor import make_fx

import fusechain as fc
from fusechain.graph import stored

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Counting:
    """A backend that keeps its graphs, and hands them on."""

    def __init__(self, backend="inductor" if DEVICE == "cuda" else "aot_eager"):
        self.graphs, self.backend = [], torch._dynamo.lookup_backend(backend)

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self.backend(graph, inputs)


@fc.fuse
def own_chain(x, residual, gate, gain=0.5):
    h = residual + x * gate
    return {"y": fc.swiglu(fc.layer_norm(h) * gain), "h": h, "rest": (None, 3)}


def in_place(x, r, w):
    y, h = fc.add_rms_norm(x, r, w, out=(x, r))
    return y + 1, h


def packed_rope(x, r, w):
    q, k, v = x.unflatten(-1, (4, 16)).split([2, 1, 1], -2)
    fc.qk_norm_rope(q, k, w[:16], w[16:32], r[:, :8], r[:, 8:16], out=(q, k))
    return q + v


def cache_write(x, r, w):
    slots = torch.arange(x.shape[0], device=x.device) - 1
    fc.write_cache(r.view(-1, 4, 16), slots, x.view(-1, 4, 16))


CALLS = {
    "rms_norm": lambda x, r, w: fc.rms_norm(x, w, eps=1e-5),
    "two residuals": lambda x, r, w: fc.add_layer_norm(x, (r, x), w, w, alpha=0.5),
    "own chain": lambda x, r, w: own_chain(x, r, w),
    "segments": lambda x, r, w: fc.rms_norm(x, torch.stack([w, -w]), segments=(2, x.shape[0] - 2)),
    "static fp8": lambda x, r, w: fc.swiglu(x, quant=E4M3, quant_scale=w[0]),
    "tiled scales": lambda x, r, w: fc.add_rms_norm(x, r, quant=fc.MXFP8.with_layout("tiled")),
    "dequantize": lambda x, r, w: fc.quantize(x, fc.FP8_BLOCK).dequantize(),
    "quantised in place": lambda x, r, w: fc.add_rms_norm(x, r, w, quant=torch.int8, out=(None, r)),
    **{function.__name__: function for function in (in_place, packed_rope, cache_write)},
}


def operands(rows):
    return randn(rows, 64), randn(rows, 64), randn(64)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_row_count(name, kernels):
    backend = Counting()
    compiled = torch.compile(CALLS[name], backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 9, 33):
        ours = operands(rows)
        theirs = copied(ours)
        expected, launches = CALLS[name](*theirs), len(kernels)
        kernels.clear()
        assert_same([compiled(*ours), ours], [expected, theirs])
        assert len(kernels) == launches > 0
        kernels.clear()
    assert len(backend.graphs) == 1


@pytest.mark.parametrize("name", CALLS)
def test_the_pytorch_path_compiles_too(name, monkeypatch):
    monkeypatch.setattr("fusechain.kernel.launch.driver.target_of", lambda device: None)
    ours = operands(5)
    theirs = copied(ours)
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True, dynamic=True)
    assert_agrees([compiled(*ours), ours], [CALLS[name](*theirs), theirs])


@pytest.mark.parametrize("name", ["rms_norm", "two residuals", "own chain", "segments"])
def test_backward(name):
    backend = Counting()
    compiled = torch.compile(CALLS[name], backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        inputs = [x.float() for x in operands(rows)]
        assert_agrees(gradients(compiled, inputs), gradients(CALLS[name], inputs))
    assert len(backend.graphs) == 1


def test_inductor_and_fused_functions_compiled_directly():
    x, r, w = operands(5)
    for function, args in [(fc.rms_norm, (x, w)), (own_chain, (x, r, w, 2.0)), (fc.quantize, (x, fc.NVFP4))]:
        assert_same(torch.compile(function, fullgraph=True)(*args), function(*args))


GAIN = 2.0


def test_nothing_goes_stale_in_a_compiled_graph(monkeypatch):
    activation, x = torch.relu, randn(4, 8)
    function = fc.fuse(lambda x, shift: activation(x * GAIN) + shift)
    compiled = torch.compile(lambda x, shift: function(x, shift), backend="aot_eager", fullgraph=True)
    for gain, shift, chosen in [(2.0, 1.0, F.relu), (3.0, 1.0, F.relu), (4.0, 0.5, F.relu), (4.0, 0.5, torch.abs)]:
        activation = chosen
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(compiled(x, shift), eager(function, x, shift))


@pytest.mark.parametrize("first", [False, True])
def test_compiled_code_follows_unfused(first, kernels):
    backend, x = Counting("aot_eager"), randn(4, 8)
    compiled = torch.compile(lambda x: fc.l2_norm(x), backend=backend, fullgraph=True)
    for is_unfused in [first, not first] * 2:
        kernels.clear()
        with fc.unfused() if is_unfused else contextlib.nullcontext():
            result = compiled(x)
        assert len(kernels) == (not is_unfused)
        assert_agrees(result, eager(fc.l2_norm, x))
    assert len(backend.graphs) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: fc.add_residual(x, x, alpha=1 / np.sqrt(2)),
        lambda x, number: fc.rms_norm(x, eps=np.float64(0.5)),
        lambda x, number: fc.rms_norm(x * 2, eps=number) * 2,
        lambda x, number: fc.rms_norm(x, x[:2], segments=(np.int64(1), np.int64(3))),
    ],
)
def test_numpy_scalars_break_the_graph_and_keep_the_kernel(function, kernels):
    compiled, x = torch.compile(function, backend="aot_eager"), randn(4, 8)
    for number in np.array([0.5, 4.0]):
        assert_same(compiled(x, number), function(x, number))
    assert len(kernels) == 4
    torch.compiler.reset()
    with pytest.raises(Exception, match="Pass a Python number"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x, number)


def test_a_graph_break_inside_a_call_leaves_nothing_stale(kernels):
    split = fc.fuse(lambda x, parts, gain: (x * gain).chunk(parts, -1))
    compiled, x = torch.compile(lambda x, parts: split(x, parts, np.float32(2)), backend="aot_eager"), randn(4, 8)
    for parts in (2, 4, 2):
        assert_same(compiled(x, parts), (x * 2).chunk(parts, -1))
    assert len(kernels) == 3


def times(gain):
    return lambda x: x * gain


FUNCTIONS = {
    "lambdas": [lambda x: x + 1, lambda x: x - 1],
    "closures": [times(2), times(4), times(0.5)],
    "partials": [functools.partial(F.leaky_relu, negative_slope=slope) for slope in (0.5, 0.25, 0.125)],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_as_arguments_and_as_captured_values(name):
    activation, x = None, randn(4, 8)
    given, captured = fc.fuse(lambda x, f: f(x) * 2), fc.fuse(lambda x: activation(x) * 2)
    with_given = torch.compile(lambda x, f: given(x, f), backend="aot_eager", fullgraph=True)
    with_captured = torch.compile(lambda x: captured(x), backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            for activation in FUNCTIONS[name]:
                assert_same([with_given(x, activation), with_captured(x)], [activation(x) * 2] * 2)


def test_captured_formats_and_strings_do_not_go_stale():
    kind, how, x = None, None, randn(4, 128, dtype=FP32)
    function = fc.fuse(lambda x: (fc.quantize(x, kind), F.gelu(x, approximate=how)))
    compiled = torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)
    for kind, how in [(fc.FP8_BLOCK, "none"), (fc.NVFP4, "none"), (fc.NVFP4, "tanh")]:  # noqa: B007
        assert_same(compiled(x), function(x))


def test_modules_compile_without_recompiling_each_other():
    model = torch.nn.Sequential(fc.nn.RMSNorm(64), fc.nn.SwiGLU(limit=2.0), fc.nn.LayerNorm(32), fc.nn.L2Norm()).to(
        DEVICE
    )
    backend, x = Counting(), randn(5, 64, dtype=FP32)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_same(compiled(x), model(x))
    torch.compile(lambda x: fc.geglu(x, quant=fc.MXFP8), backend="eager", fullgraph=True)(x)
    compiled(x)
    assert len(backend.graphs) == 1


@pytest.mark.parametrize("name", ["own chain", "static fp8", "in_place", "quantised in place"])
def test_opcheck(name):
    calls = []

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs):
            calls.extend([(func, copied(args))] * (func.namespace == "fusechain"))
            return func(*args, **kwargs)

    with Recording():
        # Eager and compiled gradients round at other points, which opcheck's tolerance for bf16 doesn't allow.
        CALLS[name](*(x.float() if name == "own chain" else x for x in operands(5)))
    ((operator, args),) = calls
    for x in tensors(args) if name == "own chain" else ():
        x.requires_grad_()
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema check compares results with allclose, which has no fp8.
    results = torch.library.opcheck(operator, args, test_utils=checks + ["test_schema"] * (name != "static fp8"))
    assert set(results.values()) == {"SUCCESS"}


def test_other_tracers_see_the_call():
    (x, _, w), (other, *_) = operands(5), operands(5)
    expected = fc.rms_norm(other, w)
    assert_same(make_fx(lambda x, w: fc.rms_norm(x, w))(x, w)(other, w), expected)
    with pytest.warns((torch.jit.TracerWarning, DeprecationWarning, FutureWarning)):
        assert_agrees(torch.jit.trace(lambda x, w: fc.rms_norm(x, w), (x, w), check_trace=False)(other, w), expected)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = fc.nn.RMSNorm(64, device=DEVICE, dtype=BF16)

    def forward(self, x, residual):
        y, h = self.norm(x, residual)
        return fc.swiglu(y, quant=fc.FP8_BLOCK), h


def exported(strict=False):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(Block(), operands(5)[:2], dynamic_shapes=(rows, rows), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_chains_and_their_gradients(strict):
    program, inputs = exported(strict), operands(9)[:2]
    assert [node.target for node in program.graph.nodes].count(torch.ops.fusechain.run.default) == 2
    assert_same(program.module()(*inputs), Block()(*inputs))
    assert_same(*(gradients(lambda x, r: model(x, r)[1], inputs) for model in (program.module(), Block())))  # noqa: B023


NEW_PROCESS = """
import sys, pytest, torch, fusechain
if not torch.cuda.is_available():
    import interpreter
    interpreter.Interpreter().install(pytest.MonkeyPatch())
inputs, expected = torch.load(sys.argv[2])
y, h = torch.export.load(sys.argv[1]).module()(*inputs)
assert y.format == fusechain.FP8_BLOCK and torch.equal(y.dequantize(), expected)
"""


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    inputs = operands(9)[:2]
    torch.export.save(exported(), tmp_path / "block.pt2")
    torch.save((inputs, Block()(*inputs)[0].dequantize().detach()), tmp_path / "data.pt")
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path / "block.pt2", tmp_path / "data.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)


STORED = json.loads((Path(__file__).parent / "chains_v1.json").read_text())


def test_chains_stored_in_format_1_still_run():
    x, r, w = operands(5)
    values, scale, h = torch.ops.fusechain.run(
        json.dumps(STORED["add_rms_norm_int8"]), [x, r, w], [5], [1.0, 1e-6, 0.0]
    )
    assert_same((values, scale, h), tensors(fc.add_rms_norm(x, r, w, quant=torch.int8)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format 2"),
        ('"rsqrt"', '"exec"', "step 'exec'"),
        ('"bfloat16"', '"load"', "dtype 'load'"),
        ("[127.0]", '["exit()"]', "where a number must be"),
        ('{"int": [2]}', '{"int": ["exit()"]}', "where a number must be"),
    ],
)
def test_a_stored_chain_is_only_data(old, new, message):
    text = json.dumps(STORED["add_rms_norm_int8"])
    assert old in text
    with pytest.raises(ValueError, match=message):
        stored.loads(text.replace(old, new))


@needs_gpu
@pytest.mark.parametrize(
    "name", ["rms_norm", "own chain", "static fp8", "tiled scales", "quantised in place", "packed"]
)
def test_no_copy_appears_around_an_operation(name):
    def packed(x, r, w):
        q, k, _ = x.unflatten(-1, (4, 16)).split([2, 1, 1], -2)
        fc.qk_norm_rope(q, k, w[:16], w[16:32], r[:, :8], r[:, 8:16], out=(q, k))

    compiled, args = torch.compile(CALLS.get(name, packed), fullgraph=True), operands(512)
    compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled(*args)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(launched) == 1 and launched[0].endswith("_kernel")


def with_device_operands(x, w, lengths, positions, cos, sin, scale):
    q, _ = fc.rope(fc.rms_norm(x, w, segments=lengths).view(-1, 4, 16), None, cos, sin, positions=positions)
    return fc.quantize(q, E4M3, scale).values


@needs_gpu
@pytest.mark.parametrize("through", ["CUDAGraph", "reduce-overhead"])
def test_replays_see_new_values_on_the_device(through):
    lengths, positions, scale = tensor([3, 6], torch.int32), torch.arange(9, device=DEVICE), tensor(0.5)
    args = randn(9, 64), randn(2, 64), lengths, positions, *fc.rope_tables(20, 16, device=DEVICE), scale
    replay = torch.compile(with_device_operands, mode="reduce-overhead", fullgraph=True)
    if through == "CUDAGraph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Even the first call: it waits for nothing.
            result = with_device_operands(*args)
        replay = lambda *args: graph.replay() or result  # noqa: E731
    for first in (3, 9, 0, 4):
        lengths.copy_(tensor([first, 9 - first])), positions.add_(2), scale.mul_(0.5)
        assert_same(replay(*args), with_device_operands(*args))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_fused_function_that_was_compiled_is_freed():
    function = fc.fuse(lambda x, activation: activation(x) * 2)
    torch.compile(lambda f, x: f(x, lambda x: x + 1), backend="aot_eager", fullgraph=True)(function, randn(4, 8))
    reference = weakref.ref(function)
    del function
    torch.compiler.reset()
    gc.collect()
    assert reference() is None
