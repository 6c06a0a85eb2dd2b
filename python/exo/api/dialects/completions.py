"""OpenAI Completions: text or tokens, continued with no chat template."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from fastapi import Response
from pydantic_core import to_json

from exo.api import generation
from exo.api.dialects.openai import OpenAiRequest, OpenAiWriter
from exo.api.errors import JsonObject, invalid
from exo.api.reply import Choice, Reply
from exo.api.routing import Count, Items, TokenIds, prompt_router
from exo.api.written import Frame, Written, WrittenList, write
from exo_rs import _native
from exo_rs.types import Token

#: OpenAI's default for this route alone.
DEFAULT_MAX_TOKENS = 16

router = prompt_router("OpenAI", takes_token_ids=True)


class CompletionRequest(OpenAiRequest):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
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


def _written(
    choice: Choice, text: str | Written, columns: JsonObject, reason: str | None = None
) -> JsonObject:
    return {
        "index": choice.index,
        "text": text,
        "logprobs": columns or None,
        "finish_reason": reason,
    }


class CompletionWriter(OpenAiWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, prompts: Sequence[str | list[int]]) -> None:
        super().__init__(request)
        #: For each prompt, a JSON string without its closing quote.
        self._echoes = [_native._write_json(each)[:-1] for each in prompts if request.echo]
        self._offsets: defaultdict[int, int] = defaultdict(int)
        self._columns: dict[tuple[int, str], WrittenList] = defaultdict(WrittenList)

    def held_bytes(self) -> int:
        return sum(map(len, self._echoes)) + sum(column.size for column in self._columns.values())

    def _logprobs(self, choice: Choice, token: Token) -> JsonObject:
        """The token's entry in each column."""
        if not (logprobs := token["logprobs"]):
            return {}
        chosen, offset = logprobs["chosen"], self._offsets[choice.index]
        self._offsets[choice.index] += len(chosen["token"])
        return {
            "tokens": chosen["token"],
            "token_logprobs": chosen["logprob"],
            "top_logprobs": {top["token"]: top["logprob"] for top in logprobs["top"]},
            "text_offset": offset,
        }

    def _after_echo(self, choice: Choice, text: str) -> str | Written:
        if not self._echoes:
            return text
        return Written(self._echoes[choice.index // self._per_prompt], to_json(text)[1:])

    def keep(self, choice: Choice, token: Token) -> None:
        for name, entry in self._logprobs(choice, token).items():
            self._columns[choice.index, name].append(entry)

    def whole(self, choices: list[Choice]) -> JsonObject:
        written = []
        for choice in choices:
            kept = self._columns.items()
            columns = {name: column for (index, name), column in kept if index == choice.index}
            text = self._after_echo(choice, choice.text)
            written.append(_written(choice, text, columns, choice.finish["reason"]))
        return self.body(choices, written)

    def start(self, choice: Choice) -> Iterator[Frame]:
        yield from super().start(choice)
        if self._echoes:
            chunk = self._envelope(
                self.chunk_object, [_written(choice, self._after_echo(choice, ""), {})]
            )
            yield Written(b"data: ", *write(chunk).pieces, b"\n\n")

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        if token["text"] or token["logprobs"]:
            columns = {name: [entry] for name, entry in self._logprobs(choice, token).items()}
            yield self.chunk(_written(choice, token["text"], columns))

    def finish(self, choice: Choice) -> Iterator[Frame]:
        yield self.chunk(_written(choice, "", {}, choice.finish["reason"]))


@router.post("/v1/completions")
@router.post("/ollama/v1/completions", include_in_schema=False)
async def completions(body: CompletionRequest) -> Response:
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
    return Reply(requests, CompletionWriter(body, prompts), stream=body.stream, n=count)
