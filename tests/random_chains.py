"""Draws a chain and its operands from a seed.

Every step turns integers from −3 to 3 into more of them, so results and gradients are exact in any order of adding.
Only a chain's ending may round, where no later step can amplify the difference.
"""

import math
import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from support import DEVICE, E4M3, E5M2, FLOATS, FP32

import fusechain as fc

WIDTHS = [1, 2, 3, 8, 12, 30, 64, 80, 96, 128, 200, 384, 769, 1024]
WIDE = [2880, 13652, 5126, 8199, 36864]  # These are slow to compile and to interpret.
MOST_ELEMENTS = 20000
TABLE_ROWS = 3


@dataclass(frozen=True)
class Step:
    name: str
    operands: tuple[int, int]  # Places among the values so far.
    cut: int
    group: int
    dtype: torch.dtype
    detached: bool = False

    def groups(self, x):
        return x.unflatten(-1, (-1, self.group))


def overwritten(a, b, s):
    a = a.clone()
    a[..., s.cut :: 2] = b[..., s.cut :: 2]
    return a


def updated(a, b, s):
    a = a.clone()
    a[..., : s.cut].sub_(b[..., : s.cut])
    return a


def rotated(a, b, s, *, interleaved):
    half = s.cut % (s.group // 2) + 1 if s.cut % 2 else s.group // 2
    options = {"interleaved": interleaved, "rotary_dim": 2 * half}
    return fc.rope(s.groups(a), None, b[..., :half], b[..., -half:], **options)[0].flatten(-2)


def complex_product(a, b, s):
    a, b = (torch.view_as_complex(torch.stack([x[..., ::2], x[..., 1::2]], -1).float()) for x in (a, b))
    return torch.view_as_real(a * b).flatten(-2)


def total(x, axis):
    return x.sum(axis, keepdim=True, dtype=FP32)


# A gradient that passes through one of these grows at most sixfold.
POINTWISE = {
    "add": lambda a, b, s: a + b,
    "multiply": lambda a, b, s: a * b,
    "addcmul": lambda a, b, s: torch.addcmul(b, a, b),
    "where": lambda a, b, s: torch.where(a > b, a, -b),
    "relu and abs": lambda a, b, s: a.relu() - b.abs(),
    "clamp": lambda a, b, s: (2 * a).clamp(-3, 3) + b,
    "integers": lambda a, b, s: a + (b.int() * 5 // 2 ^ 1),
    "column mask": lambda a, b, s: a.masked_fill(torch.arange(a.shape[-1], device=a.device) < s.cut, 2) + b,
}
# So does one through these, where each result has its operands in other columns.
MOVING = {
    "largest": lambda a, b, s: a + (a * b).detach().amax(-1, keepdim=True),
    "place of the least": lambda a, b, s: a.float() + b.min(-1, keepdim=True).indices,
    "least across groups": lambda a, b, s: (s.groups(a) * s.groups(b).detach().amin(-2, keepdim=True)).flatten(-2),
    "cat": lambda a, b, s: torch.cat([a[..., s.cut :], -b[..., : s.cut]], -1),
    "roll in groups": lambda a, b, s: s.groups(a).roll(s.cut, -1).flatten(-2) - b,
    "pad": lambda a, b, s: F.pad(a[..., s.cut :], (0, s.cut), value=1.0) + b,
    "transpose groups": lambda a, b, s: s.groups(a).transpose(-1, -2).flatten(-2) + b,
    "overwrite": overwritten,
    "update": updated,
}
PAIRED = {
    "interleave": lambda a, b, s: torch.stack([a[..., 1::2], b[..., ::2]], -1).flatten(-2),
    "rotate half": lambda a, b, s: torch.cat([-a.chunk(2, -1)[1], b.chunk(2, -1)[0]], -1),
    "complex product": complex_product,
}
# These also spread `b`, over the whole row or a group, so its gradient is a sum of that many terms.
OVER_THE_ROW = {
    "sum": lambda a, b, s: a - total(b, -1),
    "one column": lambda a, b, s: a + b[..., s.cut % b.shape[-1], None],
}
OVER_A_GROUP = {
    "sum in groups": lambda a, b, s: (s.groups(a) + total(s.groups(b), -1)).flatten(-2),
    "repeat_interleave": lambda a, b, s: a + b[..., :: s.group].repeat_interleave(s.group, -1),
}
ROPES = {
    "rope": lambda a, b, s: rotated(a, b, s, interleaved=False),
    "interleaved rope": lambda a, b, s: rotated(a, b, s, interleaved=True),
}
OVER_THE_GROUPS = {
    "sum across groups": lambda a, b, s: (s.groups(a) + total(s.groups(b), -2)).flatten(-2),
    "tile": lambda a, b, s: a + b[..., : s.group].tile(a.shape[-1] // s.group),
    **ROPES,
}
ACROSS_ROWS = {
    "next row": lambda a, b, s: a + torch.cat([b[1:], b[:1]]),
    "first row": lambda a, b, s: a - b[:1].detach(),
}
STEPS = POINTWISE | MOVING | PAIRED | OVER_THE_ROW | OVER_A_GROUP | OVER_THE_GROUPS | ACROSS_ROWS

# With an eps of 1, no term of a result or of its gradient exceeds about 30.
ROUNDING = {
    "rms_norm": lambda a, b, table, s: fc.rms_norm(a, table[0], eps=1.0, weight_offset=1.0, group_size=s.group),
    "layer_norm": lambda a, b, table, s: fc.layer_norm(a, table[0], table[1], eps=1.0),
    "add_rms_norm": lambda a, b, table, s: fc.add_rms_norm(a, b, table[2], eps=1.0)[0],
    "segments": lambda a, b, table, s: fc.rms_norm(a, table, eps=1.0, segments=(1, 0, math.prod(a.shape[:-1]) - 1)),
    "l2_norm": lambda a, b, table, s: fc.l2_norm(s.groups(a), eps=1.0).flatten(-2),
    "ada_layer_norm": lambda a, b, table, s: fc.ada_layer_norm(a, b, table[1], eps=1.0),
    "gated_rms_norm": lambda a, b, table, s: fc.gated_rms_norm(a, b, eps=1.0),
    "swiglu": lambda a, b, table, s: fc.swiglu(torch.cat([a, b], -1), limit=2.5),
    "geglu": lambda a, b, table, s: fc.geglu(a, b, approximate="tanh"),
    "softmax": lambda a, b, table, s: s.groups(a).softmax(-1).flatten(-2),
}
FORMATS = [
    torch.int8,
    E4M3,
    E5M2,
    fc.FP8_BLOCK,
    fc.FP8_BLOCK.with_layout("column"),
    fc.MXFP8,
    fc.MXFP8.with_layout("tiled"),
    fc.NVFP4,
]


def wrapped(x):
    """Back into −3…3. A clamp would hide wrong sums, and stop most gradients."""
    return x - 7 * (x.detach().float() / 7).round()


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]
    ending: Step | None
    format: object  # Of one more result, if any.
    looks_up: bool
    side: int  # The value whose row sums are a result.
    gain: int  # No input's gradient has more terms than this, each counted by its size.

    @property
    def names(self):
        return {step.name for step in (*self.steps, self.ending) if step}

    @property
    def error(self):
        """A few units of fp32 in an ending's terms. A wrong term is off by about 1."""
        return 2**-16 if self.ending else 0

    def function(self, *, in_fp32=False):
        """Eager PyTorch rounds the gradients of narrow values, and kernels don't, so those are compared `in_fp32`."""
        chain = self

        def random_chain(x, y, z, table, index):
            values = [x, y, z.float() + table.detach()[index] if chain.looks_up else z]
            for step in chain.steps:
                a, b = (values[place].expand_as(x) for place in step.operands)
                result = wrapped(STEPS[step.name](a, b.detach() if step.detached else b, step))
                values.append(result.to(FP32 if in_fp32 else step.dtype))
            last = values[-1]
            if step := chain.ending:
                last = ROUNDING[step.name](last.float(), values[step.operands[1]].float().expand_as(x), table, step)
            quantized = chain.format and fc.quantize(values[-1], chain.format)
            return last.to(x.dtype), values[chain.side].sum(-1, dtype=FP32), quantized

        return random_chain


def draw_shape(rng):
    width = rng.choice(WIDE if rng.random() < 0.12 else WIDTHS)
    rows = [rng.choice([1, 2, 3, 5, 17, 70]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 4]))]
    while math.prod(rows) > max(min(MOST_ELEMENTS // width, 300), 2):
        rows[rows.index(max(rows))] //= 2
    return (*rows, width)


def draw_chain(rng, shape):
    *rows, width = shape
    # Groups that cuts or other groups cross cost the square of the width, which the interpreter can't afford there.
    sizes, cut_unit = ((32, 128), 128) if width == WIDE[-1] else ((1, 2, 3, 4, 16, 32, 40, 128), 1)
    groups = [n for n in (*sizes, width) if width % n == 0]

    def draw_step(name, count):
        first = count - 1 if rng.random() < 0.7 else rng.randrange(count)
        group = rng.choice([n for n in groups if n % 2 == 0 or name not in ROPES])
        second, cut = rng.randrange(count), rng.randrange(width + 1) // cut_unit * cut_unit
        return Step(name, (first, second), cut, group, rng.choice(FLOATS))

    def gain_of(step):
        spreads = [(OVER_THE_ROW, width), (OVER_A_GROUP, step.group), (OVER_THE_GROUPS, width // step.group)]
        spread = next((count for family, count in spreads if step.name in family), 1)
        return 6 * (gains[step.operands[0]] + gains[step.operands[1]] * spread * (not step.detached))

    names = [
        name
        for name in STEPS
        if not (width % 2 and name in PAIRED | ROPES) and not (name in ACROSS_ROWS and rows[:1] in ([], [1]))
    ]
    rounds = rng.random() < 0.35
    # fp32 holds integers up to 2²⁴. After an ending that rounds, the gain multiplies its error.
    most, gains, steps = (2**10 if rounds else 2**22 // math.prod(rows)), [1, 1, 1], []
    for _ in range(rng.randint(1, 3 if rounds else 5)):
        step = draw_step(rng.choice(names), len(gains))
        step = replace(step, detached=gain_of(step) > most)
        if gain_of(step) <= most:
            gains.append(gain_of(step))
            steps.append(step)
    ending = draw_step(rng.choice(list(ROUNDING)), len(gains)) if rounds else None
    format = rng.choice(FORMATS[: -1 if width % 2 else None]) if rng.random() < 0.2 else None
    return Chain(tuple(steps), ending, format, rng.random() < 0.2, rng.randrange(3, len(gains)), max(gains))


class Operands:
    """Equal seeds give equal operands, and other shapes the same layouts. `memory` holds all that they are views of."""

    def __init__(self, seed, shape):
        self.rng, self.memory = random.Random(seed), []
        self.generator = torch.Generator().manual_seed(seed)
        rng, (*rows, width), dtype = self.rng, shape, self.rng.choice(FLOATS)
        self.sharing = rng.choice(["none", "none", "none", "packed", "alternate", "twice", "overlapping"])
        if self.sharing == "packed":
            x, y = self.draw((*rows, 2 * width), dtype).chunk(2, -1)
        elif self.sharing == "alternate":
            x, y = self.draw((*rows, width, 2), dtype).unbind(-1)
        elif self.sharing == "twice":
            x = y = self.draw(shape, dtype)
        elif self.sharing == "overlapping":
            both = self.draw((*rows, width + 1), dtype)
            x, y = both[..., 1:], both[..., :-1]
        else:
            x, y = self.draw(shape, dtype), self.draw_broadcast(shape)
        z, table = self.draw_broadcast(shape), self.draw((TABLE_ROWS, width), rng.choice(FLOATS))
        index = torch.randint(-TABLE_ROWS, TABLE_ROWS, rows, generator=self.generator)
        self.inputs = [x, y, z, table, index.to(DEVICE, rng.choice([torch.int32, torch.int64]))]

    def draw(self, shape, dtype):
        rng, axes = self.rng, list(range(len(shape)))
        layout = rng.choice(["dense", "dense", "dense", "padded", "shifted", "permuted", "stepped"])
        order = rng.sample(axes, len(axes)) if layout == "permuted" else axes
        steps = [rng.choice([1, 2]) if layout == "stepped" else 1 for _ in axes]
        stored = [shape[axis] * step for axis, step in zip(order, steps)]
        extra = {"padded": rng.choice([1, 8, 64]), "shifted": 8}.get(layout, 0)
        start = rng.choice([1, 2, 4]) if layout == "shifted" else 0
        whole = torch.randint(-3, 4, [*stored[:-1], stored[-1] + extra], generator=self.generator).to(DEVICE, dtype)
        self.memory.append(whole)
        x = whole[..., start : start + stored[-1]][tuple(slice(None, None, step) for step in steps)]
        return x.permute([order.index(axis) for axis in axes])

    def draw_broadcast(self, shape):
        rng = self.rng
        own = [size if rng.random() < 0.6 else 1 for size in shape[rng.randrange(len(shape)) : -1]]
        x = self.draw((*own, shape[-1] if rng.random() < 0.9 else 1), rng.choice(FLOATS))
        return x.expand(shape) if rng.random() < 0.15 else x
