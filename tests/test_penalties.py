"""The rank that samples keeps the penalties' counts, which must be right however a reply got its
cache. Each token is checked against the reference's logits and the whole history."""

import numpy as np
import pytest

from models.test_llama import LLAMA
from support import tiny
from support.disk import DiskRunners
from support.runners import Runners, pipeline, token_ids

pytestmark = pytest.mark.parametrize("kernels", ["on", "off"])
CONFIG = LLAMA | {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
WHOLE = pipeline(0, 2)
#: Of a logit. Our kernels cache in float16. One count more or less moves a logit by 0.3 or more.
TOLERANCE = 0.02
#: Only these can be chosen, so that they recur.
BIASES = dict.fromkeys(range(10, 22), 30)
PENALTIES = [
    {"repetition_penalty": 3, "repetition_context_size": 4},
    {"repetition_penalty": 3, "repetition_context_size": 0, "presence_penalty": 1.5},
    {"frequency_penalty": 0.5},
    {"frequency_penalty": 0.3, "presence_penalty": -1},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("penalties") / "model", CONFIG)


def requests(prompt_length=8, **fields):
    prompt = [10, 11, *tiny.tokens(prompt_length - 4), 12, 13]
    common = {"prompt": {"tokens": prompt}, "max_tokens": 24, "bench": True} | fields
    greedy = {"temperature": 0, "logit_bias": BIASES}
    return [common | {"sampling": greedy | penalties} for penalties in PENALTIES]


def penalised(logits, settings, prompt, reply):
    logits = logits.copy()
    recent = (prompt + reply)[-settings.get("repetition_context_size", 0) :]
    factor = settings.get("repetition_penalty", 1)
    logits[recent] *= np.where(logits[recent] < 0, factor, 1 / factor)
    counts = np.bincount(np.array(reply, int), minlength=len(logits))
    logits -= settings.get("presence_penalty", 0) * (counts > 0)
    logits -= settings.get("frequency_penalty", 0) * counts
    logits[list(BIASES)] += list(BIASES.values())
    return logits


def run_and_check(runners, folder, asked):
    """Returns each request's events."""
    replies = runners.run(*asked)
    for request, events in zip(asked, replies, strict=True):
        prompt, reply = request["prompt"]["tokens"], request.get("resume", []) + token_ids(events)
        assert len(reply) == request["max_tokens"]
        rows = tiny.reference_logits(folder, prompt + reply[:-1])[len(prompt) - 1 :]
        for index, (token, row) in enumerate(zip(reply, rows, strict=True)):
            logits = penalised(row, request["sampling"], prompt, reply[:index])
            assert logits[token] > logits.max() - TOLERANCE, (request["sampling"], index)
    return replies


def cached_tokens(replies):
    return [events[-1]["usage"]["cached_tokens"] for events in replies]


def test_in_a_batch_after_a_fork_and_when_resumed(folder, kernels, tmp_path):
    with Runners(folder, WHOLE, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        asked = requests(speculate=False, top_logprobs=2)
        replies = run_and_check(runners, folder, asked)
        resumed = [
            request | {"resume": token_ids(events)[:13]}
            for request, events in zip(asked, replies, strict=True)
        ]
        assert min(cached_tokens(run_and_check(runners, folder, resumed))) > 0


def test_after_rejected_drafts_on_a_pipeline(folder, kernels, tmp_path):
    draft = tiny.write(tmp_path / "draft", CONFIG | {"num_hidden_layers": 1})
    options = {"env": {"EXO_CPU_KERNELS": kernels}, "draft_model": str(draft), "draft_tokens": 3}
    with Runners(folder, pipeline(0, 1, 2), tmp_path, **options) as runners:
        for request in requests():
            run_and_check(runners, folder, [request])


def test_with_a_cache_from_a_linked_instance_or_from_disk(folder, kernels, tmp_path):
    env, disks = {"EXO_CPU_KERNELS": kernels}, [tmp_path / "disk"]
    # The disk keeps no shorter prompts than 1,024 tokens.
    asked = requests(prompt_length=1030)[1:2]
    with DiskRunners(folder, WHOLE, disks, env=env) as saver:
        expected = token_ids(run_and_check(saver, folder, asked)[0])
        saver.wait_until_saved(1029)
        with Runners(folder, WHOLE, tmp_path, env=env, min_linked_tokens=20) as decoder:
            transfers = decoder.link(saver)
            assert token_ids(decoder.run(*asked)[0]) == expected
        assert transfers[-1] == 1029
    with DiskRunners(folder, WHOLE, disks, env=env) as restorer:
        (events,) = restorer.run(*asked)
        assert token_ids(events) == expected and min(cached_tokens([events])) >= 1024
