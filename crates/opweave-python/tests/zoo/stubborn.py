"""Settings for the models that the general rules do not shrink, or would rob of a layer type."""

from __future__ import annotations

from typing import Any

_SLIDING, _FULL, _MAMBA = "sliding_attention", "full_attention", "linear_attention"
_MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 16}
_SHARED_KEYS = {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL] * 3,
    "num_kv_shared_layers": 2,
}
_STARTS = {"decoder_start_token_id": 0}
_STAGES = {"depths": [1, 1, 2, 1], "hidden_sizes": [8, 16, 24, 32]}
_SWIN = {"depths": [2, 2, 2], "num_heads": [1, 2, 4], "embed_dim": 8, "patch_size": 2}
_ZAMBA = {
    "attention_hidden_size": 64,
    "attention_head_dim": 16,
    "num_hidden_layers": 4,
    "layers_block_type": [_MAMBA, "hybrid"] * 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

SETTINGS: dict[str, dict[str, Any]] = {
    # Language models
    "albert": {"num_hidden_groups": 4},
    "bamba": {**_MAMBA_HEADS, "attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "bloom": {"n_layer": 4},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "cohere_compass_text": {
        "layer_types": [_SLIDING, _FULL] * 2,
        "rope_parameters": {_SLIDING: _ROPE | {"mrope_section": [2, 1, 1]}, _FULL: None},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    "dots3_note_text": {
        "layer_types": ["indexed_attention", _SLIDING] * 2,
        "head_dim": 16,
        "per_layer_config": {layer: {"kv_lora_rank": 16} for layer in (1, 3)},
    },
    "encoder-decoder": {**_STARTS, "pad_token_id": 0},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"vocab_size": 128},
    "falcon_h1": {**_MAMBA_HEADS, "mamba_d_ssm": 64},
    "funnel": {"block_sizes": [2, 2], "block_repeats": [1, 1]},
    "gemma3n_text": {
        **_SHARED_KEYS,
        "intermediate_size": 48,
        "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA_HEADS, "layer_types": [_MAMBA, _FULL] * 2},
    "hrm_text": {"num_layers_per_stack": 4, "num_hidden_layers": 32},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 0},
    "kolibri1_1": {
        "head_dim": 16,
        "layer_types": [_SLIDING, "indexed_attention"] * 2,
        "index_layers": [1],
        "index_num_heads": 2,
        "kv_source_layers": [0, 1, 2, 1],
        "mlp_only_layers": [0],
    },
    "lfm2": {"layer_types": ["conv", _FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "longt5": _STARTS,
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mllama_text_model": {"num_hidden_layers": 5, "cross_attention_layers": [3]},
    # It has no real normalization, so larger weights would blow rounding up.
    "mobilebert": {
        "initializer_range": 0.1,
        "intra_bottleneck_size": 16,
        "true_hidden_size": 16,
        "embedding_size": 16,
    },
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [_MAMBA, "moe", _FULL, "mlp"]},
    "neomme": {"head_dim": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "perceiver": {
        "d_latents": 32,
        "num_latents": 8,
        "num_self_attends_per_block": 4,
        "max_position_embeddings": 16,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_shape": [4, 4],
        "axial_pos_embds_dim": [16, 16],
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "num_buckets": 4,
        "hash_seed": 0,
    },
    "switch_transformers": {
        **_STARTS,
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
    },
    "t5": _STARTS,
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "xlstm": {
        "qk_dim_factor": 1.0,
        "hidden_size": 64,
        "embedding_dim": 64,
        "mode": "train",
        "use_cache": False,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "n_mamba_heads": 4, "mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    # Image models
    "bit": {**_STAGES, "hidden_sizes": [32, 32, 64, 64], "num_groups": 2},
    "convnext": {**_STAGES, "patch_size": 2},
    "convnextv2": {**_STAGES, "patch_size": 2},
    "cvt": {"embed_dim": [8, 12, 24], "depth": [1, 2, 3], "image_size": 64},
    "donut-swin": _SWIN,
    "efficientnet": {
        "width_coefficient": 0.1,
        "depth_coefficient": 0.1,
        "hidden_dim": 128,
        "image_size": 64,
    },
    "focalnet": {**_STAGES, "embed_dim": 8, "patch_size": 2},
    "hgnet_v2": {
        "hidden_sizes": [16, 16, 32, 32],
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16, 16, 32],
        "stage_mid_channels": [8, 8, 8, 8],
        "stage_out_channels": [16, 16, 32, 32],
        "stage_numb_of_layers": [2, 2, 2, 2],
        "image_size": 64,
    },
    "hiera": {"depths": [1, 1, 2, 1], "embed_dim": 8, "image_size": [64, 64]},
    "levit": {
        "image_size": 128,
        "patch_size": 16,
        "depths": [1, 1, 2],
        "hidden_sizes": [16, 32, 48],
        "num_attention_heads": [1, 2, 3],
    },
    "mobilenet_v1": {"depth_multiplier": 0.05, "image_size": 64},
    "mobilenet_v2": {"depth_multiplier": 0.1, "image_size": 64},
    "mobilevit": {
        "hidden_sizes": [8, 16, 16],
        "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32],
        "image_size": 64,
    },
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1], "image_size": 64},
    "poolformer": _STAGES,
    "pvt": {**_STAGES, "num_attention_heads": [1, 2, 3, 4]},
    "pvt_v2": {**_STAGES, "num_attention_heads": [1, 2, 3, 4]},
    "regnet": {**_STAGES, "groups_width": 8, "image_size": 64},
    "resnet": {**_STAGES, "image_size": 64},
    "segformer": {**_STAGES, "num_attention_heads": [1, 2, 3, 4]},
    "swiftformer": {"depths": [1, 1, 2, 1], "embed_dims": [8, 16, 24, 32], "image_size": 64},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "textnet": {"hidden_sizes": [8, 8, 16, 16, 32], "stem_out_channels": 8, "image_size": 64},
}
