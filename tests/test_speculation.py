"""Draft tokens change no reply: in runners on both compute paths, and on nodes over slow links.

How much is drafted depends on measured times, so a test that needs drafts fixes their number.
"""

import json
import os
import signal
from itertools import islice

import numpy as np
import pytest

from models.cases import CASES
from models.test_llama import LLAMA
from support import switch, tiny
from support.equivalence import assert_same, requests
from support.instances import placed
from support.runners import Runners, pipeline, token_ids
from support.waiting import wait_for

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
RECURRENT = CASES["qwen3_next"]
SCHEMA = {
    "type": "object",
    "properties": {"first_name": {"enum": ["Ada", "Alan"]}, "is_present": {"type": "boolean"}},
    "required": ["first_name", "is_present"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": SCHEMA, "minItems": 2, "maxItems": 2}


def write_recurrent(folder, error=0.0):
    """With an `error`, it agrees with the exact one on most tokens."""

    def adjust(name, values):
        noise = np.random.default_rng(1).standard_normal(values.shape)
        return RECURRENT.adjust(name, values) * (1 + error * noise)

    return tiny.write(folder, RECURRENT.config | {"num_hidden_layers": 4}, adjust=adjust)


def traced(runners, request):
    """The reply's tokens, and the rows of each of its decode steps."""
    runners.send({"generate": {"id": 10**6, "request": {"model": "any"} | request, "trace": "t"}})
    events = []
    while "trace" not in (message := runners.receive()):
        events.append(message["event"]["event"])
    while events[-1]["type"] != "finished":
        events.append(runners.receive()["event"]["event"])
    names = [span["name"] for span in message["trace"]["spans"]]
    return token_ids(events), [name for name in names if name.startswith("decode")]


@both_paths
def test_the_drafts_of_a_perfect_draft_model_save_steps(kernels, tmp_path):
    folder, draft = (tiny.write(tmp_path / name, LLAMA) for name in ("model", "draft"))
    # So hot that the reply does not repeat itself, and prompt lookup has nothing to propose.
    sampling = {"temperature": 2, "min_p": 0, "seed": 1, "presence_penalty": 1}
    request = {"prompt": {"tokens": tiny.tokens(40)}, "max_tokens": 65, "bench": True}
    request |= {"sampling": sampling}
    settings = {"env": {"EXO_CPU_KERNELS": kernels}, "draft_model": str(draft)}
    with Runners(folder, pipeline(0, 3), tmp_path, draft_tokens=3, **settings) as runners:
        expected, plain_steps = traced(runners, request | {"speculate": False})
        tokens, steps = traced(runners, request)
    assert tokens == expected and (len(steps), len(plain_steps)) == (16, 64)


@both_paths
def test_the_text_that_a_grammar_forces_saves_steps(kernels, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    request = {"prompt": {"text": "Once"}, "json_schema": PEOPLE, "sampling": {"seed": 2}}
    settings = {"env": {"EXO_CPU_KERNELS": kernels}, "draft_tokens": 3}
    with Runners(folder, pipeline(0, 3), tmp_path, **settings) as runners:
        expected, plain_steps = traced(runners, request | {"speculate": False})

        def saves_steps():
            tokens, steps = traced(runners, request)
            assert tokens == expected
            return len(steps) < len(plain_steps)

        # A reply gets no drafts while its masks are slow, as they may be on a busy machine.
        wait_for(saves_steps, "a reply with drafts")


@both_paths
def test_a_recurrent_pipeline_takes_rejected_drafts_back(kernels, tmp_path):
    folder = write_recurrent(tmp_path / "model")
    draft = write_recurrent(tmp_path / "draft", error=0.1)
    settings = {"env": {"EXO_CPU_KERNELS": kernels}, "draft_model": str(draft)}
    prompts = [tiny.tokens(length, seed=length) for length in (20, 30, 1, 9)]
    with Runners(folder, pipeline(0, 1, 2, 4), tmp_path, draft_tokens=2, **settings) as runners:
        expected = runners.run(*requests(prompts, speculate=False, use_prefix_cache=False))
        assert_same([runners.run(request)[0] for request in requests(prompts)], expected)
        assert_same(runners.run(*requests(prompts)), expected)
        assert "drafts come from" in runners.logs[0].read_text()


@pytest.mark.skipif(not switch.is_available(), reason="needs network namespaces and TAP devices")
def test_runs_overlap_on_slow_links_and_a_reply_survives_a_lost_node(tmp_path):
    write_recurrent(tmp_path / "test--model")
    write_recurrent(tmp_path / "test--draft", error=0.1)
    body = {"model": "test/model", "messages": [{"role": "user", "content": "Hi"}]}
    body |= {"temperature": 0.7, "seed": 3, "max_tokens": 120}
    free = body | {"logit_bias": dict.fromkeys(range(64, 90), 30)}
    form = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}
    held = body | {"response_format": form, "max_tokens": 60}

    layout = {"ranks": 3, "draft": "test/draft", "draft_tokens": 2, "delay": 0.008}
    with placed(tmp_path, "test/model", **layout) as instance:
        node = instance.node

        def text(request, **fields):
            reply = node.post("/bench/chat/completions", **request, **fields)
            return reply["choices"][0]["message"]["content"]

        expected = text(free)
        assert len(expected) == 120 and text(free, speculate=True) == expected
        assert text(held, speculate=True) == text(held)

        def has_voided_some():
            assert text(free, speculate=True) == expected
            counts = instance.speculation_counts()
            return counts["overlapped_runs"] > counts["void_runs"] > 0

        wait_for(has_voided_some, lambda: f"void runs in {instance.speculation_counts()}")

        # Listed now, since the reply could end in the time that it takes.
        pids = [*instance.nodes[1].runner_pids(), instance.nodes[1].process.pid]
        with node.http.stream(
            "POST", "/v1/chat/completions", json=free | {"stream": True}
        ) as reply:
            lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
            frames = (json.loads(line.removeprefix("data: ")) for line in lines)
            first = list(islice(frames, 15))
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            deltas = [frame["choices"][0]["delta"] for frame in [*first, *frames]]
        assert "".join(delta.get("content") or "" for delta in deltas) == expected
