"""Real Chromium. Every page fails its test if it logs a fault or reaches for another host."""

import os
import re
import shutil
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from support.chatting import FAR_HOST, Chat
from support.nodes import Cluster
from support.waiting import DEADLINE_SECONDS

#: Chromium logs these itself for any refused request, which a test may well make.
FAILED_REQUEST = "Failed to load resource"
#: Chromium loads the address bar's pop-ups for each window, which costs more than the dashboard.
SLOW_FEATURES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup"


def _launch(playwright, *flags):
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("EXO_TEST_BROWSER") or next(found, None)
    return playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="session")
def without_slow_features():
    """Chromium heeds only the last such flag, so this one repeats Playwright's."""
    with sync_playwright() as playwright:
        system = _launch(playwright).new_browser_cdp_session().send("SystemInfo.getInfo")
    given = re.findall(r"--disable-features=(\S+)", system["commandLine"])
    return "--disable-features=" + ",".join([*given, SLOW_FEATURES])


# Playwright keeps an event loop running, which must be gone before the asyncio tests.
@pytest.fixture(scope="module")
def browser(without_slow_features):
    expect.set_options(timeout=DEADLINE_SECONDS * 1000)
    with sync_playwright() as playwright:
        flags = [f"--host-resolver-rules=MAP {FAR_HOST} 127.0.0.1", "--no-proxy-server"]
        yield _launch(playwright, *flags, without_slow_features)


@pytest.fixture
def visit(browser):
    contexts, faults = [], []

    def visit(node, path="", **options):
        contexts.append(browser.new_context(**options))
        contexts[-1].set_default_timeout(DEADLINE_SECONDS * 1000)
        page = contexts[-1].new_page()

        def note_message(message):
            if message.type == "error" and not message.text.startswith(FAILED_REQUEST):
                faults.append(message.text)

        def note_request(request):
            if urlsplit(request.url).netloc not in ("", urlsplit(node.url).netloc):
                faults.append(request.url)

        page.on("console", note_message)
        page.on("request", note_request)
        contexts[-1].on("weberror", lambda fault: faults.append(fault.error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(f"{node.url}/#/{path}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def chat(visit, scripted, tmp_path):
    with closing(Chat(visit, scripted, tmp_path)) as chat:
        yield chat


@pytest.fixture(scope="module")
def pair(tmp_path_factory, models_root):
    """Two nodes with the test model split between them."""
    with closing(Cluster(tmp_path_factory.mktemp("pair"))) as cluster:
        nodes = cluster.form(2, models=models_root)
        nodes[0].place(min_nodes=2)
        yield nodes
        assert not any("Traceback" in node.output() for node in nodes)
