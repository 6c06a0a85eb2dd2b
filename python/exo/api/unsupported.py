"""The fields that change the answer on another server, and that exo cannot honour.

Each is listed with the values at which it does nothing, since many clients send every field that
they know. Null and an empty value are always among those. Any other value is refused.
"""

from typing import ClassVar

from pydantic import model_validator

from exo.api.errors import invalid
from exo.api.routing import Body

NeutralValues = dict[str, tuple[object, ...]]

_EMPTY: tuple[object, ...] = (None, "", [], {})
_DEFAULT_SAMPLERS = (
    "edskypmxt",
    "edkypmxt",
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)

SAMPLING: NeutralValues = {
    # llama.cpp and Ollama
    "typical_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": _DEFAULT_SAMPLERS,
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "lora": (),
    # llama-cpp-python
    "mirostat_mode": (0,),
    # OpenRouter
    "top_a": (0,),
    # vLLM
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": (),
    "logits_processors": (),
    "repetition_detection": (),
    "watermarking": (False,),
    "thinking_token_budget": (-1,),
    "vllm_xargs": (),
}

#: Chat Completions and Completions.
OPENAI: NeutralValues = SAMPLING | {
    # llama.cpp
    "grammar_lazy": (False,),
    "post_sampling_probs": (False,),
    # vLLM
    "truncate_prompt_tokens": (),
    "logprob_token_ids": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "guided_whitespace_pattern": (),
    "prompt_embeds": (),
    # SGLang
    "lora_path": (),
    "custom_logit_processor": (),
    "stop_regex": (),
    "no_stop_trim": (False,),
    # mlx-lm
    "adapters": (),
    "role_mapping": (),
    # OpenRouter
    "plugins": (),
    "transforms": (),
}

#: What vLLM also takes in a conversation that it only tokenizes.
RENDERING: NeutralValues = {
    "chat_template": (),
    "mm_processor_kwargs": (),
    "media_io_kwargs": (),
}

CHAT: NeutralValues = (OPENAI | RENDERING) | {
    "functions": (),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    # llama.cpp
    "reasoning_format": ("auto", "deepseek"),
    # vLLM
    "echo": (False,),
    "add_special_tokens": (False,),
    "return_prompt_text": (False,),
}

STRUCTURED_OUTPUTS: NeutralValues = {
    "structural_tag": (),
    "whitespace_pattern": (),
    "disable_any_whitespace": (False,),
}

EMBEDDINGS: NeutralValues = {
    # vLLM
    "add_special_tokens": (True,),
    "normalize": (True,),
    "use_activation": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
    # llama.cpp
    "embd_normalize": (2,),
}

RERANK: NeutralValues = {
    # Cohere
    "rank_fields": (["text"],),
    "max_chunks_per_doc": (0, 1),
    "relevant_spans": ({"mode": "disabled"},),
    # Jina
    "return_embeddings": (False,),
    "max_doc_length": (),
    # vLLM
    "truncation_side": ("right",),
    "max_tokens_per_query": (0,),
    "chat_template_kwargs": (),
    "mm_processor_kwargs": (),
}

#: diffusers' names, which vLLM-Omni and SGLang take, and Stable Diffusion WebUI's.
DIFFUSION: NeutralValues = {
    "width": (),
    "height": (),
    "steps": (),
    "cfg_scale": (),
    "true_cfg_scale": (),
    "strength": (1,),
    "sampler_name": (),
    "scheduler": (),
    "sigmas": (),
    "lora": (),
    "loras": (),
}

IMAGE_EDITS: NeutralValues = DIFFUSION | {
    "background": ("auto", "opaque"),
    "mask": (),
    "markup": (),
    "frame_count": (),
    "frame_duration_ms": (),
    "svg": (),
    "previous_request_id": (),
    "store": (False,),
}

IMAGE_GENERATIONS: NeutralValues = IMAGE_EDITS | {"image": (), "images": (), "image_url": ()}

IMAGE_REFERENCE: NeutralValues = {"file_id": ()}

OLLAMA: NeutralValues = {"template": (), "_debug_render_only": (False,)}

OLLAMA_CREATE: NeutralValues = {
    # What /api/show gives for every model.
    "template": ("{{ .Prompt }}",),
    "modelfile": (),
    "path": (),
    "files": (),
    "adapters": (),
    "messages": (),
    "license": (),
    "quantize": (),
    "quantization": (),
    "renderer": (),
    "parser": (),
    "remote_host": (),
    "info": (),
}

TOKENIZE: NeutralValues = RENDERING | {"parse_special": (True,)}


class Screened(Body):
    """Refuses the fields in `unsupported`, unless they have a neutral value."""

    unsupported: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: object) -> object:
        if isinstance(given, dict):
            for name, neutral in cls.unsupported.items():
                if given.get(name) not in (*_EMPTY, *neutral):
                    raise invalid(name, f"{name} is not supported with this value; leave it out")
        return given
