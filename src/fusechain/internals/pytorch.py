"""PyTorch's private functions, where it has no public ones or those cost a call more than a microsecond."""

from __future__ import annotations

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from . import find, report_moved

# These tell when a kernel would be wrong. If one is missing, everything runs as plain PyTorch.
dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
saved_tensor_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
_transforms_active = find("torch._C:_are_functorch_transforms_active")
_is_fx_tracing = find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
_forward_ad: Any = torch.autograd.forward_ad
CAN_FUSE = None not in (
    dispatch_modes,
    without_dispatch_modes,
    saved_tensor_hooks,
    _transforms_active,
    _is_fx_tracing,
    find("torch.autograd.forward_ad:_current_level"),
)

# Whether the running backward is a plain `.backward()`, and not `autograd.grad` or one with `inputs=`.
is_plain_backward = find("torch.autograd:_is_checkpoint_valid", lambda: False)

# The subclasses that `torch.compile` and `torch.export` trace with. Any other takes the PyTorch path.
TRACER_TENSORS = {
    find("torch._subclasses:FakeTensor"),
    find("torch._subclasses.functional_tensor:FunctionalTensor"),
} - {None}

pad = find("torch._C._nn:pad", torch.nn.functional.pad)  # What Dynamo records for `F.pad`.


scaled_mm, int_mm = find("torch:_scaled_mm"), find("torch:_int_mm")  # As torchao calls them.
top_function_mode = find("torch.overrides:_get_current_function_mode")


_is_forward_grad_enabled = find("torch._C:_is_fwd_grad_enabled", lambda: False)
_version = find("torch:Tensor._version")


def is_in_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which alone switches off gradients of both kinds."""
    return not (_is_forward_grad_enabled() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


def changes_of(tensor: Tensor) -> int:
    """How often it has been changed in place, where PyTorch counts that."""
    return _version.__get__(tensor) if _version and not tensor.is_inference() else 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is on."""
    return _transforms_active() or _forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a dispatch mode, a transform or another tracer is watching."""
    return bool(dispatch_modes() or is_transformed() or torch.jit.is_tracing() or _is_fx_tracing())


def _new_hook_table(tensor: Tensor) -> dict[int, Any]:
    table: dict[int, Any] = OrderedDict()
    tensor._backward_hooks = table
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return table


def _hook_table_by_handle(tensor: Tensor) -> dict[int, Any]:
    handle = tensor.register_hook(bool)
    handle.remove()
    return handle.hooks_dict_ref()


# The dict that will hold the hooks of a custom function's new result.
_has_tables = find("torch:Tensor._backward_hooks") and find("torch._C:_FunctionBase._register_hook_dict")
hook_table = _new_hook_table if _has_tables else _hook_table_by_handle


def note_prehooks(*functions: Any) -> None:
    """Let `has_prehook` answer for the nodes of these custom functions."""

    def register_prehook(node: Any, hook: Callable[..., Any]) -> Any:
        node.has_prehook = True
        return super(type(node), node).register_prehook(hook)

    for function in functions if find("torch.autograd:Function._backward_cls") else ():
        function._backward_cls.register_prehook = register_prehook


def has_prehook(node: Any) -> bool:
    return hasattr(node, "has_prehook")


def size_hint(number: Any) -> Any:
    """A symbolic number's value in the traced call, with no guard on it. None if it depends on data."""
    return number.node.hint


def size_expression(number: Any) -> Any:
    """A symbolic number's SymPy expression."""
    return number.node.expr


class Checkpoint(NamedTuple):
    """A non-reentrant activation checkpoint whose forward is running."""

    frame: Any

    @staticmethod
    def current() -> Checkpoint | None:
        hooks = saved_tensor_hooks(False)
        if not hooks or getattr(hooks[0], "__qualname__", "") != "_checkpoint_hook.__init__.<locals>.pack_hook":
            return None
        for cell in hooks[0].__closure__ or ():
            if hasattr(cell.cell_contents, "recompute_fn"):
                return Checkpoint(cell.cell_contents)
        report_moved("the frame of torch.utils.checkpoint")
        return None

    def recompute_within(self, context: Callable[[], Any], key: Any) -> None:
        """Have its recomputation run within ``context()``, unless one is there for this `key`."""
        contexts = vars(self.frame).setdefault("fusechain_contexts", set())
        if key not in contexts:
            contexts.add(key)
            recompute = self.frame.recompute_fn

            def within(*args: Any) -> None:
                with context():
                    recompute(*args)

            self.frame.recompute_fn = within


class OperatorFacts(NamedTuple):
    waits: bool  # The host needs a value from the device.
    is_random: bool
    written: list[Tensor]


def watching_operators(look: Callable[[OperatorFacts], None]) -> contextlib.AbstractContextManager[Any]:
    """Within it, `look` learns of each of this thread's operators before it runs."""
    base: Any = find("torch.utils._python_dispatch:TorchDispatchMode")

    class Watching(base):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            parameters, tags = operator._schema.arguments, set(operator.tags)
            given = {parameter.name: item for parameter, item in zip(parameters, args)} | (kwargs or {})
            indices = (
                [index for index in given.get("indices", ()) if index is not None] if "index" in str(operator) else None
            )
            has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices or ())
            is_sized = indices is not None or given.get("output_size") is not None
            waits = torch.Tag.data_dependent_output in tags or has_mask
            waits |= torch.Tag.dynamic_output_shape in tags and not is_sized
            is_random = torch.Tag.nondeterministic_seeded in tags and given.get(
                "dropout_p", "attention" not in str(operator)
            )
            written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
            look(OperatorFacts(waits, bool(is_random), [item for item in written if isinstance(item, Tensor)]))
            return operator(*args, **(kwargs or {}))

    return Watching()


def register_pytree(kind: type, fields: list[str], describe: Callable[[Any], str], build: Callable[..., Any]) -> None:
    """Let an exported program return a `kind`, and save it: as its tensor `fields`, and a text for the rest."""
    register, key = find("torch.utils._pytree:register_pytree_node"), find("torch.utils._pytree:GetAttrKey")
    if register and key:
        register(
            kind,
            lambda item: ([getattr(item, name) for name in fields], describe(item)),
            lambda values, text: build(text, *values),
            serialized_type_name=f"fusechain.{kind.__name__}",
            flatten_with_keys_fn=lambda item: ([(key(name), getattr(item, name)) for name in fields], describe(item)),
        )


class Device(NamedTuple):
    allocate: Callable[..., Tensor]  # (shape, strides, dtype), on the current device.
    stream: Callable[[int], Any]
    current: Callable[[], int] | None  # None where there is only one.


def device_functions(device: torch.device) -> Device:
    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return Device(
        find("torch._C._dynamo.guards:_empty_strided_cuda", allocate),
        find("torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream),
        torch.cuda.current_device if torch.cuda.device_count() > 1 else None,
    )


# A module's hooks, and the slot that `Module.compile` fills. If one is missing, `patch` leaves the model as it is.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [find(f"torch.nn.modules.module:_global{name}") for name in _HOOKS]
_CALLS = [find(f"torch.nn:Module.{name}") for name in ("_call_impl", "_wrapped_call_impl")]
CAN_PATCH = CAN_FUSE and None not in (*GLOBAL_HOOKS, *_CALLS)
if not all(hasattr(Module(), name) for name in (*_HOOKS, "_compiled_call_impl")):
    report_moved("the hooks of torch.nn.Module")
    CAN_PATCH = False


def hook_tables(module: Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOKS]


@contextlib.contextmanager
def without_optimizer_hooks(leaves: Iterable[Tensor]) -> Iterator[None]:
    """An optimizer may step within the backward, in the hooks that follow each gradient's accumulation."""
    if not find("torch:Tensor._post_accumulate_grad_hooks"):
        raise RuntimeError("this release of PyTorch can't keep an optimizer from stepping in the backward")
    tables = [table for leaf in leaves if (table := getattr(leaf, "_post_accumulate_grad_hooks", None))]
    with contextlib.ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, table.copy())
            table.clear()
        yield


def plain_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, as if it had no `call_override`."""
    return module._call_impl(*args, **kwargs)


def bound_plain_call(module: Module) -> Callable[..., Any]:
    return module._call_impl


def call_override(module: Module) -> Any:
    """What calling the module runs in place of its hooks and `forward`. A copy or a pickle leaves this empty."""
    return module._compiled_call_impl if CAN_PATCH else None


def called_module(module: Module) -> Module:
    """Within `module`'s override. A shallow copy, such as a replica that `nn.DataParallel` makes, has the same one."""
    called = sys._getframe(2).f_locals.get("self")
    return called if isinstance(called, Module) else module


def set_call_override(module: Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        module._compiled_call_impl = call


def _steady_cudnn_attention() -> Any:
    """Make cuDNN's attention backward safe for gradients of any strides.

    Before 2.14, PyTorch keeps a plan for each shape, builds the first gradient's strides into it, and reads later
    gradients as if they had the same. A fused chain can lay a gradient out otherwise than eager PyTorch did a step
    earlier. So a gradient whose strides differ from the first is copied into those.
    """
    operator = find("torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default")
    first_strides: dict[Any, tuple[int, ...]] = {}
    # Plans that exist already have unknown strides. A dropout of -0.0 is the same dropout, but finds a new plan.
    no_dropout = -0.0 if torch.cuda.is_initialized() else 0.0

    def backward(keys: Any, gradient: Tensor, query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Any:
        *between, dropout, is_causal = rest
        if gradient.is_cuda and not gradient.is_nested and type(gradient) not in TRACER_TENSORS:
            dropout = dropout or no_dropout
            gradient = gradient if min(gradient.stride()) == gradient.stride(-1) == 1 else gradient.contiguous()
            strides = first_strides.setdefault((gradient.shape, query.stride(), key.shape), gradient.stride())
            if strides != gradient.stride():
                gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
        below = keys.remove(torch.DispatchKey.BackendSelect)
        return operator.redispatch(below, gradient, query, key, *between, dropout, is_causal, **options)

    library = torch.library.Library("aten", "IMPL")
    if operator:
        library.impl(operator, backward, "BackendSelect", with_keyset=True)
    return library


_cudnn_library = _steady_cudnn_attention() if torch.version.cuda and torch.__version__ < "2.14" else None
