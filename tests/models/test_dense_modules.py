"""The Dense modules of sentence-transformers, after a tiny encoder."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import exo_rs
from models import encoders
from support.minilm import cosines

TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
LAYERS = {
    "2_Dense": {"in_features": 64, "out_features": 48, "bias": True, "activation_function": TANH},
    "3_Dense": {"in_features": 48, "out_features": 70, "bias": False},
}
LAYERS["3_Dense"]["activation_function"] = IDENTITY
MODULES = ["", "1_Pooling", *LAYERS, "4_Normalize"]
LENGTHS = np.array([[len(text) + 2] for text in encoders.TEXTS])


def tensors(name):
    layer = LAYERS[name]
    shapes = {"linear.weight": (layer["out_features"], layer["in_features"])}
    shapes |= {"linear.bias": (layer["out_features"],)} if layer["bias"] else {}
    return {key: encoders.seeded(name + key, shape) for key, shape in shapes.items()}


def list_modules(folder, paths):
    modules = [{"path": it, "type": f"models.{it[2:] or 'Transformer'}"} for it in paths]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture
def folder(tmp_path):
    folder = encoders.write(tmp_path / "model", "xlm-roberta")
    list_modules(folder, MODULES)
    for name, config in (LAYERS | {"1_Pooling": {"pooling_mode": "mean"}}).items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    for name in LAYERS:
        save_file(tensors(name), folder / name / "model.safetensors")
    return folder


def projected(pooled):
    first, second = map(tensors, LAYERS)
    inner = np.tanh(pooled @ first["linear.weight"].T + first["linear.bias"])
    return inner @ second["linear.weight"].T


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(("pooling", "power"), [("mean", 0), ("mean_sqrt_len_tokens", 0.5)])
def test_the_pooled_vector_is_projected_at_its_own_scale(folder, kernels, pooling, power):
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    expected = projected(encoders.recorded("xlm-roberta") * LENGTHS**power)
    model = exo_rs.Model.load(folder, kernels=kernels)
    assert cosines(model.embed(encoders.TEXTS), expected).min() > 0.99999
    shortened = model.embed(encoders.TEXTS, dimensions=66)
    assert cosines(shortened, expected[:, :66]).min() > 0.99999
    with pytest.raises(exo_rs.ExoError, match="between 1 and 70"):
        model.embed(["A"], dimensions=71)


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_embeddinggemma_for_mlx_has_its_modules_among_its_weights(tmp_path, kernels):
    folder = encoders.write(tmp_path / "model", "embeddinggemma")
    list_modules(folder, MODULES)
    with pytest.raises(exo_rs.ExoError, match=r"dense\.0\.weight"):
        exo_rs.Model.load(folder)

    path, shapes = folder / "model.safetensors", {"dense.0": (256, 64), "dense.1": (64, 256)}
    dense = {f"{name}.weight": encoders.seeded(name, shape) for name, shape in shapes.items()}
    save_file({f"model.{name}": it for name, it in load_file(path).items()} | dense, path)
    first, second = dense.values()
    expected = encoders.recorded("embeddinggemma") @ first.T @ second.T
    listed = np.array(exo_rs.Model.load(folder, kernels=kernels).embed(encoders.TEXTS))
    assert cosines(listed, expected).min() > 0.99999
    (folder / "modules.json").unlink()
    assert np.array_equal(exo_rs.Model.load(folder, kernels=kernels).embed(encoders.TEXTS), listed)


def test_the_modules_are_downloaded_with_the_model(folder, cluster, hub):
    hub.models["me/dense"] = folder
    node = cluster.start(hub=hub.url)
    node.post("/models/add", model_id="me/dense")
    node.place("me/dense")
    reply = node.openai().embeddings.create(model="me/dense", input=encoders.TEXTS)
    expected = projected(encoders.recorded("xlm-roberta"))
    assert cosines([item.embedding for item in reply.data], expected).min() > 0.99999


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"activation_function": "torch.nn.GELU"}, "activation_function GELU"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        ({"out_features": 71}, r"3_Dense\.linear\.weight has shape"),
        ({"bias": True}, r"3_Dense\.linear\.bias"),
    ],
)
def test_a_module_that_computes_something_else_is_refused(folder, changes, complaint):
    (folder / "3_Dense/config.json").write_text(json.dumps(LAYERS["3_Dense"] | changes))
    with pytest.raises(exo_rs.ExoError, match=complaint):
        exo_rs.Model.load(folder)


def test_a_module_out_of_place_or_without_safetensors_is_refused(folder):
    list_modules(folder, ["", "1_Pooling", "2_Normalize", "3_Dense"])
    with pytest.raises(exo_rs.ExoError, match="a Dense module"):
        exo_rs.Model.load(folder)
    list_modules(folder, MODULES)
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(exo_rs.ExoError, match=r"2_Dense/model\.safetensors is missing"):
        exo_rs.Model.load(folder)
