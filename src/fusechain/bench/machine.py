"""What this machine has: the heading of a benchmark's report, and what a bug report needs."""

import platform
import subprocess
from importlib import metadata
from importlib.util import find_spec

import torch

import fusechain as fc

from ..kernel.launch.driver import target_of
from .peers import load
from .record import reason

PEERS = ("liger-kernel", "fla-core", "flashinfer-python", "sglang", "quack-kernels")
PACKAGES = ("triton", "transformers", "diffusers", *PEERS)


def describe() -> dict[str, str]:
    machine = {"GPU": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    machine |= {"Python": platform.python_version(), "torch": str(torch.__version__), "fusechain": fc.__version__}
    return machine | {name: found.version for name in PACKAGES for found in [*metadata.distributions(name=name)][:1]}


def diagnose() -> dict[str, str]:
    facts = {"system": platform.platform(), "GPU": "none", **describe()}
    if torch.cuda.is_available():
        facts["GPUs"] = str(torch.cuda.device_count())
        facts["capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
        facts |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
        facts["driver"] = _driver()
    if find_spec("triton"):
        facts["Triton cache"] = load("triton.knobs.cache").dir
    return facts | {"kernels run here": _try_a_kernel()}


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _try_a_kernel() -> str:
    if not torch.cuda.is_available():
        return "no: PyTorch sees no GPU, so fused functions run as plain PyTorch"
    try:
        x = torch.randn(4, 512, device="cuda")
        if not target_of(x.device):
            cause = "Triton doesn't serve this GPU" if find_spec("triton") else "Triton is not installed"
            return f"no: {cause}, so fused functions run as plain PyTorch"
        verdict = fc.verify(fc.rms_norm, x)
    except Exception as error:
        return f"no: {reason(error)}"
    return "yes" if verdict else f"no: rms_norm is wrong\n{verdict}"
