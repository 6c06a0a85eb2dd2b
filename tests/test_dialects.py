"""Responses, Claude Messages and Ollama, through their official clients and a real model."""

import anthropic
import ollama
import openai
import pytest

from support.models import ANSWER, MODEL, QUESTION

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
    message = claude.create(
        model=MODEL, messages=QUESTION, max_tokens=32, stop_sequences=["of Fra"], **GREEDY
    )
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
