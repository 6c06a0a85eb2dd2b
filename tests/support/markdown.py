"""What models write, and the HTML that shows it. A typeset formula stands here as its source."""


def link(address: str, label: str = "") -> str:
    return f'<a href="{address}">{label or address}</a>'


def math(source: str, kind: str = "", tag: str = "span") -> str:
    return f'<{tag} class="{f"formula {kind}".strip()}">{source}</{tag}>'


def row(*cells: str, tag: str = "td") -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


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
    "**重要：**内容，**B：**c": "<strong>重要：</strong>内容，<strong>B：</strong>c",
    "是**“甲*乙*”**和**CPU**(丙)": "是<strong>“甲<em>乙</em>”</strong>和<strong>CPU</strong>(丙)",
    "**(a)**, 是**한국어(K)**는": "<strong>(a)</strong>, 是<strong>한국어(K)</strong>는",
    "**结果**是x**y**z，2**3和4**2": "<strong>结果</strong>是x**y**z，2**3和4**2",
    "**src/**, **src/*.py**": "<strong>src/</strong>, <strong>src/*.py</strong>",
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
    r"\[ x^2 \, dx \]": math(r"\[ x^2 \, dx \]", "display"),
    "So\n$$a$$\nand": f"So\n{math('$$a$$', 'display')}and",
    "CO$_2$, the $n$th, $5 for $x$": f"CO{math('$_2$')}, the {math('$n$')}th, $5 for {math('$x$')}",
    r"$\nonesuch{a_1} * b_2$": math(r"$\nonesuch{a_1} * b_2$", "source"),
    r"See \[1\].": "See [1].",
    "[nowhere]()": "<span>nowhere</span>",
}
AS_WRITTEN = [
    "2*3*4 = 24",
    "2**3 + 4**2",
    "a*b*c, x**2 + y**2, (a+b)*(c+d)*2, 2*π*r and 2 * 3 * 4",
    "src/**/*.py and lib/**/*.js, a/*.c or b/*.h, (*.png) and (*.jpg)",
    "snake_case_name, __name__ and __init__.py",
    r"C:\Users\me\.config, D:\_build\(old), .\.venv and \\server\share",
    "main.py, example.com and git@example.com",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/state) [d](//example.com)",
    "![a](data:image/png;base64,AA) ![b](assets/icon.svg)",
    "**unclosed",
    "$5 and $10",
    "$ 5 and $ 10",
    "$ 5 - $ 10",
    "5 $ ou 10 $.",
    "5$/kg or 10$/kg",
    "US$5 (in US$)",
    "$5, also written 5$.",
    "$HOME/$USER",
    "${a}${b}",
    "Price: $$\nOr: $$$",
]
FORMULAS = [
    r"$\hat{y}_i - \bar{y}_{j}$",
    r"$\{1, 2\}$",
    r"$ \{a_{1}\} * b_{2} $",
    "$ f(x) $",
    "$2x$",
    "$10$",
    r"\( f(x)_{1} \\ g(x)_{2} \)",
]
BLOCKS = {
    "# Title\nText\n\nOther\n===\n#tag": "<h1>Title</h1><p>Text</p><h1>Other</h1><p>#tag</p>",
    "So:\n$$\nx\n- 3x\n+ 2\n$$\nAfter": (
        '<p>So:</p><div class="formula display">$$\nx\n- 3x\n+ 2\n$$</div><p>After</p>'
    ),
    "- a\n  \\[\n  x\n  =\n  \\]\n- b": (
        '<ul><li><p>a</p><div class="formula display">\\[\nx\n=\n\\]</div></li>'
        "<li><p>b</p></li></ul>"
    ),
    "$$ never closed\n\n*After*": (
        '<div class="formula display source">$$ never closed</div><p><em>After</em></p>'
    ),
    "So: $$\nx\n- 3x\n+ 2\n$$ holds": (
        '<p>So:</p><div class="formula display">$$\nx\n- 3x\n+ 2\n$$</div><p>holds</p>'
    ),
    "\\begin{gather}\na \\\\\n- b\n\\end{gather}": (
        math("\\begin{gather}\na \\\\\n- b\n\\end{gather}", "display", "div")
    ),
    "| $|x|$ | b |\n|-|-|\n| $P(A|B)$ | `a|b` |\n| $\\|x\\|$ | c | d |\n| $5 | 6$ |": (
        f"<table><thead>{row(math('$|x|$'), 'b', tag='th')}</thead><tbody>"
        + row(math("$P(A|B)$"), "<code>a|b</code>")
        + row(math(r"$\|x\|$"), "c | d")
        + f"{row('$5', '6$')}</tbody></table>"
    ),
    "```yml\na: 'b'\n```": (
        '<pre><code><span class="name">a</span>: <span class="string">\'b\'</span></code></pre>'
    ),
    "```nonesuch\nreturn 1\n```": "<pre><code>return 1</code></pre>",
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
    "````md\n```\n# text\n```\n````": (
        '<pre><code><span class="string">```\n# text\n```</span></code></pre>'
    ),
    '```Python title\nreturn "a", 1 # why\n```': (
        '<pre><code><span class="keyword">return</span> <span class="string">"a"</span>, '
        '<span class="number">1</span> <span class="comment"># why</span></code></pre>'
    ),
}
HALF_WRITTEN = {
    "Some **bold wo": "<p>Some <strong>bold wo</strong></p>",
    "是**重要：**内": "<p>是<strong>重要：</strong>内</p>",
    "Some **": "<p>Some</p>",
    "**Done** and `a * b": "<p><strong>Done</strong> and <code>a * b</code></p>",
    "**Run `ls": "<p><strong>Run <code>ls</code></strong></p>",
    "**Done** and `this`": "<p><strong>Done</strong> and <code>this</code></p>",
    r"So $\{a_1\} * b_": "<p>So " + math(r"$\{a_1\} * b_", "source") + "</p>",
    "Pay $5 *now*": "<p>Pay $5 <em>now</em></p>",
    "So 2**3": "<p>So 2**3</p>",
    "See [the docs](https://exa": "<p>See the docs</p>",
    "Steps:\n-": "<p>Steps:</p>",
    "```\n**open\n``": "<pre><code>**open</code></pre>",
    "$$\n- 3x": '<div class="formula display source">$$\n- 3x</div>',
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
