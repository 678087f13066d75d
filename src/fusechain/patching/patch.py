"""Patching a model, and how the calls of its parts get to their captures."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import internals
from ..internals import pytorch
from ..kernel.launch import driver
from ..runtime import modes
from ..tracing.closure_scan import is_users
from . import handover, kv_cache, loops, losses, replay, wrappers
from .definitions import Definitions
from .first_calls import FirstCalls
from .parts import Part, is_quantized, parts_of, stacks_in
from .report import COMPILED, Report

REDEFINITIONS = 8  # How often a model's methods may be replaced before it is left to PyTorch.
_log = logging.getLogger(__name__)
_UNPATCHED = Report("The model", uncaptured={"All of it": "this release of PyTorch has moved what capturing needs"})


def patch(model: nn.Module, *, logits: bool = True) -> Report:
    """Run each chain of row operations in this model as one kernel. Returns the report, which fills as the model runs.

    Only this instance changes, and `unpatch` restores it. Patching it again returns the same report. With
    ``logits=False``, a transformers model that is called with ``labels`` returns None for logits, and never holds them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes an nn.Module, such as a pipeline's transformer, but got a {type(model).__name__}")
    from ..internals import dynamo  # Importing Dynamo takes a second.

    if not (pytorch.CAN_PATCH and dynamo.CAN_CAPTURE):
        return _UNPATCHED
    dynamo.sweep()
    owner = patch_of(model) or Patch(model)
    owner.install(model)
    owner.losses.returns_logits = logits
    return owner.report


def ensure_patched(model: nn.Module) -> Report:
    """For a tool, which leaves the options as they are."""
    owner = patch_of(model)
    return patch(model, logits=owner.losses.returns_logits if owner else True)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, for the model and any part of it."""
    for module in model.modules():
        replay.detach(module)
        losses.detach(module)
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
        self.first_calls, self.replays, self.redefinitions = FirstCalls(self.report), replay.Replays(), 0
        self.losses, self.is_prewarmed = losses.Losses(self.report), False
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
        parts = parts_of(model, self.report)
        for module in model.modules():
            replay.attach(module, self.report, self.replays)
            losses.detach(module)
            self.losses.attach(module)
            current = pytorch.call_override(module)
            if isinstance(current, _Call) and current.owner is not self:
                pytorch.set_call_override(module, None)
            elif current is not None:
                if not isinstance(current, _Call):
                    self.report.uncaptured[type(module).__name__] = "torch.compile has it"
                continue
            if module in parts:
                pytorch.set_call_override(module, _Call(self, module, parts[module]))

    def open_sizes(self) -> None:
        self.is_prewarmed = True
        for capture in self.captures.values():
            capture.opens_sizes = True

    def forget(self) -> None:
        from ..internals import dynamo

        for capture in self.captures.values():
            capture.release()
        self.methods.clear()
        dynamo.sweep()


class _Call:
    """Stands in `Module.compile`'s place, which a copy or a pickle of the module leaves empty."""

    def __init__(self, owner: Patch, module: nn.Module, part: Part) -> None:
        self.owner, self._module, self.part = owner, weakref.ref(module), part
        self._links = handover.Links()
        self._split: loops.Split | None = None
        inner = [inner for inner in module.modules() if inner is not module]
        self._hooks = [*pytorch.GLOBAL_HOOKS, *(table for each in inner for table in pytorch.hook_tables(each))]
        # Dynamo starts no capture in PyTorch's own modules, but follows a call into them.
        self._is_pytorchs = not is_users(type(module).forward)
        self._has_run = self._is_recomputing = False
        self._layer = kv_cache.layer_index(module)
        if part is not Part.PLAIN:
            owner.first_calls.waiting.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_dynamo_compiling():
            return pytorch.plain_call(module, *args, **kwargs)
        if (called := pytorch.called_module(module)) is not module:  # A shallow copy isn't patched.
            return pytorch.plain_call(called, *args, **kwargs)
        owner = self.owner
        if not owner.losses.returns_logits and module is owner.root() and kwargs.get("labels") is not None:
            return owner.losses.without_logits(lambda: self._run(module, args, kwargs))
        # With gradients, one more autograd node would cost the host more time than a join saves the GPU.
        may_join = self.part is Part.MAIN and not torch.is_grad_enabled()
        if may_join and not any(pytorch.hook_tables(module)) and not any(self._hooks):
            return handover.run_block(module, sys._getframe(1), lambda: self._run(module, args, kwargs))
        return self._run(module, args, kwargs)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not wrappers.checkpoints_itself(module):
            return self._enter(module, None, args, kwargs)

        def enter(call: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._enter(module, call, args, kwargs)

        with wrappers.entering_checkpoint(module, enter):
            return self._enter(module, None, args, kwargs)

    def _enter(self, module: nn.Module, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `call`, which leads to the module's `forward`, or else the module."""
        is_whole, call = call is None, call or pytorch.bound_plain_call(module)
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
        if owner.redefinitions > REDEFINITIONS:
            return call(*args, **kwargs)
        if self.part is not Part.PLAIN:
            return self._captured(module, call, args, kwargs)
        with handover.looping(module, self._links):
            return ((is_whole and self._split_forward(module)) or call)(*args, **kwargs)

    def _split_forward(self, module: nn.Module) -> Any:
        """The `forward` whose tail is captured. It goes round the module's hooks, so there must be none."""
        if "forward" in vars(module) or any(pytorch.hook_tables(module)) or any(pytorch.GLOBAL_HOOKS):
            return None
        if pytorch.saved_tensor_hooks(False):  # A checkpoint must run the same chains again, whatever hook comes since.
            return None
        if not (self._split and self._split.is_of(type(module).forward)):
            self._split = loops.Split(type(module).forward, self._run_tail, stacks_in(module))
        self._split.always = self.owner.is_prewarmed  # Otherwise the first large call would stall.
        return self._split.forward and functools.partial(self._split.forward, module)

    def _run_tail(self, tail: Any, args: tuple[Any, ...]) -> Any:
        module: Any = self._module()
        return tail(*args) if modes.UNFUSED.get() or pytorch.is_traced() else self._captured(module, tail, args, {})

    def _captured(self, module: nn.Module, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = self.owner
        if (census := owner.first_calls.census) and census.is_counting:
            with census.paused():
                return self._captured(module, call, args, kwargs)
        is_hooked, is_checkpointed = any(self._hooks), bool(pytorch.Checkpoint.current()) or self._is_recomputing
        stays_out = self._layer is None or is_hooked or any(pytorch.hook_tables(module))
        cache = None if stays_out else kv_cache.find((*args, *kwargs.values()), self._layer or 0)
        capture = owner.captures[is_hooked, is_checkpointed, cache is not None]
        if cache is not None:
            cache.layers = layers = kv_cache.Layers(cache.layers, self._layer or 0)
            try:
                return capture.run(call, args, kwargs)
            finally:
                cache.layers = layers.real if cache.layers is layers else cache.layers
        if self._is_pytorchs and self.part is not Part.PLAIN:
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
        owner, self._has_run = self.owner, True
        if self.part is Part.MINOR and not (owner.first_calls.has_run_block or is_quantized(module)):
            reason = "it prepares the blocks' inputs, which would gain too little for the time to compile"
            self.part, owner.report.uncaptured[f"{type(module).__name__}.forward"] = Part.PLAIN, reason
        with owner.first_calls.watching(self, module, self.part, is_root=module is owner.root()):
            return self._enter(module, None, args, kwargs)


def _idle_hook(*unused: Any) -> None:
    """It cuts a block's chains where a hook did."""


def _modules(root: weakref.ref[nn.Module]) -> list[nn.Module]:
    model = root()
    return [] if model is None else list(model.modules())
