"""The image routes, through a real node whose runner follows a script."""

import base64
import io
import json
import os
import random
import time

import httpx
import openai
import pytest
from PIL import Image

from exo.api import body, form
from exo.api.dialects.images_input import edit_from_form
from exo.api.errors import REFUSALS
from support import pictures, raw, strict
from support.image_models import KLEIN, KONTEXT, QWEN, SCHNELL
from support.nodes import ok
from support.scripted import (
    COMMAND,
    STARTED,
    failed,
    finished,
    image,
    image_progress,
    image_script,
    pause,
    request_in,
)
from support.waiting import wait_for

GENERATE, EDIT = "/v1/images/generations", "/v1/images/edits"
RED, BLUE = (pictures.file_of(pictures.disc(colour)) for colour in ("red", "blue"))
ADVANCED = {"num_inference_steps": 3, "guidance": 2.5, "negative_prompt": "é", "num_sync_steps": 2}


@pytest.fixture
def node(scripted_images):
    return scripted_images


def generate(node, path=GENERATE, **fields):
    return node.http.post(path, json={"model": QWEN, "prompt": "A fox"} | fields)


def edit(node, path=EDIT, files=(("image", RED),), **fields):
    return node.http.post(path, data={"model": KLEIN, "prompt": "Green"} | fields, files=files)


def asked(response):
    """What reached the runner."""
    request = request_in(ok(response)["data"][0]["b64_json"])
    return request["prompt"]["image"] | {"seed": request["sampling"]["seed"]}


def inputs_of(prompt):
    return [base64.b64decode(url.partition(",")[2]) for url in prompt["images"]]


def frames(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, last = (line[6:] for line in response.text.split("\n") if line.startswith("data: "))
    assert last == "[DONE]"
    return [json.loads(text) for text in data]


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    return error["param"], error["message"]


def metric(node, name):
    lines = node.http.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"exo_{name} "))


def test_a_whole_reply_suits_exos_clients_and_openais(node):
    images, tokens = metric(node, "images_total"), metric(node, "completion_tokens_total")
    response = generate(node, n=2, size="128x64", output_format="jpg", quality="hd", seed=5)
    (reply,) = strict.check(GENERATE, response)
    described = {"size": "128x64", "output_format": "jpeg", "quality": "high", "seed": 5}
    assert reply.items() >= described.items()
    assert (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]) == (10, 2 * 8 * 4)
    assert len(reply["data"]) == 2
    for entry in reply["data"]:
        picture = Image.open(io.BytesIO(base64.b64decode(entry.pop("b64_json"))))
        assert (picture.format, picture.size) == ("JPEG", (128, 64))
        assert entry == {"url": None, "revised_prompt": None}
    assert metric(node, "images_total") == metric(node, "image_seconds_count") == images + 2
    assert metric(node, "completion_tokens_total") == tokens


def test_the_advanced_parameters_are_honoured_however_they_are_written(node):
    wanted = ADVANCED | {"seed": 0}
    as_diffusers = wanted | {"guidance": None, "guidance_scale": 2.5}
    bracketed = {f"advanced_params[{name}]": value for name, value in wanted.items()}
    for response in (
        generate(node, advanced_params=wanted, seed=9, guidance=9),
        generate(node, **as_diffusers),
        edit(node, advanced_params=json.dumps(wanted)),
        edit(node, **bracketed),
        edit(node, **wanted),
    ):
        assert asked(response).items() >= wanted.items()


def test_hints_and_neutral_values_change_nothing(node):
    hints = {"style": "vivid", "moderation": "low", "user": "me", "input_fidelity": "high"}
    neutral = {"background": "opaque", "size": "auto", "quality": "auto", "stream": False}
    # Nobody would see the previews of a reply that is not streamed.
    given = hints | neutral | {"partial_images": 2}
    assert asked(generate(node, seed=1, **given)) == asked(generate(node, seed=1))
    assert asked(edit(node, seed=1, mask="", n="", **given)) == asked(edit(node, seed=1))
    drawn = {asked(generate(node, seed=seed))["seed"] for seed in (None, None, -1)}
    assert len(drawn) == 3 and max(drawn) < 2**32


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": "transparent"}, "background"),
        ({"output_format": "gif"}, "output_format"),
        ({"size": "large"}, "size"),
        ({"size": "1000x1000"}, "size"),
        ({"size": "4096x4096"}, "size"),
        ({"n": 0}, "n"),
        ({"n": "two"}, "n"),
        ({"stream": "perhaps"}, "stream"),
        ({"prompt": " "}, "prompt"),
        ({"strength": 0.5}, "strength"),
        ({"guidance_scale": 21}, "guidance_scale"),
        ({"advanced_params": {"guidance": 21}}, "advanced_params.guidance"),
        ({"advanced_params": {"seed": -2}}, "advanced_params.seed"),
        ({"advanced_params": {"steps": 4}}, "steps"),
        ({"advanced_params": "{"}, "advanced_params"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(node, fields, param):
    as_text = {name: json.dumps(it) if isinstance(it, dict) else it for name, it in fields.items()}
    for response in (generate(node, **fields), edit(node, **as_text)):
        assert refusal(response)[0] == param
    assert refusal(generate(node, **{"stream": True} | fields))[0] == param


def test_a_picture_or_a_mask_is_never_ignored(node):
    assert refusal(edit(node, files=[("image", RED), ("mask", BLUE)]))[0] == "mask"
    assert refusal(edit(node, files=[("image", RED), ("control", BLUE)]))[0] == "control"
    assert refusal(generate(node, image=pictures.url_of(RED)))[0] == "image"
    assert refusal(edit(node, files=[("note", b"text")])) == ("image", "image is required")
    assert refusal(generate(node, EDIT, model=KLEIN, images=[{"file_id": "f"}]))[0] == "file_id"
    assert refusal(generate(node, EDIT, model=KLEIN, image="file.png"))[0] == "image"


def test_the_wrong_kind_of_model_is_refused(node):
    chat = {"model": SCHNELL, "messages": [{"role": "user", "content": "Hi"}]}
    for response, remedy in (
        (generate(node, model=KONTEXT), EDIT),
        (edit(node, model=SCHNELL, stream=True), GENERATE),
        (generate(node, model="smollm2-135m"), "language model"),
        (node.http.post("/v1/chat/completions", json=chat), GENERATE),
    ):
        param, message = refusal(response)
        assert param == "model" and remedy in message
    assert generate(node, model="tiny/absent").status_code == 404


def test_exos_stream(node):
    response = generate(node, stream=True, partial_images=2, n=2, output_format="webp", seed=3)
    found = frames(response)
    order = [(it["type"], it["image_index"], it.get("partial_index")) for it in found]
    kinds = [("partial", 0), ("partial", 1), ("final", None)]
    assert order == [(kind, index, place) for index in (0, 1) for kind, place in kinds]
    assert all(it["format"] == "webp" and list(it["data"]) == ["b64_json"] for it in found)
    assert (found[0]["total_partials"], found[2]["seed"], found[5]["seed"]) == (2, 3, 4)
    progress = '{"index":1,"stage":"decoding","steps_done":4,"steps":4}'
    assert f": image_progress {progress}\n\n" in response.text

    assert [it["type"] for it in frames(edit(node, stream="YES"))] == ["final"]
    partial, final = frames(generate(node, stream=True, partial_images=1, response_format="url"))
    assert partial["data"] == {"b64_json": None} and list(final["data"]) == ["url"]
    assert request_in(node.http.get(final["data"]["url"]).content)["model"] == QWEN


def test_openais_stream_passes_its_types(node):
    fields = {"stream": True, "stream_format": "openai", "partial_images": 1}
    for path, response, prefix in (
        (GENERATE, generate(node, **fields), "image_generation"),
        (EDIT, edit(node, response_format="url", **fields), "image_edit"),
    ):
        kinds = [event["type"] for event in strict.check(path, response)]
        assert kinds == [f"{prefix}.partial_image", f"{prefix}.completed"]
        assert all(f"event: {kind}\n" in response.text for kind in kinds)


def test_the_openai_package(node):
    files = [("red.png", RED, "image/png"), io.BytesIO(BLUE)]
    more = {"extra_body": {"advanced_params": ADVANCED}, "output_compression": 80}
    with node.openai() as client:
        made = client.images.generate(model=QWEN, prompt="A fox", quality="standard", **more)
        edited = client.images.edit(model=KLEIN, prompt="Green", image=files, **more)
        urls = [{"image_url": pictures.url_of(file)} for file in (RED, BLUE)]
        by_url = client.images.edit(model=KLEIN, prompt="Green", images=urls, **more)
        prompts = [
            request_in(reply.data[0].b64_json)["prompt"]["image"]
            for reply in (made, edited, by_url)
        ]
        assert all(it.items() >= (ADVANCED | {"output_compression": 80}).items() for it in prompts)
        assert list(map(inputs_of, prompts)) == [[], [RED, BLUE], [RED, BLUE]]

        streamed = {"prompt": "A fox", "stream": True, "partial_images": 2}
        *previews, final = client.images.generate(model=QWEN, **streamed)
        assert [event.partial_image_index for event in previews] == [0, 1]
        assert isinstance(final, openai.types.ImageGenCompletedEvent)
        assert final.usage.total_tokens == 10 + 6 * 4
        *_, final = client.images.edit(model=KLEIN, image=RED, **streamed)
        assert isinstance(final, openai.types.ImageEditCompletedEvent)
        assert inputs_of(request_in(final.b64_json)["prompt"]["image"]) == [RED]
        with pytest.raises(openai.BadRequestError, match="mask"):
            client.images.edit(model=KLEIN, prompt="Green", image=RED, mask=BLUE)


def test_a_failure_is_a_status_until_a_stream_has_begun(node):
    late = image_script(STARTED, image(), failed("out of order"))
    assert generate(node, prompt=late, n=2).status_code == 500
    assert generate(node, prompt=image_script(failed("no")), stream=True).status_code == 500
    final, error = frames(generate(node, prompt=late, n=2, stream=True))
    assert final["type"] == "final" and error["error"]["message"] == "out of order"
    with node.openai() as client, pytest.raises(openai.APIError, match="out of order"):
        list(client.images.generate(model=QWEN, prompt=late, n=2, stream=True))


def test_hanging_up_cancels_and_so_does_the_id(node):
    endless = {"model": QWEN, "prompt": image_script(STARTED, image_progress(1))}
    with node.http.stream("POST", GENERATE, json=endless | {"stream": True}) as response:
        lines = response.iter_lines()
        assert any(line.startswith(": image_progress") for line in lines)
        assert any(line == ": keep-alive" for line in lines)
        node.post(f"/v1/cancel/{response.headers['x-request-id']}")
        error, done = (line for line in lines if line.startswith("data: "))
    assert '"code":"cancelled"' in error and done == "data: [DONE]"

    text = json.dumps(endless).encode()
    with raw.connect(node, raw.head(len(text), GENERATE), text):
        wait_for(lambda: metric(node, "requests_generating") == 1, "the picture to begin")
    wait_for(lambda: metric(node, "requests_generating") == 0, "the picture to be abandoned")


@pytest.mark.parametrize("send", [generate, edit])
def test_the_benchmark_reports_what_ran(node, send):
    path = f"/bench/images/{'edits' if send is edit else 'generations'}"
    reply = ok(send(node, path, n=2, stream=True, num_inference_steps=5))
    assert len(reply["data"]) == 2
    assert reply["generation_stats"] == {
        "total_generation_time": 4.0,
        "seconds_per_step": 0.4,
        "num_inference_steps": 5,
        "num_images": 2,
        "image_width": 96,
        "image_height": 64,
        "peak_memory_usage": {"inBytes": 1},
    }
    power = reply["power_usage"]
    assert power["elapsed_seconds"] > 0
    assert power["prefill_seconds"] is None and power["generation_energy_joules"] is None


def test_a_large_upload_arrives_whole_and_a_larger_one_is_refused(node):
    large = random.Random(1).randbytes(5_000_001)
    assert inputs_of(asked(edit(node, files=[("image[]", large), ("image[]", RED)]))) == [
        large,
        RED,
    ]
    too_large = edit(node, files=[("image", bytes(body.PROMPT_LIMITS.size))])
    assert refusal(too_large) == ("image", "the body is larger than the limit of 33554432 bytes")
    assert refusal(edit(node, files=[("image[]", RED)] * 17))[0] == "image"
    assert "count" in refusal(edit(node, files=[("image[]", b"x")] * 100))[1]
    assert "UTF-8" in refusal(edit(node, prompt=b"\xff"))[1]


def whole_form():
    fields = {"model": KLEIN, "prompt": "Green", "n": "1", "advanced_params": '{"seed": 1}'}
    headers = {"content-type": "multipart/form-data; boundary=edge"}
    files = [("image", b"\r\n--edg\r\n")]
    request = httpx.Request("POST", "http://localhost", data=fields, files=files, headers=headers)
    return headers["content-type"], request.read()


def test_a_broken_form_is_refused(node):
    content_type, whole = whole_form()
    for given_type, content in (
        (content_type, whole[:-12]),
        (content_type, b""),
        (content_type, RED),
        ("multipart/form-data", whole),
        ("application/x-www-form-urlencoded", b"model=a&prompt=b"),
    ):
        refusal(node.http.post(EDIT, content=content, headers={"content-type": given_type}))
    ok(node.http.post(EDIT, content=whole, headers={"content-type": content_type}))


def test_a_form_reads_the_same_in_any_blocks_and_damage_is_only_ever_refused():
    content_type, whole = whole_form()
    expected = form.parts(content_type, [whole])
    assert expected[-1] == ("image", b"\r\n--edg\r\n")
    for cut in range(len(whole)):
        assert form.parts(content_type, [whole[:cut], whole[cut:]]) == expected
    draw, refused = random.Random(1), 0
    for _ in range(2000):
        damaged, at = bytearray(whole), draw.randrange(len(whole))
        damaged[at : at + draw.randrange(4)] = draw.choices(
            b'\r\n-"[];:=\xff0', k=draw.randrange(4)
        )
        try:
            edit_from_form(form.parts(content_type, [bytes(damaged)]))
        except REFUSALS:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize("origin", ["http://elsewhere.example", "null"])
def test_another_sites_form_is_refused(node, origin):
    content_type, whole = whole_form()
    headers = {"content-type": content_type, "origin": origin}
    assert node.http.post(EDIT, content=whole, headers=headers).status_code == 403


def test_links_need_the_key_outlast_a_restart_and_expire(cluster, image_models):
    # A picture takes longer than any of the API's own deadlines, once they are this short.
    command = raw.node_with(
        "connection.HEAD_DEADLINE_SECONDS = connection.DISCARD_DEADLINE_SECONDS = 1",
        "connection.SEND_DEADLINE_SECONDS = server.IDLE_CONNECTION_SECONDS = 1",
        "body.BODY_DEADLINE_SECONDS = body.BODY_LAG_SECONDS = 1",
    )
    node = cluster.prepare(models=image_models, api_key="key").start(command=command)
    made = [image(format="jpeg"), image(index=1, format="webp")]
    slow = image_script(STARTED, pause(2.2), *made, finished())
    entries = ok(edit(node, prompt=slow, n=2, response_format="url"))["data"]
    assert [entry["b64_json"] for entry in entries] == [None, None]
    node.stop()
    node.start(command=COMMAND)

    listed = node.get("/images")["data"]
    assert [it["url"] for it in listed] == [entry["url"] for entry in entries]
    for listing, event in zip(listed, made, strict=True):
        assert listing["url"] == f"{node.url}/v1/images/{listing['image_id']}"
        assert 3000 < listing["expires_at"] - time.time() <= 3600
        for path in (listing["url"], f"/images/{listing['image_id']}"):
            found = node.http.get(path)
            assert found.content == base64.b64decode(event["base64"])
            assert found.headers["content-type"] == f"image/{event['format']}"
            assert node.http.get(path, headers={"authorization": ""}).status_code == 401

    file = node.home / "images" / f"{listed[0]['image_id']}.jpg"
    os.utime(file, (time.time() - 3601,) * 2)
    assert node.get("/images")["data"] == listed[1:]
    for name in (listed[0]["image_id"], "unfinished"):
        missing = node.http.get(f"/v1/images/{name}")
        assert missing.status_code == 404
        assert missing.json()["error"]["message"] == "Image not found or expired"
    assert not file.exists()
