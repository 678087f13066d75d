"""The Python that rebuilds a function's result from its buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..graph import expr
from ..graph.chain import Node, UnsupportedError
from ..graph.code import Code
from ..graph.expr import Expr, source
from ..tracing import captured


def render(result: Any, variables: Mapping[Node, str], code: Code) -> str:
    def text(item: Any) -> str:
        if isinstance(item, Node):
            return variables[item] if item.op == "buffer" else text(item.operands[0]) + _view(item)
        if isinstance(item, Expr):
            return source(item)
        if isinstance(item, list | tuple):
            parts = "".join(f"{text(part)}, " for part in item)
            if hasattr(item, "_make"):
                return f"{code.constant(type(item))}({parts})"
            return f"[{parts}]" if isinstance(item, list) else f"({parts})"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{code.constant(key)}: {text(part)}' for key, part in item.items())}}}"
        if captured.is_constant(item):
            return code.constant(item)
        if dataclasses.is_dataclass(item):
            fields = [(field, text(getattr(item, field.name))) for field in dataclasses.fields(item)]
            parts = ", ".join(f"{field.name}={part}" if field.kw_only else part for field, part in fields)
            return f"{code.constant(type(item))}({parts})"
        raise UnsupportedError(f"a fused function can't return a {type(item).__name__}")

    return text(result)


def _view(node: Node) -> str:
    if node.op == "slice":
        axis, start, step = node.attrs
        stop = expr.total(start, expr.product(node.shape[axis], step))
        return f"[{':, ' * axis}{source(start)}:{source(stop)}:{step}]"
    if node.op == "detach":
        return ".detach()"
    return f".{node.op}({list(node.attrs if node.op == 'permute' else node.shape)})"
