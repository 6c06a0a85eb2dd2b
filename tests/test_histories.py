"""A stored history gets its next turn, on every template and in every dialect."""

import json
import logging
import os
from pathlib import Path

import pytest

import exo_rs
from models import towers
from support import pictures, templates
from support.histories import ROUTES, history, marks_in
from support.models import MODEL
from support.pictures import says
from support.waiting import wait_for

SEEDS = range(int(os.environ.get("EXO_TEST_HISTORIES", "60")))
CALL = {"id": "1", "function": {"name": "search", "arguments": {"query": "x"}}}
CALLED = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Found."}
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
SIMPLIFIED = "which was then simplified"


def check_histories(tokenizer: exo_rs.Tokenizer) -> None:
    sound = [QUESTION, CALLED | {"content": "mark0z"}, RESULT, ANSWER, QUESTION]
    writes_text_beside_calls = "mark0z" in tokenizer.render(sound)
    for seed in SEEDS:
        made = history("chat", seed)
        prompt = tokenizer.render(made.body["messages"], tools=made.body.get("tools"))
        expected = made.marks if writes_text_beside_calls else made.marks - made.beside_calls
        assert expected and expected - marks_in(prompt) == set(), f"seed {seed}"
        assert "tools" not in made.body or "Finds things." in prompt, f"seed {seed}"


@pytest.mark.parametrize("path", templates.every_template())
def test_all_that_was_said_reaches_the_prompt(
    tmp_path: Path, path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    check_histories(templates.load(tmp_path, path))
    # The last resort would hide a repair that is missing. A chat that needs it ends the log.
    last = tmp_path / "last.jinja"
    last.write_text("{{ messages[0].content }}")
    with caplog.at_level(logging.WARNING):
        templates.load(tmp_path, last).render([QUESTION], tools=[{"name": "f"}])
        wait_for(lambda: caplog.messages and "lists no tools" in caplog.messages[-1], "the log")
    assert SIMPLIFIED not in caplog.text


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "deepseek_v41"])
def test_deepseek_takes_them_too_and_says_that_its_script_is_missing(
    tmp_path: Path, model_type: str, caplog: pytest.LogCaptureFixture
) -> None:
    check_histories(templates.load(tmp_path, None, model_type=model_type))
    wait_for(lambda: f"{tmp_path}/encoding/encoding" in caplog.text, "the warning")


def test_a_chat_that_is_still_refused_is_simplified(
    tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    picky = tmp_path / "picky.jinja"
    refusal = (
        "{{ raise_exception('No.') if messages | selectattr('tool_calls') | list | length > 1 }}"
    )
    picky.write_text(refusal + (templates.OURS / "walking.jinja").read_text())
    prompt = templates.load(tmp_path, picky).render([QUESTION, CALLED, RESULT, CALLED, RESULT])
    assert prompt.count("<tool_call>") == prompt.count("Found.") == 2
    wait_for(lambda: SIMPLIFIED in caplog.text, "the warning")


@pytest.mark.parametrize("name", ["alternating", "walking"])
def test_a_repair_is_the_same_in_the_next_turn(tmp_path: Path, name: str) -> None:
    tokenizer = templates.load(tmp_path, templates.OURS / f"{name}.jinja")
    for seed in SEEDS:
        body = history("chat", seed).body
        before = tokenizer.render(body["messages"], tools=body.get("tools"))
        after = tokenizer.render([*body["messages"], CALLED, RESULT], tools=body.get("tools"))
        assert after.startswith(before.removesuffix("<assistant>")), f"seed {seed}"


def _echo(dialect: str, reply: dict) -> str:
    match dialect:
        case "chat":
            return reply["choices"][0]["message"]["content"]
        case "responses":
            return reply["output"][0]["content"][0]["text"]
        case "claude":
            return reply["content"][0]["text"]
    return reply["message"]["content"]


@pytest.mark.parametrize("dialect", ROUTES)
def test_every_dialect_passes_all_of_it_on(scripted, tmp_path: Path, dialect: str) -> None:
    tokenizer = templates.load(tmp_path, templates.OURS / "walking.jinja")
    for seed in SEEDS:
        made = history(dialect, seed)
        reply = scripted.http.post(ROUTES[dialect], json={"model": MODEL} | made.body)
        assert reply.status_code == 200, f"seed {seed}: {reply.text}"
        chat = json.loads(_echo(dialect, reply.json()))["prompt"]["chat"]
        prompt = tokenizer.render(chat["messages"], tools=chat["tools"])
        assert made.marks - marks_in(prompt) == set(), f"seed {seed}"


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_real_model_answers(served, dialect: str) -> None:
    limits = {
        "responses": {"max_output_tokens": 1},
        "ollama": {"options": {"num_predict": 1}},
    }
    body = history(dialect, 1).body | limits.get(dialect, {"max_tokens": 1})
    reply = served.http.post(ROUTES[dialect], json={"model": MODEL} | body)
    assert reply.status_code == 200, reply.text


@pytest.fixture(scope="module")
def qwen(tmp_path_factory: pytest.TempPathFactory) -> exo_rs.Model:
    return exo_rs.Model.load(towers.write(tmp_path_factory.mktemp("qwen") / "model", "qwen3_vl"))


def test_an_unusable_image_in_an_earlier_turn_is_only_mentioned(qwen: exo_rs.Model) -> None:
    sound = towers.PICTURES[0]

    def odds(attached: object, role: str) -> list[float]:
        messages = [says(attached, role=role), ANSWER, says(sound)]
        reply = qwen.chat(messages, max_tokens=1, top_logprobs=5, use_prefix_cache=False)
        return [top["logprob"] for piece in reply for top in piece.logprobs["top"]]

    for role in ("user", "tool"):
        mentioned = odds("[image omitted]", role)
        assert odds(sound, role) != mentioned
        for broken in (b"no image", pictures.file_of(sound)[:-200], pictures.noise(201, 1)):
            assert odds(broken, role) == mentioned
    assert odds(sound, "assistant") == odds("[image omitted]", "assistant")


def test_the_oldest_images_go_when_there_are_too_many(qwen: exo_rs.Model) -> None:
    turn = [says(towers.PICTURES[1]), ANSWER]
    for turns, omitted in [(100, 0), (101, 25), (125, 25), (126, 50)]:
        prompt = qwen.render((turn * turns)[:-1])
        before, _, after = prompt.partition("<|image_pad|>")
        assert (before.count("[image omitted]"), after.count("[image omitted]")) == (omitted, 0)
