import copy
import pickle

import pytest
import torch
from support import BF16, DEVICE, FP32, assert_agrees, assert_same, needs_gpu, randn, refused, rms

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False}),
    ],
)
@pytest.mark.parametrize("shape", [24, (5, 24)])
def test_twins_load_each_others_state_and_agree(name, options, shape, kernels):
    twin, ours = (getattr(package, name)(shape, device=DEVICE, **options) for package in (torch.nn, fc.nn))
    for parameter in twin.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(twin.state_dict())
    x, r = (randn(3, 5, 24, dtype=FP32).requires_grad_() for _ in range(2))
    assert_agrees(pickle.loads(pickle.dumps(ours))(x), twin(x))
    assert_agrees(ours(x, r), (twin(x + r), x + r))
    assert len(kernels) == 2
    assert_agrees(*(torch.autograd.grad(module(x), [x, *module.parameters()], r) for module in (ours, twin)))
    refused(ValueError, "must end in the module's", ours, x.detach()[..., :8])


def test_magihumans_norm():
    module, x, weight = fc.nn.MultiModalRMSNorm(64, 3, device=DEVICE, dtype=BF16), randn(9, 64), randn(3 * 64)
    module.load_state_dict({"weight": weight})
    runs = zip(rms(x.float()).split([4, 0, 5]), weight.chunk(3))
    assert_agrees(module(x, [4, 0, 5]), torch.cat([run * (part + 1) for run, part in runs]).to(BF16))
    assert_same(fc.nn.MultiModalRMSNorm(64, device=DEVICE)(x), fc.rms_norm(x))
    refused(ValueError, "segments is missing", module, x)


def test_modules_pass_their_options_on():
    x = randn(5, 64)
    assert_same(copy.deepcopy(fc.nn.SwiGLU(limit=1.0))(x), fc.swiglu(x, limit=1.0))
    assert_same(fc.nn.GeGLU(approximate="tanh")(x, -x), fc.geglu(x, -x, approximate="tanh"))
    assert_same(fc.nn.L2Norm(eps=0.5)(x), fc.l2_norm(x, eps=0.5))
    assert_same(fc.nn.GatedRMSNorm(64, group_size=16, device=DEVICE)(x, -x), fc.gated_rms_norm(x, -x, group_size=16))


class Transformer(torch.nn.Module):
    def __init__(self, width=128, heads=4, vocabulary=64):
        super().__init__()
        linear = torch.nn.Linear
        self.heads, self.embedding, self.head = heads, torch.nn.Embedding(vocabulary, width), linear(width, vocabulary)
        self.norms = torch.nn.ModuleList(fc.nn.RMSNorm(width) for _ in range(5))
        self.qk_weights = torch.nn.Parameter(torch.ones(2, 2, width // heads))
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (2 * width, width)]
        self.layers = torch.nn.ModuleList(torch.nn.ModuleList(linear(*shape) for shape in shapes) for _ in range(2))

    def forward(self, tokens):
        h = self.embedding(tokens)
        y, tables = self.norms[0](h), fc.rope_tables(tokens.shape[1], h.shape[-1] // self.heads, device=h.device)
        for n, (qkv, project, up, down) in enumerate(self.layers):
            q, k, v = qkv(y).unflatten(-1, (3, self.heads, -1)).unbind(2)
            q, k = fc.qk_norm_rope(q, k, *self.qk_weights[n], *tables)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
            )
            y, h = self.norms[2 * n + 1](project(mixed.transpose(1, 2).flatten(2)), h)
            y, h = self.norms[2 * n + 2](down(fc.swiglu(up(y))), h)
        return self.head(y)


@needs_gpu
def test_a_small_transformer_follows_its_eager_twin(kernels):
    def losses(model):
        optimizer, generator, found = torch.optim.AdamW(model.parameters(), 1e-3), torch.Generator().manual_seed(0), []
        for _ in range(300):
            # Noisy counting: a token is the one before it plus 1, 2 or 3, so the least loss is log 3.
            tokens = (torch.randint(1, 4, (16, 65), generator=generator).cumsum(1) % 64).to(DEVICE)
            with torch.autocast("cuda", BF16):
                loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.detach())
        return torch.stack(found)

    model = Transformer().to(DEVICE)
    ours = losses(copy.deepcopy(model))
    assert len(kernels) > 300 * 18
    with fc.unfused():
        theirs = losses(model)
    assert ours[0] > 4 and ours[-1] < 1.2 and (ours - theirs).abs().max() < 0.01


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("dtype", [FP32, torch.float64])
def test_twins_agree_on_one_row_and_in_float64(name, dtype):
    twin, ours = (getattr(package, name)((3, 8), device=DEVICE, dtype=dtype) for package in (torch.nn, fc.nn))
    x, r = randn(2, 3, 8, dtype=dtype)
    assert_agrees([ours(x), *ours(x, r)], [twin(x), twin(x + r), x + r])
