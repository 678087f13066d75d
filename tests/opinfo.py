"""Drives `fuse` with OpInfo, PyTorch's own table of operations and sample inputs.

A call is right if it does what eager PyTorch does, errors included, or raises `UnsupportedError`.
"""

import contextlib
import functools
import math
import random
import warnings
from dataclasses import dataclass, replace

import torch
from support import BF16, DEVICE, FLOATS, FP16, LAUNCHES, copied, map_leaves, tensors
from torch.testing._internal.common_methods_invocations import op_db

import fusechain as fc
from fusechain.graph.tree import leaves
from fusechain.steps import DECOMPOSITIONS
from fusechain.tools.verify import _stable_topk

DTYPES = (*FLOATS, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool)
UNINITIALISED = ("empty", "empty_like", "new_empty")
INDEXED = ("index_select", "index_copy", "nn.functional.embedding", "__getitem__", "repeat_interleave", "narrow")
# An index out of range raises on a CPU, but ruins a GPU's context, with or without `fuse`.
PICKING = ("gather", "take_along_dim", "scatter", "nn.functional.nll_loss", "nn.functional.cross_entropy")
# With infinities, whether a running mean gives inf or NaN depends on their order.
RUNNING_MEANS = ("var_mean", "std_mean")
PYTORCHS_BUGS = ("INTERNAL ASSERT", "grad_input must be contiguous")


def _forms(op):
    """The ways to call an operation: as a function, by its other names, as a method, as an operator, and in place."""
    named = {"function": op.op, "method": op.method_variant, "in place": op.inplace_variant}
    for alias in op.aliases:
        named |= {alias.name: alias.op, f"{alias.name} in place": alias.inplace_variant}
    if op.name == "nn.functional.dropout":  # The table wraps it in a function that sets the seed.
        named["function"] = torch.nn.functional.dropout
    forms = {name: function for name, function in named.items() if function in DECOMPOSITIONS}
    # The table reorders the arguments of a few, such as `where`, in a function of its own.
    known = [getattr(space, op.name.rpartition(".")[2], None) for space in (torch, torch.Tensor, torch.nn.functional)]
    if getattr(named["function"], "__name__", "") == "<lambda>" and any(
        function in DECOMPOSITIONS for function in known
    ):
        return {"function": op.op}
    operators = {"operator": op.operator_variant, "operator in place": op.inplace_operator_variant}
    return forms and forms | {name: function for name, function in operators.items() if function}


OPERATIONS = {op.full_name: op for op in op_db if _forms(op)}


@dataclass(frozen=True)
class Call:
    name: str
    label: str
    function: object
    args: tuple
    kwargs: dict
    autocast: torch.dtype | None = None
    is_first: bool = False  # Of the forms of its sample, which all lead to the same kernel.

    def changed(self, label, change):
        args, kwargs = map_leaves(lambda x: change(x) if isinstance(x, torch.Tensor) else x, (self.args, self.kwargs))
        return replace(self, label=f"{self.label}, {label}", args=args, kwargs=kwargs)

    def __str__(self):
        given = map_leaves(lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x, self.args)
        return f"{self.name} {self.label} {given} {self.kwargs or ''}"


def calls(name, dtype):
    """Each sample in each form. The first form is also tried transposed, under autocast, and with Python numbers."""
    op, found = OPERATIONS[name], []
    torch.manual_seed(0)
    # Where eager PyTorch refuses a dtype, the table may have no samples.
    with _quietly(), contextlib.suppress(*[Exception] * (dtype not in op.supported_dtypes(DEVICE))):
        for number, sample in enumerate(op.sample_inputs(DEVICE, dtype)):
            first, *others = (
                Call(op.name, f"{form}, sample {number}", function, (sample.input, *sample.args), sample.kwargs)
                for form, function in _forms(op).items()
                if not (sample.kwargs and form.startswith("operator"))
            )
            found += [replace(first, is_first=True), *others]
            if any(x.ndim > 1 and min(x.shape) > 1 for x in tensors(first.args[:1])):
                found.append(first.changed("transposed", _transposed))
            if dtype in (BF16, FP16):
                found.append(replace(first, label=f"{first.label}, autocast", autocast=dtype))
            if (
                len(first.args) > 1
                and torch.is_tensor(last := first.args[-1])
                and not last.ndim
                and op.name not in INDEXED
            ):
                numbers = (-1, 3, 1000, 0.5, True) if first.args[0].ndim else ()
                found += [replace(first, args=(*first.args[:-1], number), is_first=True) for number in numbers]
    return found


def _transposed(x):
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def _harder(call):
    """The call, then the same with values that OpInfo lacks: constant rows, ties, bounds and the dtype's edges."""
    numbers = [x for x in leaves((call.args, call.kwargs)) if type(x) in (int, float) and abs(x) < 100]
    generator = random.Random(0)

    def drawn(floats, integers):
        def change(x):
            is_index = x.is_cuda and call.name in PICKING and x.dtype in (torch.int32, torch.int64)
            if x.dtype == torch.bool or x.is_complex() or 0 in x.stride() or is_index:
                return x
            choices = floats if x.is_floating_point() else integers(torch.iinfo(x.dtype))
            data = [generator.choice(choices) for _ in range(x.numel())]
            wide = torch.tensor(data, dtype=torch.float64 if x.is_floating_point() else torch.int64)
            return copied(x).copy_(wide.view(x.shape).to(x.dtype), non_blocking=True)

        return change

    yield call
    if call.is_first and tensors(call.args) and call.name not in INDEXED:
        yield call.changed("zeros", drawn([0.0], lambda info: [1]))
        yield call.changed("constant", drawn([0.7], lambda info: [info.max]))
        edges = drawn([-3, -1, 0, 1, 3, 6, 20, *numbers], lambda info: [info.min + 1, info.max, 1, 7, 40, 64])
        yield call.changed("ties", edges)
        if call.name not in RUNNING_MEANS and call.kwargs.get("dtype", BF16) in (*FLOATS, None):
            yield call.changed(
                "infinities", drawn([-math.inf, math.inf, math.nan, 0.0, 1.0, -2.0], lambda info: [1, 2])
            )


def check(call):
    """Returns what became of the call: "fused", "viewed" with no kernel, "refused", or "raised" as in PyTorch."""
    called, before = call.function, len(LAUNCHES)

    def plain(*args, **kwargs):
        return called(*args, **kwargs)

    def on_a_copy(x, *args, **kwargs):  # An argument with a gradient can't be changed in place.
        return called(x.clone(), *args, **kwargs)

    functions = {False: plain, True: on_a_copy if "in place" in call.label else plain}
    fused = {is_tracked: fc.fuse(function) for is_tracked, function in functions.items()}
    if call.name == "topk":  # PyTorch promises no order among ties.
        functions = dict.fromkeys(functions, _stable_topk)
    for variant in _harder(call):
        has_slopes = "infinities" not in variant.label and any(x.is_floating_point() for x in tensors(call.args))
        for is_tracked in (False, True)[: 1 + has_slopes]:
            ours, theirs = (_outcome(each[is_tracked], variant, is_tracked) for each in (fused, functions))
            if variant is call and not is_tracked and isinstance(ours, fc.UnsupportedError):
                return "refused"
            if isinstance(ours, Exception) or isinstance(theirs, Exception):
                is_right = isinstance(ours, fc.UnsupportedError if isinstance(theirs, tuple) else Exception)
                is_right |= any(bug in _error(theirs) for bug in PYTORCHS_BUGS)
                assert is_right, f"{variant}: fuse gave {_error(ours)}, and PyTorch {_error(theirs)}"
                if not is_tracked:
                    return "raised"
                continue
            if is_tracked and call.name.startswith("std") and "constant" in variant.label and tensors(theirs)[0].any():
                continue  # PyTorch's deviation is rounding noise there, by which its gradient divides.
            wide = functools.partial(variant.changed, "", lambda x: x.double() if x.is_floating_point() else x)
            try:
                if not _are_equal(call.name, ours, theirs):
                    exact = _outcome(functions[is_tracked], replace(wide(), autocast=None), is_tracked)
                    _compare_values(ours, theirs, exact if isinstance(exact, tuple) else theirs)
            except AssertionError as error:
                raise AssertionError(f"{variant}{', with gradients' * is_tracked}: {error}") from None
    return "fused" if len(LAUNCHES) > before else "viewed"


def _error(outcome):
    return repr(outcome) if isinstance(outcome, Exception) else "no error"


@contextlib.contextmanager
def _quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@functools.cache
def _weights(shape, dtype, device, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(BF16).to(device, dtype)


def _outcome(function, call, is_tracked):
    args, kwargs = copied((call.args, call.kwargs))
    operands = tensors((args, kwargs))
    floats = [x.requires_grad_() for x in operands if is_tracked and x.is_floating_point()]
    try:
        with _quietly(), torch.autocast(DEVICE, call.autocast or BF16, bool(call.autocast)):
            result = function(*args, **kwargs)
        tracked = [y for y in tensors(result) if y.requires_grad]
        weights = [_weights(y.shape, y.dtype, y.device, position) for position, y in enumerate(tracked)]
        return (
            result,
            operands,
            torch.autograd.grad(tracked, floats, weights, materialize_grads=True) if tracked else (),
        )
    except Exception as error:
        return error


def _are_equal(name, ours, theirs):
    """All but the values must be."""
    assert len(leaves(ours[0])) == len(leaves(theirs[0])), "another number of results"
    for a, b in zip(leaves(ours[0]), leaves(theirs[0])):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        facts = [(y.shape, y.dtype, y.device, y.requires_grad) for y in (a, b)]
        assert facts[0] == facts[1], f"{facts[0]} for {facts[1]}"
        relations = _relations(a, ours[1]), _relations(b, theirs[1])
        # PyTorch leaves it open whether a reshape of a transposed tensor is a view.
        if not (name.startswith("reshape") and not ours[1][0].is_contiguous()):
            assert relations[0] == relations[1], f"it is, and shares, {relations[0]} for {relations[1]}"
            assert _order(a) == _order(b) or 0 in b.stride(), f"strides {a.stride()} for {b.stride()}"
    pairs = zip(tensors(ours), tensors(theirs), strict=True)
    return name in UNINITIALISED or all((a == b).all() for a, b in pairs)


def _compare_values(ours, theirs, exact):
    ours, theirs, exact = map_leaves(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, (ours, theirs, exact))
    for a, b, c in zip(*(tensors(outcome[0]) for outcome in (ours, theirs, exact))):
        _assert_close("result", a, b, c, b.dtype)
    for a, b, c in zip(ours[1], theirs[1], exact[1]):
        _assert_close("argument", a, b, c, b.dtype)
    floats = [x.dtype for x in tensors(theirs[:2]) if x.is_floating_point()]
    for a, b, c in zip(ours[2], theirs[2], exact[2], strict=True):
        _assert_close("gradient", a, b, c, max(floats, key=lambda dtype: torch.finfo(dtype).eps))


def _relations(y, operands):
    """Whether it is each argument, and whether it shares that one's memory."""
    return [(y is x, y.numel() > 0 and y.untyped_storage() is x.untyped_storage()) for x in operands]


def _order(y):
    return sorted((axis for axis in range(y.ndim) if y.shape[axis] > 1 and y.numel()), key=lambda axis: -y.stride(axis))


def _assert_close(what, ours, theirs, exact, dtype):
    """Each value is PyTorch's, or else the float64 one, to a few units in the last place. Sums may cancel, so the
    values around it count too."""
    if not (dtype.is_floating_point or dtype.is_complex):
        agrees = ours == theirs
    else:
        unit, wide = max(torch.finfo(dtype).eps, 1e-13), torch.complex128 if dtype.is_complex else torch.float64
        ours, theirs, exact = (x.detach().to(theirs.dtype).to(wide) for x in (ours, theirs, exact))
        size = max(theirs.abs().nan_to_num(0, 0, 0).max().item() if theirs.numel() else 0, 1)
        margins = {"rtol": 4 * unit, "atol": 4 * unit * (4 * size if what == "gradient" else min(size, 16))}
        agrees = torch.stack([ours.isclose(x, **margins, equal_nan=True) for x in (theirs, exact)]).any(0)
    wrong = [x[~agrees].flatten()[:3].tolist() for x in (ours, theirs)]
    assert agrees.all(), f"{(~agrees).sum()} values of the {what} differ, such as {wrong[0]} for {wrong[1]}"
