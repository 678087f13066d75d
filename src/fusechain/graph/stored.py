"""A chain as JSON, which is how an exported program holds it.

Reading accepts only known operators, dtypes and plain numbers, and names are cleaned before they reach generated
source, so the text can't carry code. A change to a step's name, attributes or meaning needs a new `VERSION`, and a
migration here.
"""

from __future__ import annotations

import json
from typing import Any

import torch

from . import expr, nodes
from .chain import Chain, Store
from .expr import Expr
from .nodes import REDUCERS, STEPS, Buffer, Node, Permute, Pointwise, Reduction

VERSION = 1

# A node is stored as the name of its kind, its step or its reducer; operands; shape; dtype; and its fields in order.
KINDS: dict[str, Any] = {
    **{kind.__name__.lower(): kind for kind in (Buffer, nodes.Iota, nodes.Empty, nodes.Copy, nodes.Cat, nodes.Product)},
    **{kind.__name__.lower(): kind for kind in (nodes.Reshape, nodes.Expand, nodes.Detach, nodes.Slice, Permute)},
    **{"number": nodes.Constant, "take": nodes.Gather, "refuse_gradient": nodes.RefuseGradient, "pick": nodes.Pick},
}
_NAMES = {kind: name for name, kind in KINDS.items()}


def dumps(chain: Chain) -> str:
    positions = {node: position for position, node in enumerate(chain.nodes())}

    def plain(item: Any) -> Any:
        if isinstance(item, Expr):
            return {item.op: item.args}
        return positions[item] if isinstance(item, Node) else str(item).removeprefix("torch.")

    content = {
        "version": VERSION,
        "name": chain.name,
        "symbols": chain.symbols,
        "nodes": [[name, x.operands, x.shape, x.dtype, fields] for x in positions for name, fields in [_entry(x)]],
        "inputs": chain.inputs,
        "outputs": chain.outputs,
        "stores": [[store.target, store.value] for store in chain.stores],
    }
    return json.dumps(content, default=plain, separators=(",", ":"))


def _entry(node: Node) -> tuple[str, Any]:
    if isinstance(node, Pointwise):
        return node.step.name, ()
    if isinstance(node, Reduction):
        return node.reducer.name + f".{node.result}" * bool(node.result), node.axes
    fields = node.axes if isinstance(node, Permute) else [item for item in node.fields.values() if item is not None]
    return _NAMES[type(node)], fields


def loads(text: str) -> Chain:
    content = json.loads(text)
    if content["version"] != VERSION:
        raise ValueError(f"the chain has format {content['version']}, but this fusechain reads {VERSION}; upgrade it")
    found: list[Any] = []
    for name, operands, shape, dtype, fields in content["nodes"]:
        (name, _, result), kind = str(name).partition("."), getattr(torch, dtype, None)
        if name not in {*KINDS, *STEPS, *REDUCERS} or not isinstance(kind, torch.dtype):
            raise ValueError(f"the chain has a step {name!r} of dtype {dtype!r}, which this fusechain doesn't know")
        common = (tuple(found[position] for position in operands), _numbers(shape), kind)
        own: Any = (str(fields[0]), _numbers(fields[1])) if name == "buffer" else _numbers(fields)
        if name in KINDS:
            found.append(KINDS[name](*common, *([own] if name == "permute" else own)))
        elif name in STEPS:
            found.append(Pointwise(*common, STEPS[name]))
        else:
            found.append(Reduction(*common, REDUCERS[name], own, int(result or 0)))
    inputs, outputs = (tuple(found[position] for position in content[key]) for key in ("inputs", "outputs"))
    stores = tuple(Store(found[target], found[value]) for target, value in content["stores"])
    return Chain(str(content["name"]), _numbers(content["symbols"]), inputs, outputs, stores)


def _numbers(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_numbers, item))
    if isinstance(item, dict):
        ((op, args),) = item.items()
        if op in ("int", "float") and [type(arg) for arg in args] == [int] and args[0] >= 0:
            return Expr(op, tuple(args))
        if op in ("sum", "product", *expr.OPERATORS):
            return expr.apply(op, *_numbers(args))
    if not isinstance(item, int | float):
        raise ValueError(f"the chain has {item!r} where a number must be")
    return item
