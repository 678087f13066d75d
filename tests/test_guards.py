"""A plan never outlives a value or a mode that its trace read."""

import collections
import dataclasses
import enum
import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP32, assert_agrees, check, eager, randn, tensor

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

SHIFT = 1.0
ACTIVATIONS = {"first": torch.relu, "second": F.silu}
config = types.ModuleType("guarded_config")
config.shift = 1.0


class Config:
    shift = 1.0

    @classmethod
    def read(cls):
        return cls.shift


class Shifter:
    def __call__(self, x):
        return x + self.shift

    @property
    def shift(self):
        return SHIFT


class Layer(torch.nn.Module):
    def forward(self, x):
        return x + SHIFT


@dataclasses.dataclass(frozen=True)
class Options:
    value: object

    def shift(self):
        return SHIFT


def imported(x):
    from guarded_config import shift

    return x + shift


def renamed(x):
    other = config
    return x + other.shift


def added(function, *args):
    """What the function adds to its first argument."""
    return check(function, tensor([[0.0, 0.0]]), *args)[0, 0].item()


def plans(function):
    return len(function.fused.plans.recent)


@pytest.fixture
def restore_default_dtype():
    yield
    torch.set_default_dtype(FP32)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, c: x + c.shift, [Config]),
        (lambda x, c: x + c.shift, [config]),
        (lambda x, c, key: x + getattr(c[0], key), [[Config], "shift"]),
        (lambda x: x + Config.read(), []),
        (lambda x: x + Config().shift, []),
        (imported, []),
        (renamed, []),
        (lambda x: Shifter()(x), []),
        (lambda x: Layer()(x), []),
        (lambda x, options: x + options.shift(), [Options(0)]),
    ],
)
def test_values_behind_classes_and_modules(monkeypatch, function, args):
    monkeypatch.setitem(sys.modules, config.__name__, config)
    function = fc.fuse(function)
    assert [added(function, *args), added(function, *args), plans(function)] == [1, 1, 1]
    for holder, key in [(Config, "shift"), (config, "shift"), (sys.modules[__name__], "SHIFT")]:
        monkeypatch.setattr(holder, key, 7.0)
    assert added(function, *args) == 7


def test_a_module_that_the_first_call_imports(monkeypatch, tmp_path):
    (tmp_path / "guarded_config.py").write_text("shift = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    function, x = fc.fuse(imported), tensor([[0.0, 0.0]])
    assert function(x)[0, 0] == 1
    sys.modules["guarded_config"].shift = 7.0
    assert function(x)[0, 0] == 7
    del sys.modules["guarded_config"]


def test_an_attribute_that_cannot_be_checked_is_refused_by_name():
    class Holder:
        inner = types.SimpleNamespace(shift=1.0)

    with pytest.raises(fc.UnsupportedError, match=r"Holder\.inner is a SimpleNamespace"):
        fc.fuse(lambda x, c: x + c.inner.shift)(randn(2, 8), Holder)


def test_records_and_enums_of_the_user_still_trace():
    Pair, Kind = collections.namedtuple("Pair", "a b"), enum.Enum("Kind", "ONE TWO")

    @dataclasses.dataclass(order=True)
    class Result:
        pair: object
        notes: list = dataclasses.field(default_factory=list)

    function = fc.fuse(lambda x, kind: Result(Pair(x + kind.value, x)).pair.a)
    assert [added(function, kind) for kind in Kind] == [1, 2]


def test_a_mutable_default_of_a_helper():
    first, second = [1.0], {"shift": 0.0}

    def helper(x, a=first, *, b=second):
        return x + a[0] + b["shift"]

    function = fc.fuse(lambda x: helper(x))
    assert added(function) == 1
    first[0] = 3.0
    assert added(function) == 3
    second["shift"] = 4.0
    assert added(function) == 7


def test_a_table_of_functions(monkeypatch):
    function = fc.fuse(lambda x: ACTIVATIONS["first"](x - 2))
    assert [added(function), added(function), plans(function)] == [0, 0, 1]
    monkeypatch.setitem(ACTIVATIONS, "first", lambda x: x * SHIFT)
    assert added(function) == -2
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 3.0)
    assert added(function) == -6
    monkeypatch.setitem(ACTIVATIONS, "first", torch.nn.PReLU())
    with pytest.raises(fc.UnsupportedError, match=r"an item of ACTIVATIONS.* is a PReLU"):
        function(randn(2, 8))


def test_a_frozen_dataclass_is_checked_by_field():
    function, x = fc.fuse(lambda x, options: x + options.value), tensor([[1, 2]], torch.int32)
    assert [check(function, x, Options(value)).dtype for value in (1, 1.0, 1)] == [torch.int32, FP32, torch.int32]
    assert plans(function) == 2
    function, options = fc.fuse(lambda x, options: x + options.value[0]), Options([1.0])
    assert added(function, options) == 1
    options.value[0] = 7.0
    assert added(function, options) == 7


@pytest.mark.parametrize(
    ("is_set", "mode"),
    [
        (lambda: not torch.is_grad_enabled(), torch.no_grad),
        (torch.is_inference_mode_enabled, torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
    ],
)
def test_a_branch_on_a_mode(is_set, mode):
    function = fc.fuse(lambda x: x + 7 if is_set() else x + 1)
    assert added(function) == 1
    with mode():
        assert added(function) == 7
    assert [added(function), plans(function)] == [1, 2]


@pytest.mark.usefixtures("restore_default_dtype")
@pytest.mark.parametrize(
    "function", [lambda x: x + torch.ones(2, device=x.device), lambda x: x.sqrt(), lambda x: x / 2]
)
def test_the_default_dtype(function):
    function, x = fc.fuse(function), tensor([[1, 2]], torch.int32)
    for dtype in (FP32, torch.float64, FP32):
        torch.set_default_dtype(dtype)
        assert check(function, x).dtype == dtype


@pytest.mark.usefixtures("restore_default_dtype")
def test_a_named_operation_checks_no_default_dtype():
    x = randn(2, 8)
    check(fc.rms_norm, x)
    before = fc.rms_norm.fused.plans.recent
    torch.set_default_dtype(torch.float64)
    check(fc.rms_norm, x)
    assert fc.rms_norm.fused.plans.recent == before


def test_a_converted_float_that_is_nan_or_zero():
    root = fc.fuse(lambda x, a: x + math.sqrt(a))
    assert math.isnan(added(root, math.nan))
    assert added(root, 4.0) == 2
    assert math.isnan(added(root, float("nan")))
    assert plans(root) == 2
    sign = fc.fuse(lambda x, a: x + math.copysign(1, a))
    assert [added(sign, 0.0), added(sign, -0.0)] == [1, -1]


def test_a_numpy_integer_is_an_int():
    numpy, x = pytest.importorskip("numpy"), randn(2, 8)
    for size in (4, 2):
        assert torch.equal(fc.rms_norm(x, group_size=numpy.int64(size)), fc.rms_norm(x, group_size=size))


def test_weights_are_read_on_every_call():
    x, layer = randn(3, 64), torch.nn.RMSNorm(64, device=DEVICE, dtype=BF16)
    with torch.no_grad():
        for change in (
            lambda: None,
            lambda: layer.weight.data.mul_(2),
            lambda: layer.load_state_dict({"weight": x[0]}),
            # The two ways in which LoRA merges.
            lambda: layer.weight.data.add_(x[1]),
            lambda: setattr(layer.weight, "data", layer.weight + x[2]),
        ):
            change()
            check(fc.rms_norm, x, layer.weight, weight_offset=1.0)


def test_inference_tensors():
    with torch.inference_mode():
        x, r, w = randn(3, 64), randn(3, 64), randn(64)
        check(fc.add_rms_norm, x, r, w, out=(x, r))
    expected = eager(fc.add_rms_norm, x, r, w)
    assert_agrees(fc.add_rms_norm(x, r, w, out=(x, r)), expected)
    eager(fc.add_rms_norm, x, r, w, out=(x, r))
