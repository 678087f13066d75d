"""transformers' own loop of sampling, run on a stand-in for the model whose one-token calls are replays.

As soon as a token is chosen on the GPU, the next step starts, before the host has learnt whether to stop. So the GPU
never waits for the host. A step too many has drawn no random number, and lies beyond the cache's length.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList

from ...internals import pytorch
from ...kernel.launch import driver
from ...runtime.modes import UNFUSED, unfused
from . import caches
from .recording import NotReplayableError
from .steps import LEAST_CAPACITY, Inputs, Step, Steps

_POSITIONS = ("max_position_embeddings", "max_target_positions")

Lookup = Callable[[Any], Steps | None]


@functools.cache
def install(steps_of: Lookup) -> None:
    """For a model that has no steps, the wrappers only call what they wrap."""
    GenerationMixin._sample = _replaying(GenerationMixin._sample, steps_of)  # type: ignore[method-assign]
    for name, mode in [("_beam_search", "beam search"), ("_assisted_decoding", "assisted decoding")]:
        setattr(GenerationMixin, name, _reported(getattr(GenerationMixin, name), steps_of, f"it uses {mode}"))


def _reported(loop: Callable[..., Any], steps_of: Lookup, reason: str) -> Callable[..., Any]:
    @functools.wraps(loop)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        if steps := steps_of(model):
            steps.report.not_replayed[reason] += 1
        return loop(model, *args, **kwargs)

    return run


def _replaying(loop: Callable[..., Any], steps_of: Lookup) -> Callable[..., Any]:
    @functools.wraps(loop)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        steps = steps_of(model)
        if steps is None or UNFUSED.get() or pytorch.is_traced() or torch.compiler.is_compiling():
            return loop(model, *args, **kwargs)
        reason = _objection(model, kwargs)
        if reason or not steps.lock.acquire(blocking=False):
            steps.report.not_replayed[reason or "another call of generate() was replaying"] += 1
            return loop(model, *args, **kwargs)
        with contextlib.ExitStack() as undo:
            undo.callback(steps.lock.release)
            undo.enter_context(steps.request(model.device))
            stand_in = _StandIn(model, steps, kwargs["generation_config"])
            undo.callback(stand_in.stop)
            criteria = _StartingAhead(kwargs["stopping_criteria"])
            criteria.start = stand_in.start_ahead
            return loop(stand_in, *args, **kwargs | {"stopping_criteria": criteria})

    return run


def _objection(model: Any, arguments: dict[str, Any]) -> str:
    config = arguments.get("generation_config")
    if config is None or "stopping_criteria" not in arguments:
        return "this release of transformers calls its loop in another way"
    objections = {
        f"no kernel runs on {model.device}": not driver.target_of(model.device),
        "it returns hidden states or attentions": config.output_hidden_states or config.output_attentions,
        "it uses no cache": not config.use_cache,
        "it runs under autocast": torch.is_autocast_enabled(model.device.type),
        "it keeps in step with other GPUs, or with another model": arguments.get("synced_gpus") or config.is_assistant,
    }
    return next((reason for reason, holds in objections.items() if holds), "")


class _StartingAhead(StoppingCriteriaList):
    start: Callable[[Tensor], None]

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        self.start(input_ids)
        return super().__call__(input_ids, *args, **kwargs)


class _StandIn:
    """The model, as the loop sees it during one request."""

    def __init__(self, model: Any, steps: Steps, config: Any) -> None:
        self._model, self._steps, self._config = model, steps, config
        self._kwargs: dict[str, Any] = {}  # The loop's arguments for the model.
        self._step: Step | None = None
        self._hollow: caches.Hollow | None = None  # While only the step's static copy has the cache's contents.
        self._cache: Any = None
        self._length = 0  # Of the cache, without a step that has started ahead.
        self._outputs: Any = None  # Of the step that has started.
        self._is_refused = False
        # A step too many mustn't look past the end of a table of positions.
        text = model.config.get_text_config(decoder=True)
        self._positions = min(getattr(text, name, None) or math.inf for name in _POSITIONS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._kwargs = self._model._update_model_kwargs_for_generation(*args, **kwargs)
        if self._step:  # The loop reads the logits next.
            self._steps.graphs.join()
        return self._kwargs

    def start_ahead(self, input_ids: Tensor) -> None:
        is_last = input_ids.shape[1] >= self._config.max_length or self._length >= self._positions
        if self._step and not is_last and not (self._is_cache_kept and caches.has_recurrent_state(self._cache)):
            prepared = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._kwargs)
            self._try_step(Inputs(self._model, prepared, self._cache))

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        if self._outputs is not None:
            return {}
        prepared = self._model.prepare_inputs_for_generation(input_ids, **kwargs)
        if self._is_refused:
            return prepared
        cache = next((kwargs[name] for name in ("cache", "past_key_values", "cache_params") if name in kwargs), None)
        inputs = Inputs(self._model, prepared, cache)
        if not self._try_step(inputs):
            self.stop(is_needed=True)
            try:
                self._begin(inputs, cache, self._config.max_length - input_ids.shape[1])
            except NotReplayableError as reason:
                self._refuse(str(reason))
        return prepared

    def __call__(self, **inputs: Any) -> Any:
        outputs, self._outputs, step = self._outputs, None, self._step
        if outputs is None or step is None:
            return self._model(**inputs)
        if not step.is_checked:  # Not every model's code is right with a cache that is longer than its contents.
            with unfused():
                expected = self._model(**inputs)
            self._steps.graphs.join()
            if reason := self._steps.check(step, outputs.logits, expected.logits):
                self._refuse(reason)
                return expected
            self._empty_cache()
        self._length += 1
        step.record.runs += 1
        self._steps.report.replayed += 1
        return outputs

    def _empty_cache(self) -> None:
        self._hollow = caches.Hollow(self._cache, lambda: self._length, lambda: self.stop(is_needed=True))

    def _refuse(self, reason: str) -> None:
        self._steps.report.not_replayed[reason] += 1
        self._step, self._is_refused = None, True

    def _try_step(self, inputs: Inputs) -> bool:
        step = self._step
        if step and inputs.kind == step.kind and inputs.follows(self._length) and self._length < step.static.capacity:
            self._outputs = step.start(inputs)
        return self._outputs is not None

    def _begin(self, inputs: Inputs, cache: Any, remaining: int) -> None:
        caches.kind_of(cache)
        length = caches.growing_layers(cache)[0].get_seq_length()
        if not inputs.follows(length):
            raise NotReplayableError("its attention mask isn't a matrix that is as long as its cache")
        step = self._steps.find(self._model, inputs, cache, length + min(remaining, LEAST_CAPACITY))
        step.static.load(cache, length)
        self._step, self._cache, self._length = step, cache, length
        if step.is_checked:
            self._empty_cache()
        self._try_step(inputs)

    @property
    def _is_cache_kept(self) -> bool:
        return self._config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False)

    def stop(self, *, is_needed: bool = False) -> None:
        """Give the cache its contents back, if anyone will look at it."""
        step, self._step, self._outputs = self._step, None, None
        self._steps.graphs.join()
        hollow, self._hollow = self._hollow, None
        if hollow:
            hollow.end()
        if step and hollow and (is_needed or self._is_cache_kept):
            step.static.lend(self._cache, self._length)
            try:
                caches.own_contents(self._cache)
            except torch.OutOfMemoryError:  # Then it keeps the buffer itself.
                self._steps.release()
