"""Generate with and without `fc.patch`, and compare both with fp32. It downloads the model's weights.

python examples/generate.py [name or folder]
"""

import copy
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusechain as fc


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", tokens=32):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    report = fc.patch(patched := copy.deepcopy(eager))
    prompt = tokenizer("The three largest cities of France are", return_tensors="pt").to(device)
    options = {"do_sample": False, "max_new_tokens": tokens, "return_dict_in_generate": True, "output_logits": True}
    wanted = exact.generate(**prompt, **options)

    def same_tokens(batch, so_far):
        return [wanted.sequences[batch, len(so_far)].item()]

    errors = {}
    for label, model in [("eager", eager), ("patched", patched)]:
        # A near tie may go either way in bf16, so the logits are compared along fp32's text.
        logits = model.generate(**prompt, **options, prefix_allowed_tokens_fn=same_tokens).logits
        errors[label] = (torch.cat(logits) - torch.cat(wanted.logits)).square().mean().sqrt().item()
        start = time.perf_counter()
        found = model.generate(**prompt, **options)
        text, ms = tokenizer.decode(found.sequences[0]), 1000 * (time.perf_counter() - start) / len(found.logits)
        print(f"{label}: {ms:.2f} ms a token, logits {errors[label]:.4f} from fp32's\n  {text!r}")
    print(f"{report.replayed} steps were replayed.", *report.not_replayed)
    assert errors["patched"] <= 1.25 * errors["eager"]


if __name__ == "__main__":
    main(*sys.argv[1:])
