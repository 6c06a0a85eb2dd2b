import os
from contextlib import closing

import pytest

# The tolerances are a CPU's, and on a GPU our kernels would never run. `test_self_test.py` covers
# the machine's GPU, and `EXO_DEVICE=auto` runs every test on it.
os.environ.setdefault("EXO_DEVICE", "cpu")
os.environ.setdefault("MLX_ENABLE_TF32", "0")
pytest.register_assert_rewrite("support")

from support import minilm, models, msmarco, pictures  # noqa: E402
from support.hub import MockHub  # noqa: E402
from support.image_models import write_image_models  # noqa: E402
from support.nodes import Cluster  # noqa: E402
from support.scripted import COMMAND as SCRIPTED_COMMAND  # noqa: E402


def _downloaded(model, tmp_path_factory):
    """A real model's folder, which is downloaded the first time. Read only."""
    root = models.models_root()
    folder = root / models.folder_name(model)
    if not all((folder / name).is_file() for name in ("model.safetensors", "tokenizer.json")):
        with closing(Cluster(tmp_path_factory.mktemp("download"))) as cluster:
            online = {"EXO_OFFLINE": None, "EXO_DEFAULT_MODELS_DIR": root}
            pulled = cluster.prepare(env=online).command("pull", model)
        assert pulled.returncode == 0, f"cannot download {model}: {pulled.stderr}"
    return folder


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return _downloaded(models.MODEL, tmp_path_factory)


@pytest.fixture(scope="session")
def minilm_dir(tmp_path_factory):
    return _downloaded(minilm.MODEL, tmp_path_factory)


@pytest.fixture(scope="session")
def msmarco_dir(tmp_path_factory):
    return _downloaded(msmarco.MODEL, tmp_path_factory)


@pytest.fixture(scope="session")
def smolvlm_dir(tmp_path_factory):
    return _downloaded(pictures.SMOLVLM, tmp_path_factory)


@pytest.fixture(scope="session")
def models_root(model_dir):
    return model_dir.parent


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def hub():
    with closing(MockHub()) as hub:
        yield hub


@pytest.fixture(scope="session")
def served(tmp_path_factory, models_root):
    """One node with the test model loaded, shared by the tests that leave it as they found it."""
    with closing(Cluster(tmp_path_factory.mktemp("served"))) as cluster:
        node = cluster.start(models=models_root, env={"EXO_THREADS": None})
        node.instance_id = node.place()
        yield node
        assert "Traceback" not in node.output()


@pytest.fixture(scope="session")
def image_models(tmp_path_factory):
    """A models folder with the tiny pipelines of `support.image_models`. Read only."""
    return write_image_models(tmp_path_factory.mktemp("image-models"))


@pytest.fixture(scope="session")
def scripted_images(tmp_path_factory, image_models):
    """As `scripted`, with those models, which load when they are asked."""
    with closing(Cluster(tmp_path_factory.mktemp("scripted-images"))) as cluster:
        node = cluster.prepare(models=image_models).start(command=SCRIPTED_COMMAND)
        yield node
        assert "Traceback" not in node.output()


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, models_root):
    """One node whose replies the test writes; see `support.scripted`."""
    with closing(Cluster(tmp_path_factory.mktemp("scripted"))) as cluster:
        node = cluster.prepare(models=models_root).start(command=SCRIPTED_COMMAND)
        node.place()
        yield node
        assert "Traceback" not in node.output()
