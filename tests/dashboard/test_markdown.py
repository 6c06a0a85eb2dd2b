"""What the page makes of a reply's Markdown: whole, half written, and garbled."""

import random
import re
from collections.abc import Callable

import pytest
from playwright.sync_api import Page

MODULES = """async () => {
  const [{ patch }, { MarkdownDocument }] = await Promise.all(
    ["dom", "markdown/document"].map((name) => import(`./assets/${name}.js`)));
  window.draw = (text, isStreaming, markdown, element = document.createElement("div")) => {
    patch(element, (markdown ?? new MarkdownDocument()).views(text, isStreaming));
    return element;
  };
  window.MarkdownDocument = MarkdownDocument;
}"""
#: Leaves out the attributes and the Copy button, which have tests of their own.
OUTLINE = """([text, isStreaming]) => {
  const element = draw(text, isStreaming);
  element.querySelectorAll(".code").forEach((it) => it.replaceWith(it.querySelector("pre")));
  for (const it of element.querySelectorAll("*")) {
    for (const name of ["dir", "title", "target", "rel", "tabindex"]) it.removeAttribute(name);
  }
  return element.innerHTML;
}"""
#: Gives a text a character at a time, and compares each step with drawing that much afresh.
STREAM = """(texts) => texts.map((text) => {
  const [markdown, element] = [new MarkdownDocument(), document.createElement("div")];
  for (let end = 0; end <= text.length + 1; end++) {
    const step = [text.slice(0, end), end <= text.length];
    if (!draw(...step, markdown, element).isEqualNode(draw(...step))) {
      throw new Error(`streaming differs at ${JSON.stringify(step)}`);
    }
  }
  return element.innerHTML;
})"""


def link(address: str, label: str = "") -> str:
    return f'<a href="{address}">{label or address}</a>'


def math(source: str) -> str:
    return f'<span class="math">{source}</span>'


def items(*texts: str) -> str:
    return "".join(f"<li><p>{text}</p></li>" for text in texts)


WIKI = "https://example.com/C_(programming_language)"
SPANS = {
    "*a* **b** ***c*** ~~d~~ _e_ __Two words__": (
        "<em>a</em> <strong>b</strong> <em><strong>c</strong></em> <s>d</s> <em>e</em> "
        "<strong>Two words</strong>"
    ),
    "**L**ight, *n*th, **2*3*4**": "<strong>L</strong>ight, <em>n</em>th, <strong>2*3*4</strong>",
    "这是**重点**内容": "这是<strong>重点</strong>内容",
    "`a * b`, `` a ` b `` and `open": "<code>a * b</code>, <code>a ` b</code> and `open",
    r"\*kept\*, 1\. and \$5": "*kept*, 1. and $5",
    "one\r\ntwo  \nthree": "one\ntwo\nthree",
    "<b>html</b> & <script>": "&lt;b&gt;html&lt;/b&gt; &amp; &lt;script&gt;",
    "$5 or **more**, $6-$7": "$5 or <strong>more</strong>, $6-$7",
    "$HOME and `$PATH`": "$HOME and <code>$PATH</code>",
    r"**\(a_1\)** and $$b_2$$.": "<strong>"
    + math(r"\(a_1\)")
    + f"</strong> and {math('$$b_2$$')}.",
    f"[a *b*]({WIKI})": link(WIKI, "a <em>b</em>"),
    f"See {WIKI}.": f"See {link(WIKI)}.",
    f"[1]: {WIKI}": f"[1]: {link(WIKI)}",
    "<https://xn--80ak6aa92e.example>": link("https://xn--80ak6aa92e.example"),
    "[mail](mailto:a@example.com)": link("mailto:a@example.com", "mail"),
    "![cat](http://a/b.png) ![](http://a/c)": f"{link('http://a/b.png', 'cat')} {link('http://a/c')}",
    "[![cat](http://a/b.png)](http://a/c)": link("http://a/c", "<span>cat</span>"),
    "[nowhere]()": "<span>nowhere</span>",
}
AS_WRITTEN = [
    "2*3*4 = 24",
    "2**3 + 4**2",
    "a*b*c, x**2 + y**2, (a+b)*(c+d)*2, 2*π*r and 2 * 3 * 4",
    "snake_case_name, __name__ and __init__.py",
    r"C:\Users\me\.config, D:\_build\(old), .\.venv and \\server\share",
    "main.py, example.com and git@example.com",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/state) [d](//example.com)",
    "![a](data:image/png;base64,AA) ![b](assets/icon.svg)",
    "**unclosed",
]
FORMULAS = [
    r"$\hat{y}_i - \bar{y}_{j}$",
    r"$\{1, 2\}$",
    r"$ \{a_{1}\} * b_{2} $",
    r"\[ x^2 \, dx \]",
    r"\( f(x)_{1} \\ g(x)_{2} \)",
]
BLOCKS = {
    "# Title\nText\n\nOther\n===\n#tag": "<h1>Title</h1><p>Text</p><h1>Other</h1><p>#tag</p>",
    "So:\n$$\nx\n- 3x\n+ 2\n$$\nAfter": (
        '<p>So:</p><div class="math">$$\nx\n- 3x\n+ 2\n$$</div><p>After</p>'
    ),
    "- a\n  \\[\n  x\n  =\n  \\]\n- b": (
        '<ul><li><p>a</p><div class="math">\\[\nx\n=\n\\]</div></li><li><p>b</p></li></ul>'
    ),
    "$$ never closed\n\n*After*": '<div class="math">$$ never closed</div><p><em>After</em></p>',
    "Run:\n\n    if __name__:\n        go()": (
        "<p>Run:</p><pre><code>if __name__:\n    go()</code></pre>"
    ),
    "- a\n\t- b\n\t\t- c": (
        f"<ul><li><p>a</p><ul><li><p>b</p><ul>{items('c')}</ul></li></ul></li></ul>"
    ),
    "1. a\n  - b\n  - c\n2. d": f"<ol><li><p>a</p><ul>{items('b', 'c')}</ul></li>{items('d')}</ol>",
    "3) a\n\n4) b\n\n5) c\n\nAfter": f'<ol start="3">{items("a", "b", "c")}</ol><p>After</p>',
    "1. Run:\n   ```\n   ls *\n\n     -l\n   ```\n2. Done": (
        f"<ol><li><p>Run:</p><pre><code>ls *\n\n  -l</code></pre></li>{items('Done')}</ol>"
    ),
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "Before\n| a | b |\n|:-:|--:|\n| y \\| z |\n\nAfter": (
        '<p>Before</p><table><thead><tr><th class="centre">a</th><th class="right">b</th></tr>'
        '</thead><tbody><tr><td class="centre">y | z</td><td class="right"></td></tr></tbody>'
        "</table><p>After</p>"
    ),
    "````md\n```\n# text\n```\n````": "<pre><code>```\n# text\n```</code></pre>",
    '```Python title\nreturn "a", 1 # why\n```': (
        '<pre><code><span class="keyword">return</span> <span class="string">"a"</span>, '
        '<span class="number">1</span> <span class="comment"># why</span></code></pre>'
    ),
}
HALF_WRITTEN = {
    "Some **bold wo": "<p>Some <strong>bold wo</strong></p>",
    "Some **": "<p>Some</p>",
    "**Done** and `a * b": "<p><strong>Done</strong> and <code>a * b</code></p>",
    "**Run `ls": "<p><strong>Run <code>ls</code></strong></p>",
    "**Done** and `this`": "<p><strong>Done</strong> and <code>this</code></p>",
    "So 2**3": "<p>So 2**3</p>",
    "See [the docs](https://exa": "<p>See the docs</p>",
    "Steps:\n-": "<p>Steps:</p>",
    "```\n**open\n``": "<pre><code>**open</code></pre>",
    "$$\n- 3x": '<div class="math">$$\n- 3x</div>',
    "| a |\n|---|\n| b": (
        "<table><thead><tr><th>a</th></tr></thead><tbody><tr><td>b</td></tr></tbody></table>"
    ),
}
WHOLE = {
    **{text: f"<p>{html}</p>" for text, html in SPANS.items()},
    **{text: f"<p>{text}</p>" for text in AS_WRITTEN},
    **{text: f"<p>{math(text)}</p>" for text in FORMULAS},
    **BLOCKS,
}

NOISE = [
    *"*_~`$[]()<>|\\#-=!:\n\n\n\n\r\t  a1\"'",
    *["\n\n", "```", "**", "$$", "\\[", "1. ", "- ", "> ", "a|b\n", "-|-\n", "]("],
    *["http://a", "javascript:", "<img src=x>"],
]
HARMLESS = re.compile(
    "p|a|em|strong|s|code|pre|div|span|button|ul|ol|li|blockquote|h[r1-6]|table|thead|tbody|t[rhd]"
)
REPEATED = ["> ", "- ", "1. ", "*a ", "[", "![", "[a](", "`` ` ", "|", " ", "http://", "$ ", "\\("]


@pytest.fixture
def page(visit: Callable[..., Page], scripted: object) -> Page:
    page = visit(scripted)
    page.evaluate(MODULES)
    return page


def test_what_models_write_is_shown_as_they_mean_it(page: Page) -> None:
    assert {text: page.evaluate(OUTLINE, [text, False]) for text in WHOLE} == WHOLE


def test_a_half_written_reply_shows_no_stray_marks(page: Page) -> None:
    assert {text: page.evaluate(OUTLINE, [text, True]) for text in HALF_WRITTEN} == HALF_WRITTEN


def test_any_text_streams_to_the_same_harmless_elements(page: Page) -> None:
    draw = random.Random(1)
    noise = ["".join(draw.choices(NOISE, k=draw.randrange(50))) for _ in range(400)]
    html = "".join(page.evaluate(STREAM, [*WHOLE, *noise]))
    assert all(map(HARMLESS.fullmatch, set(re.findall(r"<(\w+)", html))))
    schemes = {address.split(":")[0] for address in re.findall(r'<a href="([^"]*)"', html)}
    assert schemes == {"http", "https", "mailto"}


def test_finished_blocks_are_not_made_again(page: Page) -> None:
    kept = page.evaluate("""() => {
      const [markdown, text] = [new MarkdownDocument(), "A *paragraph*\\n\\n".repeat(100)];
      const before = markdown.views(text, true);
      return markdown.views(`${text}More`, true).filter((view, at) => view === before[at]).length;
    }""")
    assert kept == 99


def test_a_model_that_repeats_itself_loses_no_text_and_overflows_nothing(page: Page) -> None:
    texts = [piece * 20_000 + "middle\n\nend" for piece in REPEATED]
    texts.append("*a " * 20_000 + "middle" + " b*" * 20_000 + "\n\nend")
    for text in texts:
        html = page.evaluate(OUTLINE, [text, False])
        assert "middle" in html and html.endswith("<p>end</p>"), text[:10]


def test_a_table_has_no_more_cells_than_its_text_has_characters(page: Page) -> None:
    text = "|a" * 300 + "\n" + "|-" * 300 + "\n" + "b\n" * 300
    html = page.evaluate(OUTLINE, [text, False])
    assert 0 < html.count("<td>") <= len(text)
    assert re.sub("<[^>]*>", "", html).count("b") == 300
