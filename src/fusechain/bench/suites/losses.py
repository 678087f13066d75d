"""Rows as wide as a vocabulary, and the routers of mixtures of experts. A size is tokens x columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusechain as fc

from ..case import Contender, Job
from ..inputs import Draw
from ..peers import liger
from .backward import training

VOCABULARIES = (50_257, 128_256, 151_936, 201_088, 262_144)


def plain(function: Callable[..., Any], inputs: Callable[..., Any], *peers: Contender, operations: int) -> Job:
    """A job whose reference is also what `fuse` is given."""
    ours = partial(partial, fc.fuse(function))
    return Job(function.__name__, inputs, function, ours, peers, operations=operations)


def logits_and_targets(draw: Draw, tokens: int, classes: int) -> tuple[Tensor, Tensor]:
    return draw(tokens, classes), draw.targets(tokens, classes)


def log_probs(logits: Tensor, target: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, target[:, None])


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def softmax_router(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As in Qwen3's mixtures."""
    weights, experts = logits.softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


def grouped_router(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """As in DeepSeek-V3: 8 experts from the best 4 of 8 groups."""
    scores = logits.sigmoid()
    groups = (scores + bias).unflatten(-1, (8, -1))
    merits = groups.topk(2)[0].sum(-1)
    is_chosen = torch.zeros_like(merits).scatter(1, merits.topk(4)[1], 1).bool()
    experts = groups.masked_fill(~is_chosen[..., None], -torch.inf).flatten(1).topk(8)[1]
    weights = scores.gather(1, experts)
    return weights / weights.sum(-1, keepdim=True) * 2.5, experts


CROSS_ENTROPY = plain(cross_entropy, logits_and_targets, operations=2)
ROUTERS = [
    (plain(softmax_router, lambda draw, *size: (draw(*size),), operations=3), 128),
    (plain(grouped_router, lambda draw, *size: (draw(*size), draw.near(0, size[-1])), operations=6), 256),
]

CASES = [
    *plain(log_probs, logits_and_targets, operations=2).cases(large=[(2048, n) for n in VOCABULARIES]),
    *CROSS_ENTROPY.cases(small=[(16, 151_936)], large=[(2048, 151_936)]),
    *training(CROSS_ENTROPY, name="cross_entropy_backward", peers=[liger.cross_entropy]).cases(
        large=[(2048, 50_257), (2048, 151_936)]
    ),
    # In fp32, where ties are rare: eager PyTorch promises no order among them.
    *(case for job, n in ROUTERS for case in job.cases(small=[(16, n)], medium=[(4096, n)], dtype=torch.float32)),
]
