"""An adapter as a model of its own: on the Hub, in a folder and on a cluster."""

import json

import pytest

import exo_rs
from models import peft_adapters
from models.peft_adapters import BASES
from support import adapters, tiny
from support.models import folder_name
from support.nodes import ok, variant
from support.waiting import wait_for

BASE, TUNED = "acme/Base", "acme/Tuned"
WEIGHTS = "model.safetensors"
IDS = tiny.tokens(9)
GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture
def root(tmp_path):
    """A models folder with both."""
    root = tmp_path / "models"
    BASES["llama"].write(root / folder_name(BASE))
    adapter = peft_adapters.write("all-linear", root / folder_name(TUNED))
    adapters.reconfigure(adapter, {"base_model_name_or_path": BASE})
    return root


@pytest.fixture
def published(hub, root):
    hub.models |= {model: root / folder_name(model) for model in (BASE, TUNED)}
    return hub


@pytest.fixture
def home(monkeypatch, published, tmp_path):
    """Points `Model.load` at the hub."""
    home = tmp_path / "home"
    for name, value in {
        "EXO_HOME": home,
        "HF_HUB_CACHE": home,
        "HF_ENDPOINT": published.url,
    }.items():
        monkeypatch.setenv(name, str(value))
    return home


def text(model, **options):
    return "".join(it.text for it in exo_rs.Model.load(model, **options).complete(IDS, **GREEDY))


def expected(root):
    base = root / folder_name(BASE)
    answers = {BASE: text(base), TUNED: text(base, adapter=root / folder_name(TUNED))}
    assert answers[BASE] != answers[TUNED]
    return answers


def served(node, model):
    return node.post("/v1/completions", model=model, prompt=IDS, **GREEDY)["choices"][0]["text"]


def states(node):
    found = map(variant, node.state()["downloads"].get(node.id, []))
    return {variant(it["shardMetadata"])[1]["modelCard"]["modelId"]: tag for tag, it in found}


def weight_files(node):
    return sorted(
        str(it.relative_to(node.home / "models")) for it in node.home.rglob("*.safetensors")
    )


def test_load_fetches_an_adapter_with_its_base_or_with_another(home, root):
    answer = expected(root)[TUNED]
    assert text(root / folder_name(BASE), adapter=TUNED) == answer
    assert not list(home.rglob(WEIGHTS))
    assert text(TUNED) == text(TUNED, offline=True) == answer


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"r": 9, "use_dora": True}, "DoRA"),
    ],
)
def test_an_unsupported_adapter_fetches_no_weight(home, root, changes, reason):
    adapters.reconfigure(root / folder_name(TUNED), changes)
    with pytest.raises(exo_rs.InvalidRequestError, match=reason):
        exo_rs.Model.load(TUNED)
    assert not list(home.rglob("*.safetensors*"))


@pytest.mark.parametrize(
    ("base", "reason"),
    [("acme/Other", "no place for"), ("/workspace/base", "is a path"), ("base", "is not here")],
)
def test_a_base_that_will_not_do_is_not_fetched(home, published, root, base, reason):
    published.models["acme/Other"] = BASES["phi3"].write(root / "other")
    adapters.reconfigure(root / folder_name(TUNED), {"base_model_name_or_path": base})
    with pytest.raises(exo_rs.InvalidRequestError, match=reason):
        exo_rs.Model.load(TUNED)
    assert not list(home.rglob(WEIGHTS))


def test_a_cluster_fetches_one_base_for_an_adapter_and_for_itself(cluster, published, root):
    answers = expected(root)
    node, other = cluster.form(2, hub=published.url, env={"ENABLE_DISAGGREGATION": "true"})
    node.place(TUNED, min_nodes=2)
    assert served(other, TUNED) == answers[TUNED]
    whole = {BASE: "DownloadCompleted", TUNED: "DownloadCompleted"}
    wait_for(lambda: states(node) == states(other) == whole, "both downloads on both nodes")
    assert {BASE, TUNED} <= {model["id"] for model in node.get("/v1/models")["data"]}
    assert served(node, BASE) == answers[BASE]
    files = [f"{folder_name(BASE)}/{WEIGHTS}", f"{folder_name(TUNED)}/{adapters.PEFT_WEIGHTS}"]
    assert weight_files(node) == weight_files(other) == files
    assert published.bytes_sent(WEIGHTS) < 1.5 * (published.models[BASE] / WEIGHTS).stat().st_size

    instances = list(node.state()["instances"])
    link = {"prefill_instances": instances[:1], "decode_instances": instances[1:]}
    assert "same model" in node.http.post("/v1/instance-links", json=link).text


def test_a_pull_brings_the_base_and_a_deletion_takes_only_its_own(cluster, published, root):
    node = cluster.start(hub=published.url)
    assert node.command("pull", TUNED).returncode == 0
    assert len(weight_files(node)) == 2
    ok(node.http.delete(f"/download/{node.id}/{BASE}"))
    wait_for(lambda: states(node)[TUNED] == "DownloadPending", "the adapter to lack its base")
    refused = node.http.post("/v1/completions", json={"model": TUNED, "prompt": IDS})
    assert refused.status_code == 404 and BASE in refused.text

    assert node.command("pull", TUNED).returncode == 0
    ok(node.http.delete(f"/download/{node.id}/{TUNED}"))
    assert weight_files(node) == [f"{folder_name(BASE)}/{WEIGHTS}"]


def test_a_folder_loads_on_demand_and_an_offline_peer_copies_both(cluster, root):
    answer = expected(root)[TUNED]
    holder = cluster.start(models=root)
    assert TUNED in {model["id"] for model in holder.get("/v1/models")["data"]}
    assert served(holder, TUNED) == answer
    other = cluster.start()
    cluster.wait_until_joined([holder, other])
    assert other.command("pull", TUNED).returncode == 0
    assert len(weight_files(other)) == 2


def test_a_node_refuses_what_does_not_fit_before_it_fetches(cluster, published, root):
    config = json.loads((published.models[TUNED] / adapters.CONFIG).read_text())
    published.models["acme/Other"] = BASES["phi3"].write(root / "other")
    node = cluster.start(hub=published.url)
    for model, base, reason in [
        ("acme/Misfit", "acme/Other", "no place for"),
        ("acme/Loop", "acme/Loop", "cannot be the base of another"),
    ]:
        folder = published.models[model] = peft_adapters.write("all-linear", root / model)
        adapters.reconfigure(folder, config | {"base_model_name_or_path": base})
        refused = node.http.post("/place_instance", json={"model_id": model})
        assert refused.status_code == 400 and reason in refused.text
    assert not weight_files(node)
