"""Tiny models from their classes' default configs, shrunk by the names of the settings. No class is known by name."""

from __future__ import annotations

import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..peers import load

Inputs = Callable[[int, int], dict[str, Any]]  # For a batch and a length.
Candidate = tuple[Callable[[], nn.Module], list[Inputs]]

VOCABULARY, TEXT_TOKENS = 128, 5
_LAYERS = r"(num_(hidden_)?|n_|(en|de)coder_)layers?"
_LANGUAGE = {
    r"(attention_)?hidden_size|d_model|n_embd|emb(ed)?_dim|dim|word_embed_proj_dim|embedding_size|lru_width": 64,
    r"(num_(attention_)?|n_|(en|de)coder_attention_|swa_num_attention_)heads?": 4,
    r".*(key_value|kv)_heads|num_query_groups|n_group|topk_group": 2,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(global_|v_|swa_|qk_|attention_|linear_key_|linear_value_)?head_dim|kv_channels|d_head|dim_head|.*lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*d_state|state_size|.*chunk_size|hidden_size_per_layer_input": 8,
    r".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|d_inner|.*ffn_hidden_size|dim_ff|mlp_hidden_size": 128,
    r"(num_|moe_num_|num_local_|n_routed_|zero_)experts?(_num)?|linear_num_(key|value)_heads": 4,
    r".*vocab_size.*": VOCABULARY,
    r"(pad|bos|eos|sep|decoder_start)_token_id": 1,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers": 1,
}
# Tried in turn, on top of those.
_VARIANTS: list[dict[str, Any]] = [
    {},
    {r".*(key_value|kv)_heads": 4},
    {r".*(key_value|kv)_heads": 4, "head_dim": 8},
    {r"(mamba_)?(n|num)_heads": 8, r"mamba_(d_head|head_dim)": 16, "mamba_d_ssm": 128, r"(mamba_)?n_groups": 1},
    {"num_kv_shared_layers": 0, "n_group|topk_group": 1},
    {r"(global_|swa_)?head_dim": 128, r"hidden_size": 512},
]
_TEXT_WIDTHS = r"joint_attention_dim|text_(embed_)?dim|caption_channels|cap_feat_dim|text_feat_dim"
_DIFFUSION = {
    r"num_\w*layers|n_\w*layers|depth\w*|num_\w*blocks": 2,
    r"num_attention_heads|num_heads|num_cross_attention_heads": 2,
    rf"{_TEXT_WIDTHS}|pooled_projection_dim|ffn_dim|time_embed_dim": 32,
}
_UNSET = {
    "in_channels": 4,
    "out_channels": 4,
    "patch_size": 2,
    "sample_size": 16,
    "num_layers": 2,
    "caption_channels": 32,
}


def names() -> list[str]:
    found = []
    if find_spec("transformers"):
        found += [f"transformers/{name}" for name in dict.fromkeys(_causal_classes().values())]
    if find_spec("diffusers"):
        classes = dir(importlib.import_module("diffusers"))
        found += [f"diffusers/{name}" for name in classes if re.search(r"Transformer(\dD)?\w*Model$", name)]
    return sorted(found)


def candidates(name: str) -> Iterator[Candidate]:
    """Ways to build a model, each with ways to call it. Most don't work."""
    package, kind = name.split("/")
    return (_language if package == "transformers" else _diffusion)(load(f"{package}.{kind}"))


def _causal_classes() -> dict[str, str]:
    return load("transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


def _shrunk(settings: dict[str, Any], rules: dict[str, Any]) -> dict[str, Any]:
    def value(key: str, old: Any) -> Any:
        matching = [new for pattern, new in rules.items() if re.fullmatch(pattern, key)]
        if isinstance(old, dict) and key.endswith("config"):
            return _shrunk(old, rules)
        is_unset = old is None and re.search("expert", key)  # Some configs have no default for these.
        return matching[-1] if matching and (is_unset or (type(old) is int and old > 0)) else old

    return {key: value(key, old) for key, old in settings.items()}


def _few_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind, and at least two."""
    found = {
        key: _few_layers(old) if isinstance(old, dict) and key.endswith("config") else old
        for key, old in settings.items()
    }
    counts = {key: old for key, old in settings.items() if re.fullmatch(_LAYERS, key) and type(old) is int}
    lists = {key: old for key, old in settings.items() if isinstance(old, list) and len(old) in counts.values()}
    kinds = list(map(repr, zip(*lists.values())))
    kept = sorted({0, len(kinds) - 1, *map(kinds.index, set(kinds))})[:4] if kinds else [0, 1]
    return found | dict.fromkeys(counts, len(kept)) | {key: [old[n] for n in kept] for key, old in lists.items()}


def _language(kind: Any) -> Iterator[Candidate]:
    def tokens(batch: int, length: int) -> dict[str, Any]:
        return {"input_ids": torch.randint(3, VOCABULARY, (batch, length))}

    def uncached(batch: int, length: int) -> dict[str, Any]:
        return tokens(batch, length) | {"use_cache": False}

    def build(rules: dict[str, Any]) -> nn.Module:
        settings = _shrunk(_few_layers(kind.config_class().to_dict()), _LANGUAGE | rules)
        settings = {key: value for key, value in settings.items() if key != "model_type" and not key.startswith("_")}
        return kind(kind.config_class(**settings | ({"is_decoder": True} if "is_decoder" in settings else {})))

    return ((partial(build, rules), [tokens, uncached]) for rules in _VARIANTS)


def _diffusion(kind: Any) -> Iterator[Candidate]:
    defaults = {key: each.default for key, each in inspect.signature(kind.__init__).parameters.items() if key != "self"}
    defaults = {key: value for key, value in defaults.items() if value is not inspect.Parameter.empty}
    small = _shrunk(defaults, _DIFFUSION)
    width = 2 * (defaults.get("attention_head_dim") or 0)
    widths = _shrunk(small, {r"(caption_projection|cross_attention)_dim|hidden_size|dim": width or 64})
    unset = {key: _UNSET[key] for key, value in widths.items() if value is None and key in _UNSET}
    layers_only = _shrunk(defaults, {next(iter(_DIFFUSION)): 1})
    for settings in (widths, small, widths | unset, layers_only):
        forms = itertools.product(("bcfhw", "bchw", "blc", "bfchw"), (False, True))
        calls: list[Inputs] = [partial(_latents, kind, settings, *form) for form in forms]
        yield partial(kind, **settings), calls


def _latents(kind: Any, settings: dict[str, Any], axes: str, is_full: bool, batch: int, length: int) -> dict[str, Any]:
    """A guess at each argument, by its name. Unless `is_full`, those that are mostly optional are left out."""
    patch = settings.get("patch_size") or 1
    side = 2 * max(patch if isinstance(patch, tuple | list) else [patch])
    size = {"b": batch, "c": settings.get("in_channels") or 4, "f": 2, "h": side * length, "w": side, "l": 2 * length}
    texts = [settings[key] for key in (*settings, "cross_attention_dim") if re.fullmatch(_TEXT_WIDTHS, key)]
    text = next(filter(None, [*texts, settings.get("cross_attention_dim")]), 32)
    rope = len(settings.get("axes_dims_rope") or range(3))
    usual = {
        "hidden_states": torch.randn([size[axis] for axis in axes]),
        "encoder_hidden_states": torch.randn(batch, TEXT_TOKENS, text),
        "timestep": torch.arange(1.0, batch + 1),
        "pooled_projections": torch.randn(batch, settings.get("pooled_projection_dim") or 32),
        "audio_hidden_states": torch.randn(batch, length, settings.get("audio_in_channels") or 4),
        "audio_encoder_hidden_states": torch.randn(batch, TEXT_TOKENS, text),
        "audio_num_frames": length,
        "encoder_attention_mask": torch.ones(batch, TEXT_TOKENS),
        "img_ids": torch.randint(9, (size["l"], rope)),
        "txt_ids": torch.zeros(TEXT_TOKENS, rope),
        "img_shapes": [(1, length, 2)] * batch,
        "num_frames": length,
        "height": 2,
        "width": 1,
    }
    further = {
        "guidance": torch.ones(batch),
        "class_labels": torch.arange(batch),
        "original_size": torch.ones(batch, 2),
        "target_size": torch.ones(batch, 2),
        "crop_coords": torch.zeros(batch, 2),
        "padding_mask": torch.ones(1, 1, size["h"], size["w"]),
        "added_cond_kwargs": {"resolution": torch.ones(batch, 2), "aspect_ratio": torch.ones(batch, 1)},
    }
    taken = inspect.signature(kind.forward).parameters
    required = [key for key, each in taken.items() if each.default is each.empty]
    usual |= {key: usual["timestep"] for key in required if "timestep" in key}
    return {key: value for key, value in (usual | further if is_full else usual).items() if key in taken}
