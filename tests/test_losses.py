"""Losses over a vocabulary: wide rows, sums across rows, and logits in chunks."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP16, FP32, assert_accurate, assert_agrees, check, eager, randn, tensors
from test_backward import gradients
from test_products import weight

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

CLASSES = 80


def classes(*shape, count=CLASSES, ignored=0.2):
    return torch.randint(count, shape).where(torch.rand(shape) >= ignored, -100).to(DEVICE)


def check_with_gradients(function, *args):
    fused = fc.fuse(function)
    assert_agrees(fused(*args), eager(function, *args))
    assert_agrees(gradients(fused, args), eager(gradients, function, args))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(reduction, smoothing):
    def loss(x, target, shares):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        weights = shares[0].detach().abs()
        return F.cross_entropy(x, target, **options), F.cross_entropy(x, target, weights, **options)

    check_with_gradients(loss, randn(9, CLASSES, dtype=FP32), classes(9), randn(1, CLASSES, dtype=FP32))


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_rounds_as_under_autocast(is_soft, smoothing):
    def loss(x, target, weights):
        return F.cross_entropy(x, target, weights, reduction="none", label_smoothing=smoothing)

    args = randn(9, CLASSES), randn(9, CLASSES).softmax(-1) if is_soft else classes(9), randn(CLASSES).abs()
    with torch.autocast(DEVICE, BF16):
        torch.testing.assert_close(fc.fuse(loss)(*args), loss(*args), rtol=1e-5, atol=1e-5)


def test_a_weighted_mean_of_one_row_is_refused():
    with pytest.raises(fc.UnsupportedError, match="devices"):
        fc.fuse(lambda x, target: F.nll_loss(x, target, x.abs()))(randn(CLASSES), classes(1, ignored=0)[0])


def test_minus_infinity_and_a_batch_that_is_all_ignored():
    x, target = randn(4, CLASSES, dtype=FP32), torch.tensor([1, 2, -100, 70], device=DEVICE)
    x[:, 3:60] = -math.inf
    for each in (target, target * 0 - 100, target * 0 + 5):
        check_with_gradients(lambda x, target: F.cross_entropy(x, target), x, each)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion ends the CUDA context")
@pytest.mark.parametrize("bad", [CLASSES, -1, 2**40])
def test_a_target_out_of_range_is_an_assertion(bad):
    with pytest.raises(RuntimeError, match="device-side assert"):
        fc.fuse(lambda x, target: F.cross_entropy(x, target))(randn(2, CLASSES), torch.tensor([0, bad], device=DEVICE))


@pytest.mark.parametrize("width", [50257, 151936])
def test_a_vocabulary_is_read_once_forward_and_once_backward(kernels, width):
    def loss(x, target):
        return -x.float().log_softmax(-1).gather(-1, target[:, None]).mean()

    x, target = randn(2, width), classes(2, count=width, ignored=0)
    assert_agrees(gradients(fc.fuse(loss), [x, target]), eager(gradients, loss, [x, target]))
    assert not any("for start" in kernel.source.replace("partial", "") and kernel.threads == 1024 for kernel in kernels)
    found = fc.explain(loss, torch.empty(64, width, dtype=BF16, device="meta"), target.new_empty(64, device="meta"))
    assert found.bytes_moved < 1.01 * 64 * width * 2


def test_sums_across_rows_compile_nothing_for_a_new_size(kernels):
    def function(x, mask):
        each = (x.square().sum(-1) * mask).sum(1) / mask.sum(1)
        return each.mean(), (x - x.mean((0, 1))) / x.std((0, 1)), (mask > 0).sum()

    fused = fc.fuse(function)
    for batch, length in [(2, 70), (3, 90)]:
        x, mask = randn(batch, length, 8, dtype=FP32), (torch.rand(batch, length, device=DEVICE) < 0.8).float()
        assert_agrees(fused(x, mask), function(x, mask))
        assert_agrees(gradients(fused, [x, mask]), eager(gradients, function, [x, mask]))
    assert len(fused.fused.plans.recent) == 2


def test_a_sum_across_rows_meets_an_arguments_old_values():
    def running_mean(x, mean, count):
        count += 1
        mean += (x.mean(0) - mean) / count

    def before_doubling(x):
        y = x.mean(1) + x[:, 0]
        x.mul_(2)
        return y

    for function, args in [
        (running_mean, [randn(9, 8, dtype=FP32), randn(8, dtype=FP32), torch.ones((), device=DEVICE)]),
        (before_doubling, [randn(3, 70, 8, dtype=FP32)]),
    ]:
        theirs = [x.clone() for x in args]
        assert_agrees([fc.fuse(function)(*args), args], [function(*theirs), theirs])


def test_a_scaled_loss_keeps_small_fp16_gradients(products):
    def loss(x, w, target):
        return F.cross_entropy(F.linear(x.float(), w.float()), target) * 1e-4

    args = randn(20, 32, dtype=FP16).requires_grad_(), weight(CLASSES, 32, FP16), classes(20)
    assert_agrees(*(torch.autograd.grad(f(*args) * 65536, args[0]) for f in (fc.fuse(loss), loss)))
    assert products


def test_logits_whose_columns_move_keep_their_buffer(products):
    def loss(x, w, target):
        found = F.linear(x, w)
        return F.cross_entropy(found * found.view(-1, 200, 200).transpose(1, 2).flatten(1), target)

    args = randn(3, 16, dtype=FP32), weight(40_000, 16, FP32), classes(3, ignored=0)
    wide = args[0].double(), args[1].double(), args[2]
    assert_accurate(gradients(fc.fuse(loss), args), gradients(loss, args), gradients(loss, wide))
    assert products


def log_probs(x, w, target):
    return fc.linear_log_probs(x, w, target.clamp(min=0))


def shifted(x, w, target):
    found = F.linear(F.rms_norm(x, x.shape[-1:]), w).float()[:, :-1]
    return F.cross_entropy(found.transpose(1, 2), target[:, 1:])


def dpo(x, w, target):
    chosen, rejected = (log_probs(x, w, target) * (target >= 0)).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def kto(x, w, target):
    scores = log_probs(x, w, target).mean(1)
    return (scores - scores.mean().detach()).sigmoid().mean()


def grpo(x, w, target):
    ratio, mask = (log_probs(x, w, target) + 4.4).exp(), target >= 0
    gain = x.detach()[:, :1, 0].float()
    losses = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
    return ((losses * mask).sum(1) / mask.sum(1)).mean(), ratio.detach().mean()


def distillation(x, w, target):
    student = F.linear(x, w).float().flatten(0, 1)
    teacher = F.linear(x.detach() * 2, w.detach()).float().flatten(0, 1)
    soft = F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)
    return 0.7 * soft + 0.3 * F.cross_entropy(student, target.flatten()) + 1e-2 * student.logsumexp(-1).square().mean()


# With the number of products that each takes for a row, forward and backward.
LOSSES = {
    "cross entropy": (lambda x, w, target: fc.linear_cross_entropy(x, w, target), 3),
    "capped": (
        lambda x, w, target: fc.linear_cross_entropy(x, w, target, w[:, 0], softcap=2.0, label_smoothing=0.1),
        3,
    ),
    "frozen head": (lambda x, w, target: fc.linear_cross_entropy(x, w.detach(), target), 2),
    "for each token": (log_probs, 4),
    "shifted": (shifted, 3 * 6 / 7),
    "dpo": (dpo, 4),
    "kto": (kto, 4),
    "grpo": (grpo, 3),
    "distillation": (distillation, 4),
}


@pytest.mark.parametrize("name", LOSSES)
def test_logits_in_chunks(products, name):
    function, count = LOSSES[name]
    args = randn(4, 7, 32, dtype=FP32), weight(CLASSES, 32, FP32), classes(4, 7)
    fused = fc.fuse(function)
    assert_agrees(gradients(fused, args), eager(gradients, function, args))
    assert max(products) == 8 and sum(products) == round(count * 28)
    assert_agrees(fused(*args), eager(function, *args))


@pytest.mark.parametrize("way", ["bf16", "fp16", "autocast", "compiled"])
def test_the_error_doesnt_grow_with_the_chunks(products, way):
    dtype = {"fp16": FP16, "autocast": FP32}.get(way, BF16)
    args = randn(96, 32, dtype=dtype), weight(CLASSES, 32, dtype), classes(96)

    def step(loss, x, w, target):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        with torch.autocast(DEVICE, BF16, enabled=way == "autocast" and x.dtype == FP32):
            found = loss(x, w, target)
        return torch.autograd.grad(found * 1000.0, (x, w))

    def loss(x, w, target):
        return F.cross_entropy(F.linear(x, w).to(torch.promote_types(x.dtype, FP32)), target)

    fused = torch.compile(fc.fuse(loss), backend="aot_eager", fullgraph=True) if way == "compiled" else fc.fuse(loss)
    exact = step(loss, args[0].double(), args[1].double(), args[2])
    assert_accurate(step(fused, *args), step(loss, *args), exact)
    assert len(products) == 12 * (4 if way == "fp16" else 3)


@pytest.mark.parametrize("rows", [0, 1, 3, 17])
def test_any_count_of_rows_and_logits_that_are_returned(products, rows):
    args = randn(rows, 32, dtype=FP32), weight(CLASSES, 32, FP32), classes(rows, ignored=0)
    check_with_gradients(lambda x, w, target: fc.linear_cross_entropy(x, w, target, reduction="sum"), *args)
    products.clear()
    check_with_gradients(lambda x, w, target: (y := F.linear(x, w), F.cross_entropy(y, target, reduction="sum")), *args)
    assert not products


def test_prewarm_compiles_a_chunked_loss_without_running_it(kernels, products, log):
    function = fc.fuse(lambda x, w, target: fc.linear_cross_entropy(x, w, target))
    x, w = randn(20, 32).requires_grad_(), weight(CLASSES, 32).requires_grad_()
    fc.prewarm(function, x, w, classes(20))
    assert not kernels and not products
    log.clear()
    function(x[:19], w, classes(19)).backward()
    assert products and not log


def softmax_router(x, bias):
    weights, experts = x.softmax(-1, dtype=FP32).topk(8)
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype), experts


def grouped_router(x, bias):
    """As in DeepSeek-V3."""
    scores = x.float().sigmoid()
    biased = scores + bias
    groups = biased.view(-1, 8, 8).topk(2, dim=-1)[0].sum(-1)
    mask = torch.zeros_like(groups).scatter_(1, groups.topk(4, dim=-1, sorted=False)[1], 1)
    experts = biased.masked_fill(~mask.unsqueeze(-1).expand(-1, 8, 8).reshape(-1, 64).bool(), 0.0).topk(6, dim=-1)[1]
    weights = scores.gather(1, experts)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20) * 2.5, experts


@pytest.mark.parametrize("router", [softmax_router, grouped_router])
def test_a_router_is_one_launch(router):
    args = randn(5, 64, dtype=FP32), randn(64, dtype=FP32) / 10
    check(fc.fuse(router), *args)
    check_with_gradients(router, *args)
    assert all(fc.explain(router, *args).compile())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("largest", [True, False])
def test_among_ties_topk_takes_the_first(dtype, largest):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -1.5, 1e-7], device=DEVICE)
    x = values[torch.randint(8, (3, 100))].to(dtype)
    found = fc.fuse(lambda x: x.topk(32, largest=largest))(x)
    order = x.cpu().sort(dim=-1, descending=largest, stable=True).indices[:, :32].to(DEVICE)
    assert torch.equal(found.indices, order) and len(tensors(found)) == 2
    torch.testing.assert_close(found.values, x.gather(1, order), rtol=0, atol=0, equal_nan=True)
