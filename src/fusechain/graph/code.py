"""Python under construction, as statements. Kernels and call plans are both written with it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import hashlib
import keyword
import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .expr import SYMBOL_NAME

T = TypeVar("T")
LONGEST_EXPRESSION = 90  # In characters, after inlining.

_OPPOSITES = {ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}
_OPPOSITES |= {opposite: test for test, opposite in _OPPOSITES.items()}  # type: ignore[misc]


@dataclass(eq=False)
class Statement:
    form: str  # Its text, with ``{}`` for the expression.
    expression: ast.expr
    defines: str = ""  # The variable, if defining that is all it does.
    is_temporary: bool = False  # Its variable's name tells a reader nothing.
    body: list[Statement] = field(default_factory=list)


class Code:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.statements: list[Statement] = []
        self.constants: dict[str, Any] = {}
        self.definitions: dict[str, Statement] = {}
        self._taken = {*keyword.kwlist, *vars(builtins), *reserved}
        self._stems: dict[str, str] = {}
        self._scope = self.statements

    def add(self, expression: str, form: str = "{}") -> Statement:
        self._scope.append(Statement(form, parse(expression or "None")))
        return self._scope[-1]

    @contextlib.contextmanager
    def block(self, form: str, expression: str = "") -> Iterator[None]:
        outside, self._scope = self._scope, self.add(expression, f"{form}:").body
        yield
        self._scope = outside

    def name(self, wanted: str) -> str:
        """An unused identifier like `wanted`. Users' names pass through here, so they can't carry code."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:48]
        name = stem = stem if stem[:1].isalpha() and not re.fullmatch(SYMBOL_NAME, stem) else f"v{stem}"
        count = 1
        while name in self._taken:
            name, count = f"{stem}_{count + 1}", count + 1
        self._taken.add(name)
        self._stems[name] = stem
        return name

    def assign(self, wanted: str, expression: str, *, is_temporary: bool = False) -> str:
        name = self.name(wanted)
        statement = self.definitions[name] = self.add(expression, f"{name} = {{}}")
        statement.defines, statement.is_temporary = name, is_temporary
        return name

    def rename(self, name: str, wanted: str) -> str:
        """For a variable that nothing reads yet."""
        statement, new = self.definitions[name], self.name(wanted)
        statement.form, statement.defines, statement.is_temporary = f"{new} = {{}}", new, False
        self.definitions[new] = statement
        return new

    def unpack(self, names: Iterable[str], expression: str) -> None:
        self.add(expression, f"[{', '.join(names)}] = {{}}")

    def require(self, *conditions: str) -> None:
        """In a plan: give up on the call unless all hold."""
        if conditions:
            test = self.add(" and ".join(f"({condition})" for condition in conditions), "if {}: return MISS")
            test.expression = _negated(test.expression)

    def constant(self, value: Any, wanted: str = "") -> str:
        """The name of a global that holds `value`."""
        name = next((name for name, held in self.constants.items() if held is value), None)
        if name is None:
            own = str(wanted or getattr(value, "__name__", None) or type(value).__name__.lower())
            own = str(value) if own == "dtype" else own
            name = own if getattr(builtins, own, self) is value else self.name(own)
        self.constants[name] = value
        return name

    def simplify(self) -> set[str]:
        """Drop unused definitions, and inline temporaries into the next statement. Returns the names that are read."""
        uses = Counter[str]()
        _drop_unused(self.statements, uses)
        _inline(self.statements, uses)
        return set(uses)

    def renumbered(self, read: set[str]) -> dict[str, str]:
        """Names for the variables that are `read`, without the gaps that those have left which are gone."""
        self._taken -= self.definitions.keys()
        return {name: self.name(self._stems[name]) for name in self.definitions if name in read}

    def text(self, header: str, names: Mapping[str, str] | None = None) -> str:
        """The statements as a function's body. Variables are printed under their new `names`."""
        return "\n".join([header, *_lines(self.statements, "    ", names or {}), ""])


def parse(expression: str) -> ast.expr:
    return despite_threads(lambda: ast.parse(expression, mode="eval").body)


def despite_threads(work: Callable[[], T]) -> T:
    """Before 3.11.8 and 3.12.2, Python's parser may fail if another thread parses at the same time."""
    for _ in range(3):
        with contextlib.suppress(SystemError):
            return work()
    return work()


def _variables(expression: ast.AST) -> list[ast.Name]:
    """By hand, since `ast.walk` would take a tenth of a first call."""
    found, waiting = [], [expression]
    while waiting:
        node = waiting.pop()
        if type(node) is ast.Name:
            found.append(node)
        elif type(node) is list:
            waiting += node
        elif type(node) is not ast.Constant and isinstance(node, ast.AST):
            waiting += [getattr(node, field) for field in node._fields]
    return found


def _negated(test: Any) -> ast.expr:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.BoolOp):
        return ast.BoolOp(ast.Or() if isinstance(test.op, ast.And) else ast.And(), list(map(_negated, test.values)))
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and (opposite := _OPPOSITES.get(type(test.ops[0]))):  # type: ignore[arg-type]
        return ast.Compare(test.left, [opposite()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def _drop_unused(statements: list[Statement], uses: Counter[str]) -> None:
    kept = []
    for statement in reversed(statements):
        if not statement.defines or uses[statement.defines]:
            _drop_unused(statement.body, uses)
            uses.update(variable.id for variable in _variables(statement.expression))
            kept.append(statement)
    statements[:] = reversed(kept)


@dataclass
class _Substitution(ast.NodeTransformer):
    definition: Statement

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.definition.expression if node.id == self.definition.defines else node


def _inline(statements: list[Statement], uses: Counter[str]) -> None:
    """Only neighbours are joined, so that the work stays in its order."""
    kept: list[Statement] = []
    for statement in statements:
        _inline(statement.body, uses)
        while kept and kept[-1].is_temporary and uses[kept[-1].defines] == 1 and not statement.body:
            is_user = any(variable.id == kept[-1].defines for variable in _variables(statement.expression))
            if not is_user or sum(len(ast.unparse(x.expression)) for x in (kept[-1], statement)) > LONGEST_EXPRESSION:
                break
            del uses[kept[-1].defines]
            statement.expression = _Substitution(kept.pop()).visit(statement.expression)
        kept.append(statement)
    statements[:] = kept


def _lines(statements: list[Statement], indent: str, names: Mapping[str, str]) -> Iterator[str]:
    for statement in statements:
        for variable in _variables(statement.expression) if names else ():
            variable.id = names.get(variable.id, variable.id)
        form = "".join([names.get(word, word) for word in re.split(r"(\w+)", statement.form)])
        yield (indent + form.replace("{}", ast.unparse(statement.expression))).rstrip()
        yield from _lines(statement.body, indent + "    ", names)


def execute(source: str, namespace: dict[str, Any], *, keep_source: bool = False) -> dict[str, Any]:
    """Run generated source. It never touches the disk; `keep_source` lets `inspect` find it all the same."""
    filename = f"<fusechain {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    if keep_source:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": "fusechain.generated", **namespace}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
