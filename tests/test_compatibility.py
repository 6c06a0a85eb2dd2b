"""A field that changes the answer on another server has the same meaning here, or is refused."""

import json

import anthropic
import ollama
import openai
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams, Model
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from exo.api.dialects.chat_input import ChatRequest
from exo.api.dialects.completions import CompletionRequest
from exo.api.dialects.embeddings import EmbeddingsRequest
from exo.api.dialects.ollama import Options
from support import strict
from support.models import MODEL, QUESTION, variant_of
from support.scripted import STARTED, finished, script, token
from support.waiting import wait_for

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
OLLAMA_CHAT, GENERATE = "/api/chat", "/api/generate"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODIES = {
    MESSAGES: {"messages": QUESTION, "max_tokens": 5},
    RESPONSES: {"input": "Hi"},
    CHAT: {"messages": QUESTION},
    TEXT: {"prompt": "Hi"},
    EMBED: {"input": "Hi"},
    OLLAMA_CHAT: {"messages": QUESTION, "stream": False},
    GENERATE: {"prompt": "Hi", "stream": False},
}
SCHEMA = {"type": "array"}
GBNF = 'root ::= "a"'
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
PATCH = {"type": "custom", "custom": {"name": "patch"}}
PICTURE = "data:image/png;base64,AAAA"


def post(node, route, fields):
    return node.http.post(route, json={"model": MODEL} | BODIES[route] | fields)


def as_the_runner_gets(node, route, fields):
    return echoed(route, post(node, route, fields))


def echoed(route, response):
    """The request, with its sampling and its chat merged in."""
    match strict.check(route, response):
        case [{"choices": [{"message": {"content": echo}} | {"text": echo}]}]:
            pass
        case [{"message": {"content": echo}} | {"response": echo}]:
            pass
        case [{"content": [{"text": echo}]} | {"output": [{"content": [{"text": echo}]}]}]:
            pass
    request = json.loads(echo)
    return request | request["sampling"] | request["prompt"].get("chat", {})


def allowed(mode, *tools):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    return {"tools": [F, G], "tool_choice": choice}


SAMPLING = [
    ({"top_k": -1}, {"top_k": 0}),
    ({"top_k": 40.0, "seed": 7.0}, {"top_k": 40, "seed": 7}),
    ({"stop": ""}, {"stop": []}),
    ({"stop": ["", "x"]}, {"stop": ["x"]}),
    ({"logit_bias": []}, {"logit_bias": {}}),
    ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
    ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5, "repetition_context_size": 64}),
    ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_context_size": 0}),
    ({"repeat_penalty": 1.5, "repeat_last_n": 0}, {"repetition_penalty": 1}),
    ({"min_tokens": 3, "ignore_eos": True}, {"min_tokens": 3, "ignore_eos": True}),
    ({"stop_token_ids": [9]}, {"stop_token_ids": [9]}),
]
OPENAI = [
    ({"max_tokens": -1}, {"max_tokens": None}),
    ({"max_tokens": 0}, {"max_tokens": 0}),
    ({"max_tokens": 9.0}, {"max_tokens": 9}),
    ({"n_predict": 5, "n_probs": 2}, {"max_tokens": 5, "top_logprobs": 2}),
    ({"prompt_logprobs": 0}, {"prompt_logprobs": 0}),
    ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, {"json_schema": SCHEMA}),
    ({"response_format": {}}, {"json_schema": None}),
    ({"json_schema": SCHEMA}, {"json_schema": SCHEMA}),
    ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
    ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
    ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
    ({"grammar": ""}, {"grammar": None}),
    ({"grammar": GBNF}, {"grammar": {"source": GBNF}}),
    ({"guided_grammar": GBNF}, {"grammar": {"source": GBNF}}),
    ({"structured_outputs": {"grammar": GBNF}}, {"grammar": {"source": GBNF}}),
    ({"ebnf": GBNF}, {"grammar": {"source": GBNF}}),
    ({"regex": "a+"}, {"grammar": {"regex": "a+"}}),
    ({"guided_regex": "a+"}, {"grammar": {"regex": "a+"}}),
    ({"structured_outputs": {"regex": "a+"}}, {"grammar": {"regex": "a+"}}),
    ({"guided_choice": ["a"]}, {"grammar": {"choice": ["a"]}}),
    ({"structured_outputs": {"choice": ["a"]}}, {"grammar": {"choice": ["a"]}}),
]
ONLY_CHAT = [
    ({"max_completion_tokens": -1, "max_tokens": 5}, {"max_tokens": None}),
    ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
    ({"thinking": False}, {"enable_thinking": False}),
    ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "low"}),
    ({"thinking": {"clear_thinking": False}}, {"template_kwargs": {"clear_thinking": False}}),
    ({"reasoning": {"effort": "high"}}, {"enable_thinking": True, "reasoning_effort": "high"}),
    ({"reasoning": "low"}, {"reasoning_effort": "low"}),
    ({"reasoning": False}, {"enable_thinking": False}),
    ({"thinking": {"type": "enabled", "budget_tokens": -1}}, {"reasoning_effort": "medium"}),
    ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
    ({"reasoning": {"max_tokens": 9000}}, {"reasoning_effort": "high"}),
    ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ({"chat_template_kwargs": {"preserve": 1}}, {"template_kwargs": {"preserve": 1}}),
    ({"documents": [{"text": "a"}]}, {"template_kwargs": {"documents": [{"text": "a"}]}}),
    ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
    ({"continue_final_message": False}, {"continue_final_message": False}),
    ({"tools": [F], "tool_choice": "any"}, {"tool_choice": "required"}),
    (allowed("auto", G), {"tools": [G], "tool_choice": "auto"}),
    (allowed("required", F), {"tools": [F], "tool_choice": "required"}),
    ({"tools": [PATCH], "tool_choice": PATCH}, {"tool_choice": {"name": "patch"}}),
]
ONLY_TEXT = [
    ({"suffix": "!"}, {"prompt": {"infill": {"prefix": "Hi", "suffix": "!"}}}),
    ({"suffix": ""}, {"prompt": {"text": "Hi"}}),
    ({"add_special_tokens": False}, {"add_special_tokens": False}),
]
OLLAMA = [
    ({}, {"truncate": True}),
    ({"truncate": False}, {"truncate": False}),
    ({"think": "xhigh"}, {"enable_thinking": True, "reasoning_effort": "xhigh"}),
    ({"think": "none"}, {"enable_thinking": False}),
    ({"think": ""}, {"enable_thinking": None}),
    ({"options": {"num_predict": 5.0}}, {"max_tokens": 5}),
]
ONLY_GENERATE = [
    ({"suffix": "!"}, {"prompt": {"infill": {"prefix": "Hi", "suffix": "!"}}}),
    ({"prompt": "", "suffix": "!"}, {"prompt": {"infill": {"prefix": "", "suffix": "!"}}}),
    ({"context": [1, 2]}, {"context": [1, 2], "echo": True}),
]
AS_OPTIONS = [({"options": fields}, meaning) for fields, meaning in SAMPLING]
HONOURED = {
    CHAT: SAMPLING + OPENAI + ONLY_CHAT,
    TEXT: SAMPLING + OPENAI + ONLY_TEXT,
    OLLAMA_CHAT: AS_OPTIONS + OLLAMA,
    GENERATE: AS_OPTIONS + OLLAMA + ONLY_GENERATE,
}


@pytest.mark.parametrize("route", HONOURED)
def test_fields_that_are_honoured(scripted, route):
    for fields, meaning in HONOURED[route]:
        request = as_the_runner_gets(scripted, route, fields)
        assert {name: request[name] for name in meaning} == meaning, fields


@pytest.mark.parametrize("route", [*HONOURED, MESSAGES, RESPONSES])
def test_every_dialect_can_keep_a_prompt_out_of_the_cache(scripted, route):
    for fields in ({}, {"cache_prompt": False}, {"cache_salt": "mine"}):
        sent = {"options": fields} if route in (OLLAMA_CHAT, GENERATE) else fields
        assert as_the_runner_gets(scripted, route, sent)["use_prefix_cache"] == (not fields)


#: Each field's neutral value, and one that would change the answer.
SAMPLERS = {
    "typical_p": (1.0, 0.9),
    "tfs_z": (1, 0.9),
    "mirostat": (0, 2),
    "mirostat_mode": (0, 2),
    "top_n_sigma": (-1, 1),
    "top_a": (0, 0.1),
    "xtc_probability": (0.0, 0.5),
    "dynatemp_range": (0, 0.5),
    "dry_multiplier": (0, 0.8),
    "adaptive_target": (-1, 0.5),
    "min_keep": (0, 5),
    "samplers": ("edskypmxt", ["temperature"]),
    "n_indent": (0, 4),
    "t_max_predict_ms": (-1, 100),
    "lora": ([], [{"id": 0, "scale": 1}]),
    "use_beam_search": (False, True),
    "allowed_token_ids": (None, [1]),
    "bad_words": ([], ["no"]),
    "logits_processors": (None, ["mine"]),
    "repetition_detection": (None, {"min_count": 2}),
    "watermarking": (False, True),
    "thinking_token_budget": (-1, 100),
    "vllm_xargs": ({}, {"a": 1}),
}
BOTH = SAMPLERS | {
    "grammar_lazy": (False, True),
    "post_sampling_probs": (False, True),
    "truncate_prompt_tokens": (None, 10),
    "logprob_token_ids": ([], [1]),
    "return_token_ids": (False, True),
    "return_tokens_as_token_ids": (False, True),
    "guided_whitespace_pattern": (None, " "),
    "prompt_embeds": (None, "AAAA"),
    "lora_path": (None, "mine"),
    "custom_logit_processor": (None, "mine"),
    "stop_regex": (None, "a+"),
    "no_stop_trim": (False, True),
    "adapters": (None, "mine"),
    "role_mapping": ({}, {"user": "USER: "}),
    "plugins": ([], [{"id": "web"}]),
    "transforms": ([], ["middle-out"]),
}
REFUSED = {
    TEXT: BOTH | {"best_of": (1, 2)},
    CHAT: BOTH
    | {
        "functions": ([], [{"name": "f"}]),
        "function_call": ("none", {"name": "f"}),
        "audio": ({}, {"voice": "alloy"}),
        "modalities": (["text"], ["text", "audio"]),
        "web_search_options": (None, {}),
        "moderation": (None, {"model": "omni"}),
        "reasoning_format": ("auto", "none"),
        "echo": (False, True),
        "add_special_tokens": (False, True),
        "return_prompt_text": (False, True),
        "chat_template": ("", "{{ messages }}"),
        "mm_processor_kwargs": ({}, {"max_pixels": 1}),
        "media_io_kwargs": ({}, {"image": {}}),
    },
    GENERATE: {"template": ("", "{{ .Prompt }}"), "_debug_render_only": (False, True)},
}


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize("route", REFUSED)
def test_fields_that_are_refused_unless_they_are_neutral(scripted, route):
    plain = as_the_runner_gets(scripted, route, {"seed": 1, "options": {"seed": 1}})
    neutral = {name: values[0] for name, values in REFUSED[route].items()}
    options = {name: values[0] for name, values in SAMPLERS.items()} | {"seed": 1}
    assert as_the_runner_gets(scripted, route, neutral | {"seed": 1, "options": options}) == plain
    for name, (_, value) in REFUSED[route].items():
        assert refusal(post(scripted, route, {name: value})).startswith(f"{name} is not supported")


def test_samplers_are_refused_among_ollamas_options(scripted):
    for name, (_, value) in SAMPLERS.items():
        assert name in refusal(post(scripted, OLLAMA_CHAT, {"options": {name: value}}))


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, {"messages": None}, "messages must be an array"),
        (CHAT, {"messages": [*QUESTION, 5]}, "messages[1] must be an object"),
        (CHAT, {"stop": 5}, "stop must be a string or an array"),
        (CHAT, {"stop": ["a", 5]}, "stop[1] must be a string"),
        (CHAT, {"top_k": 1.5, "n": 0}, "top_k must be an integer; n must be at least 1"),
        (CHAT, {"tools": [F | {"function": {}}]}, "tools[0].function.name is required"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom is required"),
        (CHAT, {"tools": [{"type": "search"}]}, "tools[0].type must be 'function' or 'custom'"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function is required"),
        (CHAT, allowed("auto", PATCH), "tool_choice allows 'patch', which is not in tools"),
        (CHAT, {"logit_bias": [["the", 1]]}, "logit_bias must map token ids, not text, to biases"),
        (
            CHAT,
            {"grammar": GBNF, "guided_regex": "a"},
            "a reply can follow grammar or guided_regex",
        ),
        (CHAT, {"guided_json": "{"}, "guided_json is not a JSON schema"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot be streamed"),
        (TEXT, {"prompt": [1, 2, "a"]}, "prompt[2] must be an integer"),
        (TEXT, {"prompt": [[1], [-1]]}, "prompt[1][0] must be at least 0"),
        (TEXT, {"prompt": [1], "suffix": "!"}, "suffix cannot be combined with token ids"),
        (EMBED, {"normalize": False}, "normalize is not supported"),
        (EMBED, {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens must be -1"),
        (GENERATE, {"raw": True, "context": [1]}, "context cannot be combined with raw"),
        (GENERATE, {"options": {"top_k": "9"}}, "options.top_k must be an integer"),
    ],
)
def test_an_error_is_in_the_terms_of_the_body(scripted, route, fields, message):
    assert refusal(post(scripted, route, fields)).startswith(message)


def test_the_nodes_refusal_names_the_clients_field(scripted):
    response = post(scripted, TEXT, {"guided_choice": []})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "guided_choice")


#: They change no answer, or only how Ollama would load the model, or only a refused sampler.
HINTS = {
    *("user", "metadata", "store", "prediction", "service_tier", "safety_identifier"),
    "verbosity",
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("numa", "num_ctx", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all"),
    *("vocab_only", "use_mmap", "use_mlock", "embedding_only", "num_thread", "num_keep"),
    *("mirostat_tau", "mirostat_eta", "penalize_newline"),
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ChatRequest, CompletionCreateParamsStreaming.__annotations__),
        (CompletionRequest, CompletionCreateParams.__args__[0].__annotations__),
        (EmbeddingsRequest, EmbeddingCreateParams.__annotations__),
        (Options, ollama.Options.model_fields),
    ],
)
def test_no_field_of_an_sdk_is_overlooked(ours, theirs):
    assert len(theirs) > 4
    assert theirs.keys() - ours.model_fields.keys() - ours.unsupported.keys() <= HINTS


def test_a_seed_of_minus_one_is_random(scripted):
    for route, fields in ((CHAT, {"seed": -1}), (GENERATE, {"options": {"seed": -1}})):
        assert len({as_the_runner_gets(scripted, route, fields)["seed"] for _ in range(3)}) == 3


@pytest.mark.parametrize("route", [CHAT, OLLAMA_CHAT])
def test_half_an_emoji_and_a_byte_order_mark(scripted, route):
    messages = [{"role": "user", "content": "passed \ud83c, 🎉"}]
    body = json.dumps({"model": MODEL, "messages": messages, "stream": False})
    response = scripted.http.post(route, content=body.encode("utf-8-sig"))
    assert echoed(route, response)["messages"][0]["content"] == "passed \ufffd, 🎉"


def test_ollamas_images_are_base64_or_data_urls(scripted):
    result = {"role": "Tool", "content": "Red", "images": ["AAAA", PICTURE]}
    (message,) = as_the_runner_gets(scripted, OLLAMA_CHAT, {"messages": [result]})["messages"]
    urls = [part["image_url"]["url"] for part in message["content"][:2]]
    assert (message["role"], urls) == ("tool", ["data:image/*;base64,AAAA", PICTURE])


@pytest.mark.parametrize("stream", [False, True])
def test_fields_that_shape_the_reply(scripted, stream):
    def said(**fields):
        ending = finished() | {"stop_sequence": "."}
        messages = script(STARTED, token(reasoning="Hm"), token("Yes"), ending)
        response = post(scripted, CHAT, {"messages": messages, "stream": stream} | fields)
        choices = [choice for body in strict.check(CHAT, response) for choice in body["choices"]]
        parts = [choice["delta" if stream else "message"] for choice in choices]
        return [
            "".join(it.get(key, "") for it in parts) for key in ("reasoning_content", "content")
        ]

    assert said() == ["Hm", "Yes"]
    assert said(include_reasoning=False) == said(reasoning={"exclude": True}) == ["", "Yes"]
    assert said(include_stop_str_in_output=True) == ["Hm", "Yes."]


def test_the_list_of_models_suits_each_sdk(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused") as client:
        listed = client.models.with_raw_response.list().http_response.json()["data"]
    strict.validate(list[Model], listed)
    with anthropic.Anthropic(base_url=scripted.url, api_key="unused") as client:
        models = client.models.with_raw_response
        page = models.list().http_response.json()
        strict.validate(anthropic.types.ModelInfo, models.retrieve(MODEL).http_response.json())
        assert [model.id for model in client.models.list()] == [model["id"] for model in listed]
    strict.validate(list[anthropic.types.ModelInfo], page["data"])
    assert MODEL in [model["id"] for model in listed]


def test_ollamas_lists_have_its_types(scripted):
    for path in ("/api/tags", "/api/ps"):
        assert strict.check(path, scripted.http.get(path))[0]["models"]
    strict.check("/api/show", scripted.http.post("/api/show", json={"model": MODEL}))


def test_ollama_deletes_a_model(cluster, model_dir, tmp_path):
    folder = variant_of(model_dir, tmp_path / "models", MODEL)
    client = ollama.Client(cluster.start(env={"EXO_DEFAULT_MODELS_DIR": folder.parent}).url)
    wait_for(lambda: client.list().models, "the model to be found")
    with pytest.raises(ollama.ResponseError, match="give an id"):
        client.delete("smollm2")
    assert client.delete(f"{MODEL}:latest").status == "success"
    wait_for(lambda: not client.list().models and not folder.exists(), "the model to be gone")
    with pytest.raises(ollama.ResponseError, match="not downloaded on any node"):
        client.delete(MODEL)
