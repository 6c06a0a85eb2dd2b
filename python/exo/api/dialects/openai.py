"""What OpenAI's Chat Completions and Completions have in common."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field
from pydantic_core import to_json

from exo.api import generation, unsupported
from exo.api.dialects.constraints import Constrained
from exo.api.durations import KeepAlive
from exo.api.errors import ApiError, JsonObject, invalid, openai_error
from exo.api.reply import Choice, Writer, sse
from exo.api.routing import WHOLE, Body, Count, Limit, ModelName
from exo.api.written import Frame, WrittenList
from exo_rs.types import Prompt, PromptToken, Request, TokenLogprobs

DONE = b"data: [DONE]\n\n"

Choices = Annotated[int, Field(ge=1, le=generation.MAX_CHOICES), WHOLE]


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAiRequest(generation.Sampling, Constrained):
    unsupported = unsupported.OPENAI

    model: ModelName
    max_tokens: Limit | None = None
    n: Choices | None = None
    stop: generation.Stop = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # vLLM's
    prompt_logprobs: Count | None = None
    include_stop_str_in_output: bool | None = None
    # llama.cpp's
    n_predict: Limit | None = None
    n_cmpl: Choices | None = None
    n_probs: Count | None = None
    # LM Studio's
    ttl: KeepAlive = None

    @property
    def choices_per_prompt(self) -> int:
        return self.n_cmpl or self.n or 1

    def request(
        self, prompt: Prompt, *, max_tokens: int | None, top_logprobs: int | None
    ) -> Request:
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "prompt_logprobs cannot be streamed")
        request = generation.request(
            self.model,
            prompt,
            self,
            max_tokens=generation.first_given(self.n_predict, max_tokens),
            stop=self.stop,
            top_logprobs=self.n_probs or top_logprobs,
            json_schema=self.constraint.json_schema,
            grammar=self.constraint.grammar,
        )
        request["prompt_logprobs"] = self.prompt_logprobs
        request["keep_alive"] = self.ttl or None
        return request


def _ranked(scores: TokenLogprobs | None, alternatives: int) -> JsonObject | None:
    """A prompt's token and the likeliest in its place, by id, as vLLM gives them."""
    if scores is None:
        return None
    entries: JsonObject = {}
    ranked = [(scores["rank"], scores["chosen"]), *enumerate(scores["top"][:alternatives], 1)]
    for rank, entry in ranked:
        described = {"logprob": entry["logprob"], "rank": rank, "decoded_token": entry["token"]}
        entries.setdefault(str(entry["id"]), described)
    return entries


def usage(choices: list[Choice], per_prompt: int) -> JsonObject:
    """Counts each prompt once, though it has `per_prompt` choices."""
    counts = [choice.finish["usage"] for choice in choices]
    prompt = sum(count["prompt_tokens"] for count in counts[::per_prompt])
    completion = sum(count["completion_tokens"] for count in counts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(count["cached_tokens"] for count in counts[::per_prompt]),
            "audio_tokens": 0,
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(count["reasoning_tokens"] for count in counts),
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }


def generation_stats(choice: Choice, bytes_key: str) -> JsonObject:
    counts, stats = choice.finish["usage"], choice.finish["stats"]
    cached, prompt = counts["cached_tokens"], counts["prompt_tokens"]
    # A prompt's last token is always run, since the reply starts from its logits.
    hit = "none" if cached == 0 else "exact" if cached >= prompt - 1 else "partial"
    return {
        "prompt_tps": stats["prompt_tps"],
        "generation_tps": stats["generation_tps"],
        "prompt_tokens": prompt,
        "generation_tokens": counts["completion_tokens"],
        "peak_memory_usage": {bytes_key: stats["peak_memory_bytes"]},
        "prefix_cache_hit": hit,
    }


class OpenAiWriter(Writer):
    whole_object: str
    chunk_object: str

    def __init__(self, request: OpenAiRequest) -> None:
        super().__init__(request.model)
        self.field_names = dict.fromkeys(("json_schema", "grammar"), request.constraint.field)
        self._per_prompt = request.choices_per_prompt
        self._stream_usage = request.stream_options and request.stream_options.include_usage
        self._includes_stop = request.include_stop_str_in_output
        self._prompt_logprobs = request.prompt_logprobs
        self._prompt_scores: dict[int, WrittenList] = defaultdict(WrittenList)

    def held_bytes(self) -> int:
        return sum(scores.size for scores in self._prompt_scores.values())

    def keep_prompt(self, choice: Choice, tokens: list[PromptToken]) -> None:
        if self._prompt_logprobs is not None:
            for token in tokens:
                ranked = _ranked(token["logprobs"], self._prompt_logprobs)
                self._prompt_scores[choice.index].append(ranked)

    def prompt_scores(self, choice: Choice) -> JsonObject:
        """vLLM's member of a reply, if the request asked for it."""
        if self._prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": self._prompt_scores[choice.index]}

    def stop_text(self, choice: Choice) -> str:
        """The stop string that ended the reply, if the request wants it in the text."""
        return (self._includes_stop and choice.finish["stop_sequence"]) or ""

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        return {
            "id": self.command_id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def body(self, choices: list[Choice], written: list[JsonObject]) -> JsonObject:
        counts = usage(choices, self._per_prompt)
        return self._envelope(self.whole_object, written) | {"usage": counts}

    def chunk(self, written: JsonObject) -> bytes:
        return sse(self._envelope(self.chunk_object, [written]))

    def start(self, choice: Choice) -> Iterator[Frame]:
        yield from self.progress(0, choice.prompt_tokens or 0)

    def progress(self, processed_tokens: int, total_tokens: int) -> Iterator[Frame]:
        counts = {"processed_tokens": processed_tokens, "total_tokens": total_tokens}
        chunk = {"PrefillProgressChunk": {"model": self.model, **counts}}
        yield b": prefill_progress %s\n\n" % to_json(chunk)

    def end(self, choices: list[Choice]) -> Iterator[Frame]:
        if self._stream_usage:
            counts = usage(choices, self._per_prompt)
            yield sse(self._envelope(self.chunk_object, []) | {"usage": counts})
        yield b": generation_stats %s\n\n" % to_json(generation_stats(choices[0], "in_bytes"))
        yield DONE

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield sse(openai_error(error))
        yield DONE
