"""What the Models page says of a model as it changes, and what it asks before anything goes."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from support import tiny
from support.hub import MockHub
from support.models import MODEL, folder_name, variant_of
from support.nodes import Cluster, ok, variant
from support.pages import PHONE, answer, catalogue, open_model, overflows, row_of
from support.scripted import COMMAND
from support.waiting import wait_for

#: About 5 MiB, so that a download can be held part of the way through.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 640,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 16384,
}


class Shop:
    """Two nodes, and a Hub that has the same small model under any name."""

    def __init__(self, nodes, hub, folder):
        self.nodes, self.hub, self.folder = nodes, hub, folder
        self.node = nodes[0]

    def add(self, model):
        self.hub.models[model] = self.folder
        self.node.post("/models/add", model_id=model)
        return model

    def hold(self):
        self.hub.hold_at = 2 << 20
        self.hub.released.clear()

    def download(self, model, node, until="DownloadCompleted"):
        self.node.post("/download/start", targetNodeId=node.id, modelId=model)
        wait_for(lambda: self.standing(model, node) == until, until)

    def standing(self, model, node):
        for tag, fields in map(variant, self.node.state()["downloads"].get(node.id, [])):
            if variant(fields["shardMetadata"])[1]["modelCard"]["modelId"] == model:
                return tag

    def holders(self, model):
        return [it for it in self.nodes if (it.home / "models" / folder_name(model)).exists()]

    def instances(self):
        return list(self.node.state()["instances"])


@pytest.fixture(scope="module")
def shared_shop(tmp_path_factory):
    root = tmp_path_factory.mktemp("shop")
    with closing(MockHub()) as hub, closing(Cluster(root)) as cluster:
        nodes = [cluster.prepare(hub=hub.url).start(wait=False, command=COMMAND) for _ in range(2)]
        folder = tiny.write(root / "model", CONFIG)
        cluster.wait_until_joined([node.wait_until_up() for node in nodes])
        yield Shop(nodes, hub, folder)
        assert not any("Traceback" in node.output() for node in nodes)


@pytest.fixture
def shop(shared_shop):
    yield shared_shop
    shared_shop.hub.released.set()
    for instance in shared_shop.instances():
        shared_shop.node.http.delete(f"/instance/{instance}")


def on(row, verb, node):
    return row.get_by_role("button", name=re.compile(f"{verb} on .*{node.id[:4]}"))


def test_a_closed_row_shows_a_paused_or_failed_download(visit, shop):
    paused, failed = shop.add("rows/halted"), shop.add("rows/vanished")
    shop.add("rows/untouched")
    del shop.hub.models[failed]
    shop.node.post("/download/start", targetNodeId=shop.node.id, modelId=failed)
    shop.hold()
    page = visit(shop.node, "models")
    page.get_by_label("Search models").fill("rows/")
    expect(catalogue(page)).to_have_count(3)
    expect(catalogue(page).first).to_contain_text("vanished")
    row = open_model(page, paused)
    order = catalogue(page).locator(".title b").all_inner_texts()
    on(row, "Download", shop.node).dblclick()
    expect(row.locator(".summary")).to_contain_text(re.compile(r"Downloading [1-9]\d%"))
    on(row, "Pause", shop.node).click()
    expect(row).to_contain_text("Paused at")
    expect(catalogue(page).locator(".title b")).to_have_text(order)
    row.locator(".summary").click()

    page.get_by_role("button", name="Downloaded", exact=True).click()
    expect(catalogue(page)).to_have_count(2)
    expect(row).to_contain_text(re.compile(r"Paused [1-9]\d%"))
    expect(row_of(page, failed)).to_contain_text("Download failed")

    # The row that is being read stays, though the filter no longer takes it.
    open_model(page, paused)
    on(row, "Delete", shop.node).click()
    answer(page, "Delete", "The download on", "is deleted")
    expect(on(row, "Download", shop.node)).to_be_visible()
    row.locator(".summary").click()
    expect(catalogue(page)).to_have_count(1)


def test_removing_a_model_from_the_catalogue_asks_and_strands_nothing(visit, shop):
    model, (first, second) = shop.add("gone/unwanted"), shop.nodes
    shop.hold()
    shop.download(model, second, until="DownloadOngoing")
    wait_for(lambda: shop.holders(model), "the download's folder")
    page = visit(first, "models", viewport=PHONE)
    row = open_model(page, model)
    row.get_by_role("button", name="Remove from the catalogue").click()
    expect(page.get_by_role("dialog")).to_contain_text(second.id[:4])
    assert not overflows(page)
    answer(page, "Cancel", "is cancelled and deleted")
    assert shop.standing(model, second) == "DownloadOngoing"
    row.get_by_role("button", name="Remove from the catalogue").click()
    answer(page, "Remove")
    expect(row).to_have_count(0)
    assert shop.holders(model) == [] and model not in first.state()["customModelCards"]
    expect(page.locator(".notices")).to_be_empty()


def test_deleting_a_running_model_says_that_it_stops(visit, shop):
    model, (first, second) = shop.add("busy/running"), shop.nodes
    for node in shop.nodes:
        shop.download(model, node)
    instance = first.place(model, min_nodes=2)
    page = visit(first, "models")
    row = open_model(page, model)
    expect(row.locator(".summary")).to_contain_text(re.compile("Ready.*On 2 nodes"))
    row.get_by_role("button", name="Stop").click()
    answer(page, "Cancel", "Stop running on", first.id[:4], second.id[:4], "files stay")
    assert shop.instances() == [instance]

    on(row, "Delete", second).click()
    answer(page, "Delete", "running is stopped on", "MiB is deleted from")
    expect(on(row, "Download", second)).to_be_visible()
    expect(row.locator(".summary")).to_contain_text(re.compile("Downloaded.*Fits 1 node"))
    assert shop.instances() == []
    wait_for(lambda: shop.holders(model) == [first], "one copy to go")

    shop.download(model, second)
    row.get_by_role("button", name="Delete from every node").click()
    answer(page, "Delete", first.id[:4], second.id[:4])
    expect(row.get_by_text("No files here")).to_have_count(2)
    wait_for(lambda: not shop.holders(model), "both copies to go")


def test_a_launch_that_is_paused_has_not_failed_and_goes_on(visit, shop):
    model = shop.add("launch/interrupted")
    shop.hold()
    page = visit(shop.node, "models")
    row = open_model(page, model)
    row.locator(".placement").filter(has_text="One node").get_by_role("button").click()
    expect(row.locator(".summary")).to_contain_text(re.compile(r"Downloading [1-9]\d%"))
    row.get_by_role("button", name="Pause").click()
    expect(row.locator(".summary")).to_contain_text("Paused")
    page.get_by_role("link", name="Cluster").click()
    instance = page.locator(".instance")
    expect(page.get_by_text("Topology")).to_be_visible()
    expect(instance).to_contain_text("Paused")
    expect(page.get_by_role("list", name="Warnings").get_by_text(model)).to_have_count(0)
    shop.hub.released.set()
    instance.get_by_role("button", name="Resume").click()
    expect(instance).to_contain_text("Ready")


def test_no_choice_carries_over_to_the_next_model(visit, shop):
    one, other = shop.add("choices/one"), shop.add("choices/other")
    page = visit(shop.node, "models")
    open_model(page, one).get_by_role("checkbox").first.check()
    page.get_by_label("Context", exact=True).select_option("2048")
    expect(open_model(page, other).get_by_role("checkbox")).to_have_count(2)
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(0)
    expect(page.get_by_label("Context", exact=True)).to_have_value("")


def test_an_instance_has_the_context_that_was_chosen_and_says_how_long_it_stays(visit, shop):
    model = shop.add("context/chosen")
    shop.download(model, shop.node)
    page = visit(shop.node, "models", viewport=PHONE)
    row = open_model(page, model)
    placement = row.locator(".placement").filter(has_text="One node")
    expect(placement).to_contain_text("16,384 tokens")
    row.get_by_label("Context", exact=True).select_option("2048")
    expect(placement).to_contain_text("2,048 tokens")
    placement.get_by_role("button", name="Launch").click()
    instance = page.locator(".instance")
    expect(instance).to_contain_text(re.compile("Ready.*Reserves .*MiB · Context of 2,048 tokens"))
    expect(instance).to_contain_text("stays until it is stopped")
    assert not overflows(page)
    page.get_by_role("link", name="Connect").click()
    page.get_by_role("combobox", name="Model").select_option(model)
    expect(page.locator("pre")).to_contain_text("CONTEXT_TOKENS=2048")

    page.get_by_role("link", name="Cluster").click()
    instance.get_by_role("button", name="Stop").click()
    answer(page, "Stop")
    expect(instance).to_have_count(0)
    shop.node.post("/api/generate", model=model, keep_alive="2h", stream=False)
    expect(instance).to_contain_text(re.compile(r"on demand, until .*\d:\d\d.* unless it is used"))
    expect(instance).to_contain_text("Context of 16,384 tokens")


def open_settings(page, model):
    row = open_model(page, model)
    row.get_by_text("Settings and aliases").click()
    return row


def save(row):
    button = row.get_by_role("button", name="Save")
    expect(button).to_have_attribute("aria-busy", "false")
    button.click()


def test_settings_are_saved_for_their_own_model_over_what_others_set(visit, shop):
    model, other = shop.add("settings/tuned"), shop.add("settings/plain")
    path = f"/v1/model-settings/{model}"
    page = visit(shop.node, "models", viewport=PHONE)
    row = open_settings(page, model)
    row.get_by_label("System prompt").fill("<b>Be brief.</b>\nAlways.")
    row.get_by_label("Temperature").fill("warm")
    save(row)
    expect(row.get_by_role("alert")).to_have_text("Temperature must be a number from 0 to 2.")
    row.get_by_label("Temperature").fill("0,25")
    row.get_by_label("Context length").fill("99999")
    save(row)
    expect(row.get_by_role("alert")).to_contain_text(re.compile("16,?384"))
    assert not overflows(page)
    row.get_by_label("Context length").fill("3000")
    expect(row.get_by_role("alert")).to_have_count(0)

    expect(open_settings(page, other).get_by_label("System prompt")).to_have_value("")
    ok(shop.node.http.put(path, json={"sampling": {"top_k": 7}}))
    save(open_settings(page, model))
    expect(row.get_by_role("button", name="Discard")).to_have_count(0)
    expect(row.get_by_label("Top K")).to_have_value("7")
    saved = {"system": "<b>Be brief.</b>\nAlways.", "context_length": 3000}
    saved |= {"name": model, "model": model, "sampling": {"temperature": 0.25, "top_k": 7}}
    assert shop.node.get(path) == saved
    expect(row.locator(".placement").first).to_contain_text("3,000 tokens")

    for label in ("System prompt", "Temperature", "Context length"):
        row.get_by_label(label).fill("")
    save(row)
    cleared = saved | {"system": None, "context_length": None, "sampling": {"top_k": 7}}
    wait_for(lambda: shop.node.get(path) == cleared, "the fields to be unset")


def test_an_alias_is_added_set_offered_to_clients_and_deleted(visit, shop):
    model, other = shop.add("aliases/original"), shop.add("aliases/second")
    shop.download(model, shop.node)
    ok(shop.node.http.put("/v1/model-settings/taken", json={"model": other, "system": "Mine."}))
    page = visit(shop.node, "models")
    row = open_settings(page, model)
    add = row.get_by_role("button", name="Add an alias")
    for name, fault in [("..", "starts with a letter"), ("Taken", f"a name of {other}")]:
        row.get_by_label("New alias").fill(name)
        add.click()
        expect(row.get_by_role("alert")).to_contain_text(fault)
        expect(add).to_have_attribute("aria-busy", "false")
    assert shop.node.get("/v1/model-settings/taken")["system"] == "Mine."
    row.get_by_label("New alias").fill("mario")
    add.click()
    expect(row.get_by_role("button", name="mario", pressed=True)).to_be_visible()
    expect(row.get_by_label("Context length")).to_have_count(0)
    row.get_by_label("System prompt").fill("You are Mario.")
    save(row)
    wait_for(lambda: shop.node.get("/v1/model-settings/mario")["system"], "the alias's prompt")
    entry = shop.node.get("/v1/model-settings/mario")
    assert (entry["model"], entry["system"]) == (model, "You are Mario.")
    page.get_by_label("Search models").fill("mario")
    expect(catalogue(page).locator(".summary")).to_contain_text(["original"])
    expect(catalogue(page)).to_have_count(1)

    connect = visit(shop.node, "connect")
    connect.get_by_label("Model").select_option("mario")
    expect(connect.locator("pre")).to_contain_text("ANTHROPIC_MODEL=mario")
    page.get_by_label("Search models").fill("aliases/")
    row.get_by_role("button", name="Delete the alias").click()
    answer(page, "Delete", "mario", "original and its files stay")
    expect(row).not_to_contain_text("mario")
    assert shop.node.http.get("/v1/model-settings/mario").status_code == 404


def test_a_notice_goes_when_its_change_succeeds_and_covers_nothing(visit, shop):
    page = visit(shop.node, "models", viewport=PHONE)
    page.get_by_label("Search models").fill("late/arrival")
    page.keyboard.press("Enter")
    add = page.get_by_role("button", name="Add late/arrival")
    add.click()
    notices = page.locator(".notices")
    expect(notices).to_contain_text("late/arrival")
    box = notices.bounding_box()
    assert box["y"] + box["height"] <= page.locator("main").bounding_box()["y"] + 1
    shop.hub.models["late/arrival"] = shop.folder
    expect(add).to_have_attribute("aria-busy", "false")
    add.click()
    expect(row_of(page, "late/arrival")).to_contain_text("Files")
    expect(notices).to_be_empty()
    page.get_by_role("button", name="Search the Hub").click()
    expect(page.get_by_role("button", name="Show late/arrival")).to_be_visible()


def test_no_label_says_that_a_running_model_does_not_fit(visit, cluster, model_dir, tmp_path):
    for model in (MODEL, "me/rival"):
        variant_of(model_dir, tmp_path / "models", model)
    node = cluster.prepare(models=tmp_path / "models", env={"OVERRIDE_MEMORY_MB": 750})
    node.start(command=COMMAND).place()
    estimates = {it["model_id"]: it for it in node.get("/instance/estimates")["estimates"]}
    assert estimates[MODEL]["error"] and estimates["me/rival"]["error"]

    page = visit(node, "models")
    expect(row_of(page, "me/rival")).to_contain_text(re.compile("Downloaded.*Does not fit"))
    page.get_by_role("button", name="Fits", exact=True).click()
    expect(row_of(page, "me/rival")).to_have_count(0)
    row = open_model(page, MODEL)
    expect(row).to_contain_text("no room for another")
    expect(row.locator(".summary")).to_contain_text(re.compile("Ready.*On 1 node"))
    expect(catalogue(page).filter(has_text="Does not fit")).to_have_count(0)
    expect(row.get_by_role("button", name=re.compile("Delete|Remove"))).to_have_count(0)
    row.get_by_role("button", name="Stop").click()
    answer(page, "Stop")
    expect(row.get_by_role("button", name="Launch", exact=True)).to_be_visible()
    expect(row_of(page, "me/rival")).to_contain_text("Fits 1 node")
