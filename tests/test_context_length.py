"""A `context_length` for a placement and for a card."""

from contextlib import closing

import pytest

import exo_rs
from models.cases import SMALL
from support import tiny
from support.models import folder_name
from support.nodes import Cluster, ok
from support.waiting import wait_for

TINY, CARDED, BUILT_IN = "acme/Tiny", "acme/Carded", "mlx-community/Qwen3-0.6B-4bit"
CONTEXT = 40960
CARD = f"""
model_id = "{CARDED}"
n_layers = 2
hidden_size = 64
supports_tensor = true
tasks = ["TextGeneration"]
backends = ["MlxMetal", "MlxCuda", "MlxCpu"]
context_length = 48
storage_size.in_bytes = 400000
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("context")
    config = SMALL | {"model_type": "qwen3", "max_position_embeddings": CONTEXT}
    for model in (TINY, CARDED, BUILT_IN):
        tiny.write(root / "models" / folder_name(model), config)
    with closing(Cluster(root)) as cluster:
        node = cluster.prepare(models=root / "models")
        (node.home / "custom_model_cards").mkdir()
        (node.home / "custom_model_cards" / "carded.toml").write_text(CARD)
        yield node.start()


@pytest.fixture
def node(running):
    yield running
    for instance_id in listed(running):
        ok(running.http.delete(f"/instance/{instance_id}"))


def listed(node):
    return {one["id"]: one for one in node.get("/v1/instances")["instances"]}


def complete(node, length, model=TINY, max_tokens=1):
    body = {"model": model, "prompt": tiny.tokens(length), "max_tokens": max_tokens}
    return node.http.post("/v1/completions", json=body | {"ignore_eos": True})


def assert_bounded(node, tokens, model=TINY):
    assert ok(complete(node, tokens - 1, model))["usage"]["total_tokens"] == tokens
    error = complete(node, tokens, model).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert f"context_length of {tokens}. To raise that, run `exo stop {model}`" in error["message"]


def test_it_bounds_requests_and_memory_and_survives_a_restart(node):
    short = node.place(TINY, context_length=64)
    assert_bounded(node, 64)
    filled = ok(complete(node, 60, max_tokens=100))
    assert (filled["usage"]["total_tokens"], filled["choices"][0]["finish_reason"]) == (
        64,
        "length",
    )
    assert node.get(f"/v1/models/{TINY}")["context_length"] == 64

    node.stop()
    node.start().wait_until_ready(short)
    assert_bounded(node, 64)

    # The first instance's bound is its own, and a long prompt goes to the one that can take it,
    # even while that is loading.
    whole = node.post("/place_instance", model_id=TINY)["instance_id"]
    for _ in range(3):
        assert ok(complete(node, 300))["usage"]["prompt_tokens"] == 300
    both = listed(node)
    assert [both[it]["context_length"] for it in (short, whole)] == [64, CONTEXT]
    assert both[short]["memory_bytes"] < both[whole]["memory_bytes"]


def test_it_goes_from_a_preview_into_the_instance(node):
    query = {"model_id": TINY, "context_length": 100}
    preview = node.get("/instance/previews", **query)["previews"][0]
    assert preview["context_tokens"] == 100
    bodies = [
        {"instance": preview["instance"]},
        {"instance": node.get("/instance/placement", **query)},
        {"instance": node.get("/instance/placement", model_id=TINY), "context_length": 100},
        query,
    ]
    for body in bodies:
        instance_id = node.post("/instance", **body)["instance_id"]
        assert listed(node)[instance_id]["context_length"] == 100
        ok(node.http.delete(f"/instance/{instance_id}"))


@pytest.mark.parametrize(
    ("tokens", "status"), [(0, 422), (-1, 422), (2**40, 422), (CONTEXT + 1, 400)]
)
def test_a_length_that_the_model_cannot_have_is_refused(node, tokens, status):
    query = {"model_id": TINY, "context_length": tokens}
    layout = {"instance": node.get("/instance/placement", model_id=TINY), "context_length": tokens}
    for response in (
        node.http.post("/place_instance", json=query),
        node.http.post("/instance", json=layout),
        node.http.get("/instance/placement", params=query),
        node.http.get("/instance/previews", params=query),
    ):
        assert response.status_code == status and "context_length" in response.text
    assert not listed(node)


def test_a_users_card_bounds_a_load_on_demand_but_not_a_placement_that_says_more(node):
    assert_bounded(node, 48, CARDED)
    for options, expected in (({"context_length": 1000}, 1000), ({}, 48)):
        instance_id = node.post("/place_instance", model_id=CARDED, **options)["instance_id"]
        assert listed(node)[instance_id]["context_length"] == expected


def test_a_setting_replaces_the_cards_from_the_next_load(node):
    ok(node.http.put(f"/v1/model-settings/{CARDED}", json={"context_length": 80}))
    assert_bounded(node, 80, CARDED)
    ok(node.http.delete(f"/v1/model-settings/{CARDED}"))
    node.post("/api/generate", model=CARDED, keep_alive=0)
    wait_for(lambda: CARDED not in str(node.get("/v1/instances")), "the model to be unloaded")
    assert_bounded(node, 48, CARDED)


def test_a_built_in_card_does_not_cut_its_checkpoint(node):
    assert node.get(f"/v1/models/{BUILT_IN}")["context_length"] == 32768
    error = complete(node, CONTEXT, BUILT_IN).json()["error"]
    assert error["message"].endswith(f"is {CONTEXT - 1} tokens.")
    assert [one["context_length"] for one in listed(node).values()] == [CONTEXT]


def test_it_bounds_a_split_instance(cluster, running):
    first, second = cluster.form(2, models=running.env["EXO_MODELS_READ_ONLY_DIRS"])
    for sharding in ("Pipeline", "Tensor"):
        options = {"min_nodes": 2, "sharding": sharding}
        instance_id = first.place(TINY, context_length=600, **options)
        second.wait_until_ready(instance_id)
        assert_bounded(first, 600)
        filled = ok(complete(second, 590, max_tokens=100))
        assert filled["usage"]["total_tokens"] == 600
        assert filled["choices"][0]["finish_reason"] == "length"

        whole = first.post("/place_instance", model_id=TINY, **options)["instance_id"]
        short, long = (listed(first)[it] for it in (instance_id, whole))
        assert (len(short["nodes"]), short["context_length"]) == (2, 600)
        assert short["memory_bytes"] < long["memory_bytes"]
        for it in (instance_id, whole):
            ok(first.http.delete(f"/instance/{it}"))


def test_a_plan_takes_one():
    state, model = exo_rs.State.synthetic({"studio": 96}), "llama-3.2-1b"
    short = state.plan(model, context_length=1024)
    assert short.context_tokens == 1024
    assert short.memory["studio"] < state.plan(model).memory["studio"]
    assert [plan.memory for plan in state.plans(model, context_length=1024)] == [short.memory]
    for tokens in (0, -1, 131073):
        with pytest.raises(exo_rs.InvalidRequestError, match="context_length"):
            state.plan(model, context_length=tokens)
    with pytest.raises(exo_rs.InvalidRequestError, match="makes images"):
        state.plan("flux.1-schnell-4bit", context_length=1024)
