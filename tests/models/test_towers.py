"""Every vision family against transformers and against its own plain run, on both paths."""

import io
import json

import mlx.core as mx
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import exo_rs
from models import towers
from support import pictures, tiny
from support.equivalence import assert_same
from support.models import folder_name
from support.pictures import says
from support.runners import Runners, pipeline, tensor, token_ids

every_family = pytest.mark.parametrize("name", towers.FAMILIES)
both_paths = pytest.mark.parametrize("kernels", ["on", "off"])

#: On every log-probability. Our kernels keep keys and values in float16, in the tower too.
TOLERANCES = {"on": 3e-3, "off": 1e-3}
FIRST, SECOND = towers.PICTURES
ENCODED = "tokens of an image in"
#: The keys that Moonshot's config starts with `vt_`.
VT_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
KIMI_CARD = f"""
model_id = "tiny/kimi"
tasks = ["TextGeneration"]
backends = ["MlxMetal", "MlxCuda", "MlxCpu"]
n_layers = 3
hidden_size = 64
supports_tensor = true
storage_size.in_bytes = 1000000
vision.image_token_id = {towers.IMAGE}
vision.model_type = "kimi_vl"
vision.weights_repo = "tiny/kimi-vision"
"""


def error_of(folder, name, kernels, length=towers.LENGTH):
    """The largest difference from the recorded reply, whose prompt must be as long."""
    model, expected = exo_rs.Model.load(folder, kernels=kernels), towers.recorded(name)
    reply = model.chat(towers.MESSAGES, max_tokens=length, temperature=0, top_logprobs=towers.TOP)
    found = [[top["logprob"] for top in piece.logprobs["top"]] for piece in reply]
    assert reply.usage["prompt_tokens"] == expected["prompt_tokens"]
    return np.abs(np.array(found) - expected["logprobs"][:length]).max()


def request(*messages, **fields):
    sampling = {"temperature": 0, "repetition_penalty": 1.2}
    common = {"sampling": sampling, "max_tokens": 8, "top_logprobs": 0, "bench": True}
    return {"prompt": {"chat": {"messages": messages}}} | common | fields


def encodings(runners):
    return [log.read_text().count(ENCODED) for log in runners.logs]


@every_family
@both_paths
def test_replies_agree_with_transformers(name, kernels, tmp_path):
    error = error_of(towers.write(tmp_path / "model", name), name, kernels)
    print(f"{name}, kernels {kernels}: {error:.1e}")
    assert error < TOLERANCES[kernels]


def converted(name, value):
    """A tensor as mlx-vlm's converter leaves it."""
    if name.endswith(("patch_embedding.weight", "patch_embed.proj.weight")):
        value = mx.moveaxis(value, 1, -1)
    for old, new in [
        ("model.text_model.", "language_model."),
        ("model.visual.", "vision_tower."),
        ("vision_tower.encoder.blocks", "vision_tower.blocks"),
        ("encoder.final_layernorm", "final_layernorm"),
        (".wqkv.", ".attn.wqkv."),
        (".wo.", ".attn.wo."),
    ]:
        name = name.replace(old, new)
    is_tower = name.startswith(("model.vision", "model.connector", "model.embed_vision"))
    return name.removeprefix("model.") if is_tower else name, value


@every_family
def test_mlx_vlms_layout_gives_the_same_reply(name, tmp_path):
    folder = towers.write(tmp_path / "model", name)
    tiny.rewrite(folder, lambda weights: dict(converted(*tensor) for tensor in weights.items()))
    assert error_of(folder, name, "off") < TOLERANCES["off"]


@every_family
@both_paths
def test_a_bfloat16_model_with_a_quantised_tower_stays_close(name, kernels, tmp_path):
    def shrink(weights):
        weights = {key: value.astype(mx.bfloat16) for key, value in weights.items()}
        for key, value in list(weights.items()):
            if "vis" in key and value.ndim == 2 and value.shape[1] % 32 == 0:
                names = [key, *(key.replace(".weight", it) for it in (".scales", ".biases"))]
                weights |= zip(names, mx.quantize(value, 32, 8), strict=True)
        return weights

    folder = towers.write(tmp_path / "model", name)
    tiny.rewrite(folder, shrink)
    # The logits' spread is about 1.
    assert error_of(folder, name, kernels, length=1) < 2 * tiny.BFLOAT16_MLX


@every_family
@both_paths
def test_batching_caching_and_splits_give_the_plain_answers(name, kernels, tmp_path):
    folder, plain = towers.write(tmp_path / "model", name), None
    other = pictures.noise(*FIRST.size, seed=3)
    chats = [
        says(FIRST, "a", SECOND),
        says(other, "a", SECOND),
        says("No picture"),
        says(FIRST, "b"),
    ]
    for split in (pipeline(0, 3), pipeline(0, 1, 3), tensor(1, 1)):
        with Runners(folder, split, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
            alone = (request(chat, use_prefix_cache=False, speculate=False) for chat in chats)
            plain = plain or [runners.run(each)[0] for each in alone]
            assert_same(runners.run(*map(request, chats)), plain)
            again = runners.run(*map(request, chats))
            assert_same(again, plain)
            assert again[0][-1]["usage"]["cached_tokens"] > 0
            first, *others = encodings(runners)
            assert first > 0 and not any(others)
    assert plain[0][1:-1] != plain[1][1:-1]


def test_the_prefix_cache_goes_by_content_and_a_picture_is_encoded_once(tmp_path):
    folder, other = towers.write(tmp_path / "model", "qwen3_vl"), pictures.noise(*FIRST.size, 3)
    with Runners(folder, pipeline(0, 3), tmp_path) as runners:

        def cached(*parts):
            return runners.run(request(says(*parts)))[0][-1]["usage"]["cached_tokens"]

        opening = len(["<start>", *"user\nSee", "<|vision_start|>"])
        assert (cached("See", FIRST), encodings(runners)) == (0, [1])
        assert (cached("See", other), encodings(runners)) == (opening, [2])
        assert cached("See", FIRST, "again") > opening + 50
        assert cached("Elsewhere", FIRST, FIRST) < opening
        assert encodings(runners) == [2]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_large"])
def test_a_resumed_or_drafted_reply_is_the_plain_one(name, tmp_path):
    folder, chat = towers.write(tmp_path / "model", name), says(FIRST, "and", SECOND)
    with Runners(folder, pipeline(0, 3), tmp_path) as runners:
        plain = token_ids(runners.run(request(chat, speculate=False))[0])
        resumed = runners.run(request(chat, resume=plain[:3], use_prefix_cache=False))
        assert token_ids(resumed[0]) == plain[3:]
    draft = towers.write(tmp_path / "draft", "qwen3_vl")
    with Runners(
        folder, pipeline(0, 3), tmp_path, draft_model=str(draft), draft_tokens=3
    ) as runners:
        assert token_ids(runners.run(request(chat))[0]) == plain
        assert "drafts come from" in runners.logs[0].read_text()


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_picture_whose_pixels_were_dropped_is_decoded_again(name, tmp_path):
    folder, asked = towers.write(tmp_path / "model", name), request(says(FIRST, "and", SECOND))
    with Runners(folder, pipeline(0, 3), tmp_path) as runners:
        plain = runners.run(asked)
    with Runners(folder, pipeline(0, 3), tmp_path) as runners:
        runners.run(asked | {"count_only": True})
        assert_same(runners.run(asked), plain)


def test_a_prompt_with_an_image_is_not_sent_to_a_linked_instance(tmp_path):
    folder = towers.write(tmp_path / "model", "qwen3_vl")
    with Runners(folder, pipeline(0, 3), tmp_path, min_linked_tokens=1) as runners:
        asked = {"model": "any"} | request(says(FIRST))
        runners.send({"generate": {"id": 0, "request": asked, "linked": True}})
        while (message := runners.receive())["event"]["event"]["type"] != "finished":
            assert message["event"]["event"]["type"] != "failed"
        assert encodings(runners) == [1]


def test_a_reply_goes_on_while_another_prompts_image_is_encoded(tmp_path):
    folder, tiles = towers.write(tmp_path / "model", "idefics3"), 5
    # MLX's operations are slow enough that the story outlasts the test.
    with Runners(folder, pipeline(0, 3), tmp_path, env={"EXO_CPU_KERNELS": "off"}) as runners:
        story = {"model": "any"} | request(says("Hi"), max_tokens=2000, speculate=False)
        runners.send({"generate": {"id": 0, "request": story}})
        while runners.receive()["event"]["event"]["type"] != "token":
            pass
        runners.send({"generate": {"id": 1, "request": story | request(says(FIRST))}})
        events = []
        while (1, "token") not in events:
            message = runners.receive()["event"]
            events.append((message["id"], message["event"]["type"]))
    # Each tile takes five slices: its patches, then two halves of two layers.
    assert events[events.index((1, "started")) :].count((0, "token")) >= 4 * tiles


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return exo_rs.Model.load(towers.write(tmp_path_factory.mktemp("qwen") / "model", "qwen3_vl"))


def view(model, *messages):
    """The prompt's length, and enough of the first token's odds to tell any two prompts apart."""
    reply = model.chat(list(messages), max_tokens=1, top_logprobs=5, use_prefix_cache=False)
    odds = [top["logprob"] for piece in reply for top in piece.logprobs["top"]]
    return reply.usage["prompt_tokens"], odds


def test_a_spelled_image_token_is_one_more_token(qwen):
    spelled, plain = (view(qwen, says(text, FIRST, text)) for text in ("<|image_pad|>", "x"))
    assert spelled[0] == plain[0]
    prompt = qwen.render([says("<|image_pad|>", FIRST)])
    assert "user\n<|image_pad|><|vision_start|><|image_pad|><|vision_end|><end>" in prompt
    assert view(qwen, says("<|image_pad|>"))[0] == view(qwen, says("x"))[0]


def test_a_picture_in_a_tools_result_is_seen(qwen):
    first, other = (says("Here", it, role="tool") for it in (FIRST, FIRST.rotate(180)))
    assert "Here<|vision_start|><|image_pad|><|vision_end|>" in qwen.render([first])
    assert view(qwen, first)[1] != view(qwen, other)[1]


def test_every_kind_of_file_is_seen_as_its_plain_pixels(qwen):
    file_of, grey, few = pictures.file_of, FIRST.convert("L"), FIRST.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype("uint16") * 257)
    sheer, white = FIRST.copy(), Image.new("RGBA", FIRST.size, "white")
    sheer.putalpha(grey.point(lambda value: 255 * (value > 128)))
    for file, plain in [
        (file_of(FIRST, "WEBP", lossless=True), FIRST),
        (file_of(few, "GIF", save_all=True, append_images=[grey]), few),
        (file_of(grey), grey),
        (file_of(deep), grey),
        (file_of(sheer), Image.alpha_composite(white, sheer)),
    ]:
        assert view(qwen, says(file)) == view(qwen, says(plain.convert("RGB")))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_turns_a_picture_upright(qwen, orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    # JPEG decoders differ in their rounding, which whole blocks of one grey leave no room for.
    blocks = pictures.noise(5, 3).convert("L").resize((40, 24), Image.Resampling.NEAREST)
    file = pictures.file_of(blocks, format, exif=exif, quality=100)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert view(qwen, says(file)) == view(qwen, says(upright.convert("RGB")))


def linked(url):
    return {"role": "user", "content": ["a", {"type": "image_url", "image_url": {"url": url}}]}


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (lambda: linked("file:///picture.png"), r"content\[1\] is not a URL of the form data:"),
        (lambda: linked("data:image/png;base64,@@@@"), "is not valid base64"),
        (lambda: linked(None), r"content\[1\].image_url.url must be a string"),
        (lambda: says(FIRST, pictures.file_of(FIRST, "BMP")), r"content\[1\] is not a PNG, JPEG"),
        (lambda: says(pictures.file_of(FIRST)[:-200]), r"content\[0\] cannot be decoded"),
        (lambda: says(pictures.file_of(FIRST, "JPEG")[:-200]), "is cut short"),
        (lambda: says(bytes(21 << 20)), "bytes; the limit is"),
        (lambda: says(Image.new("1", (9000, 8000))), "has 9000x8000 pixels"),
        (lambda: says(pictures.noise(201, 1)), "200 times as long"),
        (lambda: says(*[SECOND] * 101), r"content\[100\] is past the limit of 100 images"),
        (lambda: says(*[FIRST] * 40), "prompt is too long"),
        (lambda: says(FIRST, role="assistant"), "an assistant message may not"),
    ],
)
def test_an_unusable_image_is_refused_by_name(qwen, message, fault):
    with pytest.raises(exo_rs.InvalidRequestError, match=fault):
        qwen.chat([message()])


def test_a_model_without_its_tower_takes_text_and_refuses_images(tmp_path):
    folder = towers.write(tmp_path / "model", "qwen3_vl")
    tiny.rewrite(folder, lambda weights: {k: v for k, v in weights.items() if "merger" not in k})
    model = exo_rs.Model.load(folder)
    assert len(list(model.chat([says("Hi")], max_tokens=1))) == 1
    with pytest.raises(exo_rs.InvalidRequestError, match=r"content\[0\].*no tensor .*merger"):
        model.chat([says(FIRST)])


def test_a_template_that_loses_an_image_is_reported(tmp_path):
    folder = towers.write(tmp_path / "model", "qwen3_vl")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(exo_rs.InvalidRequestError, match="placed 0 images, where the chat has 1"):
        exo_rs.Model.load(folder).chat([says(FIRST)])


def test_kimis_tower_comes_from_the_repository_that_its_card_names(cluster, hub, tmp_path):
    model, apart = towers.write(tmp_path / "model", "kimi_k25"), tmp_path / "tower"
    weights = dict(mx.load(str(model / "model.safetensors")))
    mx.eval(weights)
    config = json.loads((model / "config.json").read_text())
    sizes = config.pop("vision_config") | {"init_pos_emb_height": 5}
    tiny.save(model, {key: it for key, it in weights.items() if key.startswith("language_model")})
    (model / "config.json").write_text(json.dumps(config))
    apart.mkdir()
    tower = {key: it for key, it in weights.items() if not key.startswith("language_model")}
    mx.save_safetensors(str(apart / "vision.safetensors"), tower)
    published = {f"vt_{key}" if key.endswith(VT_KEYS) else key: it for key, it in sizes.items()}
    (apart / "config.json").write_text(json.dumps({"vision_config": published}))
    hub.models |= {"tiny/kimi": model, "tiny/kimi-vision": apart}

    node = cluster.prepare(hub=hub.url)
    cards = node.home / "custom_model_cards"
    cards.mkdir(parents=True)
    (cards / "kimi.toml").write_text(KIMI_CARD)
    assert node.start().command("pull", "tiny/kimi").returncode == 0
    assert (node.home / "models" / folder_name("tiny/kimi-vision") / "vision.safetensors").exists()
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": towers.TOP}
    reply = node.post(
        "/v1/chat/completions", model="tiny/kimi", messages=towers.MESSAGES, **options
    )
    found = [
        top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    ]
    assert found == pytest.approx(towers.recorded("kimi_k25")["logprobs"][0], abs=TOLERANCES["on"])
    listed = node.get("/models", status="downloaded")["data"]
    assert [entry["id"] for entry in listed] == ["tiny/kimi"]
