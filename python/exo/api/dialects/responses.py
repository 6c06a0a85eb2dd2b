"""OpenAI's Responses API: the route, its reply, and the conversations that it remembers."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count

from fastapi import Request, Response
from pydantic_core import to_json

from exo.api import generation
from exo.api.dialects import responses_input
from exo.api.dialects.responses_input import CUSTOM_INPUT, ClientTool, ResponsesRequest
from exo.api.errors import ApiError, JsonObject, openai_error
from exo.api.reply import Choice, Reply, Writer, sse, token_logprobs
from exo.api.routing import ThisNode, new_router
from exo_rs.types import Token, ToolCall, Usage

MAX_STORED_BYTES = 64 * 1024 * 1024
MAX_STORED_RESPONSES = 1024

router = new_router("OpenAI")


class Conversations:
    """What `previous_response_id` continues. It is in memory only; the least recent goes first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def get(self, response_id: str) -> list[JsonObject]:
        if response_id not in self._stored:
            message = f"Previous response with id {response_id!r} not found on this node."
            kind = "previous_response_not_found"
            raise ApiError(400, message, param="previous_response_id", kind=kind)
        self._stored.move_to_end(response_id)
        return list(json.loads(self._stored[response_id]))

    def put(self, response_id: str, messages: list[JsonObject]) -> None:
        self._stored[response_id] = text = to_json(messages)
        self._bytes += len(text)
        while self._bytes > MAX_STORED_BYTES or len(self._stored) > MAX_STORED_RESPONSES:
            self._bytes -= len(self._stored.popitem(last=False)[1])


def _usage(counts: Usage) -> JsonObject:
    return {
        "input_tokens": counts["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": counts["cached_tokens"]},
        "output_tokens": counts["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
        "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
    }


def _part(kind: str, tokens: list[Token]) -> JsonObject:
    if kind == "reasoning":
        return {"type": "summary_text", "text": "".join(token["reasoning"] for token in tokens)}
    text = "".join(token["text"] for token in tokens)
    return {
        "type": "output_text",
        "text": text,
        "annotations": [],
        "logprobs": token_logprobs(tokens),
    }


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
        remember: Callable[[str, JsonObject], None],
    ) -> None:
        super().__init__(request.model)
        self._tools = tools
        self._remember = remember
        self._streaming = request.stream
        self._sequence = count()
        self._output: list[JsonObject] = []
        #: The kind of the text item that is open, and its tokens.
        self._open: str | None = None
        self._tokens: list[Token] = []
        echoed = {"instructions", "previous_response_id", "max_output_tokens", "metadata"}
        given = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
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
            "tools": given.get("tools") or [],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
        } | request.model_dump(include=echoed | {"temperature", "top_p"})

    def _event(self, name: str, /, **fields: object) -> bytes:
        if not self._streaming:
            return b""
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _item_event(self, name: str, /, **fields: object) -> bytes:
        index = len(self._output) - 1
        return self._event(name, item_id=self._output[index]["id"], output_index=index, **fields)

    def _add_item(self, kind: str, prefix: str, **fields: object) -> bytes:
        index = len(self._output)
        item_id = f"{prefix}_{self.command_id}" + (f"_{index}" if index else "")
        self._output.append({"type": kind, "id": item_id, "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=index, item=self._output[index])

    def _end_item(self, status: str, **fields: object) -> bytes:
        index = len(self._output) - 1
        self._output[index] |= {"status": status, **fields}
        return self._event("output_item.done", output_index=index, item=self._output[index])

    def _open_text(self, kind: str) -> Iterator[bytes]:
        yield from self._close_text("completed")
        self._open, self._tokens = kind, []
        if kind == "reasoning":
            yield self._add_item(kind, "rs", summary=[])
        else:
            yield self._add_item(kind, "item", role="assistant", content=[])
        _, part_event, _, index = _TEXT_ITEMS[kind]
        yield self._item_event(f"{part_event}.added", part=_part(kind, []), **{index: 0})

    def _close_text(self, status: str) -> Iterator[bytes]:
        if self._open is not None:
            parts, part_event, text_event, index = _TEXT_ITEMS[self._open]
            part, self._open = _part(self._open, self._tokens), None
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{text_event}.done", **said, **{index: 0})
            yield self._item_event(f"{part_event}.done", part=part, **{index: 0})
            yield self._end_item(status, **{parts: [part]})

    def _call(self, call: ToolCall) -> Iterator[bytes]:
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

    def opening(self) -> bytes:
        return super().opening() + self._event("created", response=self._response)

    def keep_alive(self) -> bytes:
        # Codex times a stream out by its events, and does not count comments.
        return self._event("in_progress", response=self._response)

    def start(self, choice: Choice) -> Iterator[bytes]:
        yield self.keep_alive()

    def token(self, choice: Choice, token: Token) -> Iterator[bytes]:
        for kind, text in (("reasoning", token["reasoning"]), ("message", token["text"])):
            if text:
                if self._open != kind:
                    yield from self._open_text(kind)
                self._tokens.append(token)
                _, _, text_event, index = _TEXT_ITEMS[kind]
                logprobs = {"logprobs": token_logprobs([token])} if kind == "message" else {}
                yield self._item_event(f"{text_event}.delta", delta=text, **logprobs, **{index: 0})

    def finish(self, choice: Choice) -> Iterator[bytes]:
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
        self._remember(self._response["id"], said)
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Iterator[bytes]:
        details = openai_error(error)["error"]
        fault = {"code": details["code"] or "server_error", "message": details["message"]}
        event = {"type": "error", "sequence_number": next(self._sequence), "param": error.param}
        yield sse(event | fault | {"error": details}, "error")
        yield self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def whole(self, choices: list[Choice]) -> JsonObject:
        (choice,) = choices
        for token in choice.tokens:
            list(self.token(choice, token))
        list(self.finish(choice))
        return self._response


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, node: ThisNode, http: Request) -> Response:
    conversations: Conversations = http.app.state.conversations
    earlier = body.previous_response_id
    history = conversations.get(earlier) if earlier is not None else []
    history += responses_input.messages(body.input)
    tools = responses_input.client_tools(body.tools or [])

    def remember(response_id: str, reply: JsonObject) -> None:
        if body.store is not False:
            conversations.put(response_id, [*history, reply])

    request = responses_input.request(body, history, tools)
    return Reply(node, [request], ResponsesWriter(body, tools, remember), stream=body.stream)
