"""Patch a Hugging Face model, check it on its real activations, and generate. It downloads the model's weights.

python examples/patch_model.py [name or folder]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusechain as fc


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    # A CPU has no kernels to run, and is slow in bf16.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)

    def continuation():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])

    print("Eager:  ", repr(continuation()))
    report = fc.patch(model)
    print("Patched:", repr(continuation()))
    print(report)

    verification = fc.verify(model, **prompt)
    print(verification)
    assert verification or not verification.ran_kernel  # On a CPU there is none to verify.


if __name__ == "__main__":
    main(*sys.argv[1:])
