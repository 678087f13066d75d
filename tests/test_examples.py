"""The examples run, and each checks itself against plain PyTorch."""

import runpy
from pathlib import Path

import pytest
from models import language_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The first four quantise the weights.
        (
            "fp8_decoder_layer",
            [*["quantize"] * 4, "add_rms_norm", "qk_norm_rope", "quantize", "add_rms_norm", "swiglu"],
        ),
        ("video_dit_block", ["modulate", "norm_and_rotate", "add_and_modulate", "bias_gelu", "add"]),
    ],
)
def test_an_example_runs_the_kernels_that_it_claims(name, expected, kernels, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert [kernel.name.removesuffix("_kernel") for kernel in kernels if "backward" not in kernel.name] == expected
    assert "is within" in capsys.readouterr().out


@pytest.fixture
def saved(tmp_path):
    words = Tokenizer(WordLevel({str(number): number for number in range(96)}, unk_token="3"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    language_model("llama").save_pretrained(tmp_path)
    return tmp_path


def test_generating_with_a_saved_model(kernels, capsys, saved):
    runpy.run_path(str(EXAMPLES / "generate.py"))["main"](saved, tokens=4)
    assert "6 steps were replayed" in capsys.readouterr().out and kernels


def test_patching_a_saved_model(kernels, capsys, saved):
    runpy.run_path(str(EXAMPLES / "patch_model.py"))["main"](saved)
    printed = capsys.readouterr().out
    assert "silu mul (activations.py" in printed and "No kernel" not in printed and kernels


def test_losses_in_chunks(kernels, products, capsys):
    runpy.run_path(str(EXAMPLES / "losses.py"))["main"](length=5, width=32, vocabulary=80)
    assert capsys.readouterr().out.count("is within") == 3 and sum(products) == 20 * (1 + 4 + 3 + 4)
