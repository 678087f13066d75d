"""Compiling and launching. Every use of Triton's inner interfaces is here, and Triton is imported only on use."""

from __future__ import annotations

import functools
import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch

from ..graph.code import execute
from . import cache
from .program import Kernel
from .target import Target


@dataclass(frozen=True)
class Loaded:
    """Launch as ``run(programs, 1, 1, stream, *leading, *arguments)``."""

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


def jitted(kernel: Kernel) -> Any:
    return execute(kernel.source, {}, keep_source=True)[kernel.name]


def _source(kernel: Kernel) -> Any:
    from triton.compiler import ASTSource

    # An explicit signature keeps Triton from specialising on the first call's sizes.
    signature = {parameter.name: parameter.type for parameter in kernel.parameters}
    divisors = {(n,): [["tt.divisibility", p.divisor]] for n, p in enumerate(kernel.parameters) if p.divisor > 1}
    return ASTSource(jitted(kernel), signature, {}, divisors)


def compile(kernel: Kernel, target: Target) -> Any:
    """Needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Fusing a product into a sum, or flushing subnormals, would change eager PyTorch's numbers.
    options: dict[str, Any] = {"num_warps": kernel.threads // target.warp_size, "enable_fp_fusion": False}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, "launch_pdl": target.is_hopper_or_later}
        options["maxnreg"] = kernel.registers
    with cache.guarded():
        compiled = triton.compile(_source(kernel), GPUTarget(target.backend, target.arch, target.warp_size), options)
        cache.require_whole(compiled.kernel)
    return compiled


def start(kernel: Kernel, target: Target, device: torch.device) -> tuple[Future[Any], Future[Any]]:
    """Begin to build a kernel and its launcher. Triton's compiler leaves the GIL, so kernels build side by side."""
    import triton

    key = (kernel.key, device)
    with _lock, cache.guarded():
        if key not in _started:
            # Triton 3.6 builds a launcher for each signature with a C compiler. Started here, it reaches the disk
            # cache while the kernel compiles. The call then fails for want of the kernel's metadata.
            source = _source(kernel)
            launcher = _in_background(lambda: triton.runtime.driver.active.launcher_cls(source, None))
            _started[key] = _in_background(lambda: compile(kernel, target)), launcher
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
    """Have Triton pay its start-up costs in the background."""
    if target := target_of(device):
        start(Kernel("nothing", _NOTHING, (), target.warp_size, None, 1), target, device)


def load(kernel: Kernel, target: Target, device: torch.device) -> Loaded:
    key = (kernel.key, device)
    if key not in _loaded:
        wait(futures := start(kernel, target, device))
        with _lock, torch.cuda.device(device):
            if futures[0].exception():  # The next call tries again.
                _started.pop(key, None)
            if key not in _loaded:
                compiled = futures[0].result()
                run = compiled.run  # This loads the kernel, so it comes before `function`.
                leading = (compiled.function, compiled.packed_metadata, None, None, None)
                _loaded[key] = Loaded(run, leading, _resident(compiled, kernel.threads, device), compiled)
    return _loaded[key]


def _resident(compiled: Any, threads: int, device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    registers = -(-max(compiled.n_regs, 1) // 8) * 8 * threads  # They are handed out in eights.
    shared = compiled.metadata.shared + 1024  # The driver keeps 1 KiB for each program.
    limits = (65536 // registers, gpu.shared_memory_per_multiprocessor // shared, 1024 // threads)
    return gpu.multi_processor_count * max(min(limits), 1)
