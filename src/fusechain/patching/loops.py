"""Reading the `forward` that loops over a model's blocks.

Dynamo can't end a graph within a loop, so it captures no part of that function. The statements after the loop, its
*tail*, are therefore compiled into a function of their own.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import linecache
import re
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

LARGE = 2**22  # Elements. Arithmetic on fewer isn't worth a capture.
_TAIL = "fusechain_tail"
# As in ``layer in self.layers[:count]: x = layer(x)``, or ``n, layer in enumerate(self): x, y = layer(x)[0]``.
_PLAIN_LOOP = re.compile(
    r"(\w+, )?(?P<item>\w+) in (?(1)enumerate\()self(\.(?P<list>\w+))?(\[[\w.]*:[\w.]*\])?(?(1)\)): "
    r"[\w, ()]+ = (?P=item)\(.*\)(\[\d\])?"
)
_SEES_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_originals = weakref.WeakKeyDictionary[types.CodeType, types.CodeType]()  # Of the functions that were split.


@functools.lru_cache(maxsize=256)
def _definition(code: types.CodeType) -> ast.FunctionDef | None:
    """None without a source that still compiles to this very code."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        is_current = code in _codes(compile(tree, code.co_filename, "exec", dont_inherit=True))
    except SyntaxError:
        return None
    functions = (node for node in ast.walk(tree) if is_current and isinstance(node, ast.FunctionDef))
    return next((x for x in functions if [*x.decorator_list, x][0].lineno == code.co_firstlineno), None)  # type: ignore[attr-defined]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from (inner, *_codes(inner))


def _nodes(trees: Iterable[ast.AST], kind: Any) -> list[Any]:
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def _names(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _nodes(trees, ast.Name)}


@functools.lru_cache(maxsize=256)
def list_called_at(code: types.CodeType, line: int) -> str | None:
    """The attribute whose items a loop calls in order at this line, or "" if it loops over `self`.

    None if the loop does anything else, which could change a block's result or keep it.
    """
    loops = _nodes(filter(None, [_definition(_originals.get(code, code))]), ast.For | ast.While)
    loop, *inner = [x for x in loops if x.body[0].lineno <= line <= x.body[-1].end_lineno] or [None]
    if inner or not isinstance(loop, ast.For) or len(_nodes(loop.body, ast.Call | ast.NamedExpr)) != 1:
        return None
    header = f"{ast.unparse(loop.target).strip('()')} in {ast.unparse(loop.iter)}"
    found = _PLAIN_LOOP.fullmatch(f"{header}: {ast.unparse(loop.body[0])}") if len(loop.body) == 1 else None
    return found["list"] or "" if found else None


class Split:
    """A copy of a `forward`, with its decorators, that hands its tail to `run` if that computes with a large tensor."""

    def __init__(self, forward: Any, run: Callable[[Any, Any], Any], stacks: Collection[str]) -> None:
        """`stacks` are the attributes that hold blocks. A tail that calls one would take them all into its capture."""
        self.always, self._stacks = False, stacks
        self._original, self._inner, self._run = forward, inspect.unwrap(forward), run
        self._code, self._defaults = (getattr(self._inner, name, None) for name in ("__code__", "__defaults__"))
        self._tails: dict[tuple[str, ...], types.FunctionType] = {}
        self.forward = self._split() if isinstance(self._inner, types.FunctionType) else None

    def is_of(self, forward: Any) -> bool:
        inner = self._inner
        is_edited = self.forward and (inner.__code__ is not self._code or inner.__defaults__ is not self._defaults)
        return forward is self._original and not is_edited

    def _split(self) -> Callable[..., Any] | None:
        code = self._inner.__code__
        # With `labels`, the tail has a loss, which is fused outside any capture.
        if code.co_freevars or "labels" in code.co_varnames or _SEES_FRAME & {*code.co_names}:
            return None
        if not (whole := _definition(code)) or _nodes([whole], ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom):
            return None
        start = max((n + 1 for n, x in enumerate(whole.body) if _nodes([x], ast.For)), default=len(whole.body))
        self._whole, self._tail = whole, whole.body[start:]
        self._read, self._operands = sorted(_names(self._tail)), _names(_nodes(self._tail, ast.BinOp))
        for node in reversed(_nodes(self._tail, ast.Assign)):  # What an operand is made from counts too.
            self._operands |= _names([node.value]) if self._operands & _names(node.targets) else set()
        assigned = {x.id for x in _nodes(self._tail, ast.Name) if not isinstance(x.ctx, ast.Load)}
        if not self._operands or assigned & {*code.co_cellvars}:  # An inner function would miss the new value.
            return None
        # A `del` in the tail would free nothing.
        if _nodes(self._tail, ast.Delete) or any(x.attr in self._stacks for x in _nodes(self._tail, ast.Attribute)):
            return None
        parameters, handing = copy.deepcopy(whole.args), ast.parse(f"if {_TAIL}.pays(): return {_TAIL}.run()").body
        parameters.kwonlyargs.append(ast.arg(_TAIL))
        parameters.kw_defaults.append(None)
        for node in _nodes([*handing, parameters.kwonlyargs[-1]], ast.AST):
            ast.copy_location(node, self._tail[0])
        inner = self._compiled(parameters, [*whole.body[:start], *handing, *self._tail])
        inner.__defaults__, inner.__kwdefaults__ = self._defaults, {**(self._inner.__kwdefaults__ or {}), _TAIL: self}
        _originals[inner.__code__] = code
        is_same = {*code.co_names} <= {*inner.__code__.co_names}  # Outside its class, a private name is another name.
        return _rewrapped(self._original, functools.update_wrapper(inner, self._inner)) if is_same else None

    def _compiled(self, parameters: ast.arguments, body: list[ast.stmt]) -> types.FunctionType:
        definition, filename = copy.copy(self._whole), self._inner.__code__.co_filename
        definition.args, definition.body, definition.decorator_list = parameters, body, []
        flags = self._inner.__code__.co_flags & __future__.annotations.compiler_flag
        module = compile(ast.fix_missing_locations(ast.Module([definition], [])), filename, "exec", flags, True)
        code = next(x for x in _codes(module) if x.co_name == definition.name)
        return types.FunctionType(code, self._inner.__globals__)

    def pays(self) -> bool:
        operands = map(sys._getframe(1).f_locals.get, self._operands)
        return any(isinstance(x, Tensor) and (self.always or x.numel() >= LARGE) for x in operands)

    def run(self) -> Any:
        variables = sys._getframe(1).f_locals
        names = tuple(name for name in self._read if name in variables)
        if names not in self._tails:
            parameters = ast.arguments([], list(map(ast.arg, names)), None, [], [], None, [])
            self._tails[names] = self._compiled(parameters, self._tail)
        return self._run(self._tails[names], tuple(variables[name] for name in names))


def _rewrapped(function: Any, innermost: Any) -> Any:
    """A copy of a function's decorators around another function. None unless each is a closure over what it wraps."""
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return innermost
    cells, held = getattr(function, "__closure__", None) or (), types.CellType(wrapped)
    holding = [cell for cell in cells if cell != types.CellType() and cell.cell_contents is wrapped]
    if len(holding) != 1 or not isinstance(function, types.FunctionType):
        return None
    held.cell_contents = _rewrapped(wrapped, innermost)
    closure = tuple(held if cell is holding[0] else cell for cell in cells)
    made = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return held.cell_contents and functools.update_wrapper(made, function)
