"""A chain and its operands' layouts into kernels: source, parameters and a number of programs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain, Node, UnsupportedError
from ..graph.code import Code
from ..graph.expr import Expr, Size
from ..steps import STEPS
from . import layout, partition
from .codegen.dispatch import dispatch
from .codegen.parameters import Parameters
from .kernels import INT32_COUNT, Build, Kernel
from .lower import hazards
from .lower.lowering import lower
from .lower.sections import Section, sections
from .schedule.loads import place_loads
from .schedule.schedules import tile
from .schedule.tiling import Tiling, cluster_of
from .target import Target

# The functions in `steps.device` that a kernel may call.
_CALLED = {name for step in STEPS.values() for name in re.findall(r"(?<![.\w])[a-z]\w+(?=[()])", step.triton or "")}
_HELPERS = sorted(_CALLED - {"float"} | {"issue_loads", "join_cluster", "prefetch", "reduce_cluster", "reduce_tile"})


def build(
    chain: Chain, tensors: Sequence[torch.Tensor], values: Mapping[Expr, Any], target: Target, names: Mapping[Expr, str]
) -> Build:
    """For inputs laid out like `tensors`. `values` gives the symbols in that call, and `names` their arguments."""
    inputs = [layout.of_tensor(node, tensor, slot) for slot, (node, tensor) in enumerate(zip(chain.inputs, tensors))]
    stages, scratch = partition.stages(chain.stores)
    layouts = dict(zip(chain.inputs, inputs)) | {node: layout.of_buffer(node) for node in (*chain.outputs, *scratch)}
    try:
        lowered = [found for stores in stages if (found := sections(lower(stores, layouts), layouts))]
    except RecursionError:
        raise UnsupportedError(f"{chain.name} is too long a chain: split it in two") from None
    counts = {part.count([*part.groups, *part.rows]): None for parts in lowered for part in parts}
    fits_int32 = all(expr.substitute(count, values) < INT32_COUNT for count in counts)
    chunks: dict[Expr, Size] = {node.shape[0]: 1 for node in scratch if isinstance(node.shape[0], Expr)}
    kernels = []
    for name, parts in zip([chain.name, f"{chain.name}_sums"], lowered):
        code = Code(["tl", "triton", "libdevice", "float", *_HELPERS])
        parameters = Parameters(code, layouts, names, torch.int32 if fits_int32 else torch.int64)
        tilings = {}
        for tiler in tile(parts, layouts, target):
            place_loads(tiler, target, parts)
            tilings[tiler.section] = tiler.tiling
        kernels.append(_kernel(code.name(f"{name}_kernel"), tilings, code, parameters, target, chunks))
    narrow = tuple(count for count in counts if fits_int32 and isinstance(count, Expr))
    traffic = expr.total(*map(_traffic, lowered))
    return Build(tuple(kernels), layouts, tuple(scratch), chunks, narrow, traffic)


def _kernel(
    name: str,
    tilings: Mapping[Section, Tiling],
    code: Code,
    parameters: Parameters,
    target: Target,
    chunks: dict[Expr, Size],
) -> Kernel:
    hazards.check({section: [*tiling.spread, *tiling.looped] for section, tiling in tilings.items()})
    programs = dispatch(code, parameters, tilings, target, chunks)
    body = _without_dead_lines(code.lines)
    words = set(re.findall(r"\w+", body))
    used = parameters.used(words)
    imports = ["import triton", "import triton.language as tl"]
    imports += ["from triton.language.extra import libdevice"] * ("libdevice" in words)
    if helpers := [helper for helper in _HELPERS if re.search(rf"(?<![.\w]){helper}\b", body)]:
        imports += ["", f"from fusechain.steps.device import {', '.join(helpers)}"]
    signature = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in used)}):"
    source = "\n".join([*imports, "", "", signature, body, ""])
    tiling = max(tilings.values(), key=lambda tiling: tiling.registers or 0)
    return Kernel(name, source, used, tiling.threads, tiling.registers, programs, cluster_of(tilings.values()))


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
