"""Triton's compiler and launcher, below `triton.jit`, whose own call costs 10 µs and compiles for each kind of size.

Triton is imported on demand.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import math
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import find, report_moved

Parameter = tuple[str, str, int]  # Its name, its type, and a number that divides it.


class Usage(NamedTuple):
    """Of each thread."""

    registers: int
    spilled: int  # Bytes.


class Launcher(NamedTuple):
    """Launch as ``run(clusters, 1, 1, stream, *leading, *arguments)``."""

    run: Callable[..., None]
    leading: tuple[Any, ...]
    registers: int  # Of each thread.
    has_clusters: bool


@functools.cache
def is_3_6() -> bool:
    """The oldest release that serves. Later ones launch kernels, and lay out tiles, in other ways."""
    return bool(importlib.util.find_spec("triton")) and importlib.import_module("triton").__version__.startswith("3.6.")


@functools.cache
def _classes() -> list[Any]:
    return [find("triton.compiler:ASTSource"), find("triton.backends.compiler:GPUTarget")]


def can_compile() -> bool:
    return bool(importlib.util.find_spec("triton")) and None not in _classes()


def syntax(function: Any, parameters: Sequence[Parameter]) -> Any:
    """A `triton.jit` function with an explicit signature, which keeps Triton from specialising on a call's sizes."""
    divisors = {(n,): [["tt.divisibility", by]] for n, (_, _, by) in enumerate(parameters) if by > 1}
    return _classes()[0](function, {name: kind for name, kind, _ in parameters}, {}, divisors)


def compile(source: Any, target: tuple[str, int | str, int], options: dict[str, Any]) -> Any:
    """For a backend, architecture and warp size. It needs no GPU."""
    import triton

    return triton.compile(source, _classes()[1](*target), options)


def binary(compiled: Any) -> bytes:
    return compiled.asm["cubin" if "cubin" in compiled.asm else "hsaco"]


def usage(compiled: Any) -> Usage:
    """Of a CUDA kernel that needn't be loaded."""
    tool = find("triton:knobs.nvidia.cuobjdump.path")
    files = _attribute(compiled, "metadata_group")
    if not tool or not files:
        return Usage(0, 0)
    (cubin,) = (path for name, path in files.items() if name.endswith(".cubin"))
    report = subprocess.check_output([tool, "-res-usage", cubin], text=True)
    registers, stack = (max(map(int, re.findall(rf"{name}:(\d+)", report))) for name in ("REG", "STACK"))
    # The stack also holds arrays, such as the sine's, in multiples of 8 bytes.
    arrays = re.findall(r"__local_depot\d+\[(\d+)\]", compiled.asm.get("ptx", ""))
    return Usage(registers, max(stack - sum(math.ceil(int(size) / 8) * 8 for size in arrays), 0))


def build_launcher(source: Any) -> None:
    """Triton 3.6 builds a launcher for each signature with a C compiler. This puts it in the disk cache, and raises."""
    import triton

    triton.runtime.driver.active.launcher_cls(source, None)


def launcher(compiled: Any, cluster: int, parameters: Sequence[Parameter]) -> Launcher:
    """Load a kernel on the current device. Unless the result `has_clusters`, it ignores `cluster`."""
    _ = compiled[1, 1, 1]  # This loads it.
    # Triton would unload the kernel at exit, when its own modules may be gone, and print a traceback.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
    registers = _attribute(compiled, "n_regs") or 255
    try:
        run, leading = _direct(compiled, cluster)
        run(0, 1, 1, 0, *leading, *(0.0 if kind[0] == "f" else 0 for _, kind, _ in parameters))  # Launches nothing.
    except (AttributeError, TypeError, ValueError):
        report_moved("Triton's launcher")
        return Launcher(lambda x, y, z, stream, *args: compiled[x, y, z](*args, stream=stream), (), registers, False)
    return Launcher(run, leading, registers, True)


def _direct(compiled: Any, cluster: int) -> tuple[Callable[..., None], tuple[Any, ...]]:
    run, metadata = compiled.run, compiled.metadata
    if compiled.packed_metadata[:3] != (metadata.num_warps, 1, metadata.shared):
        raise ValueError("the packed metadata has another order")
    # Triton can't reduce across a cluster, so the kernel is compiled for one block, and only launched as a cluster.
    warps, _, *others = compiled.packed_metadata
    unhooked = ((warps, cluster, *others), None, None, None)
    # The Python around the C function costs 1.5 µs, to allocate scratch memory that these kernels don't have.
    if is_3_6() and metadata.target.backend == "cuda" and not (run.global_scratch_size or run.profile_scratch_size):
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *unhooked)
    return run, (compiled.function, *unhooked)


def active_clusters(compiled: Any, shared_bytes: int, cluster: int) -> int:
    """How many clusters of a loaded kernel the GPU runs at once. The kernel may use `shared_bytes` from then on."""
    query = find("triton.runtime:driver.active.utils.cuOccupancyMaxActiveClusters")
    try:
        return query(compiled.function, shared_bytes, cluster) if query else 0
    except TypeError:
        report_moved("Triton's query for clusters")
    except RuntimeError:  # The driver refuses a cluster that is larger than the GPU, or its slice, can ever hold.
        pass
    return 0


def _attribute(compiled: Any, name: str) -> Any:
    if not hasattr(compiled, name):
        report_moved(f"CompiledKernel.{name} of Triton")
    return getattr(compiled, name, None)
