"""Transformers' models with a few narrow layers, and nothing random in `forward`."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers as hf
from catalog import KINDS
from stubborn import SETTINGS
from torch import nn

# Text uses only these ids. Special tokens lie below and above.
WORDS = range(8, 96)
VOCABULARY = 128
CLASSES = 5
IMAGE_SIZE = 32

_LAYERS = 4
_MOST_PARAMETERS = 12_000_000
_DEPTH = (
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|num_blocks"
    r"|conf_num_hidden_layers"
)
# The first pattern that matches a setting's name gives its largest value.
_LIMITS = {
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"(moe|shared|expert)_.*(intermediate|hidden)_size": 16,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 48,
    r"feed_forward_size|hidden_dim": 48,
    r".*num_(key_value|kv)_heads|linear_num_key_heads": 2,
    r".*_heads|n_head": 4,
    r"qk_head_dim": 16,
    r".*head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": 8,
    r"rotary_dim": 4,
    r".*hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_dim|.*embedding_size": 32,
    r"word_embed_proj_dim|lru_width|pooler_output_size|projection_(dim|size)": 32,
    r"prediction_head_size|output_dim|.*_embed_dim|hidden_size_global|.*_out_channel": 32,
    r"nemo_conv_channels|output_channels|adapter_(in|out)_dim|adapter_input_size": 32,
    r".*_rank|hc_lowrank|.*state_size|mamba_d_state|hidden_size_per_layer_input": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    # Shorter than a row, so that windows and chunks take effect.
    r"sliding_window(_size)?|attention_(chunk_size|window|window_size)|local_(attention|radius)": 4,
    r"window_size|(mamba_)?chunk_size|index_topk|keep_window_size|global_block_size": 4,
    r"max_window_layers|.*_every_n_layers|hc_sinkhorn_iters": 2,
    r"max_position_embeddings|n_positions|max_(en|de)coder_position_embeddings": 256,
    r"image_size": IMAGE_SIZE,
    r"patch_size": 8,
}
_TOKEN = r".*_token_(id|index)"
_RANDOM = r".*(dropout|pdrop|layerdrop|jitter|drop_path|drop_rate|drop_connect|noise).*"


def build(kind: str, model_type: str) -> nn.Module:
    """The shrunk model in training mode. Every process gets the same weights."""
    config = _shrink(hf.CONFIG_MAPPING[model_type], kind)
    # Where a type has several classes, this takes the first.
    config.architectures = []
    auto = getattr(hf, KINDS[kind].auto_class)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto.from_config(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it does not shrink: {size:,} parameters are left")

    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            # A gate that starts at zero would hide its whole branch.
            if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
                weight.add_(torch.randn_like(weight), alpha=0.1)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.train()


def _shrink(cls: Any, kind: str, default: Any = None) -> Any:
    fixed = SETTINGS.get(cls.model_type, {})
    values = vars(default or cls())
    new: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, hf.PreTrainedConfig):
            if name not in fixed:
                new[name] = _shrink(type(value), "part", value)
        elif not name.startswith("_") and (small := _setting(name, value)) != value:
            new[name] = small
    if values.get("num_key_value_heads", -1) == values.get("num_attention_heads"):
        new["num_key_value_heads"] = min(values["num_attention_heads"], 4)
    new |= _fewer_layers(values)
    if kind == "causal" and "is_decoder" in values:
        new["is_decoder"] = True
    if kind == "image":
        new["num_labels"] = CLASSES
    # A part keeps what its parent has set in it.
    inherited = {} if default is None else _differences(values, cls)
    return cls(**inherited | new | fixed)


def _differences(values: dict[str, Any], cls: Any) -> dict[str, Any]:
    own = vars(cls())
    return {
        name: value
        for name, value in values.items()
        if not name.startswith("_") and own.get(name) != value
    }


def _setting(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and re.fullmatch(f"{_TOKEN}|{_RANDOM}", name):
        return type(value)(_setting(name, one) for one in value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if re.fullmatch(_RANDOM, name):
        return type(value)(0)
    if name in ("initializer_range", "init_std"):
        return 0.2
    if name in ("router_aux_loss_coef", "aux_loss_coef"):
        return 0.1
    if re.fullmatch(_TOKEN, name) and value >= WORDS.start:
        return 0 if name == "pad_token_id" else WORDS.stop + value % (VOCABULARY - WORDS.stop)
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    return min(value, next(limits, value))


def _fewer_layers(values: dict[str, Any]) -> dict[str, Any]:
    """Depths, and the lists that have an entry for each layer, cut so that every type is left."""
    new: dict[str, Any] = {}
    for name, depth in values.items():
        if not re.fullmatch(_DEPTH, name) or not isinstance(depth, int) or depth <= _LAYERS:
            continue
        lists = {
            key: value
            for key, value in values.items()
            if isinstance(value, list | tuple) and len(value) == depth and key[0] != "_"
        }
        types = [repr([one[layer] for one in lists.values()]) for layer in range(depth)]
        kept = _one_of_each(types)
        new[name] = len(kept)
        new |= {key: [value[layer] for layer in kept] for key, value in lists.items()}
    return new


def _one_of_each(types: list[str]) -> list[int]:
    """The first layer of each type, and the last, so that a type is on both sides of a split."""
    first = [types.index(one) for one in dict.fromkeys(types)]
    if len(first) > _LAYERS + 2:
        # These lists number the layers, and do not classify them.
        return list(range(_LAYERS))
    last = [len(types) - 1 - types[::-1].index(one) for one in dict.fromkeys(types)]
    wanted = list(dict.fromkeys([*first, *last, *range(len(types))]))
    return sorted(wanted[: max(_LAYERS, len(first))])
