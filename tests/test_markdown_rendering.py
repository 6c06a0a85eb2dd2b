"""The renderer behind the dashboard, and the helper process that it runs in."""

import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from exo.api import markdown
from exo.api.errors import ApiError
from exo.markdown import code
from exo.markdown.document import render
from exo.markdown.mathml import typeset
from support.markdown import WHOLE
from support.nodes import Cluster, ok
from support.raw import node_with
from support.waiting import DEADLINE_SECONDS, wait_for

NOISE = [
    *"*_~`$[]()<>|\\#-=!:\n\n\n\n\r\t  a1\"'",
    *["\n\n", "```", "**", "$$", "\\[", "1. ", "- ", "> ", "a|b\n", "-|-\n", "]("],
    *["http://a", "javascript:", "<img src=x>", " $$\n", "```c\n", "\0"],
]
HARMLESS = re.compile(
    "p|a|em|strong|s|code|pre|div|span|ul|ol|li|blockquote|h[r1-6]|table|thead|tbody|t[rhd]|m[a-z]+"
)
#: Each is shown as the TeX beside it is.
SAME_TEX = {
    "50% + 1": r"50\% + 1",
    "a \\\\ % why\n b": r"\begin{gathered}a \\ b\end{gathered}",
    r"a &= b \\[4pt] &= c \\": r"\begin{aligned}a &= b \\ &= c\end{aligned}",
    r"\begin{align}a &= b\label{c}\end{align}": r"\begin{aligned}a &= b\end{aligned}",
    r"\begin{equation}\begin{split}a &= b\end{split}\end{equation}": r"a &= b",
    r"\begin{alignat*}{2}a &= b\end{alignat*}": r"a &= b",
    r"\boxed{a \\ b}": r"\boxed{a \qquad b}",
    r"\Large \mbox{a}": r"\text{a}",
}
#: What each must show, without its spaces.
SHOWN_TEX = {
    r"E = mc^2 \tag{1}": "E=mc2(1)",
    r"\text{if $x > 0$ and \(y\)}": "ifx>0andy",
    r"\text{R&D_cost: $5 or \$6, 5%}": "R&D_cost:$5or$6,5%",
    r"\sum_{\substack{i < j \\ k}}": "∑i<jk",
    r"\begin{eqnarray}a &=& b\end{eqnarray}": "a=b",
    r"\begin{array}{r@{}l}1 & 2\end{array}": "12",
    r"\left(\begin{smallmatrix}1\end{smallmatrix}\right)": "(1)",
    r"\E \cancelto{0}{x} \pmb{x}": "𝔼x0𝒙",
    "{" * 1990 + "x" + "}" * 1990: "x",
    r"\text{<b>面积</b>}": "<b>面积</b>",
    r"\textbf{a}\textit{b}\texttt{c}\textsf{d}\textsc{e}\color{red}\cfrac{1}{2}\!": "abcde12",
}
NOT_TYPESET = [
    r"\frac{1}{",
    r"\href{http://a}{b}",
    r"\eqref{a}",
    r"\newcommand{\a}[1]{\a{#1#1}}\a{x}",
    r"\sqrt{" * 100 + "x" + "}" * 100,
    " ",
]
#: It takes longer than any limit, and is of a length that is allowed.
ENDLESS = "![" * 300_000


def walk(nodes):
    for node in nodes:
        yield node
        if not isinstance(node, str):
            yield from walk(node[2])


def text_of(nodes):
    return "".join(node for node in walk(nodes) if isinstance(node, str))


def test_any_text_streams_to_the_same_harmless_elements():
    draw = random.Random(1)
    noise = ["".join(draw.choices(NOISE, k=draw.randrange(50))) for _ in range(400)]
    elements = []
    for text in [*WHOLE, *noise]:
        settled, start = [], 0
        for end in range(len(text) + 2):
            so_far, is_streaming = text[:end], end <= len(text)
            step = render(so_far[start:], is_streaming=is_streaming)
            settled += step.settled
            if start:
                afresh = render(so_far, is_streaming=is_streaming)
                assert settled + step.rest == afresh.settled + afresh.rest, so_far
            start += sum(map(len, so_far[start:].splitlines(keepends=True)[: step.lines]))
        elements += [it for it in walk(settled + step.rest) if not isinstance(it, str)]
    assert all(HARMLESS.fullmatch(it.tag) for it in elements)
    schemes = {it.attributes["href"].split(":")[0] for it in elements if it.tag == "a"}
    assert schemes == {"http", "https", "mailto"}


@pytest.mark.parametrize(("tex", "same"), SAME_TEX.items())
def test_loose_tex_is_typeset_as_it_is_meant(tex, same):
    assert typeset(tex, is_display=True) == typeset(same, is_display=True) is not None


@pytest.mark.parametrize(("tex", "shown"), SHOWN_TEX.items(), ids=SHOWN_TEX.values())
def test_a_formula_loses_nothing(tex, shown):
    assert "".join(text_of([typeset(tex, is_display=True)]).split()) == shown


def test_primes_and_lines_need_no_special_font():
    math = typeset(r"f'' \overline{AB} \underline{c}", is_display=False)
    shapes = [(it.tag, it.attributes.get("notation"), text_of([it])) for it in math.children]
    assert shapes == [("mrow", None, "f″"), ("menclose", "top", "AB"), ("menclose", "bottom", "c")]


def test_text_in_a_formula_keeps_its_spaces():
    shown = text_of([typeset(r"\text{5\% of a & b}", is_display=True)])
    assert shown.replace("\xa0", " ") == "5% of a & b"


@pytest.mark.parametrize("tex", NOT_TYPESET, ids=lambda tex: tex[:12])
def test_a_formula_is_left_as_source_rather_than_garbled(tex):
    assert typeset(tex, is_display=True) is None


def test_code_that_takes_too_long_to_colour_stays_plain(monkeypatch):
    class Endless:
        def get_tokens_unprocessed(self, text):
            re.match("(a+)+b", text)

    monkeypatch.setattr(code, "CPU_SECONDS", 0.05)
    monkeypatch.setattr(code, "_lexer", lambda _: Endless())
    rendering = render(f"```c\n{'a' * 100}\n```\n*After*", is_streaming=False)
    assert [it.children for it in rendering.settled + rendering.rest] == [
        ["a" * 100],
        [("em", {}, ["After"])],
    ]


def test_the_node_imports_no_parser():
    listing = "import sys, exo.api.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    assert not {"exo.markdown", "markdown_it", "math_core", "pygments.lexers"} & set(modules)


@pytest.fixture
def renderer(monkeypatch):
    """No text runs out of CPU time here, so only another limit can end it."""
    monkeypatch.setattr(markdown, "CPU_SECONDS", 3600)
    monkeypatch.setattr(markdown, "DEADLINE_SECONDS", DEADLINE_SECONDS)
    renderer = markdown.Renderer()
    yield renderer
    renderer._thread.submit(renderer._helper.stop).result(DEADLINE_SECONDS)


async def rendered(renderer, text):
    (answer,) = await renderer.render([markdown.Text(text=text, streaming=False)])
    answer = json.loads(answer)
    return answer and text_of(answer["rest"])


async def test_a_text_that_takes_too_much_memory_affects_only_itself(renderer, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_MEMORY_BYTES", 80 * markdown.MIB)
    assert await rendered(renderer, "*a* " * 150_000) is None
    assert await rendered(renderer, "*a* " * 2) == "a a"


async def test_a_request_past_its_deadline_frees_the_helper(renderer, monkeypatch):
    await rendered(renderer, "")
    helper = renderer._helper._child
    helper.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(markdown, "DEADLINE_SECONDS", 0.2)
        # A busy machine may reach the deadline before the helper has been asked.
        for _ in range(100):
            with pytest.raises(ApiError, match=r"did not answer within 0\.2 s") as refusal:
                await rendered(renderer, "a")
            await asyncio.wrap_future(renderer._thread.submit(int))
            if helper.returncode is not None:
                break
    assert (refusal.value.status_code, helper.returncode) == (503, -signal.SIGKILL)
    assert await rendered(renderer, "after") == "after"


async def test_a_full_queue_refuses_at_once_and_then_takes_more(renderer):
    texts = [str(number) for number in range(markdown.MAX_WAITING + 1)]
    requests = (rendered(renderer, text) for text in texts)
    *answers, refusal = await asyncio.gather(*requests, return_exceptions=True)
    assert answers == texts[:-1] and refusal.status_code == 429
    assert await rendered(renderer, "after") == "after"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("markdown"))) as cluster:
        node = cluster.start("--no-worker", api_key="key")
        yield node
        assert "Traceback" not in node.output() and "secret" not in node.output()


def send(node, *texts, **options):
    body = {"texts": [{"text": text, "streaming": False} for text in texts]}
    return node.http.post("/dashboard/markdown", json=body, **options)


def helpers(node):
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True)
    rows = (row.split(None, 2) for row in listing.splitlines() if "-m exo.markdown" in row)
    return [int(pid) for pid, parent, _ in rows if int(parent) == node.process.pid]


def test_a_text_past_the_limits_affects_only_itself_and_an_idle_helper_ends(cluster):
    limits = "markdown.CPU_SECONDS = markdown.IDLE_SECONDS = 1; markdown.BATCH_SECONDS = 40"
    command = node_with("from exo.api import markdown", limits)
    node = cluster.prepare("--no-worker").start(command=command)
    assert helpers(node) == []
    answers = ok(send(node, "before", ENDLESS, "after"))
    assert [it and text_of(it["rest"]) for it in answers] == ["before", None, "after"]
    wait_for(lambda: not helpers(node), "the helper to end")
    assert ok(send(node, "*a*"))[0]["rest"] == [["p", {}, [["em", {}, ["a"]]]]]


def test_a_helper_that_hangs_or_dies_does_not_hold_up_the_node(node):
    ok(send(node, "secret"))
    (helper,) = helpers(node)
    os.kill(helper, signal.SIGKILL)
    # Its arguments leave the listing before the node can learn that it has ended.
    state = ["ps", "-o", "stat=", "-p", str(helper)]
    wait_for(lambda: subprocess.check_output(state).strip().startswith(b"Z"), "the helper to end")
    with ThreadPoolExecutor() as threads:
        response = threads.submit(send, node, ENDLESS)
        (helper,) = wait_for(lambda: helpers(node), "the helper to start")
        os.kill(helper, signal.SIGSTOP)
        assert node.get("/health") == {"status": "ok"} and not response.done()
        os.kill(helper, signal.SIGKILL)
        assert response.result().status_code == 503
    assert text_of(ok(send(node, "again"))[0]["rest"]) == "again"


def test_the_route_is_private_bounded_and_not_counted(node):
    def counts():
        return re.findall(r"^exo_\w*(?:request|token).*", node.http.get("/metrics").text, re.M)

    before = counts()
    assert send(node, "a").status_code == 200
    assert send(node, "a", headers={"Authorization": ""}).status_code == 401
    assert send(node, "a" * (markdown.MAX_CHARACTERS + 1)).status_code == 422
    assert send(node, *"a" * (markdown.MAX_TEXTS + 1)).status_code == 422
    assert before and counts() == before
    assert "markdown" not in json.dumps(node.get("/openapi.json")["paths"])
