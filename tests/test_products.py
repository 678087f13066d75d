"""`F.linear` and `x @ w` in a chain: thin products for few rows, and cuBLAS for more."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from models import Block
from support import BF16, DEVICE, FLOATS, FP32, LAUNCHES, assert_accurate, eager, randn, tensors
from test_backward import gradients, in_float64

import fusechain as fc
from fusechain.graph.tree import map_leaves
from fusechain.tools.sandbox import copied

pytestmark = pytest.mark.usefixtures("kernels")


def weight(outputs, columns, dtype=BF16):
    return (randn(outputs, columns, dtype=FP32) / columns**0.5).to(dtype)


def check_product(function, *args, launches):
    """A product sums in another order than cuBLAS, so it is held to float64. `launches` are those of our kernels."""
    theirs, wide = copied(args), map_leaves(lambda x: x.double() if x.is_floating_point() else x, copied(args))
    expected, exact, before = eager(function, *theirs), eager(function, *wide), len(LAUNCHES)
    result = fc.fuse(function)(*args)
    assert len(LAUNCHES) - before == launches
    assert [x.stride() for x in tensors(result) if x.numel()] == [x.stride() for x in tensors(expected) if x.numel()]
    assert_accurate([result, args], [expected, theirs], [exact, wide])


def mlp(h, norm, gate, up, down):
    x = F.rms_norm(h, h.shape[-1:], norm)
    return h + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "launches"), [(0, 0), (1, 2), (2, 3), (16, 3), (17, 3)])
def test_an_mlp(kernels, dtype, rows, launches):
    weights = weight(96, 64, dtype), weight(96, 64, dtype), weight(64, 96, dtype)
    check_product(mlp, randn(rows, 1, 64, dtype=dtype), randn(64, dtype=dtype), *weights, launches=launches)
    assert any("tl.dot" in kernel.source for kernel in kernels) == (1 < rows <= 16)


def test_a_product_ends_before_it_joins_other_rows(kernels):
    def append(cache, x, w):
        return torch.cat([cache, F.linear(x, w).relu()], 1)

    check_product(append, randn(3, 70, 32), randn(3, 1, 48), weight(32, 48), launches=2)
    assert ["tl.dot" in kernel.source for kernel in kernels] == [True, False]


def test_one_function_follows_the_count_of_rows(kernels):
    function, w = fc.fuse(lambda x, w: F.linear(x, w).relu()), weight(32, 48)
    for rows in (1, 40, 3, 1, 16, 17, 5):
        x = randn(rows, 48)
        torch.testing.assert_close(function(x, w), F.linear(x, w).relu())
    assert len(function.fused.plans.recent) == 3


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("outputs", "columns"), [(16, 16), (17, 33), (50, 2049), (24, 4864), (130, 576)])
@pytest.mark.parametrize("layout", ["plain", "transposed", "sliced"])
def test_sizes_and_strides(rows, outputs, columns, layout):
    x, w = randn(rows, columns + 3)[:, 3:], weight(outputs + 1, columns + 1)[1:, 1:]
    x, w = {"plain": (x.contiguous(), w.contiguous()), "transposed": (x, w.T.contiguous().T), "sliced": (x, w)}[layout]
    check_product(lambda x, w, bias: F.gelu(F.linear(x, w, bias)), x, w, randn(outputs), launches=1)


def rotated(x, cos):
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1)


def heads(x):
    return x.unflatten(-1, (-1, 16))


# Each with its launches for one row, for several, and for many.
FORMS = {
    "x @ w": (lambda x, a, b, c: (x @ a.T).tanh(), 1, 1, 1),
    "addmm": (lambda x, a, b, c: torch.addmm(c, x, b.T) + x, 1, 1, 1),
    "alone": (lambda x, a, b, c: F.linear(x, a), 1, 1, 0),
    "two of one input": (lambda x, a, b, c: (F.linear(x * c, a), F.linear(x * c, b[:32])), 1, 2, 1),
    "halves": (lambda x, a, b, c: torch.mul(*F.linear(x, a).chunk(2, -1)), 1, 1, 1),
    "pairs": (lambda x, a, b, c: (y := F.linear(x, a))[:, ::2] * y[:, 1::2], 1, 1, 1),
    "rotated heads": (lambda x, a, b, c: rotated(heads(F.linear(x, a)), c[:16]), 1, 1, 1),
    "a norm after it": (lambda x, a, b, c: F.rms_norm(heads(F.linear(x, a)), (16,)), 2, 2, 1),
    "a norm beside it": (lambda x, a, b, c: F.linear(x, a) + F.layer_norm(x, (64,)), 2, 2, 1),
    "its input is returned": (lambda x, a, b, c: (F.linear(y := F.layer_norm(x, (64,)), a), y), 1, 2, 1),
    "a cat before it": (lambda x, a, b, c: F.linear(torch.cat([x[:, 40:], -x[:, :40]], -1), a), 2, 2, 1),
    "a cat of weights": (lambda x, a, b, c: F.linear(x, torch.cat([a, b])), 2, 2, 1),
    "a scaled weight": (lambda x, a, b, c: F.linear(x, a * c), 1, 1, 1),
    "one column of it": (lambda x, a, b, c: F.linear(x, a)[:, 5] * 2, 1, 1, 1),
    "broadcast": (lambda x, a, b, c: F.linear(x, a)[:, None] * b, 2, 2, 1),
    "low rank": (lambda x, a, b, c: F.linear(x, a) + F.linear(F.linear(x, b[:4]), b[:, :4]), 1, 1, 1),
    "in place": (lambda x, a, b, c: x.add_(F.linear(x, a)), 2, 2, 1),
    "heads as rows": (lambda x, a, b, c: F.linear(heads(x), a[:, :16]) * 2, 1, 1, 1),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_forms(name, rows):
    function, *launches = FORMS[name]
    args = randn(rows, 64), weight(64, 64), weight(64, 64), randn(64)
    check_product(function, *args, launches=launches[[1, 3, 20].index(rows)])


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", ["mlp", "x @ w", "addmm", "low rank"])
def test_gradients(kernels, name, rows, dtype):
    args = [randn(rows, 64, dtype=dtype), weight(64, 64, dtype), weight(64, 64, dtype), randn(64, dtype=dtype)]
    function = fc.fuse(FORMS[name][0] if name in FORMS else lambda x, a, b, c: mlp(x, c, a, b, a))
    ours, theirs, exact = gradients(function, args), eager(gradients, function, args), in_float64(function, args)
    assert_accurate(ours, theirs, exact)
    assert kernels


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_autocast_narrows_the_operands(rows, dtype):
    function, args = (
        fc.fuse(lambda x, w, b: F.linear(x, w, b) * 2),
        (randn(rows, 32, dtype=dtype), weight(32, 32, FP32), randn(32, dtype=FP32)),
    )
    for narrow in (BF16, torch.float16):
        with torch.autocast(DEVICE, narrow):
            torch.testing.assert_close(function(*args), eager(function, *args))
    if dtype == FP32:
        torch.testing.assert_close(function(*args), eager(function, *args))


def test_what_is_refused():
    function = fc.fuse(lambda x, w: (x @ w) * 2)
    with pytest.raises(RuntimeError, match="takes 24 columns, but its input has 32"):
        function(randn(2, 32), randn(24, 32))
    with pytest.raises(RuntimeError):
        function(randn(2, 32), randn(32, 32, dtype=FP32))
    with pytest.raises(fc.UnsupportedError, match="anything but one matrix"):
        function(randn(2, 4, 32), randn(2, 32, 32))


@pytest.mark.parametrize("rows", [1, 20])
def test_compiled_and_exported(rows):
    args = randn(rows, 64), randn(64), weight(32, 64), weight(32, 64), weight(64, 32)
    function = fc.fuse(mlp)
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(*args), function(*args))


@pytest.mark.parametrize(("shape", "is_thin"), [((2, 1), True), ((2, 5), False), ((17, 1), False)])
def test_a_patched_block_takes_in_its_products_when_it_decodes(kernels, shape, is_thin):
    model, x = Block(lambda self, x: x + self.linear(self.norm(x)).tanh()), randn(*shape, 32, dtype=FP32)
    patched = copy.deepcopy(model)
    report = fc.patch(patched)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), model(x))
    assert any("linear" in entry.operations for entry in report.fused) == is_thin and len(kernels) == 2


@pytest.mark.parametrize("batch", [2, 16])
def test_a_batch_that_a_view_spells_out_keeps_its_product_thin(kernels, batch):
    check_product(
        lambda x, w: F.linear(x, w).view(batch, 1, -1, 4).relu(), randn(batch, 1, 32), weight(64, 32), launches=1
    )
    assert "tl.dot" in kernels[0].source


def reads_then_adds(h, x, w):
    y = h * 2
    h.add_(F.linear(x, w))
    return y


def adds_then_doubles(h, x, w):
    y = F.linear(x, w) + h
    h.mul_(2)
    return y


@pytest.mark.parametrize("function", [reads_then_adds, adds_then_doubles])
@pytest.mark.parametrize(("rows", "launches"), [(1, 2), (3, 2), (20, 1)])
def test_a_tensor_that_is_read_and_changed_in_place_at_any_count_of_rows(function, rows, launches):
    check_product(function, randn(rows, 48), randn(rows, 32), weight(48, 32), launches=launches)


@pytest.mark.parametrize(("count", "dtype"), [(2, FP32), (4, BF16), (1, BF16)])
@pytest.mark.parametrize("outputs", [4096, 32768])
def test_products_fit_a_small_gpus_shared_memory(count, dtype, outputs):
    x, *weights = (torch.empty(rows, 4096, dtype=dtype, device="meta") for rows in (4, *[outputs] * count))
    (kernel,) = fc.explain(lambda x, *ws: sum(F.linear(x, w).relu() for w in ws), x, *weights).compile("sm_89")
    assert kernel.metadata.shared <= 99 * 1024


@pytest.mark.parametrize("rows", [1, 3])
def test_a_joint_product_reads_its_weight_once(kernels, rows):
    def joint(x, w):
        whole = F.linear(x, w)
        return whole, whole[:, 64:128].unflatten(1, (4, 16)) * 2

    def apart(x, w):
        whole = F.linear(x, w)
        return whole[:, :64] * 2, whole[:, 64:].unflatten(1, (8, 16)).flip(1) * 2

    for function, launches in [(joint, 2), (apart, 1)]:
        x, w = randn(rows, 2048), weight(192, 2048)
        check_product(function, x, w, launches=launches)
        tilings = [
            tiling for kernel in kernels[-launches:] for section, tiling in kernel.tilings.items() if section.dots
        ]
        assert sum(math.prod(tiling.spread.values()) for tiling in tilings) <= 192 // (2 if rows == 1 else 16)
