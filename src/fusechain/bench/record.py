"""The results of a run, and their JSON form."""

from __future__ import annotations

import json
import platform
import sys
import time
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from fusechain.bench.case import Case

WHOLE_CASE = "case"  # Stands for a contender's name where a failure is nobody's in particular.
PACKAGES = ("fusechain", "triton", "liger-kernel", "fla-core", "flashinfer-python", "sglang", "quack-kernels")
STARTED = time.monotonic()


@dataclass
class Row:
    """One case. The dictionaries are keyed by contender."""

    name: str
    kind: str
    width: int
    operations: int = 1
    backward: bool = False
    in_place: list[str] = field(default_factory=list)
    bytes_moved: int | None = None
    failures: dict[str, str] = field(default_factory=dict)
    equal_bits: dict[str, float] = field(default_factory=dict)
    prepare_s: dict[str, float] = field(default_factory=dict)
    gpu_us: dict[str, float] = field(default_factory=dict)
    behind_matmul_us: dict[str, float] = field(default_factory=dict)
    host_us: dict[str, float] = field(default_factory=dict)
    new_rows_us: float | None = None
    operands: int = 0
    results: int = 0
    cold_call_s: float | None = None
    cached_call_s: float | None = None
    launches: int | None = None
    eager_launches: int | None = None
    eager_bytes: int | None = None
    compiled: bool = False

    @classmethod
    def of(cls, case: Case) -> Row:
        in_place = [peer.name for peer in case.job.peers if peer.in_place]
        return cls(case.name, case.kind, case.size[-1], case.job.operations, case.job.backward, in_place)

    def valid(self, times: dict[str, float]) -> dict[str, float]:
        """A contender with a wrong result is timed for whoever debugs it, but is never shown or compared."""
        return {name: value for name, value in times.items() if name not in self.failures}


@dataclass
class Report:
    machine: dict[str, str]
    rows: list[Row]
    import_s: float | None = None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            saved = json.loads(path.read_text())
            return cls(saved["machine"], [Row(**row) for row in saved["rows"]], saved["import_s"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file written by `fusechain bench --json`: {reason(error)}") from None


def describe_machine() -> dict[str, str]:
    machine = {"GPU": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    machine |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    return machine | {name: found.version for name in PACKAGES for found in [*metadata.distributions(name=name)][:1]}


def reason(error: BaseException) -> str:
    """An exception on one line. A compiler names the fault last and most others first, so keep both ends."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


def progress(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", file=sys.stderr, flush=True)
