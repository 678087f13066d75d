"""Convolutional models under `fc.patch`: channels-last within, and as before to all that can see them."""

import contextlib
import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import ready
from support import BF16, DEVICE, FP32, assert_accurate, assert_agrees, eager, randn, tensors
from test_patch import close
from torch import nn

import fusechain as fc
from fusechain.graph.tree import map_leaves
from fusechain.patching import convolutions

pytestmark = pytest.mark.usefixtures("kernels")


def autoencoder_kl():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), layers_per_block=0, norm_num_groups=4, **blocks)


def wan():
    return diffusers.AutoencoderKLWan(8, z_dim=4, dim_mult=[1, 2], num_res_blocks=0, temperal_downsample=[True])


def ltx():
    layers = dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (1, 1))
    widths = dict.fromkeys(["block_out_channels", "decoder_block_out_channels"], (8,))
    scaling = dict.fromkeys(["spatio_temporal_scaling", "decoder_spatio_temporal_scaling"], (True,))
    blocks = {"down_block_types": ("LTXVideoDownBlock3D",), "upsample_residual": (True,), "upsample_factor": (1,)}
    return diffusers.AutoencoderKLLTXVideo(latent_channels=4, patch_size=2, **layers, **widths, **scaling, **blocks)


def hunyuan_video():
    blocks = {"down_block_types": ("HunyuanVideoDownBlock3D",) * 2, "up_block_types": ("HunyuanVideoUpBlock3D",) * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 0, "norm_num_groups": 4, "spatial_compression_ratio": 2}
    return diffusers.AutoencoderKLHunyuanVideo(latent_channels=4, **blocks, **sizes)


@pytest.mark.parametrize(
    ("make", "size"), [(autoencoder_kl, (4, 4)), (wan, (3, 2, 2)), (ltx, (2, 2, 2)), (hunyuan_video, (2, 2, 2))]
)
@torch.no_grad()
def test_a_decoder_is_one_chain_between_convolutions(make, size):
    torch.manual_seed(0)
    vae, latent = ready(make(), BF16), randn(1, 4, *size)
    expected, exact = vae.decode(latent).sample, copy.deepcopy(vae).float().decode(latent.float()).sample
    layouts = {name: value.stride() for name, value in vae.state_dict().items()}
    report = fc.patch(vae)
    assert_accurate(found := vae.decode(latent).sample, expected, exact)
    assert found.is_contiguous() == expected.is_contiguous()
    assert layouts == {name: value.stride() for name, value in vae.state_dict().items()}
    assert report.fused_share > 0.95 and 3 * report.launches_after < report.launches_before, report
    assert not any("Dynamo" in reason for reason in report.uncaptured.values()), report


@torch.no_grad()
def test_encoding_with_tiles_and_slices():
    vae, images = ready(autoencoder_kl(), FP32), randn(2, 3, 12, 8, dtype=FP32)
    vae.enable_tiling()
    vae.enable_slicing()
    vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4
    expected = vae.encode(images).latent_dist.mean
    report = fc.patch(vae)
    close(vae.encode(images).latent_dist.mean, expected)
    assert report.fused_share > 0.95, report


@torch.no_grad()
def test_a_batch_of_one_lies_as_before_once_sizes_are_open():
    vae = ready(autoencoder_kl(), FP32)
    fc.patch(vae)
    for height in (4, 8):
        x = randn(1, 3, height, 4, dtype=FP32)
        found, expected = vae.encoder(x), eager(vae.encoder, x)
        close(found, expected)
        assert found.stride() == expected.stride()


@torch.no_grad()
def test_a_large_filter_is_transposed_by_a_kernel_in_each_call(monkeypatch):
    monkeypatch.setattr(convolutions, "LEAST_VALUES", 1)
    model, x = ready(nn.Sequential(nn.Conv3d(8, 4, 3), nn.Tanh()), BF16), randn(1, 8, 3, 4, 4)
    report = fc.patch(model)
    for _ in range(2):
        model[0].weight.data.neg_()
        assert_accurate(model(x), eager(model, x), eager(copy.deepcopy(model).double(), x.double()))
    copies = [count for entry, count in report.fused.items() if entry.operations == "contiguous"]
    assert copies == [2 * 2], report  # Of the input and the weight.


@torch.no_grad()
def test_a_pixel_shuffle_that_is_spelled_out_stays_channels_last():
    class Upsampler(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x).reshape(2, 16, 2, 2, 6, 8).permute(0, 1, 4, 2, 5, 3).reshape(2, 16, 12, 16)
            return (y + F.conv2d(y.tanh(), self.weight[:16])).contiguous()

    model, x = ready(Upsampler(16, 64, 1), BF16), randn(2, 6, 8, 16).movedim(-1, 1)
    expected, exact, report = model(x), copy.deepcopy(model).float()(x.float()), fc.patch(model)
    assert_accurate(model(x), expected, exact)
    assert any(entry.operations.startswith("add reshape contiguous") for entry in report.fused), report


def test_a_resnet_keeps_its_gradients():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = ready(transformers.ResNetModel(config), FP32)
    assert fc.verify(model, randn(2, 3, 16, 16, dtype=FP32))


def sdxl_unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 8}
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
    model = diffusers.UNet2DConditionModel(
        addition_embed_type="text_time", use_linear_projection=True, attention_head_dim=2, **blocks, **sizes, **added
    )
    conditions = {"text_embeds": randn(1, 8), "time_ids": randn(1, 6)}
    return model, {
        "sample": randn(1, 4, 4, 4),
        "timestep": 10,
        "encoder_hidden_states": randn(1, 3, 8),
        "added_cond_kwargs": conditions,
    }


def from_transformers(kind, **sizes):
    def make():
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
        return model, {"pixel_values": randn(2, 3, 16, 16)}

    return make


STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
FURTHER = {
    "sdxl": sdxl_unet,
    "regnet": from_transformers("regnet", embedding_size=8, groups_width=4, **STAGES),
    "bit": from_transformers("bit", embedding_size=8, num_groups=4, hidden_sizes=[32, 64], depths=[1, 1]),
    "convnextv2": from_transformers("convnextv2", num_stages=2, **STAGES),
    "poolformer": from_transformers("poolformer", num_encoder_blocks=2, **STAGES),
    "focalnet": from_transformers("focalnet", embed_dim=8, focal_levels=[1, 1], focal_windows=[3, 3], **STAGES),
}


@pytest.mark.parametrize("name", FURTHER)
@torch.no_grad()
def test_further_convolutional_models(name, kernels):
    torch.manual_seed(0)
    model, inputs = FURTHER[name]()
    model = ready(model, BF16).to(BF16)  # A batch norm's statistics too.
    wide = map_leaves(lambda x: x.float() if torch.is_tensor(x) else x, inputs)
    expected, exact = model(**inputs)[0], copy.deepcopy(model).float()(**wide)[0]
    report = fc.patch(model)
    assert_accurate(found := model(**inputs)[0], expected, exact)
    assert found.stride() == expected.stride()
    assert kernels and not report.unfused_blocks and report.fused_share > 0.5, report


class Exposed(nn.Module):
    """Each of its uses of a convolution's result could tell the layout."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3), use

    def forward(self, x):
        y = self.first(x).tanh()
        return self.use(y), self.second(F.pad(y, (1, 2, 1, 1)))


def through_a_view(y):
    y.view(2, -1)[:, :7] = 3
    return y * 2


def into_a_copy(y):
    rows = y.permute(0, 2, 3, 1).reshape(-1, 4)
    return rows.mul_(2) + 1


def after_its_copy(y):
    rows = y.permute(0, 2, 3, 1) * 2
    before = rows.contiguous()
    rows += 1
    return before * rows


def shuffled(y):
    return y.reshape(2, 2, 2, 6, 8).permute(0, 1, 3, 4, 2).flatten(3)


USES = {
    "shuffled": lambda y: (shuffled(y) * 2, (z := shuffled(y)), z + 1),
    "shuffled, then changed": lambda y: ((z := shuffled(y)) * 2, z[:, :1].zero_(), z + 1),
    "changed after its copy": after_its_copy,
    "pooled with indices": lambda y: F.adaptive_max_pool2d(y * 2, 2, return_indices=True),
    "returned": lambda y: (y, y[:, 1:], y.flatten(1)),
    "viewed": lambda y: y.view(2, -1) * 2,
    "copied": lambda y: (y.permute(0, 2, 3, 1).contiguous(), y.permute(0, 2, 3, 1).contiguous()),
    "strided": lambda y: y.as_strided((5, 3), (7, 2)) + 1,
    "random": lambda y: F.dropout(y, 0.5, training=True),
    "changed through a view": through_a_view,
    "changed in a copy": into_a_copy,
}


@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_the_layout_between_convolutions_doesnt_show(name):
    dtype = FP32 if DEVICE == "cpu" else BF16  # On a GPU, so few fp32 channels keep their layout.
    model, x = ready(Exposed(USES[name]), dtype), randn(2, 4, 6, 8, dtype=dtype)

    def run():
        torch.manual_seed(0)
        found = tensors(model(x))
        return found, [(y.stride(), [y.untyped_storage() is other.untyped_storage() for other in found]) for y in found]

    (expected, facts), report = run(), fc.patch(model)
    found, ours = run()
    assert_agrees(found, expected)
    assert ours == facts and any("contiguous" in entry.operations for entry in report.fused), report
    model.first.register_forward_hook(lambda module, args, y: facts.append(y.is_contiguous()))
    assert_agrees(run()[0], expected)
    assert facts[-1] is True


LAYERS = {
    "a norm": lambda m, x: m.second(F.group_norm(m.first(x), 2)),
    "tokens": lambda m, x: m.first((x.flatten(2).mT * 2).contiguous().mT.reshape(x.shape) + x),
    "a running sum": lambda m, x: F.group_norm(x, 2).cumsum(1) + m.first(x),
    "frames": lambda m, x: torch.cat(m.first(x).tanh().split(1, 2)[::-1], 2),
    "padding": lambda m, x: F.pad(m.second(m.first(x) + x), (0, 1, 0, 1)),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_result_lies_as_eagers_where_a_size_is_one(name):
    class Model(nn.Module):
        def forward(self, x):
            return LAYERS[name](self, x)

    model = Model()
    model.first, model.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
    report = fc.patch(ready(model, BF16))
    for size in [(1, 1, 2), (2, 1, 1), (2, 3, 3)]:
        x = randn(*size, 4).permute(0, 3, 1, 2)
        found = [[step for n, step in zip(y.shape, y.stride()) if n > 1] for y in (model(x), eager(model, x))]
        assert found[0] == found[1] and report.fused


@torch.no_grad()
def test_a_layout_after_a_capture_is_eagers_at_a_batch_of_one_and_of_more():
    class Block(nn.Conv2d):
        def forward(self, x):
            h = (x.flatten(2).mT * 2).contiguous().mT.reshape(x.shape) + x  # As after a VAE's attention.
            return h + super().forward(x).tanh()

    model = ready(Block(4, 4, 3, padding=1), BF16)
    report = fc.patch(model)
    for size in [(1, 2, 3), (2, 2, 3), (1, 4, 3), (3, 4, 5)]:
        x = randn(size[0], 4, *size[1:])
        found, expected = (F.pad(y, (1, 1)) for y in (model(x), eager(model, x)))
        assert found.stride() == expected.stride() and report.fused


def test_gradients_lie_as_their_weights_and_an_input_may_change_after_its_padding():
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (1, 1, 1, 1))).tanh()

    model, found = ready(Padded(4, 4, 3), FP32), []
    x = randn(2, 6, 6, 4, dtype=FP32).movedim(-1, 1).requires_grad_()
    for layout in (torch.channels_last, torch.contiguous_format):
        for mode in (fc.unfused, contextlib.nullcontext):
            fc.patch(model)
            with mode():
                h = (x * 2).contiguous(memory_format=layout)
                h += model(h)
            found.append(torch.autograd.grad(h.square().sum(), model.weight)[0])
        close(*found[-2:])
    assert found[-1].stride() == found[-2].stride()


@torch.no_grad()
def test_whispers_transposed_stream_is_fused():
    sizes = {"encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(d_model=16, num_mel_bins=4, max_source_positions=8, encoder_ffn_dim=32, **sizes)
    encoder, sound = ready(transformers.WhisperModel(config).encoder, FP32), randn(2, 4, 16, dtype=FP32)
    expected, report = encoder(sound)[0], fc.patch(encoder)
    close(encoder(sound)[0], expected)
    assert any(entry.operations == "add layer_norm" for entry in report.fused), report
