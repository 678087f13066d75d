"""Building and loading kernels. Triton's inner interfaces are used only here and in `compiler`, and only on demand."""

from __future__ import annotations

import functools
import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch

from . import cache, workers
from .compiler import Job
from .program import Kernel
from .target import REGISTERS, Target


@dataclass(frozen=True)
class Loaded:
    """Launch as ``run(clusters, 1, 1, stream, *leading, *arguments)``."""

    run: Callable[..., None]
    leading: tuple[Any, ...]
    resident: int  # How many of its programs the GPU runs at once.
    compiled: Any  # Triton unloads a kernel when this is collected.


_NOTHING = "import triton\n@triton.jit\ndef nothing():\n    pass\n"

_started: dict[Any, tuple[Future[Any], Future[Any]]] = {}
_loaded: dict[Any, Loaded] = {}
_lock = threading.Lock()


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """None for a device that takes the PyTorch path."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target.named(properties.gcnArchName.partition(":")[0])
    return Target.named(f"sm_{properties.major}{properties.minor}") if properties.major >= 8 else None


@functools.cache
def is_triton_3_6() -> bool:
    """The oldest release that serves. Later ones launch kernels, and deal out tiles, in other ways."""
    return bool(importlib.util.find_spec("triton")) and importlib.import_module("triton").__version__.startswith("3.6.")


def job(kernel: Kernel, target: Target) -> Job:
    # Fusing a product into a sum, or flushing subnormals, would change eager PyTorch's numbers.
    options: dict[str, Any] = {"num_warps": kernel.threads // target.warp_size, "enable_fp_fusion": False}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, "launch_pdl": target.is_hopper_or_later, "maxnreg": kernel.registers}
    parameters = [(parameter.name, parameter.type, parameter.divisor) for parameter in kernel.parameters]
    return Job(kernel.name, kernel.source, parameters, (target.backend, target.arch, target.warp_size), options)


def compile(kernel: Kernel, target: Target) -> Any:
    """Needs no GPU."""
    return job(kernel, target).compile()


def start(kernel: Kernel, target: Target, device: torch.device) -> tuple[Future[Any], Future[Any]]:
    """Begin to build a kernel and its launcher."""
    import triton

    def build() -> Any:
        workers.precompile(work)
        return work.compile()

    key, work = (kernel.key, device), job(kernel, target)
    with _lock, cache.guarded():
        earlier = _started[key][0] if key in _started else None
        if earlier is None or (earlier.done() and earlier.exception()):  # The cause may have been mended since.
            # Triton 3.6 builds a launcher for each signature with a C compiler. Started here, it reaches the disk
            # cache while the kernel compiles. The call then fails for want of the kernel's metadata.
            syntax = work.syntax()
            launcher = _in_background(lambda: triton.runtime.driver.active.launcher_cls(syntax, None))
            _started[key] = _in_background(build), launcher
        return _started[key]


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """A thread pool would close when the main thread ends, though a server's other threads go on."""
    future = Future[Any]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fusechain").start()
    return future


def wake(device: torch.device) -> None:
    """Get ready to compile many kernels: pay Triton's start-up costs in the background, here and in workers."""
    if target := target_of(device):
        nothing = Kernel("nothing", _NOTHING, (), target.warp_size, None, 1)
        start(nothing, target, device)
        _in_background(lambda: workers.hire(job(nothing, target)))


def load(kernel: Kernel, target: Target, device: torch.device) -> Loaded:
    key = (kernel.key, device)
    if key not in _loaded:
        wait(futures := start(kernel, target, device))
        with _lock, torch.cuda.device(device):
            if key not in _loaded:
                compiled = futures[0].result()
                _loaded[key] = Loaded(
                    *_launcher(compiled, kernel, target), _resident(compiled, kernel, device), compiled
                )
    return _loaded[key]


def _launcher(compiled: Any, kernel: Kernel, target: Target) -> tuple[Callable[..., None], tuple[Any, ...]]:
    run = compiled.run  # This loads the kernel, so it comes before `function`.
    # Triton can't reduce across a cluster, so the kernel is compiled for one program, and only launched as a cluster.
    warps, _, *others = compiled.packed_metadata
    unhooked = ((warps, kernel.cluster, *others), None, None, None)
    # The Python around the C function costs 1.5 µs, to allocate scratch memory that these kernels don't have.
    if is_triton_3_6() and target.backend == "cuda" and not (run.global_scratch_size or run.profile_scratch_size):
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *unhooked)
    return run, (compiled.function, *unhooked)


def _resident(compiled: Any, kernel: Kernel, device: torch.device) -> int:
    import triton

    gpu, shared = torch.cuda.get_device_properties(device), compiled.metadata.shared
    registers = -(-max(compiled.n_regs, 1) // 8) * 8 * kernel.threads  # They are handed out in eights.
    # The driver keeps 1 KiB of shared memory for each program.
    limits = (REGISTERS // registers, gpu.shared_memory_per_multiprocessor // (shared + 1024), 1024 // kernel.threads)
    each = max(min(limits), 1)
    if kernel.cluster == 1:
        return gpu.multi_processor_count * each
    # Clusters leave some processors out. Triton's query takes no thread count, so shared memory stands for the limits.
    # The query also allows the kernel that much, which one of 48 KiB needs beside the cluster's mailboxes.
    shared = max(shared, gpu.shared_memory_per_multiprocessor // (each + 1))
    query = triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters
    return query(compiled.function, shared, kernel.cluster) * kernel.cluster
