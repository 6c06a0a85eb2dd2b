"""Conversations in the browser: with a real model on two nodes, and with scripted replies."""

import json
import re

import pytest
from playwright.sync_api import expect

from support import pictures
from support.models import MODEL
from support.scripted import STARTED, failed, finished, pause, script, token, until
from support.waiting import wait_for

LONG_STORY = "Write a story of 2,000 words about a lighthouse keeper."
MARKUP = [
    '<img src=x onerror="alert(1)"><b id=injected>',
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/state) <javascript:alert(1)>",
    "![picture](http://127.0.0.1:1/secret)",
    '```"><b id=injected>\n</code></pre><script>alert(1)</script>\n```',
]


@pytest.fixture
def gates(tmp_path):
    """Files that a script may wait for. A failed test must not leave the shared runner waiting."""
    files = [tmp_path / f"gate-{index}" for index in range(3)]
    yield files
    for file in files:
        file.touch()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.get_by_role("article", name="Reply").last


def play(page, *events):
    return say(page, script(STARTED, *events)[0]["content"])


def tab_to(page, target):
    for _ in range(30):
        if target.evaluate("it => it === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {target}")


def test_a_conversation_by_keyboard_alone(visit, pair):
    page = visit(pair[0])
    tab_to(page, page.get_by_role("button", name="Chat"))
    # The page is drawn again every second, which must not take the focus away.
    for _ in range(2):
        with page.expect_response("**/state"):
            pass
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Hello")
    page.keyboard.press("Shift+Enter")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type(LONG_STORY + "\n")
    assert sent.value.post_data_json["messages"][0]["content"] == f"Hello\n{LONG_STORY}"
    reply = page.get_by_role("article", name="Reply")
    expect(reply).to_contain_text(re.compile(r"[\d.]+ tok/s · \d+ tokens"))
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.press("Escape")
    tab_to(page, page.get_by_role("button", name="Regenerate"))
    with page.expect_request("**/chat/completions") as again:
        page.keyboard.press("Enter")
    assert again.value.post_data_json == sent.value.post_data_json
    expect(reply).to_have_count(1)


def test_stopping_ends_the_nodes_work_and_keeps_the_text(visit, pair):
    def endless(route):
        ends = dict.fromkeys(("0", "2"), -100)
        route.continue_(post_data=route.request.post_data_json | {"logit_bias": ends})

    page = visit(pair[1], "chat")
    page.route("**/chat/completions", endless)
    reply = say(page, LONG_STORY)
    expect(reply).to_contain_text("tok/s")
    page.get_by_role("button", name="Stop").click()
    expect(reply.locator("footer")).to_contain_text("stopped")
    expect(reply.locator(".prose")).not_to_be_empty()
    wait_for(lambda: '"abandoned"} 1' in pair[1].http.get("/metrics").text, "the node to notice")


def test_a_reply_shows_its_stages(visit, scripted, gates):
    page = visit(scripted, "chat")
    half = {"type": "prefill_progress", "processed_tokens": 5, "total_tokens": 10}
    thought, code = token(reasoning="Let me see."), token("**Here**:\n```python\nreturn 1")
    first, second, third = map(until, gates)
    reply = play(page, half, first, thought, second, code, third, finished("length"))
    expect(reply.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "50")
    gates[0].touch()
    reply.get_by_text("Thinking…").click()
    gates[1].touch()
    expect(reply.locator("pre")).to_have_text("return 1")
    expect(reply.locator("strong")).to_have_text("Here")
    gates[2].touch()
    expect(reply.locator("footer")).to_contain_text(re.compile("10 tok/s · 5 tokens.*cut off"))
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    page.reload()
    expect(reply.get_by_text("Reasoning", exact=True)).to_be_visible()
    expect(reply.get_by_text("Let me see.")).to_be_hidden()


def test_a_failure_keeps_what_came_before_it(visit, scripted):
    reply = play(visit(scripted, "chat"), token("Half a"), pause(2), failed("the ring broke"))
    expect(reply.get_by_role("alert")).to_have_text("The ring broke")
    expect(reply.locator(".prose")).to_have_text("Half a")


def test_a_models_words_are_never_markup_and_load_nothing(visit, scripted):
    page = visit(scripted, "chat")
    reply = play(page, token("\n\n".join(MARKUP), MARKUP[0]), pause(2), failed(MARKUP[0]))
    expect(reply.get_by_role("alert")).to_have_text(MARKUP[0])
    expect(reply.locator(".prose")).to_contain_text(MARKUP[0])
    expect(page.locator("#injected, main img, main script")).to_have_count(0)
    expect(reply.get_by_role("link")).to_have_text(["picture"])
    expect(reply.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")


def test_code_is_copied_as_written(visit, scripted):
    page = visit(scripted, "chat", permissions=["clipboard-read", "clipboard-write"])
    reply = play(page, token("1. Run:\n   ```python\n   if a:\n       b()\n   ```"), finished())
    reply.locator(".code").get_by_role("button", name="Copy").click()
    expect(reply.locator(".code [data-copied]")).to_be_attached()
    assert page.evaluate("navigator.clipboard.readText()") == "if a:\n    b()"


def test_each_line_runs_in_its_own_direction_and_code_left_to_right(visit, scripted):
    text = "English\nمرحبا `f()` بكم\n\n- قائمة\n\nAfter"
    reply = play(visit(scripted, "chat"), token(text), finished())
    expect(reply.locator("ul")).to_have_css("direction", "rtl")
    left_edges = """(element, letters) => letters.map((letter) => {
      const texts = document.createNodeIterator(element, NodeFilter.SHOW_TEXT);
      while (!texts.nextNode().data.includes(letter));
      const [node, range] = [texts.referenceNode, new Range()];
      range.setStart(node, node.data.indexOf(letter));
      range.setEnd(node, node.data.indexOf(letter) + 1);
      return range.getBoundingClientRect().left;
    })"""
    edges = reply.locator(".prose").evaluate(left_edges, [*"Ehكf()ح"])
    assert edges == sorted(edges)


def test_a_reader_who_scrolls_back_is_left_there(visit, scripted, gates):
    page = visit(scripted, "chat")
    lines = token("line\n\n" * 100)
    reply = play(page, lines, until(gates[0]), lines, finished())
    expect(reply.locator("footer")).to_contain_text("1 token")
    expect(reply.locator(".prose p").nth(99)).to_be_attached()
    expect(reply.locator("footer")).to_be_in_viewport()
    page.get_by_role("log").evaluate("it => it.scrollTo(0, 100)")
    gates[0].touch()
    expect(reply.locator(".prose p").nth(199)).to_be_attached()
    expect(reply.get_by_role("button", name="Regenerate")).to_be_attached()
    assert page.get_by_role("log").evaluate("it => it.scrollTop") == 100


def test_history_is_kept_shared_between_tabs_and_deleted(visit, scripted):
    page = visit(scripted, "chat")
    expect(say(page, "First")).to_contain_text("Regenerate")
    page.reload()
    with page.expect_request("**/chat/completions") as sent:
        say(page, "And then?")
    roles = [message["role"] for message in sent.value.post_data_json["messages"]]
    assert roles == ["user", "assistant", "user"]

    other = page.context.new_page()
    other.goto(f"{scripted.url}/#/chat")
    expect(say(other, "Second")).to_contain_text("Regenerate")
    titles = page.get_by_role("navigation", name="Conversations").get_by_role("listitem")
    expect(titles).to_contain_text(["Second", "First"])
    page.get_by_role("button", name="Delete First").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("article")).to_have_count(0)
    page.reload()
    expect(titles).to_contain_text(["Second"])
    expect(titles).to_have_count(1)


def test_version_1_opens_and_what_is_not_understood_is_left_alone(visit, scripted):
    messages = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "*Yes*"}]
    first = {"version": 1, "id": "a", "model": MODEL, "updated": 1, "messages": messages}
    stored = {"a": json.dumps(first), "b": json.dumps(first | {"version": 99}), "c": "{", "d": "1"}
    page = visit(scripted, "chat/a")
    for name, text in stored.items():
        page.evaluate("([k, v]) => localStorage.setItem(k, v)", [f"exo.conversation.{name}", text])
    page.reload()
    expect(page.get_by_role("log").locator("em")).to_have_text("Yes")
    expect(page.get_by_role("navigation", name="Conversations").locator("li")).to_have_count(1)
    assert page.evaluate("localStorage['exo.conversation.b']") == stored["b"]


def test_a_picture_is_attached_seen_and_kept(visit, cluster, smolvlm_dir):
    page = visit(cluster.start(models=smolvlm_dir.parent, env={"EXO_THREADS": None}), "chat")
    page.get_by_label("Model").select_option(pictures.SMOLVLM)
    page.evaluate("new Promise(requestAnimationFrame)")
    files = {"notes.png": b"text", "disc.png": pictures.file_of(pictures.disc("red", (4000, 1000)))}
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach files").click()
    chooser.value.set_files(
        [{"name": n, "mimeType": "image/png", "buffer": files[n]} for n in files]
    )
    expect(page.locator(".notices")).to_contain_text("notes.png")
    expect(page.get_by_role("button", name="Remove disc.png")).to_be_visible()
    reply = say(page, "What color is the circle?")
    expect(reply.locator(".prose")).to_contain_text("red", ignore_case=True)
    page.reload()
    expect(page.get_by_role("img", name="Attached picture")).to_have_js_property(
        "naturalWidth", 1536
    )
