"""Checks that batching, caching, speculation and splitting change speed and not answers."""

import json
from functools import partial

import pytest

from support import tiny
from support.runners import Runners, pipeline, token_ids

#: On float32 weights, ways of computing differ only in the order of their sums.
LOGPROB_TOLERANCE = 5e-3

SYSTEM = [*tiny.tokens(70, seed=1), tiny.END]
PROMPTS = [
    [*SYSTEM, *tiny.tokens(9, seed=2)],
    [*SYSTEM, *tiny.tokens(230, seed=3)],
    tiny.tokens(1, seed=4),
    tiny.tokens(33, seed=5),
]


#: Within one chunk, which takes a fraction of the time on MLX's scalar operations.
BRIEF_PROMPTS = [PROMPTS[0], PROMPTS[1][:90], PROMPTS[2], PROMPTS[3][:9]]


def requests(prompts=PROMPTS, **fields):
    """Greedy, seeded and penalised; with log-probabilities, and without so that MLX's own
    sampler runs too. The last may only choose between two tokens, so that guesses often hit."""
    samplings = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
        {"temperature": 0.3, "top_k": 3, "seed": 5},
        {"temperature": 0, "logit_bias": {"5": 100, "6": 99}},
    ]
    return [
        {"prompt": {"tokens": prompt}, "sampling": sampling, "max_tokens": 20, "bench": True}
        | {"top_logprobs": None if "seed" in sampling else 0}
        | fields
        for prompt, sampling in zip(prompts, samplings, strict=True)
    ]


def assert_same(found, expected):
    for ours, plain in zip(found, expected, strict=True):
        assert token_ids(ours) == token_ids(plain)
        assert logprobs(ours) == pytest.approx(logprobs(plain), abs=LOGPROB_TOLERANCE)


def logprobs(events):
    return [event["logprobs"]["chosen"]["logprob"] for event in events if event.get("logprobs")]


def assert_all_agree(folder, kernels, logs, splits, brief=False):
    """One rank and then each of `splits`, batched and from the prefix cache, against a run that
    takes one request at a time from scratch."""
    layers = json.loads((folder / "config.json").read_text())
    layers = layers.get("text_config", layers)["num_hidden_layers"]
    env, plain = {"EXO_CPU_KERNELS": kernels}, None
    prompts, length = (BRIEF_PROMPTS, 8) if brief else (PROMPTS, 20)
    asked = partial(requests, prompts, max_tokens=length)
    for split in [pipeline(0, layers), *splits]:
        with Runners(folder, split, logs, env=env, draft_tokens=3) as runners:
            alone = asked(use_prefix_cache=False, speculate=False)
            plain = plain or [runners.run(request)[0] for request in alone]
            assert all(len(token_ids(events)) == length for events in plain)
            assert_same(runners.run(*asked()), plain)
            again = runners.run(*asked())
            assert_same(again, plain)
            assert all(events[-1]["usage"]["cached_tokens"] >= len(SYSTEM) for events in again[:2])
