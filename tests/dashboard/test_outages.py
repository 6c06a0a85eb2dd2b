"""An error names the party that is at fault, and goes when its cause does."""

import re
import shutil
import socket
from pathlib import Path

from playwright.sync_api import expect

from support.models import MODEL
from support.pages import open_model, row_of

TRACE = Path(__file__).parent.parent / "traces" / "trace_v1.json"
SILENT = "The node does not answer"
#: The deadlines that are longer than a poll's pass only when the test calls `expire`.
HOLD_DEADLINES = """() => {
  const [timeout, clock] = [AbortSignal.timeout, new AbortController()];
  AbortSignal.timeout = (ms) => (ms > 5000 ? clock.signal : timeout(ms));
  window.expire = () => {
    AbortSignal.timeout = timeout;
    clock.abort(new DOMException("", "TimeoutError"));
  };
}"""


def test_a_silent_hub_is_not_blamed_on_the_node(visit, cluster):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        node = cluster.start("--no-worker", hub=f"http://127.0.0.1:{hub.getsockname()[1]}")
        page = visit(node, "models")
        page.evaluate(HOLD_DEADLINES)
        # More searches than the browser has connections, which the polls need too.
        for number in range(7):
            page.get_by_label("Search models").fill(f"anything {number}")
            page.keyboard.press("Enter")
            expect(page.get_by_text("Searching…")).to_be_visible()
        with page.expect_response("**/state"):
            pass
        expect(page.get_by_text(SILENT)).to_be_hidden()
        page.evaluate("expire()")
        expect(page.locator("main .alert")).to_have_text("The Hub did not answer in 20 s.")


def test_nothing_of_an_outage_is_left_when_the_node_is_back(visit, cluster, models_root):
    node = cluster.start(models=models_root)
    (node.home / "traces").mkdir()
    shutil.copy(TRACE, node.home / "traces")
    models, traces, other = visit(node, "models"), visit(node), visit(node, "models")
    open_model(other, "HuggingFaceTB/SmolLM2-360M-Instruct")
    expect(row_of(models, MODEL)).to_contain_text(re.compile("Downloaded.*Fits"))
    expect(traces.get_by_text("Topology")).to_be_visible()
    # These two questions are under way when the node goes.
    held = []
    for page, address in [(models, "**/instance/previews*"), (traces, "**/raw")]:
        page.route(address, lambda route: held.append(route), times=1)
    with models.expect_request("**/instance/previews*"):
        open_model(models, MODEL)
    with traces.expect_request("**/raw"):
        traces.get_by_role("link", name="Traces").click()
    node.stop()
    for page in (models, traces):
        expect(page.locator(".offline")).to_contain_text(SILENT)
    for route in held:
        route.continue_()
    for page in (models, traces):
        expect(page.locator("main")).to_contain_text(SILENT)
    other.get_by_role("button", name="Download on").click()
    expect(other.locator(".notices")).to_contain_text("may not have been made")

    node.start()
    expect(models.get_by_role("button", name="Launch", exact=True)).to_be_visible()
    expect(traces.get_by_role("list", name="Ranks and links")).to_be_visible()
    for page in (models, traces, other):
        expect(page.locator("#app")).not_to_contain_text("answer")


def test_a_key_is_not_called_wrong_by_a_node_that_is_down(visit, cluster):
    node = cluster.start("--no-worker", api_key="right")
    page = visit(node)
    page.get_by_label("API key").fill("right")
    node.stop()
    page.keyboard.press("Enter")
    expect(page.get_by_text(SILENT)).to_be_visible()
    expect(page.get_by_text("did not accept")).to_be_hidden()
    node.start()
    expect(page.get_by_text("Topology")).to_be_visible()
