"""What the page makes of a reply's Markdown: whole, half written, and garbled."""

import re
from collections.abc import Callable

import pytest
from playwright.sync_api import Page, expect

from support.markdown import HALF_WRITTEN, WHOLE
from support.waiting import wait_for

ROUTE = "**/dashboard/markdown"
#: A `Reply` is drawn in #replies. `outline` leaves out the attributes, the MathML and the Copy
#: button, which have tests of their own.
MODULES = """async () => {
  const [{ patch }, { MarkdownDocument }] = await Promise.all(
    ["dom", "markdown/document"].map((name) => import(`./assets/${name}.js`)));
  const replies = Object.assign(document.createElement("div"), { id: "replies" });
  document.body.prepend(replies);
  window.Reply = class {
    markdown = new MarkdownDocument();
    element = replies.appendChild(document.createElement("div"));
    show(text, isStreaming) {
      patch(this.element, this.markdown.views(text, isStreaming));
    }
    async draw(text, isStreaming) {
      this.show(text, isStreaming);
      await this.markdown.rendered;
      return this;
    }
    outline() {
      const copy = this.element.firstChild.cloneNode(true);
      copy.querySelectorAll(".code").forEach((it) => it.replaceWith(it.querySelector("pre")));
      copy.querySelectorAll("math").forEach((it) => it.replaceWith(it.parentNode.title));
      for (const it of copy.querySelectorAll("*")) {
        for (const name of ["dir", "title", "target", "rel", "tabindex"]) it.removeAttribute(name);
      }
      return copy.innerHTML;
    }
  };
  window.reply = new Reply();
}"""
#: Gives each text `step` characters at a time, or else at once.
OUTLINES = """([texts, isStreaming, step]) => Promise.all(texts.map(async (text) => {
  const reply = new Reply();
  reply.element.hidden = true;
  for (let end = step; end < text.length; end += step) await reply.draw(text.slice(0, end), true);
  return (await reply.draw(text, isStreaming)).outline();
}))"""
REPEATED = ["> ", "- ", "1. ", "*a ", "[", "![", "[a](", "`` ` ", "|", " ", "http://", "$ ", "\\("]


@pytest.fixture
def page(visit: Callable[..., Page], scripted: object) -> Page:
    page = visit(scripted, viewport={"width": 360, "height": 700})
    page.evaluate(MODULES)
    return page


def outlines(page: Page, texts, *, is_streaming=False, step=10**9) -> dict[str, str]:
    return dict(zip(texts, page.evaluate(OUTLINES, [list(texts), is_streaming, step]), strict=True))


def draw(page: Page, text: str, *, is_streaming=False) -> None:
    page.evaluate("async (args) => void (await reply.draw(...args))", [text, is_streaming])


def show(page: Page, text: str, *, is_streaming=False) -> str:
    """Does not wait for the node."""
    script = "(args) => (reply.show(...args), reply.element.textContent)"
    return page.evaluate(script, [text, is_streaming])


def texts_sent(page: Page) -> list[list[str]]:
    sent = []

    def note(request):
        if request.url.endswith("/dashboard/markdown"):
            sent.append([it["text"] for it in request.post_data_json["texts"]])

    page.on("request", note)
    return sent


def test_what_models_write_is_shown_as_they_mean_it(page: Page) -> None:
    assert outlines(page, WHOLE) == WHOLE


def test_a_half_written_reply_shows_no_stray_marks(page: Page) -> None:
    assert outlines(page, HALF_WRITTEN, is_streaming=True) == HALF_WRITTEN


def test_a_reply_that_streams_ends_the_same(page: Page) -> None:
    # Steps cut the emoji in half.
    texts = WHOLE | {"😀😀😀\r\n\r\n😀\r\rb\n\nc": "<p>😀😀😀</p><p>😀</p><p>b</p><p>c</p>"}
    assert outlines(page, texts, step=5) == texts


def test_finished_blocks_are_neither_sent_nor_made_again(page: Page) -> None:
    text, sent = "A *paragraph*\n\n" * 100, texts_sent(page)
    draw(page, text, is_streaming=True)
    kept = """async (text) => {
      const blocks = (text) => reply.markdown.views(text, true)[0].children;
      const before = blocks(text);
      await reply.draw(`${text}More`, true);
      return blocks(`${text}More`).filter((view, at) => view === before[at]).length;
    }"""
    assert page.evaluate(kept, text) == 99
    assert sent == [[text], ["A *paragraph*\n\nMore"]]


def test_many_replies_share_a_request_and_a_stream_has_one_in_flight(page: Page) -> None:
    sent = texts_sent(page)
    texts = {f"*{number}*": f"<p><em>{number}</em></p>" for number in range(100)}
    assert outlines(page, texts) == texts
    # A node that is very busy answers a part, and is asked for the rest.
    assert sent[0] == list(texts) and len(sent) < 10
    sent.clear()
    page.evaluate("""async () => {
      for (let length = 1; length <= 100; length++) reply.show("a".repeat(length), true);
      await reply.markdown.rendered;
    }""")
    assert sent == [["a"], ["a" * 100]]


def test_a_reply_that_is_read_again_does_not_flicker(page: Page) -> None:
    draw(page, "Some *words*", is_streaming=True)
    page.evaluate("reply.markdown = new Reply().markdown")
    assert show(page, "Some *words* more") == "Some words"


def test_a_selection_outlasts_the_stream(page: Page) -> None:
    text = "Keep this *and"
    draw(page, text, is_streaming=True)
    page.evaluate("""() => {
      const text = reply.element.querySelector("p").firstChild;
      getSelection().setBaseAndExtent(text, 0, text, 9);
    }""")
    for more in ["* $x", "^2$", "\n\nb\n\nc\n\n", "d"]:
        text += more
        draw(page, text, is_streaming=more != "d")
        assert page.evaluate("String(getSelection())") == "Keep this"


def test_code_grows_without_waiting_for_its_colours(page: Page) -> None:
    # While the clock stands, no answer counts as late, and the stream sends nothing more.
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    show(page, "```py\nreturn", is_streaming=True)
    expect(page.locator("#replies .keyword")).to_have_text("return")
    assert show(page, "```py\nreturn 1\npass\n``", is_streaming=True) == "pyCopyreturn 1\npass"


def test_a_slow_node_hides_no_text(page: Page) -> None:
    draw(page, "*One*", is_streaming=True)
    held = []
    page.route(ROUTE, lambda route: held.append(route))
    show(page, "*One* *two*", is_streaming=True)
    expect(page.locator("#replies p")).to_have_text(["One", "*two*"])
    # Playwright calls a route's handler only during a call of its own.
    wait_for(lambda: page.title() and held, "the request")
    held[0].continue_()
    expect(page.locator("#replies em")).to_have_text(["One", "two"])


def test_without_the_node_the_text_shows_whole_until_it_is_back(page: Page) -> None:
    draw(page, "*One*\n\n*Two*\n\nSee [a](http://b", is_streaming=True)
    page.route(ROUTE, lambda route: route.abort())
    show(page, "*One*\n\n*Two*\n\nSee [a](http://b)  *c*")
    page.evaluate("new Reply().show('# Another', false)")
    plain = page.locator("#replies .plain")
    expect(plain).to_have_text(["*Two* See [a](http://b) *c*", "# Another"])
    expect(plain.last).to_have_css("opacity", "1")
    page.unroute(ROUTE)
    expect(page.locator("#replies :is(em, a, h1)")).to_have_text(
        ["One", "Two", "a", "c", "Another"]
    )
    expect(plain).to_have_count(0)


def test_a_text_that_is_too_long_shows_as_written(page: Page) -> None:
    text = "*a* " * 150_001
    assert outlines(page, [text])[text] == f'<p class="plain">{text}</p>'


def test_a_proxy_that_refuses_large_requests_holds_up_no_other_text(page: Page) -> None:
    def proxy(route):
        if len(route.request.post_data) > 1000:
            route.fulfill(status=413, body="<h1>Too large</h1>")
        else:
            route.continue_()

    page.route(ROUTE, proxy)
    large = "*a* " * 300
    texts = {f"*{word}*": f"<p><em>{word}</em></p>" for word in ("b" * 600, "c" * 600, "d")}
    texts = {large: f'<p class="plain">{large}</p>'} | texts
    assert outlines(page, texts) == texts


def test_a_model_that_repeats_itself_loses_no_text_and_overflows_nothing(page: Page) -> None:
    texts = [piece * 20_000 + "middle\n\nend" for piece in REPEATED]
    texts.append("*a " * 20_000 + "middle" + " b*" * 20_000 + "\n\nend")
    for text, html in outlines(page, texts).items():
        assert "middle" in html and html.endswith("<p>end</p>"), text[:10]


def test_a_table_has_no_more_cells_than_its_text_has_characters(page: Page) -> None:
    text = "|a" * 300 + "\n" + "|-" * 300 + "\n" + "b\n" * 300
    html = outlines(page, [text])[text]
    assert 0 < html.count("<td>") <= len(text)
    assert re.sub("<[^>]*>", "", html).count("b") == 300


def test_the_browser_typesets_formulas(page: Page) -> None:
    draw(page, r"$\frac{a}{b} c^d \boxed{\textbf{e}}$" + "\n\n" + r"$$f &= 1 \\ ggg &= 2$$")
    a, b, c, d, f, *_, g = (it.bounding_box() for it in page.locator("#replies mi").all())
    assert a["y"] + a["height"] <= b["y"] and a["x"] < b["x"] + b["width"]
    assert d["y"] < c["y"] and d["x"] > c["x"]
    assert f["y"] < g["y"] and f["x"] + f["width"] == pytest.approx(g["x"] + g["width"], abs=1)
    expect(page.locator("#replies menclose")).to_have_css("border-top-style", "solid")
    assert page.locator("#replies mtext b").evaluate("it => it instanceof HTMLElement")


def test_a_selection_is_copied_with_its_formulas_source(page: Page) -> None:
    page.context.grant_permissions(["clipboard-read"])
    text = r"So $\frac{a}{b}$ and \(c^2\)"
    draw(page, text)
    page.evaluate("""() => {
      const paragraph = reply.element.querySelector("p");
      getSelection().setBaseAndExtent(paragraph, 0, paragraph.querySelector("mn").firstChild, 1);
    }""")
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == text
    expect(page.locator("#replies mfrac")).to_be_visible()
    expect(page.locator("#replies")).not_to_contain_text("frac")


def test_wide_formulas_code_and_tables_scroll_on_a_phone(page: Page) -> None:
    wide = " + ".join(["word"] * 30)
    table = f"{'|word' * 30}\n{'|-' * 30}"
    draw(page, f"So ${wide}$.\n\n$$\n{wide}\n$$\n\n```\n{wide}\n```\n\n{table}")
    boxes = page.locator("#replies :is(.formula, pre, table)")
    scrolls = """(boxes) => boxes.map((it) => {
      const starts = it.firstChild.getBoundingClientRect().left >= 0;
      it.scrollLeft = 50;
      return starts && it.scrollLeft === 50;
    })"""
    assert boxes.evaluate_all(scrolls) == [True] * 4
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_each_paragraph_has_its_own_direction_and_formulas_run_left_to_right(page: Page) -> None:
    draw(page, "`a` English\n\n`print()` مرحبا $x - y$")
    english, arabic = (it.bounding_box() for it in page.locator("#replies code").all())
    x, y = (it.bounding_box()["x"] for it in page.locator("#replies mi").all())
    assert english["x"] < 5 and arabic["x"] + arabic["width"] > 355 and x < y < arabic["x"]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_colours_of_code_can_be_read(page: Page, theme: str) -> None:
    def luminance(colour: str) -> float:
        red, green, blue = ((int(it) / 255) ** 2.2 for it in re.findall(r"\d+", colour))
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    page.emulate_media(color_scheme=theme)
    draw(page, "```py\ndef f(): 'a', 1 # b\n```\n```diff\n-a\n```")
    style = "(all, name) => all.map((it) => getComputedStyle(it)[name])"
    colours = set(page.locator("#replies pre span").evaluate_all(style, "color"))
    ground = luminance(page.locator("#replies .code").evaluate_all(style, "backgroundColor")[0])
    assert len(colours) == 6
    assert all(max(it / ground, ground / it) >= 4.5 for it in map(luminance, colours))


def test_the_settings_to_copy_are_coloured(visit: Callable[..., Page], scripted: object) -> None:
    expect(visit(scripted, "connect").locator(".code pre span").first).to_be_visible()
