"""Numbers that the host knows only at call time: leading sizes, strides and float arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Expr:
    """A symbol, or an operation on numbers. Integer sums and products are kept in a normal form."""

    op: str
    args: tuple[Any, ...]

    def __repr__(self) -> str:
        return self.text

    @functools.cached_property
    def text(self) -> str:
        """As a Python expression. Normal forms are sorted by it."""
        args = list(map(repr, self.args))
        if self.op in SYMBOLS:
            return self.op + "_".join(args)
        if self.op == "product":
            return f"({' * '.join(args[args[0] == '1' :])})"
        if self.op == "sum":
            return f"({' + '.join(args)})"
        return OPERATORS[self.op][0].format(*args)


Size = int | Expr
Number = int | float | Expr
Shape = tuple[Size, ...]
Order = tuple[int, ...]  # Axes, from the outermost in memory to the innermost.

SYMBOLS = ("int", "float", "stride", "splits", "resident")
SYMBOL_NAME = rf"({'|'.join(SYMBOLS)})[\d_]+|resident"  # What `source` calls one.


def reciprocal(value: float) -> float:
    return 1 / value if value else math.copysign(math.inf, value)


OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("({} + {})", operator.add),
    "sub": ("({} - {})", operator.sub),
    "mul": ("({} * {})", operator.mul),
    "truediv": ("({} / {})", operator.truediv),
    "floordiv": ("({} // {})", operator.floordiv),
    "mod": ("({} % {})", operator.mod),
    "pow": ("(({}) ** {})", operator.pow),
    "abs": ("abs({})", abs),
    "max": ("max({}, {})", max),
    "min": ("min({}, {})", min),
    "reciprocal": ("reciprocal({})", reciprocal),
    "eq": ("({} == {})", operator.eq),
    "lt": ("({} < {})", operator.lt),
    "le": ("({} <= {})", operator.le),
    "not": ("(not {})", operator.not_),
}

# What the text from `source` needs in scope.
NAMESPACE = {"reciprocal": reciprocal, "inf": math.inf, "nan": math.nan}


def is_float(number: Number) -> bool:
    if not isinstance(number, Expr):
        return isinstance(number, float)
    return number.op in ("float", "truediv", "reciprocal") or any(map(is_float, number.args))


def apply(op: str, *args: Any) -> Any:
    """Build ``op(*args)``, folded as far as it is known."""
    if op == "product" or (op == "mul" and not any(map(is_float, args))):
        return product(*args)
    if op == "sum" or (op == "add" and not any(map(is_float, args))):
        return total(*args)
    if not any(isinstance(arg, Expr) for arg in args):
        return OPERATORS[op][1](*args)
    if not any(map(is_float, args)):
        if op == "sub":
            return total(args[0], *(product(-1, term) for term in terms(args[1])))
        if op in ("floordiv", "mod") and (quotient := divide(*args)) is not None:
            return quotient if op == "floordiv" else 0
        if op in ("eq", "le", "lt") and args[0] == args[1]:
            return op != "lt"
    return Expr(op, args)


def factors(size: Size) -> tuple[int, tuple[Expr, ...]]:
    """Split a size into its constant coefficient and its symbolic factors."""
    if isinstance(size, int):
        return size, ()
    return (size.args[0], size.args[1:]) if size.op == "product" else (1, (size,))


def terms(size: Size) -> tuple[Size, ...]:
    return size.args if isinstance(size, Expr) and size.op == "sum" else (size,)


@functools.lru_cache(maxsize=128, typed=True)
def product(*sizes: Size) -> Size:
    coefficient = 1
    atoms: list[Expr] = []
    for size in sizes:
        constant, symbolic = factors(size)
        coefficient *= constant
        atoms += symbolic
    if not atoms or not coefficient:
        return coefficient
    if coefficient == 1 and len(atoms) == 1:
        return atoms[0]
    return Expr("product", (coefficient, *sorted(atoms, key=source)))


@functools.lru_cache(maxsize=128, typed=True)
def total(*sizes: Size) -> Size:
    counts = Counter[tuple[Expr, ...]]()
    for size in sizes:
        for term in terms(size):
            coefficient, atoms = factors(term)
            counts[atoms] += coefficient
    kept = [product(count, *atoms) for atoms, count in counts.items() if count]
    return Expr("sum", tuple(sorted(kept, key=source))) if len(kept) > 1 else kept[0] if kept else 0


def boundaries(sizes: Iterable[Size]) -> list[Size]:
    """Where each of consecutive runs starts, and where the last one ends."""
    found: list[Size] = [0]
    for size in sizes:
        found.append(total(found[-1], size))
    return found


def cancel(a: Size, b: Size) -> tuple[Size, Size]:
    """Take the common factors out of two sizes."""
    (m, left), (n, right) = factors(a), factors(b)
    common = math.gcd(m, n) or 1
    only_left, only_right = Counter(left) - Counter(right), Counter(right) - Counter(left)
    return product(m // common, *only_left.elements()), product(n // common, *only_right.elements())


def divide(size: Size, by: Size) -> Size | None:
    """The quotient, if the division is exact whatever the symbols' values."""
    if size == 0 and by != 0:
        return 0
    quotient, rest = cancel(size, by)
    return quotient if rest == 1 else None


def ceil_divide(size: Size, by: Size) -> Size:
    return size if by == 1 else apply("floordiv", total(size, by, -1), by)


def substitute(item: Any, values: Mapping[Expr, Any]) -> Any:
    """Replace symbols in a number, or in nested tuples of numbers."""
    if isinstance(item, tuple):
        return tuple([part if type(part) is int else substitute(part, values) for part in item])
    if not isinstance(item, Expr):
        return item
    if item.op in SYMBOLS:
        value = values.get(item)
        return item if value is None else value if type(value) is int else substitute(value, values)
    args = substitute(item.args, values)
    # An operation on plain numbers may have been left unfolded on purpose, and is folded here.
    return item if all(map(operator.is_, args, item.args)) and any(symbols(item)) else apply(item.op, *args)


def symbols(item: Any) -> Iterator[Expr]:
    if isinstance(item, Expr) and item.op in SYMBOLS:
        yield item
    elif isinstance(item, Expr | tuple):
        for part in item.args if isinstance(item, Expr) else item:
            yield from symbols(part)


def source(number: Number) -> str:
    """The number as a Python expression."""
    return repr(number)
