"""A chain as JSON, which is how an exported program holds it.

Reading accepts only known operators, dtypes and plain numbers, and names are cleaned before they reach generated
source, so the text can't carry code. A change to a step's name, attributes or meaning needs a new `VERSION`, and a
migration here.
"""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

import torch

from . import expr
from .chain import Chain, Node, Store
from .expr import Expr

VERSION = 1


def dumps(chain: Chain) -> str:
    places = {node: place for place, node in enumerate(chain.nodes())}

    def plain(item: Any) -> Any:
        if isinstance(item, Expr):
            return {item.op: item.args}
        return places[item] if isinstance(item, Node) else str(item).removeprefix("torch.")

    content = {
        "version": VERSION,
        "name": chain.name,
        "symbols": chain.symbols,
        "nodes": [[node.op, node.operands, node.shape, node.dtype, node.attrs] for node in places],
        "inputs": chain.inputs,
        "outputs": chain.outputs,
        "stores": [[store.target, store.value] for store in chain.stores],
    }
    return json.dumps(content, default=plain, separators=(",", ":"))


def loads(text: str, steps: Container[str]) -> Chain:
    content = json.loads(text)
    if content["version"] != VERSION:
        raise ValueError(f"the chain has format {content['version']}, but this fusechain reads {VERSION}; upgrade it")
    nodes: list[Node] = []
    for op, operands, shape, dtype, attrs in content["nodes"]:
        if op not in steps or not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise ValueError(f"the chain has a step {op!r} of dtype {dtype!r}, which this fusechain doesn't know")
        attrs = (str(attrs[0]), _numbers(attrs[1])) if op == "buffer" else _numbers(attrs)
        nodes.append(Node(op, tuple(nodes[n] for n in operands), _numbers(shape), getattr(torch, dtype), attrs))
    inputs, outputs = (tuple(nodes[place] for place in content[key]) for key in ("inputs", "outputs"))
    stores = tuple(Store(nodes[target], nodes[value]) for target, value in content["stores"])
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
