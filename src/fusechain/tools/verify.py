"""The kernels against eager PyTorch, on the caller's own inputs."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..graph.tree import contents, map_leaves, tensors_in
from ..internals import pytorch
from ..ops.quantization import Quantized
from ..patching.losses import is_deferring
from ..patching.patch import patch, patch_of, unpatch
from ..patching.watching import WATCHER
from ..runtime.fuse import fused_call
from ..runtime.modes import UNFUSED, unfused
from ..tracing.closure_scan import plain_function
from .sandbox import copied, fresh_gradients, preserved

FP32_LIMIT = 1e-5  # Sums in another order, and faster transcendentals, stay within this.
MARGIN = 4  # A result may differ from eager PyTorch's by this many times eager PyTorch's own error.

Nudge = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Difference:
    name: str
    equal: float  # The share of elements with the same value.
    error: float  # The norm of the difference, over that of PyTorch's result.
    limit: float

    def __str__(self) -> str:
        verdict = "ok" if self.error <= self.limit else f"over the limit of {self.limit:.1e}"
        return f"{self.name}: {self.equal:.4%} equal, relative error {self.error:.1e}, {verdict}"


@dataclass(frozen=True)
class Verification:
    """True if a kernel ran, and all that was compared agrees. It prints the worst differences first."""

    differences: tuple[Difference, ...]
    ran_kernel: bool
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ran_kernel and bool(self.differences) and all(x.error <= x.limit for x in self.differences)

    def __repr__(self) -> str:
        if not self.ran_kernel:
            return "Nothing was verified: no kernel ran, as this call takes the PyTorch path."
        worst = sorted(self.differences, key=_badness, reverse=True)
        rest = [f"and {len(worst) - 12} more, none of them worse"] if len(worst) > 12 else []
        return "\n".join([*map(str, worst[:12]), *rest, *self.notes]) or "Nothing was verified: there is no result."


def verify(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Compare the kernels with eager PyTorch, on copies of these arguments. The result is true if they agree.

    A function is compared in all that it returns or changes. A model is compared in each chain, on the real
    activations, and in its outputs. While gradients are on, those of arguments and parameters are compared too.
    """
    if isinstance(model := plain_function(subject), nn.Module):
        with _patched(model):
            return _verify_model(model, args, kwargs)
    call, args = fused_call(subject, args)  # type: ignore[assignment]
    found = _verify_results(call, args, kwargs)
    if not (found.ran_kernel and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([args, kwargs]))):
        return found
    gradients, notes = _end_to_end(functools.partial(_function_gradients, call, args, kwargs))
    return Verification((*found.differences, *gradients), True, notes)


@contextlib.contextmanager
def _as_reference() -> Iterator[None]:
    """Eager PyTorch, whose `topk` may choose among equal values in any order. Here it chooses as a chain does."""
    with unfused(), mock.patch.object(torch, "topk", _stable_topk), mock.patch.object(Tensor, "topk", _stable_topk):
        yield


def _stable_topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    keys = input.double().masked_fill(input.isnan(), torch.nan)  # A GPU's stable sort goes by a NaN's sign.
    indices = keys.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k).contiguous()
    found: Any = input.gather(dim, indices), indices
    return torch.return_types.topk(found)


def _verify_results(call: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Verification:
    """Within one unit in the last place of the coarsest float in the chain."""
    ours, theirs = (copied([args, kwargs]) for _ in range(2))
    with torch.no_grad():
        prepared = call.fused.prepare(call, *ours)
        results = [call(*ours[0], **ours[1])]
        with _as_reference():
            results.append(call(*theirs[0], **theirs[1]))
    nodes = prepared.traced.chain.nodes() if prepared else []
    limit = max([FP32_LIMIT, *(torch.finfo(x.dtype).eps for x in nodes if x.dtype in (torch.bfloat16, torch.half))])
    pairs = enumerate(zip(*map(tensors_in, results), strict=True))
    found = [_difference(f"result {n}", a, b, limit) for n, (a, b) in pairs if a.numel() or b.numel()]
    for n, (before, a, b) in enumerate(zip(*map(tensors_in, ([args, kwargs], ours, theirs)))):
        if any(_difference("", before, after, 0).equal < 1 for after in (a, b)):
            found.append(_difference(f"tensor argument {n}", a, b, limit))
    return Verification(tuple(found), bool(prepared and prepared.traced.chain.stores) and not UNFUSED.get())


def _verify_model(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Verification:
    chains: dict[str, Difference] = {}

    def compare(name: str, function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> None:
        found = _verify_results(function, operands, options)
        for difference in found.differences if found.ran_kernel else ():
            chains[name] = max(chains.get(name, difference), replace(difference, name=name), key=_badness)

    def watched(nudge: Nudge | None) -> dict[str, Tensor]:
        token = WATCHER.set(compare)
        try:
            return _model_results(model, args, kwargs, nudge)
        finally:
            WATCHER.reset(token)

    differences, notes = _end_to_end(watched)
    if not differences:
        differences.append(Difference("the model's result, which holds no tensor to compare", 0, torch.inf, FP32_LIMIT))
    return Verification((*differences, *(replace(x, name=name) for name, x in chains.items())), bool(chains), notes)


def _end_to_end(run: Callable[[Nudge | None], dict[str, Any]]) -> tuple[list[Difference], tuple[str, ...]]:
    """Eager PyTorch's own error is how far its results move when values along the way are rounded otherwise."""
    generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

    def nudge(x: Tensor) -> Tensor:
        noise = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        noise.uniform_(-1, 1, generator=generator(x.device))
        return (x * (1 + torch.finfo(x.dtype).eps * noise)).to(x.dtype)

    with _as_reference():
        expected = run(None)
        notes = (f"No gradient was compared: {expected.pop('failure')}",) if "failure" in expected else ()
        errors = {
            name: _difference(name, x, expected[name], 0).error for name, x in run(nudge).items() if name in expected
        }
    # A small tensor may happen not to move, and a nudge may make an infinity.
    errors = {name: error for name, error in errors.items() if error < torch.inf}
    usual, found, differences = statistics.median(errors.values() or [0]), run(None), []
    for name, theirs in expected.items():
        ulp = torch.finfo(theirs.dtype).eps / 2 if theirs.is_floating_point() else 0
        limit = max(MARGIN * max(errors.get(name, 0), usual, ulp), FP32_LIMIT)
        differences.append(_difference(name, found.get(name, torch.zeros_like(theirs)), theirs, limit))
    if MARGIN * usual >= 1:  # Then any result would pass.
        differences.append(Difference("eager PyTorch against itself, so that nothing can be verified", 0, usual, 0.25))
    if "failure" in found and not notes:
        differences.append(Difference(f"the backward, which raised {found['failure']}", 0, torch.inf, FP32_LIMIT))
    return differences, notes


def _function_gradients(call: Any, args: Sequence[Any], kwargs: dict[str, Any], nudge: Nudge | None) -> dict[str, Any]:
    arguments = copied([args, kwargs])
    leaves = {f"tensor argument {n}": x for n, x in enumerate(tensors_in(arguments)) if x.requires_grad}
    if nudge:
        arguments = map_leaves(lambda x: nudge(x) if getattr(x, "requires_grad", False) else x, arguments)
    return _gradients(lambda: _unquantised(call(*arguments[0], **arguments[1])), leaves, nudge)[1]


def _unquantised(result: Any) -> list[Tensor]:
    """A quantised result has no gradient."""
    if isinstance(result, Quantized):
        return []
    return [result] if isinstance(result, Tensor) else [x for item in contents(result) for x in _unquantised(item)]


def _outputs(result: Any) -> list[Tensor]:
    """A model may return its tensors in a plain object."""
    return tensors_in(result) or tensors_in(getattr(result, "__dict__", None))


def _model_results(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], nudge: Nudge | None
) -> dict[str, Any]:
    def nudged(module: nn.Module, inputs: Any, y: Any) -> Any:
        return nudge(y) if nudge and isinstance(y, Tensor) and y.is_floating_point() and y.itemsize > 1 else y

    arguments = copied([args, kwargs])
    leaves = {f"tensor argument {n}": x for n, x in enumerate(tensors_in(arguments)) if x.requires_grad}
    leaves |= {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    with preserved(model, arguments):  # It removes the hooks too.
        for module in model.modules() if nudge else ():
            if next(module.parameters(recurse=False), None) is not None and not is_deferring(module):
                module.register_forward_hook(nudged)
        outputs, gradients = _gradients(lambda: _outputs(model(*arguments[0], **arguments[1])), leaves, nudge)
    return {f"output {n}": output.detach() for n, output in enumerate(outputs) if output.numel()} | gradients


def _gradients(
    forward: Callable[[], list[Tensor]], leaves: dict[str, Tensor], nudge: Nudge | None
) -> tuple[list[Tensor], dict[str, Any]]:
    """The outputs, and the gradients of a fixed random function of them. Each leaf keeps the `grad` that it has."""
    outputs = forward()
    tracked = [y for y in outputs if y.requires_grad]
    weights = [
        torch.empty_like(y).normal_(generator=torch.Generator(y.device).manual_seed(n)) for n, y in enumerate(tracked)
    ]
    try:
        with fresh_gradients(leaves.values()):
            torch.autograd.backward(tracked, list(map(nudge, weights)) if nudge else weights)
            return outputs, {f"gradient of {name}": x.grad for name, x in leaves.items() if x.grad is not None}
    except RuntimeError as error:
        return outputs, {"failure": repr(error)}


@contextlib.contextmanager
def _patched(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not patch_of(model):
            for module in model.modules():  # It may be a part of a patched model, or have patched parts.
                if call := pytorch.call_override(module):
                    undo.callback(pytorch.set_call_override, module, call)
            patch(model)
            undo.callback(unpatch, model)
        yield


def _badness(difference: Difference) -> tuple[float, float]:
    return difference.error / difference.limit, -difference.equal


def _difference(name: str, ours: Tensor, theirs: Tensor, limit: float) -> Difference:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Difference(name, 0.0, torch.inf, limit)
    if ours.itemsize == 1 and ours.dtype != torch.bool:
        limit = max(limit, 2.0**-5)  # A value on a tie may go either way, and these steps are coarse.
    ours, theirs = (x.to_dense() if x.layout != torch.strided else x for x in (ours, theirs))
    a, b = (
        torch.view_as_real(x) if x.is_complex() else x.view(torch.uint8) if x.dtype == torch.float4_e2m1fn_x2 else x
        for x in (ours.detach(), theirs.detach())
    )
    a, b = (x.double() for x in (a, b))
    same = (a == b) | (a.isnan() & b.isnan())
    if same.all():
        return Difference(name, 1.0, 0.0, limit)
    error = torch.where(same, 0, a - b).norm() / b.nan_to_num(0, 0, 0).norm()
    return Difference(name, same.double().mean().item(), error.nan_to_num(torch.inf, torch.inf).item(), limit)
