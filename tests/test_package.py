"""The package as a whole: what it imports, and what it takes from PyTorch's and Triton's insides."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusechain as fc

SOURCE = Path(fc.__file__).parent
LAYERS = [
    "internals",
    "graph",
    "steps",
    "tracing",
    "kernel",
    "runtime",
    "ops",
    "nn",
    "patching",
    "tools",
    "bench",
    "cli",
    "__main__",
]

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
before = set(sys.modules)
import fusechain as fc
x = torch.tensor([[3.0, 4.0]], requires_grad=True)
y = fc.l2_norm(x, eps=0.0)
y[0, 0].backward()
assert y.allclose(torch.tensor([[0.6, 0.8]])) and x.grad.allclose(torch.tensor([[0.128, -0.096]]))
assert "tl.load" in fc.explain(fc.l2_norm, x).source
assert not {"torch._dynamo", "sympy", "torch.distributed.tensor"} & (set(sys.modules) - before)
"""


def test_it_runs_without_triton_and_imports_no_compiler():
    subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True)


MODULES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in sorted(SOURCE.rglob("*.py"))}


def imports(module):
    """The package's modules that one imports, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fusechain.")):
            parts = (node.module or "").split(".")
            source = ".".join(filter(None, [*module.split(".")[: -node.level], *parts] if node.level else parts[1:]))
            for alias in node.names:
                named = (f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", source, f"{source}.__init__")
                yield next(name.lstrip(".") for name in named if name.lstrip(".") in MODULES)


@pytest.mark.parametrize("module", [module for module in MODULES if module != "__init__"])
def test_each_package_imports_only_from_those_before_it(module):
    own = LAYERS.index(module.partition(".")[0])
    assert all(other == "__init__" or LAYERS.index(other.partition(".")[0]) <= own for other in imports(module))


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_a_type_checker_sees_a_fused_functions_parameters(tmp_path):
    api = pytest.importorskip("mypy.api")
    program = """
import torch, fusechain as fc
x = torch.ones(2, 8)
report: fc.Report = fc.patch(torch.nn.Linear(8, 8))
fc.l2_norm(x, eps=0.5, out=x)
fc.l2_norm(x, eps=0.5)
fc.l2_norm(x, eps="small")
"""
    (tmp_path / "user.py").write_text(program)
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    found, _, _ = api.run(
        [*options, "--cache-dir", str(SOURCE.parent.parent / ".mypy_cache"), str(tmp_path / "user.py")]
    )
    assert {line.split(":")[1] for line in found.splitlines() if ": error:" in line} == {"7"}


def test_tritons_launch_call_is_still_the_same():
    compiler = pytest.importorskip("triton.compiler.compiler")
    launch = " ".join(inspect.getsource(compiler.CompiledKernel.__getitem__).split())
    assert "self.run(grid[0], grid[1], grid[2], stream, self.function, self.packed_metadata, launch_metadata," in launch
    assert "launch_enter_hook, knobs.runtime.launch_exit_hook, *args)" in launch
    if pytest.importorskip("triton").__version__.startswith("3.6."):
        launcher = pytest.importorskip("triton.backends.nvidia.driver").CudaLauncher
        inner = (
            "stream, function, self.launch_cooperative_grid, self.launch_pdl, global_scratch, profile_scratch, *args)"
        )
        assert inner in " ".join(inspect.getsource(launcher.__call__).split())


def test_triton_still_launches_a_cluster_of_the_size_in_the_metadata():
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    (compiled,) = fc.explain(fc.l2_norm, torch.empty(2, 40000, device="meta")).compile()
    assert compiled.packed_metadata == (compiled.metadata.num_warps, 1, compiled.metadata.shared)
    launcher = inspect.getsource(driver) + Path(driver.__file__).with_suffix(".c").read_text()
    for words in ("&num_warps, &num_ctas, &shared_memory", "gridDimX = gridX * num_ctas", "clusterDim.x = num_ctas"):
        assert words in launcher
    assert "self.cuOccupancyMaxActiveClusters = " in launcher and '"Kii", &func, &shared, &clusterDim' in launcher


def test_operations_show_their_signatures():
    parameters = inspect.signature(fc.rms_norm).parameters
    assert list(parameters)[:3] == ["x", "weight", "bias"] and parameters["out"].kind == inspect.Parameter.KEYWORD_ONLY
    assert "rsqrt" in fc.rms_norm.__doc__
