"""The results of a run, and their JSON form."""

from __future__ import annotations

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..tools.timeline import KernelTime
from .case import LIBRARIES, SWEEP, Case

WHOLE_CASE = "case"  # Stands for a contender's name where a failure is nobody's in particular.
MODEL_TOLERANCE = 0.1  # Rounding at other points moves a bf16 model's results and gradients by a few percent.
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

    @property
    def is_swept(self) -> bool:
        return self.name.startswith(f"{SWEEP}/")

    @property
    def faults(self) -> dict[str, str]:
        """The failures to report. A peer that can't take one of the sweep's cases is only left out of it."""
        return {who: why for who, why in self.failures.items() if not (self.is_swept and who in LIBRARIES)}

    def valid(self, times: dict[str, float]) -> dict[str, float]:
        """A contender with a wrong result is timed for whoever debugs it, but is never shown or compared."""
        return {name: value for name, value in times.items() if name not in self.failures}


class Request(NamedTuple):
    """Two identical calls of `generate()`, and how often they captured, compiled a kernel and recorded a CUDA graph."""

    batch: int
    length: int
    first_s: float
    second_s: float
    captured: int
    compiled: int
    recorded: int

    @property
    def stall_s(self) -> float:
        return max(self.first_s - self.second_s, 0)


@dataclass
class Figures:
    """One contender on one model."""

    error: float | None = None
    wall_ms: float | None = None
    first_call_s: float | None = None
    peak_mb: float | None = None
    report: str = ""
    kernels: list[KernelTime] = field(default_factory=list)
    prepare_s: float | None = None  # For stalls: `patch` or `prewarm` itself.
    requests: list[Request] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kernels = [KernelTime(*kernel) for kernel in self.kernels]
        self.requests = [Request(*request) for request in self.requests]

    @property
    def stall_s(self) -> float | None:
        return sum(request.stall_s for request in self.requests) if self.requests else None

    @property
    def outside_ms(self) -> float | None:
        """GPU time outside matrix products and attention."""
        return sum(kernel.us for kernel in self.kernels if not kernel.is_product) / 1000 if self.kernels else None

    @property
    def launches(self) -> int | None:
        return round(sum(kernel.launches for kernel in self.kernels)) if self.kernels else None


@dataclass
class ModelRow:
    name: str
    kind: str
    skipped: str = ""
    failures: dict[str, str] = field(default_factory=dict)
    figures: dict[str, Figures] = field(default_factory=dict)
    launches_before: int | None = None
    launches_after: int | None = None
    tokens: int = 0  # For `generate()`: the new ones.
    weight_bytes: int = 0  # That each of those reads. For a loss: the bytes of its inputs.

    @classmethod
    def parse(cls, figures: dict[str, Any], **others: Any) -> ModelRow:
        return cls(figures={name: Figures(**saved) for name, saved in figures.items()}, **others)

    def record(self, contender: str, figures: Figures) -> None:
        self.figures[contender] = figures
        if figures.error is not None and not figures.error <= MODEL_TOLERANCE:
            self.failures[contender] = f"wrong: a result is off by {figures.error:.0%} (RMS)"

    def valid(self, measure: str) -> dict[str, float]:
        """One of the figures, for each contender that has it and didn't fail."""
        values = {name: getattr(figures, measure) for name, figures in self.figures.items()}
        return {name: value for name, value in values.items() if value is not None and name not in self.failures}


@dataclass
class Report:
    machine: dict[str, str]
    rows: list[Row]
    import_s: float | None = None
    models: list[ModelRow] = field(default_factory=list)

    def failures(self) -> list[tuple[str, str, str]]:
        """Who failed, why, and in which case."""
        found = [(row.name, row.faults) for row in self.rows] + [(row.name, row.failures) for row in self.models]
        return [(who, why, name) for name, failures in found for who, why in failures.items()]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            saved = json.loads(path.read_text())
            rows = [Row(**row) for row in saved["rows"]]
            models = [ModelRow.parse(**row) for row in saved.get("models", ())]
            return cls(saved["machine"], rows, saved["import_s"], models)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file written by `fusechain bench --json`: {reason(error)}") from None


def reason(error: BaseException) -> str:
    """An exception on one line. A compiler names the fault last and most others first, so keep both ends."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


def progress(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", file=sys.stderr, flush=True)
