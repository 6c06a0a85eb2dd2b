"""OpenAI Completions: text or tokens, continued with no chat template."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from fastapi import Response

from exo.api import generation
from exo.api.dialects.openai import OpenAiRequest, OpenAiWriter
from exo.api.errors import JsonObject, invalid
from exo.api.reply import Choice, Reply
from exo.api.routing import Count, Items, ThisNode, new_router
from exo_rs.types import Token

#: OpenAI's default for this route alone.
DEFAULT_MAX_TOKENS = 16

router = new_router("OpenAI")


class CompletionRequest(OpenAiRequest):
    prompt: str | Items[Count] | Items[str] | Items[Items[Count]]
    max_tokens: Count | None = DEFAULT_MAX_TOKENS
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: Count | None = None
    suffix: str | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        given = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        each = cast(Sequence[str | list[int]], [given] if is_one else given)
        if len(each) * (self.n or 1) > generation.MAX_CHOICES:
            raise invalid("prompt", f"prompts times n must be at most {generation.MAX_CHOICES}")
        return each


class CompletionWriter(OpenAiWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, echoes: list[str]) -> None:
        super().__init__(request)
        self._echoes = echoes
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def _logprobs(self, choice: Choice, tokens: list[Token]) -> JsonObject | None:
        columns: defaultdict[str, list[object]] = defaultdict(list)
        for logprobs in filter(None, (token["logprobs"] for token in tokens)):
            chosen = logprobs["chosen"]
            columns["tokens"].append(chosen["token"])
            columns["token_logprobs"].append(chosen["logprob"])
            columns["top_logprobs"].append(
                {top["token"]: top["logprob"] for top in logprobs["top"]}
            )
            columns["text_offset"].append(self._offsets[choice.index])
            self._offsets[choice.index] += len(chosen["token"])
        return columns or None

    def _written(
        self, choice: Choice, text: str, tokens: list[Token], reason: str | None = None
    ) -> JsonObject:
        logprobs = self._logprobs(choice, tokens)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def whole(self, choices: list[Choice]) -> JsonObject:
        written = [
            self._written(choice, echo + choice.text, choice.tokens, choice.finish["reason"])
            for choice, echo in zip(choices, self._echoes, strict=True)
        ]
        return self.body(choices, written)

    def start(self, choice: Choice) -> Iterator[bytes]:
        yield from super().start(choice)
        if echo := self._echoes[choice.index]:
            yield self.chunk(self._written(choice, echo, []))

    def token(self, choice: Choice, token: Token) -> Iterator[bytes]:
        if token["text"] or token["logprobs"]:
            yield self.chunk(self._written(choice, token["text"], [token]))

    def finish(self, choice: Choice) -> Iterator[bytes]:
        yield self.chunk(self._written(choice, "", [], choice.finish["reason"]))


@router.post("/v1/completions")
@router.post("/ollama/v1/completions", include_in_schema=False)
async def completions(body: CompletionRequest, node: ThisNode) -> Response:
    """Continues text as it stands."""
    prompts, count = body.prompts(), body.n or 1
    of_tokens = any(isinstance(prompt, list) for prompt in prompts)
    generation.refuse_unsupported(
        suffix=body.suffix,
        best_of=body.best_of not in (None, count),
        echo=body.echo and (of_tokens or body.logprobs is not None),
    )
    requests = [
        generation.request(
            body.model,
            {"text": prompt} if isinstance(prompt, str) else {"tokens": prompt},
            body,
            max_tokens=body.max_tokens,
            stop=body.stop,
            top_logprobs=body.logprobs,
        )
        for prompt in prompts
    ]
    echoes = [str(prompt) if body.echo else "" for prompt in prompts for _ in range(count)]
    return Reply(node, requests, CompletionWriter(body, echoes), stream=body.stream, n=count)
