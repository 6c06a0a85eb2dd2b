"""The page at /docs. `visit` fails a test whose page asks another origin for anything."""

import json

import pytest
from playwright.sync_api import expect

from support.models import MODEL
from support.scripted import STARTED, finished, script, token


def route(page, name):
    page.get_by_label("Find a route").fill(name)
    found = page.locator(".operation").filter(has_text=f"{name} ")
    found.locator("summary").first.click()
    return found


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_every_route_is_listed(visit, scripted, path):
    page = visit(scripted)
    assert "default-src 'none'" in page.goto(scripted.url + path).headers["content-security-policy"]
    paths = scripted.get("/openapi.json")["paths"]
    expect(page.locator(".operation")).to_have_count(sum(map(len, paths.values())))
    assert set(page.locator(".path").all_text_contents()) == set(paths)


def test_every_route_opens_at_a_phones_width(visit, scripted):
    page = visit(scripted, viewport={"width": 360, "height": 700})
    page.goto(f"{scripted.url}/docs")
    operations = page.locator(".operation")
    expect(operations.first).to_be_visible()
    operations.evaluate_all("all => all.forEach((it) => (it.open = true))")
    expect(page.locator("form")).to_have_count(operations.count())
    assert page.locator("main").evaluate("it => it.scrollWidth === it.clientWidth")
    assert not any(it in page.locator("main").text_content() for it in ("undefined", "[object"))


def test_a_route_shows_its_fields_and_can_be_tried(visit, scripted):
    page = visit(scripted)
    page.goto(f"{scripted.url}/docs")
    chat = route(page, "POST /v1/chat/completions")
    messages = chat.get_by_role("listitem").filter(has=page.get_by_text("messages", exact=True))
    expect(messages).to_contain_text("required")
    chat.get_by_text("The API key is missing or wrong").click()
    expect(chat.get_by_text("application/json: OpenAiError")).to_be_visible()
    assert {"model", "messages"} <= set(json.loads(chat.get_by_label("Body").input_value()))
    messages = script(STARTED, token("<b>Hello</b>"), finished())
    chat.get_by_label("Body").fill(
        json.dumps({"model": MODEL, "messages": messages, "stream": True})
    )
    chat.get_by_role("button", name="Send").click()
    expect(chat.locator("pre")).to_contain_text("data: [DONE]")
    expect(chat.locator("pre")).to_contain_text("<b>Hello</b>")

    model = route(page, "GET /v1/models/{model}")
    model.get_by_label("model").fill(MODEL)
    model.get_by_role("button", name="Send").click()
    expect(model.locator("pre")).to_contain_text(f'"id": "{MODEL}"')


def test_it_works_with_a_key_and_beside_another_dashboard(visit, cluster):
    node = cluster.start("--no-worker", api_key="sesame", env={"EXO_DASHBOARD_DIR": cluster.root})
    page = visit(node, http_credentials={"username": "anyone", "password": "sesame"})
    page.goto(f"{node.url}/docs")
    node_id = route(page, "GET /node_id")
    node_id.get_by_role("button", name="Send").click()
    expect(node_id.get_by_role("status")).to_have_text("401 Unauthorized")
    page.get_by_label("API key").fill("sesame")
    node_id.get_by_role("button", name="Send").click()
    expect(node_id.locator("pre")).to_contain_text(node.id)
