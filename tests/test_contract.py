"""Every text and management route answers with the keys and types that exo 0.3 did."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import scripted as script
from support.models import MODEL, QUESTION, STORY
from support.nodes import ok, variant
from support.waiting import wait_for

WIRE = Path(__file__).resolve().parents[2] / "shared" / "exo-contract" / "wire"
CHAT = "/v1/chat/completions"
#: A key that is an id. Every value under such keys has the same shape.
ID = re.compile(r"[0-9a-f]{24,32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}

with_recordings = pytest.mark.skipif(not WIRE.exists(), reason="exo's recorded replies are absent")


def recorded(name):
    return json.loads((WIRE / f"{name}.json").read_text())


def shape(value, path=""):
    """Each place in a JSON value, with its type."""
    if isinstance(value, dict):
        yield path, "object"
        for key, member in value.items():
            yield from shape(member, f"{path}/{'*' if ID.fullmatch(key) else key}")
    elif isinstance(value, list):
        yield path, "array"
        for item in value:
            yield from shape(item, f"{path}/*")
    else:
        yield path, JSON_TYPES.get(type(value), "null")


def lacking(ours, theirs):
    """The places of `theirs` that `ours` lacks or gives another type. We may fill in a null."""
    places = set(shape(ours))
    places |= {(path, "null") for path, _ in places}
    paths = {path for path, _ in set(shape(theirs)) - places}
    return {path for path in paths if not path or path.rpartition("/")[0] not in paths}


def parsed(content_type, text):
    """A stream becomes an object that holds the frames of each kind."""
    if content_type == "application/x-ndjson":
        return [json.loads(line) for line in text.splitlines()]
    frames = {}
    for frame in text.split("\n\n")[:-1]:
        kind, data = re.fullmatch(r"(: [\w-]+|(?:event: .+\n)?data:) ?(.*)", frame).groups()
        frames.setdefault(kind, []).append(json.loads(data) if data[:1] == "{" else data)
    return frames


def compare(name, response, *, without=()):
    theirs = recorded(name)
    content_type = response.headers["content-type"]
    assert (response.status_code, content_type) == (theirs["status"], theirs["content-type"])
    if content_type == "application/json":
        ours, theirs = response.json(), theirs["response"]
    else:
        ours, theirs = parsed(content_type, response.text), parsed(content_type, theirs["response"])
    assert lacking(ours, theirs) - set(without) == set(), name
    return ours


def replay(node, name):
    request = recorded(name)["request"]
    body = request.get("raw_body") or (json.dumps(request["body"]) if "body" in request else None)
    return node.http.request(request["method"], request["path"], content=body)


def test_the_comparison_notices_a_missing_key_and_a_changed_type():
    theirs = {"a": [{"b": 1, "c": None}], "d": 1.5, "e": None, "f": True}
    assert lacking({"a": [{"b": "1"}], "d": 2.5, "e": "", "f": 1}, theirs) == {
        "/a/*/b",
        "/a/*/c",
        "/f",
    }


#: Recordings that can be sent again as they are, and what we leave out of each on purpose.
REPLAYED = {
    "bench_chat_completions": [],
    "cancel_unknown": [],
    "chat_completions": [],
    "chat_completions_length": [],
    "chat_completions_logprobs": [],
    # OpenAI streams the usage only when it is asked for.
    "chat_completions_logprobs_stream": ["/data:/*/usage"],
    "chat_completions_stream": [],
    "feature_flags": [],
    "instance_await": [],
    "instance_delete_missing": [],
    "instance_links_create_disabled": [],
    "instance_links_list_disabled": [],
    "instance_placement": [],
    "instance_placement_error": [],
    "instance_placement_tensor_error": [],
    "instance_previews_one_node": [],
    "messages": [],
    "messages_stream": [],
    "models": [],
    "models_downloaded": [],
    "node_id": [],
    "ollama_chat": [],
    "ollama_chat_stream": [],
    "ollama_generate": [],
    "ollama_generate_stream": [],
    # These were always null, which Ollama never sends. The family was "unknown".
    "ollama_ps": ["/models/*/expires_at", "/models/*/size_vram"],
    "ollama_show": ["/parameters", "/model_info/unknown.context_length"],
    "ollama_tags": [],
    "ollama_version": [],
    "responses": [],
    # OpenAI adds a message with no parts.
    "responses_stream": ["/event: response.output_item.added\ndata:/*/item/content/*"],
    "state_subpath": [],
    "state_subpath_missing": [],
}


@with_recordings
@pytest.mark.parametrize("name", REPLAYED)
def test_a_recorded_request(served, name):
    compare(name, replay(served, name), without=REPLAYED[name])


@with_recordings
@pytest.mark.parametrize(
    ("name", "status", "kind"),
    [
        ("chat_completions_malformed_json", 400, "invalid_request_error"),
        ("chat_completions_validation_error", 400, "invalid_request_error"),
        ("chat_completions_runner_crash", 400, "invalid_request_error"),
        ("chat_completions_unknown_model", 404, "invalid_request_error"),
        ("messages_unknown_model", 404, "not_found_error"),
        ("place_instance_impossible", 400, "Bad Request"),
        ("place_instance_unknown_model", 400, "Bad Request"),
        ("instance_placement_unknown_model", 400, "Bad Request"),
    ],
)
def test_a_recorded_fault_is_a_refusal_in_the_routes_dialect(served, name, status, kind):
    response = replay(served, name)
    assert (response.status_code, response.json()["error"]["type"]) == (status, kind)


@with_recordings
def test_the_seed_that_crashed_exos_runner_is_accepted(served):
    response = replay(served, "chat_completions_runner_crash_stream")
    *chunks, done = parsed("text/event-stream", response.text)["data:"]
    assert chunks[-1]["choices"][0]["finish_reason"] and done == "[DONE]"


#: Prompts and settings, the workers' own tasks, dead runners, an idle download for every model in
#: the catalogue, and a custom card that this node has no need of.
NOT_IN_OUR_STATE = re.compile(
    r"/tasks/\*/TextGeneration/taskParams/(?!model$).+"
    r"|/tasks/\*/(CancelTask|CreateRunner|DownloadModel|LoadModel|Shutdown|StartWarmup)"
    r"|/runners/\*/RunnerShuttingDown|/downloads/\*/\*/DownloadPending|/customModelCards/.+"
)


@with_recordings
def test_cancelling_and_the_state_meanwhile(served):
    body = {"model": MODEL, "messages": STORY, "logit_bias": {"2": -100}, "stream": True}
    with served.http.stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        first = json.loads(next(line for line in lines if line.startswith("data: "))[6:])
        wait_for(lambda: served.get("/state/tasks"), "the task to show")
        gone = lacking(served.state(), recorded("state_one_node_generating")["response"])
        assert {path for path in gone if not NOT_IN_OUR_STATE.fullmatch(path)} == set()
        compare("cancel", served.http.post(f"/v1/cancel/{first['id']}"))


@with_recordings
def test_the_life_of_an_instance_and_a_link(cluster, models_root):
    flag = {"ENABLE_DISAGGREGATION": "true"}
    node = cluster.prepare(models=models_root, env=flag).start(command=script.COMMAND)
    for name in ("onboarding_get", "onboarding_post", "onboarding_get_after"):
        assert ok(replay(node, name)) == recorded(name)["response"]
    compare("instance_await_timeout", replay(node, "instance_await_timeout"))

    first = compare("place_instance", replay(node, "place_instance"))["instance_id"]
    instance = node.get("/instance/placement", model_id=MODEL)
    assert not lacking({"instance": instance}, recorded("instance_create")["request"]["body"])
    created = compare("instance_create", node.http.post("/instance", json={"instance": instance}))
    second = created["instance_id"]
    compare("instance_get", node.http.get(f"/instance/{second}"))

    link = {"prefill_instances": [first], "decode_instances": [second]}
    compare("instance_links_create", node.http.post("/v1/instance-links", json=link))
    (listed,) = compare("instance_links_list", replay(node, "instance_links_list"))
    path = f"/v1/instance-links/{listed['linkId']}"
    compare("instance_links_update", node.http.put(path, json=link))
    compare("instance_links_delete", node.http.delete(path))
    compare("instance_delete", node.http.delete(f"/instance/{second}"))

    kinds = {"InstanceCreated", "InstanceDeleted", "InstanceLinkCreated", "InstanceLinkDeleted"}
    ours, theirs = (
        [event for event in events if variant(event)[0] in kinds]
        for events in (node.get("/events"), recorded("events_sample")["response"])
    )
    assert theirs and not lacking(ours, theirs)


@with_recordings
def test_the_life_of_a_download(cluster, hub, model_dir):
    model = "test/slow-model"
    hub.models[model], hub.hold_at = model_dir, 2 << 20
    node = cluster.start(hub=hub.url)
    compare("models_add_no_index_error", node.http.post("/models/add", json={"model_id": "a/b"}))
    compare("models_add", node.http.post("/models/add", json={"model_id": model}))

    here = {"targetNodeId": node.id}
    start = recorded("download_start")["request"]["body"] | here
    compare("download_start", node.http.post("/download/start", json=start))

    def ongoing(state):
        found = (it.get("DownloadOngoing") for its in state["downloads"].values() for it in its)
        return next((it for it in found if it and it["downloadProgress"]["files"]), None)

    ours = wait_for(lambda: ongoing(node.state()), "the download to start")
    theirs = ongoing(recorded("state_mid_download")["response"])
    for progress in (ours["downloadProgress"], theirs["downloadProgress"]):
        progress["files"] = list(progress["files"].values())
    assert not lacking(ours, theirs)
    compare("download_cancel", node.http.post("/download/cancel", json=here | {"modelId": model}))
    compare("download_delete", node.http.delete(f"/download/{node.id}/{model}"))
    compare("models_custom_delete", replay(node, "models_custom_delete"))


@with_recordings
def test_placements_on_two_nodes(cluster, models_root):
    node, _ = cluster.form(2, models=models_root)
    wait_for(lambda: replay(node, "instance_placement_two_nodes").is_success, "a route")
    for name in ("instance_placement_two_nodes", "instance_previews"):
        compare(name, replay(node, name))


def test_awaiting_an_instance_that_comes_later(cluster, models_root):
    node = cluster.prepare(models=models_root).start(command=script.COMMAND)
    with node.http.stream("GET", "/instance/await", params={"model_id": MODEL}) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        instance_id = node.post("/place_instance", model_id=MODEL)["instance_id"]
        (event,) = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert (event["type"], variant(event["instance"])[1]["instance_id"]) == ("ready", instance_id)
    too_long = {"model_id": MODEL, "timeout_seconds": 301}
    assert node.http.get("/instance/await", params=too_long).status_code == 422


def test_searching_the_hub(cluster, hub):
    hub.models |= dict.fromkeys(["one/llama-a", "two/llama-b", "two/qwen"])
    node = cluster.start("--no-worker", hub=hub.url)
    found = node.get("/models/search", query="llama")
    assert [(it["id"], it["author"]) for it in found] == [
        ("one/llama-a", "one"),
        ("two/llama-b", "two"),
    ]
    assert found[0].keys() == {"id", "author", "downloads", "likes", "last_modified", "tags"}
    assert len(node.get("/models/search", limit=1)) == 1
    assert node.get("/models/search", query="absent") == []
    assert node.http.get("/models/search", params={"limit": 0}).status_code == 422


def test_an_offline_node_says_why_it_cannot_search(served):
    response = served.http.get("/models/search")
    assert response.status_code == 503 and "offline" in response.json()["error"]["message"].lower()


def test_onboarding_outlives_a_restart(cluster):
    node = cluster.start("--no-worker")
    assert node.get("/v1/feature-flags") == {"disaggregation": False}
    assert node.get("/onboarding") == {"completed": False}
    node.post("/onboarding")
    node.stop()
    assert node.start().get("/onboarding") == {"completed": True}


@pytest.mark.parametrize("prefix", ["/v1", "/bench"])
def test_the_image_routes_refuse_a_language_model(served, prefix):
    fields = {"prompt": "A cat", "model": MODEL}
    for response in (
        served.http.post(f"{prefix}/images/generations", json=fields),
        served.http.post(f"{prefix}/images/edits", data=fields, files={"image": b"\x89PNG"}),
    ):
        assert response.status_code == 400
        assert "It is a language model" in response.json()["error"]["message"]


def test_image_models_are_listed(served):
    tasks = {task for model in served.get("/models")["data"] for task in model["tasks"]}
    assert {"TextGeneration", "TextToImage", "ImageToImage"} <= tasks
    assert served.get("/images") == {"data": []}


@pytest.mark.parametrize("prefix", ["/api", "/ollama/api", "/ollama/api/api", "/ollama/api/v1"])
def test_ollamas_base_urls(scripted, prefix):
    assert MODEL in [model["name"] for model in scripted.get(f"{prefix}/tags")["models"]]
    assert scripted.post(f"{prefix}/chat", model=MODEL, messages=QUESTION, stream=False)["done"]
    for path in (f"{prefix}/version", "/ollama/", "/"):
        assert scripted.http.head(path).status_code == 200


def test_the_bench_reply_has_each_nodes_power(served):
    wait_for(lambda: served.get("/state/nodeSystem"), "the node's first sample")
    reply = served.post("/bench/chat/completions", model=MODEL, messages=QUESTION, max_tokens=2)
    (node,) = reply["power_usage"]["nodes"]
    assert node["node_id"] == served.id and node["samples"] >= 3


def test_prometheus_reads_the_queue_the_speed_the_cache_and_the_memory(cluster, models_root):
    def metrics():
        families = text_string_to_metric_families(node.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([it.name, *it.labels.values()]): it.value for it in samples}

    node = cluster.prepare(models=models_root).start(command=script.COMMAND)
    node.reply(QUESTION)
    found = metrics()
    assert found["exo_first_token_seconds_count"] == found["exo_cache_hits_total"] == 1
    assert found["exo_cached_tokens_total"] == script.USAGE["cached_tokens"]
    assert found["exo_tokens_per_second_sum"] == script.finished()["stats"]["generation_tps"]
    memory = [found[f"exo_memory_{name}_bytes {node.id}"] for name in ("available", "total")]
    assert 0 < memory[0] <= memory[1]

    for events, gauge in [([], "waiting"), ([script.token("x")], "generating")]:
        body = {"model": MODEL, "messages": script.script(script.STARTED, *events)}
        with node.http.stream("POST", CHAT, json=body | {"stream": True}):
            wait_for(lambda name=f"exo_requests_{gauge}": metrics()[name] == 1, gauge)
    wait_for(lambda: metrics()["exo_requests_total abandoned"] == 2, "both to be abandoned")
    assert metrics()["exo_requests_waiting"] == metrics()["exo_requests_generating"] == 0
