"""The whole path: finding peers, downloading, placing, loading and answering."""

import json
from pathlib import Path

from support.models import ANSWER, MODEL, QUESTION, STORY, folder_name, variant_of
from support.nodes import WITHOUT_MLX, ok, variant
from support.waiting import wait_for

CHAT = "/v1/chat/completions"


def test_two_nodes_download_split_and_answer_as_one_does(cluster, hub, model_dir, served):
    hub.models[MODEL] = model_dir
    nodes = cluster.form(2, hub=hub.url)
    instance_id = nodes[0].place(min_nodes=2)
    nodes[1].wait_until_ready(instance_id)

    placed = variant(nodes[1].get(f"/instance/{instance_id}"))[1]["shardAssignments"]
    shards = [variant(shard)[1] for shard in placed["runnerToShard"].values()]
    (first, cut), (same_cut, last) = sorted((s["startLayer"], s["endLayer"]) for s in shards)
    assert 0 == first < cut == same_cut < last == 30

    expected = served.reply(STORY, max_tokens=48)
    for node in nodes:
        assert len(node.runner_pids()) == 1
        with node.openai() as client:
            chunks = client.chat.completions.create(
                model=MODEL, messages=STORY, temperature=0, max_tokens=48, stream=True
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    ok(nodes[1].http.delete(f"/instance/{instance_id}"))
    wait_for(lambda: not any(node.runner_pids() for node in nodes), "the runners to exit")


def test_a_node_without_the_model_answers_through_one_that_has_it(cluster, models_root):
    nodes = [cluster.start(models=models_root), cluster.start("--no-downloads")]
    cluster.wait_until_joined(nodes)
    wait_for(lambda: nodes[1].get("/models", status="downloaded")["data"], "news of the model")
    assert nodes[1].reply(QUESTION) == ANSWER
    assert [len(node.runner_pids()) for node in nodes] == [1, 0]


def test_a_downloaded_model_loads_on_demand(cluster, models_root):
    node = cluster.start(models=models_root)
    assert node.reply(QUESTION) == ANSWER
    assert node.reply(QUESTION) == ANSWER
    assert len(node.get("/state/instances")) == 1


def test_the_checkpoint_decides_the_layers_when_its_card_miscounts(cluster, model_dir, tmp_path):
    variant_of(model_dir, tmp_path / "models", "me/short")
    node = cluster.prepare(models=tmp_path / "models")
    card = (Path(__file__).parents[1] / "model_cards" / f"{folder_name(MODEL)}.toml").read_text()
    card = card.replace(MODEL, "me/short").replace("n_layers = 30", "n_layers = 29")
    (node.home / "custom_model_cards").mkdir()
    (node.home / "custom_model_cards" / "short.toml").write_text(card)
    assert node.start().reply(QUESTION, model="me/short") == ANSWER


def test_a_download_shows_progress_and_can_be_cancelled_resumed_and_deleted(
    cluster, hub, model_dir
):
    custom = "test/custom"
    hub.models[custom], hub.hold_at = model_dir, 8 << 20
    node = cluster.start(hub=hub.url)
    assert node.post("/models/add", model_id=custom)["is_custom"]
    assigned = variant(node.get("/instance/placement", model_id=custom))[1]["shardAssignments"]
    (shard,) = assigned["runnerToShard"].values()

    def download(tag):
        found = map(variant, node.state()["downloads"].get(node.id, []))
        return next((fields for kind, fields in found if kind == tag), None)

    def progress():
        return (download("DownloadOngoing") or {}).get("downloadProgress", {}).get("downloaded")

    node.post("/download/start", targetNodeId=node.id, shardMetadata=shard)
    wait_for(lambda: (progress() or {"inBytes": 0})["inBytes"] > 4 << 20, "progress")
    node.post("/download/cancel", targetNodeId=node.id, modelId=custom)
    wait_for(lambda: download("DownloadPending"), "the download to pause")

    hub.released.set()
    node.post("/download/start", targetNodeId=node.id, shardMetadata=shard)
    wait_for(lambda: download("DownloadCompleted"), "the download to finish")
    folder = node.home / "models" / folder_name(custom)
    assert (folder / "config.json").read_bytes() == (model_dir / "config.json").read_bytes()
    assert [model["id"] for model in node.get("/models", status="downloaded")["data"]] == [custom]

    ok(node.http.delete(f"/download/{node.id}/{custom}"))
    wait_for(lambda: not folder.exists(), "the folder to go")
    assert ok(node.http.delete(f"/models/custom/{custom}"))["model_id"] == custom
    assert node.http.delete(f"/models/custom/{custom}").status_code == 404


def test_a_preview_can_be_created_and_awaited(cluster, models_root):
    node = cluster.start(models=models_root)

    def awaited(seconds):
        query = {"model_id": MODEL, "timeout_seconds": seconds}
        return json.loads(node.http.get("/instance/await", params=query).text.split("data: ")[1])

    assert awaited(0.1)["type"] == "timeout"
    instance = node.get("/instance/previews", model_id=MODEL)["previews"][0]["instance"]
    created = node.post("/instance", instance=instance)
    assert created["model_card"]["modelId"] == MODEL
    assert variant(awaited(60)["instance"])[1]["instance_id"] == variant(instance)[1]["instanceId"]
    assert node.reply(QUESTION) == ANSWER


def test_an_impossible_placement_is_refused(served):
    response = served.http.post("/place_instance", json={"model_id": MODEL, "min_nodes": 3})
    assert response.status_code == 400
    assert "3" in response.json()["error"]["message"]
    assert list(served.get("/state/instances")) == [served.instance_id]


def test_a_broken_checkpoint_is_named_and_not_retried(cluster, model_dir, tmp_path):
    folder = variant_of(model_dir, tmp_path / "models", "test/broken")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 1024}))
    node = cluster.start(models=folder.parent)

    instance_id = node.post("/place_instance", model_id="test/broken")["instance_id"]
    (failure,) = wait_for(
        lambda: [fields for tag, fields in node.runners(instance_id) if tag == "RunnerFailed"],
        "the runner to fail",
    )
    assert "model.layers.0.mlp" in failure["errorMessage"] and failure["permanent"]
    runners = node.get("/state/runners")
    for stream in (False, True):
        body = {"model": "test/broken", "messages": QUESTION, "stream": stream}
        response = node.http.post(CHAT, json=body)
        assert response.status_code == 503
        assert "model.layers.0.mlp" in response.json()["error"]["message"]
    assert node.get("/state/runners") == runners


def test_without_mlx_a_node_coordinates_and_names_the_remedy(cluster, models_root):
    node = cluster.prepare(models=models_root).start(command=WITHOUT_MLX)
    wait_for(lambda: node.state()["nodeBackends"].get(node.id) == [], "the node's report")
    assert "uv sync --extra mlx" in node.output()
    response = node.http.post(CHAT, json={"model": MODEL, "messages": QUESTION})
    assert response.status_code == 503
    assert "uv sync --extra mlx" in response.json()["error"]["message"]


def test_instance_links_are_off_by_default(served):
    assert served.get("/v1/feature-flags") == {"disaggregation": False}
    link = {"prefill_instances": ["a"], "decode_instances": ["b"]}
    assert served.http.post("/v1/instance-links", json=link).status_code == 404
    assert served.get("/v1/instance-links") == []


def test_instance_links(cluster, models_root):
    node = cluster.start(models=models_root, env={"ENABLE_DISAGGREGATION": "true"})
    assert node.get("/v1/feature-flags") == {"disaggregation": True}
    first, second = (node.post("/place_instance", model_id=MODEL)["instance_id"] for _ in range(2))
    node.post("/v1/instance-links", prefill_instances=[first], decode_instances=[second])
    (link,) = node.get("/v1/instance-links")
    path = f"/v1/instance-links/{link['linkId']}"
    ok(node.http.put(path, json={"prefill_instances": [second], "decode_instances": [first]}))
    swapped = {"prefillInstances": [second], "decodeInstances": [first]}
    assert node.get("/v1/instance-links") == [link | swapped]
    ok(node.http.delete(path))
    assert node.get("/v1/instance-links") == []


def test_the_small_routes(served):
    assert served.get("/state/topology/nodes/0") == served.id == served.get("/v1/cluster")["master"]
    for path in ("nope", "topology/nodes/9", "topology/nodes/x", "lastEventAppliedIdx/0"):
        assert served.http.get(f"/state/{path}").status_code == 404
    assert any("InstanceCreated" in event for event in served.get("/events"))
    assert served.get("/onboarding") == {"completed": False}
    assert served.post("/onboarding") == served.get("/onboarding") == {"completed": True}
    assert served.http.post("/v1/images/generations", json={}).status_code == 400
    assert CHAT in served.get("/openapi.json")["paths"]
    with served.openai() as client:
        assert MODEL in [model.id for model in client.models.list()]
        assert client.models.retrieve(MODEL).context_length == 8192
