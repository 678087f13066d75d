"""In-place safety: a program may overwrite only what no other program, or later pass of its own, still reads."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ...graph.errors import UnsupportedError
from .sections import Section
from .values import Address, Axis, Index


def conflicts(reader: Section, writer: Section) -> Iterator[tuple[Address, Address]]:
    return ((read, w.address) for read in reader.reads for w in writer.writes if read.may_meet(w.address))


def is_safe(section: Section, divided: Collection[Axis]) -> bool:
    """Whether each element is read and written at the same point of the outer axes and of those `divided`."""
    divided = {*section.outer, *divided}
    for read, write in conflicts(section, section):
        if not write.axes & divided <= {value for index in write.indexes for value in index.values}:
            return False
        for a, b in zip(read.indexes, write.indexes):
            own_a, own_b = ([term for term in index.terms if term[0] in divided] for index in (a, b))
            if own_a != own_b:
                return False
            if own_a and a != b and not _in_one_cell(a, b, own_a):
                return False
    return True


def _in_one_cell(a: Index, b: Index, shared: Sequence[tuple[object, object]]) -> bool:
    """Whether, apart from the shared terms, both indexes stay within one step of the finest of those."""
    steps = [coefficient for _, coefficient in shared if isinstance(coefficient, int)]
    ends = [end for index in (a, b) for end in Index(tuple(set(index.terms) - set(shared)), index.offset).span()]
    return len(steps) == len(shared) and all(map(math.isfinite, ends)) and len({e // min(steps) for e in ends}) == 1


def check(divided: Mapping[Section, Collection[Axis]]) -> None:
    for writer, axes in divided.items():
        for reader in divided:
            if (found := next(conflicts(reader, writer), None)) and (reader is not writer or not is_safe(writer, axes)):
                raise UnsupportedError(
                    f"{found[1].buffer.name} is changed in place while other rows still need its old values; "
                    "write to another tensor"
                )
