"""`--idle-unload` and `keep_alive` reach the timer, through any node, and show in the listings.
The timer itself is tested on simulated time, in `rust/cluster/tests/it/idle.rs`."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from support import minilm
from support.models import MODEL, QUESTION
from support.nodes import Cluster, ok
from support.waiting import wait_for

DAY = timedelta(days=1)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, models_root, minilm_dir):
    with closing(Cluster(tmp_path_factory.mktemp("idle"))) as cluster:
        front = cluster.start("--no-worker", models=models_root)
        worker = cluster.start("--idle-unload", "240h", models=models_root)
        wait_for(lambda: front.state()["downloads"].get(worker.id), "the nodes to meet")
        yield front, worker
        assert "Traceback" not in front.output() + worker.output()


@pytest.fixture
def front(nodes):
    """It runs no model, so whatever it is asked crosses the network."""
    yield nodes[0]
    for one in listed(nodes[0]):
        nodes[0].http.delete(f"/instance/{one['id']}")


def listed(node):
    return node.get("/v1/instances")["instances"]


def wait_for_expiry(node, days):
    def days_left():
        (model,) = ollama.Client(node.url).ps().models
        return round((model.expires_at - datetime.now(UTC)) / DAY)

    wait_for(lambda: days_left() == days, lambda: f"{days} days, not {days_left()}")


def test_each_kind_of_request_sets_the_keep_alive(front, nodes):
    client, short = ollama.Client(front.url), {"options": {"num_predict": 1}}
    client.chat(MODEL, QUESTION, **short)
    wait_for_expiry(front, 10)
    client.chat(MODEL, QUESTION, keep_alive="48h", **short)
    wait_for_expiry(front, 2)
    client.generate(MODEL, "Hi", keep_alive=3 * 86400, **short)
    wait_for_expiry(front, 3)
    front.reply(QUESTION, max_tokens=1, ttl=4 * 86400)
    wait_for_expiry(front, 4)
    ollama.Client(nodes[1].url).generate(MODEL, keep_alive="119h60m")
    wait_for_expiry(front, 5)

    _, row = front.command("ps").stdout.splitlines()
    assert row.split()[-8:] == ["MiB", "8192", "on", "demand", "5", "days", "from", "now"]
    (one,), (model,) = listed(front), client.ps().models
    assert (model.size, model.context_length) == (one["memory_bytes"], 8192)
    assert model.size > next(it.size for it in client.list().models if it.model == MODEL)
    has_gpu = nodes[1].state()["nodeBackends"][nodes[1].id] != ["MlxCpu"]
    assert model.size_vram == model.size * has_gpu

    client.chat(MODEL, keep_alive=-1)
    wait_for(lambda: listed(front)[0]["expires_at"] is None, "the timer to stop")
    assert client.ps().models[0].expires_at > datetime.now(UTC) + 20 * 365 * DAY

    # An unload lets a reply in flight end, on the instance on which it began.
    body = {"model": MODEL, "prompt": "Hi", "options": {"num_predict": 40, "ignore_eos": True}}
    with front.http.stream("POST", "/api/generate", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        assert client.generate(MODEL, keep_alive=0).done_reason == "unload"
        assert json.loads(list(lines)[-1])["eval_count"] == 40
    wait_for(lambda: "was idle" in front.output(), "the log to say why it went")
    assert not listed(front) and "interrupted" not in front.output()


def test_embeddings_take_it_and_zero_unloads_after_the_reply(front):
    client, model = ollama.Client(front.url), minilm.MODEL
    client.embed(model, "Hi", keep_alive="48h")
    wait_for_expiry(front, 2)
    client.embeddings(model, "Hi", keep_alive="72h")
    wait_for_expiry(front, 3)
    client.embed(model, keep_alive="96h")
    wait_for_expiry(front, 4)
    front.post("/v1/embeddings", model=model, input="Hi", ttl=5 * 86400)
    wait_for_expiry(front, 5)
    assert len(client.embed(model, "Hi", keep_alive=0).embeddings) == 1
    wait_for(lambda: not listed(front), "the model to be unloaded")


def test_what_was_placed_has_no_timer_and_stop_takes_all(front):
    placed = front.place(minilm.MODEL, context_length=8)
    client, text = ollama.Client(front.url), "one two three four five six seven eight nine"
    assert client.embed(minilm.MODEL, text, keep_alive=0).prompt_eval_count == 8
    with pytest.raises(ollama.ResponseError, match="context_length of 8"):
        client.embed(minilm.MODEL, text, truncate=False)
    (one,) = listed(front)
    assert (one["id"], one["on_demand"], one["expires_at"]) == (placed, False, None)

    other = front.post("/place_instance", model_id=MODEL)["instance_id"]
    assert set(json.loads(front.command("stop", "--all", "--json").stdout)) == {placed, other}
    assert ok(front.http.get("/v1/instances")) == {"instances": []}


@pytest.mark.parametrize("duration", ["soon", "5 minutes", True, [5], {}])
def test_a_bad_duration_is_refused(front, duration):
    for route in ("/api/generate", "/api/chat", "/api/embed", "/api/embeddings"):
        response = front.http.post(route, json={"model": MODEL, "keep_alive": duration})
        assert response.status_code == 400
        assert "keep_alive" in response.text and "is not a duration" in response.text
