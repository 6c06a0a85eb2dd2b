"""The dashboard's Markdown, against markdown-it and on seeded noise."""

import random
import re
from html import unescape

import pytest
from markdown_it import MarkdownIt

RENDER = """async (texts) => {
  const [{ patch }, { markdown }] = await Promise.all(
    ["dom", "markdown/blocks"].map((name) => import(`./assets/${name}.js`)));
  const reused = document.createElement("div");
  return texts.map((text) => {
    const fresh = document.createElement("div");
    for (const element of [fresh, reused]) patch(element, markdown(text));
    if (!fresh.isEqualNode(reused)) throw new Error(`patching differs for ${JSON.stringify(text)}`);
    fresh.querySelectorAll(".code > .row").forEach((it) => it.remove());
    return fresh.innerHTML;
  });
}"""

SAMPLES = [
    "# Title\n\nSome *light*, **strong**, ***both*** and ~~gone~~ words.",
    "snake_case_name, 2 * 3 * 4, _under_ and __double__, a*b*c, \\*kept\\*",
    "*a**b**c* and **a *b* c** and **unclosed and (**bracketed**), **Note:** this",
    "`a * b` and `` a ` b `` and `open",
    "[a *link*](https://example.com/a_(b)) and <https://example.com/x_y_z>",
    "1. One\n2. Two\n   - inner\n   - more\n     1. deepest\n3. Three\n\nAfter",
    "3) Third\n\n4) Fourth\ncarried on\n\n- other\n\n  second paragraph",
    "1. Run:\n   ```sh\n   ls *\n     -l\n   ```\n2. Done",
    "> quoted\n> > twice\n>\n> - listed\n\n---\n\n* * *",
    "Before\n\n| a | b |\n|:--|--:|\n| `x` | y \\| z |\n| short |\n\nAfter",
    "````md\n```\n# not a heading\n```\n````\n~~~\ntilde\n~~~\n```js\nopen // *still*",
    "<b>html</b> & <script>x</script>\r\nnext line\n#hashtag",
]
NOISE = [*"*_~`[]()<>|\\#-!:\n\n  a1\"'", "```", "**", "1. ", "- ", "> ", "http://a", "javascript:"]
ALLOWED = re.compile("p|a|em|strong|s|code|pre|div|span|ul|ol|li|blockquote|h[r1-6]")
TABLE = {"table", "thead", "tbody", "tr", "th", "td"}


@pytest.fixture
def render(visit, scripted):
    page = visit(scripted)
    return lambda texts: page.evaluate(RENDER, texts)


def outline(html):
    """Tags and text. Our lists are always spaced, and our code has spans for colour."""
    html = re.sub(r"</p>\s*<p>", "\n", html)
    html = re.sub(r"</?(p|div|span)\b[^>]*>", "", html)
    html = re.sub(r'<(\w+)((?: (?:href|start)="[^"]*")?)[^>]*>', r"<\1\2>", html)
    html = html.replace(' start="1"', "")
    return [unescape(part).strip() for part in re.split("(<[^>]*>)", html) if part.strip()]


def test_what_models_write_is_read_as_markdown_it_reads_it(render):
    reference = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    for text, html in zip(SAMPLES, render(SAMPLES), strict=True):
        assert outline(html) == outline(reference.render(text)), text


def test_any_text_and_any_part_of_one_gives_only_harmless_elements(render):
    draw = random.Random(1)
    noise = ["".join(draw.choices(NOISE, k=draw.randrange(60))) for _ in range(3000)]
    prefixes = [text[:end] for text in SAMPLES for end in range(len(text))]
    html = "".join(render(noise + prefixes))
    assert all(map(ALLOWED.fullmatch, set(re.findall(r"<(\w+)", html)) - TABLE))
    assert all(target.startswith("http") for target in re.findall(r'<a href="([^"]*)"', html))


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "[", "[a](", "`` ` ", "|", " ", "http://"])
def test_a_model_that_repeats_itself_loses_no_text_and_overflows_nothing(render, piece):
    (html,) = render([piece * 20_000 + "end"])
    assert "end" in html
