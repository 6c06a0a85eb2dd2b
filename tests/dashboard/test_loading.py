"""A browser fetches each of the page's files once, and again only when it has changed."""

import re
import shutil

from playwright.sync_api import expect

from exo.api.dashboard import BUNDLED
from exo.api.versioned_page import versioned_page

FILES = """() => performance.getEntriesByType("resource")
  .filter(({ name }) => /\\.(js|css)\\b/.test(name)).map((it) => [it.name, it.transferSize])"""


def test_a_reload_fetches_no_script_or_style_sheet(visit, scripted):
    page = visit(scripted, "chat")
    expect(page.get_by_label("Message")).to_be_visible()
    names = [name.partition("?")[0] for name, _ in page.evaluate(FILES)]
    assert len(set(names)) == len(names) > 50
    page.reload()
    expect(page.get_by_label("Message")).to_be_visible()
    assert {size for _, size in page.evaluate(FILES)} == {0}
    for path in ("/", "/assets/main.js"):
        assert scripted.http.get(path).headers["cache-control"] == "no-cache"
    assert "cache-control" not in scripted.http.get("/assets/absent.js?v=1").headers


def test_a_changed_file_alone_gets_a_new_address(tmp_path):
    def addresses():
        return set(re.findall(r"assets/[^\"]+", versioned_page(tmp_path)[0]))

    shutil.copytree(BUNDLED, tmp_path, dirs_exist_ok=True)
    before = addresses()
    changed = {"assets/chat/tree.js", "assets/styles/base.css"}
    for name in changed:
        (tmp_path / name).write_text("/* changed */")
    assert {it.partition("?")[0] for it in addresses() - before} == changed
