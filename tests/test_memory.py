"""Budgets that shrink and grow while runners run, and what else bounds a runner's memory."""

import re
import sys
from pathlib import Path

import pytest

from models import towers
from models.test_llama import LLAMA
from support import filling, pictures, tiny
from support.filling import MIB, MODELS, ROOM_MIB
from support.nodes import ok
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import wait_for

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ENDLESS = LLAMA | {"max_position_embeddings": 1 << 20}
SCRATCH = 256 * 128 * 4 * 32
PLENTY = 1 << 30


def bytes_per_token(kernels):
    return 3 * 2 * 3 * 64 * (2 if kernels == "on" else 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("memory") / "model", ENDLESS)


def limit_in(refusal):
    return int(re.search(r"maximum context length is (\d+)", refusal)[1])


def context(runners):
    ((refusal,),) = runners.run({"prompt": {"tokens": [1] * (1 << 20)}})
    return limit_in(refusal["message"])


def set_budget(runners, budget, rank=0):
    """Returns the other messages that came before the answer."""
    runners.send({"set_budget": {"bytes": budget}}, rank)
    return list(iter(runners.receive, "budget_applied"))


def story(length, max_tokens, seed=0):
    sampling = {"temperature": 0}
    prompt = {"tokens": tiny.tokens(length, seed)}
    return {"prompt": prompt, "max_tokens": max_tokens, "bench": True, "sampling": sampling}


@both_paths
@pytest.mark.parametrize(
    ("split", "rank", "budget"),
    [
        (pipeline(0, 3), 0, SCRATCH + 5 * MIB),
        (pipeline(0, 1, 2, 3), 1, SCRATCH + 7 * MIB // 4),
        (tensor(2, 1), 1, SCRATCH + 7 * MIB // 4),
    ],
    ids=["whole", "pipeline", "tensor"],
)
def test_any_ranks_budget_shrinks_and_grows_under_running_replies(
    folder, kernels, split, rank, budget, tmp_path
):
    env = {"EXO_CPU_KERNELS": kernels}
    with Runners(folder, split, tmp_path, env=env, memory_budget=PLENTY) as runners:
        roomy = context(runners)
        short = story(20, 60)
        expected = token_ids(runners.run(short)[0])

        events = {100: [], 101: []}

        def take(message):
            events[message["event"]["id"]].append(message["event"]["event"])

        for number, request in [(100, story(1100, 100_000, 1)), (101, short)]:
            runners.send({"generate": {"id": number, "request": {"model": "any"} | request}})
            while not token_ids(events[number]):
                take(runners.receive())
        for message in set_budget(runners, budget, rank):
            take(message)
        while events[101][-1]["type"] not in ("finished", "failed"):
            take(runners.receive())
        assert token_ids(events[101]) == expected
        failure = events[100][-1]
        assert failure["kind"] == "unavailable" and "not enough memory" in failure["message"]

        tight = context(runners)
        assert 255 <= tight < 1100
        ((refusal,),) = runners.run(story(20, 5000) | {"resume": [1] * tight})
        assert "not enough memory" in refusal["message"]
        ((refusal,),) = runners.run(story(1100, 1))
        assert refusal["kind"] == "unavailable"

        set_budget(runners, PLENTY, rank)
        assert context(runners) == roomy > 100_000


def test_a_reply_that_began_in_a_dip_is_not_cut_short(folder, tmp_path):
    with Runners(folder, pipeline(0, 3), tmp_path, memory_budget=PLENTY) as runners:
        set_budget(runners, SCRATCH + 5 * MIB)
        wanted = context(runners) + 50
        runners.send({"generate": {"id": 100, "request": {"model": "any"} | story(20, wanted)}})
        messages = [runners.receive(), *set_budget(runners, PLENTY)]
        while (last := messages[-1]["event"]["event"])["type"] not in ("finished", "failed"):
            messages.append(runners.receive())
        assert last["usage"]["completion_tokens"] == wanted


def test_a_budget_that_changes_during_the_load_is_the_one_in_force(folder, tmp_path):
    class Interrupted(Runners):
        def send(self, message, rank=0, body=b""):
            super().send(message, rank, body)
            if "start" in message and rank == 1:
                super().send({"set_budget": {"bytes": SCRATCH + 3 * MIB}}, rank)

    with Interrupted(folder, pipeline(0, 1, 3), tmp_path, memory_budget=PLENTY) as runners:
        assert 255 <= context(runners) < 1100


@both_paths
def test_a_draft_model_gives_way_and_the_reply_goes_on(folder, kernels, tmp_path):
    draft, request = tiny.write(tmp_path / "draft", ENDLESS), story(20, 150)
    settings = {"draft_model": str(draft), "env": {"EXO_CPU_KERNELS": kernels}}
    with Runners(folder, pipeline(0, 3), tmp_path, **settings) as runners:
        expected = token_ids(runners.run(request)[0])
        runners.send({"generate": {"id": 100, "request": {"model": "any"} | request}})
        messages = [runners.receive(), runners.receive()]
        messages += set_budget(runners, SCRATCH + 5 * MIB)
        while messages[-1]["event"]["event"]["type"] != "finished":
            messages.append(runners.receive())
        assert token_ids(message["event"]["event"] for message in messages) == expected
        assert "draft model is unloaded" in runners.logs[0].read_text()
        assert context(runners) >= 255


@both_paths
def test_a_picture_whose_activations_do_not_fit_is_refused(kernels, tmp_path):
    folder = towers.write(tmp_path / "model", "qwen3_vl")
    messages = [pictures.says(towers.PICTURES[0])]
    request = {"prompt": {"chat": {"messages": messages}}, "max_tokens": 1}
    with Runners(folder, pipeline(0, 3), tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        length = runners.run(request)[0][-1]["usage"]["prompt_tokens"]
        budget = 16 * MIB
        while (events := runners.run(request)[0])[-1]["type"] == "finished":
            budget = budget * 9 // 10
            set_budget(runners, budget)
        (refusal,) = events
        assert "MiB to encode its images" in refusal["message"]
        assert runners.run(story(length, 1))[0][-1]["type"] == "finished"


def test_an_embedding_models_inputs_follow_its_budget(minilm_dir, tmp_path):
    def embed(length):
        inputs = {"inputs": [[100] * length], "truncate": True}
        return runners.run({"prompt": {"embed": inputs}})[0][-1]

    with Runners(minilm_dir, pipeline(0, 6), tmp_path) as runners:
        assert embed(200)["type"] == "finished"
        set_budget(runners, MIB)
        assert "not enough memory" in embed(200)["message"]
        set_budget(runners, PLENTY)
        assert embed(200)["type"] == "finished"


@on_linux
def test_large_requests_take_no_threads_and_are_refused_past_a_bound(folder, tmp_path):
    with Runners(folder, pipeline(0, 3), tmp_path, max_concurrent_requests=1) as runners:
        threads = Path(f"/proc/{runners.processes[0].pid}/task")
        num_threads = len(list(threads.iterdir()))
        endless = {"model": "x" * (30 * MIB), "prompt": {"tokens": [1]}, "bench": True}
        for number in range(1000, 1009):
            runners.send({"generate": {"id": number, "request": endless}})
            assert len(list(threads.iterdir())) == num_threads
        while (message := runners.receive()["event"])["event"]["type"] != "failed":
            pass
        assert message["id"] == 1008 and message["event"]["kind"] == "overloaded"
        assert "256 MiB" in message["event"]["message"]


def test_a_lone_model_has_a_long_context_and_four_share_the_node(cluster, tmp_path):
    node = filling.start_node(cluster, tmp_path / "models", ENDLESS, "off")

    def cache_mib(model):
        body = {"model": model, "prompt": [1] * 250_000, "max_tokens": 1}
        refusal = node.http.post("/v1/completions", json=body)
        return limit_in(refusal.text) * bytes_per_token("off") / MIB

    first, *others = MODELS
    node.place(first)
    alone = cache_mib(first)
    assert ROOM_MIB / 2 < alone < ROOM_MIB - 128
    instance_ids = [node.place(model) for model in others]
    shares = [cache_mib(model) for model in MODELS]
    assert sum(shares) < ROOM_MIB - 4 * 128 and min(shares) > 0.9 * max(shares)
    for instance_id in instance_ids:
        ok(node.http.delete(f"/instance/{instance_id}"))
    wait_for(lambda: cache_mib(first) == alone, "the first model to have its context again")


@on_linux
@both_paths
def test_filled_models_stay_within_the_nodes_memory(cluster, kernels, tmp_path):
    alone, placed, together = filling.fill_four_models(cluster, tmp_path / "models", kernels)
    print(alone, placed, together)
    assert max(alone.peak, placed.peak, together.peak) < ROOM_MIB * MIB
    assert min(alone.peak, together.peak) > ROOM_MIB * MIB / 3
