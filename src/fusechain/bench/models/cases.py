"""The models, the step that each takes, and the ways to speed one up."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fusechain as fc

from ..case import COMPILE, EAGER, LIGER, OURS, Size, allow_recompiles
from ..inputs import Draw
from ..peers import load
from ..record import ModelRow

Constructor = Callable[[], nn.Module]
Step = Callable[[], Sequence[Tensor]]
DECODE, DIFFUSION, GENERATE, LOSS, TRAINING = "decode", "diffusion", "generate", "loss", "training"
DECODER = "decoder"  # Of a VAE.
STALLS = "stalls"
PRODUCTS = "products"  # A contender that does only the matrix products, as a floor for the others.
HEAD_SIZE, VOCABULARY = 128, 1024


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    mlp: int

    def shrunk(self) -> Shape:
        return Shape(2, 2, 256)


@dataclass(frozen=True)
class ModelCase:
    job: str
    kind: str
    model: Callable[[Shape], Constructor]
    shape: Shape
    step: Callable[..., Step]  # Called with the model, a Draw and the numbers of the size.
    size: Size
    checked: Callable[..., Step] | None = None  # The step whose results are compared, if not the one that is timed.
    weight_bytes: int = 0
    gigabytes: float = 2  # Of the GPU's memory, that each contender holds.
    is_heavy: bool = False  # A step needs so much more that only one such may run at a time.
    quantization: str = ""  # The name of torchao's config, which is applied by row.
    ways: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # Those that `speed_up` doesn't know.

    @property
    def name(self) -> str:
        suite = self.kind if self.kind in (GENERATE, STALLS) else "models"
        return f"{suite}/{self.job}/{'x'.join(map(str, self.size))}"

    @property
    def package(self) -> str:
        return "diffusers" if self.kind in (DIFFUSION, DECODER) else "transformers"

    def row(self) -> ModelRow:
        needed = [self.package, *["torchao"] * bool(self.quantization)]
        skipped = next((f"{package} is not installed" for package in needed if not find_spec(package)), "")
        return ModelRow(self.name, self.kind, skipped, tokens=self.size[-1], weight_bytes=self.weight_bytes)

    def shrunk(self) -> ModelCase:
        size, quantization = tuple(min(n, 4) for n in self.size), self.quantization and "Float8WeightOnlyConfig"
        return replace(
            self, shape=self.shape.shrunk(), size=size, quantization=quantization
        )  # Dynamic FP8 needs a GPU.

    def in_fp8(self, job: str) -> ModelCase:
        return replace(
            self, job=job, weight_bytes=self.weight_bytes // 2, quantization="Float8DynamicActivationFloat8WeightConfig"
        )

    def contenders(self, rivals: Container[str]) -> list[str]:
        others = (COMPILE, EAGER) if self.package == "diffusers" or self.model is umt5 else (COMPILE, LIGER, EAGER)
        return [OURS, *(name for name in others if name in rivals)] + [PRODUCTS] * (PRODUCTS in self.ways)

    def build(self, device: str) -> tuple[nn.Module, Step, Step]:
        """The model and its `steps`. As after `from_pretrained`, only parameters are in bf16."""
        torch.manual_seed(0)
        draw, usual = Draw(device, torch.bfloat16), torch.get_default_dtype()
        construct = self.model(self.shape)
        torch.set_default_dtype(draw.dtype)
        try:
            with torch.device(device):
                model = construct().train(self.kind in (LOSS, TRAINING))
        finally:
            torch.set_default_dtype(usual)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Ones and zeros would hide a contender that leaves them out.
                parameter.data += draw.near(0, len(parameter)) / 2
        if self.quantization:
            config = load(f"torchao.quantization.{self.quantization}")
            load("torchao.quantization.quantize_")(model, config(granularity=load("torchao.quantization.PerRow")()))
        return model, *self.steps(model, draw)

    def steps(self, model: nn.Module, draw: Draw) -> tuple[Step, Step]:
        """The one that is timed, and the one that is checked."""
        step = torch.set_grad_enabled(model.training)(self.step(model, draw, *self.size))
        return step, self.checked(model, draw, *self.size) if self.checked else step


def speed_up(contender: str, case: ModelCase) -> Callable[[Any], Any]:
    """The function that changes a model in place. Liger's also changes transformers, for the rest of the process."""
    if contender in case.ways:
        return case.ways[contender]
    if contender == LIGER:
        patch = load(
            f"liger_kernel.transformers.apply_liger_kernel_to_{getattr(case.shape, 'family', 'qwen3').lower()}"
        )
        return lambda model: patch(cross_entropy=False, fused_linear_cross_entropy=False, model=model)
    if contender == COMPILE and case.kind == GENERATE:  # transformers then compiles the step, with CUDA graphs.
        static = {"cache_implementation": "static", "compile_config": load("transformers.CompileConfig")(dynamic=False)}
        return lambda model: model.generation_config.update(**static)
    return fc.patch if contender == OURS else compile_blocks if contender == COMPILE else lambda _: None


def compile_blocks(model: nn.Module) -> None:
    # With a cache, each layer compiles anew for its index.
    allow_recompiles()
    for blocks in getattr(model, "encoder", model).children():
        if isinstance(blocks, nn.ModuleList):
            for block in blocks:
                block.compile(dynamic=False)


def qwen3(shape: Shape) -> Constructor:
    """The decoder alone: a head and a loss would swamp the row operations."""
    config = load("transformers.Qwen3Config")(
        vocab_size=VOCABULARY,
        hidden_size=shape.heads * HEAD_SIZE,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads // 2,
        head_dim=HEAD_SIZE,
        attn_implementation="sdpa",
    )
    return partial(load("transformers.Qwen3Model"), config)


def forward(model: nn.Module, draw: Draw, samples: int, tokens: int, cache: Any = None) -> Step:
    ids = torch.randint(VOCABULARY, (samples, tokens), device=draw.device)
    options = {} if cache is None else {"past_key_values": cache}
    return lambda: [model(ids, use_cache=bool(options), **options).last_hidden_state]


def forward_with_cache(model: Any, draw: Draw, samples: int, tokens: int, cached: int) -> Step:
    cache = load("transformers.DynamicCache")(config=model.config)
    shape = samples, model.config.num_key_value_heads, cached, HEAD_SIZE
    past = [cache.update(draw(*shape), draw(*shape), index) for index in range(len(model.layers))]
    decode = forward(model, draw, samples, tokens, cache)

    def step() -> Sequence[Tensor]:
        # `crop` would leave strided views, which no step of a real generation sees.
        for layer, (keys, values) in zip(cache.layers, past):
            layer.keys, layer.values = keys, values
        return decode()

    return step


def wan(shape: Shape) -> Constructor:
    model = load("diffusers.WanTransformer3DModel")
    return partial(model, num_layers=shape.layers, num_attention_heads=shape.heads, ffn_dim=shape.mlp)


def wan_step(model: nn.Module, draw: Draw, frames: int, height: int, width: int, text: int) -> Step:
    video, prompt = draw(1, 16, frames, 2 * height, 2 * width), draw(1, text, 4096)
    return partial(model, video, draw.scalar(500.0), prompt, return_dict=False)


def flux(shape: Shape) -> Constructor:
    model, single = load("diffusers.FluxTransformer2DModel"), 2 * shape.layers // 3
    return partial(model, num_layers=shape.layers - single, num_single_layers=single, num_attention_heads=shape.heads)


def flux_step(model: nn.Module, draw: Draw, height: int, width: int, text: int) -> Step:
    places = torch.cartesian_prod(*(torch.arange(n, device=draw.device) for n in (1, height, width))).to(draw.dtype)
    inputs = draw(1, height * width, 64), draw(1, text, 4096), draw(1, 768), draw.scalar(0.5)
    return partial(model, *inputs, img_ids=places, txt_ids=places.new_zeros(text, 3), return_dict=False)


def ltx2(shape: Shape) -> Constructor:
    widths = {"cross_attention_dim": shape.heads * HEAD_SIZE, "audio_cross_attention_dim": shape.heads * HEAD_SIZE // 2}
    heads = {"num_attention_heads": shape.heads, "audio_num_attention_heads": shape.heads}
    model = load("diffusers.LTX2VideoTransformer3DModel")
    return partial(model, num_layers=shape.layers, rope_type="split", **widths, **heads)


def ltx2_step(model: nn.Module, draw: Draw, frames: int, height: int, width: int, text: int) -> Step:
    sounds = 8 * frames
    inputs = draw(1, frames * height * width, 128), draw(1, sounds, 128), draw(1, text, 3840), draw(1, text, 3840)
    sizes = {"num_frames": frames, "height": height, "width": width, "audio_num_frames": sounds}
    timestep = draw.scalar(500.0).reshape(1)
    return lambda: model(*inputs, timestep, **sizes, return_dict=False)[:1]


def hunyuan_video(shape: Shape) -> Constructor:
    """Its residual stream is transposed in the blocks that have two."""
    layers = {"num_layers": shape.layers // 2, "num_single_layers": shape.layers // 2, "num_refiner_layers": 1}
    return partial(load("diffusers.HunyuanVideoTransformer3DModel"), num_attention_heads=shape.heads, **layers)


def hunyuan_step(model: nn.Module, draw: Draw, frames: int, height: int, width: int, text: int) -> Step:
    video, mask = draw(1, 16, frames, 2 * height, 2 * width), torch.ones(1, text, device=draw.device)
    inputs = video, draw.scalar(500.0), draw(1, text, 4096), mask, draw(1, 768), draw.scalar(6000.0).to(draw.dtype)
    return partial(model, *inputs, return_dict=False)


def umt5(shape: Shape) -> Constructor:
    """The text encoder of Wan's pipelines."""
    sizes = {"d_model": shape.heads * 64, "d_kv": 64, "d_ff": shape.mlp, "num_heads": shape.heads}
    config = load("transformers.UMT5Config")(vocab_size=VOCABULARY, num_layers=shape.layers, **sizes)
    return partial(load("transformers.UMT5EncoderModel"), config)


def encode(model: nn.Module, draw: Draw, samples: int, tokens: int) -> Step:
    """The prompts fill half their length."""
    ids = torch.randint(VOCABULARY, (samples, tokens), device=draw.device)
    mask = (torch.arange(tokens, device=draw.device) < tokens // 2).long().expand(samples, -1)
    return lambda: [model(ids, mask).last_hidden_state]


QWEN3 = Shape(layers=8, heads=16, mlp=6144)
# Sizes are samples x tokens (x cached tokens), or the axes of the image's tokens x text tokens.
CASES = [
    ModelCase("qwen3_prefill", "prefill", qwen3, QWEN3, forward, (4, 2048)),
    ModelCase("qwen3_decode", DECODE, qwen3, QWEN3, forward, (4, 1)),
    ModelCase("qwen3_decode_cache", DECODE, qwen3, QWEN3, forward_with_cache, (4, 1, 384)),
    ModelCase("wan", DIFFUSION, wan, Shape(layers=4, heads=12, mlp=8960), wan_step, (5, 30, 52, 512)),
    ModelCase("flux", DIFFUSION, flux, Shape(layers=6, heads=24, mlp=12288), flux_step, (64, 64, 512)),
    ModelCase("ltx2", DIFFUSION, ltx2, Shape(layers=2, heads=32, mlp=0), ltx2_step, (8, 16, 24, 256), gigabytes=4),
    ModelCase("hunyuan_video", DIFFUSION, hunyuan_video, Shape(4, 24, 0), hunyuan_step, (5, 30, 52, 256), gigabytes=5),
    ModelCase("umt5", "prefill", umt5, Shape(layers=4, heads=64, mlp=10240), encode, (2, 512), gigabytes=3),
]
CASES += [case.in_fp8(f"fp8_{case.job.partition('_')[0]}") for case in CASES if case.job in ("qwen3_prefill", "flux")]
