"""The examples run, and each checks itself against plain PyTorch."""

import runpy
from pathlib import Path

import pytest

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
