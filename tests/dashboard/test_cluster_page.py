"""The picture of the cluster, and what holds on every page."""

import json
import re
import signal
import subprocess
import sys
import tomllib

import httpx
import pytest
from playwright.sync_api import expect

from support.models import MODEL
from support.nodes import environment
from support.pages import PHONE, answer, overflows

MARKUP = '<img src=x onerror="alert(1)"><b id=injected>'

#: The lowest contrast of any text against the nearest opaque background, by WCAG's formula.
WORST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((it) => it / 255)
      .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) =>
    it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
  const hasText = (it) => [...it.childNodes].some((node) => node.data?.trim());
  return Math.min(...[...document.querySelectorAll("#app *")].filter(hasText).map((it) => {
    const ratio = luminance([getComputedStyle(it).color]) / luminance(behind(it));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
IS_WHOLE = """labels => labels.map((it) => {
  const [own, frame] = [it, it.closest(".topology")].map((box) => box.getBoundingClientRect());
  return it.scrollWidth <= it.clientWidth && own.top >= frame.top && own.bottom <= frame.bottom;
})"""


def test_two_nodes_their_link_and_their_layers(visit, pair):
    page = visit(pair[1])
    picture = page.get_by_role("img", name="2 nodes and 1 link")
    expect(picture).to_contain_text(re.compile(r"[\d.]+ [MG]b/s"))
    expect(picture).to_contain_text(re.compile(r"layers 1\W\d+"))
    expect(picture).to_contain_text(re.compile(r"layers \d+\W30"))
    expect(page.get_by_role("meter", name="Memory")).to_have_count(2)
    expect(page.get_by_role("article").filter(has_text="this node")).to_contain_text(pair[1].id[:4])
    expect(page.locator(".instance")).to_contain_text("Ready")
    expect(page.get_by_role("table")).to_contain_text("Same machine")
    names = pair[1].get("/v1/cluster")["names"]
    expect(page.locator(".spot bdi")).to_have_text([name for _, name in sorted(names.items())])


def test_nodes_come_and_go_and_so_does_the_pages_own(visit, cluster):
    first = cluster.start("--node-name", "desk")
    page = visit(first, viewport=PHONE)
    expect(page.get_by_text("Start exo on another machine")).to_be_visible()
    second = cluster.start("--no-worker", "--node-name", MARKUP)
    expect(page.get_by_role("article").filter(has_text="Runs no models")).to_contain_text(MARKUP)
    expect(page.locator(".spot").filter(has_text=MARKUP)).to_contain_text("API")
    assert page.locator(".spot bdi, .spot span").evaluate_all(IS_WHOLE) == [True] * 4

    notices, lost = page.locator(".notices"), f"{MARKUP} has left"
    second.stop(signal.SIGKILL)
    expect(page.get_by_role("img", name="1 node and 0 links")).to_be_visible()
    history = page.get_by_role("list", name="History").get_by_role("listitem")
    expect(history).to_contain_text([lost, "has joined"])
    expect(page.locator("#injected")).to_have_count(0)
    for name in ("Models", "Chat", "Images", "Traces", "Connect", "Cluster"):
        page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()
        expect(page).to_have_title(f"{name} · exo")
        expect(notices).to_contain_text(lost)
        assert not overflows(page), name
    assert page.evaluate(WORST_CONTRAST) >= 4.5
    second.start()
    expect(notices).to_be_empty()
    second.stop(signal.SIGKILL)
    expect(notices.locator("p")).to_have_count(1)
    notices.get_by_role("button", name="Dismiss").click()
    page.reload()
    expect(history.filter(has_text=lost).first).to_be_visible()
    expect(notices).to_be_empty()

    first.stop()
    expect(page.get_by_text("The node does not answer")).to_be_visible()
    first.start()
    expect(page.get_by_text("The node does not answer")).to_be_hidden()


def test_a_refused_peers_words_are_a_warning_and_not_markup(visit, cluster):
    node = cluster.start()
    page = visit(node)
    cluster.start(
        "--namespace", "<b id=injected>", f"--bootstrap-peers=127.0.0.1:{node.zenoh_port}"
    )
    expect(page.get_by_role("list", name="Warnings")).to_contain_text("<b id=injected>")
    expect(page.locator("#injected")).to_have_count(0)


def test_a_nodes_hardware_is_not_markup(visit, pair):
    def rename(route):
        state = route.fetch().json()
        for identity in state["nodeIdentities"].values():
            identity.update(chipId=MARKUP)
        route.fulfill(json=state)

    page = visit(pair[0])
    page.route("**/state", rename)
    expect(page.get_by_role("article").filter(has_text="this node")).to_contain_text(MARKUP)
    expect(page.locator("#injected, main img")).to_have_count(0)
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_phone_and_can_be_read(visit, pair, scheme):
    page = visit(pair[0], viewport=PHONE, color_scheme=scheme)
    for name, sign in [
        ("Cluster", "Round trip"),
        ("Models", "Room for a context"),
        ("Chat", "anything"),
        ("Traces", "EXO_TRACING_ENABLED"),
        ("Connect", "Base URLs"),
    ]:
        page.get_by_role("link", name=name).click()
        if name == "Models":
            page.get_by_role("button", name="SmolLM2-135M").click()
        expect(page.locator("main")).to_contain_text(sign)
        widths = page.evaluate(
            "[...document.querySelectorAll('html, main')].map(it => it.scrollWidth)"
        )
        assert max(widths) <= PHONE["width"], name
        assert page.evaluate(WORST_CONTRAST) >= 4.5, name


def test_no_label_of_the_picture_is_cut_off_on_a_phone(visit, pair):
    def as_tensor_split(route):
        state = route.fetch().text().replace("PipelineShardMetadata", "TensorShardMetadata")
        route.fulfill(body=state)

    page = visit(pair[0], viewport=PHONE)
    page.route("**/state", as_tensor_split)
    expect(page.locator(".spot")).to_contain_text(["1/2 of every layer"] * 2)
    assert page.locator(".spot bdi, .spot span").evaluate_all(IS_WHOLE) == [True] * 4
    page.unroute_all(behavior="ignoreErrors")


def test_a_chosen_theme_outlasts_the_page(visit, pair):
    page = visit(pair[0], color_scheme="light")
    body = page.locator("body")
    light = body.evaluate("it => getComputedStyle(it).backgroundColor")
    page.get_by_label("Theme").select_option("Dark")
    page.reload()
    expect(page.get_by_label("Theme")).to_have_value("Dark")
    expect(body).not_to_have_css("background-color", light)


def test_the_key_is_asked_for_once_and_stays_off_the_screen(visit, cluster, models_root):
    key = "s3cret 'key' $HOME"
    node = cluster.start(api_key=key, models=models_root)
    page = visit(node, "connect", permissions=["clipboard-read", "clipboard-write"])
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("did not accept")).to_be_visible()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("pre")).to_contain_text(MODEL)
    page.reload()
    expect(page.locator("pre")).to_contain_text("$EXO_API_KEY")
    line = page.get_by_role("group", name="API key")

    def copied():
        line.get_by_role("button", name="Copy").click()
        return page.evaluate("navigator.clipboard.readText()")

    expect(line).to_contain_text("export EXO_API_KEY=")
    script = f"{copied()}\nprintenv EXO_API_KEY"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{key}\n"
    page.get_by_role("button", name="Open WebUI").click()
    expect(page.locator("main")).to_contain_text("an Ollama connection")
    expect(page.locator("main")).not_to_contain_text("EXO_API_KEY")
    assert copied() == key and "s3cret" not in page.content()
    page.get_by_role("button", name="Forget the key").click()
    answer(page, "Forget", "The node keeps it")
    expect(page.get_by_text("This node needs its API key")).to_be_visible()


def test_only_the_pages_own_files_are_open(cluster):
    node = cluster.start("--no-worker", api_key="key")
    with httpx.Client(base_url=node.url, trust_env=False) as stranger:
        assert "default-src 'none'" in stranger.get("/").headers["content-security-policy"]
        assert stranger.get("/assets/main.js").headers["content-type"].startswith("text/javascript")
        for path in ("/state", "/assets/%2e%2e/state", "/assets/%2e%2e/%2e%2e/state.py"):
            assert stranger.get(path).status_code == 401, path
    for path in (
        "/assets/%2e%2e/%2e%2e/state.py",
        "/assets/%00",
        "/assets/" + "a" * 300,
        "/nothing",
    ):
        assert node.http.get(path).json()["error"]["code"] == 404, path


def test_another_folder_can_take_its_place(cluster, tmp_path):
    site = tmp_path / "site"
    node = cluster.start("--no-worker", env={"EXO_DASHBOARD_DIR": site})
    assert node.http.get("/").status_code == 404
    site.mkdir()
    (site / "index.html").write_text("mine")
    assert node.http.get("/").text == "mine"


def test_the_settings_to_copy_work(visit, scripted):
    page = visit(scripted, "connect", permissions=["clipboard-read", "clipboard-write"])

    def copied(client, sign):
        page.get_by_role("button", name=client).click()
        expect(page.locator("pre")).to_contain_text(sign)
        expect(page.locator("pre")).to_contain_text(MODEL)
        page.get_by_role("button", name="Copy").click()
        return page.evaluate("navigator.clipboard.readText()")

    def run(*command):
        return subprocess.check_output(command, env=environment(no_proxy="127.0.0.1"), text=True)

    assert json.loads(run("sh", "-c", copied("curl", "curl")))["model"] == MODEL
    assert json.loads(run(sys.executable, "-c", copied("Python", "openai")))["model"] == MODEL
    codex = tomllib.loads(copied("Codex", "model_providers"))
    assert codex["model_providers"]["exo"]["base_url"] == f"{scripted.url}/v1"
    opencode = json.loads(copied("opencode", "baseURL"))
    assert opencode["provider"]["exo"]["models"][MODEL]["limit"]["context"] == 8192
    expect(page.get_by_text("too small for opencode")).to_be_visible()
