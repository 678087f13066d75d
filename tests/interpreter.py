"""Runs fusechain's kernels on CPU tensors in Triton's interpreter, through the real plans.

The interpreter's own casts round wrongly, and it has no libdevice. Those parts are replaced by PyTorch's.
Every load and store is checked against the bounds of the call's tensors.
"""

import contextlib
import functools
import sys

import greenlet
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fusechain.internals import pytorch
from fusechain.kernel.launch import driver
from fusechain.kernel.target import Target
from fusechain.patching.replay import graphs
from fusechain.runtime import chunks
from fusechain.steps import device

TARGET = Target.named("sm_90")
RESIDENT = 4  # So few programs that a sum across rows loops.

_SMALL = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_LIBDEVICE = ["exp", "exp2", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "pow"]


def _to_torch(handle):
    tensor = torch.from_numpy(np.array(handle.data))
    return tensor.view(_SMALL[handle.dtype.name]) if handle.dtype.name in _SMALL else tensor


def _from_torch(tensor, dtype):
    if dtype.name in _SMALL:
        small = _SMALL[dtype.name]
        if small.itemsize == 1:  # Triton's fp8 casts saturate.
            tensor = tensor.clamp(-torch.finfo(small).max, torch.finfo(small).max)
        return TensorHandle(tensor.to(small).view(torch.uint8 if small.itemsize == 1 else torch.uint16).numpy(), dtype)
    return TensorHandle(tensor.to(torch.float32).numpy().astype(interpreter._get_np_dtype(dtype)), dtype)


def _cast(original):
    def cast(self, source, dtype, *rounding):
        if source.dtype.name in _SMALL or dtype.scalar.name in _SMALL:
            return _from_torch(_to_torch(source).float(), dtype.scalar)
        return original(self, source, dtype.scalar)

    return cast


def _elementwise(function):
    def call(*operands):
        tensors = [operand for operand in operands if isinstance(operand, tl.tensor)]
        values = [_to_torch(item.handle) if isinstance(item, tl.tensor) else item for item in operands]
        result = function(*values).numpy()
        shape = np.broadcast_shapes(*(tuple(map(int, tensor.shape)) for tensor in tensors))
        dtype = tensors[0].dtype
        return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)

    return call


def _assembly(text, constraints, operands, dtype, *unused):
    meanings = {
        "e4m3x2": lambda x: x.to(tl.float8e4nv).to(dtype, bitcast=True),
        "e5m2x2": lambda x: x.to(tl.float8e5).to(dtype, bitcast=True),
        "f16x2": lambda x: x.to(dtype),
        "div.rn": _divide_four,
        "trap": lambda: None,
        "mbarrier.init": lambda: None,
        "st.async": _exchange,
        "prefetch": _prefetch,
        "ex2": tl.exp2,
        "rsqrt": tl.rsqrt,
        "rcp": lambda x: 1 / x,
    }
    return next(meaning for word, meaning in meanings.items() if word in getattr(text, "value", text))(*operands)


def _divide_four(x, divisor, inverse, least):
    quotient = tl.fma(tl.fma(x * inverse, divisor, x * -1) * -1, inverse, x * inverse)
    return tl.where((tl.abs(quotient) >= least) | (x == least * 0), quotient, tl.div_rn(x, divisor))


def _prefetch(start, length, is_there):
    """Load the first and the last whole 16 bytes, so that the bounds are checked."""
    for offset in (15, length - 1):
        tl.load((start + offset).to(tl.pointer_type(tl.int8)), mask=is_there != 0)


def _exchange(value, ranks, programs):
    values = np.array(greenlet.getcurrent().parent.switch(value.handle.data.item()), value.handle.data.dtype)
    assert len(values) == programs.handle.data.item()
    return tl.tensor(TensorHandle(values[ranks.handle.data], value.dtype), tl.block_type(value.dtype, [ranks.numel]))


def _run_cluster(run, programs):
    """Each program runs until it has a value to exchange, or ends. All must do the same."""
    members, message = (
        {program: greenlet.greenlet(np.errstate(all="ignore")(lambda _: run())) for program in programs},
        None,
    )
    while not any(member.dead for member in members.values()):
        sent = {}
        for program in reversed(programs):
            interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
            sent[program] = members[program].switch(message)
        message = [sent[program] for program in programs]
    assert all(member.dead for member in members.values()), "a program waits for one that has ended"


def _fma(self, a, b, c):
    """An inexact wide sum is first moved to its odd neighbour, or a second rounding could meet a false tie."""
    product, addend = np.broadcast_arrays(a.data.astype(np.longdouble) * b.data, c.data.astype(np.longdouble))
    total = product + addend
    lost = (product - (total - (total - product))) + (addend - (total - product))
    is_even = total / np.spacing(total) % 2 == 0
    total = np.where(is_even & (np.abs(lost) > 0), np.nextafter(total, lost * np.inf), total)
    return TensorHandle(total.astype(c.data.dtype), c.dtype.scalar)


def _dot(self, a, b, total, *unused):
    return TensorHandle(_to_torch(a).float().numpy() @ _to_torch(b).float().numpy() + total.data, total.dtype.scalar)


def _typed(original):
    """The interpreter gives a comparison its operands' type."""

    def binary_op(self, *args):
        result = original(self, *args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    return binary_op


def _device_assert(condition, message, mask):
    if not (condition.handle.data | (mask is not None and ~mask.handle.data)).all():
        raise RuntimeError(f"device-side assert: {message}")


def _reduce(original):
    def reduce(self, operands):
        quick = {id(device.maximum): np.max, id(device.minimum): np.min}.get(id(self.combine_fn))
        return self.min_max(operands[0], val_reduce_op=quick) if quick else original(self, operands)

    return reduce


def _widened(accumulate):
    """A CPU has no product of 16-bit operands with an fp32 result."""
    return lambda total, a, b, **options: accumulate(total, a.to(total.dtype), b.to(total.dtype), **options)


class Graphs:
    """In place of CUDA graphs. Like those, a replay runs the recorded step and none of the model's Python."""

    def release(self):
        pass

    def request(self, device):
        return contextlib.nullcontext()

    def capture(self, function):
        result = function()
        return lambda: result.copy_(function())

    def join(self):
        pass


class Interpreter:
    def __init__(self):
        self.loaded = {}
        self._allowed = None

    def _checked(self, original):
        def access(builder, pointers, *args, **kwargs):
            mask = args[0] if original.__name__ == "create_masked_load" else args[1]
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            inside = np.zeros(addresses.shape, bool)
            for start, stop in self._allowed:
                inside |= (addresses >= start) & (addresses < stop)
            assert inside.all(), "a kernel touched memory outside its tensors"
            return original(builder, pointers, *args, **kwargs)

        return access

    def install(self, patch):
        """`patch` is a `pytest.MonkeyPatch`."""

        def allocate(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            tensor.untyped_storage().fill_(0xFF)  # So that an element left unwritten shows.
            return tensor

        functions = pytorch.Device(allocate, lambda index: 0, None)
        patch.setattr(driver, "target_of", lambda device: TARGET if device.type == "cpu" else None)
        patch.setattr(driver, "load", self.load)
        for name in ("start", "warm_up"):
            patch.setattr(driver, name, lambda *args: None)
        patch.setattr(graphs, "Graphs", Graphs)
        patch.setattr(chunks, "accumulate", _widened(chunks.accumulate))
        patch.setattr(pytorch, "device_functions", lambda device: functions)
        patch.setattr(InterpreterBuilder, "create_fp_to_fp", _cast(InterpreterBuilder.cast_impl))
        patch.setattr(InterpreterBuilder, "cast_impl", _cast(InterpreterBuilder.cast_impl))
        patch.setattr(InterpreterBuilder, "create_fma", _fma)
        patch.setattr(InterpreterBuilder, "create_dot", _dot)
        # As on a GPU, these drop a NaN. Triton 3.6's interpreter keeps it.
        patch.setattr(InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
        patch.setattr(InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
        patch.setattr(InterpreterBuilder, "binary_op", _typed(InterpreterBuilder.binary_op))
        for name in ("create_masked_load", "create_masked_store"):
            patch.setattr(InterpreterBuilder, name, self._checked(getattr(InterpreterBuilder, name)))
        patch.setattr(interpreter.ReduceOps, "apply_impl", _reduce(interpreter.ReduceOps.apply_impl))

    def load(self, kernel, target, device):
        key = kernel.key
        if key not in self.loaded:
            self.loaded[key] = driver.Loaded(
                functools.partial(self._run, kernel, driver.job(kernel, target).function()), (None,), RESIDENT
            )
        return self.loaded[key]

    def _run(self, kernel, function, clusters, y, z, stream, unused, *values):
        tensors = [item for item in _plan_frame().f_locals.values() if isinstance(item, torch.Tensor)]
        self._allowed = [(t.data_ptr(), t.data_ptr() + _span(t)) for t in tensors if t.numel()]
        with _language(function):
            arguments = [
                _argument(parameter, value) for parameter, value in zip(kernel.parameters, values, strict=True)
            ]
            interpreter.interpreter_builder.set_grid_dim(clusters * kernel.cluster, 1, 1)
            # Backwards, since a GPU promises no order.
            for first in reversed(range(0, clusters * kernel.cluster, kernel.cluster)):
                _run_cluster(functools.partial(function.fn, *arguments), range(first, first + kernel.cluster))


def _span(tensor):
    return tensor.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())))


def _argument(parameter, value):
    dtype = tl.str_to_ty(parameter.type, None)
    assert not isinstance(value, int) or value % parameter.divisor == 0, f"{parameter.name} breaks its promised divisor"
    data = np.array([value], dtype=np.uint64 if dtype.is_ptr() else interpreter._get_np_dtype(dtype))
    return tl.tensor(TensorHandle(data, dtype), dtype)


@contextlib.contextmanager
def _language(function):
    """Triton's language runs on arrays inside this block alone, so that the same process can still compile."""
    with contextlib.ExitStack() as undo:
        for user in (function.fn, tl.standard.sum.fn):
            undo.callback(interpreter._patch_lang(user).restore)
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(triton.JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        tl.range = _range
        for name in _LIBDEVICE:
            patch.setattr(libdevice, name, _elementwise(getattr(torch, name)))
        patch.setattr(libdevice, "nearbyint", _elementwise(torch.round))
        patch.setattr(tl, "inline_asm_elementwise", _assembly)
        patch.setattr(tl, "device_assert", _device_assert)
        for name in ("gdc_wait", "gdc_launch_dependents"):
            patch.setattr(tl.extra.cuda, name, lambda: None)
        yield


def _range(*bounds, **unused):
    return (tl.full([], start, tl.int32) for start in range(*bounds))


def _plan_frame():
    frame = sys._getframe()
    while frame.f_code.co_name != "plan":
        frame = frame.f_back
    return frame
