"""`Node` and `Model` take the same arguments, and give the same results."""

import asyncio
import inspect
import re
import subprocess
import sys
import uuid
from typing import Literal

import numpy as np
import pytest
import pytest_asyncio
from pydantic import BaseModel

import exo_rs
from models import encoders
from models.cases import CASES
from support import tiny
from support.nodes import environment, free_port

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{{ mood }} {{ enable_thinking }} {{ reasoning_effort }}"
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE
)
TOOLS = [{"type": "function", "function": {"name": "wave", "parameters": {"type": "object"}}}]
PLAIN = {"max_tokens": 12, "temperature": 1, "seed": 1}
ENDING = {"logit_bias": {tiny.END: 100}}


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]


class Owner(BaseModel, extra="forbid"):
    pet: Pet
    happy: bool


#: For each option of `chat`: a value, and what else it needs to have an effect.
OPTIONS = {
    "max_tokens": (3, {}),
    "min_tokens": (3, ENDING),
    "stop": ("aa", {"regex": "ba{6}"}),
    "stop_token_ids": ([5], {"logit_bias": {5: 100}}),
    "ignore_eos": (True, ENDING),
    "seed": (2, {}),
    "temperature": (0.1, {}),
    "top_p": (0.1, {}),
    "top_k": (2, {}),
    "min_p": (0.9, {}),
    "repetition_penalty": (0.2, {}),
    "repetition_context_size": (1, {"repetition_penalty": 0.2}),
    "presence_penalty": (-2, {"temperature": 0}),
    "frequency_penalty": (-2, {"temperature": 0}),
    "logit_bias": ({7: 100}, {}),
    "top_logprobs": (2, {}),
    "json_schema": (Pet, {}),
    "regex": ("[0-9]{4}", {}),
    "grammar": ('root ::= "yes" | "no"', {}),
    "choices": (["red", "green"], {}),
    "tools": (TOOLS, {}),
    "tool_choice": ({"name": "absent"}, {"tools": TOOLS}),
    "enable_thinking": (False, {}),
    "reasoning_effort": ("high", {}),
    "chat_template_kwargs": ({"mood": "cheerful"}, {}),
    "add_generation_prompt": (False, {}),
    "continue_final_message": (True, {}),
    "truncate": (True, {"messages": [*CHAT, {"role": "assistant", "content": "a" * 3000}, *CHAT]}),
    "echo": (True, {}),
    "prompt_logprobs": (1, {}),
    "use_prefix_cache": (False, {}),
    "speculate": (False, {}),
    "parallel_tool_calls": (False, {"tools": TOOLS}),
}
#: The first two change only speed, and this model never makes two calls.
UNSEEN = {"use_prefix_cache", "speculate", "parallel_tool_calls"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    chat = CASES["mistral"].write(root / "tiny--chat")
    (chat / "chat_template.jinja").write_text(TEMPLATE)
    encoders.write(root / "tiny--embedder", "mpnet")
    encoders.write(root / "tiny--reranker", "mpnet-reranker")
    return root


@pytest.fixture(scope="module")
def model(root):
    with exo_rs.Model.load(root / "tiny--chat", threads=1) as model:
        yield model


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def node(root, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(root))
        started = await exo_rs.Node.start(
            home=tmp_path_factory.mktemp("home"),
            namespace=uuid.uuid4().hex,
            interfaces=["lo"],
            zenoh_port=0,
            discovery_port=free_port(),
            offline=True,
            threads=1,
        )
    async with started:
        yield started


def from_model(start):
    try:
        reply = start()
        tokens = [(token.token, token.text, token.logprobs) for token in reply]
    except exo_rs.ExoError as error:
        return type(error), error.param
    prompt = [(token.token, token.logprobs) for token in reply.prompt_tokens]
    return tokens, prompt, reply.finish_reason, reply.usage["prompt_tokens"]


async def from_node(start):
    try:
        *events, end = [event async for event in start()]
    except exo_rs.ExoError as error:
        return type(error), error.param
    tokens = [(it["id"], it["text"], it["logprobs"]) for it in events if it["type"] == "token"]
    prompt = [(token["id"], token["logprobs"]) for it in events for token in it.get("tokens", [])]
    return tokens, prompt, end["reason"], end["usage"]["prompt_tokens"]


@pytest.mark.parametrize("name", ["chat", "complete", "embed", "rerank", "generate_image"])
async def test_the_signatures_differ_only_by_the_model(name):
    _, first, *rest = inspect.signature(getattr(exo_rs.Node, name)).parameters.values()
    _, *expected = inspect.signature(getattr(exo_rs.Model, name)).parameters.values()
    assert (first.name, rest) == ("model", expected)


async def test_every_documented_option_is_tried():
    documented = set(re.findall(r"`([a-z_]+)[`=]", exo_rs.Model.chat.__doc__)) - {"image_url"}
    parameters = inspect.signature(exo_rs.Model.chat).parameters.values()
    named = {it.name for it in parameters if it.kind == it.KEYWORD_ONLY}
    assert documented | named == set(OPTIONS)


@pytest.mark.parametrize("name", OPTIONS)
async def test_an_option_of_chat_has_the_same_effect_on_both(model, node, name):
    value, others = OPTIONS[name]
    without = {"messages": CHAT} | PLAIN | others
    options = without | {name: value}
    expected = from_model(lambda: model.chat(**options))
    assert await from_node(lambda: node.chat("tiny/chat", **options)) == expected
    assert (expected[0] is exo_rs.InvalidRequestError) == (name == "tool_choice")
    assert (expected == from_model(lambda: model.chat(**without))) == (name in UNSEEN)


@pytest.mark.parametrize("prompt", ["Once", [1, 2, 3]])
async def test_both_complete(model, node, prompt):
    expected = from_model(lambda: model.complete(prompt, echo=True, **PLAIN))
    assert len(expected[1]) == len(prompt)
    assert (
        await from_node(lambda: node.complete("tiny/chat", prompt, echo=True, **PLAIN)) == expected
    )
    with pytest.raises(exo_rs.InvalidRequestError, match="a string or a list of token ids"):
        node.complete("tiny/chat", CHAT)


async def test_both_embed(node, root):
    texts = [*encoders.TEXTS, [0, 9, 2], "long " * 100]
    with exo_rs.Model.load(root / "tiny--embedder", threads=1) as model:
        for options in ({"truncate": True}, {"truncate": True, "dimensions": 8}):
            found = await node.embed("tiny/embedder", texts, **options)
            assert isinstance(found, memoryview)
            assert found.shape == (5, options.get("dimensions", 64))
            assert np.array_equal(found, model.embed(texts, **options))
        for bad in ({"texts": texts}, {"texts": []}, {"texts": ["a"], "dimensions": 65}):
            with pytest.raises(exo_rs.InvalidRequestError) as expected:
                model.embed(**bad)
            with pytest.raises(expected.type, match=re.escape(expected.value.message)):
                await node.embed("tiny/embedder", **bad)
    with pytest.raises(exo_rs.InvalidRequestError, match="not an embedding model"):
        await node.embed("tiny/chat", ["Hi"])


async def test_both_rerank(node, root):
    with exo_rs.Model.load(root / "tiny--reranker", threads=1) as model:
        for options in ({}, {"top_n": 2, "raw_scores": True, "max_tokens_per_doc": 9}):
            found = await node.rerank("tiny/reranker", encoders.QUERY, encoders.TEXTS, **options)
            assert len(found) == options.get("top_n", 3)
            assert found == model.rerank(encoders.QUERY, encoders.TEXTS, **options)


async def test_a_pydantic_class_is_a_schema(model, node):
    options = {"json_schema": Owner, "max_tokens": 500, "seed": 1}
    events = [event async for event in node.chat("tiny/chat", CHAT, **options)]
    said = "".join(event.get("text", "") for event in events)
    for text in (said, model.chat(CHAT, **options).read(), model.complete("A", **options).read()):
        assert Owner.model_validate_json(text).pet.kind in ("cat", "dog")
    assert said == model.chat(CHAT, **options | {"json_schema": Owner.model_json_schema()}).read()
    with pytest.raises(exo_rs.InvalidRequestError, match="json_schema takes a dict or a Pydantic"):
        model.chat(CHAT, json_schema=int)


async def test_a_schema_does_not_import_pydantic(root):
    program = """
import sys, exo_rs
exo_rs.Model.load(sys.argv[1]).complete("A", json_schema={"type": "null"}, max_tokens=1).read()
assert "pydantic" not in sys.modules
"""
    command = [sys.executable, "-c", program, root / "tiny--chat"]
    await asyncio.to_thread(subprocess.run, command, env=environment(), check=True)


async def test_a_with_block_closes_the_model(root):
    with pytest.raises(KeyError), exo_rs.Model.load(root / "tiny--chat") as model:
        assert len(list(model.complete("A", max_tokens=2, ignore_eos=True))) == 2
        raise KeyError
    for call in (model.complete, model.logits, model.hidden_states):
        with pytest.raises(exo_rs.UnavailableError, match="stopped"):
            call([1])
    model.close()
