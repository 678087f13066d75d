"""What each node of a captured graph is to a chain. The tracer is asked, so this has no list of row operations."""

from __future__ import annotations

import enum
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..graph import sizes
from ..graph.chain import topological
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.nodes import Expand, Gather, Pick, Product, Reduction
from ..graph.tree import leaves, map_leaves, tensors_in
from ..internals import dynamo, pytorch
from ..internals.dynamo import value_of
from ..kernel.launch import driver
from ..runtime.compiled import fused_function_of
from ..steps import DECOMPOSITIONS
from ..steps.picking import MOST_COLUMNS
from ..steps.quantization import for_thin_product
from ..tracing.arguments import PLAIN, Arguments, example_value
from ..tracing.frames import user_frame
from ..tracing.proxy import Proxy, Unreadable
from ..tracing.torch_mode import Tracer
from .report import place

PRODUCTS = re.compile(
    r"linear(_in_fp32)?|matmul|einsum|(_grouped_|grouped_|_scaled_|integer_|add|badd)?b?mm|grouped_mm_.*|conv.*|.*attention.*"
)
_QUIET = re.compile(r"(batch|instance)_norm|embedding")  # These may change an operand: statistics, or by `max_norm`.
_OURS, _PYTORCHS = (f"{Path(file).parents[up]}{os.sep}" for file, up in [(__file__, 1), (torch.__file__, 0)])
_PYTHON = ("_operator", "builtins", "math")


class Role(enum.Enum):
    FREE = "a view or a size, which launches nothing"
    ROW = "a row operation"
    FIXED = "it keeps its place among the others of this kind"
    BARRIER = "it changes a tensor or a mode, so that nothing may move across it"


@dataclass(frozen=True)
class Operation:
    role: Role
    reason: str = ""  # Why it can't be fused, if it launches a row kernel.
    launches: int = 0
    reduces: bool = False
    broadcasts: bool = False
    updates: bool = False  # It changes its first argument.
    is_optional: bool = False  # If its group is refused, the others are tried without it.
    ends_chain: bool = False  # Only a later launch can read its result.

    def is_switch(self, node: fx.Node) -> bool:
        """Whether it may switch a mode, such as autocast."""
        return self.role is Role.BARRIER and not node.all_input_nodes


def symbol_of(size: Any) -> Any:
    """Equal for sizes that Dynamo knows to be equal."""
    return pytorch.size_expression(size) if isinstance(size, torch.SymInt | torch.SymFloat) else size


def update_part(whole: Tensor, index: Any, method: str, *args: Any, **kwargs: Any) -> None:
    getattr(whole[index], method)(*args, **kwargs)


def name_of(node: fx.Node) -> str:
    if node.target is update_part:
        return str(node.args[2])
    if function := fused_function_of(node):
        return function.__name__
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def is_product(node: fx.Node) -> bool:
    """Whether it is a matrix product, a convolution or attention."""
    return not fused_function_of(node) and bool(PRODUCTS.fullmatch(name_of(node)))


def places_of(node: fx.Node) -> list[str]:
    """The lines of the model that led to it, outermost first."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [(file, line) for file, line in frames if not file.startswith(_OURS)]
    own = [(file, line) for file, line in frames if not file.startswith(_PYTORCHS)]
    # Dynamo leaves out the lines of PyTorch's own modules. There is still the line that has called the model.
    return [place(*frame) for frame in own or frames[-1:] or [(user_frame().f_code.co_filename, user_frame().f_lineno)]]


def origin_of(node: fx.Node) -> tuple[str, ...]:
    """The modules and the lines that led to it. Only a loop gives many nodes the same."""
    return *(node.meta.get("nn_module_stack") or ()), *places_of(node)


def adopted(node: fx.Node, origin: fx.Node) -> fx.Node:
    """A new node, with its fake value, and the place in the model of the node that it stands for."""
    node.meta |= {key: origin.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
    dynamo.compute_value(node)
    return node


def bytes_moved(operands: Iterable[Tensor], results: Iterable[Tensor]) -> int:
    """By one operation of eager PyTorch. A look-up reads only as much of its table as it returns."""

    def size(x: Tensor) -> int:
        axes = zip(map(example_value, x.shape), map(example_value, x.stride())) if is_ordinary(x) else ()
        return x.itemsize * math.prod(length for length, stride in axes if stride)

    written = sum(map(size, results))
    return written + sum(
        min(size(x), written) if x.ndim == 2 and isinstance(x, nn.Parameter) else size(x) for x in operands
    )


def storages_of(node: fx.Node) -> set[Any]:
    keys = (x.untyped_storage() for x in tensors_in(value_of(node)) if is_ordinary(x))
    return {node.meta.get("united", {}).get(key, key) for key in keys}


def changed_by(node: fx.Node) -> set[Any]:
    """The memory that a barrier may change."""
    if dynamo.changes_no_operand(node.target) and not _QUIET.search(name_of(node)):
        return set()
    operands = node.all_input_nodes[1:] if _QUIET.search(name_of(node)) else node.all_input_nodes[:1]
    return {storage for operand in operands for storage in storages_of(operand)}


def example(value: Any) -> Any:
    """A meta tensor or a plain number, as in the captured call."""
    if isinstance(value, Tensor):
        shape, strides = (list(map(example_value, sizes)) for sizes in (value.shape, value.stride()))
        offset = example_value(value.storage_offset())
        span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
        blank = torch.empty(span, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)
        return blank.requires_grad_(value.requires_grad)
    return float(pytorch.size_hint(value) or 1.0) if isinstance(value, torch.SymFloat) else example_value(value)


def classify(graph: fx.Graph) -> dict[fx.Node, Operation]:
    """A recorded step has the same nodes in each layer, and those are tried only once."""
    known: dict[Any, Operation] = {}
    operations = {}
    for node in graph.nodes:
        inputs = {storage for other in node.all_input_nodes for storage in storages_of(other)}
        is_alias = not inputs.isdisjoint(storages_of(node))
        arguments = repr(fx.node.map_arg((node, node.args, node.kwargs), describe))
        if (key := (node.op, node.target, arguments, is_alias, _is_sole_write(node))) not in known:
            known[key] = _classify(node, is_alias)
        operations[node] = replace(known[key], ends_chain=True) if node.meta.get("ends_chain") else known[key]
    for node in operations:  # An empty tensor joins a chain only if that fills it.
        if name_of(node).startswith(("empty", "new_empty")) and not any(
            operations[user].updates for user in node.users
        ):
            operations[node] = Operation(Role.FIXED)
    return operations


def switches_modes(operations: Mapping[fx.Node, Operation]) -> bool:
    """Whether the graph may switch gradients or autocast. A node's value can then not be computed again by itself."""
    return any(operation.is_switch(node) for node, operation in operations.items())


def describe(node: fx.Node) -> Any:
    """Equal for values that a chain treats alike."""
    return map_leaves(
        lambda x: (
            (type(x), x.dtype, x.device, x.shape, is_ordinary(x) and x.stride(), x.requires_grad)
            if isinstance(x, Tensor)
            else x
        ),
        value_of(node),
    )


def _classify(node: fx.Node, is_alias: bool) -> Operation:
    value = value_of(node)
    if node.op not in ("call_function", "call_method"):
        return Operation(Role.BARRIER if node.op in ("output", "call_module") else Role.FIXED)
    if node.target == "item":  # Dynamo passes an open float as a tensor on the host, and reads it back.
        return Operation(Role.FIXED)
    if _is_number(value) and is_known(node):
        return Operation(Role.FREE)
    try:
        return _dry_run(node, is_alias)
    except UnsupportedError as error:
        # What returns its argument, or nothing, is called for its effect.
        is_pure = is_known(node) and tensors_in(value) and not is_alias and not _QUIET.search(name_of(node))
        role = Role.FIXED if is_pure and not node.is_impure(impure_random=False) else Role.BARRIER
        changes = name_of(node).endswith(("_", "setitem")) or "out" in node.kwargs
        if node.target is F.linear and not is_ordinary(
            weight := value_of(linear_operands(*node.args, **node.kwargs)[1])
        ):
            return Operation(role, f"its weight is a {type(weight).__name__}, in a scheme that isn't fused", 1)
        if is_product(node) or node.target is getattr or not (changes or (tensors_in(value) and not is_alias)):
            return Operation(role)
        return Operation(role, re.sub(r"^fuse can't trace .*?: |; call it outside.*", "", str(error)), 1)


def _is_sole_write(node: fx.Node) -> bool:
    """Whether it writes a token to a recorded step's cache, which all later readers then take from this node."""
    target = node.all_input_nodes[0] if node.target == "index_copy_" else None
    return bool(target and target.meta.get("is_cache") and len(target.users) == 1)


def has_few_rows(result: Tensor) -> bool:
    """Whether a product has few rows, as in decoding, and will go on having them."""
    if result.requires_grad or not result.is_floating_point():
        return False
    rows = result.shape[:-1]
    is_recorded = type(result) in PLAIN
    is_decoding = len(rows) > 1 and isinstance(rows[-1], int) and rows[-1] == 1
    return (is_recorded or is_decoding) and math.prod(map(example_value, rows)) <= thin_rows(result)


def thin_rows(x: Tensor) -> int:
    return driver.target_or_h100(x.device).tuning.plain.thin_rows


def linear_operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


def _is_number(value: Any) -> bool:
    kinds = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return all(isinstance(leaf, kinds) for leaf in leaves(value))


def is_known(node: fx.Node) -> bool:
    """Whether it is one of Python's, PyTorch's or patching's plain functions, which run no code of the model."""
    is_python = getattr(node.target, "__module__", None) in (*_PYTHON, "fusechain.patching.quantized")
    return node.op == "call_method" or is_python or dynamo.is_plain_function(node.target)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in pytorch.TRACER_TENSORS | PLAIN and tensor.layout == torch.strided and not tensor.is_nested


def _dry_run(node: fx.Node, is_alias: bool) -> Operation:
    """Run the one operation on proxies."""
    function: Any = node.target
    is_ours = bool(fused_function_of(node))
    is_listed = function in DECOMPOSITIONS or function is update_part or getattr(function, "__module__", "") in _PYTHON
    if not (node.op == "call_method" or is_listed or is_ours):
        raise UnsupportedError("it isn't a row operation that fuse knows")
    results = tensors_in(value_of(node))
    tensors = [*results, *(x for other in node.all_input_nodes for x in tensors_in(value_of(other)))]
    if not tensors or not all(map(is_ordinary, tensors)) or len({x.device for x in tensors}) > 1:
        raise UnsupportedError("its operands aren't plain tensors on one device")
    token = sizes.ACTIVE.set(sizes.Sizes())
    try:
        arguments = Arguments(Code(), tensors[0].device)

        def stand_in(value: Any) -> Any:
            return arguments.visit(example(value), "x", "x") if isinstance(value, Tensor) else example(value)

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: map_leaves(stand_in, value_of(other)))
        with torch.no_grad(), Tracer(tensors[0].device) as tracer:
            is_method = node.op == "call_method"
            result = getattr(args[0], function)(*args[1:], **kwargs) if is_method else function(*args, **kwargs)
            proxies = [leaf for leaf in leaves([result, args[:1]]) if isinstance(leaf, Proxy)]
            steps = topological(proxy.node for proxy in proxies)
        reductions = [step for step in steps if isinstance(step, Reduction)]
        if any(map(_is_across_rows, reductions)):
            raise UnsupportedError("it reduces a long axis other than the last")
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"fuse doesn't take this form of the call ({error})") from None
    finally:
        sizes.ACTIVE.reset(token)
    if is_ours and (tracer.changed or is_alias or any(isinstance(step, Product | Unreadable) for step in steps)):
        raise UnsupportedError("it is a fused function already")
    if not tracer.changed and (is_alias or (args and result is args[0])):
        # A view is made when it is needed, but one that reads its place from a tensor must read that now.
        indices = tensors_in([value_of(other) for other in node.all_input_nodes[1:]])
        return Operation(Role.FIXED if any(not x.ndim for x in indices) else Role.FREE)
    if _is_sole_write(node) or function is for_thin_product:
        return Operation(Role.ROW, launches=1, ends_chain=True)
    if any(isinstance(step, Product) for step in steps):
        if not has_few_rows(value_of(node)) or "out" in node.kwargs:
            raise UnsupportedError("cuBLAS is faster")
        return Operation(Role.ROW, reduces=True, is_optional=True)
    is_look_up = any(isinstance(step, Gather | Pick) for step in steps)
    if is_look_up and is_alias and not tracer.changed:
        return Operation(Role.FIXED)
    # A fused scatter writes whole rows, so it gains only where they are short, as a router's are.
    is_short = name_of(node) == "scatter_" and math.prod(map(example_value, results[0].shape[1:])) <= MOST_COLUMNS
    if any(isinstance(step, Unreadable) for step in steps) or (is_look_up and tracer.changed and not is_short):
        raise UnsupportedError("it writes by index")
    if "out" in node.kwargs:
        raise UnsupportedError("it has out=")
    launches = 0 if name_of(node).startswith(("empty", "new_empty")) else 1
    broadcasts = (
        name_of(node) != "pad" and function is not update_part and any(isinstance(step, Expand) for step in steps)
    )
    is_optional = is_ours or is_look_up
    return Operation(
        Role.ROW, "", launches, bool(reductions), broadcasts, bool(tracer.changed), is_optional=is_optional
    )


def _is_across_rows(reduction: Reduction) -> bool:
    """A program holds all that it reduces. It has room for a few rows, as in a sum over a token's experts."""
    shape = sizes.current().hint(reduction.operands[0].shape)
    is_trailing = min(reduction.axes) == len(shape) - len(reduction.axes)
    is_over_image = sizes.current().meets_image or (len(shape) >= 4 and reduction.axes == (1,))
    return not (is_trailing or is_over_image) and math.prod(shape[axis] for axis in reduction.axes) > 16
