"""A video diffusion transformer's block, with adaptive norms and 3D RoPE. Its row operations take five kernels."""

import torch
import torch.nn.functional as F

import fusechain as fc

WIDTH, HEADS, AXIS_COLUMNS = 256, 4, (16, 24, 24)


@fc.fuse
def modulate(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


@fc.fuse
def add_and_modulate(x, update, gate, scale, shift):
    x = x + gate * update
    return modulate(x, scale, shift), x


@fc.fuse
def norm_and_rotate(q, k, q_weight, k_weight, tables):
    """The norms run across all heads, and RoPE within each."""
    q, k = (fc.rms_norm(x, weight).unflatten(-1, (HEADS, -1)) for x, weight in [(q, q_weight), (k, k_weight)])
    return fc.rope_3d(q, k, tables)


@fc.fuse
def add(x, update, gate):
    return x + gate * update


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = torch.nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.q_weight, self.k_weight = (torch.nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, time, tables):
        """`x` is [batch, frames, height, width, WIDTH], and `time` is [batch, WIDTH]."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time)[:, None, None, None].chunk(6, -1)
        q, k, v = self.qkv(modulate(x, scale, shift)).chunk(3, -1)
        q, k = norm_and_rotate(q, k, self.q_weight, self.k_weight, tables)
        q, k, v = (t.flatten(1, 3).transpose(1, 2) for t in (q, k, v.unflatten(-1, (HEADS, -1))))
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)

        y, x = add_and_modulate(x, self.out(attended), gate, mlp_scale, mlp_shift)
        y = fc.bias_gelu(F.linear(y, self.up.weight), self.up.bias, approximate="tanh")
        return add(x, self.down(y), mlp_gate)


def main(batch=2, grid=(2, 3, 4)):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block().to(device, torch.bfloat16)
    x, target, time = (torch.randn(batch, *shape, WIDTH).to(device, torch.bfloat16) for shape in [grid, grid, ()])
    tables = [fc.rope_tables(length, columns, device=device) for length, columns in zip(grid, AXIS_COLUMNS)]

    def step():
        y = block(x, time, tables)
        return [y, *torch.autograd.grad(F.mse_loss(y, target), list(block.parameters()))]

    ours = step()
    with fc.unfused():
        plain = step()
    output, *gradients = (((a - b).norm() / b.norm()).item() for a, b in zip(ours, plain))
    print(f"On {device}, the output is within {output:.2%} of plain PyTorch, and each gradient {max(gradients):.2%}.")
    # The backward keeps in fp32 what PyTorch rounds to bf16, by up to 0.4% at each step.
    assert output < 0.004 and max(gradients) < 0.03

    kernel = fc.explain(norm_and_rotate, x, x.clone(), block.q_weight, block.k_weight, tables)
    print(f"With kernels, QK-norm and RoPE take {kernel.launches} launch in place of {kernel.eager_launches}.")


if __name__ == "__main__":
    main()
