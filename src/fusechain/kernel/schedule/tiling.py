"""What one program holds of a section, as a schedule decides it and the emitter reads it.

A tile's sides, its dimensions, are powers of two, but the compiler drops each pass of the threads that
lies wholly in the padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..lower.values import Axis


@dataclass(frozen=True, eq=False)
class Tiling:
    blocks: Mapping[Axis, int]  # The tile's side along each axis other than the rows, outermost first.
    vectors: Mapping[Axis, int]  # How many neighbours along it a thread holds.
    threads: int  # Those of the launch, which all its sections share.
    wanted_threads: int = 0
    schedule: str = ""
    rows: int = 1
    spread: Mapping[Axis, int] = field(default_factory=dict)  # Among how many programs an axis is divided.
    clustered: Axis | None = None  # A spread axis that is reduced. Its programs form a cluster.
    run: int = 1  # They alternate along it in runs of this length, so that only their last pass needs a mask.
    looped: tuple[Axis, ...] = ()  # Axes whose blocks one program takes one after another.
    wraps: int = 1  # A narrow row may get few threads, which then take this many runs of its columns each.
    registers: int | None = None  # For each thread, if not the compiler's choice.
    stages: int = 1  # How many steps of a loop are in flight.
    ahead: int = 0  # The tile that is this many rows, or steps of that loop, further on is prefetched.
    late_tables: bool = False  # Weights are loaded only when needed.
    fence: bool = False  # All loads are issued before anything waits for one.
    hands_over: bool = False  # The next kernel may start at once, and wait on the GPU for this one to end.
    bypass_l1: bool = False  # Rows leave the L1 cache to the weights.

    @property
    def programs_per_row(self) -> int:
        return math.prod(self.spread.values())

    @property
    def cluster(self) -> int:
        return self.spread[self.clustered] if self.clustered else 1

    def stride(self, axis: Axis) -> int:
        """How much of an axis all of a row's programs take at once."""
        return self.blocks[axis] * self.spread.get(axis, 1)

    def size(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks.get(axis, 1) for axis in axes)

    def filled(self, axes: Iterable[Axis]) -> int:
        """The size less the padding, in the average tile."""
        return math.ceil(math.prod(self.blocks[axis] * self.fullness(axis) for axis in axes if axis in self.blocks))

    def fullness(self, axis: Axis) -> float:
        if not isinstance(axis.extent, int):
            return 1
        return axis.extent / (math.ceil(axis.extent / self.stride(axis)) * self.stride(axis))


def outermost_first(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: (-axis.rank, axis.serial))


def cluster_of(tilings: Iterable[Tiling]) -> int:
    return max(tiling.cluster for tiling in tilings)
