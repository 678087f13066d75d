"""Quantised formats, and the layouts of their scales."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ..steps.factories import to_fill
from ..steps.indexing import write_slots

ScaleLayout = Literal["row", "column", "tiled"]

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


@dataclass(frozen=True)
class BlockFormat:
    """Values of `dtype`, with one scale of `scale_dtype` for each `block` columns. The last block may be shorter.

    Scales are ``[..., blocks]`` in `layout` "row", and the same with the rows adjacent in memory in "column".
    In "tiled" they are as tensor cores read them: 128×4 tiles of the flattened rows, padded with zeros.
    """

    dtype: torch.dtype
    block: int
    scale_dtype: torch.dtype = torch.float32
    layout: ScaleLayout = "row"

    def __post_init__(self) -> None:
        choices = {
            "dtype": (torch.int8, *FP8, torch.float4_e2m1fn_x2),
            "scale_dtype": (torch.float32, torch.float8_e8m0fnu, torch.float8_e4m3fn),
            "layout": ("row", "column", "tiled"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {allowed}")
        if self.block < 2 or self.block % 2:
            raise ValueError(f"block is {self.block}, but must be positive and even")

    def with_layout(self, layout: ScaleLayout) -> BlockFormat:
        return replace(self, layout=layout)


FP8_BLOCK = BlockFormat(torch.float8_e4m3fn, 128)
MXFP8 = BlockFormat(torch.float8_e4m3fn, 32, torch.float8_e8m0fnu)
NVFP4 = BlockFormat(torch.float4_e2m1fn_x2, 16, torch.float8_e4m3fn)

Format = torch.dtype | BlockFormat


def to_text(format: Format) -> str:
    """How an exported program stores the format of a result."""
    if isinstance(format, BlockFormat):
        return f"{format.dtype} {format.block} {format.scale_dtype} {format.layout}"
    return str(format)


def from_text(text: str) -> Format:
    dtype, *rest = (getattr(torch, word[6:]) if word.startswith("torch.") else word for word in text.split())
    return BlockFormat(dtype, int(rest[0]), *rest[1:]) if rest else dtype  # type: ignore[arg-type, return-value]


def blocks_of(x: Tensor, size: int) -> list[Tensor]:
    """The whole blocks as ``[..., blocks, size]``, then the shorter last one, if there is one."""
    count, rest = divmod(int(x.shape[-1]), size)
    whole = [x[..., : count * size].unflatten(-1, (count, size))] if count or not rest else []
    return whole + ([x[..., None, count * size :]] if rest else [])


def tiled_places(row: Tensor, column: Tensor, blocks: int) -> Tensor:
    """Where the scales of these rows and columns lie in the tiled layout."""
    row = row[..., None]
    tile = (row >> 7) * ((blocks + 3) // 4) + (column >> 2)
    return tile * 512 + (row & 31) * 16 + ((row >> 5) & 3) * 4 + (column & 3)


def row_numbers(x: Tensor) -> Tensor:
    """Each row's place among the flattened rows."""
    count = 1
    for size in x.shape[:-1]:
        count = count * size
    return torch.arange(count, device=x.device).view(x.shape[:-1])


def laid_out(scale: Tensor, layout: ScaleLayout) -> Tensor:
    if layout == "row":
        return scale.contiguous()
    if layout == "column":
        return scale.movedim(-1, 0).contiguous().movedim(0, -1)
    row, blocks = row_numbers(scale), scale.shape[-1]
    height, width = (row.numel() + 127) // 128 * 128, (blocks + 3) // 4 * 4
    column = torch.arange(width, device=scale.device)
    tiles = to_fill(scale, height, width)
    spare_row = row.numel() + torch.arange(128, device=scale.device)
    below = torch.where(spare_row[:, None] < height, tiled_places(spare_row, column, blocks), -1)
    write_slots(tiles, tiled_places(row, column[:blocks], blocks), scale, slot_axes=2)
    for padding in (tiled_places(row, column[blocks:], blocks), below):
        zeros = torch.zeros_like(padding, dtype=torch.int32 if scale.dtype == torch.float32 else torch.uint8)
        write_slots(tiles, padding, zeros.view(scale.dtype), slot_axes=2)
    return tiles
