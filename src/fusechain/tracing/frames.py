"""Where the traced function is: the line for an error, and the variable that names a value in the kernel."""

from __future__ import annotations

import bisect
import dis
import functools
import sys
import types
from collections.abc import Iterator


def _frames_outside(*packages: str) -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if not f"{frame.f_globals.get('__name__')}.".startswith(packages):
            yield frame
        frame = frame.f_back


def user_frame() -> types.FrameType:
    return next(_frames_outside("torch.", "fusechain."), sys._getframe())


def user_line() -> str:
    return f" ({user_frame().f_code.co_filename}, line {user_frame().f_lineno})"


def assigned_variable() -> str:
    """The variable that gets the result of the running operation, also through a `return`. It may be empty."""
    for frame in _frames_outside("torch.", __name__, "fusechain.tracing.torch_mode."):
        if frame.f_globals.get("__name__") in ("captured", "fusechain.tracing.trace", "fusechain.runtime.destinations"):
            break
        following = _next_instruction(frame.f_code, frame.f_lasti)
        if following.opname != "RETURN_VALUE":
            name = following.argval[0] if isinstance(following.argval, tuple) else following.argval
            return name if following.opname.startswith(("STORE_FAST", "STORE_DEREF")) else ""
    return ""


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = list(dis.get_instructions(code))
    return [instruction.offset for instruction in instructions], instructions


def _next_instruction(code: types.CodeType, offset: int) -> dis.Instruction:
    offsets, instructions = _instructions(code)
    position = bisect.bisect(offsets, offset)
    # Python 3.11 may make a call from the instruction before it.
    found = instructions[min(position + (instructions[position - 1].opname == "PRECALL"), len(instructions) - 1)]
    return instructions[offsets.index(found.argval)] if found.opname == "JUMP_FORWARD" else found
