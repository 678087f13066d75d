"""A patched model is captured and compiled only a few times, and `prewarm` does that ahead."""

import copy
import functools

import diffusers
import peft
import pytest
import torch
import transformers
from models import build, language_model, tokens, wan_inputs
from support import DEVICE, FP32, randn
from test_patch import close, twins
from torch import nn

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def test_prewarm_prepares_a_reentrant_checkpoint(log):
    model, ids = language_model("qwen3", FP32, num_hidden_layers=1).train(), tokens()["input_ids"]
    model.gradient_checkpointing_enable({"use_reentrant": True})
    fc.prewarm(model, ids, labels=ids)
    assert all(parameter.grad is None for parameter in model.parameters())
    log.clear()
    model(ids[:, 1:].clone(), labels=ids[:, 1:]).loss.backward()
    assert not any(line.startswith("capturing") for line in log)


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


def left_padded(batch, length):
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    return tokens(batch, length) | {"attention_mask": mask.to(DEVICE), "max_new_tokens": 2, "eos_token_id": None}


def test_requests_of_ordinary_sizes_are_captured_for_three_times(log):
    model, stalled = language_model("qwen3", FP32, num_hidden_layers=1), []
    fc.patch(model)
    for size in [(1, 6), (1, 7), (4, 8), (4, 5), (3, 9), (1, 4), (2, 3)]:
        log.clear()
        model.generate(**left_padded(*size))
        stalled.append(any(not line.startswith("recording") for line in log))
    assert stalled == [True] * 3 + [False] * 4


def test_after_prewarm_generate_captures_and_compiles_nothing(kernels, log):
    model = language_model("qwen3", num_hidden_layers=1)
    fc.prewarm(model.generate, **left_padded(1, 4))
    known = {kernel.key for kernel in kernels}
    log.clear()
    for size in [(1, 6), (3, 5), (2, 3)]:
        model.generate(**left_padded(*size))
    assert {kernel.key for kernel in kernels} == known and not any(line.startswith("capturing") for line in log)


@pytest.mark.parametrize("largest", [1, 3])
def test_after_prewarm_no_smaller_batch_is_recorded(log, largest):
    model = language_model("qwen3", num_hidden_layers=1)
    fc.prewarm(model.generate, **left_padded(largest, 4))
    log.clear()
    for batch in range(1, largest + 1):
        model.generate(**left_padded(batch, 5))
    assert not log and fc.report(model).replayed


def test_prewarm_leaves_a_streamer_and_a_processor_unused():
    model, calls, streamer = language_model("llama", num_hidden_layers=1), [], transformers.TextIteratorStreamer(None)
    fc.prewarm(model.generate, **left_padded(1, 4), streamer=streamer, logits_processor=[lambda *args: calls.append(1)])
    assert streamer.text_queue.empty() and not calls and fc.report(model).replayed


@pytest.mark.parametrize("bound", [lambda f: f, lambda f: f.__call__, functools.partial])
def test_prewarm_leaves_callable_arguments_as_they_were(bound):
    class Counter:
        calls = 0

        def __call__(self):
            self.calls += 1

    class Model(nn.Module):
        def forward(self, x, count, norm):
            count()
            return norm(x) * 2 + 1

    counter, norm = Counter(), nn.BatchNorm1d(8).to(DEVICE)
    fc.prewarm(Model(), randn(2, 8, dtype=FP32), bound(counter), bound(norm))
    assert counter.calls == 0 == norm.num_batches_tracked


def test_a_new_batch_compiles_nothing_for_a_model_whose_rope_table_has_been_cast(kernels):
    model = language_model("llama", num_hidden_layers=1).bfloat16()
    fc.patch(model)
    for batch in (2, 3, 4):
        known = {kernel.key for kernel in kernels}
        model.generate(**left_padded(batch, 3 + batch))
    assert {kernel.key for kernel in kernels} == known


@torch.no_grad()
def test_prewarm_leaves_a_diffusers_cache_as_it_was():
    (model, _), inputs, found = build("wan", FP32), wan_inputs(dtype=FP32), []
    for each in (copy.deepcopy(model), model):
        each.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
        with each.cache_context("cond"):
            if not found:
                fc.prewarm(each, **wan_inputs(dtype=FP32))
            found.append(each(**inputs).sample)
    close(*found)


def test_prewarm_leaves_renormalised_tables_and_resized_buffers_and_refuses_lazy_modules():
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    model = nn.Sequential(nn.Embedding(96, 8, max_norm=0.1), observer, nn.LayerNorm(8), nn.GELU()).to(DEVICE)
    state = copy.deepcopy(model.state_dict())
    fc.prewarm(model, tokens()["input_ids"])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match="lazy"):
        fc.prewarm(nn.Sequential(nn.LazyLinear(4), nn.GELU()), torch.ones(2, 3))


def test_a_chain_that_would_take_minutes_to_compile_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr("fusechain.runtime.routes.MOST_LOADS", 20)

    class Scattered(nn.Module):
        def forward(self, x):
            return sum(x.unbind(-1))

    report, x = fc.patch(model := Scattered()), randn(2, 8, 21)
    with pytest.warns(UserWarning, match="fused"):
        assert torch.equal(model(x), Scattered()(x))
    assert "minutes to compile" in str(report)
