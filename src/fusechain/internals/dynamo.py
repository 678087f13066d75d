"""Dynamo's private interfaces. Importing this imports Dynamo, so only `patch` and a compiled call do.

`torch.compile` can't serve `patch`: its settings are global, it captures each layer again for a KV cache's layer index,
and it reads some Python otherwise than Python does. `Capturer` changes Dynamo only while it captures.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import fx

from . import find

# For a fused call under `torch.compile`. If one is missing, the function's own operations go into the graph.
graph_break = find("torch._dynamo:graph_break")
skip_code = find("torch._dynamo.eval_frame:skip_code")
guard_scalar = find("torch.fx.experimental.symbolic_shapes:guard_scalar")
tracing_context = find("torch._guards:TracingContext.try_get")
_size_parts = [find(f"torch.fx.experimental.sym_node:SymNode.{name}") for name in ("hint", "expr")]
CAN_COMPILE = None not in (graph_break, skip_code, guard_scalar, tracing_context, *_size_parts)

# For `patch`. If one is missing, the model runs as it is.
_NEEDED = {
    "set_eval_frame": "torch._C._dynamo.eval_frame:set_eval_frame",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    "config": "torch._dynamo:config",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "shape_config": "torch.fx.experimental:_config",
    "convert_frame": "torch._dynamo.convert_frame:convert_frame",
    "catch_errors": "torch._dynamo.convert_frame:catch_errors_wrapper",
    "has_tensor": "torch._dynamo.convert_frame:has_tensor_in_frame",
    "lock": "torch._dynamo.convert_frame:compile_lock",
    "is_pytorchs": "torch._dynamo.trace_rules:check",
    "Hooks": "torch._dynamo.hooks:Hooks",
    "CodeState": "torch._dynamo.pgo:CodeState",
    "Verdict": "torch._dynamo.types:ConvertFrameReturn",
    "Strategy": "torch._dynamo.types:FrameExecStrategy",
    "Action": "torch._dynamo.types:FrameAction",
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "Deleted": "torch._dynamo.guards:DeletedGuardManagerWrapper",
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "call_function": "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
    "invalidate": "torch._C._dynamo.eval_frame:_ExtraState.invalidate",
    "applies_to_code": "torch._dynamo.types:ConvertFrameReturn.apply_to_code",
    "create_node": "torch._dynamo.output_graph:SubgraphTracer.create_node",
    "apply_function": "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
    "register_hook": "torch._dynamo.variables.tensor:TensorVariable._method_register_hook",
    "traced_code": "torch._guards:TracingContext.get_traced_code",
    "fake_value": "torch._dynamo.variables.builder:get_fake_value",
    "FakeError": "torch._dynamo.exc:TorchRuntimeError",
    "wrap_float": "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat",
    "format_value": "torch._dynamo.symbolic_convert:InstructionTranslatorBase._format_value",
    "specialize": "torch._dynamo.utils:specialize_symnode",
    "constant": "torch._dynamo.variables.constant:ConstantVariable.create",
    "Number": "torch._dynamo.variables.tensor:SymNodeVariable",
    "tracing_states": "torch._dynamo.variables.torch:tracing_state_functions",
}
_dynamo = types.SimpleNamespace(**{name: find(path) for name, path in _NEEDED.items()})
set_callback = _dynamo.set_eval_frame  # Dynamo calls it for each Python frame that no capture fits. Returns the last.
lock = _dynamo.lock

_SETTINGS = {
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "skip_nnmodule_hook_guards": False,
    "optimize_ddp": False,
    "skip_guards_on_constant_func_defaults": False,
    "suppress_errors": False,
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
    # Each of these would replace Python's behaviour by something like it.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
}
# With open sizes, an entry in the cache of fake tensors is slower to make than the tensor.
_FOR_FIXED_SIZES = ("assume_static_by_default", "fake_tensor_cache_enabled")
_PATCHED = ["torch._dynamo.pgo:_CODE_STATE", "torch.fx.experimental._config:use_duck_shape"]
_PATCHED += [f"torch._dynamo.config:{name}" for name in (*_SETTINGS, *_FOR_FIXED_SIZES)]
CAN_CAPTURE = (
    CAN_COMPILE and None not in vars(_dynamo).values() and all(find(path, find) is not find for path in _PATCHED)
)
for _name in (
    "record_runtime_overhead",  # These two only cost a call time.
    "use_lamba_guard_for_object_aliasing",
    "use_recursive_dict_tags_for_guards",  # With it, guards miss a module whose class has been replaced.
):
    _SETTINGS |= {_name: False} if find(f"torch._dynamo.config:{_name}") else {}
# Work that serves only Dynamo's logs, Inductor or `torch.func`, with what stands in for it. With its imports, it takes
# a third of a first capture.
_NEEDLESS: dict[str, Any] = {
    "torch._dynamo.symbolic_convert:get_funcname": lambda *args: None,
    "torch._dynamo.guards:profile_guard_manager": lambda *args: 0.0,
    "torch._dynamo.graph_region_tracker:InputPickler": lambda: None,
    "torch._dynamo.symbolic_convert:InstructionTranslator._throw_if_in_functorch": lambda translator: None,
}
_NEEDLESS = {path.replace(":", "."): stand_in for path, stand_in in _NEEDLESS.items() if find(path)}
_TENSOR_EQUALITY = "torch._dynamo.variables.tensor.TensorVariable.method___eq__"
_RUNS_WELL = ("tag_activation_checkpoint", "triton_kernel_wrapper")  # The subgraphs that don't need Inductor.

Frames = list[tuple[types.CodeType, int]]  # The functions that Dynamo is in, innermost first, each with its line.


def set_recompile_limit(limit: int) -> None:
    """For the benchmark's `torch.compile`."""
    _dynamo.config.recompile_limit = limit


def value_of(node: fx.Node) -> Any:
    """The fake tensor or the symbolic number that Dynamo has for the node."""
    return node.meta.get("example_value")


def set_value(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def compute_value(node: fx.Node) -> None:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    modes = (getattr(value_of(other), "fake_mode", None) for other in node.all_input_nodes)  # A subclass has none.
    with next(filter(None, modes), contextlib.nullcontext()), _dynamo.python_dispatcher():
        set_value(node, function(*args, **kwargs))


def is_plain_function(target: Any) -> bool:
    """Whether a node's target is one of PyTorch's own functions, and not an operator or a subgraph."""
    module = getattr(target, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and not module.startswith(("torch.ops", "torch._ops", "torch._high"))


def changes_no_operand(target: Any) -> bool:
    """Whether a node's target is an operator, such as an extension's, whose schemas say so."""
    schemas = getattr(target, "_schemas", None) or {"": getattr(target, "_schema", None)}
    return all(schema is not None and not schema.is_mutable for schema in schemas.values())


def whole_function(module: fx.GraphModule) -> types.CodeType | None:
    """While Dynamo captures, the function whose graph this is, unless the graph ends before the function does."""
    is_broken = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)
    return None if is_broken or not CAN_CAPTURE else _dynamo.Translator.current_tx().f_code


def subgraph_name(node: fx.Node) -> str:
    """The name of a higher-order operator, such as `cond`, or else the empty string."""
    return node.target.name() if getattr(node.target, "namespace", "") == "higher_order" else ""  # type: ignore[union-attr]


def needs_inductor(node: fx.Node) -> bool:
    return bool(name := subgraph_name(node)) and not name.startswith(_RUNS_WELL)


def checkpoint_of(node: fx.Node, module: fx.GraphModule) -> tuple[Any, dict[str, Any]] | None:
    """For a call of `torch.utils.checkpoint`, its subgraph and its options."""
    if subgraph_name(node) != "tag_activation_checkpoint":
        return None
    inner: Any = module.get_submodule(str(node.all_input_nodes[0].target))
    context = inner.meta.get("_checkpoint_context_fn")
    return inner, {"context_fn": context} if context else {}


def refuse_misread_backwards(module: fx.GraphModule) -> None:
    """Under `torch.compile`, have Dynamo run the frame as it is, if it has traced a backward wrongly.

    Before 2.14, a custom function that changes a value in place returns that twice, and its gradient is lost. A hook
    becomes such a function too, which earlier references to its tensor go round.
    """
    for node in module.graph.nodes:
        if subgraph_name(node) == "autograd_function_apply":
            forward: Any = module.get_submodule(str(node.all_input_nodes[0].target))
            results = [id(value_of(result)) for result in forward.graph.output_node().args[0][0]]
            if len(set(results)) < len(results) or "register_hook" in (node.stack_trace or ""):
                raise find("torch._dynamo.exc:SkipFrame", RuntimeError)("Dynamo would lose a gradient here")


def run_plainly(*, callees_too: bool = False) -> Any:
    """A callback's answer for a frame that it doesn't capture. It leaves no mark on the code, which others share."""
    strategy = _dynamo.Strategy(_dynamo.Action.SKIP, _dynamo.Action.SKIP if callees_too else _dynamo.Action.DEFAULT)
    return _dynamo.Verdict(strategy, apply_to_code=False)


def skip_if_pytorchs(code: types.CodeType) -> Any:
    """A callback's answer for one of PyTorch's own functions, or None."""
    return _dynamo.Verdict() if _dynamo.is_pytorchs(code) else None


def has_tensor(frame: Any) -> bool:
    return _dynamo.has_tensor(frame)


class Capturer:
    """A base for Dynamo's callback. Each instance has captures of its own."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.traced: list[types.CodeType] = []  # The functions that its last capture went through.
        hooks = _dynamo.Hooks()
        # By this name Dynamo finds the backend, and keeps its captures apart from those of any other.
        self._torchdynamo_orig_backend = _dynamo.catch_errors(_dynamo.convert_frame(backend, hooks), hooks)
        self._sizes: Any = defaultdict(_dynamo.CodeState)  # Those that Dynamo has seen. One that changes is left open.
        self._states: dict[int, dict[str, Any]] = defaultdict(dict)
        self._guards: list[tuple[types.CodeType, weakref.ref[Any]]] = []

    def convert(
        self,
        frame: Any,
        cache_entry: Any,
        *,
        open_sizes: bool,
        open_ints: Iterable[str],
        opaque: Iterable[Any],
        objection: Callable[[int, Frames], str],
    ) -> Any:
        """Capture a frame. Returns the callback's answer, or None if Dynamo can't take the frame whole.

        The graph ends at a call to an `opaque` function, and at a node for which there is an `objection`.
        That gets the number of nodes so far.
        """
        sources = ",".join(rf".*\.{name}$" for name in open_ints)
        self.traced = [frame.f_code]

        def create_node(tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
            self.traced, graph = _dynamo.traced_code(), tracer.output_graph  # Dynamo goes on adding to that list.
            is_models = kind.startswith("call") and not graph.should_exit
            if is_models and (reason := objection(len(tracer.graph.nodes), _frames(graph.current_tx))):
                _end_graph(reason)
            return _dynamo.create_node(tracer, kind, *args, **kwargs)

        with (
            _dynamo.config.patch(_SETTINGS | dict.fromkeys(_FOR_FIXED_SIZES, not open_sizes)),
            _dynamo.shape_config.patch(use_duck_shape=False),
            torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
            mock.patch("torch._dynamo.pgo._CODE_STATE", self._sizes),
            _replaced("create_node", create_node),
            _replaced("call_function", _call_function),
            _replaced("apply_function", _apply_function),
            _replaced("register_hook", lambda *args, **kwargs: _end_graph("it registers a hook on a tensor")),
            _replaced("tracing_states", _tracing_states),
            _replaced("fake_value", _fake_value),
            _replaced("wrap_float", _wrap_float),
            _replaced("format_value", _format_value),
            mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
            mock.patch(_TENSOR_EQUALITY, _equals_text, create=True),
            _hidden(opaque),
            contextlib.ExitStack() as shortcuts,
        ):
            for path, stand_in in _NEEDLESS.items():
                shortcuts.enter_context(mock.patch(path, stand_in))
            verdict = self._torchdynamo_orig_backend(frame, cache_entry, self._states[id(frame.f_code)])
        if verdict.guarded_code is None:
            return None
        guards = verdict.guarded_code.guard_manager
        # `torch.compile` counts the captures on a function that match its own objects, and gives up at 8.
        guards.id_matched_objs = {**guards.id_matched_objs, "<fusechain>": weakref.ref(Capturer)}
        self._guards.append((frame.f_code, weakref.ref(guards)))
        return verdict

    def why_missed(self, frame: Any) -> str:
        """For the log: the guard at which its latest capture of this function gives up on a frame."""
        earlier = [guards for code, reference in self._guards if code is frame.f_code and (guards := reference())]
        try:
            failed = earlier[-1].check_verbose(dict(frame.f_locals)).verbose_code_parts[0] if earlier else ""
        except (AttributeError, IndexError, TypeError):
            failed = "one of them"
        return f"a guard failed: {failed.partition('#')[0].strip()}" if earlier else "this is its first call"

    def count(self, code: types.CodeType) -> int:
        """Of its captures of this function that are still there."""
        return sum(owner is code and guards() is not None for owner, guards in self._guards)

    def release(self) -> None:
        """Drop its captures, which live on functions that other models share. It is safe in a finalizer."""
        for code, reference in self._guards:
            _emptied[id(code)] = code
            if (guards := reference()) and guards.cache_entry is not None and guards.extra_state is not None:
                guards.extra_state.invalidate(guards.cache_entry, _dynamo.Deleted("its model was unpatched or changed"))
        self._guards = []


_emptied: dict[int, types.CodeType] = {}


def sweep() -> None:
    """A released capture leaves a stub on its function. Remove those where no capture of anyone's is left."""
    with _dynamo.lock:
        for code in list(_emptied.values()):
            if all(isinstance(entry.guard_manager, _dynamo.Deleted) for entry in _dynamo.cache_entries(code)):
                _dynamo.reset_code(_emptied.pop(id(code)))


def _replaced(name: str, new: Any) -> contextlib.AbstractContextManager[Any]:
    return mock.patch(_NEEDED[name].replace(":", "."), new)


def _end_graph(reason: str) -> None:
    raise _dynamo.Unsupported(reason)


def _frames(translator: Any) -> Frames:
    frames = []
    while translator is not None:
        frames.append((translator.f_code, translator.lineno))
        translator = getattr(translator, "parent", None)
    return frames


def _call_function(translator: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Dynamo has its own versions of Python's objects, and those of some that have a state lose it."""
    callee, owner = getattr(function, "value", None), getattr(function, "obj", function)
    kinds = [type(getattr(callee, "__self__", None)), callee, _type_of(owner)]
    if any(isinstance(kind, type) and issubclass(kind, random.Random | deque) for kind in kinds):
        _end_graph("it uses a deque, or draws a random number in Python")
    # PyTorch's own tables and caches don't change, and neither do the parameters of a signature.
    is_steady = translator.f_globals.get("__name__", "").partition(".")[0] in ("torch", "inspect")
    if OrderedDict in map(_type_of, (owner, *args[:1])) and not is_steady:
        _end_graph("it uses an OrderedDict, whose order no guard sees")
    if _needs_plain_floats(getattr(function, "fn", callee)):
        args = list(map(_with_plain_floats, args))
    _dynamo.call_function(translator, function, args, kwargs)
    is_cached = hasattr(getattr(function, "wrapper_obj", None), "cache_info") and not is_steady
    if is_cached and not translator.stack[-1].is_python_constant():
        _end_graph("it takes a value from a cache")


def _equals_text(tensor: Any, translator: Any, other: Any) -> Any:
    """Older releases end the graph where a tensor is compared with a string, as in Wan's decoder."""
    return _dynamo.constant(False) if _type_of(other) is str else None


def _needs_plain_floats(function: Any) -> bool:
    """Dynamo's versions of these give an open float, where Python's may give an int, a string or a sign."""
    return any(function is each for each in (max, min, sorted, format, str, repr, str.format, round, math.copysign))


def _with_plain_floats(variable: Any) -> Any:
    if _type_of(variable) in (list, tuple):
        for item in getattr(variable, "items", ()):
            if isinstance(item.realize(), _dynamo.Number) and _type_of(item) is float:
                _end_graph("it orders or formats a list of floats")
    return _dynamo.specialize(variable.realize()) if _type_of(variable) is float else variable


def _wrap_float(builder: Any, value: float) -> Any:
    """Dynamo takes an open float to be finite, and doesn't check."""
    variable = _dynamo.wrap_float(builder, value)
    if isinstance(variable, _dynamo.Number):
        guard_scalar(variable.sym_num < sys.float_info.max)
        guard_scalar(variable.sym_num > -sys.float_info.max)
    return variable


def _format_value(translator: Any, *args: Any) -> None:
    """Dynamo would hand an open number on in place of its text."""
    translator.push(_dynamo.specialize(translator.pop().realize()))
    _dynamo.format_value(translator, *args)


def _type_of(variable: Any) -> type | None:
    with contextlib.suppress(NotImplementedError):
        return variable.python_type()
    return None


def _apply_function(*args: Any) -> Any:
    """Dynamo traces a custom backward once, ahead of time, and can connect it to the wrong result."""
    return (
        _end_graph("it calls a custom autograd.Function") if torch.is_grad_enabled() else _dynamo.apply_function(*args)
    )


def _fake_value(*args: Any, **kwargs: Any) -> Any:
    """An operation that fails on fake tensors runs on the real ones, and there works, or raises PyTorch's error."""
    try:
        return _dynamo.fake_value(*args, **kwargs)
    except _dynamo.FakeError as error:
        return _end_graph(str(error))


def _tracing_states() -> Mapping[Callable[[], Any], Any]:
    """A user's model that asks whether it is being compiled takes the branch that it takes unpatched.

    An installed library is told the truth: it asks in order to do the same thing in a way that Dynamo can follow.
    """
    # Older releases claim to be exporting too, and transformers then passes over kernels such as FLA's.
    states = {**_dynamo.tracing_states(), torch.compiler.is_exporting: False}
    asker = _dynamo.Translator.current_tx().output.current_tx
    is_ours = asker.f_globals.get("__name__", "").partition(".")[0] in ("torch", "fusechain")
    if is_ours or re.search(r"(site|dist)-packages", asker.f_code.co_filename):
        return states
    return {question: answer and False for question, answer in states.items()}


@contextlib.contextmanager
def _hidden(functions: Iterable[Any]) -> Iterator[None]:
    """Dynamo ends a graph at a call to any of these, as at a function under `torch.compiler.disable`."""
    marked = [function for function in functions if not hasattr(function, "_torchdynamo_disable")]
    for function in marked:
        function._torchdynamo_disable = True
    try:
        yield
    finally:
        for function in marked:
            del function._torchdynamo_disable
