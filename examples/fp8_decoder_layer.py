"""A Qwen3-style decoder layer with FP8 matrix products. Its row operations take five kernels."""

import torch
import torch.nn.functional as F

import fusechain as fc

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 256, 512, 4, 2, 64
FP8 = torch.float8_e4m3fn


def linear(x: fc.Quantized, weight: fc.Quantized) -> torch.Tensor:
    if x.values.is_cuda and torch.cuda.get_device_capability() >= (9, 0):
        return torch._scaled_mm(x.values, weight.values.T, x.scale, weight.scale.T, out_dtype=torch.bfloat16)
    return ((x.values.float() @ weight.values.float().T) * x.scale * weight.scale.T).bfloat16()


def split_heads(qkv):
    return qkv.unflatten(-1, (-1, HEAD_SIZE)).split([HEADS, KV_HEADS, KV_HEADS], -2)


def attention(q, k, v):
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def layer(x, residual, norms, matrices, cos, sin):
    """The layer's last add is left to the next layer's first kernel."""
    y, residual = fc.add_rms_norm(x, residual, norms["attention"], quant=FP8)
    q, k, v = split_heads(linear(y, matrices["qkv"]))
    fc.qk_norm_rope(q, k, norms["q"], norms["k"], cos, sin, out=(q, k))
    x = linear(fc.quantize(attention(q, k, v), FP8), matrices["out"])

    y, residual = fc.add_rms_norm(x, residual, norms["mlp"], quant=FP8)
    y = fc.swiglu(linear(y, matrices["gate_up"]), quant=FP8)
    return linear(y, matrices["down"]), residual


def plain_layer(h, norms, matrices, cos, sin):
    """The same layer in PyTorch, with nothing quantised."""

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], norms[name], eps=1e-6)

    def rotate(x):
        (a, b), c, s = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([a * c - b * s, a * s + b * c], -1).to(x.dtype)

    q, k, v = split_heads(F.linear(norm(h, "attention"), matrices["qkv"]))
    h = h + F.linear(attention(rotate(norm(q, "q")), rotate(norm(k, "k")), v), matrices["out"])
    gate, up = F.linear(norm(h, "mlp"), matrices["gate_up"]).chunk(2, -1)
    return h + F.linear(F.silu(gate) * up, matrices["down"])


def main(tokens=32):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def randn(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    widths = {"attention": WIDTH, "mlp": WIDTH, "q": HEAD_SIZE, "k": HEAD_SIZE}
    shapes = {
        "qkv": ((HEADS + 2 * KV_HEADS) * HEAD_SIZE, WIDTH),
        "out": (WIDTH, HEADS * HEAD_SIZE),
        "gate_up": (2 * HIDDEN, WIDTH),
        "down": (WIDTH, HIDDEN),
    }
    norms = {name: 1 + randn(width) / 8 for name, width in widths.items()}
    matrices = {name: randn(*shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    # A weight's rows are its output channels, so each of those gets a scale.
    quantized = {name: fc.quantize(matrix, FP8) for name, matrix in matrices.items()}
    x, residual, tables = randn(tokens, WIDTH), randn(tokens, WIDTH), fc.rope_tables(tokens, HEAD_SIZE, device=device)

    h = x + residual
    added = sum(layer(x, residual, norms, quantized, *tables)).float() - h
    expected = plain_layer(h, norms, matrices, *tables).float() - h
    error = (added - expected).norm() / expected.norm()
    print(f"On {device}, what the FP8 layer adds to the residual is within {error:.1%} of bf16 PyTorch.")
    # Rounding to e4m3 is off by 2.7% on average, and the four products have eight such operands.
    assert error < 0.1


if __name__ == "__main__":
    main()
