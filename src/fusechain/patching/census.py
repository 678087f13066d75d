"""Count the row work that PyTorch does outside the captures, so that the report accounts for a whole call."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..graph import sizes
from ..graph.tree import tensors_in
from ..internals import pytorch
from ..tracing.arguments import PLAIN
from ..tracing.frames import user_frame
from .report import place
from .roles import PRODUCTS, bytes_moved


class Census(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes = Counter[str](), Counter[str]()  # By line.
        self.operations: dict[str, list[str]] = {}
        self.is_counting = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (
            not torch.compiler.is_dynamo_compiling()
            and self.is_counting
            and PLAIN.issuperset(types)
            and not sizes.ACTIVE.get()
        ):
            with contextlib.suppress(RuntimeError):  # Some tensors have no storage.
                self._count(getattr(func, "__name__", ""), tensors_in([args, kwargs]), tensors_in(result))
        return result

    def _count(self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if PRODUCTS.fullmatch(name) or "empty" in name or not PLAIN.issuperset(map(type, [*operands, *results])):
            return
        if len({x.device for x in (*operands, *results) if x.ndim}) > 1:  # A transfer, as of offloaded weights.
            return
        held = [x.untyped_storage() for x in operands]
        changes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if (changes and results) or name == "__setitem__" or any(x.untyped_storage() not in held for x in results):
            frame = user_frame()
            where = place(frame.f_code.co_filename, frame.f_lineno)
            self.launches[where] += 1
            self.bytes[where] += bytes_moved(operands, results or operands[-1:])
            self.operations.setdefault(where, []).append(name.strip("_"))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It leaves the stack of modes if it is on top, where Dynamo would take it for part of the model."""
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "is_counting", self.is_counting)
            self.is_counting = False
            if pytorch.top_function_mode() is self:
                self.__exit__(None, None, None)
                undo.callback(self.__enter__)
            yield
