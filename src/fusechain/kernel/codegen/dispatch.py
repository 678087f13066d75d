"""Which programs of a launch run which section."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...graph import expr
from ...graph.code import Code
from ...graph.expr import Expr, Size
from ..kernels import RESIDENT_PROGRAMS
from ..lower.sections import Section
from ..schedule.tiling import Tiling, cluster_of
from ..target import Target
from .coordinates import Tile
from .emitter import Emitter
from .parameters import Parameters


def dispatch(
    code: Code, parameters: Parameters, tilings: Mapping[Section, Tiling], target: Target
) -> tuple[Size, dict[Expr, Size]]:
    """Write the kernel's body. Returns its number of programs, and those of its partial sums."""
    splits: dict[Expr, Size] = {}

    def branches(program: str, counts: Sequence[Size], has_surplus: bool = False) -> Iterator[str]:
        """Enter each branch in turn, and yield the program's number within it."""
        starts = expr.boundaries(counts)
        for slot, (start, stop) in enumerate(itertools.pairwise(starts)):
            header, test = "else", ""
            if slot < len(counts) - 1 or has_surplus:
                header, test = "elif {}" if slot else "if {}", f"{program} < {parameters.count(stop, 'section_end')}"
            with code.block(header, test) if len(counts) > 1 else contextlib.nullcontext():
                first = parameters.count(start, "section_end")
                yield code.assign("program", f"{program} - {first}", is_temporary=True) if slot else program

    def emit(section: Section, program: str) -> None:
        count = parameters.count(_split_symbols(section)[0], "splits") if section.sums_rows else ""
        Emitter(Tile(code, parameters, section, tilings[section]), target).emit(program, count)

    # Sections over the same rows are interleaved, so that the tables and the pages that they share are read once.
    interleaved: dict[Any, list[Section]] = {}
    for section, tiling in sorted(tilings.items(), key=lambda item: -item[1].cluster):  # Clusters must stay whole.
        is_apart = section.sums_rows or section.groups or tiling.clustered
        interleaved.setdefault(section if is_apart else section.count(section.rows), []).append(section)
        splits |= dict.fromkeys(_split_symbols(section), _splits(section, tiling))
    cycles = {key: _cycle([tilings[section] for section in members]) for key, members in interleaved.items()}
    counts = [
        expr.product(expr.ceil_divide(key, cycles[key][0]), sum(cycles[key][1]))
        if len(members) > 1
        else _programs(members[0], tilings[members[0]])
        for key, members in interleaved.items()
    ]
    cluster = cluster_of(tilings.values())
    if cluster > 1:
        code.add("device.join_cluster()")
    first = code.assign("program", "tl.program_id(0)" + ".to(tl.int64)" * (parameters.count_type == torch.int64))
    # The launch is rounded up to whole clusters.
    has_surplus = any(tiling.cluster < cluster for tiling in tilings.values())
    for program, (key, members) in zip(branches(first, counts, has_surplus), interleaved.items()):
        if len(members) == 1:
            emit(members[0], program)
            continue
        rows, counts_each = cycles[key]
        cycle = code.assign("cycle", f"{program} // {sum(counts_each)}")
        for slot, section, count in zip(
            branches(code.assign("slot", f"{program} % {sum(counts_each)}"), counts_each), members, counts_each
        ):
            own = code.assign("program", f"{cycle} * {count} + {slot}") if count > 1 else cycle
            # The last cycle may run past the rows.
            end = parameters.count(_programs(section, tilings[section]), "programs")
            with code.block("if {}", f"{own} < {end}") if tilings[section].rows < rows else contextlib.nullcontext():
                emit(section, own)
    return expr.total(*counts), splits


def _cycle(tilings: Sequence[Tiling]) -> tuple[int, list[int]]:
    """The rows in one cycle of interleaved sections, and each one's programs in it."""
    rows = max(tiling.rows for tiling in tilings)
    return rows, [rows // tiling.rows * tiling.programs_per_row for tiling in tilings]


def _split_symbols(section: Section) -> list[Any]:
    return [write.address.buffer.shape[0] for write in section.writes if write.summed]


def _splits(section: Section, tiling: Tiling) -> Size:
    """How many partial sums a group of rows has: as many as fill the GPU once."""
    tiles = expr.ceil_divide(section.count(section.rows), tiling.rows)
    others = expr.apply("max", expr.product(section.count(section.groups), tiling.programs_per_row), 1)
    return expr.apply("max", expr.apply("min", tiles, expr.apply("floordiv", RESIDENT_PROGRAMS, others)), 1)


def _programs(section: Section, tiling: Tiling) -> Size:
    if section.sums_rows:
        return expr.product(section.count(section.groups), _split_symbols(section)[0], tiling.programs_per_row)
    tiles = expr.ceil_divide(section.count(section.rows), tiling.rows)
    return expr.product(section.count(section.groups), tiles, tiling.programs_per_row)
