"""Inputs for a diffusion transformer, guessed from the names of its arguments and settings."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Inputs = Callable[[int, int], dict[str, Any]]  # For a batch and a length.

TEXT_TOKENS, FRAMES = 5, 2
TEXT_WIDTH = 32  # Of every embedding that conditions the model.
# Batch, channels, frames, height and width, or the side of a square, or the length of a sequence.
_LAYOUTS = ("bcfhw", "bchw", "blc", "bfchw", "bcss", "bfhwc")


def forms(kind: Any, settings: dict[str, Any]) -> list[Inputs]:
    return [partial(_guess, kind, settings, *form) for form in itertools.product(_LAYOUTS, (False, True))]


def _guess(kind: Any, settings: dict[str, Any], axes: str, is_full: bool, batch: int, length: int) -> dict[str, Any]:
    """Unless `is_full`, the arguments that are mostly optional are left out."""
    patches = settings.get("patch_size") or 2
    patch = max(patches if isinstance(patches, tuple | list) else [patches])
    channels = settings.get("in_channels") or settings.get("in_visual_dim") or 4
    size = {"b": batch, "c": channels, "f": FRAMES, "l": 2 * length}
    size |= {"h": 2 * patch * length, "w": 2 * patch, "s": patch * length}
    is_projected = settings.get("caption_channels") or not settings.get("cross_attention_dim")
    text = torch.randn(batch, TEXT_TOKENS, TEXT_WIDTH if is_projected else settings["cross_attention_dim"])
    if "num_text_layers" in settings:  # The states of several layers of the text encoder.
        text = torch.randn(batch, TEXT_TOKENS, settings["num_text_layers"], TEXT_WIDTH)
    rope = len(settings.get("axes_dims_rope") or range(3))
    usual = {
        "hidden_states|x": torch.randn([size[axis] for axis in axes]),
        "(audio_)?encoder_hidden_states(_2)?|cap_feats|text_bth": text,
        "encoder_attention_mask(_2)?": torch.ones(batch, TEXT_TOKENS, dtype=torch.bool),
        "text_lens": torch.full([batch], TEXT_TOKENS),
        "text_encoder_layers": [text] * 4,
        "timestep|t": torch.arange(1.0, batch + 1),
        "pooled_projections": torch.randn(batch, TEXT_WIDTH),
        "audio_hidden_states": torch.randn(batch, length, settings.get("audio_in_channels") or 4),
        "img_ids": torch.randint(9, (size["l"], rope)),
        "txt_ids": torch.zeros(TEXT_TOKENS, rope),
        "position_ids": torch.randint(9, (TEXT_TOKENS + size["l"], rope)),
        "text_rope_pos": torch.arange(TEXT_TOKENS),
        "visual_rope_pos": [torch.arange(count) for count in (FRAMES, 2 * length, 2)],
        "prior_token_id": torch.randint(9, (batch, 4 * length)),
        "prior_token_drop": torch.zeros(batch, dtype=torch.bool),
        "img_shapes": [(1, length, 2)] * batch,
        "(audio_)?num_frames": length if axes == "blc" else 1,
        "height": 2,
        "width": 1,
    }
    further = {
        "guidance": torch.ones(batch) if settings.get("guidance_embeds") else None,
        "class_labels": torch.arange(batch),
        "image_embeds": torch.randn(batch, 3, TEXT_WIDTH),
        "(original|target)_size|crop_coords": torch.ones(batch, 2),
        "added_cond_kwargs": {"resolution": torch.ones(batch, 2), "aspect_ratio": torch.ones(batch, 1)},
        "control_hidden_states": torch.randn(
            batch, settings.get("vace_in_channels") or channels, FRAMES, size["h"], size["w"]
        ),
    }
    taken = inspect.signature(kind.forward).parameters
    usual |= {
        key: usual["timestep|t"] for key, each in taken.items() if "timestep" in key and each.default is each.empty
    }
    guesses = usual | further if is_full else usual
    return {key: value for key in taken for pattern, value in guesses.items() if re.fullmatch(pattern, key)}
