"""`generate()` from end to end, for models of real sizes with random weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..inputs import Draw
from ..peers import load
from .cases import GENERATE, Constructor, ModelCase, Shape, Step

NEW_TOKENS, CHECKED_TOKENS = 128, 4


@dataclass(frozen=True)
class Decoder(Shape):
    family: str = "Llama"
    width: int = 256
    key_heads: int = 2
    head_size: int = 64
    vocabulary: int = 1024
    is_tied: bool = True

    def shrunk(self) -> Shape:
        return Decoder(2, 4, 256, self.family)

    @property
    def weight_bytes(self) -> int:
        """That a step reads."""
        layer = self.width * (2 * (self.heads + self.key_heads) * self.head_size + 3 * self.mlp)
        return 2 * (self.layers * layer + self.vocabulary * self.width)


def decoder(shape: Any) -> Constructor:
    config = load(f"transformers.{shape.family}Config")(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_size,
        tie_word_embeddings=shape.is_tied,
        max_position_embeddings=8192,
        attn_implementation="sdpa",
        pad_token_id=0,
        eos_token_id=shape.vocabulary,  # It is checked for, but never comes.
    )
    return partial(load(f"transformers.{shape.family}ForCausalLM"), config)


def generate(model: Any, draw: Draw, batch: int, prompt: int, new: int, **options: Any) -> Step:
    ids = torch.randint(1, model.config.vocab_size, (batch, prompt), device=draw.device)
    run = partial(
        model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, **options
    )
    return lambda: [run()]


def logits(model: Any, draw: Draw, batch: int, prompt: int, new: int) -> Step:
    """Of an early step. The tokens are forced, since a near tie may go either way."""

    def is_enough(ids: Tensor, scores: Any) -> Tensor:
        return torch.full((batch,), ids.shape[1] >= prompt + CHECKED_TOKENS, device=ids.device)

    options = {"sequence_bias": [[[7], 1e4]], "output_logits": True, "return_dict_in_generate": True}
    run = generate(model, draw, batch, prompt, new, stopping_criteria=[is_enough], **options)

    def step() -> Sequence[Tensor]:
        outputs: Any = run()[0]
        return outputs.logits[-1:]

    return step


def _case(job: str, shape: Decoder, batch: int, context: int) -> ModelCase:
    case = ModelCase(job, GENERATE, decoder, shape, generate, (batch, context - NEW_TOKENS, NEW_TOKENS), logits)
    cache_bytes = 4 * shape.layers * shape.key_heads * shape.head_size * batch * context
    gigabytes = 1 + shape.weight_bytes / 1e9
    return replace(case, weight_bytes=shape.weight_bytes, gigabytes=gigabytes, is_heavy=cache_bytes > 4e9)


DECODERS = {
    "qwen3_0.6b": Decoder(28, 16, 3072, "Qwen3", 1024, 8, 128, 151_936),
    "llama_1b": Decoder(16, 32, 8192, "Llama", 2048, 8, 64, 128_256),
    "llama_8b": Decoder(32, 32, 14336, "Llama", 4096, 8, 128, 128_256, is_tied=False),
}
# Sizes are the batch x the prompt's tokens x the new ones.
CASES = [_case(*model, batch, context) for model in DECODERS.items() for context in (256, 4096) for batch in (1, 4, 16)]
FP8_CASES = [_case("", DECODERS["llama_8b"], batch, 256).in_fp8("fp8_llama_8b") for batch in (1, 16)]
