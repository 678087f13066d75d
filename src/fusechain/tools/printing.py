"""Each stage of the compiler as text: a chain, its lowered sections, and their tilings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..graph.chain import Chain, Store
from ..graph.code import Code
from ..graph.expr import SYMBOL_NAME, Expr
from ..graph.nodes import Buffer, Constant, Expand, Node
from ..kernel.kernels import Build
from ..kernel.lower.sections import Section
from ..kernel.lower.values import Address, Axis, Computed, Folded, Index, Load, Position, Scalar, Value
from ..kernel.schedule.tiling import Tiling, outermost_first


def with_names(text: str, names: Mapping[Expr, str]) -> str:
    """Call each symbol after the argument that it comes from."""
    known = {repr(symbol): name for symbol, name in names.items()}
    return re.sub(rf"\b({SYMBOL_NAME})\b", lambda symbol: known.get(symbol[0], symbol[0]), text)


def stages_text(chain: Chain, built: Build) -> str:
    parts = [f"# Chain\n{chain_text(chain)}"]
    for launch in built.launches:
        if isinstance(launch, Store):
            parts.append(f"# cuBLAS\n{launch.target} = product({', '.join(map(str, launch.value.operands))})")
            continue
        for title, text in (("Lowered", section_text), ("Tiling", tiling_text)):
            parts.append("\n".join([f"# {title}: {launch.name}", *itertools.starmap(text, launch.tilings.items())]))
        parts.append(f"# Source\n{launch.source[launch.source.index('@triton') :].rstrip()}")
    return "\n\n".join(parts)


def chain_text(chain: Chain) -> str:
    """Broadcasts are left out."""
    code, names, numbers = Code(), dict[Node, str](), itertools.count()
    lines = []
    for node in chain.nodes():
        operands = [names[operand] for operand in node.operands]
        if isinstance(node, Constant | Expand):
            names[node] = repr(node.value) if isinstance(node, Constant) else operands[0]
            continue
        names[node] = code.name(node.name if isinstance(node, Buffer) else node.label or f"v{next(numbers)}")
        head = f"{names[node]}: {_dtype(node)}{list(node.shape)}"
        if isinstance(node, Buffer):
            lines.append(f"{'input' if node in chain.inputs else 'output'} {head}")
            continue
        rule = node.rule
        fields = [f"{key}={item}" for key, item in node.fields.items() if item is not rule and (item or key == "axis")]
        lines.append(f"{head} = {rule or type(node).__name__.lower()}({', '.join([*operands, *fields])})")
    return "\n".join([*lines, *(f"store {names[store.target]} = {names[store.value]}" for store in chain.stores)])


def section_text(section: Section, tiling: Tiling) -> str:
    code, names, numbers = Code(), _axis_names(section, tiling), itertools.count()
    lines = [f"for {', '.join(f'{names[axis]} < {axis.extent}' for axis in list(names))}:"]  # type: ignore[attr-defined]

    def index(own: Index) -> str:
        terms = [names[value] + (f" * {step}" if step != 1 else "") for value, step in own.terms]
        return " + ".join([*terms, *([str(own.offset)] if own.offset or not terms else [])])

    def guarded(text: str, conditions: Any) -> str:
        return f"{text} if {' and '.join(names[condition] for condition in conditions)}" if conditions else text

    for value in (value for value in section.values if value not in names):
        operands = ", ".join(names[operand] for operand in value.operands)
        match value:
            case Scalar():
                names[value] = repr(value.number)
            case Address():
                is_flat = any(term not in names for own in value.indexes for term in own.values)
                where = [f"flat {index(value.offset)}"] if is_flat else map(index, value.indexes)
                names[value] = f"{value.buffer.name}[{', '.join(where)}]"
            case Position():
                names[value] = f"({index(value.index)})"
            case Load():
                names[value] = guarded(names[value.address], value.conditions)
            case Folded() | Computed():
                over = f" over {', '.join(names[axis] for axis in value.reduced)}" if value.reduced else ""
                names[value] = code.name(value.label or f"v{next(numbers)}")
                lines.append(f"  {names[value]}: {_dtype(value)} = {value.step}({operands}{over})")
            case _:
                names[value] = f"{type(value).__name__}({operands})"
    for write in section.writes:
        line = f"  {names[write.address]} {'+=' if write.summed else '='} {names[write.value]}"
        lines.append(guarded(line, write.conditions))
    return "\n".join(lines)


def tiling_text(section: Section, tiling: Tiling) -> str:
    names = _axis_names(section, tiling)

    def facts(axis: Axis) -> Iterator[str]:
        block = tiling.blocks[axis]
        yield (
            f"all {axis.extent}, padded to {block}"
            if 0 < axis.length < block
            else f"{block} of {axis.extent} at a time"
        )
        yield f"vectors of {min(tiling.vectors[axis], block)}"
        if axis in tiling.spread:
            yield f"{'a cluster of' if axis is tiling.clustered else 'spread over'} {tiling.spread[axis]} programs"
        yield from ["looped"] * (axis in tiling.looped)

    options = ("wraps", "registers", "stages", "ahead", "late_tables", "fence", "bypass_l1")
    chosen = [f"{name}={item}" for name in options if (item := getattr(tiling, name)) != getattr(Tiling, name)]
    lines = [f"{tiling.schedule}: {tiling.threads} threads, {tiling.rows} row{'s' * (tiling.rows > 1)} at a time"]
    lines += [f"  {names[axis]}: {', '.join(facts(axis))}" for axis in tiling.blocks]
    return "\n".join([*lines, *([f"  {', '.join(chosen)}"] if chosen else [])])


def _axis_names(section: Section, tiling: Tiling) -> dict[Value, str]:
    code, outer = Code(), [*section.groups, *section.rows]
    axes = [*outer, *outermost_first(tiling.blocks)]
    return {axis: code.name("row" if axis in outer else "group" if axis.rank else "col") for axis in axes}


def _dtype(item: Node | Value) -> str:
    return str(item.dtype).removeprefix("torch.")
