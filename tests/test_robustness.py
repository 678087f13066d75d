"""Threads, processes, a cache in a bad state, long runs, overlapping operands, extremes and hostile names."""

import errno
import functools
import gc
import hashlib
import json
import os
import random
import re
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import BF16, DEVICE, FP32, assert_agrees, assert_same, check, compiled, eager, randn, tensors

import fusechain as fc
from fusechain.internals import triton
from fusechain.kernel.launch import driver
from fusechain.runtime.plan import Plans

pytest.importorskip("triton")


def around_launches(monkeypatch, launch):
    """Have `launch` call each kernel, given as a function without arguments."""
    load = driver.load

    def wrapped(*args):
        loaded = load(*args)
        return replace(loaded, run=lambda *values: launch(lambda: loaded.run(*values)))

    monkeypatch.setattr(driver, "load", wrapped)


def at_once(function, items):
    barrier = threading.Barrier(len(items))

    def start(item):
        barrier.wait()
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(start, items))


def offline(width=48):
    return fc.explain(fc.l2_norm, torch.empty(2, width)).compile("sm_90")[0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_threads_call_one_function_at_once(kernels, monkeypatch):
    lock = threading.Lock()

    def in_turn(run):
        with lock:
            run()

    if DEVICE == "cpu":  # The interpreter has one global state.
        around_launches(monkeypatch, in_turn)
    function = fc.fuse(lambda x, w: (x * w - x.sum(-1, keepdim=True)).relu())

    def calls(seed):
        generator, results = torch.Generator().manual_seed(seed), []
        for rows, width in [(2, 24), (3 + seed, 40 + seed % 2 * 16), (9, 24)]:
            x, w = (torch.randint(-3, 4, shape, generator=generator) for shape in [(rows, width), (width,)])
            x, w = (values.to(DEVICE, FP32).requires_grad_(seed >= 4) for values in (x, w))
            y = function(x, w)
            results += [y, *torch.autograd.grad(y, (x, w), y.detach())] if y.requires_grad else [y]
        return [result + 0 for result in results]

    # One thread's `unfused` must not reach the others.
    *results, unfused = at_once(lambda seed: calls(seed) if seed < 6 else eager(calls, 0), range(7))
    assert len(kernels) == 4 * 3 + 2 * 3 * 3
    assert_same([results, unfused], [[eager(calls, seed) for seed in range(6)], results[0]])


def test_threads_compile_at_once(cache, monkeypatch):
    widths = [24, 24, 40, 40]
    together = at_once(offline, widths)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache.with_name("other")))
    assert [kernel.asm["ptx"] for kernel in together] == [offline(width).asm["ptx"] for width in widths]


PROCESS = """
import hashlib, os, signal, sys, torch, fusechain as fc

def die(event, args):
    if event == "os.rename" and str(args[1]).endswith("l2_norm_kernel.cubin"):
        os.kill(os.getpid(), signal.SIGKILL)

if "die" in sys.argv:
    sys.addaudithook(die)
print("ready", flush=True)
sys.stdin.read()
if torch.cuda.is_available():
    assert fc.verify(fc.l2_norm, torch.randn(2, 48, device="cuda"))
print(hashlib.sha256(fc.explain(fc.l2_norm, torch.empty(2, 48)).compile("sm_90")[0].kernel).hexdigest())
"""


def processes(count, *args):
    """Each one's exit status and binary's hash. They start to compile together."""
    paths = [str(Path(fc.__file__).parent.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}, "text": True}
    command = [sys.executable, "-c", PROCESS, *args]
    started = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) for _ in range(count)
    ]
    assert [process.stdout.readline() for process in started] == ["ready\n"] * count

    def finish(process):
        output, _ = process.communicate(timeout=300)
        return process.returncode, output

    return at_once(finish, started)


def test_processes_share_a_cache(cache):
    first, *others = processes(3)
    assert first[0] == 0 and others == [first] * 2
    assert first[1].strip() == hashlib.sha256(offline().kernel).hexdigest()


def test_a_process_killed_while_it_compiles(cache):
    assert processes(1, "die") == [(-signal.SIGKILL, "")]
    assert list(cache.glob("*/l2*.ptx")) and not list(cache.glob("*/l2*.cubin"))
    [(status, digest)] = processes(1)
    assert status == 0 and digest and list(cache.glob("*/l2*.cubin"))


@pytest.mark.parametrize("pattern", ["l2*.cubin", "l2*.json", "__grp__l2*"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_truncated_file_in_the_cache(cache, pattern, kept):
    whole = offline().kernel
    (path,) = cache.glob(f"*/{pattern}")
    os.truncate(path, int(path.stat().st_size * kept))
    if pattern.startswith("__grp__") and not triton.is_3_6():  # Later releases write this file anew.
        assert offline().kernel == whole
        return
    with pytest.raises(RuntimeError, match=f"{re.escape(str(cache))} has a damaged file"):
        offline()
    cache.rename(cache.with_name("damaged"))
    assert offline().kernel == whole


def test_a_read_only_cache_serves_what_it_has(cache, monkeypatch):
    before = offline().kernel

    def refuse(path, *args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    # Permissions wouldn't stop root. Each of Triton's writes starts with a new directory.
    monkeypatch.setattr(os, "mkdir", refuse)
    assert offline().kernel == before
    with pytest.raises(OSError, match="set TRITON_CACHE_DIR"):
        offline(56)


def test_only_its_owner_can_reach_what_compiling_writes(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = os.umask(0)
    try:
        offline()
    finally:
        os.umask(before)
    assert list(tmp_path.iterdir()) == [cache] and not list(cache.rglob("*.py"))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def memory_in_use():
    gc.collect()
    return sys.getallocatedblocks(), torch.cuda.memory_allocated() if DEVICE == "cuda" else 0


@pytest.mark.parametrize(
    ("function", "settled", "count"),
    [
        (lambda x: x * 2, 100, 100_000),
        # This is traced for each count, and keeps its most recent plans.
        (lambda x: x.view(len(x), 1) * 2, Plans.LIMIT + 50, 900),
    ],
)
def test_new_row_counts_leave_memory_flat(function, settled, count, kernels, monkeypatch):
    x, function, rows = randn(count, 1), fc.fuse(function), 0
    # The interpreter would take hours over them all.
    around_launches(monkeypatch, lambda run: run() if DEVICE == "cuda" or rows == count - 1 else None)
    for rows in range(2, count):
        function(x[:rows])
        kernels.clear()
        if rows == settled:
            blocks, device_bytes = memory_in_use()
    after = memory_in_use()
    assert after[0] < blocks + 700 and after[1] <= device_bytes
    check(function, x[:-1], exact=True)


def into_buffer(a, b, c):
    return fc.add_residual(a, b, out=c)


def in_place(a, b, c):
    c.copy_(a.flip(-1) + b)


@pytest.mark.parametrize("function", [into_buffer, in_place])
def test_overlapping_operands_are_handled_or_refused(function, kernels):
    rng, function, refusals = random.Random(0), fc.fuse(function), 0
    for _ in range(150):
        memory = randn(256)
        places = [((rng.choice([8, 24]), 1), rng.choice([0, 0, 8, 16, 72, 128])) for _ in range(3)]
        places[2] = rng.choice([*places, places[2], ((rng.choice([0, 4]), 1), 200), ((1, 3), 0), ((24, 1), 4)])
        expected = memory.clone()
        a, b, c = (expected.as_strided((3, 8), *place) for place in places)
        written, *read = (torch.arange(256).as_strided((3, 8), *place).flatten().tolist() for place in places[::-1])
        if len(set(written)) < 24 or any(cells != written and set(cells) & set(written) for cells in read):
            refusals += 1
            with pytest.raises(ValueError, match="is written, but"):
                function(*(memory.as_strided((3, 8), *place) for place in places))
        else:
            eager(function, a.clone(), b.clone(), c)
            function(*(memory.as_strided((3, 8), *place) for place in places))
        assert_same(memory, expected)
    assert len(kernels) == 150 - refusals and 30 < refusals < 120


def test_a_buffer_over_an_operand_of_another_dtype_is_refused(kernels):
    x = randn(4, 64)
    check(fc.quantize, x, torch.int8, out=torch.empty_like(x).view(torch.int8)[:, :64])
    with pytest.raises(ValueError, match="partly overlaps"):
        fc.quantize(x, torch.int8, out=x.view(torch.int8)[:, :64])


def blank(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


def test_the_widest_row():
    assert fc.explain(fc.rms_norm, blank(2, 2**30), blank(2**30)).compile("sm_90")[0].kernel
    for function, shape in [(fc.rms_norm, (2, 2**30 + 1)), (fc.squared_relu, (2**33,))]:
        with pytest.raises(fc.UnsupportedError, match="at most 1,073,741,824"):
            fc.explain(function, blank(*shape))


@pytest.mark.parametrize("axes", [25, 64])
def test_as_many_axes_as_pytorch_allows(axes, kernels):
    x, y = randn(2, 3, 2, 3, 8), randn(2, 1, 2, 1, 8)
    ones = [1] * (axes - 5)
    result = fc.add_rms_norm(*(t.expand_as(x).view(2, 3, *ones, 2, 3, 8) for t in (x, y)))
    assert_agrees([t.view(x.shape) for t in result], eager(fc.add_rms_norm, x, y.expand_as(x)))
    assert len(kernels) == 1


def repeated(step, count):
    def function(x, gain):
        for place in range(count):
            x, gain = step(x, gain, place)
        return x * gain

    return function


@pytest.mark.parametrize(
    ("step", "allowed", "refused", "message"),
    [
        (lambda x, gain, place: (x + 1, gain), 100, 500, "too long a chain"),
        (lambda x, gain, place: (x + 1, gain), 100, 10**9, "too long a chain"),
        (lambda x, gain, place: (torch.cat([x, -x], -1), gain), 4, 12, "more than 256 pieces"),
        (lambda x, gain, place: (x + x.roll(2**place, -1), gain), 3, 24, "too long a chain"),
        (lambda x, gain, place: (x + torch.cat([x[1:], x[:1]]), gain), 3, 24, "too long a chain"),
        (lambda x, gain, place: (x, gain * gain), 4, 10**9, "compute it outside"),
        (lambda x, gain, place: (x, gain * 0.5 + 0.5), 20, 10**9, "compute it outside"),
    ],
)
def test_limits_on_a_chain(step, allowed, refused, message, kernels, request):
    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # Python's default, which some libraries raise.
    x = randn(3, 128)
    check(fc.fuse(repeated(step, allowed)), x, 1.0, exact=True)
    with pytest.raises(fc.UnsupportedError, match=message):
        fc.fuse(repeated(step, refused))(x, 1.0)


CODE = "__import__('os').environ.update(FUSECHAIN_RAN='1')"
NAMES = [CODE, f"x):\n    {CODE}\n#", "", "1", "ｔｌ", "x" * 300, "{0}", "None", "__debug__"]
NAMES += ["tl", "triton", "float", "range", "max", "mask", "other", "program", "row", "col", "num_warps", "self"]


@pytest.mark.parametrize("value", [lambda: randn(3, 40), lambda: 0.5], ids=["tensors", "floats"])
def test_any_key_can_name_an_operand(value, kernels):
    def function(x, named):
        for name in named:
            x = torch.maximum(x, x.amin(-1, keepdim=True) + named[name])
        return {CODE: x.masked_fill(x > 3, torch.inf)}

    function.__name__ = NAMES[1]
    args = randn(3, 40), {name: value() for name in NAMES}
    assert list(check(fc.fuse(function), *args, exact=True)) == [CODE]
    assert fc.explain(function, *args).compile("sm_90")[0].kernel
    assert "FUSECHAIN_RAN" not in os.environ and "__import__" not in kernels[0].source


def test_code_anywhere_in_a_stored_chain_stays_data(kernels):
    stored = json.dumps(json.loads((Path(__file__).parent / "chains_v1.json").read_text())["add_rms_norm_int8"])
    x, r, w = randn(5, 64), randn(5, 64), randn(64)
    expected, names = tensors(fc.add_rms_norm(x, r, w, quant=torch.int8)), 0
    for token in re.finditer(r'"[^"]*"|[-+\w.]+', stored):
        chain = stored[: token.start()] + json.dumps(CODE) + stored[token.end() :]
        try:
            result = torch.ops.fusechain.run(chain, [x, r, w], [5], [1.0, 1e-6, 0.0])
        except (ValueError, TypeError, KeyError):
            continue
        assert_same(result, expected)
        names += 1
    assert names == stored.count('"buffer"') + 1 and len(compiled(kernels)) > 1
    assert "FUSECHAIN_RAN" not in os.environ and not any("__import__" in kernel.source for kernel in kernels)
