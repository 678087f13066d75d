"""Real architectures under `fc.patch`: their chains are found, and their numbers stay."""

import copy

import pytest
import torch
from models import DECODER, EXPERTS, LANGUAGE, OTHERS, SIZES, build, language_model, ready, tokens
from support import BF16, FP32, assert_accurate, compiled, randn
from transformers import AutoConfig, AutoModel

import fusechain as fc
from fusechain.graph.tree import map_leaves

# The most row launches that may remain of eager PyTorch's.
SHARE = {"qwen3_next": 0.8, "gpt_oss": 0.55, "gpt2": 0.34, "bert": 0.7, "flux": 0.35, "ltx": 0.35}


def widened(inputs):
    return map_leaves(lambda x: x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x, inputs)


def check_model(model, inputs, kernels):
    """Patched, the model is as close to fp32 as it is in eager PyTorch, and each chain agrees with its original."""
    with torch.no_grad():
        expected, exact = model(**inputs)[0], copy.deepcopy(model).float()(**widened(inputs))[0]
        report = fc.patch(model)
        assert_accurate(model(**inputs)[0], expected, exact)
    assert len(kernels) == report.fused.total() > 0, report
    verification = fc.verify(model, **inputs)
    assert verification and verification.ran_kernel, verification
    return report


@pytest.mark.parametrize("kind", [*LANGUAGE, *OTHERS])
def test_a_model_is_fused_and_keeps_its_numbers(kernels, kind):
    model, inputs = build(kind)
    report = check_model(model, inputs(), kernels)
    assert report.launches_after <= SHARE.get(kind, 0.3) * report.launches_before, report


FURTHER = {
    "mistral": DECODER,
    "phi3": {**DECODER, "bos_token_id": 1, "eos_token_id": 2},
    "gemma2": DECODER,
    "olmo2": {**DECODER, "eos_token_id": 2},
    "cohere": {**DECODER, "bos_token_id": 1, "eos_token_id": 2},
    "gptj": {**SIZES, "rotary_dim": 8, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": {**SIZES, "intermediate_size": 128},
    "falcon": SIZES,
    "bloom": SIZES,
    "mixtral": {**DECODER, **EXPERTS, "num_local_experts": 4},
}


@pytest.mark.parametrize("kind", FURTHER)
def test_further_language_models(kernels, kind):
    check_model(language_model(kind, **FURTHER[kind]), tokens(), kernels)


@pytest.mark.parametrize("kind", ["t5", "dinov2", "convnext"])
def test_further_kinds_of_model(kernels, kind):
    sizes, inputs = {
        "t5": ({"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 96}, None),
        "dinov2": ({**SIZES, "image_size": 16, "patch_size": 8}, randn(2, 3, 16, 16)),
        "convnext": ({"num_stages": 2, "hidden_sizes": [16, 32], "depths": [2, 2]}, randn(2, 3, 16, 16)),
    }[kind]
    model = ready(AutoModel.from_config(AutoConfig.for_model(kind, **sizes)), BF16)
    given = tokens() | {"decoder_input_ids": tokens()["input_ids"]} if inputs is None else {"pixel_values": inputs}
    check_model(model, given, kernels)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "wan", "flux", "qwen_image", "magi"])
def test_gradients_are_as_accurate_as_eager_pytorchs(kernels, kind):
    model, inputs = build(kind)
    given = inputs()

    def gradients(model, given):
        y = model(**given)[0]
        weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.device)
        found = torch.autograd.grad((y * weights).sum(), list(model.parameters()), materialize_grads=True)
        return torch.cat([gradient.float().flatten() for gradient in found])

    expected, exact = gradients(model, given), gradients(copy.deepcopy(model).float(), widened(given))
    report = fc.patch(model)
    assert_accurate(gradients(model, given), expected, exact)
    assert sum("backward" in kernel.name for kernel in kernels) >= report.fused.total() // 2 > 0
    assert report.launches_after <= 0.45 * report.launches_before, report


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "wan", "magi"])
def test_new_sizes_capture_and_compile_nothing(kernels, kind):
    model, inputs = build(kind, FP32)
    report = fc.patch(model)
    with torch.no_grad():
        for batch, length in [(2, 6), (3, 7)]:
            model(**inputs(batch, length, FP32))
        captures, known, runs = len(report.records), compiled(kernels), report.fused.total()
        for batch, length in [(5, 9), (2, 11)]:
            given = inputs(batch, length, FP32)
            with fc.unfused():
                expected = model(**given)[0]
            torch.testing.assert_close(model(**given)[0], expected, rtol=1e-4, atol=1e-4)
    assert (len(report.records), compiled(kernels)) == (captures, known)
    assert report.fused.total() >= 1.8 * runs and not any(record.declined for record in report.records), report
