"""The runner itself: splits, caches, memory limits and resumption, on both compute paths."""

import os
import subprocess
import sys

import numpy as np
import pytest

import exo_rs
from models.test_llama import LLAMA
from support import tiny
from support.equivalence import assert_all_agree, assert_same, requests
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import DEADLINE_SECONDS

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
CONFIG = LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
WHOLE = pipeline(0, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("engine") / "model", CONFIG)


@both_paths
def test_every_split_gives_the_plain_answers(folder, kernels, tmp_path):
    splits = [pipeline(0, 2, 3), pipeline(0, 1, 2, 3), tensor(2, 1), tensor(1, 1, 1)]
    assert_all_agree(folder, kernels, tmp_path, splits)


def test_a_pipeline_that_ends_before_the_last_layer_says_so(folder, tmp_path):
    with pytest.raises(RuntimeError, match=r"3 layers, and its card says 2.*'permanent': True"):
        Runners(folder, pipeline(0, 2), tmp_path)


@both_paths
def test_sliding_windows_give_the_plain_answers(kernels, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA | SLIDING | {"num_hidden_layers": 4})
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 1, 4)])


@both_paths
def test_a_long_reply_through_a_sliding_window_follows_the_reference(kernels, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA | SLIDING | {"num_hidden_layers": 4})
    prompt = tiny.tokens(500)
    request = {"prompt": {"tokens": prompt}, "max_tokens": 300, "bench": True, "top_logprobs": 0}
    with Runners(folder, pipeline(0, 4), tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        (events,) = runners.run(request | {"sampling": {"seed": 1}})
    tiny.assert_logprobs_follow_reference(folder, prompt, events)


def test_quantised_weights_split_by_whole_groups(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA, quantization={"bits": 4, "group_size": 64})
    assert_all_agree(folder, "on", tmp_path, [pipeline(0, 1, 3)])
    request = requests()[0]
    with Runners(folder, tensor(1, 2), tmp_path) as runners:
        (events,) = runners.run(request)
    tiny.assert_logprobs_follow_reference(folder, request["prompt"]["tokens"], events, 0.15)


def test_a_pipeline_can_move_activations_through_mlx(folder, tmp_path):
    with Runners(folder, WHOLE, tmp_path) as runners:
        expected = runners.run(*requests())
    with Runners(
        folder, pipeline(0, 1, 2, 3), tmp_path, env={"EXO_PIPELINE_OVER_MLX": 1}
    ) as runners:
        assert_same(runners.run(*requests()), expected)


def test_ranks_on_different_compute_paths_form_a_pipeline(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA, dtype="bfloat16")
    request = requests()[0]
    paths = iter(["off", "on", "off"])

    class Mixed(Runners):
        def _spawn(self, log, _):
            return super()._spawn(log, {"EXO_CPU_KERNELS": next(paths)})

    with Mixed(folder, pipeline(0, 1, 2, 3), tmp_path) as runners:
        (events,) = runners.run(request)
    tiny.assert_logprobs_follow_reference(folder, request["prompt"]["tokens"], events, 0.15)


def test_fast_synchronisation_starts_after_the_trial_and_the_weights(folder, tmp_path):
    with Runners(folder, tensor(1, 2), tmp_path, fast_synch=True) as runners:
        for log in (log.read_text() for log in runners.logs):
            steps = ["trial collective", "loaded", "fast synchronisation", "ready"]
            assert sorted(steps, key=log.index) == steps
    with Runners(folder, tensor(1, 2), tmp_path) as runners:
        assert "fast synchronisation" not in runners.logs[0].read_text()


def test_more_ranks_than_key_heads_are_refused_with_the_reason(folder, tmp_path):
    with pytest.raises(RuntimeError):
        Runners(folder, tensor(1, 1, 1, 1), tmp_path)
    # The first report may be a neighbour's, that its link has closed.
    assert any("4 ranks cannot share 3 key heads" in log.read_text() for log in tmp_path.iterdir())


@both_paths
def test_a_reply_resumes_from_any_point_with_the_same_text(folder, kernels, tmp_path):
    request = {
        "prompt": {"text": "Once"},
        "max_tokens": 12,
        "sampling": {"seed": 3, "temperature": 1.5},
    }
    with Runners(folder, WHOLE, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        (whole,) = runners.run(request)
        tokens = [event for event in whole if event["type"] == "token"]
        for sent in range(len(tokens) + 1):
            (rest,) = runners.run(request | {"resume": token_ids(whole)[:sent]})
            assert [event for event in rest if event["type"] == "token"] == tokens[sent:]
            assert rest[-1]["usage"]["completion_tokens"] == len(tokens)


@both_paths
def test_under_a_memory_cap_requests_take_turns_and_long_ones_are_refused(
    folder, kernels, tmp_path
):
    env = {"EXO_CPU_KERNELS": kernels}
    many = [
        {"prompt": {"tokens": tiny.tokens(240, seed)}, "max_tokens": 40, "bench": True}
        | {"sampling": {"temperature": 0}, "top_logprobs": 0}
        for seed in range(6)
    ]
    with Runners(folder, WHOLE, tmp_path, env=env) as runners:
        expected = runners.run(*many)
    bytes_per_token = 3 * 2 * 3 * 64 * (2 if kernels == "on" else 4)
    scratch = 256 * 128 * 4 * 32
    budget = (folder / "model.safetensors").stat().st_size + scratch + 768 * bytes_per_token
    with Runners(folder, WHOLE, tmp_path, env=env, memory_budget=budget) as runners:
        assert_same(runners.run(*many), expected)
        ((refusal,),) = runners.run({"prompt": {"tokens": tiny.tokens(800)}})
        assert refusal["kind"] == "context_length_exceeded"
        assert "800" in refusal["message"] and "767" in refusal["message"]


def test_a_full_queue_refuses_and_cancelling_frees_it(folder, tmp_path):
    endless = {"model": "any", "prompt": {"tokens": [1]}, "bench": True}
    with Runners(folder, WHOLE, tmp_path, max_concurrent_requests=1) as runners:
        for number in range(1000, 1300):
            runners.send({"generate": {"id": number, "request": endless}})
        while (event := runners.receive()["event"]["event"])["type"] != "failed":
            pass
        assert event["kind"] == "overloaded"
        for number in range(1000, 1300):
            runners.send({"cancel": {"id": number}})
        runners.send({"generate": {"id": 1, "request": endless | {"max_tokens": 1}}})
        while (message := runners.receive()["event"])["id"] != 1:
            pass
        assert message["event"]["type"] == "started"


@pytest.mark.parametrize("split", [pipeline(0, 1, 3), tensor(1, 2)], ids=["pipeline", "tensor"])
def test_a_rank_exits_with_its_pipe_and_its_neighbour_follows(folder, split, tmp_path):
    with Runners(folder, split, tmp_path) as runners:
        runners.processes[1].stdin.close()
        assert runners.processes[1].wait(DEADLINE_SECONDS) == 0
        with pytest.raises(RuntimeError, match="'permanent': False"):
            runners.receive()
        assert runners.processes[0].wait(DEADLINE_SECONDS) == 1


@both_paths
def test_an_8_bit_cache_holds_more_and_changes_little(folder, kernels):
    def load(bits):
        return exo_rs.Model.load(folder, kernels=kernels, kv_bits=bits, memory_budget=9 << 20)

    wide, compact, ids = load(16), load(8), tiny.tokens(100)
    assert compact.context_length > 1.5 * wide.context_length
    assert 0 < tiny.relative_error(compact.logits(ids), np.asarray(wide.logits(ids))) < 0.03


@both_paths
@pytest.mark.parametrize("layers", [1, 3], ids=["poor", "perfect"])
def test_a_draft_model_changes_no_answer(folder, kernels, layers, tmp_path):
    draft = tiny.write(tmp_path / "draft", CONFIG | {"num_hidden_layers": layers})
    env = {"EXO_CPU_KERNELS": kernels}
    with Runners(folder, WHOLE, tmp_path, env=env) as runners:
        expected = runners.run(*requests(speculate=False))
    with Runners(
        folder, pipeline(0, 1, 3), tmp_path, env=env, draft_model=str(draft), draft_tokens=3
    ) as runners:
        assert_same(runners.run(*requests()), expected)
        assert_same([runners.run(request)[0] for request in requests()], expected)
        assert "no draft model" not in runners.logs[0].read_text()


def test_a_prompt_past_the_context_is_counted(folder, tmp_path):
    with Runners(folder, WHOLE, tmp_path) as runners:
        request = {"prompt": {"tokens": tiny.tokens(100_000)}}
        (refusal,), (started, finished) = runners.run(request, request | {"count_only": True})
    assert refusal["kind"] == "context_length_exceeded"
    assert started["prompt_tokens"] == finished["usage"]["prompt_tokens"] == 100_000


def test_a_draft_model_with_other_tokens_is_refused(folder, tmp_path):
    draft = tiny.write(tmp_path / "draft", LLAMA | {"vocab_size": 300})
    with pytest.raises(exo_rs.UnavailableError, match="it has 300 tokens, not 288"):
        exo_rs.Model.load(folder, draft=draft)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_threads_follow_the_affinity(folder):
    # A process of its own, since the call pins only its thread and those started later.
    script = (
        "import os, sys; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); import exo_rs; "
        "print(exo_rs.Model.load(sys.argv[1], kernels='on').backend)"
    )
    backend = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert backend.endswith(" 1 threads\n")
