"""Real pictures from tiny pipelines, as the `openai` package and `exo image` get them."""

import base64
import io
import json
from contextlib import closing

import numpy as np
import openai
import pytest
from PIL import Image

from diffusion import cases, folders
from support import pictures
from support.image_models import KLEIN, QWEN, SCHNELL
from support.nodes import Cluster


@pytest.fixture(scope="module")
def node(tmp_path_factory, image_models):
    with closing(Cluster(tmp_path_factory.mktemp("images"))) as cluster:
        node = cluster.start(models=image_models)
        yield node
        assert (
            "Traceback" not in node.output() and "RunnerFailed" not in node.http.get("/events").text
        )


def case_of(model, name):
    return cases.TINY[model.removeprefix("tiny/")].cases[name]


def fields_of(model, name):
    case = case_of(model, name)
    advanced = {"seed": case.seed, "num_inference_steps": case.steps, "guidance": case.guidance}
    advanced["negative_prompt"] = case.negative_prompt
    fields = {"model": model, "prompt": case.prompt, "size": f"{case.width}x{case.height}"}
    return fields | {"extra_body": {"advanced_params": advanced}}


def assert_is_diffusers_picture(file, model, name):
    found = np.asarray(Image.open(io.BytesIO(file)), dtype=int)
    expected = folders.recorded(model.removeprefix("tiny/"), name)["picture"]
    assert found.shape == expected.shape and np.abs(found - expected).max() <= 1


def input_files():
    return [pictures.file_of(Image.fromarray(cases.input_image(index))) for index in range(2)]


def test_the_openai_package_generates(node):
    fields = fields_of(QWEN, "generate")
    with node.openai() as client:
        (entry,) = client.images.generate(response_format="url", **fields).data
        *previews, final = client.images.generate(stream=True, partial_images=2, **fields)
    assert_is_diffusers_picture(node.http.get(entry.url).content, QWEN, "generate")
    assert_is_diffusers_picture(base64.b64decode(final.b64_json), QWEN, "generate")
    assert len({event.b64_json for event in [*previews, final]}) == 3


def test_the_openai_package_edits_and_a_bad_request_harms_nothing(node):
    fields, files = fields_of(KLEIN, "edit"), input_files()
    with node.openai() as client:
        for broken in (b"", b"not a picture", files[0][: len(files[0]) // 2], files * 3):
            for stream in (False, True):
                with pytest.raises(openai.BadRequestError) as refused:
                    client.images.edit(image=broken, stream=stream, **fields)
                assert refused.value.param == "image"
        with pytest.raises(openai.BadRequestError, match="distilled"):
            client.images.generate(model=KLEIN, prompt="A fox", extra_body={"guidance": 4})
        (entry,) = client.images.edit(image=files, **fields).data
    assert_is_diffusers_picture(base64.b64decode(entry.b64_json), KLEIN, "edit")


def test_the_command_runs_a_node_of_its_own(cluster, image_models, tmp_path):
    case, file = case_of(SCHNELL, "generate"), tmp_path / "fox.png"
    flags = f"--size {case.width}x{case.height} --steps {case.steps} --seed {case.seed} --json"
    words = ["image", SCHNELL, case.prompt, "-o", file, *flags.split()]
    result = cluster.prepare(models=image_models).command(*words)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["seed"] == case.seed
    assert_is_diffusers_picture(file.read_bytes(), SCHNELL, "generate")
