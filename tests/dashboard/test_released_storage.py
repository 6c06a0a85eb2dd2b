"""What the released dashboard left in `localStorage` still opens."""

import json
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page, expect

from support.models import MODEL, folder_name, variant_of
from support.nodes import Cluster

TESTS = Path(__file__).parents[1]
STORED = json.loads((TESTS / "fixtures" / "9a1b0c4" / "browser.json").read_text())
THINKER = "me/thinker"


def test_the_releases_conversations_and_settings_open(
    visit: Callable[..., Page], cluster: Cluster, model_dir: Path, tmp_path: Path
) -> None:
    for model in (MODEL, THINKER):
        variant_of(model_dir, tmp_path / "models", model)
    node = cluster.prepare(models=tmp_path / "models", api_key="released-key")
    card = (TESTS.parent / "model_cards" / f"{folder_name(MODEL)}.toml").read_text()
    card = card.replace(MODEL, THINKER).replace('["text"]', '["text", "thinking_toggle"]')
    (node.home / "custom_model_cards").mkdir()
    (node.home / "custom_model_cards" / "thinker.toml").write_text(card)
    entries = [{"name": name, "value": value} for name, value in STORED.items()]
    storage = {"origins": [{"origin": node.url, "localStorage": entries}]}
    page = visit(node.start(), "chat", storage_state=storage)

    # The page shows a model only if the node took the stored key.
    expect(page.get_by_label("Model")).to_have_value(THINKER)
    expect(page.get_by_label("Think first")).not_to_be_checked()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")

    titles = page.get_by_role("navigation", name="Conversations").locator("li a")
    expect(titles).to_contain_text(["SCRIPT", "What color is the circle?"])
    replies = page.get_by_role("article", name="Reply")

    titles.first.click()
    expect(page.get_by_role("article", name="You")).to_have_count(3)
    expect(replies.locator(".prose p")).to_have_text(["Here:", "Half a", "Once upon"])
    expect(replies.locator("pre")).to_have_text("return 1")
    expect(replies.locator(".reasoning p")).to_have_text("Let me see.")
    expect(replies.get_by_role("alert")).to_have_text("The ring broke")
    expect(replies.locator("footer")).to_contain_text(
        ["thinker · 10 tok/s · 5 tokens · first after 203 ms · cut off", "1 token", "stopped"]
    )

    titles.last.click()
    expect(replies.locator(".prose")).to_have_text(["Red"])
    expect(page.get_by_role("img", name="Attached picture")).to_have_js_property("naturalWidth", 64)
    assert page.evaluate("({ ...localStorage })") == STORED
