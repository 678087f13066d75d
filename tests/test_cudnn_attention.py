"""cuDNN's attention stays right beside fused chains, whatever strides they give its gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, eager, needs_gpu, randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


class Attention(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.qkv, self.norm, self.out, self.after = nn.Linear(256, 768), nn.RMSNorm(64), nn.Linear(256, 256), after

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, 64)).transpose(1, 2).contiguous() for part in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        return x + self.out(self.after(self, y, x))


AFTER_ATTENTION = {
    "a norm for each head": lambda self, y, x: (self.norm(y) * 0.8).flatten(2),
    "a cat, whose gradient has gaps": lambda self, y, x: (torch.cat([y.flatten(2), x.tanh()], -1) * 2)[..., 128:384],
    "a norm over all heads": lambda self, y, x: F.layer_norm(y, (4, 64)).flatten(2).tanh(),
}


@needs_gpu
@pytest.mark.parametrize("name", AFTER_ATTENTION)
@pytest.mark.parametrize("how", ["whole", "one block", "hooked", "patched first"])
def test_cudnns_attention_is_right_beside_eager_steps(kernels, name, how):
    length = (
        128 + 8 * ["whole", "one block", "hooked", "patched first"].index(how) + 32 * list(AFTER_ATTENTION).index(name)
    )
    model = nn.Sequential(*(Attention(AFTER_ATTENTION[name]) for _ in range(2))).to(DEVICE, BF16)
    x, weights = randn(2, length, 256), randn(2, length, 256)

    def step(model):
        model.zero_grad()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if x.dtype == next(model.parameters()).dtype else SDPBackend.MATH):
            y = model(x.to(next(model.parameters()).dtype))
        y.backward(weights.to(y.dtype))
        return [block.qkv.weight.grad.float() for block in model]

    exact, found = step(copy.deepcopy(model).float()), [] if how == "patched first" else [step(model)]
    if how == "hooked":
        model[0].norm.register_forward_hook(lambda *unused: None)
    fc.patch(model[1] if how == "one block" else model)
    found += [step(model), eager(step, model), step(model)]
    assert any("backward" in kernel.name for kernel in kernels)
    for gradients in found:
        assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(gradients, exact))


def test_cudnns_attention_still_compiles_with_open_sizes():
    def attend(q):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[0]

    q = torch.empty(2, 4, 32, 64, device="meta", dtype=BF16, requires_grad=True)
    assert torch.compile(attend, backend="aot_eager", dynamic=True)(q).shape == q.shape
