"""A patched model's `generate()` replays its step, and gives what the unpatched model gives."""

import collections
import contextvars
import copy
import gc
import random
import threading
import weakref
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import DECODER, language_model, ready
from support import BF16, DEVICE, FP16, FP32, eager, needs_gpu, randn

import fusechain as fc
from fusechain.patching.replay import caches, graphs, loop, recording, steps, steps_of

pytestmark = pytest.mark.usefixtures("kernels")

WHOLE = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    for module in (steps, loop):
        monkeypatch.setattr(module, "LEAST_CAPACITY", 16)


def patched(kind="llama", dtype=FP32, **changes):
    model = language_model(
        kind, dtype, **{"num_hidden_layers": 2 if kind in ("gemma3_text", "qwen3_next") else 1} | changes
    )
    model.generation_config.eos_token_id = None
    return model, fc.patch(model)


def prompt(batch=2, length=5):
    """Padded on the left, by more in each row."""
    ids = torch.randint(3, 96, (batch, length)).to(DEVICE)
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long().to(DEVICE)
    return {"input_ids": ids * mask, "attention_mask": mask}


def cached(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    names = ("keys", "values", "conv_states", "recurrent_states", "cumulative_length")
    return [[getattr(layer, name, None) for name in names] for layer in layers]


def same(model, report, inputs, replays=None, new=4, **options):
    """Returns both results. `replays` is how many steps must have been replayed, and by default all."""
    before, found = report.replayed, []
    for run in (model.generate, lambda **kwargs: eager(model.generate, **kwargs)):
        torch.manual_seed(1)
        found.append(
            (run(**copy.deepcopy(inputs), max_new_tokens=new, **WHOLE | options), torch.rand(1, device=DEVICE))
        )
    (ours, draw), (theirs, expected) = found
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys() and draw == expected
    assert torch.equal(ours.sequences, theirs.sequences)
    assert type(ours.past_key_values) is type(theirs.past_key_values)
    contents = [(x.logits, x.scores, cached(x.past_key_values)) for x in (ours, theirs)]
    torch.testing.assert_close(*contents, rtol=1e-4, atol=1e-5)
    if DEVICE == "cuda" and isinstance(model, transformers.Qwen3NextForCausalLM) and find_spec("fla"):
        replays = 0  # transformers then calls FLA's kernels, which no recording sees.
        assert report.not_replayed
    assert report.replayed - before == (len(ours.logits) - 1 if replays is None else replays), report
    return ours, theirs


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "gpt2", "qwen3_next"])
def test_tokens_logits_and_caches_equal_eagers(kind, batch):
    model, report = patched(kind, **{"experts_implementation": "batched_mm"} if kind == "qwen3_next" else {})
    same(model, report, prompt(batch, 6))
    assert any("linear" in entry.operations or "addmm" in entry.operations for entry in report.fused)
    assert not any("index_copy" in entry.operations for entry in report.unfused), report


@pytest.mark.parametrize(
    ("kind", "batch", "launches"), [("llama", 1, 4), ("qwen3", 1, 5), ("llama", 2, 6), ("qwen3", 2, 7)]
)
def test_the_launches_of_a_layer_beside_attention(kernels, kind, batch, launches):
    counts = []
    for layers in (2, 3):
        model, _ = patched(kind, BF16, num_hidden_layers=layers)
        capture, stock = graphs.Graphs.capture, []

        def counting(self, function, stock=stock, capture=capture):
            before = len(kernels)
            function()
            stock.append(len(kernels) - before)
            return capture(self, function)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graphs.Graphs, "capture", counting)
            model.generate(**prompt(batch), max_new_tokens=2)
        counts += stock
    assert counts[1] - counts[0] == launches + 1


@pytest.mark.parametrize(("kind", "dtype"), [("qwen3", BF16), ("gemma3_text", FP16), ("gpt2", BF16)])
def test_in_16_bits_logits_are_as_near_to_fp32s_as_eagers(kernels, kind, dtype):
    (model, report), inputs = patched(kind, dtype, num_hidden_layers=2), prompt()
    options = {"max_new_tokens": 6, "sequence_bias": [[[7], 1e4]], **inputs, **WHOLE}
    ours, theirs, exact = (
        torch.stack(run(**options).logits[1:])
        for run in (model.generate, copy.deepcopy(model).generate, copy.deepcopy(model).float().generate)
    )
    assert report.replayed == 5 and (ours - exact).norm() <= 1.25 * (theirs - exact).norm()
    assert any(kernel.name == "attention_kernel" for kernel in kernels)


class Collecting(transformers.generation.BaseStreamer):
    def __init__(self, fails_at=None):
        self.seen, self.fails_at = [], fails_at

    def put(self, value):
        if len(self.seen) == self.fails_at:
            raise KeyError("the client has gone")
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_sampling_processors_criteria_and_streamers():
    model, report = patched()
    calls, streamer = [], Collecting()

    def noisy(ids, scores):
        calls.append(ids.tolist())
        return scores + torch.rand_like(scores)

    def at_eight(ids, scores):
        return torch.full((len(ids),), ids.shape[1] >= 8, device=ids.device)

    options = {"do_sample": True, "top_k": 20, "temperature": 0.7, "repetition_penalty": 1.3, "streamer": streamer}
    ours, _ = same(model, report, prompt(), new=30, logits_processor=[noisy], stopping_criteria=[at_eight], **options)
    assert ours.sequences.shape[1] == 8 and calls[:3] == calls[3:] and streamer.seen[:5] == streamer.seen[5:]


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_a_step_past_the_end_leaves_no_trace(kind):
    model, report = patched(kind, **{"experts_implementation": "batched_mm"} if kind == "qwen3_next" else {})
    inputs = prompt(1)
    torch.manual_seed(1)
    end = eager(model.generate, **inputs, max_new_tokens=3, do_sample=True)[0, -1].item()
    assert same(model, report, inputs, new=9, do_sample=True, eos_token_id=end)[0].sequences.shape[1] <= 8


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_second_turn_on_a_returned_cache(kind):
    model, report = patched(kind)
    first, _ = same(model, report, prompt(1), new=3)
    ids = torch.cat([first.sequences, prompt(1, 2)["input_ids"]], 1)
    same(
        model,
        report,
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "past_key_values": first.past_key_values},
    )


def test_the_cache_grows_in_steps_and_graphs_are_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(steps, "GRAPHS", 2)
    model, report = patched()
    same(model, report, prompt(1, 14), new=21)
    for batch, length in [(1, 3), (1, 7), (2, 4), (1, 5)]:
        same(model, report, prompt(batch, length), new=3)
    made = [step.static.capacity for step in steps_of(model)._steps.values()]
    assert made == [16, 16]


@pytest.mark.parametrize(("small", "recordings"), [(2**26, 2), (0, 3)])
def test_a_graph_with_a_small_buffer_outlasts_a_larger_batch(monkeypatch, log, small, recordings):
    monkeypatch.setattr(steps, "SMALL_BYTES", small)
    model, report = patched()
    for batch in (1, 2, 1):
        same(model, report, prompt(batch), new=2)
    assert sum(line.startswith("recording") for line in log) == recordings


def test_a_high_limit_costs_a_short_answer_no_memory():
    model, report = patched()
    same(model, report, prompt(1), new=32768, stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 6])
    assert [step.static.capacity for step in steps_of(model)._steps.values()] == [32]


GAIN = 1.0


def scaled_forward(self, x):
    return type(self).forward(self, x) * GAIN * len(self.counted)


def mlp_of(model):
    return model.model.layers[0].mlp


def doubled(attention):
    return lambda a, b, *args, **kwargs: attention(a, b * 2, *args, **kwargs)


CHANGES = {
    "a weight in place": lambda model, patch: mlp_of(model).up_proj.weight.data.mul_(9),
    "a weight's data": lambda model, patch: setattr(mlp_of(model).up_proj.weight, "data", randn(128, 64, dtype=FP32)),
    "a parameter": lambda model, patch: setattr(model.model.norm, "weight", torch.nn.Parameter(randn(64, dtype=FP32))),
    "a module": lambda model, patch: setattr(mlp_of(model), "act_fn", torch.nn.Sigmoid()),
    "a number": lambda model, patch: setattr(model.model.norm, "variance_epsilon", 1.0),
    "the config": lambda model, patch: setattr(model.config, "_attn_implementation", "eager"),
    "a method": lambda model, patch: patch.setattr(type(mlp_of(model)), "forward", lambda self, x: x * 3),
    "a class": lambda model, patch: setattr(mlp_of(model).act_fn, "__class__", torch.nn.Sigmoid),
    "one of PyTorch's methods": lambda model, patch: patch.setattr(
        torch.nn.Linear, "forward", lambda self, x: x @ self.weight.T * 2
    ),
    "one of PyTorch's functions": lambda model, patch: patch.setattr(
        F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention)
    ),
    "a registered attention": lambda model, patch: patch.setitem(
        transformers.AttentionInterface._global_mapping, "sdpa", doubled(transformers.AttentionInterface()["sdpa"])
    ),
    "a buffer's size": lambda model, patch: setattr(mlp_of(model), "counted", torch.ones(9, device=DEVICE)),
    "a global": lambda model, patch: patch.setitem(globals(), "GAIN", 9.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect(monkeypatch, name):
    (model, report), inputs = patched(), prompt(1)
    mlp_of(model).forward = scaled_forward.__get__(mlp_of(model))
    mlp_of(model).register_buffer("counted", torch.ones(1, device=DEVICE))
    same(model, report, inputs, new=2)
    CHANGES[name](model, monkeypatch)
    same(model, report, inputs, new=2)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_is_called_while_it_is_there(is_global):
    (model, report), inputs = patched(), prompt(1)
    same(model, report, inputs, new=2)
    register = (
        torch.nn.modules.module.register_module_forward_hook if is_global else mlp_of(model).register_forward_hook
    )
    with register(lambda module, args, y: y * 9 if module is mlp_of(model) else y):
        same(model, report, inputs, new=2, replays=0)
    same(model, report, inputs, new=2)
    assert "it has a hook" in str(report)


def test_lora_and_changes_of_adapter():
    peft = pytest.importorskip("peft")
    config = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(
        language_model("llama", FP32, num_hidden_layers=1), peft.LoraConfig(r=4, **config)
    ).eval()
    model.add_adapter("other", peft.LoraConfig(r=16, **config))
    report, inputs = fc.patch(model.eval()), prompt(1)
    same(model, report, inputs, new=2)
    model.set_adapter("other")
    same(model, report, inputs, new=2)
    with model.disable_adapter():
        same(model, report, inputs, new=2)


def counts(self, x):
    self.calls += 1
    return x * self.calls


def adds_to_a_buffer(self, x):
    return x * self.total.add_(1)


UNREPLAYABLE = {
    "waits for the GPU": lambda self, x: x * 2 if x.sum() > -1e9 else x,
    "waits for the GPU (": lambda self, x: x + x[x > 0].sum(),
    "draws random numbers": lambda self, x: x + torch.rand_like(x),
    "calls Random.random": lambda self, x: x * (random.random() < 2),
    "asks for a tensor's tolist": lambda self, x: x * len(x.tolist()),
    "changes Python's state": counts,
    "changes one of the model's own tensors": adds_to_a_buffer,
}


@pytest.mark.parametrize("reason", UNREPLAYABLE)
def test_a_step_that_cant_be_replayed_runs_as_it_is_and_the_report_says_why(reason):
    plain, inputs = language_model("llama", FP32, num_hidden_layers=1), prompt(1)
    mlp = mlp_of(plain)
    mlp.__class__, mlp.calls = type("Odd", (type(mlp),), {"forward": UNREPLAYABLE[reason]}), 0
    mlp.register_buffer("total", torch.zeros((), device=DEVICE))
    report, found = fc.patch(model := copy.deepcopy(plain)), []
    for each in (model, plain):
        torch.manual_seed(1)
        found.append(
            [each.generate(**inputs, max_new_tokens=3, **WHOLE).logits, mlp_of(each).calls, mlp_of(each).total]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert not report.replayed and reason in str(report)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
)
def test_other_ways_to_generate_run_as_before(options, reason):
    (model, report), inputs = patched(), prompt()
    same(model, report, inputs, new=2, replays=0, **options)
    assert reason in str(report)
    same(model, report, inputs, new=2)


def test_an_exception_in_a_streamer_leaves_the_model_and_the_callers_cache_usable():
    (model, report), inputs = patched(), prompt(1)
    found = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for cache, run in zip(found, (model.generate, lambda **kwargs: eager(model.generate, **kwargs))):
        with pytest.raises(KeyError):
            run(**inputs, max_new_tokens=9, streamer=Collecting(fails_at=3), past_key_values=cache)
    torch.testing.assert_close(*map(cached, found), rtol=1e-4, atol=1e-5)
    same(model, report, inputs)


def test_running_out_of_memory_in_a_capture(monkeypatch):
    (model, report), inputs, capture = patched(), prompt(1, 14), graphs.Graphs.capture
    same(model, report, prompt(1, 3), new=2)

    def failing(self, function):
        runs = []

        def step():
            if runs.append(1) or len(runs) > (DEVICE == "cuda"):
                raise torch.OutOfMemoryError
            return function()

        return capture(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(graphs.Graphs, "capture", failing)
        same(model, report, inputs, replays=0)
    assert "no memory" in str(report)
    same(model, report, inputs)


def test_a_recording_that_runs_out_of_memory_frees_it_for_the_ordinary_path(monkeypatch):
    (model, report), buffers = patched(), []

    def failing(graph):
        buffers.append(weakref.ref(steps_of(model)._memory.untyped_storage()))
        gc.collect()  # What survives is old, and only another full collection would free it.
        raise torch.OutOfMemoryError

    def is_freed(ids, scores):
        assert ids.shape[1] <= 6 or buffers[0]() is None
        return torch.zeros(len(ids), dtype=torch.bool, device=DEVICE)

    monkeypatch.setattr(steps.attention, "replace_attention", failing)
    same(model, report, prompt(), replays=0, stopping_criteria=[is_freed])


def test_a_recording_keeps_only_one_layers_repeated_keys(monkeypatch):
    (model, report), storages, replace = patched(num_hidden_layers=3), [], steps.attention.replace_attention

    def counting(graph):
        calls = graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
        storages.extend(x.meta["example_value"].untyped_storage() for call in calls for x in call.args[1:3])
        replace(graph)

    monkeypatch.setattr(recording, "LARGE_BYTES", 4096)
    monkeypatch.setattr(steps.attention, "replace_attention", counting)
    same(model, report, prompt())
    assert len(storages) == 6 and len(set(storages)) == 1


def test_a_second_thread_takes_the_ordinary_path_meanwhile():
    (model, report), inputs, found = patched(), prompt(1), []

    def meanwhile(ids, scores):
        if ids.shape[1] == 7:
            thread = threading.Thread(target=lambda: found.append(model.generate(**inputs, max_new_tokens=4)))
            thread.start(), thread.join()
        return scores

    found.append(model.generate(**inputs, max_new_tokens=4, logits_processor=[meanwhile]))
    assert found[0].tolist() == found[1].tolist() == eager(model.generate, **inputs, max_new_tokens=4).tolist()
    assert report.replayed == 3 and "another call" in str(report)


@needs_gpu
def test_two_threads_sample_at_once():
    (model, report), errors = patched(), []

    def work(batch):
        try:
            for length in (4, 20, 40):
                model.generate(**prompt(batch, length), max_new_tokens=20, do_sample=True)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(batch,)) for batch in (1, 2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not errors and report.replayed


def test_inference_mode_copies_and_unpatching():
    (model, report), inputs = patched(), prompt(1)
    with torch.inference_mode():
        same(model, report, inputs, new=2)
    same(model, report, inputs, new=2)
    copy.deepcopy(model).generate(**inputs, max_new_tokens=2)
    memory = weakref.ref(steps_of(model)._memory)
    fc.unpatch(model)
    model.generate(**inputs, max_new_tokens=2)
    assert report.replayed == 2 and memory() is None


@pytest.mark.parametrize("holds_itself", [False, True])
def test_a_dropped_model_is_freed(holds_itself):
    model, _ = patched()
    if holds_itself:
        model.forward = model.forward
    model.generate(**prompt(1), max_new_tokens=2)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_vision_language_model():
    text = DECODER | {"num_hidden_layers": 1, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    tokens = {"image_token_id": 90, "video_token_id": 91, "vision_start_token_id": 92, "vision_end_token_id": 93}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": 2}, vision_config=vision, **tokens
    )
    model = ready(transformers.Qwen2VLForConditionalGeneration(config), FP32)
    report, ids = fc.patch(model), torch.tensor([[5, 92, 90, 90, 90, 90, 93, 7]], device=DEVICE)
    for grid in ([1, 4, 4], [1, 2, 8]):
        image = {"pixel_values": randn(16, 12, dtype=FP32), "image_grid_thw": torch.tensor([grid], device=DEVICE)}
        same(model, report, {"input_ids": ids, "mm_token_type_ids": (ids == 90).int(), **image})


def test_whisper():
    sizes = {
        f"{part}_{name}": n
        for part in ("encoder", "decoder")
        for name, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 64)]
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=96,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    model = ready(transformers.WhisperForConditionalGeneration(config), FP32)
    report = fc.patch(model)
    for _ in range(2):
        options = {
            "input_features": randn(2, 8, 20, dtype=FP32) * 9,
            "max_new_tokens": 4,
            "output_scores": True,
            "return_dict_in_generate": True,
        }
        torch.testing.assert_close(
            model.generate(**options).scores, eager(model.generate, **options).scores, rtol=1e-4, atol=1e-5
        )
    assert report.replayed == 6, report


def test_a_mixture_of_experts():
    model, report = patched(
        "qwen3_moe",
        **DECODER | {"num_hidden_layers": 1},
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        experts_implementation="batched_mm",
    )
    same(model, report, prompt())


def test_if_transformers_moves_its_loop_the_blocks_are_still_fused(monkeypatch):
    monkeypatch.setattr(fc.internals, "moved", [])
    monkeypatch.setattr(loop, "install", loop.install.__wrapped__)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="has moved or changed"):
        patch.delattr(transformers.GenerationMixin, "_sample")
        model, report = patched()
    same(model, report, prompt(), new=2, replays=0)
    assert report.fused


def test_a_window_that_is_counted_back_from_the_end_of_the_keys():
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_layers": 2, "num_heads": 2, "max_position_embeddings": 64}
    config = transformers.GPTNeoConfig(attention_types=[[["global", "local"], 1]], window_size=16, **sizes)
    model = ready(transformers.GPTNeoForCausalLM(config), FP32)
    report = fc.patch(model)
    same(model, report, prompt(1), eos_token_id=None)
    same(model, report, prompt(1, 15), replays=0, eos_token_id=None)
    assert "its window of attention" in str(report)


def test_a_window_that_only_the_cache_keeps():
    model, report = patched(sliding_window=8)
    same(model, report, prompt(1), new=6, replays=0)
    assert "its window of attention" in str(report)


def test_a_step_that_reads_the_length_of_its_keys():
    model, report = patched()

    def attention(module, query, key, *args, **kwargs):
        return sdpa(module, query * key.shape[2], key, *args, **kwargs)

    sdpa = transformers.AttentionInterface()["sdpa"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attention)
        for _ in range(2):
            same(model, report, prompt(1), replays=0)
    assert report.not_replayed == {"its step gives another result from a graph with a static cache": 2}


def test_no_step_starts_past_a_table_of_positions():
    model, report = patched("gpt2", n_positions=10)
    same(model, report, prompt(1, 8), new=50, stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 10])


def test_without_memory_for_a_copy_the_cache_keeps_the_buffer(monkeypatch):
    def failing(cache):
        raise torch.OutOfMemoryError

    model, report = patched()
    monkeypatch.setattr(caches, "own_contents", failing)
    ours, theirs = same(model, report, prompt(1))
    same(model, report, prompt(1))
    torch.testing.assert_close(cached(ours.past_key_values), cached(theirs.past_key_values), rtol=1e-4, atol=1e-5)


class Slotted:
    __slots__ = ("gain",)


HOLDERS = {
    "array": (lambda: np.ones(1), lambda held: held[0], lambda held: held.fill(9)),
    "deque": (lambda: collections.deque([1.0], 1), lambda held: held[0], lambda held: held.append(9.0)),
    "slots": (Slotted, lambda held: getattr(held, "gain", 1.0), lambda held: setattr(held, "gain", 9.0)),
    "context": (lambda: contextvars.ContextVar("gain"), lambda held: held.get(1.0), lambda held: held.set(9.0)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_state_that_is_in_no_dict_or_list(name):
    (model, report), inputs, (make, read, change) = patched(), prompt(1), HOLDERS[name]
    mlp = mlp_of(model)
    mlp.held, mlp.forward = make(), (lambda self, x: x * read(self.held)).__get__(mlp)
    same(model, report, inputs, new=2)
    change(mlp.held)
    same(model, report, inputs, new=2)


def test_a_logits_processor_may_read_copy_and_change_the_callers_cache():
    (model, report), inputs, found = patched(), prompt(1), []
    for run in (model.generate, lambda **kwargs: eager(model.generate, **kwargs)):
        cache, seen = transformers.DynamicCache(config=model.config), []

        def meddle(ids, scores, cache=cache, seen=seen):
            if ids.shape[1] == 7:
                seen.append(cached(copy.deepcopy(cache)))
            if ids.shape[1] == 8:
                cache.layers[0].values = cache.layers[0].values * 9
            return scores

        logits = run(**inputs, max_new_tokens=6, past_key_values=cache, logits_processor=[meddle], **WHOLE).logits
        found.append([logits, seen, cached(cache)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert report.replayed == 5


def test_a_request_moves_its_cache_once_and_a_new_batch_size_traces_nothing(monkeypatch, log):
    (model, report), loads, load = patched(), [], caches.StaticCopy.load
    monkeypatch.setattr(caches.StaticCopy, "load", lambda *args: loads.append(load(*args)))
    for length in (5, 6):
        model.generate(**prompt(2, length), max_new_tokens=4, return_dict_in_generate=True)
    model.generate(**prompt(3), max_new_tokens=1)
    log.clear()
    model.generate(**prompt(3), max_new_tokens=4)
    assert len(loads) == 3 and report.replayed == 9 and [line.split()[0] for line in log] == ["recording"]
