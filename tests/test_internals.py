"""Private interfaces stand in `internals` alone, and one that has moved costs speed and one warning, nothing more."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
import types
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import check, needs_gpu, randn

import fusechain as fc
from fusechain import internals
from fusechain.internals import dynamo, pytorch, triton
from fusechain.kernel.launch import driver

SOURCE = Path(fc.__file__).parent
PYTHONS_OWN = {"_make", "_fields", "_replace", "_getframe", "_exit"}
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|torch\.fx\.experimental|triton\.(backends|compiler|runtime)\b")
# These have no underscore, but are in no manual: the insides of Triton's compiled kernels.
UNDOCUMENTED = {"packed_metadata", "metadata_group", "n_regs", "launcher_cls"}


def private_names(tree):
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    defined |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
    for node in attributes:
        is_private = (
            node.attr.startswith("_") and not node.attr.endswith("__") and node.attr not in defined | PYTHONS_OWN
        )
        is_of_a_number = node.attr in ("hint", "expr") and getattr(node.value, "attr", "") == "node"
        if is_private or is_of_a_number or node.attr in UNDOCUMENTED:
            yield node.attr
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names)
            yield from filter(PRIVATE_PATH.match, paths)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from [node.value] * bool(PRIVATE_PATH.match(node.value) or node.value == "example_value")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
            name = getattr(node.args[1], "value", "")
            is_private = isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name)
            yield from [name] * bool(is_private and name not in defined | PYTHONS_OWN)


def test_no_other_module_uses_a_private_name():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "internals"]
    found = {path.name: names for path in paths if (names := set(private_names(ast.parse(path.read_text()))))}
    assert found.pop("loop.py") == {"_sample", "_is_user_defined"}  # The one module that hooks into transformers.
    assert not found and len(paths) > 50


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.f()",
        "from torch import _dynamo",
        "import triton.runtime",
        "module._forward_hooks",
        "size.node.hint",
        "getattr(x, '_version')",
        "import_module('torch._dynamo')",
    ],
)
def test_the_search_finds_a_private_name(line):
    assert list(private_names(ast.parse(line)))


@pytest.fixture
def remove(monkeypatch):
    """It hides a name from our look-ups, and expects one warning."""

    def hide(missing):
        def resolve(path):
            if path == missing:
                raise AttributeError(path)
            return find(path)

        monkeypatch.setattr(pkgutil, "resolve_name", resolve)

    find = pkgutil.resolve_name
    monkeypatch.setattr(internals, "moved", [])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield hide
    assert sum("has moved or changed" in str(warning.message) for warning in caught) == 1


def test_nothing_has_moved_in_this_release():
    assert not internals.moved and pytorch.CAN_PATCH and dynamo.CAN_CAPTURE and dynamo.CAN_COMPILE


SCRIPT = """
import os, pkgutil, sys, traceback, warnings
import greenlet, pytest, torch, torch._dynamo, triton
torch.compile(torch.sin, backend="eager")(torch.ones(2))  # Each child would import all this.
torch.autograd.set_multithreading_enabled(False)
find = pkgutil.resolve_name

def without(missing):
    def resolve(path):
        return find(path + "_is_gone" * (path == missing))
    pkgutil.resolve_name = resolve
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fusechain as fc, interpreter
        interpreter.Interpreter().install(pytest.MonkeyPatch())
        model, x = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GELU()), torch.randn(2, 8, requires_grad=True)
        def step():
            y, h = fc.add_rms_norm(model(x), x)
            (y * h).sum().backward()
            gradient, x.grad = x.grad, None
            return y, gradient, torch.compile(lambda x: fc.l2_norm(x), backend="eager")(x.detach())
        with fc.unfused():
            expected = step()
        str(fc.patch(model)), str(fc.report(model))
        torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
        fc.unpatch(model)
    assert sum("has moved or changed" in str(warning.message) for warning in caught) == 1

for missing in sys.argv[1:]:
    if not (child := os.fork()):
        try:
            without(missing)
        except BaseException:
            print(missing, traceback.format_exc(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, missing
print("done")
"""


@pytest.mark.parametrize("part", range(2))
def test_each_of_pytorchs_and_dynamos_can_be_missing(part):
    """Each is hidden from a fresh import. Removing it for real would break PyTorch itself."""
    listing = """import pkgutil, torch
find = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: print(path) or find(path)
import fusechain.internals.dynamo"""
    options = {
        "text": True,
        "cwd": Path(__file__).parent,
        "env": os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    }
    paths = subprocess.check_output([sys.executable, "-c", listing], **options).split()
    assert len(paths) > 40
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, *paths[part::2]], **options) == "done\n"


@pytest.mark.parametrize("path", ["triton.compiler:ASTSource", "triton.backends.compiler:GPUTarget"])
def test_without_tritons_compiler_the_function_runs(remove, path):
    remove(path)
    triton._classes.cache_clear()
    assert not triton.can_compile() and driver._architecture.__wrapped__(torch.device("cuda", 0)) is None
    triton._classes.cache_clear()


def test_without_the_tool_that_counts_spills_a_kernel_compiles(remove):
    remove("triton:knobs.nvidia.cuobjdump.path")
    assert fc.explain(fc.l2_norm, torch.empty(2, 8)).compile()[0].kernel


@needs_gpu
@pytest.mark.parametrize(
    "path",
    [
        "torch._C._dynamo.guards:_empty_strided_cuda",
        "torch._C:_cuda_getCurrentRawStream",
        "triton.runtime:driver.active.utils.cuOccupancyMaxActiveClusters",
        "the launcher",
    ],
)
def test_each_that_a_launch_uses_can_be_missing(kernels, remove, monkeypatch, path):
    remove(path)
    monkeypatch.setattr(driver, "_loaded", {})
    monkeypatch.setattr(driver, "_without_clusters", set())
    if path == "the launcher":
        monkeypatch.setattr(triton, "_direct", lambda compiled, cluster: (lambda x: None, ()))
    check(fc.fuse(lambda x, gain: fc.l2_norm(x) * gain), randn(3, 40000), 2.0)
    assert (kernels[0].cluster > 1) == path.startswith("torch")


class Compiled:
    """Stands in for Triton's kernel, whose launcher takes other arguments than ours gives."""

    n_regs, function, packed_metadata = 32, 0, (4, 1, 0)
    metadata = types.SimpleNamespace(num_warps=4, shared=0, target=types.SimpleNamespace(backend="hip"))

    def run(self, only_one):
        pass

    def __getitem__(self, grid):
        return lambda *args, stream: (grid, args, stream)


def test_a_launcher_that_has_changed_gives_way_to_the_public_one(remove):
    launcher = triton.launcher(Compiled(), 4, [("x_ptr", "*fp32", 16)])
    assert not launcher.has_clusters and launcher.run(7, 1, 1, "stream", *launcher.leading, 64) == (
        (7, 1, 1),
        (64,),
        "stream",
    )


def test_a_gpu_that_cannot_run_a_cluster_gets_a_kernel_without(kernels, monkeypatch):
    """As a small MIG slice may."""
    target_of, load, refusals = driver.target_of, driver.load, []

    def refusing(kernel, target, device):
        if kernel.cluster > 1:
            refusals.append(kernel)
            raise driver.NoClustersError
        return load(kernel, target, device)

    monkeypatch.setattr(driver, "load", refusing)
    monkeypatch.setattr(driver, "target_of", lambda device: replace(target_of(device), cluster=1 if refusals else 8))
    check(fc.fuse(lambda x: fc.l2_norm(x)), randn(3, 40000))
    assert len(refusals) == 1 and kernels[0].cluster == 1


AT_EXIT = """
from fusechain.internals import triton

class Compiled:
    n_regs = 32
    def __getitem__(self, grid):
        self.itself = self
    def __del__(self):
        print("unloaded")

triton.launcher(Compiled(), 1, [])
"""


def test_a_kernel_is_not_unloaded_at_exit():
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", AT_EXIT], text=True) == ""
