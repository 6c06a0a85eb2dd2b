"""What a node does around an image model's runner, which here is `support.painter`."""

import asyncio
import json
import uuid

import pytest

import exo_rs
from diffusion import folders
from support import painter
from support.nodes import free_port, variant
from support.waiting import wait_for

MODEL = "tiny/klein"


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "tiny--klein").symlink_to(folders.folder("klein"))
    monkeypatch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(tmp_path / "models"))
    shared = {"namespace": uuid.uuid4().hex, "discovery_port": free_port(), "interfaces": ["lo"]}
    shared |= {"offline": True, "runner_command": [*painter.COMMAND, str(tmp_path)]}
    return lambda name="node", **own: exo_rs.Node.start(
        home=tmp_path / name, zenoh_port=free_port(), **shared, **own
    )


def request(model=MODEL, n=1, images=(), **script):
    image = {"prompt": json.dumps(script), "n": n, "images": list(images)}
    return {"model": model, "prompt": {"image": image}}


def pictures(events):
    """Each as its index, and a preview's place among that picture's."""
    previews_and_finals = (it for it in events if it["type"] in ("image", "image_preview"))
    return [(it.get("image", it)["index"], it.get("partial_index")) for it in previews_and_finals]


def in_order(n):
    return [(index, place) for index in range(n) for place in (0, 1, 2, None)]


async def until(condition, what):
    return await asyncio.to_thread(wait_for, condition, what)


async def test_pictures_outlive_their_runners_and_nothing_is_repeated(start):
    async with await start() as node:
        # Three runners in a row give no picture, but each gets further than the last.
        events = [it async for it in node.generate(request(n=2, deaths=[2, 4, 7, 12]))]
    assert pictures(events) == in_order(2)
    assert [it["type"] for it in events].count("started") == 1
    first, second = (it["seed"] for it in events if it["type"] == "image")
    assert second == first + 1 <= 2**32


async def test_a_picture_that_always_dies_at_one_step_is_given_up(start):
    events = []
    async with await start() as node:
        with pytest.raises(exo_rs.UnavailableError, match="cut off 3 times"):
            async for event in node.generate(request(deaths=[4] * 9)):
                events.append(event)
    assert pictures(events) == [(0, 0)]


async def test_more_than_a_message_of_pictures_reaches_another_node(start):
    size = 12 << 20
    async with await start() as worker, await start("asked", worker=False) as asked:
        await worker.load(MODEL, task="TextToImage")
        await until(lambda: asked.placed_models(), "the nodes to meet")
        events = [it async for it in asked.generate(request(n=2, size=size))]
    assert pictures(events) == in_order(2)
    assert [len(it["base64"]) for it in events if it["type"] == "image"] == [size, size]


async def test_tasks_have_their_kind_and_no_prompt_and_can_be_cancelled(start, tmp_path):
    gate = str(tmp_path / "secret")
    async with await start() as node:

        def tasks():
            found = map(variant, json.loads(node.state_json())["tasks"].values())
            return {fields["commandId"]: (kind, fields["taskParams"]) for kind, fields in found}

        making = node.generate(request(gate=gate), "making")
        editing = node.generate(request(gate=gate, images=["data:,secret"]), "editing")
        await until(lambda: len(tasks()) == 2, "both tasks")
        shown = {"model": MODEL, "prompt": ""}
        assert tasks() == {"making": ("ImageGeneration", shown), "editing": ("ImageEdits", shown)}
        assert "secret" not in node.state_json() + node.events_json()

        node.cancel("editing")
        with pytest.raises(exo_rs.ExoError, match="cancelled"):
            await anext(editing)
        await until((tmp_path / "cancelled").exists, "the runner to be told")
        (tmp_path / "secret").touch()
        assert pictures([it async for it in making]) == in_order(1)
        await until(lambda: not tasks(), "the tasks to end")


async def test_the_wrong_kind_of_model_is_refused_before_it_is_loaded(start):
    chat = {"model": MODEL, "prompt": {"text": "Hello"}}
    cases = [
        (chat, "does not generate text"),
        (request("smollm2-135m"), "It is a language model"),
        (request("exolabs/FLUX.1-Kontext-dev"), "for /v1/images/edits"),
        (request("exolabs/FLUX.1-dev", images=["data:,"]), "does not edit images"),
    ]
    async with await start() as node:
        for refused, cause in cases:
            with pytest.raises(exo_rs.InvalidRequestError, match=cause):
                await anext(node.generate(refused))
        with pytest.raises(exo_rs.ModelNotFoundError, match="exo pull exolabs/FLUX"):
            await anext(node.generate(request("exolabs/FLUX.1-dev")))
        assert node.placed_models() == []
