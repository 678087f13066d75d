"""Which of a model's modules are captured, and how their calls get there."""

from __future__ import annotations

import enum
import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..kernel import driver
from ..runtime import torch_internals
from ..runtime.fuse import UNFUSED
from ..tracing.survey import is_users
from .boundaries import hook_tables
from .report import COMPILED, Report

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def patch(model: nn.Module) -> Report:
    """Run each chain of row operations in this model as one kernel. Returns the report, which fills as the model runs.

    Only this instance changes, and `unpatch` restores it. Patching it again returns the same report.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes an nn.Module, such as a pipeline's transformer, but got a {type(model).__name__}")
    owner = patch_of(model) or Patch(model)
    owner.install(model)
    return owner.report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, for the model and any part of it."""
    for module in model.modules():
        if isinstance(call := module._compiled_call_impl, _Call):
            del module._compiled_call_impl
            if call.owner.root() is module:
                call.owner.forget()


def report(model: nn.Module | None = None) -> Report:
    """What was fused in a patched model. With no model, what the `torch.compile` backend has fused."""
    if model is None:
        return COMPILED
    if not (owner := patch_of(model)):
        raise ValueError(f"this {type(model).__name__} isn't patched; call fc.patch on it first")
    return owner.report


def patch_of(model: nn.Module) -> Patch | None:
    call = model._compiled_call_impl
    return call.owner if isinstance(call, _Call) and call.owner.root() is model else None


class Patch:
    """It holds the model weakly, so that deleting the model frees its memory at once."""

    def __init__(self, model: nn.Module) -> None:
        from .backend import Backend  # These two import Dynamo, which takes a second.
        from .capture import Capture

        self.root, self.report = weakref.ref(model), Report(type(model).__name__)
        self.waiting: set[_Call] = set()  # Modules to capture that haven't run yet.
        self.has_run_block = False
        modules = functools.partial(_modules, self.root)
        backend = Backend(self.report)
        for device in {parameter.device for parameter in model.parameters()}:
            driver.wake(device)
        # A graph that a hook has split in two would also be taken for calls with no hook, so those are kept apart.
        self.captures = [Capture(backend, self.report, modules) for _ in ("plain", "hooked")]

    def install(self, model: nn.Module) -> None:
        units = dict(self._units(model, is_block=False))
        in_blocks = sum(_parameters(module) for module, is_block in units.items() if is_block)
        for module in model.modules():
            current = module._compiled_call_impl
            if isinstance(current, _Call) and current.owner is not self:
                del module._compiled_call_impl
            elif current is not None:
                if not isinstance(current, _Call):
                    self.report.uncaptured[type(module).__name__] = "torch.compile has it"
                continue
            if module in units:
                is_minor = not units[module] and _parameters(module) < in_blocks
                module._compiled_call_impl = _Call(self, module, Part.MINOR if is_minor else Part.MAIN)
            elif module is model:
                module._compiled_call_impl = _Call(self, module, Part.PLAIN)

    def forget(self) -> None:
        for capture in self.captures:
            capture.forget()

    def _units(self, module: nn.Module, *, is_block: bool) -> Iterator[tuple[nn.Module, bool]]:
        """The modules to capture whole, and whether each is a block. One capture serves all blocks of a kind."""
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or _is_stack(module):
            for child in module.children():
                yield from self._units(child, is_block=True)
        elif any(map(_repeats, module.children())) if is_block else any(map(_is_stack, module.modules())):
            self.report.uncaptured[f"{type(module).__name__}.forward"] = (
                "it loops over blocks, which are captured apart"
            )
            for child in module.children():
                yield from self._units(child, is_block=False)
        elif is_users(type(module)) or _has_children(module):  # One of PyTorch's own layers is one kernel already.
            yield module, is_block


class Part(enum.Enum):
    MAIN = "a block, or a module larger than all blocks"
    MINOR = "captured only if it follows the blocks, as the last norm does"
    PLAIN = "not captured"


class _Call:
    """Stands in `Module.compile`'s place, which a copy or a pickle of the module leaves empty."""

    def __init__(self, owner: Patch, module: nn.Module, part: Part) -> None:
        from .capture import inlined

        self.owner, self._module, self._part = owner, weakref.ref(module), part
        self._hooks = [table for inner in module.modules() if inner is not module for table in hook_tables(inner)]
        self._inlined = None if is_users(type(module).forward) else inlined
        self._has_run = False
        if part is not Part.PLAIN:
            owner.waiting.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_dynamo_compiling() or UNFUSED.get() or torch_internals.is_traced():
            return module._call_impl(*args, **kwargs)
        if not self._has_run:
            return self._first_call(module, args, kwargs)
        if self._part is Part.PLAIN:
            return module._call_impl(*args, **kwargs)
        capture = self.owner.captures[any(self._hooks)]
        if self._inlined:
            if any(hook_tables(module)):
                self.owner.report.uncaptured[type(module).__name__] = (
                    "it is one of PyTorch's own modules, and has a hook"
                )
            return capture.run(self._inlined, (module, *args), kwargs)
        return capture.run(module._call_impl, args, kwargs)

    def _first_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner, was_waiting, self._has_run = self.owner, self in self.owner.waiting, True
        owner.has_run_block |= self._part is Part.MAIN
        if self._part is Part.MINOR and not owner.has_run_block:
            reason = "it prepares the blocks' inputs, which would gain too little for the time to compile"
            self._part, owner.report.uncaptured[f"{type(module).__name__}.forward"] = Part.PLAIN, reason
        result = self(*args, **kwargs)
        owner.waiting.discard(self)
        # A wrapper such as PEFT's may go round the model's own call.
        if (module is owner.root() or (was_waiting and not owner.waiting)) and not owner.report.fused:
            owner.report.warn()
        return result


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _modules(root: weakref.ref[nn.Module]) -> list[nn.Module]:
    model = root()
    return [] if model is None else list(model.modules())


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of blocks."""
    if isinstance(module, nn.Sequential):
        return _repeats(module)
    return isinstance(module, _CONTAINERS) and len(module) > 0 and all(map(_has_children, module.children()))


def _repeats(module: nn.Module) -> bool:
    """Whether it is a list that is mostly blocks of one kind."""
    kinds = Counter(type(child) for child in module.children() if _has_children(child))
    return isinstance(module, _CONTAINERS) and max(kinds.values(), default=0) > max(len(module) / 2, 1)
