"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.fuse import fuse
from ..steps.indexing import look_up
from ..steps.views import static_axis
from . import checks

Tables = tuple[Tensor, Tensor]


def rope_tables(length: int, dim: int, *, base: float = 10000.0, device: Any = None) -> Tables:
    """fp32 ``(cos, sin)``, each ``[length, dim / 2]``, of ``position · base^(−2i / dim)``."""
    if length < 0 or dim < 0 or dim % 2:
        raise ValueError(f"length is {length} and dim is {dim}, but neither may be negative, and dim must be even")
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim)
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies.float()
    return angles.cos(), angles.sin()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    turning, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :half], turning[..., half:])
    pair = [a * cos - b * sin, a * sin + b * cos]
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


def _check_tokens(q: Tensor, k: Tensor, heads_axis: int) -> None:
    q_tokens, k_tokens = (x.shape[:heads_axis] + x.shape[heads_axis + 1 : -1] for x in (q, k))
    if q_tokens != k_tokens:
        raise ValueError(f"k has shape {list(k.shape)}, but may differ from q's {list(q.shape)} only in its heads")


def _at_positions(table: Tensor, positions: Tensor, sections: Sequence[int] | None) -> Tensor:
    positions = checks.indexes("positions", positions, table)
    if table.ndim != 2:
        raise ValueError(f"the tables have shape {list(table.shape)}, but positions needs [length, rotary_dim / 2]")
    if sections is None:
        return look_up(table, positions)
    if positions.ndim < 2 or positions.shape[0] != len(sections) or sum(sections) != table.shape[-1]:
        raise ValueError(
            f"position_sections is {list(sections)}, but must add up to the tables' {table.shape[-1]} columns, "
            f"with one for each line of positions, whose shape is {list(positions.shape)}"
        )
    parts = zip(table.split(list(sections), -1), positions.unbind())
    return torch.cat([look_up(columns, line) for columns, line in parts], -1)


@fuse
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    position_sections: Sequence[int] | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    heads_axis: int = -2,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """Turn each pair ``(a, b)`` of the first `rotary_dim` columns into ``(a·cos − b·sin, a·sin + b·cos)``.

    Pairs are ``(i, i + rotary_dim / 2)``, or neighbours if `interleaved`. The tables have a column for each pair,
    and a row for each token, or are indexed by `positions`. With `position_sections`, the lines of `positions` serve
    that many pairs each, in turn.
    """
    tables = [checks.rows("cos", cos), checks.rows("sin", sin)]
    if cos.shape != sin.shape:
        raise ValueError(f"cos has shape {list(cos.shape)}, but sin has {list(sin.shape)}")
    if positions is not None:
        tables = [_at_positions(table, positions, position_sections).float() for table in (cos, sin)]
    elif position_sections is not None:
        raise ValueError("position_sections is given, but positions isn't")

    def rotate(name: str, x: Tensor) -> Tensor:
        row = checks.rows(name, x, 2)
        width, axis = row.shape[-1], heads_axis - row.ndim if heads_axis >= 0 else heads_axis
        turning = width if rotary_dim is None else rotary_dim
        if not -row.ndim <= axis < -1:
            raise ValueError(f"heads_axis is {heads_axis}, but must be one of {name}'s {row.ndim - 1} leading axes")
        if turning % 2 or not 0 <= turning <= width:
            raise ValueError(f"{turning} columns are to turn, but must be an even number, at most {name}'s {width}")
        if cos.shape[-1] * 2 != turning:
            raise ValueError(f"the tables have {cos.shape[-1]} columns, but rotary_dim {turning} needs {turning // 2}")
        _check_tokens(q, x, axis)
        spread = [table.unsqueeze(axis) if table.ndim >= -axis - 1 else table for table in tables]
        if not checks.fits(spread[0], (*row.shape[:-1], turning // 2)):
            source = "the tables give" if positions is None else "positions gives"
            raise ValueError(
                f"{source} tokens of shape {list(tables[0].shape[:-1])}, which don't fit {name}'s "
                f"{list(row.shape)} with heads at axis {heads_axis}"
            )
        return checks.as_output(_rotated(static_axis(row, axis), spread[0], spread[1], interleaved), x, out_dtype)

    return rotate("q", q), None if k is None else rotate("k", k)


@fuse
def rope_3d(
    q: Tensor, k: Tensor | None, tables: Sequence[Tables], *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Any]:
    """Video RoPE on ``[batch, frames, height, width, heads, columns]``, in neighbour pairs.

    `tables` has a ``(cos, sin)`` for frames, height and width. The three take consecutive columns.
    """
    if not isinstance(tables, list | tuple) or [len(pair) for pair in tables] != [2, 2, 2]:
        raise ValueError("tables must be ((cos, sin), (cos, sin), (cos, sin)), for frames, height and width")

    def rotate(name: str, x: Tensor) -> Tensor:
        row = checks.rows(name, x)
        if row.ndim != 6:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [batch, frames, height, width, heads, D]")
        _check_tokens(q, x, -2)
        grid, parts = row.shape[1:4], ([], [])  # type: tuple[Any, tuple[list[Tensor], list[Tensor]]]
        for axis, (label, pair) in enumerate(zip(("frames", "height", "width"), tables)):
            for table, found in zip(pair, parts):
                checks.floats(f"the table for {label}", table)
                if table.ndim != 2 or table.shape != (grid[axis], pair[0].shape[-1]):
                    raise ValueError(
                        f"the tables for {label} have shapes {list(pair[0].shape)} and {list(pair[1].shape)}, "
                        f"but {name} needs both to be [{grid[axis]}, columns / 2]"
                    )
                found.append(table[(slice(None), *[None] * (3 - axis))].expand(*grid, 1, -1))
        cos, sin = (torch.cat(found, -1).float() for found in parts)
        if 2 * cos.shape[-1] != row.shape[-1]:
            raise ValueError(f"the tables cover {2 * cos.shape[-1]} columns, but {name} has {row.shape[-1]}")
        return checks.as_output(_rotated(static_axis(row, -2), cos, sin, interleaved=True), x, out_dtype)

    return rotate("q", q), None if k is None else rotate("k", k)
