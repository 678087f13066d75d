"""What building a chain gives: kernels, and what a call needs to launch them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..graph.chain import Store
from ..graph.expr import Expr, Size
from ..graph.nodes import Buffer, Node
from .layout import Layout

if TYPE_CHECKING:  # The PyTorch path never needs these.
    from .lower.sections import Section
    from .schedule.tiling import Tiling

# Row counts below this are counted in 32 bits, with room for a last tile that overshoots.
INT32_COUNT = 2**30

# How many programs of a kernel the GPU runs at once. It is known only when that is compiled.
RESIDENT_PROGRAMS = Expr("resident", ())


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    divisor: int  # Of a pointer in bytes, or of an int.
    argument: Node | Expr | None = None  # None in a kernel that no chain made.


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    parameters: tuple[Parameter, ...]
    threads: int
    registers: int | None
    programs: Size
    cluster: int = 1  # How many neighbouring programs run together. Their number is rounded up to a multiple.
    splits: Mapping[Expr, Size] = field(default_factory=dict)  # How many partial sums it leaves, by symbol.
    tilings: Mapping[Section, Tiling] = field(default_factory=dict)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for kernels that compile to the same code."""
        return self.source, self.threads, self.registers, self.cluster, *((p.type, p.divisor) for p in self.parameters)


@dataclass(frozen=True)
class Build:
    launches: tuple[Kernel | Store, ...]  # In order. A store is of a product, which cuBLAS computes.
    layouts: Mapping[Node, Layout]
    scratch: tuple[Buffer, ...]  # Buffers that only the kernels see.
    guards: tuple[Expr, ...]  # What it assumes of the sizes.
    traffic: Size  # Bytes read and written.

    @property
    def kernels(self) -> list[Kernel]:
        return [launch for launch in self.launches if isinstance(launch, Kernel)]
