"""Join a block's last add to the next block's norm.

A block's last chain also computes the next block's first, with that block's weights, and hands the results over. What
the block returns is computed as ever. The next block takes the results only if it has the same chain and operands.
"""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import Tensor, nn

from ..internals import pytorch
from .loops import list_called_at
from .report import Entry, Record
from .watching import WATCHER

if TYPE_CHECKING:
    from .cutting import Ends, Group
    from .subgraphs import Source

_CALLERS = ("torch.nn.modules.module", "transformers.modeling_layers")  # These pass a block's call on as it is.


class Link:
    """From a block to the one that the loop calls next."""

    def __init__(self, block: nn.Module, following: nn.Module) -> None:
        self._block, self.following = weakref.ref(block), weakref.ref(following)
        self.hooks = [table for each in following.modules() for table in pytorch.hook_tables(each)]
        self._places: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def counterpart(self, weight: Tensor) -> Tensor | None:
        """The next block's parameter of the same name and kind."""
        block, following = cast(nn.Module, self._block()), cast(nn.Module, self.following())
        if id(weight) not in self._places:
            modules = dict(following.named_modules())
            paths = ((x, *name.rpartition(".")[::2]) for name, x in block.named_parameters())
            self._places = {id(x): (weakref.ref(modules.get(path, following)), name) for x, path, name in paths}
        owner, name = self._places.get(id(weight), (self.following, ""))
        found: Any = getattr(owner(), name, None)
        is_alike = type(found) is type(weight) and found.shape == weight.shape and found.dtype == weight.dtype
        return found if is_alike and found.device == weight.device else None


Links = weakref.WeakKeyDictionary[nn.Module, Link]


class _Parcel(NamedTuple):
    sender: Handover
    operands: Sequence[Any]
    marks: Any  # They tell whether the operands are still the same.
    results: Sequence[Tensor]


@dataclass
class _Loop:
    """One call of a module that loops over blocks."""

    module: nn.Module
    links: Links  # By block. They last from call to call.
    caller: Any = None  # The place in its code that has called the latest block.
    followers: dict[nn.Module, nn.Module | None] = field(default_factory=dict)  # Of the blocks that are called there.
    forward: types.CodeType | None = None  # Of the running block, if it is one of those.
    link: Link | None = None  # If that block may hand over.
    sent: tuple[nn.Module | None, _Parcel] | None = None  # With the block that it is for.
    received: _Parcel | None = None


_loop = ContextVar[_Loop | None]("loop", default=None)


@contextlib.contextmanager
def looping(module: nn.Module, links: Links) -> Iterator[None]:
    token = _loop.set(_Loop(module, links))
    try:
        yield
    finally:
        _loop.reset(token)


def run_block(block: nn.Module, frame: Any, run: Callable[[], Any]) -> Any:
    """For a block that has no hook, while gradients are off. `frame` is that of its `Module.__call__`."""
    loop = _loop.get()
    if loop is None or loop.forward or "forward" in vars(block):
        return run()
    while frame.f_globals.get("__name__") in _CALLERS:
        frame = frame.f_back
    if loop.caller != (caller := (id(frame), frame.f_code, frame.f_lasti)):
        loop.caller, loop.sent, loop.followers = caller, None, _followers(loop.module, frame)
    loop.received, loop.sent = loop.sent[1] if loop.sent and loop.sent[0] is block else None, None
    if block in loop.followers:
        loop.link, loop.forward = (
            _link(loop.links, block, loop.followers[block]),
            getattr(type(block).forward, "__code__", None),
        )
    try:
        return run()
    finally:
        loop.link = loop.forward = loop.received = None


def _followers(module: nn.Module, frame: types.FrameType) -> dict[nn.Module, nn.Module | None]:
    name = list_called_at(frame.f_code, frame.f_lineno)
    holder: Any = None if name is None else getattr(module, name, None) if name else module
    blocks = list(holder) if type(holder) in (nn.ModuleList, nn.Sequential) else []
    return dict(zip(blocks, [*blocks[1:], None])) if len(set(blocks)) == len(blocks) else {}


def _link(links: Links, block: nn.Module, following: nn.Module | None) -> Link | None:
    """None if the next block has a hook or a wrapper, which may be yet to load its weights."""
    if type(following) is not type(block) or "forward" in vars(following):
        return None
    if (link := links.get(block)) is None or link.following() is not following:
        link = links[block] = Link(block, following)
    return None if any(link.hooks) else link


def is_wanted(whole: types.CodeType | None) -> bool:
    """For a graph that is the `whole` of a function. No other code may run between the block's ends and its chains."""
    return bool(whole and (loop := _loop.get()) and loop.forward is whole)


class Launch(NamedTuple):
    call: Callable[..., Any]
    entry: Entry


class Handover:
    """Stands for a graph's first and last chains, and runs the two joined where it can."""

    def __init__(
        self, record: Record, launches: Iterable[Launch], groups: Ends, sources: Mapping[Group, Source]
    ) -> None:
        self.record, (self.first, self.last, self.joined), fed = record, launches, groups.joined.fed
        self.key, self.count = (sources[groups.first].text, sources[groups.first].private), len(groups.last.outputs)
        assert fed
        own, joined = sources[groups.first].tensors, sources[groups.joined].tensors
        # Each weight's positions among the operands of the first chain and of the joined one.
        self.weights = {position: joined.index(x) for position, x in enumerate(own) if x is not fed.argument}
        self.argument, self.result = own.index(fed.argument), groups.last.outputs.index(fed.result)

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
        loop.sent = loop.link.following(), _Parcel(self, first, _marks(first), results[self.count :])
        return results


def _run(launch: Launch, operands: Sequence[Any]) -> Any:
    if (watch := WATCHER.get()) and not launch.entry.reason:
        watch(f"{launch.entry.operations} ({launch.entry.where})", launch.call, operands, {})
    return launch.call(*operands)


def _marks(operands: Iterable[Any]) -> list[Any]:
    return [(id(x), pytorch.changes_of(x)) if isinstance(x, Tensor) else x for x in operands]
