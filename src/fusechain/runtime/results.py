"""The Python that rebuilds a function's result from its buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..graph import expr, tree
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, source
from ..graph.nodes import Buffer, Detach, Expand, Node, Permute, Reshape, Slice


def render(result: Any, variables: Mapping[Node, str], code: Code) -> str:
    def text(item: Any) -> str:
        if isinstance(item, Node):
            return variables[item] if isinstance(item, Buffer) else text(item.operands[0]) + _view(item, code)
        if isinstance(item, Expr):
            return source(item)
        if (found := tree.branch(item)) is None or (tree.is_frozen(item) and tree.is_constant(item)):
            if not tree.is_constant(item):
                raise UnsupportedError(f"a fused function can't return a {type(item).__name__}")
            return code.constant(item)
        keys, parts = found.keys, list(map(text, found.items))
        if found.is_record:
            return f"{code.constant(tree.build_record)}({code.constant(found.kind)}, {keys}, [{', '.join(parts)}])"
        if found.kind not in (dict, list, tuple):
            return f"{code.constant(torch.Size if found.kind is tree.Shape else found.kind)}([{', '.join(parts)}])"
        if found.kind is dict:
            return f"{{{', '.join(map('{}: {}'.format, map(code.constant, keys), parts))}}}"
        return f"[{', '.join(parts)}]" if found.kind is list else f"({''.join(map('{}, '.format, parts))})"

    return text(result)


def _view(node: Node, code: Code) -> str:
    match node:
        case Slice(axis=axis, start=start, step=step):
            stop = expr.total(start, expr.product(node.shape[axis], step))
            return f"[{':, ' * axis}{source(start)}:{source(stop)}:{step}]"
        case Permute():
            return f".permute({list(node.axes)})"
        case Reshape() | Expand():
            return f".{type(node).__name__.lower()}({list(node.shape)})"
    return ".detach()" if isinstance(node, Detach) else f".view({code.constant(node.dtype)})"
