"""The loss of a transformers model that is called with labels: fused, under `logits=False` with the head."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.tree import branch, leaves
from ..internals import pytorch
from ..kernel.launch import driver
from ..runtime.modes import UNFUSED
from ..tracing.arguments import PLAIN
from .deferred import Call, Deferred, Family
from .report import Entry, Record, Report

_HEAD = "The head, for logits=False"
_OVER_VOCABULARY = ("ForCausalLMLoss", "ForMaskedLMLoss")
_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Losses]] = weakref.WeakKeyDictionary()
_waiting = ContextVar[dict[nn.Module, "Losses"]]("waiting")  # The heads whose logits this call doesn't return.


class Losses:
    """Of one patch."""

    def __init__(self, report: Report) -> None:
        self.returns_logits, self._report = True, report
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._records: dict[Entry, Record] = {}

    def attach(self, module: nn.Module) -> None:
        kind: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        if isinstance(module, kind):
            _wrap_loss_function(kind)
            _owners[module] = weakref.ref(self)
            self._models.add(module)

    def without_logits(self, call: Callable[[], Any]) -> Any:
        """Make a call of the model in which its heads put off their products."""
        heads = {head: self for model in self._models if (head := self._head_of(model)) is not None}
        if not self._models:
            self._report.uncaptured[_HEAD] = "no model of transformers is patched; call fc.linear_cross_entropy"
        token = _waiting.set(heads)
        try:
            output = call()
        finally:
            _waiting.reset(token)
        return _without_stand_ins(output)

    def _head_of(self, model: Any) -> nn.Module | None:
        """It is looked up at each call, since resizing the vocabulary replaces it."""
        head = model.get_output_embeddings()
        if head is None or _losses_of(model) is not self:
            return None
        is_child = any(head in each.children() for each in self._models)  # Otherwise a capture may hold it.
        is_plain = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
        objections = {
            "the head isn't a plain nn.Linear": not is_plain,
            "the head lies within another module, such as BERT's": not is_child,
            "the head has a hook": any(pytorch.hook_tables(head)) or any(pytorch.GLOBAL_HOOKS),
            "the model has been given a loss_function": "_loss_function" in vars(model),
            "the head is compiled": not isinstance(pytorch.call_override(head), _Head | None),
        }
        if reason := next((reason for reason, holds in objections.items() if holds), ""):
            self._report.uncaptured[_HEAD] = reason
            return None
        pytorch.set_call_override(head, pytorch.call_override(head) or _Head(head))
        return head

    def deferred(self, *operands: Any) -> Deferred:
        family = Family(operands, functools.partial(self._tell, operands[0].device, len(operands) > 1))
        first = family.first()
        if UNFUSED.get():
            family.make_real("")
        return first

    def _tell(self, device: torch.device, has_head: bool, calls: Sequence[Call], reason: str) -> None:
        names = ["linear"] * has_head + [name.strip("_") for name, _ in calls]
        launches = 2 + sum(name in ("add", "mul", "rmul", "truediv", "div", "tanh", "float", "to") for name in names)
        entry = Entry(" ".join([*names, "cross_entropy"]), "the loss", launches, reason)
        if not UNFUSED.get():
            if entry not in self._records:
                self._records[entry] = Record([entry], is_on_gpu=bool(driver.target_of(device)))
                self._report.records.append(self._records[entry])
            self._records[entry].runs += 1


def _losses_of(model: nn.Module) -> Losses | None:
    return _owners[model]() if model in _owners else None


def _without_stand_ins(tree: Any) -> Any:
    if (found := branch(tree)) and any(isinstance(leaf, Deferred) for leaf in leaves(tree)):
        return found.rebuild(list(map(_without_stand_ins, found.items)))
    return None if isinstance(tree, Deferred) else tree


def is_deferring(module: nn.Module) -> bool:
    """Whether it is a head that has put off its product. A hook on it would bring the logits back."""
    return isinstance(pytorch.call_override(module), _Head)


def detach(module: nn.Module) -> None:
    _owners.pop(module, None)
    if is_deferring(module):
        pytorch.set_call_override(module, None)


class _Head:
    """Stands in `Module.compile`'s place."""

    def __init__(self, head: nn.Module) -> None:
        self._head = weakref.ref(head)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head: Any = self._head()
        if not torch.compiler.is_dynamo_compiling():
            head = pytorch.called_module(head)
            # A checkpoint would recompute the head outside this call, and must do the same both times.
            if (
                (losses := _waiting.get({}).get(head))
                and len(args) == 1
                and _are_plain(args[0], head.weight)
                and not pytorch.Checkpoint.current()
            ):
                return losses.deferred(args[0], head.weight, head.bias)
        return pytorch.plain_call(head, *args, **kwargs)


def _are_plain(*tensors: Any) -> bool:
    is_eager = not pytorch.is_traced() and not pytorch.is_transformed()
    return is_eager and all(type(x) in PLAIN and x.layout == torch.strided and not x.is_nested for x in tensors)


@functools.cache
def _wrap_loss_function(kind: Any) -> None:
    """transformers looks it up on the class. A model that isn't patched gets what it got before."""
    original = kind.loss_function

    def loss_function(model: nn.Module) -> Any:
        function = original.fget(model)
        if torch.compiler.is_compiling() or UNFUSED.get() or not (losses := _losses_of(model)):
            return function
        is_known = getattr(function, "__module__", "").startswith("transformers.")
        if not (is_known and getattr(function, "__name__", "") in _OVER_VOCABULARY):
            return function

        @functools.wraps(function)
        def fused(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(losses.deferred(logits) if _are_plain(logits) else logits, *args, **kwargs)

        return fused

    kind.loss_function = original.getter(loss_function)
