"""The Triton for a thin product: plain FMAs for one row, and `tl.dot` for several."""

from __future__ import annotations

import torch

from ...steps.arithmetic import add
from ..lower.values import Dot
from .coordinates import ROWS, Sides
from .statements import Statements


class Dots:
    def __init__(self, write: Statements) -> None:
        self._write, self._tile = write, write.tile

    def _sides(self, dot: Dot) -> Sides:
        return self._tile.sides([*dot.axes, *dot.reduced])

    def _is_matrix(self, dot: Dot) -> bool:
        """Whether its tile has rows, outputs and columns, and no more."""
        sides, (x, weight) = self._sides(dot), (self._tile.sides(operand.axes) for operand in dot.operands)
        return len(sides) == 3 and (x, weight) == ((ROWS, sides[2]), sides[1:]) and sides[2] in dot.reduced

    def zeros(self, dot: Dot) -> str:
        """A sum with no terms yet. `tl.dot` gets the weight on its left, so its sum has the rows last."""
        shape = self._tile.shape(self._sides(dot))
        return f"tl.zeros({shape[1::-1] if self._is_matrix(dot) else shape}, tl.float32)"

    def added(self, dot: Dot, total: str) -> str:
        tile, sides = self._tile, self._sides(dot)
        if not self._is_matrix(dot):
            x, weight = (self._write.padded(add, each, sides, dot.reduced) for each in dot.operands)
            return f"tl.fma({weight}.to(tl.float32), {x}.to(tl.float32), {total})"
        x, weight = (self._write.padded(add, each, tile.sides(each.axes), dot.reduced) for each in dot.operands)
        precision = ', input_precision="ieee"' if dot.operands[0].dtype == torch.float32 else ""
        return f"tl.dot({weight}, tl.trans({x}), {total}{precision})"

    def finished(self, dot: Dot, total: str) -> str:
        return (
            f"tl.trans({total})"
            if self._is_matrix(dot)
            else self._write.folded(add, total, self._sides(dot), dot.reduced)
        )
