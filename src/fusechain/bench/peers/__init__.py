"""Other libraries' kernels, a module for each. A function here is a `Bind` for the job of the same name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

from ..case import Bind, Call, Contender


def peer(name: str, *, in_place: bool = False, widths: range | None = None) -> Callable[[Bind], Contender]:
    return lambda bind: Contender(name, bind, in_place, widths)


def load(path: str) -> Any:
    """Import ``module.name`` only when a case needs it, since any peer may be missing."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def returning(result: Any, *calls: Call) -> Call:
    """For kernels that write to buffers: make the calls, and return the buffers as the reference would."""

    def run() -> Any:
        for call in calls:
            call()
        return result

    return run


def runs(x: Tensor, weights: Tensor, y: Tensor, lengths: tuple[int, ...]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The input, weight and output of each segment that has rows, for peers that need a call for each."""
    return [run for run in zip(x.split(lengths), weights, y.split(lengths), strict=True) if len(run[0])]
