"""Decoding, batching and tensor splits in the formats in use: bfloat16, dense or quantised.

In these, another batch or split rounds differently and may draw another token. So replies are not
compared with each other. Each is compared, token by token, with one float32 pass over its own text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models import deepseek_v4
from models.cases import CASES
from support import tiny
from support.decoding import top_logprob_errors
from support.runners import Runners, tensor, token_ids

#: One architecture for each kind of attention, recurrence and experts.
QUANTISED = ["gpt_oss", "gemma4-moe", "qwen3_next", "nemotron_h", "deepseek_v32", "deepseek_v4"]
#: The others differ from those in their norms and caches, and not in how a matrix is cut.
DENSE = [*QUANTISED, "qwen3", "minimax_m2", "step3p5", "gemma4-shared"]
SUBJECTS = [(kind, "dense") for kind in DENSE] + [(kind, "quantised") for kind in QUANTISED]
FOUR_BITS = {"bits": 4, "group_size": 32}
#: The text differs from one CPU to the next, and a token reports only 20 of its logits. So the
#: median varies more than that of a fixed prompt, and has reached 0.95 of that one's limit.
MEDIAN_TOKEN = 1.3
#: The first reply passes the sliding windows, while the others join and leave its batch.
PROMPTS = [tiny.tokens(count, seed=count) for count in (18, 1, 7)]
LENGTHS = [12, 8, 5]
SAMPLING = {"temperature": 1, "seed": 2, "logit_bias": {tiny.END: -100}}

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])


@dataclass
class Subject:
    folder: Path
    #: The float32 logits after each of the given tokens.
    reference: Callable[[list[int]], np.ndarray]
    is_quantised: bool
    #: The limit on our kernels for quantised weights.
    rounding: float = tiny.ROUNDING_KERNELS

    def tolerance(self, kernels):
        if not self.is_quantised:
            return tiny.DENSE_BFLOAT16
        return self.rounding if kernels == "on" else tiny.BFLOAT16_MLX

    def assert_follows_reference(self, kernels, replies):
        """`replies` has the token ids and the log-probabilities of each."""
        errors = []
        for prompt, length, (ids, logprobs) in zip(PROMPTS, LENGTHS, replies, strict=True):
            assert len(ids) == length
            logits = self.reference(prompt + ids[:-1])[len(prompt) - 1 :]
            errors.extend(top_logprob_errors(logprobs, logits))
        assert np.max(errors) < tiny.WORST_TOKEN * self.tolerance(kernels)
        assert np.median(errors) < MEDIAN_TOKEN * self.tolerance(kernels)


def deepseek_v4_subject(root, is_quantised):
    """mlx-lm has no such model, so the reference is our own float32 run of the same values."""

    def rounded(weights):
        return {name: narrow(name, value) for name, value in weights.items()}

    def narrow(name, value):
        return value.astype(mx.bfloat16) if name.endswith("weight") else value

    def widened(weights):
        pairs = rounded(weights).items()
        return {name: value.astype(weights[name].dtype) for name, value in pairs}

    stored, floats = rounded, widened
    if is_quantised:
        stored, floats = (deepseek_v4.converted(mx.bfloat16, codes) for codes in (True, False))
    model = exo_rs.Model.load(deepseek_v4.write_steered(root / "floats", floats), kernels="off")
    folder = deepseek_v4.write_steered(root / "model", stored)
    return Subject(folder, lambda ids: np.asarray(model.logits(ids)), is_quantised)


@pytest.fixture(scope="module", params=SUBJECTS, ids="-".join)
def subject(request, tmp_path_factory):
    kind, weights = request.param
    root, is_quantised = tmp_path_factory.mktemp("rounded"), weights == "quantised"
    if kind == "deepseek_v4":
        return deepseek_v4_subject(root, is_quantised)
    case, quantization = CASES[kind], FOUR_BITS if is_quantised else None
    folder = case.write_steered(root / "model", dtype="bfloat16", quantization=quantization)
    return Subject(folder, partial(tiny.reference_logits, folder), is_quantised, case.rounding)


@both_paths
def test_a_batch_on_one_rank_follows_the_reference(subject, kernels):
    model = exo_rs.Model.load(subject.folder, kernels=kernels, threads=1)
    started = [
        model.complete(prompt, max_tokens=length, top_logprobs=20, **SAMPLING)
        for prompt, length in zip(PROMPTS, LENGTHS, strict=True)
    ]
    replies = [
        ([piece.token for piece in pieces], [piece.logprobs for piece in pieces])
        for pieces in map(list, started)
    ]
    subject.assert_follows_reference(kernels, replies)


@both_paths
def test_a_batch_on_a_tensor_split_follows_the_reference(subject, kernels, tmp_path):
    requests = [
        {"prompt": {"tokens": prompt}, "max_tokens": length, "top_logprobs": 20}
        | {"sampling": SAMPLING}
        for prompt, length in zip(PROMPTS, LENGTHS, strict=True)
    ]
    env = {"EXO_CPU_KERNELS": kernels}
    with Runners(subject.folder, tensor(1, 1), tmp_path, env=env) as runners:
        replies = [
            (token_ids(events), [event["logprobs"] for event in events if event["type"] == "token"])
            for events in runners.run(*requests)
        ]
    subject.assert_follows_reference(kernels, replies)
