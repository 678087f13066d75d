"""Models that torchao has quantised: the same numbers, with the quantisation in the chains."""

import copy

import peft
import pytest
import torch
from models import language_model, tokens
from support import DEVICE, eager, randn
from torchao import quantization as ao

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

SCHEMES = {
    "fp8 by row": lambda **rest: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), **rest),
    "fp8 by tensor": lambda **rest: ao.Float8DynamicActivationFloat8WeightConfig(activation_value_ub=2.0, **rest),
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "fp8 weights": ao.Float8WeightOnlyConfig,
    "int8 weights": ao.Int8WeightOnlyConfig,
}


@pytest.fixture
def quantized(monkeypatch):
    if DEVICE == "cpu":  # PyTorch has the scaled product there too.
        monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)

    def make(scheme):
        model = language_model("llama", num_hidden_layers=1, attention_bias=True)
        ao.quantize_(model, SCHEMES.get(scheme, scheme)(set_inductor_config=False))
        return model

    return make


def count(report, operation):
    return sum(entry.operations.split().count(operation) * runs for entry, runs in report.fused.items())


def assert_near(ours, theirs):
    """A last bit in a norm can tip a value over to the next code."""
    assert (ours.float() - theirs).norm() < 0.01 * theirs.float().norm()


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_each_activation_is_quantised_once_in_the_chain_that_makes_it(quantized, scheme):
    model, calls = quantized(scheme), [tokens(2, 10), tokens(3, 4)]
    expected, report = [model(**inputs).logits for inputs in calls], fc.patch(model)
    assert_near(model(**calls[0]).logits, expected[0])
    assert count(report, "amax") == (0 if "weights" in scheme else 5), report  # The head's is the fifth.
    assert not any("scheme" in entry.reason for entry in report.unfused), report
    assert_near(model(**calls[1]).logits, expected[1])


@pytest.mark.parametrize(("scheme", "batch"), [*((scheme, 1) for scheme in SCHEMES), ("fp8 by row", 3)])
def test_generate_reads_the_quantised_weights_directly(kernels, quantized, scheme, batch):
    model, inputs = quantized(scheme), tokens(batch)
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "sequence_bias": [[[7], 1e4]],
    }
    expected, report = model.generate(**inputs, **options).logits, fc.patch(model)
    assert_near(torch.stack(model.generate(**inputs, **options).logits), torch.stack(expected))
    assert report.replayed and not report.not_replayed, report
    thin = [kernel for kernel in kernels if any(section.dots for section in kernel.tilings)]
    assert thin and all(any(p.type in ("*u8", "*i8") for p in kernel.parameters) for kernel in thin)


@pytest.mark.parametrize("scheme", ["fp8 by row", "int8"])
@torch.no_grad()
def test_open_sizes_and_a_transposed_input(quantized, scheme):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = quantized(scheme).lm_head

        def forward(self, x):
            return self.inner(x.mT.sin())

    model = Layer()
    report = fc.patch(model)
    for shape in [(1, 64, 20), (1, 64, 21), (1, 64, 30), (1, 64, 5), (2, 64, 1), (3, 64, 1), (40, 64, 1)]:
        x = randn(*shape)
        assert_near(model(x), eager(model, x))
    assert len(report.records) == 4 and "linear_in_fp32" not in report.records[-1].entries[0].operations, report


@torch.no_grad()
def test_a_layer_before_the_blocks_is_fused_too(quantized):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            inner = quantized("fp8 by row").model.layers[0]
            self.embed, self.blocks = inner.self_attn.q_proj, torch.nn.ModuleList([inner.mlp])

        def forward(self, x):
            return self.blocks[0](self.embed(x))

    model, x = Model(), randn(20, 64)
    report = fc.patch(model)
    assert_near(model(x), eager(model, x))
    assert count(report, "amax") == 3, report


@torch.no_grad()
def test_lora_on_top(quantized):
    model, inputs = quantized("fp8 by row"), tokens(2, 10)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    expected, report = model(**inputs).logits, fc.patch(model)
    assert_near(model(**inputs).logits, expected)
    assert count(report, "amax") == 5, report


@torch.no_grad()
def test_another_scheme_is_right_and_reported(quantized):
    asymmetric = {"act_mapping_type": ao.MappingType.ASYMMETRIC}
    model, inputs = quantized(lambda **rest: ao.Int8DynamicActivationInt8WeightConfig(**asymmetric, **rest)), tokens()
    expected, report = copy.deepcopy(model)(**inputs).logits, fc.patch(model)
    assert_near(model(**inputs).logits, expected)
    assert "its weight is a Int8Tensor, in a scheme that isn't fused" in repr(report)
