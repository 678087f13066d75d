"""A chain and its operands' layouts into kernels: source, parameters and a number of programs."""

from __future__ import annotations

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
from .dispatch import dispatch
from .layout import Layout
from .lowering import lower
from .parameters import Parameter, Parameters
from .sections import Section, sections
from .target import Target
from .tiling import tile

# Row counts below this are counted in 32 bits, with room for a last tile that overshoots.
NARROW_COUNT = 2**30

_HELPERS = sorted({name for step in STEPS.values() for name in re.findall(r"(?<![.\w])[a-z]\w+(?=[()])", step.triton or "")} - {"float"})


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
    threads = max(target.warp_size, *(tile(part, layouts, target).threads for part in parts))
    tilings = {part: tile(part, layouts, target, threads) for part in parts}
    hazards.check(parts, [[*tiling.spread, *tiling.looped] for tiling in tilings.values()])
    name = code.name(f"{name}_kernel")
    programs = dispatch(code, parameters, tilings, target, names, chunks)
    body = _without_dead_lines(code.lines)
    words = set(re.findall(r"\w+", body))
    used = parameters.used(words)
    imports = ["import triton", "import triton.language as tl"]
    imports += ["from triton.language.extra import libdevice"] * ("libdevice" in words)
    if helpers := [helper for helper in _HELPERS if re.search(rf"(?<![.\w]){helper}\b", body)]:
        imports += ["", f"from fusechain.steps.device import {', '.join(helpers)}"]
    signature = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in used)}):"
    return Kernel(name, "\n".join([*imports, "", "", signature, body, ""]), used, threads, programs)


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
