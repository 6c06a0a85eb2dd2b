"""What cannot run is refused before its first weight is fetched, and nothing else is."""

import json

import pytest

import exo_rs
from models import real_configs
from models.cases import SMALL
from support import shared, stand_ins, tiny
from support.models import folder_name
from support.stand_ins import WEIGHTS, tensors_of

MODEL = "acme/Tiny"
LLAMA = SMALL | {"model_type": "llama", "vocab_size": 8}
FP8 = {"quantization_config": {"quant_method": "fp8"}}
INT8 = "INT8, or other weights than E4M3 with scales"


def declared(method, **keys):
    return {"quantization_config": {"quant_method": method, "group_size": 128} | keys}


@pytest.fixture
def fetched(monkeypatch, hub, tmp_path):
    """Points `Model.load` at the hub. Gives the weight files that it has begun."""
    settings = {"EXO_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path, "HF_ENDPOINT": hub.url}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    return lambda: [*tmp_path.glob("home/**/*.safetensors"), *tmp_path.glob("home/**/*.partial")]


def offer(hub, tmp_path, tensors, changes=None, model=MODEL):
    """Returns the length of the header."""
    hub.models[model] = tmp_path / "hub" / folder_name(model)
    return stand_ins.write(hub.models[model], json.dumps(LLAMA | (changes or {})), tensors)


def refusal(model=MODEL):
    with pytest.raises(exo_rs.InvalidRequestError) as caught:
        exo_rs.Model.load(model)
    return str(caught.value)


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize(
    ("stored", "changes", "named"),
    [
        ("fp8 cast", FP8, "FP8 without scales"),
        ("e5m2", FP8, "FP8 in E5M2"),
        ("int8", {}, INT8),
        ("awq", {}, "packed integers that config.json calls neither AWQ nor GPTQ"),
        ("awq", declared("awq", version="GEMV"), "AWQ in another packing than GEMM"),
        ("gptq", declared("gptq", desc_act=True), "GPTQ with act-order (desc_act)"),
        ("gptq", declared("gptq", format="marlin"), "GPTQ packed for one kernel, such as Marlin"),
        (
            "gptq",
            declared("gptq", group_size=16),
            "AWQ or GPTQ whose group_size is no multiple of 32",
        ),
        ("bitsandbytes", {}, "bitsandbytes"),
        ("asymmetric", {}, "asymmetric compressed-tensors"),
        ("exl3", {"quantization_config": {"quant_method": "exl3"}}, "exl3"),
    ],
)
def test_a_foreign_format_costs_only_its_header(
    hub, fetched, tmp_path, stored, changes, named, is_indexed
):
    tensors = tensors_of(stored, 2)
    header = offer(hub, tmp_path, tensors, changes)
    if is_indexed:
        stand_ins.write_index(hub.models[MODEL], tensors)
    # The second resumes a download that has begun.
    for _ in range(2):
        assert f"its weights' format, {named}, is not supported" in refusal()
    assert not fetched() and hub.bytes_sent(WEIGHTS) <= 2 * header


@pytest.mark.parametrize(
    ("changes", "extra", "reason"),
    [
        ({"hidden_act": "tanh"}, None, 'hidden_act "tanh" is not supported'),
        ({"logits_scaling": 8}, None, "logits_scaling 8 is not supported"),
        ({"model_type": "abacus", "text_config": LLAMA}, None, '"abacus" is not supported'),
        ({"architectures": ["LlamaForQuestionAnswering"]}, None, "LlamaForQuestionAnswering"),
        ({"num_hidden_layers": 3}, None, "no tensor for layer 2 of the 3"),
        ({"num_hidden_layers": 1}, None, "num_hidden_layers in config.json is 1"),
        ({}, "model.layers.1.mlp.up_proj.signs", "model.layers.1.mlp.up_proj.signs"),
        ({}, "model.layers.1.mlp.up_proj.lora_A.weight", "LoRA adapter"),
    ],
)
def test_other_faults_fetch_no_weight_either(hub, fetched, tmp_path, changes, extra, reason):
    offer(hub, tmp_path, tensors_of("floats", 2) | ({extra: "F32"} if extra else {}), changes)
    assert reason in refusal() and not fetched()


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapters_repository_is_refused_with_or_without_its_base(hub, fetched, tmp_path, file):
    offer(hub, tmp_path, tensors_of("floats", 2))
    (hub.models[MODEL] / file).write_bytes(b"weights")
    assert f"LoRA adapter, {file}" in refusal()
    for name in (WEIGHTS, "config.json"):
        (hub.models[MODEL] / name).unlink()
    assert f"LoRA adapter, {file}" in refusal() and not fetched()


@pytest.mark.parametrize(
    ("stored", "changes"),
    [(stored, declared("any")) for stored in ("floats", "mlx", "int4", "fp8 blocks", "mxfp4")]
    + [("fp8", {}), ("nvfp4", {}), ("awq", declared("awq", version="GEMM"))]
    + [("gptq", declared("gptq", desc_act=True, static_groups=True))],
)
def test_a_format_that_loads_is_fetched(hub, fetched, tmp_path, stored, changes):
    offer(hub, tmp_path, tensors_of(stored, 2), changes)
    with pytest.raises(exo_rs.ExoError):
        exo_rs.Model.load(MODEL)
    assert [path.name for path in fetched()] == [WEIGHTS]


def test_a_dequantised_copy_runs_with_the_originals_config_and_index(hub, fetched, tmp_path):
    folder = hub.models[MODEL] = tiny.write(tmp_path / "copy", SMALL | {"model_type": "llama"})
    expected = tiny.logits(folder, "on", [1, 2, 3])
    tiny.reconfigure(folder, FP8)
    stand_ins.write_index(folder, tensors_of("fp8 blocks", 2))
    (folder / "adapter_config.json").write_text("{}")
    assert (tiny.logits(MODEL, "on", [1, 2, 3]) == expected).all() and fetched()


@pytest.mark.parametrize(
    ("model", "copy"),
    [
        ("MiniMaxAI/MiniMax-M2.7", "mlx-community/MiniMax-M2.7-4bit"),
        ("nvidia/Llama-3.1-8B-Instruct-FP8", "mlx-community/Meta-Llama-3.1-8B-Instruct-4bit"),
        ("someone/Llama-3.1-8B-Instruct-Pirate-FP8", None),
        ("meta-llama/Llama-3.1-8B-FP8", None),
    ],
)
def test_the_catalogues_copy_is_named_if_it_is_the_same_model(hub, fetched, tmp_path, model, copy):
    offer(hub, tmp_path, tensors_of("int8", 2), model=model)
    assert refusal(model).endswith(f"of the model, such as {copy}" if copy else "of the model")


def test_a_node_refuses_to_add_place_pull_or_list_such_a_model(cluster, hub, tmp_path):
    header = offer(hub, tmp_path, tensors_of("int8", 2))
    stand_ins.write(tmp_path / "root" / "me--mine", json.dumps(LLAMA), tensors_of("awq", 2))
    node = cluster.start(hub=hub.url, models=tmp_path / "root")
    for route in ("/models/add", "/place_instance"):
        reply = node.http.post(route, json={"model_id": MODEL})
        assert reply.status_code == 400 and INT8 in reply.text
    pulled = node.command("pull", MODEL)
    assert pulled.returncode != 0 and INT8 in pulled.stderr
    assert hub.bytes_sent(WEIGHTS) <= 3 * header and not node.state()["instances"]

    assert not node.get("/models", status="downloaded")["data"]
    reply = node.http.post("/v1/completions", json={"model": "me/mine", "prompt": "Hi"})
    assert reply.status_code in (400, 404) and "neither AWQ nor GPTQ" in reply.text


@shared.needs_configs
def test_the_docs_have_the_result_for_every_published_config():
    """`python -m models.real_configs` rewrites the table."""
    results = real_configs.table(shared.REAL_CONFIGS)
    assert results.count("/") == len([*shared.REAL_CONFIGS.glob("*/*_config.json")]) >= 88
    assert real_configs.TABLE.search(real_configs.PAGE.read_text())[0] == results
