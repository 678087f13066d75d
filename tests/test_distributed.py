"""Two real processes on gloo. Their tensors are on the CPU, so their kernels run in Triton's interpreter."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import assert_agrees, tensors
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import fusechain as fc
from fusechain.kernel.launch import driver
from fusechain.runtime import chunks
from fusechain.tracing import logits


def compare(mesh, function, inputs, placements, expected_placement):
    """Each result and gradient equals that of the whole tensors. Returns the gradients."""
    whole = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    parts = [
        (x if placement is None else distribute_tensor(x, mesh, [placement])).requires_grad_(x.is_floating_point())
        for x, placement in zip(map(torch.clone, inputs), placements)
    ]
    ours, theirs = tensors(function(*parts)), tensors(function(*whole))
    assert [y.placements for y in ours] == [(expected_placement,)] * len(ours)
    assert_agrees([y.full_tensor() for y in ours], theirs)
    sum(y.full_tensor().sin().sum() for y in ours).backward()
    sum(y.sin().sum() for y in theirs).backward()
    for part, x in zip(parts, whole):
        if x.grad is not None:
            assert_agrees(part.grad.full_tensor() if isinstance(part.grad, DTensor) else part.grad, x.grad)
    return [part.grad for part in parts]


def dtensors(mesh):
    x, r, w, scale = torch.randn(4, 7, 32), torch.randn(4, 7, 32), torch.randn(32), torch.randn(4, 1, 32)
    for axis in (0, 1):  # Seven tokens divide unevenly.
        with torch.distributed.tensor.debug.CommDebugMode() as communication, torch.no_grad():
            fc.rms_norm(distribute_tensor(x, mesh, [Shard(axis)], src_data_rank=None), w)
        assert communication.get_total_counts() == 0
        found = compare(mesh, fc.add_rms_norm, [x, r, w], [Shard(axis), Shard(axis), Replicate()], Shard(axis))
        assert found[2].placements == (Partial(),)
        assert axis or found[0].placements == found[1].placements == (
            Shard(0),
        )  # PyTorch 2.11 gathers an uneven .grad.
        compare(mesh, fc.ada_layer_norm, [x, scale, w], [Shard(axis), Replicate(), None], Shard(axis))
        q, tables = x.view(4, 7, 4, 8), fc.rope_tables(7, 8)
        compare(mesh, fc.rope, [q, q, *tables], [Shard(axis + 1), Shard(axis + 1), None, None], Shard(axis + 1))
    for run in (fc.add_rms_norm, fc.add_rms_norm.__wrapped__):  # The gradient at `h` includes the path through `y`.
        y, h = run(*(distribute_tensor(each, mesh, [Shard(0)]).requires_grad_() for each in (x, r)))
        found = [torch.autograd.grad(y.to_local().sin().sum() + h.to_local().sum(), h)[0].to_local(), found[0]]
    assert_agrees(*found)
    q, k, head_weight = x.view(4, 7, 4, 8), r.view(4, 7, 4, 8), torch.randn(8)
    compare(mesh, fc.qk_norm_rope, [q, k, head_weight, head_weight, *tables], [Shard(2), *[None] * 5], Replicate())
    flat = fc.fuse(lambda x: fc.swiglu(x.view(-1, 32)))
    compare(mesh, flat, [x], [Shard(0)], Shard(0))
    # These need other ranks' rows, or their number, and so gather them.
    compare(mesh, flat, [x], [Shard(1)], Replicate())
    compare(mesh, fc.fuse(lambda x: x / x.shape[0]), [x], [Shard(0)], Replicate())
    loss = [x, torch.randn(9, 32), torch.randint(9, (4, 7))]
    compare(mesh, fc.linear_cross_entropy, loss, [Shard(0), Replicate(), Shard(0)], Replicate())
    compare(mesh, fc.linear_log_probs, loss, [Shard(0), Replicate(), Shard(0)], Shard(0))
    compare(
        mesh, lambda x, w: fc.rms_norm(x, w, segments=(9, 19)), [x, torch.randn(2, 32)], [Shard(0), None], Replicate()
    )

    with torch.no_grad():
        part = distribute_tensor(x, mesh, [Shard(0)])
        quantized = fc.rms_norm(part, quant=torch.int8)
        assert_agrees(quantized.dequantize().full_tensor(), fc.rms_norm(x, quant=torch.int8).dequantize())
        compiled = torch.compile(lambda x: fc.l2_norm(x), backend="aot_eager", fullgraph=True)
        assert_agrees(compiled(part).full_tensor(), fc.l2_norm(x))
        assert_agrees(fc.l2_norm(DTensor.from_local(x, mesh, [Partial()])).full_tensor(), fc.l2_norm(2 * x))
        assert fc.l2_norm(part, out=part) is part
        assert_agrees(part.full_tensor(), fc.l2_norm(x))
    with pytest.raises(fc.UnsupportedError, match="x is sharded on its last axis"):
        fc.rms_norm(distribute_tensor(x, mesh, [Shard(2)]))


def check_parts(mesh, function, shapes, axis, expected):
    """Without gradients, each rank holds its own part of each result. Operands that are all divided stay put."""
    inputs = [torch.randn(shape) for shape in shapes]
    parts = [distribute_tensor(x, mesh, [Shard(axis)], src_data_rank=None) if x.ndim > 1 else x for x in inputs]
    with torch.distributed.tensor.debug.CommDebugMode() as communication:
        ours = tensors(function(*parts))
    assert [y.placements[0] for y in ours] == expected
    assert (
        Replicate() in expected
        or any(x.shape[axis] == 1 for x in inputs if x.ndim > 1)
        or communication.get_total_counts() == 0
    )
    with fc.unfused():
        theirs = [
            distribute_tensor(y, mesh, [p], src_data_rank=None) for y, p in zip(tensors(function(*inputs)), expected)
        ]
    assert [y.shape for y in ours] == [y.shape for y in theirs]
    assert_agrees([y.to_local() for y in ours], [y.to_local() for y in theirs])


def uses_of_sizes(mesh):
    whole, rows, heads, tables = [Replicate()], [Shard(0)], [Shard(2)], fc.rope_tables(3, 8)
    branch = fc.fuse(lambda x: x * 2 if x.shape[0] > 2 else x * 3)
    for count, expected in ((8, rows), (4, whole), (5, whole), (6, rows)):  # One plan serves them all.
        check_parts(mesh, branch, [(count, 8)], 0, expected)
    check_parts(mesh, fc.fuse(lambda x: x.unflatten(0, (2, -1)) * 2), [(8, 8)], 0, whole)
    fours = fc.fuse(lambda x: x.unflatten(0, (-1, 4)) * 2)
    check_parts(mesh, fours, [(8, 8)], 0, rows)
    check_parts(mesh, fours, [(12, 8)], 0, whole)
    check_parts(mesh, fc.fuse(lambda x: x.squeeze() * 2), [(3, 2, 8)], 0, whole)
    view = fc.fuse(lambda x, shape: x.view(shape) * 2)
    check_parts(mesh, lambda x: view(x, (4, 3, 2, 4)), [(4, 3, 8)], 0, whole)
    check_parts(mesh, fc.fuse(lambda x: (x * 2, torch.ones_like(x))), [(4, 8)], 0, rows * 2)
    check_parts(mesh, fc.fuse(lambda x, w: (x * 2, w.expand_as(x) * 2)), [(4, 8), (8,)], 0, rows * 2)
    check_parts(mesh, fc.ada_rms_norm, [(4, 6, 8), (4, 1, 8), (8,)], 1, [Shard(1)])
    for count, expected in ((1, heads + whole), (2, heads * 2)):
        check_parts(mesh, lambda q, k: fc.rope(q, k, *tables), [(2, 3, 4, 8), (2, 3, count, 8)], 2, expected)
    runs = fc.fuse(lambda x, lengths: torch.cat([run * (n + 2) for n, run in enumerate(x.split(lengths))]))
    check_parts(mesh, lambda x: runs(x, [3, 5]), [(8, 8)], 0, whole)
    by_heads = fc.fuse(lambda q, cos, sin: fc.rope(q, None, cos, sin)[0] / q.shape[2])
    check_parts(mesh, lambda q: by_heads(q, *tables), [(2, 3, 4, 8)], 2, whole)


def data_parallel(mesh, layers, is_patched):
    model = torch.nn.Sequential(*layers)
    x, ddp, fsdp = torch.randn(2, 5, 16), copy.deepcopy(model), copy.deepcopy(model)
    reports = [fc.patch(each) for each in (ddp, fsdp) if is_patched]
    fully_shard(fsdp[1], mesh=mesh)
    for wrapped in (torch.nn.parallel.DistributedDataParallel(ddp), fully_shard(fsdp, mesh=mesh)):
        wrapped(x[dist.get_rank()]).sin().mean().backward()
    model(x).sin().mean().backward()
    expected = [parameter.grad for parameter in model.parameters()]
    assert_agrees([parameter.grad for parameter in ddp.parameters()], expected)
    assert_agrees([parameter.grad.full_tensor() for parameter in fsdp.parameters()], expected)
    assert all(report.fused.total() == 2 for report in reports), reports


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.linear(x))


def language_model_without_logits(mesh):
    """Tied weights, with the loss in chunks."""
    from models import language_model

    logits.LEAST_OUTPUTS, chunks.FEW_ROWS = 96, 2
    model = language_model("llama", torch.float32, num_hidden_layers=1, tie_word_embeddings=True)
    ids, ddp, fsdp = torch.randint(96, (2, 2, 4)), copy.deepcopy(model), copy.deepcopy(model)
    reports = [fc.patch(each, logits=False) for each in (ddp, fsdp)]
    fully_shard(fsdp.model.layers[0], mesh=mesh)
    for wrapped in (torch.nn.parallel.DistributedDataParallel(ddp), fully_shard(fsdp, mesh=mesh)):
        output = wrapped(ids[dist.get_rank()], labels=ids[dist.get_rank()], use_cache=False)
        assert output.logits is None
        output.loss.backward()
    model(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
    expected = [parameter.grad for parameter in model.parameters()]
    assert_agrees([parameter.grad for parameter in ddp.parameters()], expected)
    assert_agrees([parameter.grad.full_tensor() for parameter in fsdp.parameters()], expected)
    assert all(any(entry.where == "the loss" for entry in report.fused) for report in reports), reports


def work(rank, store):
    import interpreter
    import torch.distributed.tensor.debug

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, kernels = init_device_mesh("cpu", (2,)), interpreter.Interpreter()
    for with_kernels in (False, True):
        if with_kernels:
            kernels.install(pytest.MonkeyPatch())
        assert (driver.target_of(torch.device("cpu")) is not None) == with_kernels
        torch.manual_seed(0)
        dtensors(mesh)
        uses_of_sizes(mesh)
        data_parallel(mesh, [torch.nn.Linear(16, 64), fc.nn.RMSNorm(64), fc.nn.SwiGLU(), fc.nn.LayerNorm(32)], False)
        data_parallel(mesh, [Block(), Block()], True)
    language_model_without_logits(mesh)
    assert len(kernels.loaded) > 10
    dist.destroy_process_group()


def test_dtensors_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytest.importorskip("triton")
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
