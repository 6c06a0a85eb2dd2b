"""vLLM's tokenizer routes, which also take llama.cpp's fields. The model's runner does the work."""

import asyncio
import json
import uuid
from abc import abstractmethod
from pathlib import Path

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from exo.api import unsupported
from exo.api.dialects.chat_input import Conversation
from exo.api.errors import ApiError, JsonObject, invalid
from exo.api.events import generating
from exo.api.routing import Body, Items, ModelName, ThisNode, TokenIds, Work, prompt_router
from exo.api.written import Written, WrittenList, send_json
from exo.state import context_of, download_of
from exo_rs import Node, _native, types

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")

router = prompt_router("Tokenizer", takes_token_ids=True)


class TokenizeRequest(unsupported.Screened, Conversation):
    unsupported = unsupported.TOKENIZE

    model: ModelName | None = None
    prompt: str | None = None
    messages: Items[JsonObject] = []  # noqa: RUF012
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    #: llama.cpp's names for `prompt`, `add_special_tokens` and `return_token_strs`.
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool | None = None


class DetokenizeRequest(Body):
    model: ModelName | None = None
    tokens: TokenIds


def _model(node: Node, named: str | None) -> str:
    """The servers that these routes come from have one model, so their clients name none."""
    if named is not None:
        return named
    placed = [card["modelId"] for card in node.placed_models() if "TextGeneration" in card["tasks"]]
    if len(placed) != 1:
        message = f"model is required unless one language model is placed, and {len(placed)} are"
        raise invalid("model", message)
    return str(placed[0])


class _Echo(Work):
    """Has the runner tokenize a prompt, and compute nothing."""

    def __init__(self, model: str, prompt: types.Prompt, *, add_special_tokens: bool) -> None:
        request: types.Request = {
            "model": model,
            "prompt": prompt,
            "add_special_tokens": add_special_tokens,
            "echo": True,
            "count_only": True,
            # Routing must not expect the prompt in the runner's cache.
            "use_prefix_cache": False,
        }
        self._request = _native._Request(request)
        super().__init__(self._request.cost)
        self._model = model
        self._is_empty = prompt in ({"text": ""}, {"tokens": []})

    @abstractmethod
    def keep(self, tokens: list[types.PromptToken]) -> None: ...

    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def whole(self, card: JsonObject) -> JsonObject: ...

    def on_event(self, index: int, event: types.Event) -> None:
        if event["type"] == "prompt_tokens":
            self.keep(event["tokens"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        card = await scope["app"].state.node.resolve_model(self._model)
        requests, command_id = [self._request], str(uuid.uuid4())
        with generating(scope, receive, requests, command_id, self, in_metrics=False) as events:
            try:
                while not events.have_finished:
                    await events.wait()
            except ApiError as refusal:
                # A runner refuses a prompt of no tokens, which here has an answer.
                if not (self._is_empty and refusal.param == "prompt"):
                    raise
            await send_json(send, self.whole(card))


class _Tokenize(_Echo):
    def __init__(self, model: str, body: TokenizeRequest, http: Request) -> None:
        text = body.content if body.prompt is None else body.prompt
        if (text is None) == (not body.messages):
            raise invalid("prompt", "the body needs either a prompt or messages")
        given = body.add_special if body.add_special_tokens is None else body.add_special_tokens
        if given and text is None:
            raise invalid("add_special_tokens", "add_special_tokens does not apply to messages")
        prompt: types.Prompt = body.chat_prompt(http) if text is None else {"text": text}
        # vLLM adds them unless it is told not to, and llama.cpp only when it is told to.
        is_added = body.content is None if given is None else given
        super().__init__(model, prompt, add_special_tokens=is_added)
        self._with_pieces = body.with_pieces
        self._with_texts = body.return_token_strs
        self._count = 0
        self._tokens = WrittenList()
        self._texts = WrittenList()

    def keep(self, tokens: list[types.PromptToken]) -> None:
        self._count += len(tokens)
        for token in tokens:
            number, text = token["id"], token["text"]
            self._tokens.append({"id": number, "piece": text} if self._with_pieces else number)
            if self._with_texts:
                self._texts.append(text)

    def held_bytes(self) -> int:
        return self._tokens.size + self._texts.size

    def whole(self, card: JsonObject) -> JsonObject:
        return {
            "count": self._count,
            "max_model_len": context_of(card),
            "tokens": self._tokens,
            "token_strs": self._texts if self._with_texts else None,
        }


class _Detokenize(_Echo):
    def __init__(self, model: str, tokens: list[int]) -> None:
        super().__init__(model, {"tokens": tokens}, add_special_tokens=False)
        #: The pieces of a JSON string, without its quotes.
        self._pieces: list[bytes] = []
        self._size = 0

    def keep(self, tokens: list[types.PromptToken]) -> None:
        self._pieces.append(_native._write_json("".join(it["text"] for it in tokens))[1:-1])
        self._size += len(self._pieces[-1])

    def held_bytes(self) -> int:
        return self._size

    def whole(self, card: JsonObject) -> JsonObject:
        text = Written(b'"', *self._pieces, b'"')
        return {"prompt": text, "content": text}


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, http: Request, node: ThisNode) -> Response:
    """The token ids of a text or a conversation, even past the context."""
    return _Tokenize(_model(node, body.model), body, http)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, node: ThisNode) -> Response:
    """The text of token ids, special tokens included."""
    return _Detokenize(_model(node, body.model), body.tokens)


def _read_config(folder: str, model_id: str) -> JsonObject:
    """`tokenizer_config.json`, with the chat template wherever that is kept."""
    if text := _native._gguf_tokenizer_config(folder):
        config = dict(json.loads(text))
        return config | {"chat_template": config["chat_template"].get("default")}
    path = Path(folder, "tokenizer_config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
        path = Path(folder, "chat_template.jinja")
        template = path.read_text("utf-8") if path.is_file() else config.get("chat_template")
    except (OSError, ValueError, TypeError) as cause:
        message = f"cannot read {path.name} of {model_id}: {cause}"
        raise ApiError.of_kind("unavailable", message, None) from None
    return config | {"chat_template": template}


def _read_info(node: Node, model_id: str) -> JsonObject:
    found = download_of(json.loads(node.state_json()), node.id, model_id)
    if found is None or found[0] != "DownloadCompleted":
        message = f"{model_id} is not downloaded on this node; ask one of the nodes that run it"
        raise ApiError.of_kind("model_not_found", message, "model")
    config = _read_config(found[1]["modelDirectory"], model_id)
    info = {name: config.get(name) for name in ("tokenizer_class", "chat_template")}
    for name in SPECIAL_TOKENS:
        token = config.get(name)
        info[name] = token.get("content") if isinstance(token, dict) else token
    return info


@router.get("/tokenizer_info")
async def tokenizer_info(node: ThisNode, model: str | None = None) -> JsonObject:
    """The special tokens and the chat template, from this node's copy of the model."""
    card = await node.resolve_model(_model(node, model))
    return await asyncio.to_thread(_read_info, node, card["modelId"])
