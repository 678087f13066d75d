"""Building and loading kernels."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...internals import triton
from ..kernels import Kernel
from ..target import REGISTERS, Target
from . import cache, workers
from .compiler import Job


@dataclass(frozen=True)
class Loaded:
    """Launch as ``run(clusters, 1, 1, stream, *leading, *arguments)``."""

    run: Callable[..., None]
    leading: tuple[Any, ...]
    resident: int  # How many of its programs the GPU runs at once.


class NoClustersError(Exception):
    """The device can't run a kernel's cluster. `target_of` now says so, and a kernel built anew will run."""


_log = logging.getLogger(__name__)
_NOTHING = "import triton\n@triton.jit\ndef nothing():\n    pass\n"

_started: dict[Any, tuple[Future[Any], Future[Any]]] = {}
_loaded: dict[Any, Loaded] = {}
_names: set[str] = set()  # Of those.
_without_clusters: set[torch.device] = set()
_lock = threading.Lock()


def target_of(device: torch.device) -> Target | None:
    """None for a device that takes the PyTorch path."""
    target = _architecture(device)
    return replace(target, cluster=1) if target and device in _without_clusters else target


def target_or_h100(device: torch.device) -> Target:
    """For looking at a kernel that won't run."""
    return target_of(device) or Target.named("sm_90")


@functools.cache
def _architecture(device: torch.device) -> Target | None:
    if device.type != "cuda" or not triton.can_compile():
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target.named(properties.gcnArchName.partition(":")[0])
    return Target.named(f"sm_{properties.major}{properties.minor}") if properties.major >= 8 else None


def job(kernel: Kernel, target: Target) -> Job:
    # Fusing a product into a sum, or flushing subnormals, would change eager PyTorch's numbers.
    options: dict[str, Any] = {"num_warps": kernel.threads // target.warp_size, "enable_fp_fusion": False}
    if "tl.device_assert" in kernel.source:
        options |= {"debug": True, "sanitize_overflow": False}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, "launch_pdl": target.is_hopper_or_later, "maxnreg": kernel.registers}
    parameters = [(parameter.name, parameter.type, parameter.divisor) for parameter in kernel.parameters]
    return Job(kernel.name, kernel.source, parameters, (target.backend, target.arch, target.warp_size), options)


def compile(kernel: Kernel, target: Target) -> Any:
    """Needs no GPU."""
    return job(kernel, target).compile()


def start(kernel: Kernel, target: Target, device: torch.device) -> tuple[Future[Any], Future[Any]]:
    """Begin to build a kernel and its launcher."""

    def build() -> Any:
        workers.precompile(work)
        return work.compile()

    key, work = (kernel.key, device), job(kernel, target)
    with _lock, cache.guarded():
        earlier = _started[key][0] if key in _started else None
        if earlier is None or (earlier.done() and earlier.exception()):  # The cause may have been mended since.
            _log.info("compiling or fetching %s for %s: this process has no such kernel yet", kernel.name, device)
            syntax = work.syntax()
            launcher = _in_background(lambda: triton.build_launcher(syntax))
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


def warm_up(device: torch.device) -> None:
    """Get ready to compile many kernels: pay Triton's start-up costs in the background, here and in workers."""
    if target := target_of(device):
        nothing = Kernel("nothing", _NOTHING, (), target.warp_size, None, 1)
        start(nothing, target, device)
        _in_background(lambda: workers.start(job(nothing, target)))


def load(kernel: Kernel, target: Target, device: torch.device) -> Loaded:
    key = (kernel.key, device)
    if key not in _loaded:
        wait(futures := start(kernel, target, device))
        with _lock, torch.cuda.device(device):
            if key not in _loaded:
                compiled = futures[0].result()
                launcher = triton.launcher(compiled, kernel.cluster, job(kernel, target).parameters)
                if not (resident := _resident(compiled, launcher, kernel, device)):
                    _without_clusters.add(device)
                    raise NoClustersError
                _loaded[key] = Loaded(launcher.run, launcher.leading, resident)
                _names.add(kernel.name)
    return _loaded[key]


def loaded_names() -> frozenset[str]:
    return frozenset(_names)


def _resident(compiled: Any, launcher: triton.Launcher, kernel: Kernel, device: torch.device) -> int:
    """It is 0 if the kernel's cluster can't run, as on a small MIG slice."""
    gpu, shared = torch.cuda.get_device_properties(device), compiled.metadata.shared
    registers = -(-max(launcher.registers, 1) // 8) * 8 * kernel.threads  # They come in eights.
    # The driver keeps 1 KiB of shared memory for each program.
    limits = (REGISTERS // registers, gpu.shared_memory_per_multiprocessor // (shared + 1024), 1024 // kernel.threads)
    each = max(min(limits), 1)
    if kernel.cluster == 1:
        return gpu.multi_processor_count * each
    # Clusters leave some SMs out. Triton's query takes no thread count, so shared memory stands for the limits.
    # The query also allows the kernel that much, which one of 48 KiB needs beside the cluster's mailboxes.
    shared = max(shared, gpu.shared_memory_per_multiprocessor // (each + 1))
    return triton.active_clusters(compiled, shared, kernel.cluster) * kernel.cluster if launcher.has_clusters else 0
