"""Tiny models from their classes' default configs, shrunk by the names of the settings. No class is known by name."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..peers import load
from .arguments import FRAMES, TEXT_TOKENS, TEXT_WIDTH, Inputs, forms

Candidate = tuple[Callable[[], nn.Module], list[Inputs]]

VOCABULARY = 128
_LAYERS = r"(num_(hidden_)?|n_|(num_)?(en|de)coder_)layers?|num_blocks|num_layers_per_stack"
# Left out, for the config to work out again.
_DERIVED = r"_.*|model_type|output_attentions|per_layer_config|hybrid_layer_ids|mamba_headdim|attention_hidden_size"
# Some configs leave these as None, although their models need a value.
_NO_DEFAULT = r".*expert.*|head_dim|num_key_value_heads|indexer_.*|layer_types"
_LANGUAGE = {
    r"hidden_size(_global)?|d_model|n_embd|(emb|embed|embedding|word_embed_proj)_dim|dim": 64,
    r"embedding_size|lru_width": 64,
    r"(num_(attention_)?|n_|(en|de)coder_attention_|swa_num_attention_|linear_num_|indexer_n_)heads?": 4,
    r".*(key_value|kv)_heads|num_query_groups|indexer_compress_ratio|n_group|num_expert_group|topk_group": 2,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(global_|v_|swa_|qk_|attention_|indexer_|linear_(key_|value_)?)?head_dim": 16,
    r"kv_channels|d_head|dim_head|.*lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*d_state|state_size|.*chunk_size": 8,
    r"hidden_size_per_layer_input|indexer_budget": 8,
    r".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|d_inner|.*ffn_hidden_size|dim_ff|mlp_hidden_size": 128,
    r"(num_|moe_num_|num_local_|n_routed_|zero_)experts?(_num)?|linear_num_(key|value)_heads": 4,
    r".*vocab(_size.*)?": VOCABULARY,
    r"(pad|bos|eos|sep|decoder_start)_token_id": 1,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers|n_shared_experts|num_codebooks": 1,
}
# Tried in turn, on top of those.
_VARIANTS: list[dict[str, Any]] = [
    {},
    {r".*(key_value|kv)_heads": 4},
    {r".*(key_value|kv)_heads": 4, "head_dim": 8},
    {r"(mamba_)?(n|num)_heads": 8, r"mamba_(d_head|head_dim)": 16, "mamba_d_ssm": 128, r"(mamba_)?n_groups": 1},
    {"num_kv_shared_layers": 0, "n_group|topk_group|.*experts_per_tok|indexer_kv_heads": 1},
    {"layer_types": ["full_attention"] * 2, "attention_head_dim": 32},
    {r"(global_|swa_)?head_dim": 128, r"hidden_size": 512},
]
_DIFFUSION = {
    r"\w*_layers|depth\w*|num_\w*blocks|norm_num_groups|\w*num_\w*heads|n_(kv_)?heads|softmax_every_n": 2,
    r"(in_)?(text|cap|image|llm|context|pooled)_\w*dim2?|joint_attention_dim|caption_channels": TEXT_WIDTH,
    r"\w*(ffn?|intermediate)_\w*(dim|size)|approximator_hidden_dim|time_(embed_)?(hidden_)?dim": 64,
    r"num_experts|in_audio_dim": 4,
    r"max_text_seq_length": TEXT_TOKENS,
    r"video_length": FRAMES,
}
_WIDTH = r"(caption_projection|(audio_)?cross_attention|model)_dim|hidden_size|dim"
_EXTRA_CHANNELS = r"concat_padding_mask|visual_cond"  # Switches that widen the input.
_UNSET = {
    "in_channels": 4,
    "out_channels": 4,
    "patch_size": 2,
    "sample_size": 16,
    "caption_channels": TEXT_WIDTH,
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
        if isinstance(old, list) and key.endswith("size"):  # One for each layer.
            return [value(key, each) for each in old]
        is_unset = old is None and re.fullmatch(_NO_DEFAULT, key)
        return matching[-1] if matching and (is_unset or (type(old) is int and old > 0)) else old

    return {key: value(key, old) for key, old in settings.items() if not re.fullmatch(_DERIVED, key)}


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
        return kind(kind.config_class(**settings | ({"is_decoder": True} if "is_decoder" in settings else {})))

    return ((partial(build, rules), [tokens, uncached]) for rules in _VARIANTS)


def _diffusion(kind: Any) -> Iterator[Candidate]:
    defaults = {key: each.default for key, each in inspect.signature(kind.__init__).parameters.items() if key != "self"}
    defaults = {key: value for key, value in defaults.items() if value is not inspect.Parameter.empty}
    # Heads keep their size (up to 128), since the axes of the rotary embedding must add up to it.
    axes = (sum(old) for key, old in defaults.items() if re.search("axes_dim|rope_dim_list", key) and old)
    head = min(defaults.get("attention_head_dim") or next(axes, 64), 128)
    small = _shrunk(defaults, _DIFFUSION | {r".*head_dim": head, _WIDTH: 2 * head})
    for key, old in defaults.items():
        if re.search("_layer(s|_ids)$", key) and old and isinstance(old, list | tuple):
            small[key] = [0]  # Indices of layers, most of which are gone.
        elif isinstance(old, bool) and re.fullmatch(_EXTRA_CHANNELS, key):
            small[key] = False
    unset = {key: new for key, new in _UNSET.items() if key in small and small[key] is None}
    unpatchified = {key: new for key, new in unset.items() if key != "patch_size"}
    return ((partial(kind, **small | more), forms(kind, small | more)) for more in ({}, unset, unpatchified))
