"""OpenAI Chat Completions, and exo's benchmark route in the same form."""

from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Response

from exo.api import generation
from exo.api.dialects.openai import OpenAiRequest, OpenAiWriter, generation_stats
from exo.api.errors import JsonObject, invalid
from exo.api.reply import Choice, Reply, token_logprobs
from exo.api.routing import Body, Count, Items, ThisNode, prompt_router
from exo.api.written import Frame
from exo_rs import Node
from exo_rs.types import Request, Token

#: The alternatives that `logprobs: true` gives a token, as in exo.
DEFAULT_TOP_LOGPROBS = 5

router = prompt_router("OpenAI")


class Function(Body):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[JsonObject] | JsonObject | None = None
    reasoning_content: str | None = None
    #: What vLLM and OpenRouter call `reasoning_content`. Ignored unless it is text.
    reasoning: Any = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Function | None = None


class FunctionDefinition(Body, extra="allow"):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonObject | None = None


class ChatRequest(OpenAiRequest):
    messages: Items[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: generation.Effort | None = None
    enable_thinking: bool | None = None
    functions: Any = None
    audio: Any = None
    modalities: Items[str] | None = None
    web_search_options: Any = None
    chat_template_kwargs: JsonObject | None = None


class BenchRequest(ChatRequest):
    use_prefix_cache: bool = False
    speculate: bool = False


def _request(body: ChatRequest) -> Request:
    template = dict(body.chat_template_kwargs or {})
    thinking = template.pop("enable_thinking", body.enable_thinking)
    generation.refuse_unsupported(
        functions=body.functions,
        audio=body.audio,
        modalities=set(body.modalities or ()) - {"text"},
        web_search_options=body.web_search_options is not None,
        chat_template_kwargs=template or not isinstance(thinking, bool | None),
    )
    if body.top_logprobs and body.logprobs is False:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    choice = body.tool_choice
    prompt = generation.chat(
        [message.model_dump(exclude_none=True) for message in body.messages],
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools or ()],
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.function.name if isinstance(choice, Tool) else None,
        parallel_calls=body.parallel_tool_calls,
        thinking=thinking,
        effort=body.reasoning_effort,
    )
    top = DEFAULT_TOP_LOGPROBS if body.top_logprobs is None else body.top_logprobs
    limit = body.max_completion_tokens
    output = body.response_format or ResponseFormat(type="text")
    schema = (output.json_schema or {}).get("schema")
    return generation.request(
        body.model,
        prompt,
        body,
        max_tokens=body.max_tokens if limit is None else limit,
        stop=body.stop,
        top_logprobs=top if body.logprobs or body.top_logprobs else None,
        json_schema=generation.schema_of("response_format", output.type, schema),
    )


class ChatWriter(OpenAiWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _tool_calls(self, choice: Choice) -> list[JsonObject]:
        return [
            generation.function_call(call["id"], call["name"], call["arguments"]) | {"index": index}
            for index, call in enumerate(self.calls(choice, "call_"))
        ]

    def _choice(self, choice: Choice) -> JsonObject:
        calls, logprobs = self._tool_calls(choice), choice.logprobs
        message = generation.assistant_message(choice.text, choice.reasoning, calls)
        written = {"index": choice.index, "message": message}
        written |= {"logprobs": {"content": logprobs}} if logprobs else {}
        return written | {"finish_reason": choice.finish["reason"]}

    def whole(self, choices: list[Choice]) -> JsonObject:
        return self.body(choices, [self._choice(choice) for choice in choices])

    def _delta(self, choice: Choice, delta: JsonObject, **rest: object) -> bytes:
        return self.chunk({"index": choice.index, "delta": delta, "finish_reason": None, **rest})

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        # The role comes with the first token, so that the first frame marks that token's time.
        if choice.token_count == 1:
            yield self._delta(choice, {"role": "assistant", "content": ""})
        delta = {}
        if token["reasoning"]:
            delta["reasoning_content"] = token["reasoning"]
        if token["text"]:
            delta["content"] = token["text"]
        if token["logprobs"]:
            yield self._delta(choice, delta, logprobs={"content": token_logprobs(token)})
        elif delta:
            yield self._delta(choice, delta)

    def finish(self, choice: Choice) -> Iterator[Frame]:
        if calls := self._tool_calls(choice):
            yield self._delta(choice, {"tool_calls": calls})
        yield self._delta(choice, {}, finish_reason=choice.finish["reason"])


class BenchWriter(ChatWriter):
    def __init__(self, request: ChatRequest, node: Node) -> None:
        super().__init__(request)
        self._power = node.power_meter()

    def observe(self, choice: Choice) -> None:
        if choice.token_count:
            self._power.mark_first_token()
        self._power.tick()

    def whole(self, choices: list[Choice]) -> JsonObject:
        body = super().whole(choices)
        unset = ("reasoning_content", "name", "tool_calls", "tool_call_id", "function_call")
        for written in body["choices"]:
            written["message"] = dict.fromkeys(unset) | written["message"]
            written.setdefault("logprobs", None)
        return body | {
            "usage": None,
            "service_tier": None,
            "generation_stats": generation_stats(choices[0], "inBytes"),
            "power_usage": self._power.report(),
        }


@router.post("/v1/chat/completions")
@router.post("/ollama/v1/chat/completions", include_in_schema=False)
async def chat_completions(body: ChatRequest) -> Response:
    """Answers a conversation. A downloaded model that has no instance is loaded first."""
    return Reply([_request(body)], ChatWriter(body), stream=body.stream, n=body.n or 1)


@router.post("/bench/chat/completions")
async def bench_chat_completions(body: BenchRequest, node: ThisNode) -> Response:
    """Generates exactly `max_tokens` tokens, and reports speed, memory and power."""
    request = _request(body)
    request["ignore_eos"] = request["raw_output"] = True
    request["use_prefix_cache"] = body.use_prefix_cache
    request["speculate"] = body.speculate
    return Reply([request], BenchWriter(body, node), stream=body.stream, n=body.n or 1)
