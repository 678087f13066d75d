"""A chain and its operands' layouts into kernels: source, parameters and a number of programs."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain, Node, UnsupportedError
from ..graph.code import Code
from ..graph.expr import Expr, Size
from ..steps import STEPS
from . import hazards, layout, row_sums
from .emitter import Emitter
from .layout import Layout
from .lowering import lower
from .parameters import Parameter, Parameters
from .sections import Section, sections
from .target import Target
from .tiling import KNOBS, Tiling, tile

# Row counts below this are counted in 32 bits, with room for a last tile that overshoots.
NARROW_COUNT = 2**30

# How many programs of the first kernel the GPU runs at once. It is known only when that is compiled.
RESIDENT_PROGRAMS = Expr("resident", ())

_HELPERS = sorted({name for step in STEPS.values() for name in re.findall(r"(?<![.\w])[a-z]\w+(?=[()])", step.triton or "")})


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    parameters: tuple[Parameter, ...]
    threads: int
    programs: Size


@dataclass(frozen=True)
class Program:
    """Everything that one call of a chain does."""

    kernels: tuple[Kernel, ...]
    layouts: Mapping[Node, Layout]
    scratch: tuple[Node, ...]  # Buffers that only the kernels see.
    chunks: Mapping[Expr, Size]  # The sizes that those need.
    narrow: tuple[Size, ...]  # What must stay below NARROW_COUNT.
    traffic: Size  # Bytes read and written.


def build(
    chain: Chain, inputs: Sequence[Layout], values: Mapping[Expr, Any], target: Target, names: dict[Expr, str]
) -> Program:
    """`values` gives the symbols in the first call, and `names` the arguments that they stand for."""
    stages, scratch = row_sums.stages(chain.stores)
    layouts = dict(zip(chain.inputs, inputs)) | {node: layout.of_buffer(node) for node in (*chain.outputs, *scratch)}
    try:
        lowered = [found for stores in stages if (found := sections(lower(stores, layouts), layouts))]
    except RecursionError:
        raise UnsupportedError(f"{chain.name} is too long a chain: split it in two") from None
    counts = {part.count([*part.groups, *part.rows]): None for parts in lowered for part in parts}
    is_narrow = all(expr.substitute(count, values) < NARROW_COUNT for count in counts)
    chunks: dict[Expr, Size] = {node.shape[0]: 1 for node in scratch if isinstance(node.shape[0], Expr)}
    kernels = []
    for name, parts in zip([chain.name, f"{chain.name}_sums"], lowered):
        code = Code(["tl", "triton", "libdevice", "float", *_HELPERS])
        parameters = Parameters(code, layouts, torch.int32 if is_narrow else torch.int64)
        kernels.append(_kernel(name, parts, code, parameters, layouts, target, names, chunks))
    narrow = tuple(count for count in counts if is_narrow and isinstance(count, Expr))
    traffic = expr.total(*map(_traffic, lowered))
    return Program(tuple(kernels), layouts, tuple(scratch), chunks, narrow, traffic)


def _kernel(
    name: str,
    parts: Sequence[Section],
    code: Code,
    parameters: Parameters,
    layouts: Mapping[Node, Layout],
    target: Target,
    names: dict[Expr, str],
    chunks: dict[Expr, Size],
) -> Kernel:
    threads = max(target.warp_size, *(tile(part, layouts).threads for part in parts))
    tilings = [tile(part, layouts, threads) for part in parts]
    hazards.check(parts, [[*tiling.spread, *tiling.looped] for tiling in tilings])
    name = code.name(f"{name}_kernel")
    program = code.assign("program", "tl.program_id(0)" + (".to(tl.int64)" * (parameters.count_type == torch.int64)))
    first: Size = 0
    for part, tiling in zip(parts, tilings):
        shares = _shares(part, tiling)
        own = [write.address.buffer.shape[0] for write in part.writes if write.summed]
        chunks |= {symbol: shares for symbol in own if isinstance(symbol, Expr)}
        count = expr.product(part.count(part.groups), own[0] if own else shares, *map(tiling.steps, tiling.spread))
        stop = expr.total(first, count)
        header = "else"
        if part is not parts[-1]:
            header = f"{'if' if part is parts[0] else 'elif'} {program} < {parameters.count(stop, 'section_end')}"
        with code.block(header) if len(parts) > 1 else contextlib.nullcontext():
            local = program
            if part is not parts[0]:
                local = code.assign("program", f"{program} - {parameters.count(first, 'section_end')}")
            emitter = Emitter(code, parameters, part, tiling, target=target, number_names=names)
            emitter.emit(local, parameters.count(own[0], "chunks") if own else "")
        first = stop
    body = _without_dead_lines(code.lines)
    words = set(re.findall(r"\w+", body))
    used = parameters.used(words)
    imports = ["import triton", "import triton.language as tl"]
    imports += ["from triton.language.extra import libdevice"] * ("libdevice" in words)
    if helpers := [helper for helper in _HELPERS if re.search(rf"(?<![.\w]){helper}\b", body)]:
        imports += ["", f"from fusechain.steps.device import {', '.join(helpers)}"]
    signature = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in used)}):"
    return Kernel(name, "\n".join([*imports, "", "", signature, body, ""]), used, threads, first)


def _shares(section: Section, tiling: Tiling) -> Size:
    """The programs among which the rows of one group are divided."""
    tiles = expr.ceil_divide(section.count(section.rows), tiling.rows)
    if not section.sums_rows:
        return tiles
    others = expr.apply("max", expr.product(section.count(section.groups), *map(tiling.steps, tiling.spread)), 1)
    return expr.apply("max", expr.apply("min", tiles, expr.apply("floordiv", RESIDENT_PROGRAMS, others)), 1)


def _traffic(parts: Sequence[Section]) -> Size:
    """A buffer counts at most once each way: what is read twice comes from the cache."""
    touched: dict[tuple[Node, bool], list[Size]] = {}
    for part in parts:
        for is_write, addresses in enumerate([part.reads, [write.address for write in part.writes]]):
            for address in addresses:
                touched.setdefault((address.buffer, bool(is_write)), []).append(part.count(list(address.axes)))
    return expr.total(
        *(
            expr.product(expr.apply("min", expr.total(*counts), expr.product(*node.shape)), node.dtype.itemsize)
            for (node, _), counts in touched.items()
        )
    )


def _without_dead_lines(lines: Sequence[str]) -> str:
    """The emitter defines every coordinate that might be needed. Drop those that weren't."""
    uses, kept = Counter[str](), []
    for line in reversed(lines):
        assigned = re.match(r"\s*(\w+) = ", line)
        if not assigned or uses[assigned[1]]:
            uses.update(re.findall(r"\w+", line))
            kept.append(line)
    return "\n".join(reversed(kept))
