"""Triton's disk cache holds code that is run, so it must be private and whole."""

from __future__ import annotations

import contextlib
import json
import os
import struct
from collections.abc import Iterator


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Create the cache for its owner alone, and say what to do if it fails."""
    import triton

    path = triton.knobs.cache.dir
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        yield
    except (json.JSONDecodeError, EOFError) as error:
        raise RuntimeError(f"Triton's cache at {path} has a damaged file; delete the directory") from error
    except OSError as error:
        if not str(error.filename).startswith(path):
            raise
        advice = f"{error.strerror} in Triton's cache; set TRITON_CACHE_DIR to a directory that you can write"
        raise OSError(error.errno, advice, error.filename) from None


def require_whole(elf: bytes) -> None:
    """The GPU's driver is given no length, and would read on past the end. The two header tables come last."""
    header = struct.Struct("<32x2Q6x4H2x")
    if len(elf) >= header.size:
        segments_at, sections_at, segment_size, segments, section_size, sections = header.unpack_from(elf)
        if len(elf) >= max(segments_at + segment_size * segments, sections_at + section_size * sections):
            return
    raise EOFError("a kernel's binary is cut short")
