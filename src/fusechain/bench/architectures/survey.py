"""Each architecture is called at three sizes, forward and backward, and once in inference, with and without `patch`."""

from __future__ import annotations

import contextlib
import copy
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fusechain as fc

from ...graph.tree import map_leaves, tensors_in
from ...patching.census import Census
from ...patching.patch import is_captured
from ..record import progress, reason
from ..worker import Worker, WorkerLost, first_finished, stop_all
from . import tiny

SIZES = ((2, 5), (1, 9), (3, 12))
MOST_PARAMETERS, TIME_LIMIT_S, TOLERANCE = 3e8, 300, 1e-3


@dataclass
class Outcome:
    name: str
    unbuilt: str = ""  # Why eager PyTorch couldn't run a tiny one.
    fault: str = ""
    shares: list[float] = field(default_factory=list)  # Of the blocks' row launches that lie in a chain, at each size.
    unfused_blocks: list[str] = field(default_factory=list)
    report: str = ""


def run(names: Sequence[str], jobs: int) -> list[Outcome]:
    waiting, found, busy = list(names), list[Outcome](), dict[Worker, str]()
    idle = list[Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                worker = idle.pop() if idle else Worker(_Checker)
                busy[worker] = waiting.pop(0)
                worker.submit("check", busy[worker], timeout=TIME_LIMIT_S)
            name = busy.pop(worker := first_finished(list(busy)))
            try:
                found.append(worker.result())
                idle.append(worker)
            except WorkerLost as error:
                found.append(Outcome(name, **{"fault" if worker.step == "patched" else "unbuilt": str(error)}))  # type: ignore[arg-type]
            progress(f"{len(found)}/{len(names)} {line(found[-1])}")
    finally:
        stop_all([*busy, *idle])
    return sorted(found, key=lambda outcome: outcome.name)


class _Checker:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce = announce

    def check(self, name: str) -> Outcome:
        return check(name, "cuda" if torch.cuda.is_available() else "cpu", self.announce)


def check(name: str, device: str, announce: Callable[[str], None] = lambda step: None) -> Outcome:
    try:
        model, calls = _build(name, device)
    except Exception as error:
        return Outcome(name, unbuilt=reason(error))
    announce("patched")
    outcome, report = Outcome(name), fc.patch(patched := copy.deepcopy(model))
    try:
        for inputs in calls:
            before = report.fused
            ours = _step(patched, inputs)
            fused = sum(entry.launches * runs for entry, runs in (report.fused - before).items())
            with _counting(model, patched) as census, _Rounding() as rounding:
                theirs = _step(model, inputs)
            outcome.shares.append(min(fused / max(census.launches.total(), 1), 1))
            tolerance = max(TOLERANCE, rounding.error)
            outcome.fault = outcome.fault or _difference(ours, theirs, tolerance)
        with torch.no_grad():  # Some chains are joined only in inference.
            ours, theirs = (_step(each, calls[0]) for each in (patched, model))
        outcome.fault = outcome.fault or _difference(ours, theirs, tolerance)
    except Exception as error:
        outcome.fault = reason(error)
    outcome.unfused_blocks, outcome.report = sorted(report.unfused_blocks), str(report)
    fc.unpatch(patched)
    return outcome


def _build(name: str, device: str) -> tuple[nn.Module, list[dict[str, Any]]]:
    """The first candidate that eager PyTorch runs at all sizes."""
    errors: list[Exception] = []
    for construct, forms in tiny.candidates(name):
        try:
            with torch.device("meta"):
                if sum(parameter.numel() for parameter in construct().parameters()) > MOST_PARAMETERS:
                    raise MemoryError("it didn't shrink")
            torch.manual_seed(0)
            model = construct().float().to(device).eval()
        except Exception as error:
            errors.append(error)
            continue
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # Ones and zeros would hide a weight that is left out.
                parameter.data += 0.1 * torch.randn_like(parameter)
        for form in forms:
            try:
                calls = [
                    map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, form(*size)) for size in SIZES
                ]
                tried = copy.deepcopy(model)  # Some keep a state from their last call.
                if all(x.isfinite().all() for inputs in calls for x in _step(tried, inputs).values()):
                    return model, calls
                errors.append(ValueError("its results aren't finite"))
            except Exception as error:
                errors.append(error)
    raise errors[0]


def _step(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Tensor]:
    model.zero_grad()
    torch.manual_seed(1)
    result = tensors_in(model(**copy.deepcopy(inputs)))[0]
    if torch.is_grad_enabled():
        result.backward(torch.randn(result.shape, device=result.device))
    gradients = {f"the gradient of {key}": x.grad for key, x in model.named_parameters() if x.grad is not None}
    return {"the result": result.detach(), **gradients}


@contextlib.contextmanager
def _counting(model: nn.Module, patched: nn.Module) -> Any:
    """Count the row launches of those modules of the plain model that are captured in the patched one."""
    with contextlib.ExitStack() as undo:
        census = undo.enter_context(Census())
        census.is_counting = False
        for module, other in zip(model.modules(), patched.modules()):
            if is_captured(other):
                undo.enter_context(module.register_forward_pre_hook(lambda *_: setattr(census, "is_counting", True)))
                undo.enter_context(module.register_forward_hook(lambda *_: setattr(census, "is_counting", False)))
        yield census


class _Rounding(TorchFunctionMode):
    """Where a model casts a value to 16 bits, eager PyTorch rounds its gradient too, and a chain doesn't."""

    error = 0.0  # The largest such rounding.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad:
            self.error = max(self.error, torch.finfo(result.dtype).eps / 2)
        return result


def _difference(ours: dict[str, Tensor], theirs: dict[str, Tensor], tolerance: float) -> str:
    """Some gradients are nothing but rounding, such as that of the keys' bias, so the largest one counts too."""
    if ours.keys() != theirs.keys():
        return f"only one of the models has {min(ours.keys() ^ theirs.keys())}"
    largest = max(x.norm().item() for x in theirs.values())
    for key, expected in theirs.items():
        if not (error := (ours[key] - expected).norm().item()) <= tolerance * (expected.norm() + largest / 1000):
            return f"wrong: {key} is off by {error / expected.norm():.1e}"
    return ""


def line(outcome: Outcome) -> str:
    shares = " ".join(f"{share:.0%}" for share in outcome.shares)
    unfused = f"; not fused: {', '.join(outcome.unfused_blocks)}" * bool(outcome.unfused_blocks)
    verdict = (
        f"FAULT {outcome.fault}" if outcome.fault else f"not built: {outcome.unbuilt}" if outcome.unbuilt else shares
    )
    return f"{outcome.name}: {verdict[:200]}{unfused}"


def render(outcomes: Sequence[Outcome]) -> str:
    built = [outcome for outcome in outcomes if not outcome.unbuilt]
    right = [outcome for outcome in built if not outcome.fault]
    lines = [
        *map(line, outcomes),
        "",
        f"{len(built)} of {len(outcomes)} were built, and {len(right)} of those are right.",
    ]
    if right:
        medians = ", ".join(f"{statistics.median(shares):.0%}" for shares in zip(*(each.shares for each in right)))
        whole = sum(not outcome.unfused_blocks for outcome in right)
        lines.append(f"In the median one, chains hold {medians} of the blocks' row launches, at the three sizes.")
        lines.append(f"In {whole} ({whole / len(right):.0%}), every kind of block is fused.")
    return "\n".join(lines)
