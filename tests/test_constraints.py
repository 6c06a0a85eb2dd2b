"""Structured output and forced tool calls, from a real model through each official client."""

import json
from typing import Literal

import anthropic
import ollama
import pytest
from pydantic import BaseModel, Field

import exo_rs
from models.test_llama import LLAMA
from support import tiny
from support.models import MODEL, QUESTION
from support.runners import Runners, pipeline, tensor, token_ids


class City(BaseModel, extra="forbid"):
    name: str = Field(max_length=12)
    size: Literal["small", "large"]
    is_capital: bool


SCHEMA = City.model_json_schema()
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("describe", "visit")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ASKING = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 120}


@pytest.fixture(scope="module")
def gpt(served):
    with served.openai() as client:
        yield client


def test_chat_output(gpt):
    reply = gpt.chat.completions.parse(**ASKING | {"temperature": 1}, n=2, response_format=City)
    assert [type(choice.message.parsed) for choice in reply.choices] == [City, City]
    fields = ASKING | {"messages": [{"role": "user", "content": 'Repeat this JSON: {"a": 1}'}]}
    reply = gpt.chat.completions.create(**fields, response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_chat_calls_and_their_result(gpt):
    named = {"type": "function", "function": {"name": "visit"}}
    with gpt.chat.completions.stream(**ASKING, tools=TOOLS, tool_choice=named) as events:
        (choice,) = events.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
    City.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call.model_dump()]}, result]
    (choice,) = gpt.chat.completions.create(
        **ASKING | {"messages": history},
        tools=TOOLS,
        tool_choice="required",
    ).choices
    assert choice.finish_reason == "tool_calls" and len(choice.message.tool_calls) == 1


def test_responses(gpt):
    fields = {"model": MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 120}
    assert isinstance(gpt.responses.parse(**fields, text_format=City).output_parsed, City)
    tools = [{"type": "function"} | function for function in FUNCTIONS]
    named = {"type": "function", "name": "visit"}
    (call,) = gpt.responses.create(**fields, tools=tools, tool_choice=named).output
    assert call.name == "visit" and City.model_validate_json(call.arguments)


def test_claude(served):
    fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 120, "extra_body": {"seed": 1}}
    tools = [{"name": "visit", "input_schema": SCHEMA}]
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        output = {"format": {"type": "json_schema", "schema": SCHEMA}}
        (block,) = client.messages.create(**fields, output_config=output).content
        City.model_validate_json(block.text)
        choice = {"type": "any"}
        message = client.messages.create(**fields, tools=tools, tool_choice=choice)
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "visit") and City(**use.input)


def test_ollama(served):
    reply = ollama.Client(served.url).chat(MODEL, QUESTION, format=SCHEMA, options={"seed": 1})
    City.model_validate_json(reply.message.content)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "no tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x9"}}}, "x9"),
        (schema_format(None), "with a schema"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"type": "string", "pattern": "("}), "regex"),
        (schema_format({"$ref": "other.json"}), "other.json"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(served, fields, cause):
    response = served.http.post("/v1/chat/completions", json=ASKING | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_in_a_notebook(model_dir):
    model = exo_rs.Model.load(model_dir)
    pieces = model.chat(QUESTION, json_schema={"enum": ["Oslo", "Paris"]}, temperature=0)
    assert "".join(piece.text for piece in pieces) == '"Paris"'
    with pytest.raises(exo_rs.InvalidRequestError, match="no tool"):
        model.chat(QUESTION, tool_choice="required")


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_random_weights_keep_to_a_schema_batched_split_and_resumed(kernels, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    free = {"prompt": {"text": "Once"}, "max_tokens": 400, "sampling": {"seed": 5}}
    held, replies = free | {"json_schema": SCHEMA}, []
    for split in (pipeline(0, 3), pipeline(0, 1, 3), tensor(1, 2)):
        with Runners(folder, split, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
            _, events = runners.run(free | {"max_tokens": 30}, held)
            (rest,) = runners.run(held | {"resume": token_ids(events)[:9]})
        assert token_ids(rest) == token_ids(events)[9:]
        replies.append("".join(event.get("text", "") for event in events))
    assert City.model_validate_json(replies[0]) and replies == replies[:1] * 3
