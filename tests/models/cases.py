"""A tiny configuration of each architecture. `test_architectures.py` runs every check on each."""

from collections.abc import Callable
from dataclasses import dataclass, field

from support import layouts, margins, tiny

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
SLIDING, FULL = "sliding_attention", "full_attention"
TOP_K = ("num_experts_per_tok", "moe_top_k", "top_k_experts", "num_experts_per_token")


def text_of(config):
    return config.get("text_config", config)


@dataclass
class Case:
    config: dict
    #: Rewrites MLX's tensors, by name, as the publisher stores them.
    publish: Callable[[dict], dict] | None = None
    #: Changes a seeded tensor, given its name and values, where the default would hide a fault.
    adjust: Callable | None = None
    #: The first layer of a pipeline's second rank.
    cut: int = 1
    #: The limit on our kernels for quantised weights.
    rounding: float = tiny.ROUNDING_KERNELS
    #: Changes to the config for the checks that compare a model only with itself.
    served: dict = field(default_factory=dict)
    #: Like `adjust`, for `write_steered`, where a layer's output would drown the routers' markers.
    damp: Callable = lambda name, values: values

    def write(self, folder, **options):
        return tiny.write(folder, self.config, adjust=self.adjust, **options)

    def write_steered(self, folder, **options):
        """With routers, if it has any, whose choices no rounding can change."""
        text = text_of(self.config)
        top_k = next((text[key] for key in TOP_K if key in text), None)
        if top_k is None:
            return self.write(folder, **options)

        def steer(weights):
            return margins.steer({name: self.damp(name, weights[name]) for name in weights}, top_k)

        return self.write(folder, change=steer, **options)


def scale(factor, *parts):
    """Multiplies the tensors whose names hold one of `parts`."""
    return lambda name, values: values * factor if any(p in name for p in parts) else values


def multimodal(model_type, text):
    text = text | {"model_type": f"{model_type}_text", "vocab_size": tiny.VOCABULARY}
    return {"model_type": model_type, "text_config": text}


QWEN3_MOE = SMALL | {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
    "norm_topk_prob": True,
}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
GEMMA4 = SMALL | {
    "global_head_dim": 32,
    "sliding_window": 24,
    "layer_types": [SLIDING, FULL],
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
}
#: Gemma leaves it to this norm to scale the attention's logits.
SCALED_KEYS = scale(0.25, "k_norm")

CASES = {
    "mistral": Case(SMALL | {"model_type": "mistral", "sliding_window": None}),
    "qwen2": Case(
        SMALL | {"model_type": "qwen2", "sliding_window": 24, "use_sliding_window": False}
    ),
    "qwen3": Case(SMALL | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": Case(QWEN3_MOE, publish=layouts.separate_experts),
    "qwen3_vl": Case(
        multimodal(
            "qwen3_vl",
            SMALL | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        ),
        publish=layouts.multimodal_names,
    ),
    "glm4_moe": Case(
        SMALL
        | DEEPSEEK_EXPERTS
        | {
            "model_type": "glm4_moe",
            "attention_bias": True,
            "use_qk_norm": True,
            "partial_rotary_factor": 0.5,
            "rope_scaling": None,
        },
        publish=layouts.separate_experts,
    ),
    "minimax_m2": Case(
        SMALL
        | {
            "model_type": "minimax_m2",
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 0,
            "rotary_dim": 6,
        },
        publish=layouts.minimax,
    ),
    "gpt_oss": Case(
        SMALL
        | {
            "model_type": "gpt_oss",
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "sliding_window": 24,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 256,
            },
        },
        # The biases then reach the activation's limit.
        adjust=scale(30, "gate_proj.bias", "up_proj.bias"),
        damp=scale(0.1, "down_proj.weight"),
    ),
    "step3p5": Case(
        SMALL
        | {
            "model_type": "step3p5",
            "num_hidden_layers": 3,
            "num_key_value_heads": None,
            "num_attention_groups": 2,
            "attention_other_setting": {"num_attention_heads": 8, "num_attention_groups": 2},
            # The lists also cover a draft layer.
            "layer_types": [FULL, SLIDING, FULL, SLIDING],
            "sliding_window": 24,
            "rope_theta": [500.0, 90.0, 500.0, 90.0],
            "partial_rotary_factors": [0.5, 1.0, 0.5, 1.0],
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 2.0,
                "original_max_position_embeddings": 64,
            },
            "yarn_only_types": [FULL],
            "moe_layers_enum": "1,2",
            "moe_num_experts": 5,
            "moe_top_k": 2,
            "moe_intermediate_size": 64,
            "share_expert_dim": 96,
            "moe_router_scaling_factor": 1.5,
            "swiglu_limits": [0.0, 0.0, 0.8, 0.0],
            "swiglu_limits_shared": [1.1, 0.9, 0.0, 0.0],
        },
        publish=layouts.step3p5,
    ),
    "mimo_v2_flash": Case(
        SMALL
        | DEEPSEEK_EXPERTS
        | {
            "model_type": "mimo_v2_flash",
            "layernorm_epsilon": 0.01,
            "hybrid_layer_pattern": [0, 1],
            "sliding_window_size": 24,
            "head_dim": 48,
            "v_head_dim": 32,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_head_dim": 48,
            "swa_v_head_dim": 32,
            "swa_rope_theta": 90.0,
            "partial_rotary_factor": 0.334,
            "attention_value_scale": 0.707,
            "add_swa_attention_sink_bias": True,
            "add_full_attention_sink_bias": False,
            "moe_layer_freq": [0, 1],
            "n_shared_experts": None,
            "routed_scaling_factor": None,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
        },
        publish=layouts.separate_experts,
    ),
    "gemma4-moe": Case(
        multimodal(
            "gemma4",
            GEMMA4
            | {
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "enable_moe_block": True,
                "num_experts": 5,
                "top_k_experts": 2,
                "moe_intermediate_size": 64,
            },
        ),
        publish=lambda weights: layouts.multimodal_names(layouts.fused_experts(weights)),
        adjust=SCALED_KEYS,
    ),
    "gemma4-shared": Case(
        multimodal(
            "gemma4",
            GEMMA4
            | {
                "num_hidden_layers": 5,
                "intermediate_size": 64,
                "num_key_value_heads": 1,
                "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "hidden_size_per_layer_input": 32,
                "vocab_size_per_layer_input": tiny.VOCABULARY,
            },
        ),
        publish=layouts.multimodal_names,
        adjust=SCALED_KEYS,
    ),
}


#: For models that amplify rounding. mlx-lm's own logits move by 0.025 to 0.035 in these when the
#: inputs of its quantised products are rounded to 8 bits, as our kernels round them.
SENSITIVE = 0.05


def slow_decay(name, values):
    """Keeps a token in a recurrent state for dozens of steps."""
    return values - 3 if name.endswith("A_log") else values


DELTA = SMALL | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.5,
}
QWEN3_5 = DELTA | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.25}
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
NEMOTRON_H = SMALL | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M-*E",
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 24,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "use_conv_bias": True,
    "moe_shared_expert_intermediate_size": 96,
    **dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False),
}

CASES |= {
    "qwen3_next": Case(
        QWEN3_MOE | DELTA | SHARED_EXPERT | {"model_type": "qwen3_next"},
        rounding=SENSITIVE,
        publish=lambda weights: layouts.gated_delta(layouts.separate_experts(weights)),
        adjust=slow_decay,
    ),
    "qwen3_5": Case(
        multimodal("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True, "linear_num_value_heads": 8}),
        rounding=SENSITIVE,
        publish=lambda weights: layouts.multimodal_names(layouts.gated_delta(weights)),
        adjust=slow_decay,
    ),
    "qwen3_5_moe": Case(
        multimodal("qwen3_5_moe", QWEN3_5 | SHARED_EXPERT),
        rounding=SENSITIVE,
        publish=lambda weights: layouts.multimodal_names(
            layouts.gated_delta(layouts.fused_experts(weights))
        ),
        adjust=slow_decay,
    ),
    "nemotron_h": Case(
        NEMOTRON_H | DEEPSEEK_EXPERTS | {"n_shared_experts": 1},
        publish=layouts.nemotron_h,
        adjust=slow_decay,
    ),
    "nemotron_h-latent": Case(
        NEMOTRON_H
        | DEEPSEEK_EXPERTS
        | {
            "num_hidden_layers": 3,
            "hybrid_override_pattern": "M*E",
            "n_shared_experts": 1,
            "moe_latent_size": 32,
            "mlp_bias": True,
        },
        publish=layouts.nemotron_h,
        adjust=slow_decay,
    ),
}

CASES["mixtral"] = Case(
    SMALL | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
    publish=layouts.minimax,
)

#: Shaped as Phi-4-mini is.
PHI3 = SMALL | {
    "model_type": "phi3",
    "tie_word_embeddings": True,
    "partial_rotary_factor": 0.75,
    "sliding_window": 4096,
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 1.5, 3.0, 7.0, 15.0, 31.0],
    },
}
CASES["phi3"] = Case(PHI3)

MINISTRAL3 = SMALL | {
    "model_type": "ministral3",
    "vocab_size": tiny.VOCABULARY,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 90.0,
        "factor": 128.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
CASES["ministral3"] = Case(
    {"model_type": "mistral3", "text_config": MINISTRAL3}, publish=layouts.multimodal_names
)

CASES["smollm3"] = Case(
    SMALL | {"model_type": "smollm3", "tie_word_embeddings": True, "no_rope_layers": [1, 0]}
)

GEMMA3 = SMALL | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 24,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 90.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def less_one(name, values):
    """Gemma 3 adds one to each norm's weight."""
    return values - 1 if "norm" in name else values


CASES["gemma3"] = Case(multimodal("gemma3", GEMMA3), adjust=less_one)

CASES["mimo"] = Case(SMALL | {"model_type": "mimo"})

#: mlx-lm needs four layers, of which the last has no positions.
LLAMA4 = SMALL | {
    "num_hidden_layers": 4,
    "attention_bias": False,
    "attention_chunk_size": 19,
    "floor_scale": 16,
    "attn_scale": 0.3,
    "use_qk_norm": True,
    "rope_scaling": None,
    "interleave_moe_layer_step": 2,
    "intermediate_size": 64,
    "intermediate_size_mlp": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 1,
}
CASES["llama4"] = Case(multimodal("llama4", LLAMA4), publish=layouts.llama4)

#: It leaves blocks out from token 48 on. The checks with coarse rounding stop before that.
MINIMAX_M3 = SMALL | {
    "layer_types": [FULL, "minimax_m3_sparse"],
    "index_n_heads": 2,
    "index_head_dim": 32,
    "index_block_size": 12,
    "index_topk_blocks": 4,
    "mlp_layer_types": ["dense", "sparse"],
    "dense_intermediate_size": 128,
    "shared_intermediate_size": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
}
CASES["minimax_m3"] = Case(
    multimodal("minimax_m3_vl", MINIMAX_M3), publish=layouts.minimax_m3, adjust=less_one
)

GRANITE = SMALL | {
    "model_type": "granite",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "mlp_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
#: Shaped as Granite 4.0 H Tiny is, with one group of Mamba heads.
GRANITE_HYBRID = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "intermediate_size": 64,
    "shared_intermediate_size": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 24,
    "mamba_d_conv": 4,
    "mamba_n_groups": 1,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
CASES["granitemoehybrid"] = Case(GRANITE_HYBRID, publish=layouts.granite, adjust=slow_decay)

LFM2 = SMALL | {
    "model_type": "lfm2",
    "tie_word_embeddings": True,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "conv_bias": False,
}
LFM2_EXPERTS = {
    "model_type": "lfm2_moe",
    "layer_types": ["conv", FULL],
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "use_expert_bias": True,
    "routed_scaling_factor": 1.5,
}


def short_taps(name, values):
    """Keeps the product of a convolution's three inputs about as large as attention's result."""
    return values * 0.5 if "conv.weight" in name else values


CASES["lfm2_moe"] = Case(LFM2 | LFM2_EXPERTS, publish=layouts.lfm2_moe, adjust=short_taps)

LATENT = (
    SMALL
    | DEEPSEEK_EXPERTS
    | {
        "kv_lora_rank": 64,
        "q_lora_rank": 96,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    }
)
YARN = {
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
}
#: With few heads, many tokens would tie at a rating of zero. An untrained indexer drops tokens
#: that matter, so one tipped tie spoils all later logits; `test_latent.py` has it drop more.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 256}
FEW_KEPT = {"index_topk": 20}
ONE_GROUP = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
KIMI_K2 = LATENT | YARN | ONE_GROUP | {"model_type": "kimi_k2", "vocab_size": tiny.VOCABULARY}

CASES |= {
    "deepseek_v3": Case(
        LATENT | YARN | {"model_type": "deepseek_v3"}, rounding=SENSITIVE, publish=layouts.deepseek
    ),
    "kimi_k2": Case(KIMI_K2 | {"q_lora_rank": None}, rounding=SENSITIVE, publish=layouts.deepseek),
    "kimi_k25": Case(
        {"model_type": "kimi_k25", "text_config": KIMI_K2},
        rounding=SENSITIVE,
        publish=layouts.deepseek,
    ),
    "mistral4": Case(
        {
            "model_type": "mistral3",
            "text_config": LATENT
            | ONE_GROUP
            | {
                "model_type": "mistral4",
                "vocab_size": tiny.VOCABULARY,
                "first_k_dense_replace": 0,
                "rope_parameters": YARN["rope_scaling"]
                | {
                    "rope_theta": 90.0,
                    "factor": 2.0,
                    "original_max_position_embeddings": 32,
                    "llama_4_scaling_beta": 0.1,
                },
            },
        },
        rounding=SENSITIVE,
        publish=lambda weights: layouts.joined_latents(layouts.fused_experts(weights)),
    ),
    "glm4_moe_lite": Case(
        LATENT
        | ONE_GROUP
        | {"model_type": "glm4_moe_lite", "attention_bias": True, "rms_norm_eps": 0.01},
        publish=layouts.deepseek,
    ),
    "deepseek_v32": Case(
        LATENT | YARN | INDEXER | {"model_type": "deepseek_v32"},
        rounding=SENSITIVE,
        publish=layouts.deepseek,
        served=FEW_KEPT,
    ),
    "glm_moe_dsa": Case(
        LATENT
        | INDEXER
        | ONE_GROUP
        | {
            "model_type": "glm_moe_dsa",
            "rope_parameters": {"rope_type": "default", "rope_theta": 90.0},
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "moe_layer_freq": 1,
            "attention_bias": False,
        },
        rounding=SENSITIVE,
        publish=layouts.deepseek,
        served=FEW_KEPT,
    ),
}

KDA = {"kda_layers": [1], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
KIMI_LINEAR = SMALL | {
    "model_type": "kimi_linear",
    "vocab_size": tiny.VOCABULARY,
    "model_max_length": 2048,
    "linear_attn_config": KDA,
    "mla_use_nope": True,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "num_experts": 6,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
KIMI_K3 = KIMI_LINEAR | {
    "num_hidden_layers": 3,
    "attn_res_block_size": 2,
    "linear_attn_config": KDA
    | {"kda_layers": [1, 3], "gate_lower_bound": -5.0, "use_full_rank_gate": True},
    "q_lora_rank": 96,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "routed_expert_hidden_size": 32,
    "latent_moe_use_norm": True,
}


def slow_key_decay(name, values):
    """As `slow_decay`, also where the decay has a lower bound."""
    return values - 4 if name.endswith("dt_bias") else values


def quiet_layers(name, values):
    """The embedding then keeps its share of every router's input. Otherwise mlx-lm's own run in
    bfloat16 also misses `tiny.BFLOAT16_MLX`."""
    halved = scale(0.5, "o_proj", "routed_expert_up_proj")(name, values)
    return scale(0.2, "res_proj")(name, halved)


CASES |= {
    "kimi_linear": Case(
        KIMI_LINEAR, rounding=SENSITIVE, publish=layouts.kimi, adjust=slow_key_decay
    ),
    "kimi_k3": Case(
        {"model_type": "kimi_k3", "text_config": KIMI_K3},
        rounding=SENSITIVE,
        publish=layouts.kimi,
        adjust=slow_key_decay,
        damp=quiet_layers,
    ),
}
