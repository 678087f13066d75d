"""Training with a vocabulary: a head with its loss, and a whole step of a language model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusechain as fc

from ..case import COMPILE, LIGER, OURS, compiled
from ..inputs import Draw
from ..peers import load
from .cases import LOSS, PRODUCTS, TRAINING, Constructor, ModelCase, Shape, Step, compile_blocks
from .generation import DECODERS, decoder


@dataclass(frozen=True)
class HeadShape(Shape):
    width: int = 64
    vocabulary: int = 256

    def shrunk(self) -> Shape:
        return HeadShape(0, 0, 0)


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


class Head(nn.Linear):
    def __init__(self, shape: Any) -> None:
        super().__init__(shape.width, shape.vocabulary, bias=False)
        self.loss: Callable[..., Tensor] = linear_cross_entropy


def head(shape: Shape) -> Constructor:
    return partial(Head, shape)


def head_step(model: Head, draw: Draw, tokens: int) -> Step:
    x, target = draw(tokens, model.in_features).requires_grad_(), draw.targets(tokens, model.out_features)

    def step() -> list[Tensor]:
        y = model.loss(x, model.weight, target)
        return [y.detach(), *torch.autograd.grad(y, (x, model.weight), y.detach() if y.ndim else None)]

    return step


def _with_loss(contender: str, model: Head) -> None:
    """The products alone get the logits as their own gradient."""
    losses: dict[str, Callable[[], Any]] = {
        OURS: lambda: fc.linear_cross_entropy,
        COMPILE: lambda: compiled(linear_cross_entropy),
        LIGER: lambda: load("liger_kernel.transformers.functional.liger_fused_linear_cross_entropy"),
        PRODUCTS: lambda: lambda x, weight, target: F.linear(x, weight),
    }
    model.loss = losses[contender]()


def _head_case(tokens: int, width: int, vocabulary: int) -> ModelCase:
    shape, ways = HeadShape(0, 0, 0, width, vocabulary), (OURS, COMPILE, LIGER, PRODUCTS)
    return ModelCase(
        f"head_{width}x{vocabulary}",
        LOSS,
        head,
        shape,
        head_step,
        (tokens,),
        weight_bytes=2 * width * (vocabulary + tokens),
        gigabytes=4,
        is_heavy=True,
        ways={name: partial(_with_loss, name) for name in ways},
    )


def training_step(model: Any, draw: Draw, samples: int, tokens: int) -> Step:
    ids = draw.targets(samples * tokens, model.config.vocab_size).view(samples, tokens)
    parameters = list(model.parameters())

    def step() -> list[Tensor]:
        loss = model(ids, labels=ids, use_cache=False).loss
        return [loss.detach(), *torch.autograd.grad(loss, parameters)]

    return step


def _liger_with_its_defaults(model: nn.Module) -> None:
    load("liger_kernel.transformers.apply_liger_kernel_to_qwen3")(model=model)


def _compile_blocks_and_loss(model: Any) -> None:
    compile_blocks(model.model)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


WAYS: dict[str, Any] = {
    OURS: partial(fc.patch, logits=False),
    LIGER: _liger_with_its_defaults,
    COMPILE: _compile_blocks_and_loss,
}
CASES = [
    _head_case(8192, 1024, 151_936),
    _head_case(8192, 4096, 128_256),
    ModelCase(
        "qwen3_0.6b_training",
        TRAINING,
        decoder,
        DECODERS["qwen3_0.6b"],
        training_step,
        (4, 2048),
        gigabytes=4,
        is_heavy=True,
        ways=WAYS,
    ),
]
