"""A model's one-token steps: one fused, captured graph for each kind of input and each capacity of the cache."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.tree import is_constant, leaves, map_leaves, tensors_in
from ...internals import pytorch
from ..backend import Backend
from ..capture import hurried
from ..report import Record, Report
from . import attention, caches, graphs
from .recording import NotReplayableError, record
from .snapshot import Snapshot

GRAPHS = 32  # For one model. The one that has gone unused the longest makes room.
ATTEMPTS = 3  # After this many steps in a row that couldn't be replayed, none is recorded until the model changes.
LEAST_CAPACITY = 256  # Tokens. It is also how many are reserved for an answer at a time.
SMALL_BYTES = 2**26  # Of a buffer. That is a short context of one sequence, for models of up to 8B.
# How far a first replay may be from the model's own step, in 16 bits and in 32. This tells faults from rounding.
LIMITS = (0.25, 0.01)
MASKS = ("attention_mask", "decoder_attention_mask")

_log = logging.getLogger(__name__)


def capacity_for(length: int) -> int:
    """Four sizes for each doubling, so that at most a fifth is unused."""
    unit = max(LEAST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // unit) * unit


class Inputs:
    """What transformers has prepared for a step, taken apart."""

    def __init__(self, model: Any, prepared: dict[str, Any], cache: Any) -> None:
        self.cache_name = next((name for name, item in prepared.items() if item is cache), "")
        self.mask_name = MASKS[model.config.is_encoder_decoder]
        self.mask = prepared.get(self.mask_name)
        self.others = {name: item for name, item in prepared.items() if name not in (self.cache_name, self.mask_name)}
        found = leaves(self.others)
        self.tensors = [x for x in found if isinstance(x, Tensor)]
        described = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in found]
        self.kind = (*self.others, *described, getattr(self.mask, "dtype", None))

    @property
    def is_plain(self) -> bool:
        return all(isinstance(x, Tensor) or is_constant(x) for x in leaves(self.others))

    def follows(self, length: int) -> bool:
        """Whether the mask is for one token after `length` others."""
        return self.mask is None or getattr(self.mask, "shape", ())[1:] == (length + 1,)


class Step:
    def __init__(self, inputs: Inputs, static: caches.StaticCopy) -> None:
        self.static, self.kind = static, inputs.kind
        self.arguments = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs.others)
        self._tensors = tensors_in(self.arguments)
        self._mask = None if inputs.mask is None else inputs.mask.new_ones(len(inputs.mask), static.capacity)
        self.arguments |= {inputs.cache_name: static.cache, inputs.mask_name: self._mask}
        self.given = [*tensors_in([self._tensors, self._mask]), *static.tensors]
        self.is_small = static.buffers[0].untyped_storage().nbytes() <= SMALL_BYTES
        self.is_checked = False  # Against the model's own step, on a real request.
        self.replay: Callable[[], Tensor]
        self.record: Record
        self.outputs: Any  # Each replay fills in their logits.
        self.operands: list[Tensor]  # The graph has only their addresses.

    def start(self, inputs: Inputs) -> Any:
        """The outputs are there once the graphs have been joined."""
        for static, tensor in zip(self._tensors, inputs.tensors):
            static.copy_(tensor)
        if self._mask is not None:
            self._mask.narrow(1, 0, inputs.mask.shape[1]).copy_(inputs.mask)  # type: ignore[union-attr]
        self.replay()
        return self.outputs


class Steps:
    def __init__(self, report: Report) -> None:
        self.report, self.lock, self.graphs = report, threading.Lock(), graphs.Graphs()
        self.release()

    def release(self) -> None:
        """Free the graphs and the caches."""
        self._steps: dict[Any, Step | str] = {}  # Or the reason why there is none. The latest used comes last.
        self._snapshot, self._failures = Snapshot(), 0
        self._memory: Tensor | None = None
        self._backend = Backend(self.report, is_one_step=True)
        self.graphs.release()

    def request(self, device: torch.device) -> AbstractContextManager[None]:
        if not self._snapshot.is_current():
            _log.info("dropping the replayed steps of %s: it has changed", self.report.name)
            self.release()
        return self.graphs.request(device)

    def check(self, step: Step, logits: Tensor, expected: Tensor) -> str:
        """Returns the reason, if the step can't be used."""
        ours, theirs = (x.float().nan_to_num(0, 0, 0) for x in (logits, expected))
        # In a quantised model, a last bit can tip a value over to the next code.
        is_quantized = any(x.itemsize == 1 and x.dtype != torch.bool for x in self._snapshot.tensors.values())
        is_exact = all(x.dtype.itemsize > 2 for x in step.static.buffers) and not is_quantized
        step.is_checked = ours.shape == theirs.shape and bool(
            (ours - theirs).norm() <= LIMITS[is_exact] * theirs.norm()
        )
        reason = "" if step.is_checked else "its step gives another result from a graph with a static cache"
        self._steps = {key: reason if reason and found is step else found for key, found in self._steps.items()}
        self._failures = 0 if step.is_checked else self._failures + 1
        return reason

    def find(self, model: Any, inputs: Inputs, cache: Any, length: int) -> Step:
        """One with room for `length` tokens. The contents of any other step's cache may be lost."""
        if not (inputs.cache_name and inputs.is_plain):
            raise NotReplayableError("its step takes something other than tensors, constants and a cache")
        capacity = capacity_for(length)
        key = (inputs.kind, caches.kind_of(cache), capacity, _modes())
        found = self._steps.pop(key, None)
        if found is None and self._failures >= ATTEMPTS:
            found = next((reason for reason in reversed(self._steps.values()) if isinstance(reason, str)), None)
        if found is None:
            _log.info("recording a step of %s, for a cache of %d tokens", self.report.name, capacity)
            try:
                with torch.inference_mode(False), torch.no_grad(), hurried():
                    found = self._make(model, inputs, cache, capacity)
            except torch.OutOfMemoryError:
                self.release()
            except Exception as error:  # If the call is at fault, the ordinary path raises the error that users know.
                found = str(error) if isinstance(error, NotReplayableError) else f"recording its step raised {error!r}"
                self._failures += 1
        if found is None:
            gc.collect()  # The ordinary path needs the memory, and a recorded graph's nodes refer to each other.
            raise NotReplayableError("there was no memory for its cache or its graph")
        self._steps = dict([*self._steps.items(), (key, found)][-GRAPHS:])
        if isinstance(found, str):
            raise NotReplayableError(found)
        return found

    def _make(self, model: Any, inputs: Inputs, cache: Any, capacity: int) -> Step:
        self._snapshot.add(model)
        self._snapshot.add(pytorch.GLOBAL_HOOKS)
        if any(_has_hooks(module) for module in model.modules()) or any(pytorch.GLOBAL_HOOKS):
            raise NotReplayableError("it has a hook, which a replay wouldn't call")
        device, size = caches.growing_layers(cache)[0].keys.device, caches.bytes_for(cache, capacity)
        if self._memory is None or len(self._memory) < size:
            # The graphs so far have the old addresses. They go, unless the memory that they hold is small.
            self._steps = {key: x for key, x in self._steps.items() if isinstance(x, Step) and x.is_small}
            self._memory = None
            self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        step = Step(inputs, static := caches.StaticCopy(cache, capacity, self._memory))

        def forward() -> Tensor:
            outputs = pytorch.plain_call(model, **step.arguments, return_dict=True)
            step.outputs = outputs
            return outputs.logits

        recording = record(forward, step.given, self._snapshot, device)
        static.check_step()
        attention.replace_attention(recording.graph.graph)
        run, step.record = self._backend.rewrite(recording.graph)
        operands = recording.inputs

        def advance() -> Tensor:
            logits = run(*operands)
            static.length.add_(1)
            return logits

        def joined() -> Tensor:
            logits = step.replay()
            self.graphs.join()
            return logits

        step.replay, step.operands = self.graphs.capture(advance), operands
        static.clear()
        step.outputs = type(step.outputs)(logits=joined())
        static.check_windows(cache, joined)
        return step


def _has_hooks(module: nn.Module) -> bool:
    """transformers leaves its own behind once it has been asked for hidden states. They do nothing unless it is."""
    hooks = (hook for table in pytorch.hook_tables(module)[:2] for hook in table.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def _modes() -> tuple[Any, ...]:
    """PyTorch's settings that choose among kernels."""
    cuda = torch.backends.cuda
    attentions = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return (
        *attentions,
        cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
    )
