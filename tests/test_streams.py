"""Kernels run on the operands' device and the current stream, in order."""

import pytest
import torch
from support import DEVICE, assert_same, check, needs_gpu, randn
from test_numerics import runs_a_kernel  # noqa: F401

import fusechain as fc


def test_operands_on_two_devices():
    x = randn(3, 64)
    fc.rms_norm(x, x[0])
    with pytest.raises(ValueError, match="move them to one device"):
        fc.rms_norm(x, x[0].to("meta" if DEVICE == "cpu" else "cpu"))


@needs_gpu
def test_a_side_stream():
    x, stream = randn(64, 4096), torch.cuda.Stream()
    expected = fc.l2_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        result = fc.l2_norm(late.copy_(x))
    stream.synchronize()
    assert_same(result, expected)


@needs_gpu
def test_each_kernel_waits_for_the_one_before():
    x, step = torch.zeros(4096, 1024, device=DEVICE), fc.fuse(lambda x: (x + 1).contiguous())
    for _ in range(200):
        x = step(x.view(1024, 4096).T).view(4096, 1024)
    assert (x == 200).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    check(fc.l2_norm, randn(3, 64).to("cuda:1"))
    assert torch.cuda.current_device() == 0
