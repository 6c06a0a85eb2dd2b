"""Responses, Claude Messages and Ollama, through their official clients and a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import ollama
import openai
import pytest

from support.models import ANSWER, MODEL, QUESTION, STORY
from support.waiting import wait_for

ASK = QUESTION[0]["content"]
TOO_LONG = [{"role": "user", "content": "word " * 9000}]
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def responses(served):
    with served.openai() as client:
        yield client.responses


@pytest.fixture(scope="module")
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client.messages


@pytest.fixture(params=["", "/ollama"])
def llama(served, request):
    return ollama.Client(served.url + request.param)


def test_responses(responses):
    whole = responses.create(model=MODEL, input=ASK, temperature=0)
    with responses.stream(model=MODEL, input=QUESTION, temperature=0) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == ANSWER
    for response in (whole, streamed):
        assert (response.output_text, response.status) == (ANSWER, "completed")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (37, 8)


def test_a_response_cut_short_is_incomplete(responses):
    response = responses.create(model=MODEL, input=ASK, temperature=0, max_output_tokens=2)
    assert (response.status, response.output_text) == ("incomplete", "The capital")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_response_can_be_continued(responses):
    fields = {"model": MODEL, "temperature": 0, "max_output_tokens": 24}
    first = responses.create(input=ASK, **fields)
    second = responses.create(input="And of Spain?", previous_response_id=first.id, **fields)
    assert "Madrid" in second.output_text
    unstored = responses.create(input=ASK, store=False, **fields)
    with pytest.raises(openai.BadRequestError, match=unstored.id) as refusal:
        responses.create(input="Again", previous_response_id=unstored.id, **fields)
    assert refusal.value.code == "previous_response_not_found"


def test_claude(claude):
    fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 32, **GREEDY}
    with claude.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for message in (claude.create(**fields), streamed):
        assert [(block.type, block.text) for block in message.content] == [("text", ANSWER)]
        assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 8)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == 37
    assert claude.count_tokens(model=MODEL, messages=QUESTION).input_tokens == 37


def test_claude_names_the_stop_sequence(claude):
    fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 32, **GREEDY}
    with claude.stream(**fields, stop_sequences=["of Fra"]) as stream:
        streamed = stream.get_final_message()
    for message in (claude.create(**fields, stop_sequences=["of Fra"]), streamed):
        assert message.content[0].text == "The capital "
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "of Fra")


def test_claudes_errors(claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 9031 tokens >"):
        claude.create(model=MODEL, messages=TOO_LONG, max_tokens=1, stream=True)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.create(model="nope/nope", messages=QUESTION, max_tokens=1)


def test_ollama(llama):
    options = {"temperature": 0, "num_predict": -1}
    whole = llama.chat(MODEL, QUESTION, options=options)
    assert (whole.message.content, whole.done_reason) == (ANSWER, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (37, 8)
    assert whole.total_duration > 0 < whole.eval_duration
    parts = list(llama.generate(f"{MODEL}:latest", ASK, options=options, stream=True))
    assert "".join(part.response for part in parts) == ANSWER
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    raw = llama.generate(MODEL, "One, two, three,", raw=True, options=options | {"num_predict": 1})
    assert (raw.response, raw.done_reason) == (" four", "length")


def test_ollamas_models(llama):
    assert MODEL in [model.model for model in llama.list().models]
    assert [model.model for model in llama.ps().models] == [MODEL]
    shown = llama.show(MODEL)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert "completion" in shown.capabilities
    assert llama.pull(MODEL).status == "success"
    with pytest.raises(ollama.ResponseError, match="nope/nope") as refusal:
        llama.chat("nope/nope", QUESTION)
    assert refusal.value.status_code == 404


def test_ollamas_version_is_bare(served):
    assert all(part.isdigit() for part in served.get("/api/version")["version"].split("."))


def test_an_empty_ollama_request_loads_or_unloads(cluster, models_root):
    llama = ollama.Client(cluster.start(models=models_root).url)
    for ask in (llama.generate, llama.chat):
        assert ask(MODEL, keep_alive="10m").done_reason == "load"
        assert [model.model for model in llama.ps().models] == [MODEL]
        assert [part.done_reason for part in ask(MODEL, keep_alive=0, stream=True)] == ["unload"]
        assert not llama.ps().models
        with pytest.raises(ollama.ResponseError, match="nope/nope"):
            ask("nope/nope")


CHAT, RESPONSES, CLAUDE, OLLAMA = ROUTES = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
]


def body_for(route, messages, limit, *, stream, schema=None, **sampling):
    """The same greedy request in any dialect."""
    sampling["temperature"] = 0
    output = schema and {"type": "json_schema", "schema": schema}
    nested = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"model": MODEL, "stream": stream} | {
        CHAT: {"messages": messages, "max_tokens": limit, "response_format": nested, **sampling},
        RESPONSES: {"input": messages, "max_output_tokens": limit, "text": {"format": output}}
        | sampling,
        CLAUDE: {"messages": messages, "max_tokens": limit, "output_config": {"format": output}}
        | sampling,
        OLLAMA: {
            "messages": messages,
            "format": schema,
            "options": {"num_predict": limit, **sampling},
        },
    }[route]


def pieces(node, route, messages, limit, **fields):
    """The text of each frame of a stream."""
    response = node.http.post(route, json=body_for(route, messages, limit, stream=True, **fields))
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    for frame in (json.loads(line) for line in lines if line.startswith("{")):
        match frame:
            case (
                {"choices": [{"delta": {"content": str(text)}}]}
                | {"type": "response.output_text.delta", "delta": text}
                | {"delta": {"text": text}}
                | {"message": {"content": str(text)}}
            ):
                yield text


@pytest.mark.parametrize("route", ROUTES)
def test_a_limit_past_the_context_is_clamped(served, route):
    assert "".join(pieces(served, route, QUESTION, 32000)) == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_past_the_context_is_refused_with_both_sizes(served, route, stream):
    response = served.http.post(route, json=body_for(route, TOO_LONG, 1, stream=stream))
    assert response.status_code == 400
    assert "prompt is too long: 9031 tokens > 819" in response.text
    assert "maximum context length is 819" in response.text


def test_characters_split_over_tokens_arrive_whole_in_a_batch(served):
    texts = ["🦀🌍", "東京都", "🧭北", "鬱🪁"]

    def said(route, text):
        return "".join(pieces(served, route, QUESTION, 32, schema={"const": text}))

    with ThreadPoolExecutor(len(ROUTES)) as pool:
        assert list(pool.map(said, ROUTES, texts)) == [f'"{text}"' for text in texts]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_hanging_up_stops_generation(served, route, stream):
    def statuses():
        return [tag for tag, _ in served.runners(served.instance_id)]

    endless = body_for(route, STORY, 8000, stream=stream, logit_bias={"49": 100})
    wait_for(lambda: statuses() == ["RunnerReady"], "the runner to be idle")
    with closing(HTTPConnection("127.0.0.1", served.api_port)) as connection:
        connection.request("POST", route, json.dumps(endless))
        wait_for(lambda: statuses() == ["RunnerRunning"], "the runner to be busy")
    wait_for(lambda: statuses() == ["RunnerReady"], "the runner to be idle", seconds=30)
