"""Gradients, against float64: the error may be at most twice eager PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    E4M3,
    FP32,
    LAUNCHES,
    assert_accurate,
    assert_agrees,
    assert_same,
    eager,
    needs_gpu,
    randn,
    tensor,
    tensors,
)
from test_decompositions import CLOSE, EXACT, WITH_NUMBERS, llama_block
from torch.utils.checkpoint import checkpoint

import fusechain as fc
from fusechain.ops import checks

pytestmark = pytest.mark.usefixtures("kernels")


def gradients(function, inputs, seed=1):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = [y for y in tensors(function(*leaves)) if y.requires_grad]
    generator = torch.Generator().manual_seed(seed)
    incoming = [torch.randn(y.shape, generator=generator).to(BF16).to(y) for y in results]
    torch.autograd.backward(results, incoming)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves if x.requires_grad]


def in_float64(function, inputs):
    """The same function, with every cast to a narrower float switched off."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "FLOATS", (*checks.FLOATS, torch.float64))
        for method in ("float", "half", "bfloat16"):
            patch.setattr(torch.Tensor, method, torch.Tensor.double, raising=False)
        patch.setattr(checks, "as_output", lambda y, *_: y)
        return eager(gradients, function, [x.double() if x.is_floating_point() else x for x in inputs])


def check_gradients(function, *inputs, launches=None):
    function, before = fc.fuse(function), len(LAUNCHES)
    ours = gradients(function, inputs)
    assert len(LAUNCHES) - before - 1 in ((1, 2) if launches is None else (launches,))
    assert_accurate(ours, eager(gradients, function, inputs), in_float64(function, inputs))
    return ours


OPERATIONS = {
    "rms_norm": (lambda x, w: fc.rms_norm(x, w, weight_offset=1.0), "xw"),
    "layer_norm": (lambda x, w, b: fc.layer_norm(x, w, b), "xww"),
    "add_rms_norm": (lambda x, r, w: fc.add_rms_norm(x, r, w), "xxw"),
    "add_layer_norm": (lambda x, r, s, w, b: fc.add_layer_norm(x, (r, s), w, w, input_bias=b, alpha=0.5), "xxxww"),
    "post_norm": (lambda x, r, w: fc.add_rms_norm(x, r, w, post_norm=True), "xxw"),
    "gated groups": (lambda x, g, w: fc.gated_rms_norm(x, g, w, group_size=24), "xxw"),
    "sandwich": (lambda x, r, a, b: fc.sandwich_rms_norm(x, r, a, b), "xxww"),
    "modulation per sample": (lambda x, r, g, a, b: fc.add_ada_layer_norm(x, r, g, a, b), "xxmmm"),
    "weight and modulation": (lambda x, w, m: fc.rms_norm(x, w) * (1 + m), "xwm"),
    "per sample and per position": (lambda x, m, p: fc.l2_norm(x * m + p), "xmp"),
    "bias_gelu": (lambda x, b: fc.bias_gelu(x, b, approximate="tanh"), "xw"),
    "segments": (lambda x, w: fc.rms_norm(x, w.view(3, -1) + 1, w, segments=(50, 0, 19)), "xs"),
    "llama block": (llama_block, "xxmmmw"),
}
SHAPES = {"x": (3, 23, 72), "w": (72,), "m": (3, 1, 72), "p": (23, 72), "s": (3 * 72,)}


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_with_weights(name, dtype):
    function, kinds = OPERATIONS[name]
    check_gradients(function, *(randn(*SHAPES[kind], dtype=dtype) for kind in kinds), launches=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fc.rms_norm(x),
        lambda x: fc.l2_norm(x),
        lambda x: fc.swiglu(x),
        lambda x: fc.swiglu(x, alpha=1.702, limit=1.0, up_offset=1.0, interleaved=True),
        lambda x: fc.geglu(x),
        lambda x: fc.squared_relu(x),
    ],
)
def test_without_weights_the_backward_is_one_launch(function):
    check_gradients(function, randn(2, 5, 176), launches=1)


@pytest.mark.parametrize("width", [1, 769, 5120, 40000])
def test_widths(width):
    check_gradients(lambda x, w: fc.rms_norm(x, w, eps=0.1), randn(7, width), randn(width), launches=2)


@pytest.mark.parametrize("options", [{}, {"interleaved": True, "rotary_dim": 32}])
def test_qk_norm_rope(options):
    def function(q, k, q_weight, k_weight, cos, sin, positions):
        return fc.qk_norm_rope(q, k, q_weight, k_weight, cos.detach(), sin.detach(), positions=positions, **options)

    tables = fc.rope_tables(20, options.get("rotary_dim", 64), device=DEVICE)
    q, k, _ = randn(2, 9, 8, 64).split([4, 2, 2], 2)
    check_gradients(function, q, k, randn(64), randn(64), *tables, torch.randint(20, (2, 9), device=DEVICE), launches=2)


def test_rope_tables_that_are_not_indexed_have_gradients():
    check_gradients(lambda q, cos, sin: fc.rope(q, None, cos, sin), randn(2, 5, 3, 16), randn(5, 8), randn(5, 8))
    tables = [randn(length, 2) for length in (2, 2, 3, 3, 4, 4)]
    function = lambda q, *t: fc.rope_3d(q, None, (t[:2], t[2:4], t[4:]))  # noqa: E731
    check_gradients(function, randn(2, 2, 3, 4, 2, 12), *tables)


def test_packed_modulation_per_frame():
    def function(x, packed):
        shift, scale = packed[:, :, None].chunk(2, -1)
        return fc.ada_rms_norm(x.unflatten(1, (packed.shape[1], -1)), scale, shift).flatten(1, 2)

    check_gradients(function, randn(2, 12, 32), randn(2, 3, 64), launches=2)


NO_GRADIENT = {"fp8", "bits", "look-ups", "in_place_on_arguments", "swap_halves_in_place", "casts"}
DECOMPOSITIONS = {name: f for name, f in (EXACT | WITH_NUMBERS | CLOSE).items() if name not in NO_GRADIENT}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_each_steps_gradient(name):
    function, inputs = fc.fuse(DECOMPOSITIONS[name]), [randn(3, 5, 24, dtype=torch.float64) for _ in range(2)]
    if name == "rounding":
        function = fc.fuse(lambda x, y: (x.round() * y, x.floor(), x.ceil()))
    for ours, theirs in zip(gradients(function, inputs), eager(gradients, function, inputs)):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_no_rows_and_empty_segments_give_zero_weight_gradients():
    assert not gradients(fc.rms_norm, [randn(0, 64), randn(64)])[1].any()
    function = fc.fuse(lambda x, w, lengths: fc.rms_norm(x, w, segments=lengths))
    weight = gradients(function, [randn(9, 64), randn(3, 64), tensor([4, 0, 5], torch.int64)])[1]
    assert weight.any(1).tolist() == [True, False, True]


def test_backward_is_repeatable_and_overwrites_nothing():
    x, r, w = (randn(*shape).requires_grad_() for shape in [(70, 96), (70, 96), (96,)])
    results, incoming = fc.add_rms_norm(x, r, w), (randn(70, 96), randn(96).expand(70, 96))
    before = [item.clone() for item in (x, r, w, *results, *incoming)]
    first, second = (torch.autograd.grad(results, (x, r, w), incoming, retain_graph=True) for _ in range(2))
    assert_same(first, second)
    assert_same((x, r, w, *results, *incoming), before)


def test_only_what_is_needed_is_saved_and_computed(kernels):
    x, r, w, saved = randn(5, 64).requires_grad_(), randn(5, 64), randn(64), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda item: saved.append(item.data_ptr()) or item, lambda item: item
    ):
        y, h = fc.add_rms_norm(x, r, w)
    assert set(saved) == {w.data_ptr(), h.data_ptr()}
    y.mul_(2).sum().backward()
    assert len(kernels) == 2 and kernels[1].source.count("tl.store") == 1


def test_results_that_need_no_gradient_have_none():
    x, y = randn(2, 8).requires_grad_(), randn(2, 8)

    @fc.fuse
    def function(x, y):
        with torch.no_grad():
            frozen = x * 2
        return x * frozen, frozen, y + 1, x.detach() + 1, x[:, :4]

    results = function(x, y)
    assert [result.requires_grad for result in results] == [True, False, False, False, True]
    assert_same(torch.autograd.grad(results[0].sum(), x), x * 2)
    with torch.no_grad():
        assert not function(x, y)[0].requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def loss(run):
        x, w = (item.detach().requires_grad_() for item in inputs)
        run(lambda x, w: fc.swiglu(fc.add_rms_norm(x, x * 2, w)[0]), x, w).sum().backward()
        return x.grad, w.grad

    inputs = randn(5, 64), randn(64)
    assert_same(loss(lambda f, *args: checkpoint(f, *args, use_reentrant=reentrant)), loss(lambda f, *args: f(*args)))


@needs_gpu
def test_autocast_gives_eagers_dtypes():
    @fc.fuse
    def function(x, w):
        norms = F.layer_norm(x, (64,), w), F.rms_norm(x, (64,), w), F.normalize(x, dim=-1), fc.rms_norm(x, w)
        return (
            *norms,
            x.pow(2),
            x.square(),
            x.sum(-1),
            x.mean(-1),
            x.exp(),
            x.abs().rsqrt(),
            1 / x,
            F.silu(x),
            x.softmax(-1),
        )

    x, w = randn(5, 64), randn(64)
    for enabled in (False, True, False):
        with torch.autocast("cuda", BF16, enabled):
            assert_agrees(function(x, w), eager(function, x, w))


@pytest.mark.parametrize(
    "options",
    [
        {"quant": torch.int8},
        {"quant": torch.int8, "quant_scale": 0.5},
        {"quant": E4M3},
        {"quant": fc.MXFP8},
        {"quant": fc.NVFP4},
    ],
)
@pytest.mark.parametrize("run", [lambda f, *args, **kwargs: f(*args, **kwargs), eager])
def test_a_quantised_result_refuses_its_gradient(options, run):
    x, r = randn(3, 64).requires_grad_(), randn(3, 64)
    y, h = run(fc.add_rms_norm, x, r, **options)
    assert_same(torch.autograd.grad(h.sum(), x, retain_graph=True), torch.ones_like(x))
    with pytest.raises(fc.UnsupportedError, match="a quantised result has no gradient"):
        (run(y.dequantize).sum() + h.sum()).backward()


def test_other_derivatives_are_refused():
    x = randn(3, 2, 8).requires_grad_()
    with pytest.raises(fc.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(fc.l2_norm(x).sum(), x, create_graph=True)
    with pytest.raises(fc.UnsupportedError, match="an indexed table has no gradient"):
        table = randn(5, 4).requires_grad_()
        fc.rope(x, None, table, table, positions=tensor([0, 4, 2], torch.int64))[0].sum().backward()
    with pytest.raises(fc.UnsupportedError, match="changed in place while a gradient is required"):
        fc.fuse(lambda x: x.mul_(2))(x * 1)
    fc.l2_norm(x := x.detach())
    for transform in (torch.func.vmap(fc.l2_norm), torch.func.grad(lambda x: fc.l2_norm(x).sum())):
        with pytest.raises(fc.UnsupportedError, match=r"torch\.func"):
            transform(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(fc.UnsupportedError, match="forward-mode"):
        fc.l2_norm(torch.autograd.forward_ad.make_dual(x, x))


CUT_ROWS = {
    "two heads": lambda x, w: fc.rms_norm(x.view(-1, 8), w).view_as(x),
    "repeat": lambda x, w: x.view(-1, 8).repeat(2, 1) * w,
    "repeat_interleave": lambda x, w: x.view(-1, 8).repeat_interleave(2, 0) * w,
    "pairs": lambda x, w: x.unflatten(0, (-1, 2)).flatten(0, 1)[:, :8] * w,
    "uneven pieces": lambda x, w: torch.stack([x, x * 2, -x, x], 1).flatten(0, 1)[:, 8:] * w,
    "one and two": lambda x, w: torch.cat([x[:, None, :8], x.view(-1, 2, 8) * 3], 1).flatten(0, 1) * w,
}


@pytest.mark.parametrize("name", CUT_ROWS)
def test_a_weights_gradient_adds_up_every_piece_of_the_rows(name):
    check_gradients(CUT_ROWS[name], randn(10, 16, dtype=FP32), randn(8, dtype=FP32))


@pytest.mark.parametrize(
    "untracked", [torch.Tensor.float, lambda x: x[:], lambda x: x[..., :1], lambda x: x.mT.contiguous().mT, torch.exp]
)
def test_what_is_made_under_no_grad_has_no_gradient(untracked):
    def function(x):
        with torch.no_grad():
            constant = untracked(x)
        return x * constant

    x = randn(2, 3, 8)
    assert_agrees(gradients(fc.fuse(function), [x]), gradients(function, [x]))


def test_writes_that_autograd_would_miss_are_refused():
    def paused(x):
        y = x * 1
        with torch.no_grad():
            y.copy_(y.round())
        return y

    def old_values_needed(x, w):
        return x * w.mul_(2)

    x, w = randn(3, 8).requires_grad_(), torch.ones(3, 8, device=DEVICE)
    for function in (paused, lambda x: ((y := x * 2).detach().clamp_(0, 1), y)[1]):
        with pytest.raises(fc.UnsupportedError, match="behind autograd's back"):
            fc.fuse(function)(x)
    with pytest.raises(fc.UnsupportedError, match="needs the old values"):
        fc.fuse(old_values_needed)(x, w)
    assert (w == 1).all()


def test_gradients_without_ordinary_memory():
    from torch.testing._internal.two_tensor import TwoTensor

    def negated(y):
        return (torch.complex(torch.ones_like(y), y).conj() * (1 + 2j)).real

    x, a, b = (randn(3, 8, dtype=FP32) for _ in range(3))
    for after in (torch.sgn, negated):
        function = lambda x, after=after: after(fc.rms_norm(x))  # noqa: E731
        assert_agrees(gradients(function, [x]), eager(gradients, function, [x]))
    x.requires_grad_()
    (both,) = torch.autograd.grad(fc.rms_norm(x), x, TwoTensor(a, b))
    assert_same([both.a, both.b], [torch.autograd.grad(fc.rms_norm(x), x, part)[0] for part in (a, b)])


@pytest.mark.parametrize("run", [lambda f, *args: f(*args), eager])
def test_a_compiled_quantised_result_refuses_only_a_gradient_that_arrives(run):
    def function(x, r, w):
        y, h = fc.add_rms_norm(x, r, w, quant=torch.int8)
        return y.scale, h

    torch._dynamo.reset()
    x, r, w = randn(3, 64).requires_grad_(), randn(3, 64), randn(64).requires_grad_()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same(torch.autograd.grad(run(compiled, x, r, w)[1].sum(), x), torch.ones_like(x))
    with pytest.raises(fc.UnsupportedError, match="a quantised result has no gradient"):
        run(compiled, x, r, w)[0].sum().backward()


def test_compiled_autograd():
    x, w = randn(3, 16, dtype=FP32), randn(16, dtype=FP32)
    expected = gradients(fc.rms_norm, [x, w])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_same(gradients(fc.rms_norm, [x, w]), expected)
