"""Which of a model's modules are captured, and how their calls get there."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import logging
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import internals
from ..internals import pytorch
from ..kernel.launch import driver
from ..runtime import modes
from ..tracing.closure_scan import is_users
from . import kv_cache, replay, wrappers
from .definitions import Definitions
from .report import COMPILED, Entry, Report

REDEFINITIONS = 8  # How often a model's methods may be replaced before it is left to PyTorch.
FEW_LAUNCHES = 3  # A block with no more than these, and no chain, is worth no warning.
PREPARES = "it prepares the blocks' inputs, which would gain too little for the time to compile"
OUTSIDE = "it lies outside the blocks; to fuse it, move it into a function under @fc.fuse"
_log = logging.getLogger(__name__)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_UNPATCHED = Report("The model", uncaptured={"All of it": "this release of PyTorch has moved what capturing needs"})


def patch(model: nn.Module) -> Report:
    """Run each chain of row operations in this model as one kernel. Returns the report, which fills as the model runs.

    Only this instance changes, and `unpatch` restores it. Patching it again returns the same report.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes an nn.Module, such as a pipeline's transformer, but got a {type(model).__name__}")
    from ..internals import dynamo  # Importing Dynamo takes a second.

    if not (pytorch.CAN_PATCH and dynamo.CAN_CAPTURE):
        return _UNPATCHED
    dynamo.sweep()
    owner = patch_of(model) or Patch(model)
    owner.install(model)
    return owner.report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, for the model and any part of it."""
    for module in model.modules():
        replay.detach(module)
        if isinstance(call := pytorch.call_override(module), _Call):
            pytorch.set_call_override(module, None)
            if call.owner.root() is module:
                call.owner.forget()


def report(model: nn.Module | None = None) -> Report:
    """What was fused in a patched model. With no model, what the `torch.compile` backend has fused."""
    if model is None:
        return COMPILED
    if not (owner := patch_of(model)):
        if internals.moved:
            return _UNPATCHED
        raise ValueError(f"this {type(model).__name__} isn't patched; call fc.patch on it first")
    return owner.report


def patch_of(model: nn.Module) -> Patch | None:
    call = pytorch.call_override(model)
    return call.owner if isinstance(call, _Call) and call.owner.root() is model else None


def is_captured(module: nn.Module) -> bool:
    call = pytorch.call_override(module)
    return isinstance(call, _Call) and call.part is not Part.PLAIN


class Patch:
    """It holds the model weakly, so that deleting the model frees its memory at once."""

    def __init__(self, model: nn.Module) -> None:
        from .backend import Backend  # These two import Dynamo, which takes a second.
        from .capture import Capture

        self.root, self.report = weakref.ref(model), Report(type(model).__name__)
        self.waiting: set[_Call] = set()  # Modules to capture that haven't run yet.
        self.has_run_block, self.redefinitions, self.replays = False, 0, replay.Replays()
        self.fused_classes, self.has_warned = set[type](), False
        self.census = threading.local()  # Its `running` is there during the model's first call.
        modules = functools.partial(_modules, self.root)
        backend = Backend(self.report)
        for device in {parameter.device for parameter in model.parameters()}:
            driver.warm_up(device)
        # A graph that a hook has split in two would also be taken for calls with no hook, so those are kept apart.
        # So are calls in a checkpoint, whose sizes are open at once: its recomputation must find the same capture.
        # And so are calls whose KV cache is in the graph.
        self.methods = Definitions()
        kinds = itertools.product([False, True], repeat=3)
        self.captures = {kind: Capture(backend, self.report, modules, self.methods) for kind in kinds}
        for (_, is_checkpointed, _), capture in self.captures.items():
            capture.opens_sizes = is_checkpointed
            weakref.finalize(model, capture.release).atexit = False

    def install(self, model: nn.Module) -> None:
        units = dict(self._units(model, is_block=False))
        in_blocks = sum(_parameters(module) for module, is_block in units.items() if is_block)
        for module in model.modules():
            replay.attach(module, self.report, self.replays)
            current = pytorch.call_override(module)
            if isinstance(current, _Call) and current.owner is not self:
                pytorch.set_call_override(module, None)
            elif current is not None:
                if not isinstance(current, _Call):
                    self.report.uncaptured[type(module).__name__] = "torch.compile has it"
                continue
            if module in units:
                is_minor = not units[module] and _parameters(module) < in_blocks
                pytorch.set_call_override(module, _Call(self, module, Part.MINOR if is_minor else Part.MAIN))
            elif module is model:
                pytorch.set_call_override(module, _Call(self, module, Part.PLAIN))

    @contextlib.contextmanager
    def counting(self, model: nn.Module) -> Iterator[None]:
        """Fill in the report's row work outside the captures."""
        from .census import Census  # It imports Dynamo.

        # Under any mode, PyTorch's own attention leaves its fast path, which gives other results for padding.
        if not pytorch.top_function_mode or any(isinstance(each, nn.MultiheadAttention) for each in model.modules()):
            yield
            return
        with contextlib.ExitStack() as undo:
            self.census.running = census = undo.enter_context(Census())
            undo.callback(delattr, self.census, "running")
            yield
        for where, names in census.operations.items():
            entry = Entry(" ".join(dict.fromkeys(names)), where, census.launches[where], OUTSIDE)
            self.report.outside.entries.append(entry)
            self.report.outside.bytes[entry] = census.bytes[where]

    def open_sizes(self) -> None:
        for capture in self.captures.values():
            capture.opens_sizes = True

    def forget(self) -> None:
        from ..internals import dynamo

        for capture in self.captures.values():
            capture.release()
        self.methods.clear()
        dynamo.sweep()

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
        # One of PyTorch's layers, or of ours, is one kernel already. Ours alone is captured for the report's sake.
        elif is_users(type(module)) or _has_children(module) or (module is self.root() and _is_ours(module)):
            yield module, is_block


class Part(enum.Enum):
    MAIN = "a block, or a module larger than all blocks"
    MINOR = "captured only if it follows the blocks, as the last norm does"
    PLAIN = "not captured"


class _Call:
    """Stands in `Module.compile`'s place, which a copy or a pickle of the module leaves empty."""

    def __init__(self, owner: Patch, module: nn.Module, part: Part) -> None:
        self.owner, self._module, self.part = owner, weakref.ref(module), part
        inner = [inner for inner in module.modules() if inner is not module]
        self._hooks = [*pytorch.GLOBAL_HOOKS, *(table for each in inner for table in pytorch.hook_tables(each))]
        # Dynamo starts no capture in PyTorch's own modules, but follows a call into them.
        self._is_pytorchs = not is_users(type(module).forward)
        self._has_run = self._is_recomputing = False
        self._layer = kv_cache.layer_index(module)
        if part is not Part.PLAIN:
            owner.waiting.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_dynamo_compiling():
            return pytorch.plain_call(module, *args, **kwargs)
        # A shallow copy, such as a replica that `nn.DataParallel` makes, shares this object. It isn't patched.
        if (caller := sys._getframe(1).f_locals.get("self", module)) is not module and isinstance(caller, nn.Module):
            return pytorch.plain_call(caller, *args, **kwargs)
        return self._run(module, args, kwargs)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not wrappers.checkpoints_itself(module):
            return self._enter(module, None, args, kwargs)
        with wrappers.entering_checkpoint(
            module, lambda call, *args, **kwargs: self._enter(module, call, args, kwargs)
        ):
            return self._enter(module, None, args, kwargs)

    def _enter(self, module: nn.Module, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `call`, which leads to the module's `forward`, or else the module."""
        call = call or pytorch.bound_plain_call(module)
        if checkpoint := pytorch.Checkpoint.current():
            modes.keep_for_recomputation()
            hooked = [bool(table) for table in self._hooks]
            checkpoint.recompute_within(functools.partial(self._as_before, module, hooked), key=self)
        if modes.UNFUSED.get() or pytorch.is_traced():
            return call(*args, **kwargs)
        if not self._has_run:
            return self._first_call(module, args, kwargs)
        owner = self.owner
        if not owner.methods.are_same():
            _log.info(
                "dropping the captures of %s: a method or a variable that they read has changed", owner.report.name
            )
            owner.forget()
            owner.redefinitions += 1
        if owner.redefinitions > REDEFINITIONS:
            owner.report.uncaptured["All of it"] = "its methods keep being replaced, and each would be captured anew"
        owner.report.outside.runs += module is owner.root() and self.part is Part.PLAIN
        if self.part is Part.PLAIN or owner.redefinitions > REDEFINITIONS:
            return call(*args, **kwargs)
        if (census := getattr(owner.census, "running", None)) and census.is_counting:
            with census.paused():
                return self._enter(module, call, args, kwargs)
        is_hooked, is_checkpointed = any(self._hooks), bool(checkpoint) or self._is_recomputing
        cache = None if is_hooked or self._layer is None else kv_cache.find((*args, *kwargs.values()), self._layer)
        capture = owner.captures[is_hooked, is_checkpointed, cache is not None]
        if cache is not None:
            cache.layers = layers = kv_cache.Layers(cache.layers, self._layer or 0)
            try:
                return capture.run(call, args, kwargs)
            finally:
                cache.layers = layers.real if cache.layers is layers else cache.layers
        if self._is_pytorchs:
            if any(pytorch.hook_tables(module)):
                owner.report.uncaptured[type(module).__name__] = "it is one of PyTorch's own modules, and has a hook"
            return capture.run(pytorch.plain_call, (module, *args), kwargs)
        return capture.run(call, args, kwargs)

    @contextlib.contextmanager
    def _as_before(self, module: nn.Module, hooked: list[bool]) -> Iterator[None]:
        """A checkpoint must recompute with the same chains, though hooks or the patch have come or gone since."""
        with contextlib.ExitStack() as undo:
            for table, was_hooked in zip(self._hooks, hooked):
                if bool(table) != was_hooked:
                    undo.callback(table.update, table.copy())
                    undo.callback(table.clear)
                    table.clear()
                    table.update({-1: _idle_hook} if was_hooked else {})
            undo.callback(pytorch.set_call_override, module, pytorch.call_override(module))
            undo.callback(setattr, self, "_is_recomputing", self._is_recomputing)
            pytorch.set_call_override(module, self)
            self._is_recomputing = True
            yield

    def _first_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner, was_waiting, self._has_run = self.owner, self in self.owner.waiting, True
        report, is_root = owner.report, module is owner.root()
        owner.has_run_block |= self.part is Part.MAIN
        if self.part is Part.MINOR and not owner.has_run_block:
            self.part, report.uncaptured[f"{type(module).__name__}.forward"] = Part.PLAIN, PREPARES
        chains, graphs, left = (
            report.fused.total(),
            sum(record.runs for record in report.records),
            report.launches_after,
        )
        with owner.counting(module) if is_root and self.part is Part.PLAIN else contextlib.nullcontext():
            result = self._enter(module, None, args, kwargs)
        if self.part is Part.MAIN and report.fused.total() == chains and type(module) not in owner.fused_classes:
            is_uncaptured = sum(record.runs for record in report.records) == graphs
            if is_uncaptured or report.launches_after - left > FEW_LAUNCHES:
                report.unfused_blocks.add(type(module).__name__)
        elif self.part is Part.MAIN:
            owner.fused_classes.add(type(module))
            report.unfused_blocks.discard(type(module).__name__)
        owner.waiting.discard(self)
        # A wrapper such as PEFT's may go round the model's own call.
        is_last = is_root or (was_waiting and not owner.waiting)
        if is_last and (report.unfused_blocks or not report.fused) and not owner.has_warned:
            owner.has_warned = True
            report.warn()
        return result


def _idle_hook(*unused: Any) -> None:
    """It cuts a block's chains where a hook did."""


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _modules(root: weakref.ref[nn.Module]) -> list[nn.Module]:
    model = root()
    return [] if model is None else list(model.modules())


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__ == "fusechain.nn"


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
