"""What users do with a patched model, and the manners of `fc.patch`."""

import copy
import gc
import io
import weakref

import accelerate
import diffusers
import peft
import pytest
import torch
from models import Block, build, language_model, residual, rows, tokens
from support import DEVICE, FP32, compiled, randn
from torch import nn

import fusechain as fc
from fusechain.kernel.launch import driver


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def twins(kind="llama", **changes):
    """An fp32 model, a patched copy, and the copy's report."""
    model = language_model(kind, FP32, **changes)
    patched = copy.deepcopy(model)
    return model, patched, fc.patch(patched)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_without_replay_needs_no_capture_for_each_layer_or_length(kernels, cache):
    model, patched, report = twins("qwen3", num_hidden_layers=4)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    patched.register_forward_hook(lambda *_: None)
    captures = []
    for length in (3, 4, 6):
        prompt = tokens(2, length)
        ours, theirs = (each.generate(**prompt, **options) for each in (patched, model))
        assert torch.equal(ours.sequences, theirs.sequences)
        close(ours.logits, theirs.logits)
        captures.append(len(report.records))
    assert captures[1] == captures[2] <= 20
    # A layer's two chains have three launches beside their products: two norms, and RoPE with the cache's write.
    rows, chains = [x for x in kernels if not any(section.dots for section in x.tilings)], report.fused.total()
    assert report.launches_after < 0.2 * report.launches_before and len(rows) / 1.5 <= chains <= len(kernels)


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_gradient_checkpointing_and_lora(kernels, reentrant):
    def train(is_patched):
        model = language_model("llama", FP32, attention_dropout=0.1).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        report = is_patched and fc.patch(model)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        model, ids, losses = peft.get_peft_model(model, lora), tokens()["input_ids"], []
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
        with torch.no_grad():
            return torch.stack(losses), model.merge_and_unload().eval()(ids).logits, report

    *theirs, _ = train(False)
    *ours, report = train(True)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert any("backward" in kernel.name for kernel in kernels) and report.launches_after < report.launches_before / 2


def test_a_diffusers_pipeline(kernels):
    transformer, _ = build("wan", FP32)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer)
    prompts = {name: randn(1, 5, 32, dtype=FP32) for name in ("prompt_embeds", "negative_prompt_embeds")}

    def video():
        sizes = {"height": 32, "width": 16, "num_frames": 5, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompts, **sizes, generator=torch.Generator().manual_seed(0)).frames

    expected = video()
    with pytest.raises(TypeError, match="such as a pipeline's transformer, but got a WanPipeline"):
        fc.patch(pipeline)
    fc.patch(pipeline.transformer)
    torch.testing.assert_close(video(), expected, rtol=1e-3, atol=1e-4)
    assert kernels


@pytest.mark.filterwarnings("ignore:fusechain has fused nothing")
@pytest.mark.parametrize("runs_first", [False, True])
def test_accelerates_offload(kernels, runs_first):
    (model, patched, _), ids = twins(), tokens()
    with torch.no_grad():
        if runs_first:
            patched(**ids)
        accelerate.cpu_offload(patched, torch.device(DEVICE))
        assert patched.model.norm.weight.is_meta
        for _ in range(2):
            close(patched(**ids).logits, model(**ids).logits)


def test_hidden_states_and_attentions(kernels):
    (model, patched, report), ids = twins(), tokens()
    for each in (model, patched):
        each.set_attn_implementation("eager")
    with torch.no_grad():
        for options in ({}, {"output_hidden_states": True, "output_attentions": True}):
            runs = report.fused.total()
            ours, theirs = (each(**ids, **options, use_cache=False) for each in (patched, model))
            close(ours.to_tuple(), theirs.to_tuple())
            assert report.fused.total() - runs >= 8
    assert len(ours.hidden_states) == 3 and len(ours.attentions) == 2


def test_hooks_added_later_fire_and_leave_no_trace(kernels):
    (model, patched, report), ids = twins(), tokens()

    def chains():
        before = report.fused.copy()
        patched(**ids, use_cache=False)
        return report.fused - before

    def hooked(each):
        seen, layer = [], each.model.layers[1]
        handles = [
            layer.register_forward_pre_hook(lambda module, args: seen.append(args[0])),
            layer.post_attention_layernorm.register_forward_hook(lambda module, args, y: seen.append(y) or y * 2),
            layer.mlp.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0])),
        ]
        for _ in range(3):
            each(**ids, use_cache=False).logits.square().sum().backward()
        for handle in handles:
            handle.remove()
        return seen

    plain = chains()
    seen = hooked(patched)
    close(seen, hooked(model))
    assert len(seen) == 9 and len(report.records) < 12
    assert chains() == plain


def test_only_that_instance_changes(kernels, tmp_path):
    model, ids = language_model("llama", FP32), tokens()
    other, state, parameters = copy.deepcopy(model), copy.deepcopy(model.state_dict()), list(model.parameters())
    attributes = [set(vars(module)) for module in model.modules()]
    settings = [config.get_config_copy() for config in (torch._dynamo.config, torch.compiler.config)]
    report = fc.patch(model)
    assert fc.patch(model) is report and "nothing is captured yet" in str(report)
    logits = model(**ids).logits
    assert [config.get_config_copy() for config in (torch._dynamo.config, torch.compiler.config)] == settings
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    launches, pickled = len(kernels), io.BytesIO()
    model.save_pretrained(tmp_path)
    torch.save(model.model.layers[0].mlp, pickled)
    for each in (other, copy.deepcopy(model), type(model).from_pretrained(tmp_path).to(DEVICE)):
        close(each(**ids).logits, logits)
    fc.unpatch(model)
    assert torch.equal(model(**ids).logits, other(**ids).logits)
    assert len(kernels) == launches > 0 and [set(vars(module)) for module in model.modules()] == attributes


def test_unpatching_others_doesnt_use_up_a_models_captures(kernels, monkeypatch):
    monkeypatch.setattr("fusechain.patching.capture.CAPTURES", 2)
    model = Block(residual)
    report = fc.patch(model)
    for _ in range(4):
        model(rows())
        fc.verify(Block(residual), rows())
    assert report.fused.total() == 4 and not report.uncaptured


def test_new_weights_are_seen_and_a_deleted_model_is_freed(kernels):
    model, x = Block(residual), rows()
    fc.patch(model)
    model(x)
    model.norm.weight.data.mul_(2)
    close(model(x), residual(model, x))
    model.norm = nn.RMSNorm(32, device=DEVICE)
    close(model(x), residual(model, x))
    assert len(kernels) == 3
    weight = weakref.ref(model.linear.weight)
    del model
    gc.collect()
    assert weight() is None


def test_the_report_says_what_was_left_and_why(kernels):
    model = Block(lambda self, x: residual(self, x).cumsum(-1).mean(1))
    report = fc.patch(model)
    model(rows(2, 20))
    assert (report.launches_before, report.launches_after) == (4, 3)
    assert [(entry.operations, entry.where[:9]) for entry in report.fused] == [("add layer_norm", "models.py")]
    assert "cumsum" in str(report) and "it reduces a long axis other than the last" in str(report)


def test_a_constant_made_in_a_block_costs_no_capture(kernels):
    model = Block(lambda self, x: (residual(self, x), (torch.tensor(16.0) * 3).sqrt()))
    report = fc.patch(model)
    model(rows())
    assert len(kernels) == 1 and not report.uncaptured


def test_the_report_names_pytorchs_own_module_that_a_hook_keeps_out(kernels):
    model = nn.Sequential(nn.LayerNorm(32), nn.GELU()).to(DEVICE)
    report = fc.patch(model)
    model(rows())
    model.register_forward_hook(lambda module, args, y: y * 0)
    assert not model(rows()).any() and "has a hook" in report.uncaptured["Sequential"] and len(kernels) == 1


def test_fusing_nothing_warns():
    model = Block(lambda self, x: self.linear(x).cumsum(-1))
    fc.patch(model)
    with pytest.warns(UserWarning, match="(?s)fused nothing.*cumsum"):
        model(rows())


def test_on_a_cpu_the_report_shows_what_a_gpu_would_fuse():
    model, x = Block(residual).cpu(), rows().cpu()
    report = fc.patch(model)
    assert torch.equal(model(x), residual(model, x))
    assert "a GPU would fuse" in str(report) and "add layer_norm" in str(report)


def test_the_backend_takes_a_whole_model_with_changing_sizes(kernels):
    model = language_model("llama", FP32)
    ours = torch.compile(model, backend="fusechain", fullgraph=True, dynamic=True)
    with torch.no_grad():
        for ids in (tokens(2, 5), tokens(3, 6)):
            kernels.clear()
            close(ours(**ids, use_cache=False).logits, model(**ids, use_cache=False).logits)
            # Each block's last add joins the next norm.
            assert sum(kernel.name.startswith("add_") for kernel in kernels) == 4
    assert "add pow mean" in str(fc.report())


def test_a_patched_model_can_still_be_compiled_exported_and_transformed(kernels):
    model, x = Block(residual), rows()
    expected = model(x)
    fc.patch(model)
    close(model(x), expected)
    close(torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)(x), expected)
    close(torch.export.export(model, (x,)).module()(x), expected)
    close(torch.func.vmap(model)(x), expected)
    with torch.inference_mode():
        close(model(x), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(model(x), residual(model, x))


def test_a_bad_call_raises_pytorchs_error_and_costs_nothing(kernels):
    model = Block(residual)
    report = fc.patch(model)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(randn(2, 7, dtype=FP32))
    model(rows())
    assert len(kernels) == 1 and not report.uncaptured


@pytest.mark.parametrize(("nodes", "captures", "reason"), [(30, 1, "over 30 operations"), (1000, 2, "a long loop")])
def test_a_loop_over_tokens_isnt_captured_for_each_length(kernels, monkeypatch, nodes, captures, reason):
    def scan(self, x):
        state = x[:, 0]
        for token in x.unbind(1):
            state = state * 0.5 + token
        return residual(self, state)

    monkeypatch.setattr("fusechain.patching.capture.NODES", nodes)
    model = Block(scan)
    report = fc.patch(model)
    for length in range(40, 45):
        x = rows(2, length)
        close(model(x), scan(model, x))
    assert len(report.records) == captures and report.fused.total() == len(kernels) >= 5 and reason in str(report)


def test_what_only_inductor_runs_well_isnt_captured(kernels):
    def chooses(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    model, x = Block(chooses), rows()
    report = fc.patch(model)
    close(model(x), chooses(model, x))
    assert "it uses cond" in str(report)


def test_a_width_that_keeps_changing_stops_compiling(kernels):
    model = Block(lambda self, x: x.exp() * x.amax(-1, keepdim=True))
    report = fc.patch(model)
    for width in range(3, 20):
        x = randn(2, width, dtype=FP32)
        close(model(x), x.exp() * x.amax(-1, keepdim=True))
    assert len(compiled(kernels)) == 9 and "each would compile anew" in str(report)


def test_verify_of_a_part_leaves_it_patched(kernels):
    model = nn.Sequential(Block(residual), Block(residual))
    report = fc.patch(model)
    assert fc.verify(model[0], rows())
    model(rows())
    assert report.fused.total() == 2


def test_verify_takes_a_cache_with_a_history(kernels):
    model = language_model("llama", FP32)
    cache = model(**tokens()).past_key_values
    assert fc.verify(model, **tokens(2, 1), past_key_values=cache) and cache.get_seq_length() == 5


@pytest.mark.parametrize("is_training", [False, True])
def test_after_prewarm_a_request_captures_and_compiles_nothing(kernels, monkeypatch, is_training):
    model, loaded, load = language_model("qwen3", FP32).train(is_training), set(), driver.load
    monkeypatch.setattr(driver, "load", lambda kernel, *rest: loaded.add(kernel.key) or load(kernel, *rest))
    with torch.set_grad_enabled(is_training):
        fc.prewarm(model, **tokens(2, 3), use_cache=False)
        report, known = fc.patch(model), set(loaded)
        captures = len(report.records)
        logits = model(**tokens(3, 7), use_cache=False).logits
        if is_training:
            assert all(parameter.grad is None for parameter in model.parameters())
            logits.square().sum().backward()
    assert len(report.records) == captures and loaded == known


def test_prewarm_leaves_buffers_and_random_numbers_alone(kernels):
    model = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(), nn.LayerNorm(32), nn.GELU()).to(DEVICE)
    x, state = rows(4), copy.deepcopy(model.state_dict())
    torch.manual_seed(2)
    fc.prewarm(model, x)
    drawn = torch.rand(3, device=DEVICE)
    torch.manual_seed(2)
    assert kernels and torch.equal(drawn, torch.rand(3, device=DEVICE))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
