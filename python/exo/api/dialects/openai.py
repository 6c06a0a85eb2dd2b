"""What OpenAI's Chat Completions and Completions have in common."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field
from pydantic_core import to_json

from exo.api.errors import ApiError, JsonObject, openai_error
from exo.api.generation import MAX_CHOICES, Sampling, Stop
from exo.api.reply import Choice, Writer, sse
from exo.api.routing import Body, Count, ModelName
from exo.api.written import Frame

DONE = b"data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAiRequest(Sampling):
    model: ModelName
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Stop = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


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
        self._per_prompt = request.n or 1
        self._stream_usage = request.stream_options and request.stream_options.include_usage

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
