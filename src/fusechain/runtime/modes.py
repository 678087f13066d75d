"""`unfused`, and keeping it as it was when an activation checkpoint recomputes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from ..internals import pytorch
from ..internals.pytorch import Checkpoint

UNFUSED = ContextVar("unfused", default=False)
_entered_in = ContextVar[Checkpoint | None]("entered_in", default=None)  # Where the outermost `unfused` began.


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Within this block, fused functions and patched models run as the plain PyTorch that they are."""
    with _mode(True, _entered_in.get() if UNFUSED.get() else _checkpoint()):
        yield


def keep_for_recomputation() -> None:
    """A checkpoint must save the same tensors twice, but recomputes later, and on a GPU in another thread."""
    if checkpoint := _checkpoint():
        began_unfused = UNFUSED.get() and _entered_in.get() != checkpoint
        checkpoint.recompute_within(functools.partial(_mode, began_unfused, None), key=UNFUSED)


def _checkpoint() -> Checkpoint | None:
    return Checkpoint.current() if pytorch.CAN_FUSE else None


@contextlib.contextmanager
def _mode(is_unfused: bool, entered_in: Checkpoint | None) -> Iterator[None]:
    tokens = UNFUSED.set(is_unfused), _entered_in.set(entered_in)
    try:
        yield
    finally:
        UNFUSED.reset(tokens[0])
        _entered_in.reset(tokens[1])
