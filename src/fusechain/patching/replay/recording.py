"""Run a step once, and write down its PyTorch calls as one graph. All its sizes are fixed, so it needs no Dynamo."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ...graph.tree import branch, tensors_in
from ...internals import dynamo, pytorch
from ...runtime.modes import unfused
from ...tracing import effects
from ...tracing.arguments import PLAIN
from ...tracing.frames import user_frame
from .. import quantized
from ..report import place
from ..roles import has_few_rows, is_known, is_ordinary, linear_operands
from .snapshot import Snapshot

# What a step may ask of a tensor. Any other answer that isn't a tensor could depend on its values or its address.
_QUESTIONS = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "result_type", "__len__"}
_QUESTIONS |= {"__get__", "__hash__", "is_contiguous", "is_floating_point", "is_complex", "is_inference", "get_device"}
LARGE_BYTES, _REPEATS = 2**24, ("reshape", "repeat_interleave")  # How models repeat their keys for each head.
_FIXED = {"torch", "fusechain", *sys.stdlib_module_names}  # Nobody changes what these packages' own functions read.


class NotReplayableError(Exception):
    """It says why, for the report."""


class Recording(NamedTuple):
    graph: fx.GraphModule
    inputs: list[Tensor]
    result: Tensor


def record(
    step: Callable[[], Tensor], given: Collection[Tensor], snapshot: Snapshot, device: torch.device
) -> Recording:
    """`step` may read the tensors `given` and those in the snapshot, and write the former. It leaves no other trace."""
    if sys.getprofile():
        raise NotReplayableError("a profiler is on, so the step can't be watched")
    recorder = _Recorder(given, snapshot, device)
    try:
        with unfused(), pytorch.watching_operators(recorder.check_operator), recorder:
            sys.setprofile(recorder.check_call)
            try:
                result = step()
            finally:
                sys.setprofile(None)
        if recorder.refusal:  # The model has caught it.
            raise recorder.refusal
        if not snapshot.is_current(strictly=True):
            raise NotReplayableError("its step changes Python's state, which a replay wouldn't")
    except BaseException:
        snapshot.restore()
        raise
    recorder.graph.output(recorder.node_of(result))
    recorder.fold_constants()
    snapshot.note_read(recorder.inputs)
    return Recording(fx.GraphModule({}, recorder.graph), recorder.inputs, result)


class _Recorder(TorchFunctionMode):
    def __init__(self, given: Collection[Tensor], snapshot: Snapshot, device: torch.device) -> None:
        super().__init__()
        self.graph, self.inputs = fx.Graph(), list[Tensor]()
        self.refusal: NotReplayableError | None = None
        self._given, self._snapshot, self._device, self._root = set(map(id, given)), snapshot, device, sys._getframe(1)
        self._nodes: dict[int, fx.Node] = {}
        self._layers = quantized.Layers()
        self._kept: set[Any] = set()  # The memory of the model's own tensors.
        self._large: dict[Any, Tensor] = {}  # The first large result of each kind.
        self._written: set[Any] = set()
        self._operators: int | None = None  # How many the running call has dispatched so far. None between calls.

    def _refuse(self, reason: str) -> None:
        frame = user_frame()
        self.refusal = NotReplayableError(f"its step {reason} ({place(frame.f_code.co_filename, frame.f_lineno)})")
        raise self.refusal

    def check_call(self, frame: Any, event: str, called: Any) -> None:
        """Python's profiler calls this."""
        module = frame.f_globals.get("__name__", "")
        if event == "call" and (module.partition(".")[0] not in _FIXED or module.startswith("torch.nn.modules")):
            self._snapshot.add_call(frame)
        elif event == "c_call" and effects.is_impure(called) and not effects.is_excused(frame, self._root, "logging"):
            self._refuse(f"calls {called.__qualname__}")

    def check_operator(self, facts: pytorch.OperatorFacts) -> None:
        """Before each of PyTorch's operators runs."""
        if self._operators is None:
            self._refuse("runs a kernel from outside PyTorch")
        self._operators = (self._operators or 0) + 1
        if facts.waits or facts.is_random:
            self._refuse("waits for the GPU" if facts.waits else "draws random numbers")
        if facts.written:
            self._layers.shared.clear()
            self._written.update(tensor.untyped_storage() for tensor in facts.written)
        if any(tensor.untyped_storage() in self._kept for tensor in facts.written):
            self._refuse("changes one of the model's own tensors")

    def node_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.item() if type(item).__module__ == "numpy" and not item.shape else item
        if id(item) not in self._nodes:
            if id(item) not in self._given and id(item) not in self._snapshot.tensors:
                self._refuse("uses a tensor that is neither the model's nor computed by PyTorch")
            if type(item) not in PLAIN or item.device != self._device:
                self._refuse(f"uses a {type(item).__name__} on {item.device}")
            self._kept |= set() if id(item) in self._given else {item.untyped_storage()}
            self._add_input(item)
            self._nodes[id(item)].meta["is_cache"] = id(item) in self._given
        return self._nodes[id(item)]

    def fold_constants(self) -> None:
        """Masks and positions that depend on no input are kept as they came out, and cost a replay no launch."""
        constants: dict[fx.Node, None] = {}
        for node in self.graph.nodes:
            value = dynamo.value_of(node)
            if node.op.startswith("call") and type(value) is Tensor and constants.keys() >= {*node.all_input_nodes}:
                is_fixed = not value.is_floating_point() and value.untyped_storage() not in self._written
                constants |= {node: None} if is_fixed and is_known(node) else {}
        for node in reversed(constants):
            if node.users:
                with self.graph.inserting_before(node):
                    self._add_input(value := dynamo.value_of(node))
                node.replace_all_uses_with(self._nodes[id(value)])
            self.graph.erase_node(node)
        self.inputs = [dynamo.value_of(node) for node in self.graph.nodes if node.op == "placeholder"]

    def _add_input(self, tensor: Tensor) -> None:
        self._bind(self.graph.placeholder(f"input_{len(self.inputs)}"), tensor)
        self.inputs.append(tensor)

    def _bind(self, node: fx.Node, value: Any) -> None:
        dynamo.set_value(node, value)  # This also keeps each tensor, and so its id, alive.
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        for position, item in enumerate(value if branch(value) else ()):
            self._bind(self.graph.call_function(operator.getitem, (node, position)), item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher, self._operators = sys.getprofile(), 0
        sys.setprofile(None)
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self._operators = None
            sys.setprofile(watcher)

    def _quantized_linear(self, scheme: quantized.Scheme, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        key, rows, is_thin = self.node_of(x), x.shape[:-1], has_few_rows(x)
        with self:
            return self._layers.linear(key, scheme, rows, x, weight, bias, is_thin=is_thin)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = getattr(func, "__name__", ""), tensors_in([args, kwargs])
        if name in _QUESTIONS and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        if func is F.linear and (scheme := quantized.scheme_of(*(given := linear_operands(*args, **kwargs))[:2])):
            return self._quantized_linear(scheme, *given)
        operands, options = fx.node.map_aggregate((args, kwargs), self.node_of)
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if tensors and not results and result is not None:
            self._refuse(f"asks for a tensor's {name.strip('_')}")
        if not (results or tensors) or (not self._operators and args and result is args[0]):
            return result
        if any(tensor.device != self._device for tensor in results) or torch.is_autocast_enabled(self._device.type):
            self._refuse("works on the host, or under autocast")
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and len(tensors) == (func is Tensor.new_tensor):
            self._add_input(constant := result.clone())  # A graph can't copy it from the host.
            node = self.graph.call_method("clone", (self.node_of(constant),))
        elif name == "__get__":
            node = self.graph.call_function(getattr, (*operands, func.__self__.__name__))
        elif getattr(Tensor, name, None) is func:
            node = self.graph.call_method(name, operands, options)
        else:
            node = self.graph.call_function(func, operands, options)
        frame = user_frame()
        node.meta["stack_trace"] = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'
        self._bind(node, result := self._in_shared_memory(result, tensors) if name in _REPEATS else result)
        return result

    def _in_shared_memory(self, result: Any, operands: list[Tensor]) -> Any:
        """The graph keeps every result, and the layers' repeated keys alone can be several times the whole cache.

        Nothing depends on the values of a recording, so large copies of one kind can be the same memory.
        """
        if type(result) is not Tensor or not (result.is_floating_point() and is_ordinary(result)):
            return result
        held = [x.untyped_storage() for x in operands if is_ordinary(x)]
        if result.nbytes < LARGE_BYTES or result.untyped_storage() in held:
            return result
        first = self._large.setdefault((result.shape, result.stride(), result.dtype), result)
        return result if first.untyped_storage() in held else first.detach()
