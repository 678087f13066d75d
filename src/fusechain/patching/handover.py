"""Join a block's last add to the next block's norm.

A block's last chain also computes the next block's first, with that block's weights, and hands the results over. What
the block returns is computed as ever. The next block takes the results only if it has the same chain and operands.
"""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from ..internals import pytorch
from .loops import only_calls_blocks
from .report import Entry, Record
from .watching import WATCHER

if TYPE_CHECKING:
    from .cutting import Group
    from .subgraphs import Source

_CALLERS = ("torch.nn.modules.module", "transformers.modeling_layers")  # These pass a block's call on as it is.


class Link:
    """From a block in a list to the one after it."""

    def __init__(self, block: nn.Module, following: nn.Module | None) -> None:
        self._is_last, following = following is None, block if following is None else following
        self._block, self._following = weakref.ref(block), weakref.ref(following)
        self._hooks = [table for each in following.modules() for table in pytorch.hook_tables(each)]
        self._places: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def counterpart(self, weight: Tensor) -> Tensor | None:
        """The next block's parameter of the same name and kind. A hook or a wrapper may not have loaded that yet."""
        block, following = self._block(), self._following()
        if self._is_last or block is None or following is None or any(self._hooks) or "forward" in vars(following):
            return None
        if id(weight) not in self._places:
            modules = dict(following.named_modules())
            paths = ((x, *name.rpartition(".")[::2]) for name, x in block.named_parameters())
            self._places = {id(x): (weakref.ref(modules.get(path, following)), name) for x, path, name in paths}
        owner, name = self._places.get(id(weight), (self._following, ""))
        found: Any = getattr(owner(), name, None)
        is_alike = type(found) is type(weight) and found.shape == weight.shape and found.dtype == weight.dtype
        return found if is_alike and found.device == weight.device else None


class _Parcel(NamedTuple):
    sender: Handover
    operands: Sequence[Any]
    marks: Any  # They tell whether the operands are still the same.
    results: Sequence[Tensor]


class _Loop:
    """One call of a module that loops over blocks."""

    link: Link | None = None  # Of the block that is running, if it may hand over.
    forward: types.CodeType | None = None  # Of that block.
    caller: Any = None  # The place in the loop's code.
    sent: _Parcel | None = None
    received: _Parcel | None = None


_loop = ContextVar[_Loop | None]("loop", default=None)


@contextlib.contextmanager
def looping() -> Iterator[None]:
    token = _loop.set(_Loop())
    try:
        yield
    finally:
        _loop.reset(token)


def run_block(link: Link, block: nn.Module, frame: Any, run: Callable[[], Any]) -> Any:
    """For a block that has no hook. `frame` is that of its `Module.__call__`."""
    loop = _loop.get()
    # A checkpoint, which hooks the saved tensors, must run the same chains again, and may do so for one block alone.
    if loop is None or loop.link or "forward" in vars(block) or pytorch.saved_tensor_hooks(False):
        return run()
    while frame.f_globals.get("__name__") in _CALLERS:
        frame = frame.f_back
    caller, sent, loop.sent = (id(frame), frame.f_code, frame.f_lasti), loop.sent, None
    if not only_calls_blocks(frame.f_code, frame.f_lineno):
        return run()
    loop.received, loop.caller = sent if caller == loop.caller else None, caller
    loop.link, loop.forward = link, getattr(type(block).forward, "__code__", None)
    try:
        return run()
    finally:
        loop.link = loop.forward = loop.received = None


def is_wanted(whole: types.CodeType | None) -> bool:
    """For a graph that is the `whole` of a function. No other code may run between the block's ends and its chains."""
    return bool(whole and (loop := _loop.get()) and loop.forward is whole)


class Part(NamedTuple):
    call: Callable[..., Any]
    entry: Entry


class Handover:
    """Stands for a graph's first and last chains."""

    def __init__(self, record: Record, parts: Iterable[Part], ends: Sequence[Group], sources: Sequence[Source]) -> None:
        """Each of the three is of the first chain, the last, and the two joined."""
        self.record, (self.first, self.last, self.joined) = record, parts
        self.key, self.count, fed = (sources[0].text, sources[0].private), len(ends[1].outputs), ends[2].fed
        assert fed
        own, joined = sources[0].tensors, sources[2].tensors
        # Each weight's positions among the operands of the first chain and of the joined one.
        self.weights = {position: joined.index(x) for position, x in enumerate(own) if x is not fed.argument}
        self.argument, self.result = own.index(fed.argument), ends[1].outputs.index(fed.result)

    def take(self, operands: Sequence[Any]) -> Any:
        parcel = (loop := _loop.get()) and loop.received
        if not (loop and parcel and parcel.sender.key == self.key and parcel.marks == _marks(operands)):
            return _run(self.first, operands)
        sender, loop.received = parcel.sender, None
        sender.record.surplus[sender.joined.entry] += 1
        sender.record.surplus[sender.last.entry] -= 1
        self.record.surplus[self.first.entry] -= 1
        return parcel.results

    def send(self, first: Sequence[Any], last: Sequence[Any], joined: Sequence[Any]) -> Any:
        """Each argument is the operands of a chain, with this block's weights."""
        if not ((loop := _loop.get()) and loop.link):
            return _run(self.last, last)
        first, joined = list(first), list(joined)
        for own, position in self.weights.items():
            first[own] = joined[position] = loop.link.counterpart(first[own])
            if first[own] is None:
                return _run(self.last, last)
        results = _run(self.joined, joined)
        first[self.argument] = results[self.result]
        loop.sent = _Parcel(self, first, _marks(first), results[self.count :])
        return results


def _run(part: Part, operands: Sequence[Any]) -> Any:
    if (watch := WATCHER.get()) and not part.entry.reason:
        watch(f"{part.entry.operations} ({part.entry.where})", part.call, operands, {})
    return part.call(*operands)


def _marks(operands: Iterable[Any]) -> list[Any]:
    return [(id(x), pytorch.changes_of(x)) if isinstance(x, Tensor) else x for x in operands]
