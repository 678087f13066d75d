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
from .emitter import Emitter
from .parameters import Parameters


def dispatch(
    code: Code,
    parameters: Parameters,
    tilings: Mapping[Section, Tiling],
    target: Target,
    chunks: dict[Expr, Size],
) -> Size:
    """Write the kernel's body, define the `chunks` that it uses, and return its number of programs."""

    def branches(program: str, counts: Sequence[Size], has_surplus: bool = False) -> Iterator[str]:
        """Enter each branch in turn, and yield the program's number within it."""
        starts = expr.boundaries(counts)
        for place, (start, stop) in enumerate(itertools.pairwise(starts)):
            header = "else"
            if place < len(counts) - 1 or has_surplus:
                header = f"{'elif' if place else 'if'} {program} < {parameters.count(stop, 'section_end')}"
            with code.block(header) if len(counts) > 1 else contextlib.nullcontext():
                first = parameters.count(start, "section_end")
                yield code.assign("program", f"{program} - {first}") if place else program

    def emit(section: Section, program: str) -> None:
        shares = parameters.count(_chunk_symbols(section)[0], "chunks") if section.sums_rows else ""
        Emitter(code, parameters, section, tilings[section], target).emit(program, shares)

    # Sections over the same rows take turns, so that the tables and the pages that they share are read once.
    teams: dict[Any, list[Section]] = {}
    for section, tiling in sorted(tilings.items(), key=lambda item: -item[1].cluster):  # Clusters must stay whole.
        is_apart = section.sums_rows or tiling.clustered
        teams.setdefault(section if is_apart else section.count(section.rows), []).append(section)
        chunks |= dict.fromkeys(_chunk_symbols(section), _chunks(section, tiling))
    turns = {key: _turn([tilings[section] for section in team]) for key, team in teams.items()}
    counts = [
        expr.product(expr.ceil_divide(key, turns[key][0]), sum(turns[key][1]))
        if len(team) > 1
        else _programs(team[0], tilings[team[0]])
        for key, team in teams.items()
    ]
    cluster = cluster_of(tilings.values())
    if cluster > 1:
        code.add("join_cluster()")
    first = code.assign("program", "tl.program_id(0)" + ".to(tl.int64)" * (parameters.count_type == torch.int64))
    # The launch is rounded up to whole clusters.
    has_surplus = any(tiling.cluster < cluster for tiling in tilings.values())
    for program, (key, team) in zip(branches(first, counts, has_surplus), teams.items()):
        if len(team) == 1:
            emit(team[0], program)
            continue
        rows, shares = turns[key]
        turn = code.assign("turn", f"{program} // {sum(shares)}")
        for place, section, share in zip(
            branches(code.assign("place", f"{program} % {sum(shares)}"), shares), team, shares
        ):
            own = code.assign("program", f"{turn} * {share} + {place}") if share > 1 else turn
            # The last turn may run past the rows.
            end = parameters.count(_programs(section, tilings[section]), "programs")
            with code.block(f"if {own} < {end}") if tilings[section].rows < rows else contextlib.nullcontext():
                emit(section, own)
    return expr.total(*counts)


def _turn(tilings: Sequence[Tiling]) -> tuple[int, list[int]]:
    """The rows in one turn, and each section's programs in it."""
    rows = max(tiling.rows for tiling in tilings)
    return rows, [rows // tiling.rows * tiling.programs_per_row for tiling in tilings]


def _chunk_symbols(section: Section) -> list[Any]:
    return [write.address.buffer.shape[0] for write in section.writes if write.summed]


def _chunks(section: Section, tiling: Tiling) -> Size:
    """The programs that share one group's rows in a sum across them: as many as fill the GPU once."""
    tiles = expr.ceil_divide(section.count(section.rows), tiling.rows)
    others = expr.apply("max", expr.product(section.count(section.groups), tiling.programs_per_row), 1)
    return expr.apply("max", expr.apply("min", tiles, expr.apply("floordiv", RESIDENT_PROGRAMS, others)), 1)


def _programs(section: Section, tiling: Tiling) -> Size:
    if section.sums_rows:
        return expr.product(section.count(section.groups), _chunk_symbols(section)[0], tiling.programs_per_row)
    return expr.product(expr.ceil_divide(section.count(section.rows), tiling.rows), tiling.programs_per_row)
