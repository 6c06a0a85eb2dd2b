"""What can be done to a conversation: versions, settings, files, the heatmap, search and export."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from support import pdfs, pictures
from support.chatting import PHONE, Tab
from support.models import MODEL
from support.nodes import ok
from support.scripted import failed, finished, token

SEER = "me/seer"
DROP = """(element, [name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const init = { dataTransfer, bubbles: true, cancelable: true };
  return ["dragover", "drop"].map((type) => element.dispatchEvent(new DragEvent(type, init)));
}"""


def scored(text, spelled, chance, *others):
    """A token of the bytes `spelled` that releases `text`. `others` are bytes and their chances."""

    def entry(given, probability):
        name = given.decode(errors="replace")
        return {"id": 7, "token": name, "bytes": list(given), "logprob": math.log(probability)}

    top = [entry(*it) for it in sorted([(spelled, chance), *others], key=lambda it: -it[1])]
    return token(text) | {"logprobs": {"chosen": entry(spelled, chance), "top": top}}


def rewrite(tab, article, text, button):
    tab.button("Edit", article).click()
    tab.page.get_by_label("New version").fill(text)
    tab.button(button).click()
    expect(tab.page.get_by_label("New version")).to_be_hidden()


def test_edits_and_second_replies_are_versions_with_branches_of_their_own(chat):
    tab = chat.open()
    tab.ask("One")
    tab.ask("Two")
    tab.button("Regenerate", tab.replies.first).click()
    expect(tab.texts).to_have_text(["One", "Reply 3"])
    assert chat.said() == ["One"]
    tab.button("Previous version").press("Enter")
    expect(tab.texts).to_have_text(["One", "Reply 1", "Two", "Reply 2"])
    expect(tab.button("Previous version")).to_be_focused()

    expect(tab.button("Regenerate")).to_have_count(2)
    tab.box.press("ArrowUp")
    expect(tab.page.get_by_label("New version")).to_be_focused()
    tab.page.keyboard.type(", again\n")
    expect(tab.texts).to_have_text(["One", "Reply 1", "Two, again", "Reply 4"])
    rewrite(tab, tab.replies.last, "Better", "Save")
    tab.page.reload()
    expect(tab.log.locator(".versions")).to_contain_text(["1/2", "2/2", "2/2"])
    expect(tab.replies.last).to_contain_text("edited")
    tab.ask("Three")
    assert chat.said() == ["One", "Reply 1", "Two, again", "Better", "Three"]

    tab.button("Branch off from here", tab.replies.first).dblclick()
    expect(tab.texts).to_have_text(["One", "Reply 1"])
    expect(tab.titles).to_have_text(["One (branch)", "One"])
    tab.titles.last.click()
    expect(tab.texts).to_have_count(6)
    tab.delete(tab.button("Delete", tab.questions.nth(1)), "version, and the 4 messages after it")
    expect(tab.texts).to_have_text(["One", "Reply 1", "Two", "Reply 2"])
    tab.delete(tab.button("Delete", tab.questions.first), "this message, and its 2 replies")
    expect(tab.texts).to_have_text(["Two", "Reply 2"])
    expect(tab.titles).to_have_text(["One (branch)", "Two"])
    assert "Better" not in json.dumps(tab.database())


def test_a_failed_regenerate_leaves_the_answer(chat):
    tab = chat.open()
    tab.ask("One")
    chat.replies.append([failed("the ring broke")])
    tab.button("Regenerate").click()
    expect(tab.log.get_by_role("alert")).to_have_text("The ring broke")
    expect(tab.texts).to_have_text(["One", "Reply 1"])
    tab.page.route("**/chat/completions", lambda route: route.abort())
    tab.button("Regenerate").click()
    expect(tab.log.get_by_role("alert")).to_have_text("The node does not answer.")
    tab.page.reload()
    expect(tab.texts).to_have_text(["One", "Reply 1"])
    expect(tab.log.locator(".versions, [role=alert]")).to_have_count(0)


def test_a_message_past_the_context_does_not_block_the_conversation(visit, pair):
    tab = Tab(visit(pair[0], "chat"))
    tab.button("Settings").click()
    tab.page.get_by_label("Max tokens").fill("3")
    tab.page.get_by_label("Temperature").fill("0")
    tab.page.get_by_label("Record token probabilities").check()
    tab.ask("1 " * 5000 + "2")
    expect(tab.replies.get_by_role("alert")).to_contain_text("context")
    expect(tab.questions).to_contain_text("left out of what follows")
    tab.ask("What is the capital of France?")
    reply = tab.replies.last
    expect(reply.locator(".prose")).to_have_text("The capital of")

    tab.button("Heatmap").click()
    expect(reply.locator(".tokens > span")).to_have_text(["The", "capital", "of"])
    reply.locator(".tokens > span").nth(2).click()
    expect(reply.get_by_role("listitem")).to_have_count(5)
    tab.button("Regenerate from here").click()
    expect(reply.locator(".prose")).to_have_text("The capital of France is")
    expect(reply.locator(".versions")).to_contain_text("2/2")


def test_send_stop_and_escape(chat):
    tab = chat.open()
    go_on = chat.will_pause("Half", " and whole")
    tab.box.fill("One")
    place = tab.button("Send").bounding_box()
    tab.button("Send").click()
    expect(tab.texts).to_have_text(["One", "Half"])
    tab.page.mouse.click(place["x"] + 2, place["y"] + 9)
    go_on()
    expect(tab.texts).to_have_text(["One", "Half and whole"])

    chat.will_pause("Cut", " short")
    tab.button("Regenerate").click()
    expect(tab.texts).to_have_text(["One", "Cut"])
    tab.log.click()
    tab.page.keyboard.press("Escape")
    expect(tab.replies).to_contain_text("stopped")
    assert len(chat.requests) == 2


def test_settings_belong_to_one_conversation_and_empty_ones_are_not_sent(chat):
    tab = chat.open()
    tab.button("Settings").click()
    typed = {"System prompt": "Be brief.", "Temperature": " 0,5", "Seed": "０", "Top K": "1,000"}
    for label, text in typed.items():
        tab.page.get_by_label(label).fill(text)
    tab.send("One")
    expect(tab.notices).to_contain_text("Top K must be a whole number")
    expect(tab.page.get_by_label("Top K")).to_have_attribute("aria-invalid", "true")
    expect(tab.box).to_have_value("One")
    tab.page.get_by_label("Top K").fill("")
    tab.ask("One")
    tab.page.get_by_label("Title").fill("Mine")
    tab.page.reload()
    tab.ask("Two")
    expect(tab.titles).to_have_text(["Mine"])
    *_, request = chat.requests
    assert request.pop("messages")[0] == {"role": "system", "content": "Be brief."}
    assert request == {"model": MODEL, "stream": True, "temperature": 0.5, "seed": 0}
    tab.new_chat()
    tab.ask("Three")
    messages = [{"role": "user", "content": "Three"}]
    assert chat.requests[-1] == {"model": MODEL, "stream": True, "messages": messages}


def test_documents_reach_the_model_and_one_that_cannot_be_read_can_be_removed(chat):
    tab = chat.open()
    files = {
        "Q3 – résumé.PDF": pdfs.pdf("Profits rose."),
        "table.csv": "a;b\r\nGröße;2\r\n".encode("utf-16"),
        "empty.txt": b"",
        "letter.docx": b"PK\x03\x04\x00\xff",
    }
    chat.replies += [None, None]
    tab.choose_files("Attach files", files)
    tab.ask("Sum up")
    expect(tab.notices).to_contain_text("“empty.txt” is empty.")
    expect(tab.replies.get_by_role("alert")).to_contain_text('"letter.docx" cannot be read')
    tab.button("Edit", tab.questions).click()
    tab.button("Remove letter.docx").click()
    tab.button("Save and send").click()
    expect(tab.replies).to_contain_text("tok/s")
    expect(tab.questions.get_by_role("listitem")).to_contain_text(["résumé.PDF", "table.csv"])
    echo = json.loads(tab.export_all())["conversations"][0]["messages"][-1]["content"]
    prompt = json.dumps(json.loads(echo)["prompt"], ensure_ascii=False)
    assert re.search("Q3 – résumé.PDF.*Profits rose.*table.csv.*Größe;2.*Sum up", prompt)

    tab.page.evaluate("""async () => {
      const { attach } = await import("./assets/chat/actions.js");
      await attach("", [new File([new Uint8Array(20 * 2 ** 20 + 1)], "huge.log")], "");
    }""")
    expect(tab.notices).to_contain_text("“huge.log” does not fit")


@pytest.fixture
def alias(scripted):
    ok(scripted.http.put("/v1/model-settings/pal", json={"model": MODEL}))
    yield "pal"
    scripted.http.delete("/v1/model-settings/pal").raise_for_status()


def test_switching_to_an_alias_of_a_text_model_leaves_pictures_out(chat, scripted, alias):
    models, state = scripted.get("/models")["data"], scripted.state()
    # The node's one model, shown a second time as if it had vision.
    (listed,) = (it for it in models if it["id"] == MODEL)
    models.append(listed | {"id": SEER, "capabilities": ["text", "vision"]})
    seen = json.loads(json.dumps(state["instances"]).replace(MODEL, SEER))
    state["instances"] |= {f"{name}-seer": it for name, it in seen.items()}
    tab = chat.open(None)
    tab.page.route("**/state", lambda route: route.fulfill(json=state))
    tab.page.route("**/models", lambda route: route.fulfill(json={"data": models}))
    tab.page.goto(f"{chat.url}/#/chat")
    choice = tab.page.get_by_label("Model")
    expect(choice.locator("option").last).to_have_text("pal (SmolLM2-135M-Instruct)")
    choice.select_option(SEER)
    tab.page.evaluate("new Promise(requestAnimationFrame)")
    disc = ["disc.png", list(pictures.file_of(pictures.disc("red", (16, 16))))]
    assert tab.page.locator("header").evaluate(DROP, disc) == [False, False]
    tab.ask("What is it?")
    assert [part["type"] for part in chat.said()[0]] == ["image_url", "text"]

    choice.select_option(alias)
    tab.page.evaluate("localStorage.removeItem('exo.v1.setting.model')")
    tab.page.reload()
    expect(choice).to_have_value(alias)
    expect(tab.page.get_by_text("pal takes no pictures")).to_be_visible()
    chat.replies.append([token("Unseen"), finished()])
    tab.button("Regenerate").click()
    expect(tab.replies).to_contain_text("Unseen")
    assert (chat.requests[-1]["model"], chat.said()) == (alias, ["[image omitted]\nWhat is it?"])


def test_the_heatmap_by_pointer_and_keyboard(chat):
    tab = chat.open()
    tab.button("Settings").click()
    tab.page.get_by_label("Record token probabilities").check()
    tokens = [
        scored("<b>", b"<b>", 0.9),
        scored(" caf", b" caf", 0.6, (b"\n", 0.25)),
        scored("", b"\xc3", 0.1, (b"e", 0.85)),
        scored("é", b"\xa9", 0.99),
        scored("!", b"!", 0.3),
    ]
    chat.replies.append([*tokens, finished()])
    tab.ask("One")
    assert (chat.requests[0]["logprobs"], chat.requests[0]["top_logprobs"]) == (True, 5)
    tab.page.reload()
    tab.button("Heatmap").click()
    spans, rows = tab.log.locator(".tokens > span"), tab.replies.get_by_role("listitem")
    expect(spans).to_have_text(["<b>", "caf", "é", "!"])
    expect(spans).to_have_class(["sure", "likely", "unlikely", "unsure"])
    spans.nth(1).hover()
    expect(rows).to_have_text(["·caf60.0%", "↵25.0%"])
    tab.log.locator(".tokens").press("ArrowRight")
    expect(rows).to_have_text(["e85.0%", "<0xC3>10.0%"])
    tab.page.keyboard.press("Escape")
    expect(rows).to_have_count(0)


def test_search_export_and_import(chat):
    tab = chat.open()
    chat.replies.append([token(reasoning="Hm."), token("Try the CAFÉ (a+b)\n```py\nx"), finished()])
    tab.ask("Where/when?")
    tab.button("Regenerate").click()
    expect(tab.texts).to_have_text(["Where/when?", "Reply 2"])
    tab.new_chat()
    tab.ask("Other")
    tab.page.reload()
    expect(tab.box).to_be_focused()
    tab.page.keyboard.press("ControlOrMeta+k")
    search = tab.page.get_by_label("Search conversations")
    expect(search).to_be_focused()
    search.fill("cafe (a+")
    expect(tab.list.get_by_role("heading")).to_have_text("1 conversation")
    expect(tab.titles.locator("mark")).to_have_text("CAFÉ")
    tab.titles.click()
    expect(tab.replies).to_contain_text("Try the CAFÉ")
    search.fill("")

    tab.button("Settings").click()
    markdown = tab.download(tab.button("Markdown", tab.page.get_by_role("complementary")))
    blocks = ["# Where/when?", "## You", "Where/when?", f"## {MODEL.split('/')[1]}", "> Hm."]
    text = "\n\n".join([*blocks, "Try the CAFÉ (a+b)\n```py\nx\n```\n"])
    assert markdown == ("Where when.md", text)
    assert tab.export_all("Markdown").endswith(f"Reply 3\n\n---\n\n{text}")

    exported = tab.export_all()
    tab.delete(tab.button("Delete Other"))
    broken = {
        "cut.json": (exported[:-9], "not JSON"),
        "list.json": ("[]", "not an export"),
        "later.json": (exported.replace('"version":1', '"version":2'), "a later version"),
        "role.json": (exported.replace('"assistant"', "7"), "[0].messages[1].role must be"),
        "loop.json": (exported.replace('"parent":""', '"parent":"x"'), "an earlier message"),
    }
    for name, (contents, cause) in broken.items():
        tab.choose_files("Import", {name: contents.encode()})
        expect(tab.notices.get_by_text(name)).to_contain_text(cause)
    expect(tab.titles).to_have_count(1)
    # As an editor on Windows would save it.
    saved = json.dumps(json.loads(exported), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    for counts in ("1 conversation; 1 already", "0 conversations; 2 already"):
        tab.choose_files("Import", {"all.json": saved})
        expect(tab.list).to_contain_text(f"Imported {counts}")
    expect(tab.titles).to_have_text(["Other", "Where/when?"])


def test_the_place_in_a_conversation_outlasts_the_rendering_of_its_replies(chat):
    shrinks, grows = f"[a](http://x.y/{'z' * 900})", "# H\n```py\nx\n```\n" * 12
    texts = [text for n in range(12) for text in (f"Question {n}.", shrinks if n < 11 else grows)]
    messages = [
        {"id": f"m{n}", "parent": f"m{n - 1}" if n else "", "content": text}
        | {"role": ("user", "assistant")[n % 2]}
        for n, text in enumerate(texts)
    ]
    tab = chat.open()
    tab.import_conversation("Long", messages)
    tab.titles.click()
    expect(tab.replies.last.locator("pre")).to_have_count(12)
    expect(tab.replies.last.locator("footer")).to_be_in_viewport()

    tab.button("Regenerate", tab.replies.last).click()
    expect(tab.replies.last).to_contain_text("Reply 1")
    tab.button("Previous version").click()
    expect(tab.log.locator(".versions")).to_contain_text("1/2")
    tab.new_chat()
    tab.page.reload()
    # Safari has no scroll anchoring.
    tab.page.evaluate("""() => {
      document.adoptedStyleSheets = [new CSSStyleSheet()];
      document.adoptedStyleSheets[0].replaceSync("* { overflow-anchor: none }");
    }""")
    tab.page.get_by_label("Search conversations").fill("question 5.")
    tab.titles.filter(has=tab.page.locator("mark")).click()
    expect(tab.replies.last.locator("pre")).to_have_count(12)
    expect(tab.questions.nth(5)).to_be_in_viewport()
    expect(tab.log.locator(".versions")).to_contain_text("1/2")

    tab.log.evaluate("it => it.scrollTo(0, 0)")
    tab.box.fill("Next")
    tab.page.evaluate("new Promise(requestAnimationFrame)")
    assert tab.log.evaluate("it => it.scrollTop") == 0


def test_a_phone_reaches_everything_by_touch(chat):
    tab = chat.open(**PHONE)

    def fits():
        widths = (
            "[...document.querySelectorAll('html, main, .log, aside')].map(it => it.scrollWidth)"
        )
        return max(tab.page.evaluate(widths)) <= PHONE["viewport"]["width"]

    tab.button("Settings").tap()
    tab.page.get_by_label("Record token probabilities").tap()
    assert fits()
    tab.button("Close").tap()
    tab.choose_files("Attach files", {f"{'long' * 30}.ts": b"let a;", "empty.txt": b""})
    expect(tab.notices).to_contain_text("is empty")
    tab.box.press_sequentially("One\nTwo")
    chat.replies += [
        [scored("Word " * 6, b"Word " * 6, 0.5), scored("end", b"end", 0.1), finished()]
    ] * 2
    # A tap fails if a notice covers the button.
    tab.button("Send").tap()
    tab.button("Regenerate").tap()
    expect(tab.replies.locator(".versions")).to_contain_text("2/2")
    expect(tab.button("Regenerate")).to_be_visible()
    assert chat.said()[0][-1] == {"type": "text", "text": "One\nTwo"}
    tab.button("Heatmap").tap()
    tab.log.locator(".tokens > span").last.tap()
    expect(tab.replies.get_by_role("status")).to_be_in_viewport(ratio=1)
    assert fits()
    tab.button("Chats").tap()
    expect(tab.replies.get_by_role("status")).to_be_hidden()
    tab.page.get_by_label("Search conversations").fill("longlong")
    tab.titles.filter(has=tab.page.locator("mark")).tap()
    expect(tab.questions).to_be_in_viewport()
    expect(tab.list).to_be_hidden()
