"""The arguments that make each pipeline's components, at the published sizes and at tiny ones."""

import json

from diffusion.folders import HERE

CLIP = {
    "model_type": "clip_text_model",
    "vocab_size": 49408,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "quick_gelu",
    "bos_token_id": 0,
    "eos_token_id": 2,
}
T5 = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 4096,
    "d_ff": 10240,
    "d_kv": 64,
    "num_heads": 64,
    "num_layers": 24,
    "feed_forward_proj": "gated-gelu",
}
QWEN_TOWER = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
}
QWEN_VL = {
    "model_type": "qwen2_5_vl",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": QWEN_TOWER,
}
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FLUX_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "sample_size": 1024,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen2VLProcessor",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "patch_size": 14,
    "merge_size": 2,
    "temporal_patch_size": 2,
}
DYNAMIC = {"shift": 3.0, "use_dynamic_shifting": True}
QWEN_SCHEDULER = {
    "use_dynamic_shifting": True,
    "max_shift": 0.9,
    "max_image_seq_len": 8192,
    "shift_terminal": 0.02,
}


def _flux(pipeline, scheduler, guidance_embeds):
    return {
        "index": {"_class_name": pipeline},
        "scheduler": scheduler,
        "transformer": ("FluxTransformer2DModel", {"guidance_embeds": guidance_embeds}),
        "vae": ("AutoencoderKL", FLUX_VAE),
        "text_encoder": ("CLIPTextModel", CLIP),
        "text_encoder_2": ("T5EncoderModel", T5),
        "vocabularies": {"tokenizer": "clip", "tokenizer_2": "t5"},
    }


def _qwen(pipeline, **transformer):
    processor = {"processor": "qwen2"} if "Edit" in pipeline else {}
    return {
        "index": {"_class_name": pipeline},
        "scheduler": QWEN_SCHEDULER,
        "transformer": ("QwenImageTransformer2DModel", transformer),
        "vae": ("AutoencoderKLQwenImage", {}),
        "text_encoder": ("Qwen2_5_VLForConditionalGeneration", QWEN_VL),
        "vocabularies": {"tokenizer": "qwen2", **processor},
    }


def _z_image(shift):
    return {
        "index": {"_class_name": "ZImagePipeline"},
        "scheduler": {"shift": shift},
        "transformer": ("ZImageTransformer2DModel", {"axes_lens": [1536, 512, 512]}),
        "vae": ("AutoencoderKL", FLUX_VAE),
        "text_encoder": ("Qwen3ForCausalLM", QWEN3),
        "vocabularies": {"tokenizer": "qwen3"},
    }


def _klein(**index):
    sizes = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24}
    transformer = sizes | {"joint_attention_dim": 7680, "guidance_embeds": False}
    return {
        "index": {"_class_name": "Flux2KleinPipeline", **index},
        "scheduler": DYNAMIC,
        "transformer": ("Flux2Transformer2DModel", transformer),
        "vae": ("AutoencoderKLFlux2", {}),
        "text_encoder": ("Qwen3ForCausalLM", QWEN3),
        "vocabularies": {"tokenizer": "qwen3"},
    }


#: Where these say nothing, the classes' defaults are the published values. klein is the 4B one.
PUBLISHED = {
    "flux-schnell": _flux("FluxPipeline", {}, False),
    "flux-dev": _flux("FluxPipeline", DYNAMIC, True),
    "flux-kontext": _flux("FluxKontextPipeline", DYNAMIC, True),
    "qwen-image": _qwen("QwenImagePipeline"),
    "qwen-edit-2509": _qwen("QwenImageEditPlusPipeline"),
    "qwen-edit-2511": _qwen("QwenImageEditPlusPipeline", zero_cond_t=True),
    "qwen-edit": _qwen("QwenImageEditPipeline"),
    "z-image-turbo": _z_image(3.0),
    "z-image": _z_image(6.0),
    "klein": _klein(is_distilled=True),
    "klein-base": _klein(),
}


def _ids(vocabulary):
    tokenizer = json.loads((HERE / "vocabularies" / vocabulary / "tokenizer.json").read_text())
    return {it["content"]: it["id"] for it in tokenizer["added_tokens"]}


def tiny(name):
    """Matrices are whole groups of 64 wide, so that mflux can quantise them.

    What mflux's files do not record is as published: the heads of CLIP, Qwen2.5-VL and its tower,
    the tower's full attention in every eighth block, and the shares of a head that RoPE's axes get.
    """
    qwen = _ids("qwen2-saved")
    # T5's position table has a column for each head, so only with 64 can it be quantised.
    t5_heads = {"num_heads": 64, "d_kv": 16} if name == "flux-schnell" else {"num_heads": 2}
    blocks = {"num_layers": 2, "num_single_layers": 3}
    heads = {"num_attention_heads": 2, "attention_head_dim": 64}
    vae = {"block_out_channels": [32, 64, 128, 128]}
    tower = {"depth": 8, "hidden_size": 160, "intermediate_size": 108, "num_heads": 2}
    decoder = {"vocab_size": 640, "num_attention_heads": 2, "num_key_value_heads": 1}
    changes = {
        "FluxTransformer2DModel": {
            **blocks,
            **heads,
            "axes_dims_rope": [8, 28, 28],
            "joint_attention_dim": 64,
            "pooled_projection_dim": 128,
        },
        "Flux2Transformer2DModel": {
            **blocks,
            **heads,
            "axes_dims_rope": [16] * 4,
            "joint_attention_dim": 192,
        },
        "QwenImageTransformer2DModel": {
            "num_layers": 4,
            "num_attention_heads": 2,
            "joint_attention_dim": 256,
        },
        "ZImageTransformer2DModel": {
            "dim": 384,
            "n_heads": 3,
            "n_kv_heads": 3,
            "n_layers": 3,
            "cap_feat_dim": 64,
        },
        "AutoencoderKL": vae,
        "AutoencoderKLFlux2": vae,
        "AutoencoderKLQwenImage": {"base_dim": 24},
        "CLIPTextModel": {
            "vocab_size": _ids("clip-saved")["<|endoftext|>"] + 1,
            "hidden_size": 128,
            "intermediate_size": 192,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        "T5EncoderModel": {"vocab_size": 128, "d_model": 64, "d_ff": 192, "num_layers": 2}
        | t5_heads,
        "Qwen2_5_VLForConditionalGeneration": {
            **decoder,
            "hidden_size": 256,
            "intermediate_size": 192,
            "num_hidden_layers": 2,
            "bos_token_id": qwen["<|endoftext|>"],
            "eos_token_id": qwen["<|im_end|>"],
            "image_token_id": qwen["<|image_pad|>"],
            "video_token_id": qwen["<|video_pad|>"],
            "vision_start_token_id": qwen["<|vision_start|>"],
            "vision_end_token_id": qwen["<|vision_end|>"],
            "vision_config": tower | {"out_hidden_size": 256, "fullatt_block_indexes": [7]},
        },
        "Qwen3ForCausalLM": {
            **decoder,
            "hidden_size": 64,
            "intermediate_size": 128,
            "head_dim": 64,
            # klein reads the state after layer 27.
            "num_hidden_layers": 28 if name.startswith("klein") else 3,
        },
    }
    return {
        key: (part[0], part[1] | changes[part[0]]) if isinstance(part, tuple) else part
        for key, part in PUBLISHED[name].items()
    }
