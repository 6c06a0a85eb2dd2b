"""SmolVLM's real weights, through every dialect's official client."""

from contextlib import closing

import anthropic
import ollama
import openai
import pytest

from support import pictures
from support.models import MODEL
from support.nodes import Cluster
from support.pictures import SMOLVLM, says
from support.waiting import DEADLINE_SECONDS, wait_for

#: This shape makes the fewest tiles that the model's processor can: four, and the whole.
RED, BLUE = (pictures.disc(colour, (480, 120)) for colour in ("red", "blue"))
QUESTION = "What color is the circle?"


@pytest.fixture(scope="module")
def node(tmp_path_factory, smolvlm_dir):
    with closing(Cluster(tmp_path_factory.mktemp("vision"))) as cluster:
        allowed = dict.fromkeys(["EXO_ALLOW_PRIVATE_IMAGE_URLS", "EXO_TRACING_ENABLED"], "true")
        node = cluster.start(models=smolvlm_dir.parent, env={"EXO_THREADS": None} | allowed)
        node.place(SMOLVLM)
        yield node


def gpt(node):
    """A new picture is a trillion operations, which a busy machine takes a while over."""
    return node.openai().with_options(timeout=5 * DEADLINE_SECONDS)


def chat(node, *parts):
    return gpt(node).chat.completions.create(
        model=SMOLVLM, messages=[says(*parts)], temperature=0, max_tokens=12
    )


def test_chat_completions_tell_two_pictures_apart(node):
    red, blue = (chat(node, picture, QUESTION) for picture in (RED, BLUE))
    assert "red" in red.choices[0].message.content.lower()
    assert "blue" in blue.choices[0].message.content.lower()
    assert red.usage.prompt_tokens == blue.usage.prompt_tokens > 5 * 64
    assert blue.usage.prompt_tokens_details.cached_tokens < 64
    spans = wait_for(lambda: node.http.get(f"/v1/traces/{blue.id}").json().get("traces"), "a trace")
    assert "encoding an image" in {span["name"] for span in spans}
    again = chat(node, RED, "What shape is this?")
    assert again.usage.prompt_tokens_details.cached_tokens > 5 * 64
    assert "circle" in again.choices[0].message.content.lower()


def test_responses(node):
    content = [
        {"type": "input_image", "image_url": pictures.url_of(RED)},
        {"type": "input_text", "text": QUESTION},
    ]
    response = gpt(node).responses.create(
        model=SMOLVLM,
        input=[{"role": "user", "content": content}],
        temperature=0,
        max_output_tokens=16,
    )
    assert "red" in response.output_text.lower()


def test_claude_messages(node):
    client = anthropic.Anthropic(base_url=node.url, api_key="unused", max_retries=0)
    source = {"type": "base64", "media_type": "image/png", "data": pictures.encoded(BLUE)}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    asked = {"model": SMOLVLM, "messages": [{"role": "user", "content": content}]}
    message = client.messages.create(**asked, max_tokens=12, extra_body={"temperature": 0})
    assert "blue" in message.content[0].text.lower()
    counted = client.messages.count_tokens(**asked).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_ollama(node):
    message = {"role": "user", "content": QUESTION, "images": [pictures.file_of(RED)]}
    options = {"temperature": 0, "num_predict": 12}
    reply = ollama.Client(node.url).chat(SMOLVLM, [message], options=options)
    assert "red" in reply.message.content.lower()


def test_a_broken_picture_is_a_400_that_names_it(node):
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[2\] cannot be decod"):
        chat(node, RED, QUESTION, pictures.file_of(BLUE)[:200])


def test_a_link_to_this_machine_is_followed_only_where_that_is_allowed(
    node, cluster, hub, tmp_path
):
    (tmp_path / "red.png").write_bytes(pictures.file_of(RED))
    hub.models["me/pictures"] = tmp_path
    link = {
        "type": "image_url",
        "image_url": {"url": f"{hub.url}/me/pictures/resolve/main/red.png"},
    }
    messages = [{"role": "user", "content": [link, {"type": "text", "text": QUESTION}]}]
    for asked, model, complaint in [
        (cluster.start("--no-worker"), SMOLVLM, "EXO_ALLOW_PRIVATE_IMAGE_URLS"),
        (node, MODEL, "takes no images"),
    ]:
        with pytest.raises(openai.BadRequestError, match=complaint):
            gpt(asked).chat.completions.create(model=model, messages=messages)
    assert hub.requests == []
    assert "red" in node.reply(messages, SMOLVLM, max_tokens=12).lower()
