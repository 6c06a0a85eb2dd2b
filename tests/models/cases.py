"""A tiny configuration of each architecture. `test_architectures.py` runs every check on each."""

from collections.abc import Callable
from dataclasses import dataclass

from support import layouts, tiny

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


@dataclass
class Case:
    config: dict
    #: Rewrites MLX's tensors, by name, as the publisher stores them.
    publish: Callable[[dict], dict] | None = None
    #: Changes a seeded tensor, given its name and values, where the default would hide a fault.
    adjust: Callable | None = None
    #: The first layer of a pipeline's second rank.
    cut: int = 1

    def write(self, folder, **options):
        return tiny.write(folder, self.config, adjust=self.adjust, **options)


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
