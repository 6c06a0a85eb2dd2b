"""Draft tokens change no reply of a model with recurrent layers, whose states must roll back."""

import numpy as np
import pytest

from models.cases import CASES, KIMI_K3
from models.test_disk_caches import both_paths, cached
from models.test_linked_caches import request
from support import tiny
from support.disk import DiskRunners
from support.equivalence import assert_same
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import wait_for

LAYERS = 4
#: Each stage of the pipeline has a recurrent layer.
CONFIGS = {
    "qwen3_next": {"num_hidden_layers": LAYERS},
    "nemotron_h": {"hybrid_override_pattern": "M*M-"},
    "lfm2_moe": {"num_hidden_layers": LAYERS, "layer_types": ["conv", "full_attention"] * 2},
    "kimi_k3": {"text_config": KIMI_K3 | {"num_hidden_layers": LAYERS}},
}
SPLITS = {
    "one rank": pipeline(0, LAYERS),
    "pipeline": pipeline(0, 2, LAYERS),
    "tensor": tensor(1, 1),
}
PLAIN = {"speculate": False, "use_prefix_cache": False}


def write(folder, kind, error=0.0):
    """With an `error`, it agrees with the exact model on some tokens only."""
    case, rng = CASES[kind], np.random.default_rng(1)

    def adjust(name, values):
        return case.adjust(name, values) * (1 + error * rng.standard_normal(values.shape))

    return tiny.write(folder, case.config | CONFIGS[kind], adjust=adjust)


def of_two_tokens(seed):
    """A reply of two tokens in no pattern, so that prompt lookup is right only at times."""
    prompt = np.random.default_rng(seed).choice([5, 6], 30 + seed).tolist()
    sampling = {"temperature": 1, "seed": seed, "logit_bias": {"5": 100, "6": 100}}
    return request(prompt, sampling=sampling, max_tokens=24)


def of_any_tokens(seed):
    """So hot that prompt lookup finds nothing."""
    sampling = {"temperature": 1.5, "min_p": 0, "seed": seed}
    return request(tiny.tokens(20 + seed, seed=seed), sampling=sampling, max_tokens=24)


def next_turn(asked, events):
    prompt = [*asked["prompt"]["tokens"], *token_ids(events), 5, 6]
    return asked | {"prompt": {"tokens": prompt}, "max_tokens": 6}


def wait_for_verdicts(runners, condition):
    def holds():
        stats = runners.stats
        return stats and condition(stats["accepted_tokens"], stats["draft_tokens"])

    wait_for(holds, lambda: f"other verdicts than {runners.stats}", seconds=20)


@both_paths
@pytest.mark.parametrize(
    ("kind", "source", "split"),
    [
        ("qwen3_next", "lookup", "one rank"),
        ("qwen3_next", "lookup", "tensor"),
        ("qwen3_next", "draft model", "pipeline"),
        ("nemotron_h", "lookup", "pipeline"),
        ("nemotron_h", "draft model", "one rank"),
        ("lfm2_moe", "lookup", "pipeline"),
        ("kimi_k3", "lookup", "tensor"),
    ],
)
def test_replies_and_their_next_turns_are_the_plain_ones(kind, source, split, env, tmp_path):
    folder, settings, ask = write(tmp_path / "model", kind), {}, of_two_tokens
    if source == "draft model":
        settings = {"draft_model": str(write(tmp_path / "draft", kind, error=0.2))}
        ask = of_any_tokens
    asked = [ask(seed) for seed in range(4)]
    with Runners(folder, SPLITS[split], tmp_path, env=env, draft_tokens=3, **settings) as runners:
        replies = [*runners.run(asked[0]), *runners.run(*asked[1:])]
        turns = list(map(next_turn, asked, replies))
        resumed = runners.run(*turns)
        wait_for_verdicts(runners, lambda accepted, drafted: 0 < accepted < drafted)
        assert_same(replies + resumed, runners.run(*(one | PLAIN for one in asked + turns)))
    for turn, events in zip(turns, resumed, strict=True):
        # All but the reply's last token, and the two after it.
        assert cached(events) >= len(turn["prompt"]["tokens"]) - 3


@both_paths
def test_a_reply_that_stops_among_its_drafts_is_resumed_from_the_disk(env, tmp_path):
    folder, disks = write(tmp_path / "model", "nemotron_h"), [tmp_path / "disk"]
    # Prompt lookup proposes more of the same, and the penalty soon makes the reply end instead.
    bias = {"5": 100, str(tiny.END): 91}
    sampling = {"temperature": 0, "logit_bias": bias, "frequency_penalty": 2}
    asked = request([*tiny.tokens(1000), *[5] * 30], sampling=sampling, max_tokens=40, bench=False)
    with DiskRunners(folder, SPLITS["one rank"], disks, env=env, draft_tokens=7) as runners:
        (reply,) = runners.run(asked)
        wait_for_verdicts(runners, lambda accepted, drafted: 0 < accepted < drafted)
        turn = next_turn(asked, reply) | {"sampling": {"temperature": 0}}
        (expected,) = runners.run(turn | PLAIN)
        length = 1030 + token_ids(reply).count(5)
        runners.wait_until_saved(length, LAYERS)
    with DiskRunners(folder, SPLITS["one rank"], disks, env=env) as runners:
        (restored,) = runners.run(turn)
    assert cached(restored) == length
    assert_same([restored], [expected])
