"""What was fused, what wasn't, and why."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

ONE_KERNEL = "it is one kernel already, so nothing is to be gained"
LISTED = 3


class Entry(NamedTuple):
    """A chain that was fused, or operations that weren't."""

    operations: str
    where: str
    launches: int  # In eager PyTorch.
    reason: str = ""  # Why it stays with PyTorch.


@dataclass(eq=False)
class Record:
    """One captured graph."""

    entries: list[Entry] = field(default_factory=list)
    bytes: Counter[Entry] = field(default_factory=Counter)  # That eager PyTorch moves, at the captured sizes.
    declined: dict[str, str] = field(default_factory=dict)  # Chains that have since left some calls to PyTorch.
    is_on_gpu: bool = False
    runs: int = 0
    # In some runs, a chain that reaches into the next block stands in for two entries. This corrects the counts.
    surplus: Counter[Entry] = field(default_factory=Counter)

    def counts(self) -> Counter[Entry]:
        found = Counter({entry: count * self.runs for entry, count in Counter(self.entries).items()})
        found.update(self.surplus)
        return found


@dataclass(eq=False)
class Report:
    """It fills as the model runs. Launches are those outside matrix products and attention, over all calls so far."""

    name: str
    records: list[Record] = field(default_factory=list)
    uncaptured: dict[str, str] = field(default_factory=dict)  # Code that Dynamo didn't capture, with the reason.
    outside: Record = field(default_factory=Record)  # The row work outside all captures, as in the first call.
    unfused_blocks: set[str] = field(default_factory=set)  # The classes of those whose first call ran no chain.
    replayed: int = 0  # Steps of `generate()`.
    not_replayed: Counter[str] = field(default_factory=Counter)  # Calls of `generate()`, by reason.

    def _runs(self, *, fused: bool) -> Counter[Entry]:
        runs = Counter[Entry]()
        for record in self.records:
            runs.update({entry: count for entry, count in record.counts().items() if fused != bool(entry.reason)})
        return +runs

    @property
    def fused(self) -> Counter[Entry]:
        """How often each chain has run."""
        return self._runs(fused=True)

    @property
    def unfused(self) -> Counter[Entry]:
        return self._runs(fused=False)

    @property
    def launches_before(self) -> int:
        return _launches(self.fused + self.unfused)

    @property
    def launches_after(self) -> int:
        return self.fused.total() + _launches(self.unfused)

    @property
    def fused_share(self) -> float:
        """Of all the bytes that eager PyTorch moves in row operations, those of the fused chains."""
        moved = self._bytes()
        return sum(size for entry, size in moved.items() if not entry.reason) / max(moved.total(), 1)

    def _bytes(self) -> Counter[Entry]:
        moved = Counter[Entry]()
        for record in (*self.records, self.outside):
            listed = Counter(record.entries)
            moved.update({x: record.bytes[x] * count // (listed[x] or 1) for x, count in record.counts().items()})
        return +moved

    def warn(self) -> None:
        blocks = ", ".join(sorted(self.unfused_blocks))
        what = f"nothing in {blocks}" if self.fused else "nothing so far"
        warnings.warn(f"fusechain has fused {what}.\n{self}", stacklevel=2)

    def _summary(self) -> list[str]:
        if not self.records:
            return [f"{self.name}: nothing is captured yet. Chains are found as the model runs."]
        moved = self._bytes()
        left = [(entry, size) for entry, size in moved.most_common() if entry.reason][:LISTED]
        rows = (f"{size / moved.total():5.1%}  {each.operations} ({each.where}): {each.reason}" for each, size in left)
        return [
            f"{self.name}: chains hold {self.fused_share:.0%} of the row work, by the bytes that eager PyTorch moves.",
            f"In the captured code, {self.launches_before} row launches have become {self.launches_after}.",
            *_section("Blocks in which nothing is fused:", sorted(self.unfused_blocks)),
            *_section("The largest things left:", rows),
        ]

    def __repr__(self) -> str:
        lines = self._summary()
        if self.fused and not any(record.is_on_gpu for record in self.records):
            lines.append("No kernel runs on this device. These are the chains that a GPU would fuse.")
        lines += [f"generate() replayed {self.replayed} steps from CUDA graphs."] * bool(self.replayed)
        reasons = (f"{count:5}  {reason}" for reason, count in self.not_replayed.items())
        lines += _section("Calls of generate() that weren't replayed:", reasons)
        lines.append("")
        lines += _section("Fused (runs, eager launches, operations, place):", _rows(self.fused))
        lines += _section("Left to PyTorch:", _rows(self.unfused))
        declined = {name: reason for record in self.records for name, reason in record.declined.items()}
        lines += _section("Left to PyTorch in some calls:", (f"{name}: {why}" for name, why in declined.items()))
        lines += _section("Not captured:", (f"{name}: {reason}" for name, reason in self.uncaptured.items()))
        return "\n".join(lines).strip()


COMPILED = Report("torch.compile")  # Of all graphs that it has handed to the backend.


def place(filename: str, line: int | str) -> str:
    return f"{os.path.basename(filename)}:{line}"


def _launches(runs: Counter[Entry]) -> int:
    return sum(entry.launches * count for entry, count in runs.items())


def _rows(runs: Counter[Entry]) -> list[str]:
    return [
        f"{count:5} {entry.launches:3}  {entry.operations} ({entry.where}){entry.reason and ': '}{entry.reason}"
        for entry, count in runs.items()
    ]


def _section(title: str, rows: Iterable[str]) -> list[str]:
    lines = [f"  {row}" for row in rows]
    return [title, *lines] if lines else []
