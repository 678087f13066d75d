"""What a trace learns about its symbols: which are equal, which are static, and what it has assumed of the rest."""

from __future__ import annotations

import itertools
from contextvars import ContextVar
from typing import Any

from . import expr
from .errors import UnsupportedError
from .expr import Expr, Number, Shape, Size


class Sizes:
    """Every size starts as a symbol. Only pinning makes one static, and so part of the kernel."""

    def __init__(self) -> None:
        self.hints: dict[Expr, Any] = {}
        self.replaced: dict[Expr, Size] = {}
        self.guards: dict[Expr, None] = {}
        # Last axes. Each is pinned in the end, unless it turns out to be another tensor's leading axis.
        self.widths: set[Expr] = set()
        self.doubtful: set[Expr] = set()  # Widths that may well turn out so. Reading a shape doesn't pin them.
        self.rows: set[Expr] = set()  # Sizes that are known to count rows, so that no reduction pins them.
        self.reduced: set[Expr] = set()
        self.meets_image = False  # Whether it has used an operation that is only for images, such as a group norm.
        self.meets_channel_table = False
        self.joins_channels = False  # Whether it has used `cat` along axis 1 of what may be images.
        self.are_read = False  # Whether the function gets plain numbers, each with a guard, and no stand-ins.

    def new(self, hint: float, *, width: bool = False) -> Expr:
        symbol = Expr("float" if isinstance(hint, float) else "int", (len(self.hints),))
        self.hints[symbol] = hint
        if width:
            self.widths.add(symbol)
        return symbol

    def resolve(self, item: Any) -> Any:
        return expr.substitute(item, self.replaced)

    def hint(self, item: Any) -> Any:
        """The value in the traced call. Nothing may depend on it without a guard."""
        return expr.substitute(item, self.hints)

    def holds(self, op: str, a: Number, b: Number) -> bool:
        """Decide a comparison, and guard the outcome."""
        if not (isinstance(a, Number) and isinstance(b, Number)):
            raise UnsupportedError("a tensor in place of a size or a position")
        condition = expr.apply(op, self.resolve(a), self.resolve(b))
        outcome = bool(self.hint(condition))
        if isinstance(condition, Expr):
            self.guards[condition if outcome else expr.apply("not", condition)] = None
        return outcome

    def read(self, number: Number) -> Any:
        """The number's value, guarded. It stays a run-time value for the kernel."""
        value = self.hint(number)
        # NaN is the one value that doesn't equal itself.
        self.holds("eq", number, value if value == value else number)
        if isinstance(value, float) and value == 0:
            self.holds("lt", expr.apply("reciprocal", number), 0)  # The sign of the zero.
        return value

    def pin(self, size: Size) -> int:
        self.replaced.update({symbol: self.hints[symbol] for symbol in expr.symbols(self.resolve(size))})
        return self.hint(size)

    def pin_widths(self, item: Any) -> None:
        for symbol in self.widths.intersection(expr.symbols(self.resolve(item))):
            self.pin(symbol)

    def note_rows(self, item: Any) -> None:
        self.rows.update(expr.symbols(self.resolve(item)))
        self.widths -= self.rows

    def counts_rows(self, size: Size) -> bool:
        return not set(expr.symbols(self.resolve(tuple(self.rows)))).isdisjoint(expr.symbols(self.resolve(size)))

    def unify(self, a: Size, b: Size) -> Size:
        """Assume that two sizes, equal in the traced call, always are."""
        a, b = self.resolve((a, b))
        rests: Any = expr.cancel(a, b)
        for one, other in sorted([rests[::-1], rests], key=lambda pair: pair[0] not in self.widths):
            is_free = isinstance(one, Expr) and one.op == "int" and one not in expr.symbols(other)
            if is_free and self.hint(one) == self.hint(other):  # Cancelling a size of 0 can leave unequal rests.
                self.replaced[one] = other
                return self.resolve(a)
        self.holds("eq", a, b)
        return b if isinstance(b, int) else a

    def quotient(self, size: Size, by: Size) -> Size:
        """``size / by``, which is exact in the traced call, on the assumption that it always is."""
        rest, divisor = expr.cancel(self.resolve(size), self.resolve(by))
        if divisor == 1:
            return rest
        for atom in reversed(expr.factors(rest)[1]):
            if atom.op == "int" and atom not in expr.symbols(divisor) and self.hint(atom) % self.hint(divisor) == 0:
                self.replaced[atom] = expr.product(divisor, self.new(self.hint(atom) // self.hint(divisor)))
                return self.quotient(size, by)
        self.holds("lt", 0, divisor)
        self.holds("eq", expr.apply("mod", rest, divisor), 0)
        return expr.apply("floordiv", rest, divisor)


ACTIVE = ContextVar[Sizes | None]("sizes", default=None)


def current() -> Sizes:
    """The sizes of the trace in progress."""
    active = ACTIVE.get()
    if active is None:
        raise RuntimeError("a value from inside a fused function was used after the function returned")
    return active


def _is_per_channel(shape: Shape, other: Shape) -> bool:
    """As a bias of shape ``[C, 1, 1]`` is beside an image."""
    own, image = current().hint((shape, other))
    if not (len(image) >= 4 and len(image) - 1 <= len(own) <= len(image) and image[-1] > 1 < image[-2]):
        return False
    return (
        own[1 - len(image) :] == (image[1], *[1] * (len(image) - 2))
        and shape[: 1 - len(image)] in ((), (1,))
        and image[1] > 1
    )


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    if len(result) >= 4 and (known := ACTIVE.get()):
        for table, image in itertools.permutations(shapes, 2):
            known.meets_channel_table |= (is_table := _is_per_channel(table, image))
            if is_table and image[1] in known.widths:  # The table's axis is a leading one, but it doesn't count rows.
                known.widths.update(expr.symbols(table[1 - len(image)]))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            a, b = result[axis], shape[axis]
            if a == 1 or b == 1 or a == b:
                result[axis] = b if a == 1 else a
                continue
            known = current()
            a, b = sorted(known.resolve((a, b)), key=lambda size: (size != 1, known.hint(size) != 1))
            if a == 1:
                result[axis] = b
            elif known.hint(a) == known.hint(b):
                result[axis] = known.unify(a, b)
            elif known.hint(a) == 1:
                known.pin(a)
                result[axis] = b
            else:
                listed = " and ".join(str(list(known.hint(shape))) for shape in shapes)
                raise RuntimeError(f"shapes {listed} can't be broadcast together")
    return tuple(result)
