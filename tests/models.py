"""Real model classes with small configs and random weights, each with a function that makes its inputs."""

import diffusers
import torch
import torch.nn.functional as F
import transformers
from support import BF16, DEVICE, FP32, randn
from torch import nn

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2}
LANGUAGE = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma3_text": {**DECODER, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_next": {
        **DECODER,
        **EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {**DECODER, **EXPERTS, "num_local_experts": 4, "sliding_window": 4},
    "gpt2": {**SIZES, "bos_token_id": 1, "eos_token_id": 2},
    "bert": {**SIZES, "intermediate_size": 128},
}


def ready(model, dtype):
    """Norms' weights start at 0 or 1, which would hide a weight that is dropped."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.to(DEVICE).eval()


def language_model(kind, dtype=BF16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **LANGUAGE.get(kind, {}) | changes)
    head = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    return ready(head.from_config(config), dtype)


def tokens(batch=2, length=5, dtype=None):
    return {"input_ids": torch.randint(3, 96, (batch, length)).to(DEVICE)}


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=24, num_layers=2, **sizes)


def wan_inputs(batch=2, length=3, dtype=BF16):
    video, text = randn(batch, 4, length, 4, 2, dtype=dtype), randn(batch, 5, 32, dtype=dtype)
    return {"hidden_states": video, "timestep": torch.arange(batch, device=DEVICE), "encoder_hidden_states": text}


JOINT = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 4, 8)}


def flux():
    sizes = {"in_channels": 8, "pooled_projection_dim": 16}
    return diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes, **JOINT)


def joint_inputs(batch, length, channels, dtype):
    return {
        "hidden_states": randn(batch, 2 * length, channels, dtype=dtype),
        "encoder_hidden_states": randn(batch, 5, 32, dtype=dtype),
        "timestep": torch.rand(batch).to(DEVICE, dtype),
    }


def flux_inputs(batch=2, length=3, dtype=BF16):
    ids = {"img_ids": torch.randint(9, (2 * length, 3)).to(DEVICE), "txt_ids": torch.zeros(5, 3, device=DEVICE)}
    return joint_inputs(batch, length, 8, dtype) | ids | {"pooled_projections": randn(batch, 16, dtype=dtype)}


def qwen_image():
    return diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, num_layers=2, **JOINT)


def qwen_image_inputs(batch=2, length=3, dtype=BF16):
    return joint_inputs(batch, length, 16, dtype) | {"img_shapes": [(1, length, 2)] * batch}


def ltx():
    sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 48, "caption_channels": 32}
    return diffusers.LTXVideoTransformer3DModel(num_attention_heads=3, attention_head_dim=16, num_layers=2, **sizes)


def ltx_inputs(batch=2, length=3, dtype=BF16):
    video = {"num_frames": length, "height": 2, "width": 1, "rope_interpolation_scale": (1, 1, 1)}
    return joint_inputs(batch, length, 8, dtype) | video | {"encoder_attention_mask": None}


class Modalities:
    """Consecutive runs of rows, as MagiHuman has for video, audio and text."""

    def __init__(self, lengths):
        self.lengths = lengths

    def split(self, x):
        return list(torch.split(x, self.lengths, dim=0))


class ModalNorm(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.weight, self.count = nn.Parameter(torch.zeros(count * width)), count

    def forward(self, x, modalities):
        row = x.float()
        row = row * torch.rsqrt(torch.mean(row**2, dim=-1, keepdim=True) + 1e-6)
        runs, weights = modalities.split(row), self.weight.chunk(self.count)
        return torch.cat([run * (weight + 1) for run, weight in zip(runs, weights)]).to(x.dtype)


class ModalBlock(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm, self.up, self.down = ModalNorm(width, 3), nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x, modalities):
        gate, up = self.up(self.norm(x, modalities)).chunk(2, -1)
        return (x + self.down(F.silu(gate) * up),)


def modal_inputs(batch=2, length=3, dtype=BF16):
    lengths = [4 * length, batch, length + 2]
    return {"x": randn(sum(lengths), 64, dtype=dtype), "modalities": Modalities(lengths)}


OTHERS = {
    "wan": (wan, wan_inputs),
    "flux": (flux, flux_inputs),
    "qwen_image": (qwen_image, qwen_image_inputs),
    "ltx": (ltx, ltx_inputs),
    "magi": (ModalBlock, modal_inputs),
}


def build(kind, dtype=BF16):
    if kind not in OTHERS:
        return language_model(kind, dtype), tokens
    torch.manual_seed(0)
    return ready(OTHERS[kind][0](), dtype), OTHERS[kind][1]


class Block(nn.Module):
    """Runs `body(self, x)`, with these layers at hand."""

    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.norm = body, nn.Linear(32, 32), nn.LayerNorm(32)
        self.to(DEVICE)

    def forward(self, x):
        return self.body(self, x)


def residual(self, x):
    return self.norm(x + self.linear(x))


def rows(*shape):
    return randn(*(shape or (2, 5)), 32, dtype=FP32)
