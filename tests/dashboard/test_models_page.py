"""Finding, downloading, launching and deleting models in the browser."""

import re

from playwright.sync_api import expect

from support.models import MODEL, QUESTION
from support.pages import answer
from support.waiting import wait_for

STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_a_first_visit_gets_to_a_reply_with_one_click(visit, cluster, hub, model_dir):
    hub.models[STARTER] = model_dir
    hub.hold_at = 100 << 20
    node = cluster.start(hub=hub.url)
    page = visit(node)
    offer = page.get_by_role("button", name="Download and chat")
    expect(offer).to_be_visible()
    assert hub.requests == [] and node.state()["instances"] == {}

    offer.click()
    page.get_by_label("Message").fill(QUESTION[0]["content"])
    page.keyboard.press("Enter")
    reply = page.get_by_role("article", name="Reply")
    expect(reply).to_contain_text(re.compile(r"Downloading \d+%"))
    hub.released.set()
    expect(reply).to_contain_text("tok/s")
    assert node.get("/onboarding") == {"completed": True}


def test_the_offer_can_be_declined_for_good(visit, cluster):
    node = cluster.start()
    page = visit(node)
    page.get_by_role("button", name="Not now").click()
    expect(page.get_by_text("Try a small model")).to_be_hidden()
    assert node.get("/onboarding") == {"completed": True} and node.state()["instances"] == {}


def test_the_catalogue_says_what_fits_and_why_not(visit, cluster, models_root):
    node = cluster.start(models=models_root, env={"OVERRIDE_MEMORY_MB": 2000})
    estimates = {it["model_id"]: it for it in node.get("/instance/estimates")["estimates"]}
    assert estimates.keys() == {it["id"] for it in node.get("/models")["data"]}
    assert estimates[MODEL]["tokens_per_second"] > estimates[STARTER]["tokens_per_second"]

    page = visit(node, "models")
    rows = page.get_by_role("list", name="Catalogue").locator("> li")
    page.get_by_label("Search models").fill("INSTRUCT smollm2")
    fits = re.compile(r"Fits 1 node · about [\d.,]+ tok/s")
    expect(rows).to_contain_text([fits, fits, "Does not fit"])
    rows.last.get_by_role("button").click()
    expect(rows.last.locator(".alert")).to_contain_text("GiB")
    expect(page.get_by_role("button", name="launch")).to_have_count(0)
    page.get_by_role("button", name="Fits", exact=True).click()
    expect(rows).to_have_count(2)
    page.get_by_role("button", name="Downloaded", exact=True).click()
    expect(rows).to_have_count(1)
    page.get_by_role("button", name="Search the Hub").click()
    expect(page.locator(".alert")).to_contain_text("offline")


def test_a_model_from_the_hub_from_search_to_deletion(visit, cluster, hub, model_dir):
    hub.models["me/found"] = model_dir
    hub.hold_at = 100 << 20
    first, second = cluster.form(2, hub=hub.url)
    page = visit(first, "models")

    def on_second(action):
        return page.get_by_role("button", name=re.compile(f"{action} on .*{second.id[:4]}"))

    page.get_by_label("Search models").fill("found")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Add me/found").click()
    on_second("Download").click()
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", re.compile("[1-9]."))
    assert first.state()["downloads"].get(first.id, []) == []
    on_second("Pause").click()
    expect(page.get_by_text("Paused at")).to_be_visible()
    hub.released.set()
    on_second("Resume").click()

    placements = page.locator(".placement")
    expect(placements.filter(has_text="One node").get_by_role("button")).to_have_text("Launch")
    must_use_first = page.get_by_role("checkbox", name=first.id[:4])
    must_use_first.check()
    expect(placements.filter(has_text="One node")).to_contain_text(first.id[:4])
    must_use_first.uncheck()
    expect(placements.filter(has_text="One node")).to_contain_text(second.id[:4])
    expect(placements.filter(has_text="Tensor split")).to_contain_text("of every layer")
    placements.filter(has_text="Pipeline").get_by_role("button", name="Download 257 MiB").click()
    expect(page.locator(".instance")).to_contain_text("Ready")
    (instance,) = first.state()["instances"]
    assert len(first.runners(instance)) == 2

    page.get_by_role("button", name="Stop").click()
    answer(page, "Stop")
    expect(page.locator(".instance")).to_have_count(0)
    on_second("Delete").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(on_second("Delete")).to_be_focused()
    assert (second.home / "models/me--found").exists()
    on_second("Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(on_second("Download")).to_be_visible()
    wait_for(lambda: not (second.home / "models/me--found").exists(), "the files to go")
    assert (first.home / "models/me--found").exists()


def test_a_refused_change_is_shown_with_its_reason(visit, cluster, hub):
    page = visit(cluster.start(hub=hub.url), "models")
    page.get_by_label("Search models").fill("me/missing")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Add me/missing").click()
    expect(page.locator(".notices")).to_contain_text("me/missing")
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator(".notices")).to_be_empty()
