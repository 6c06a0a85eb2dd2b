"""OpenAI's Responses API: the route and its reply."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from fastapi import Request, Response

from exo.api import generation
from exo.api.dialects import responses_input
from exo.api.dialects.conversations import Conversations
from exo.api.dialects.responses_input import CUSTOM_INPUT, ClientTool, ResponsesRequest
from exo.api.errors import ApiError, JsonObject, openai_error
from exo.api.reply import SSE_KEEP_ALIVE, Choice, Reply, Writer, sse, token_logprobs
from exo.api.routing import prompt_router
from exo.api.written import Frame, Written, WrittenList, write
from exo_rs import _native
from exo_rs.types import Token, ToolCall, Usage

#: The request's fields that its response repeats, besides the tools.
_ECHOED = (
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "metadata",
    "temperature",
    "top_p",
)

router = prompt_router("OpenAI")


def _usage(counts: Usage) -> JsonObject:
    return {
        "input_tokens": counts["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": counts["cached_tokens"]},
        "output_tokens": counts["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
        "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
    }


def _part(kind: str, text: str, logprobs: WrittenList) -> JsonObject:
    if kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _echo(request: ResponsesRequest) -> dict[str, Written]:
    """Written once, since it may be large and several events repeat it."""
    given = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
    fields = {name: getattr(request, name) for name in _ECHOED} | {
        "tools": given.get("tools") or [],
        "tool_choice": given.get("tool_choice") or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
    }
    return {name: Written(_native._write_json(value)) for name, value in fields.items()}


#: For each kind of text item: where its parts go, and the names of their events and index.
_TEXT_ITEMS = {
    "reasoning": ("summary", "reasoning_summary_part", "reasoning_summary_text", "summary_index"),
    "message": ("content", "content_part", "output_text", "content_index"),
}


class ResponsesWriter(Writer):
    """Builds the response as it streams. One that is not streamed is built the same way."""

    def __init__(
        self,
        request: ResponsesRequest,
        tools: dict[str, ClientTool],
        conversations: Conversations,
        history: list[JsonObject],
    ) -> None:
        super().__init__(request.model)
        # Their definitions are large, and the reply has no use for them.
        self._tools = {name: replace(tool, definition={}) for name, tool in tools.items()}
        self._conversations = conversations
        self._history = None if request.store is False else _native._write_json(history)
        self._streaming = request.stream
        self._sequence = count()
        self._output: list[JsonObject] = []
        #: The kind of the text item that is open, and what it has so far.
        self._open: str | None = None
        self._text = bytearray()
        self._logprobs = WrittenList()
        echo = _echo(request)
        #: Apart from the open item.
        self._held = len(self._history or b"") + sum(field.size for field in echo.values())
        self._response: JsonObject = {
            "id": f"resp_{self.command_id}",
            "object": "response",
            "created_at": self.created,
            "status": "in_progress",
            "model": self.model,
            "output": self._output,
            "output_text": "",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        } | echo

    def held_bytes(self) -> int:
        return self._held + len(self._text) + self._logprobs.size

    def _event(self, name: str, /, **fields: object) -> Written:
        if not self._streaming:
            return Written()
        kind = f"response.{name}"
        data = write({"type": kind, "sequence_number": next(self._sequence), **fields})
        return Written(b"event: %s\ndata: " % kind.encode(), *data.pieces, b"\n\n")

    def _item_event(self, name: str, /, **fields: object) -> Frame:
        index = len(self._output) - 1
        return self._event(name, item_id=self._output[index]["id"], output_index=index, **fields)

    def _add_item(self, kind: str, prefix: str, **fields: object) -> Frame:
        index = len(self._output)
        item_id = f"{prefix}_{self.command_id}" + (f"_{index}" if index else "")
        self._output.append({"type": kind, "id": item_id, "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=index, item=self._output[index])

    def _end_item(self, status: str, **fields: object) -> Frame:
        index = len(self._output) - 1
        self._output[index] |= {"status": status, **fields}
        return self._event("output_item.done", output_index=index, item=self._output[index])

    def _open_text(self, kind: str) -> Iterator[Frame]:
        yield from self._close_text("completed")
        self._held += len(self._text) + self._logprobs.size
        self._open, self._text, self._logprobs = kind, bytearray(), WrittenList()
        if kind == "reasoning":
            yield self._add_item(kind, "rs", summary=[])
        else:
            yield self._add_item(kind, "item", role="assistant", content=[])
        _, part_event, _, index = _TEXT_ITEMS[kind]
        yield self._item_event(
            f"{part_event}.added", part=_part(kind, "", WrittenList()), **{index: 0}
        )

    def _close_text(self, status: str) -> Iterator[Frame]:
        if self._open is not None:
            parts, part_event, text_event, index = _TEXT_ITEMS[self._open]
            part = _part(self._open, self._text.decode(), self._logprobs)
            self._open = None
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{text_event}.done", **said, **{index: 0})
            yield self._item_event(f"{part_event}.done", part=part, **{index: 0})
            yield self._end_item(status, **{parts: [part]})

    def _call(self, call: ToolCall) -> Iterator[Frame]:
        tool = self._tools.get(call["name"])
        names = {"call_id": call["id"], "name": tool.name if tool else call["name"]}
        names |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        kind, field, text = "function_call", "arguments", call["arguments"]
        if tool and tool.custom:
            given = json.loads(text).get(CUSTOM_INPUT)
            kind, field = "custom_tool_call", "input"
            if isinstance(given, str):
                text = given
        yield self._add_item(kind, "fc", **names, **{field: ""})
        yield self._item_event(f"{kind}_{field}.delta", delta=text)
        yield self._item_event(f"{kind}_{field}.done", name=names["name"], **{field: text})
        yield self._end_item("completed", **{field: text})

    def opening(self) -> Frame:
        return Written(SSE_KEEP_ALIVE, *self._event("created", response=self._response).pieces)

    def keep_alive(self) -> Frame:
        # Codex times a stream out by its events, and does not count comments.
        return self._event("in_progress", response=self._response)

    def start(self, choice: Choice) -> Iterator[Frame]:
        yield self.keep_alive()

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        for kind, text in (("reasoning", token["reasoning"]), ("message", token["text"])):
            if text:
                if self._open != kind:
                    yield from self._open_text(kind)
                self._text += text.encode()
                _, _, text_event, index = _TEXT_ITEMS[kind]
                logprobs = {"logprobs": token_logprobs(token)} if kind == "message" else {}
                for entry in logprobs.get("logprobs", ()):
                    self._logprobs.append(entry)
                yield self._item_event(f"{text_event}.delta", delta=text, **logprobs, **{index: 0})

    def finish(self, choice: Choice) -> Iterator[Frame]:
        calls = self.calls(choice, "call_")
        status = "incomplete" if choice.finish["reason"] == "length" else "completed"
        if not calls and not choice.text and status == "completed":
            yield from self._open_text("message")
        yield from self._close_text(status)
        for call in calls:
            yield from self._call(call)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status != "completed"
            else None,
            "output_text": choice.text,
            "usage": _usage(choice.finish["usage"]),
        }
        made = [generation.function_call(c["id"], c["name"], c["arguments"]) for c in calls]
        said = generation.assistant_message(choice.text, choice.reasoning, made)
        if self._history is not None:
            self._conversations.put(self._response["id"], self._history, said)
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Iterator[Frame]:
        details = openai_error(error)["error"]
        fault = {"code": details["code"] or "server_error", "message": details["message"]}
        event = {"type": "error", "sequence_number": next(self._sequence), "param": error.param}
        yield sse(event | fault | {"error": details}, "error")
        yield self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def keep(self, choice: Choice, token: Token) -> None:
        list(self.token(choice, token))

    def whole(self, choices: list[Choice]) -> JsonObject:
        (choice,) = choices
        list(self.finish(choice))
        return self._response


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, http: Request) -> Response:
    conversations: Conversations = http.app.state.conversations
    earlier = body.previous_response_id
    history = conversations.get(earlier, http.state.lane) if earlier is not None else []
    history += responses_input.messages(body.input)
    tools = responses_input.client_tools(body.tools or [])
    request = responses_input.request(body, history, tools)
    writer = ResponsesWriter(body, tools, conversations, history)
    return Reply([request], writer, stream=body.stream)
