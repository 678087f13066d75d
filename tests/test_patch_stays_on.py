"""A patched model stays fused in the set-ups that users have, and is captured only a few times."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
from models import Block, build, rows, tokens, wan_inputs
from support import DEVICE, E4M3, FP32
from test_patch import close, twins

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def chains(report, call):
    """How often each chain runs in a call, by its operations."""
    before = report.fused
    call()
    found = {}
    for entry, count in (report.fused - before).items():
        found[entry.operations] = found.get(entry.operations, 0) + count
    return found


def step(model, ids):
    model.zero_grad()
    model(**ids, labels=ids["input_ids"], use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_costs_no_chain(reentrant):
    (model, patched, report), ids = twins("qwen3"), tokens()
    plain = chains(report, lambda: step(patched.train(), ids))
    for each in (model, patched):
        each.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed = chains(report, lambda: close(step(patched, ids), step(model, ids)))
    # The blocks' chains run twice, and the last norm once.
    assert len(plain) == 4 and checkpointed.keys() == plain.keys()
    assert sum(checkpointed.values()) == 2 * sum(plain.values()) - 1


def group_offload(model):
    model.enable_group_offload(torch.device(DEVICE), offload_type="block_level", num_blocks_per_group=1)


def first_block_cache(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))


@pytest.mark.parametrize("wrap", [group_offload, first_block_cache])
@pytest.mark.parametrize("runs_first", [False, True])
@torch.no_grad()
def test_diffusers_wrappers_cost_no_chain(wrap, runs_first):
    (model, _), inputs = build("wan", FP32), wan_inputs(dtype=FP32)
    bare, patched, expected = copy.deepcopy(model), copy.deepcopy(model), model(**inputs).sample
    plain, report = chains(fc.patch(bare), lambda: bare(**inputs)), fc.patch(patched)
    if runs_first:
        patched(**inputs)
    wrap(patched)
    with patched.cache_context("cond"):
        assert chains(report, lambda: close(patched(**inputs).sample, expected)) == plain and len(plain) > 3


@torch.no_grad()
def test_under_accelerates_offload_each_modules_own_chain_is_fused():
    (model, patched, report), ids = twins(), tokens()
    accelerate.cpu_offload(patched, torch.device(DEVICE))
    for _ in range(2):
        found = chains(report, lambda: close(patched(**ids).logits, model(**ids).logits))
        assert found["pow mean add rsqrt mul mul"] == 5 and len(found) > 1


@pytest.mark.parametrize("is_training", [False, True])
def test_a_batch_of_one_keeps_its_chains_when_its_length_changes(is_training):
    model, patched, report = twins("qwen3")

    def run(each, ids):
        return step(each, ids) if is_training else torch.no_grad()(each)(**ids, use_cache=False).logits

    found = [
        chains(report, lambda: close(run(patched, ids), run(model, ids)))  # noqa: B023
        for ids in (tokens(1, 8), tokens(1, 7), tokens(1, 5))
    ]
    assert found[0] == found[1] == found[2] and len(found[0]) == 4


@torch.no_grad()
def test_once_one_size_has_changed_no_other_is_captured_for():
    model, patched, report = twins()
    counts = []
    for batch, length in [(2, 5), (2, 7), (3, 7), (4, 3)]:
        ids = tokens(batch, length)
        close(patched(**ids).logits, model(**ids).logits)
        counts.append(len(report.records))
    assert counts[0] < counts[1] == counts[3]


@torch.no_grad()
def test_a_loras_strength_is_captured_for_twice():
    (model, _), inputs = build("wan", FP32), wan_inputs(dtype=FP32)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_out.0"], init_lora_weights=False))
    report, counts = fc.patch(patched := copy.deepcopy(model)), []
    for strength in (0.9, 0.8, 0.3, 1.0, 0.0, 1.7):
        options = {**inputs, "attention_kwargs": {"scale": strength}}
        close(patched(**copy.deepcopy(options)).sample, model(**options).sample)
        counts.append(len(report.records))
    assert counts[1] == counts[-1] and report.fused


def split_rope(self, x):
    """As LTX-2 writes it."""
    halves = self.linear(x).unflatten(-1, (2, -1))
    cos, sin = x[..., None, : halves.shape[-1]], x[..., None, halves.shape[-1] :]
    out = halves * cos
    first, second = out[..., :1, :], out[..., 1:, :]
    first.addcmul_(-sin, halves[..., 1:, :])
    second.addcmul_(sin, halves[..., :1, :])
    return out.flatten(-2)


def adds_to_a_slice(self, x):
    y = self.linear(x) * 2
    y[..., :8] += x[..., 8:16]
    return y.tanh()


def looks_up(self, x):
    places = torch.arange(x.shape[-2], device=x.device) % 3
    return self.linear(x) * F.embedding(places, self.linear.weight.detach()) + 1


def quantises(self, x):
    found = fc.quantize(self.linear(x).tanh() * x, E4M3)
    return found.values.view(torch.uint8), found.scale


@pytest.mark.parametrize("body", [split_rope, adds_to_a_slice, looks_up, quantises])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_one_chain(kernels, body, is_tracked):
    model, x = Block(body), rows()
    report = fc.patch(patched := copy.deepcopy(model))
    with torch.set_grad_enabled(is_tracked and body is not quantises):
        ours, launches = patched(x), len(kernels)
        close(ours, theirs := model(x))
    assert launches == report.fused.total() == 1, report
    assert sum(entry.launches for entry in report.unfused) <= 2 * (body is looks_up), report
    if is_tracked and body is not quantises:
        close(*(torch.autograd.grad(y.square().sum(), m.linear.weight) for y, m in [(ours, patched), (theirs, model)]))


def test_a_look_up_that_no_chain_can_take_leaves_its_neighbours_fused():
    def body(self, x):
        y = self.linear(x).tanh() * 2
        return y[torch.arange(len(x), device=x.device).flip(0)].sigmoid() + x

    model, x = Block(body), rows()
    report = fc.patch(patched := copy.deepcopy(model))
    close(patched(x), model(x))
    assert {"tanh", "sigmoid"} <= {word for entry in report.fused for word in entry.operations.split()}, report
