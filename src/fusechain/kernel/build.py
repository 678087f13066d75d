"""A chain and its operands' layouts into kernels: source, parameters and a number of programs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain, Store
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, Size
from ..graph.nodes import Node
from . import layout
from .codegen.dispatch import dispatch
from .codegen.parameters import Parameters
from .kernels import INT32_COUNT, Build, Kernel
from .layout import Layout
from .lower import hazards
from .lower.lowering import lower
from .lower.sections import Section, sections
from .partition import Partition
from .schedule.schedules import schedule
from .schedule.tiling import Tiling, cluster_of
from .target import Target

ROW_VECTOR = 8


def build(
    chain: Chain, tensors: Sequence[torch.Tensor], values: Mapping[Expr, Any], target: Target, names: Mapping[Expr, str]
) -> Build:
    """For inputs laid out like `tensors`. `values` gives the symbols in that call, and `names` their arguments."""
    partition = Partition(chain, values, target)
    layouts: dict[Node, Layout] = {node: layout.of_buffer(node) for node in (*chain.outputs, *partition.scratch)}
    layouts |= {node: layout.of_tensor(node, x, slot) for slot, (node, x) in enumerate(zip(chain.inputs, tensors))}
    try:
        lowered = [sections(lower(stage.stores, layouts), layouts) for stage in partition.stages]
    except RecursionError:
        raise UnsupportedError(f"{chain.name} is too long a chain: split it in two") from None
    small = {expr.apply("lt", part.count(list(part.outer)), INT32_COUNT): None for parts in lowered for part in parts}
    fits_int32 = all(expr.substitute(tuple(small), values))
    runs = list({part.extents[part.rows[-1]]: None for parts in lowered for part in parts if part.is_transposed})
    row_vector, is_that_vector = _row_vector(runs, values)
    divisors = dict.fromkeys(runs, row_vector)
    launches: list[Kernel | Store] = []
    for stage, parts in zip(partition.stages, lowered):
        launches += stage.library
        if parts:
            code = Code(["tl", "triton", "libdevice", "device"])
            parameters = Parameters(code, layouts, names, torch.int32 if fits_int32 else torch.int64, divisors)
            name = code.name(f"{chain.name}{stage.suffix}_kernel")
            launches.append(_kernel(name, schedule(parts, layouts, target), code, parameters, target))
    guards = (*partition.products.guards, *(test for test in small if fits_int32 and isinstance(test, Expr)))
    guards += is_that_vector
    operands = [node for x in launches if isinstance(x, Store) for node in (x.target, *x.value.operands)]
    traffic = expr.total(*map(_traffic, lowered), *(expr.product(*x.shape, x.dtype.itemsize) for x in operands))
    return Build(tuple(launches), layouts, tuple(partition.scratch), guards, traffic)


def _row_vector(runs: Sequence[Size], values: Mapping[Expr, Any]) -> tuple[int, tuple[Expr, ...]]:
    """How many rows a thread can take at once, where runs of these lengths lie together, and the guards for that."""

    def divides_all(count: int) -> Expr:
        return expr.apply("eq", expr.total(*(expr.apply("mod", run, count) for run in runs)), 0)

    vector = math.gcd(*expr.substitute(tuple(runs), values), ROW_VECTOR)
    # A better aligned call must not share the kernel: its sums would depend on which call came first.
    guards = [divides_all(vector), vector == ROW_VECTOR or expr.apply("not", divides_all(2 * vector))]
    return vector, tuple(guard for guard in guards if isinstance(guard, Expr))


def _kernel(name: str, tilings: Mapping[Section, Tiling], code: Code, parameters: Parameters, target: Target) -> Kernel:
    hazards.check({section: [*tiling.spread, *tiling.looped] for section, tiling in tilings.items()})
    programs, splits = dispatch(code, parameters, tilings, target)
    read = code.simplify()
    used = parameters.used(read)
    lines = ["import triton", "import triton.language as tl"]
    lines += ["from triton.language.extra import libdevice"] * ("libdevice" in read)
    lines += ["", "from fusechain.steps import device"] * ("device" in read)
    lines += ["", "", "@triton.jit", f"def {name}({', '.join(parameter.name for parameter in used)}):"]
    source = code.text("\n".join(lines), code.renumbered(read)).replace("'", '"')
    tiling, cluster = max(tilings.values(), key=lambda tiling: tiling.registers or 0), cluster_of(tilings.values())
    return Kernel(name, source, used, tiling.threads, tiling.registers, programs, cluster, splits, tilings)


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
