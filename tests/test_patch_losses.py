"""The loss of a patched model that is called with labels, and its routers."""

import copy

import pytest
import torch
import transformers
from models import DECODER, EXPERTS, language_model, ready, tokens
from support import BF16, DEVICE, FP32, assert_accurate, assert_agrees, needs_gpu
from torch.utils.checkpoint import checkpoint

import fusechain as fc

KINDS = {
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {**DECODER, "final_logit_softcapping": 0.5},
    "qwen3_moe": {**DECODER, **EXPERTS, "num_experts": 8, "moe_intermediate_size": 32, "output_router_logits": True},
}


def batch(length=6):
    inputs = tokens(3, length)
    inputs["labels"] = inputs["input_ids"].where(inputs["input_ids"] > 20, -100)
    return inputs


def step(model, **inputs):
    model.zero_grad()
    output = model(**inputs, use_cache=False)
    (output.loss * 3).backward()
    return output, [output.loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def loss_entry(report):
    (entry,) = (entry for entry in report.fused + report.unfused if entry.where == "the loss")
    return entry


@pytest.mark.parametrize(("kind", "logits"), [("qwen3", True), *((kind, False) for kind in KINDS)])
def test_the_loss_is_fused(kernels, products, kind, logits):
    model, inputs = language_model(kind, FP32, **KINDS[kind]), batch()
    calls = [
        inputs,
        inputs | {"num_items_in_batch": torch.tensor(40, device=DEVICE)},
        inputs | {"num_items_in_batch": 7},
        inputs | {"labels": inputs["labels"] * 0 - 100, "num_items_in_batch": torch.tensor(0, device=DEVICE)},
    ]
    expected = [step(model, **call) for call in calls]
    report = fc.patch(model, logits=logits)
    for call, (output, theirs) in zip(calls, expected):
        found, ours = step(model, **call)
        assert_agrees(ours, theirs)
        assert type(found) is type(output) and (found.logits is None) != logits
    entry = loss_entry(report)
    assert not entry.reason and entry.operations.startswith("float" if logits else "linear"), report
    assert sum(products) == (0 if logits else 4 * 3 * 18)
    assert ("tanh" in entry.operations) == (kind == "gemma2")
    assert any("topk" in entry.operations and "softmax" in entry.operations for entry in report.fused) == (
        "moe" in kind
    )


def test_returned_logits_keep_their_gradient(kernels):
    model, inputs = language_model("qwen3", FP32), batch()

    def gradient():
        output = model(**inputs)
        return torch.autograd.grad(output.loss + output.logits.square().mean(), model.lm_head.weight)

    expected = gradient()
    fc.patch(model)
    assert_agrees(gradient(), expected)


def test_logits_go_only_where_there_are_labels_and_until_unpatch(kernels, products):
    model, inputs = language_model("qwen3"), batch()
    original = model.loss_function
    fc.patch(model, logits=False)
    with torch.no_grad():
        assert model(inputs["input_ids"]).logits.shape == (3, 6, 96)
        assert model(**inputs, return_dict=False)[1] is None
        fc.prewarm(model, **inputs)
        model.resize_token_embeddings(104, mean_resizing=False)
        assert model(**inputs).logits is None
        assert copy.deepcopy(model)(**inputs).logits is not None
    assert fc.verify(model, **inputs)
    with torch.no_grad():
        fc.unpatch(model)
        assert model(**inputs).logits.shape == (3, 6, 104) and model.loss_function is original


def test_a_model_with_a_loss_of_its_own_under_autocast(kernels, products):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = ready(
        transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=96, d_model=32, **sizes)), FP32
    )
    model.final_logits_bias.normal_()
    inputs = batch()

    def head_gradient():
        with torch.autocast(DEVICE, BF16):
            loss = model(**inputs).loss
        return torch.autograd.grad(loss, model.lm_head.weight)

    expected, exact = head_gradient(), torch.autograd.grad(model(**inputs).loss, model.lm_head.weight)
    report = fc.patch(model, logits=False)
    assert_accurate(head_gradient(), expected, exact)
    assert loss_entry(report).operations == "linear add view cross_entropy" and products


def changes_them_in_place(logits, labels, *args, **kwargs):
    before = logits.view(-1, 96) * 2
    logits[..., :3] = -5.0
    return (
        torch.nn.functional.cross_entropy(before + logits.flatten(0, 1), labels.flatten())
        + torch.logsumexp(logits, -1).mean()
    )


def test_other_uses_of_the_logits_get_the_real_ones(kernels):
    model, inputs = language_model("qwen3", FP32), batch()
    model.__class__ = type("Own", (type(model),), {"loss_function": staticmethod(changes_them_in_place)})
    _, expected = step(model, **inputs)
    report = fc.patch(model, logits=False)
    assert_agrees(step(model, **inputs)[1], expected)
    assert loss_entry(report).reason == "the model calls __setitem__ on the logits"

    seen = []
    model.lm_head.register_forward_hook(lambda head, args, output: seen.append(type(output)))
    assert model(**inputs).logits is not None and seen == [torch.Tensor]
    assert "the head has a hook" in repr(report)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.detach())
        return x.square().mean()

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


class Wrapper(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.inner, self.loss = language_model("qwen3", FP32, num_hidden_layers=1), loss

    def forward(self, input_ids, labels):
        return self.loss(self.inner.lm_head, self.inner.model(input_ids).last_hidden_state, labels)


def plain_loss(head, h, labels):
    return torch.nn.functional.cross_entropy((logits := head(h)).flatten(0, 1), labels.flatten()), {"logits": [logits]}


def test_a_stand_in_is_never_quietly_wrong(kernels):
    def run(loss):
        fc.patch(model := Wrapper(loss), logits=False)
        return model(**batch())

    assert run(plain_loss)[1] == {"logits": [None]}
    run(lambda *args: checkpoint(plain_loss, *args, use_reentrant=False))[0].backward()
    with pytest.raises(RuntimeError, match="can't give these logits a gradient"):
        run(lambda head, h, labels: Square.apply(head(h)))
    with torch.no_grad(), pytest.raises(RuntimeError, match="has changed since"):
        run(lambda head, h, labels: (head(h), h.zero_())[0].sum())

    model = language_model("qwen3", FP32, num_hidden_layers=1)
    model.loss_function = lambda logits, *args, **kwargs: Square.apply(logits)
    _, expected = step(model, **(inputs := batch()))
    fc.patch(model, logits=False)
    assert_agrees(step(model, **inputs)[1], expected)


def test_deepseeks_router_is_one_chain(kernels):
    sizes = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    shared = {key: value for key, value in DECODER.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    model = language_model("deepseek_v3", FP32, **shared, **EXPERTS, **sizes, **ranks, moe_intermediate_size=32)
    inputs = batch()
    _, expected = step(model, **inputs)
    report = fc.patch(model)
    assert_agrees(step(model, **inputs)[1], expected)
    (router,) = (entry.operations.split() for entry in report.fused if "sigmoid" in entry.operations)
    assert router.count("topk") == 3 and "gather" in router and router[-1] == "mul", report


@needs_gpu
def test_three_hundred_steps_without_logits_follow_eagers_loss():
    """Four of five tokens follow from the one before. Without a warm-up, eager's own curve hangs on its last bits."""
    ids = torch.randint(1000, (300, 16, 160), generator=torch.manual_seed(0))
    for place in range(1, 160):
        ids[..., place] = ((7 * ids[..., place - 1] + 1) % 1000).where(torch.rand(300, 16) < 0.8, ids[..., place])
    sizes = {"vocab_size": 151_936, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    plain = language_model("qwen3", FP32, **sizes).train()
    patched, twin = copy.deepcopy(plain), copy.deepcopy(plain)
    report, curves = fc.patch(patched, logits=False), []

    def backward(model, batch, *, autocast=True):
        model.zero_grad()
        with torch.autocast(DEVICE, BF16, enabled=autocast):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    for model in (plain, patched):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-4, fused=True), []
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 50, total_iters=49)
        for step, batch in enumerate((151 * ids).to(DEVICE)):
            loss, gradient = backward(model, batch)
            if model is patched and step % 10 == 0:  # On the same weights, no difference can have built up.
                twin.load_state_dict(patched.state_dict())
                assert_accurate(gradient, backward(twin, batch)[1], backward(twin, batch, autocast=False)[1])
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            warm_up.step()
            losses.append(loss)
        curves.append(torch.stack(losses).view(-1, 10).mean(1))
    assert any("cross_entropy" in entry.operations for entry in report.fused) and curves[0][-1] < curves[0][0] / 3
    torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0)
