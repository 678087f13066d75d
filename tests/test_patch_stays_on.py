"""A patched model stays fused in the set-ups that users have."""

import contextvars
import copy

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import Block, build, language_model, ready, rows, tokens, wan_inputs
from support import BF16, DEVICE, E4M3, FP32, randn
from test_patch import close, twins
from torch import nn

import fusechain as fc
from fusechain.patching.watching import WATCHER

pytestmark = pytest.mark.usefixtures("kernels")


def chains(report, call):
    """How often each chain runs in a call, by its operations. Only some kinds of attention need a copy after them."""
    before = report.fused
    call()
    found = {}
    for entry, count in (report.fused - before).items():
        found[entry.operations] = found.get(entry.operations, 0) + count
    found.pop("contiguous", None)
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
    # The blocks' chains run twice, and the last norm and the loss once.
    assert len(plain) == 5 and checkpointed.keys() == plain.keys()
    assert sum(checkpointed.values()) == 2 * sum(plain.values()) - 2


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
    assert found[0] == found[1] == found[2] and len(found[0]) == 4 + is_training  # The loss.


def split_rope(self, x):
    """As LTX-2 writes it."""
    halves = F.rms_norm(self.linear(x), [32]).unflatten(-1, (2, -1))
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


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
@torch.no_grad()
def test_a_kv_cache_doesnt_cut_a_block(kind):
    model, patched, report = twins(kind)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for length in (5, 3, 1, 1):
        ids, runs = tokens(2, length), sum(record.runs for record in report.records)
        close(*(each(**ids, past_key_values=cache).logits for each, cache in zip((patched, model), caches)))
        assert sum(record.runs for record in report.records) - runs <= 3  # Two blocks, and the last norm.
        close(*([(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers] for cache in caches))
    assert type(caches[0].layers) is list


@torch.no_grad()
def test_a_block_that_reads_other_layers_of_the_cache():
    model, patched, report = twins(num_hidden_layers=3)

    def forward(self, hidden_states, **kwargs):
        y, _ = type(self).forward(self, hidden_states, **kwargs)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        lengths = sum(layer.get_seq_length() for layer in cache.layers)
        return y * lengths + cache.layers[0].keys.sum() + cache.layers[-1].get_seq_length(), None

    for each in (model, patched):
        for block in each.model.layers:
            block.self_attn.forward = forward.__get__(block.self_attn)
    for ids in (tokens(), tokens()):
        close(patched(**ids).logits, model(**ids).logits)
    assert report.fused


def test_trainer_with_lora_and_checkpointing(tmp_path, log):
    data = [{"input_ids": list(range(3, 7 + n % 4))} for n in range(11)]

    def collate(samples):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}

    def train(prepare):
        model = language_model("qwen3", FP32, num_hidden_layers=2, use_cache=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
        sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "num_train_epochs": 1}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
        options = transformers.TrainingArguments(tmp_path, learning_rate=0.01, logging_steps=1, **sizes, **quiet)
        model.gradient_checkpointing_enable()
        report = prepare(model)
        trainer = transformers.Trainer(model, options, collate, data, data[:5])
        trainer.train()
        return [step["loss"] for step in trainer.state.log_history[:-1]], trainer.evaluate()["eval_loss"], report

    def prepare(model):
        batch = {name: x.to(DEVICE) for name, x in collate(data[:3]).items()}
        batch["num_items_in_batch"] = torch.tensor(1, device=DEVICE)  # Trainer passes it.
        fc.prewarm(model.train(), **batch)
        with torch.no_grad():
            fc.prewarm(model.eval(), **batch)
        log.clear()
        return fc.report(model)

    *theirs, _ = train(lambda model: None)
    *ours, report = train(prepare)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert not any(line.startswith("capturing") for line in log), log
    assert not report.unfused_blocks and any("silu" in entry.operations for entry in report.fused)


def test_a_pipeline_with_offload_a_cache_and_a_changing_lora():
    def pipeline():
        transformer, _ = build("wan", FP32)
        transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False), "style")
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        made = diffusers.WanPipeline(None, None, None, scheduler, transformer=transformer)
        made.set_progress_bar_config(disable=True)
        group_offload(transformer)
        transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
        return made

    plain, patched, text, counts = pipeline(), pipeline(), randn(1, 5, 32, dtype=FP32), []
    report, options = fc.patch(patched.transformer), {"height": 32, "width": 32, "num_frames": 5, "guidance_scale": 1}
    for strength in (0.9, 0.6, 0.2):
        videos = []
        for each in (patched, plain):
            each.set_adapters("style", strength)
            generator = torch.Generator().manual_seed(0)
            videos += [
                each(prompt_embeds=text, num_inference_steps=3, output_type="latent", generator=generator, **options)
            ]
        close(videos[0].frames, videos[1].frames)
        counts.append(len(report.records))
    assert counts[1] == counts[2] and not report.unfused_blocks and report.fused_share > 0.5


@torch.no_grad()
def test_a_blocks_own_hook_sees_the_caches_list():
    (_, patched, _), seen = twins(), []

    def hook(module, args, kwargs, result):
        seen.extend(type(x.layers) for x in (*args, *kwargs.values()) if isinstance(x, transformers.Cache))

    patched.model.layers[0].register_forward_hook(hook, with_kwargs=True)
    patched(**tokens())
    assert seen == [list]


@torch.no_grad()
def test_a_table_of_position_biases_gives_attention_a_contiguous_mask():
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1}
    model = ready(transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)), BF16)
    exact, report, strides = copy.deepcopy(model).float(), fc.patch(patched := copy.deepcopy(model)), []

    def watch(name, chain, operands, options):
        strides.extend([chain(*operands)[0].stride(-1)] if "embedding" in name else [])

    for length in (16, 24):
        inputs = tokens(2, length) | {"attention_mask": (torch.arange(length) < 9).expand(2, -1).to(DEVICE)}
        ours, eager, truth = (each(**inputs).last_hidden_state.float() for each in (patched, model, exact))
        assert (ours - truth).norm() <= 1.25 * (eager - truth).norm()
        contextvars.copy_context().run(lambda inputs: (WATCHER.set(watch), patched(**inputs)), inputs)
    assert strides == [1, 1], report


@torch.no_grad()
def test_position_biases_within_an_autocast_region():
    class Attention(nn.Module):
        def forward(self, q, biases):
            with torch.autocast(DEVICE, BF16):
                y = nn.functional.scaled_dot_product_attention(q.float() * 2, q, q, biases.permute(2, 0, 1)[None] * 2)
            return y * 2 + 1

    inputs = randn(2, 4, 5, 8, dtype=BF16), randn(5, 5, 4, dtype=BF16)
    report = fc.patch(patched := Attention())
    torch.testing.assert_close(patched(*inputs), Attention()(*inputs))
    assert report.fused and not report.uncaptured
