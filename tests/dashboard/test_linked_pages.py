"""Instance links and traces in the browser."""

import json

from playwright.sync_api import expect

from support.models import QUESTION
from support.pages import answer


def test_linking_two_instances_and_unlinking_them(visit, cluster, models_root):
    node, _ = cluster.form(2, models=models_root, env={"ENABLE_DISAGGREGATION": "true"})
    page = visit(node)
    expect(page.get_by_text("Launch a model twice")).to_be_visible()
    decode, prefill = sorted(node.place() for _ in range(2))
    page.get_by_role("combobox", name="Prefill on").select_option(prefill)
    expect(page.get_by_role("combobox", name="Decode on")).to_have_value(decode)
    page.get_by_role("button", name="Link", exact=True).click()
    expect(page.get_by_role("list", name="Instance links")).to_contain_text("prefills on")
    (link,) = node.get("/v1/instance-links")
    assert (link["prefillInstances"], link["decodeInstances"]) == ([prefill], [decode])
    page.get_by_role("button", name="Unlink").click()
    expect(page.get_by_role("list", name="Instance links")).to_be_empty()
    assert node.get("/v1/instance-links") == []


def test_a_trace_is_drawn_downloaded_and_deleted(visit, cluster, models_root):
    settings = {"models": models_root, "env": {"EXO_TRACING_ENABLED": "true"}}
    node, other = cluster.form(2, **settings)
    page = visit(node, "traces")
    expect(page.get_by_text("There are no traces")).to_contain_text("Tracing is on")
    node.place(min_nodes=2)
    node.reply(QUESTION)
    lanes = page.get_by_role("list", name="Ranks and links").get_by_role("listitem")
    expect(lanes).to_contain_text(["Rank 0", "Link from rank 0", "Rank 1", "Link from rank 1"])
    expect(lanes.filter(has_text="Takes longest")).to_have_count(1)
    expect(lanes.nth(2).locator("rect.prefill")).to_have_count(1)
    expect(page.locator(".legend").filter(has_text="prefill")).to_have_count(1)
    expect(page.locator(".legend").filter(has_text="compute")).to_have_count(0)

    for each in (node, other):
        expect(lanes.filter(has_text=each.id[:4])).to_have_count(1)

    (trace,) = node.get("/v1/traces")["traces"]
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    assert json.loads(saved.value.path().read_text()) == node.get(
        f"/v1/traces/{trace['taskId']}/raw"
    )

    # A newer trace neither takes its place, nor is deleted in its place.
    node.reply(QUESTION, max_tokens=1)
    expect(page.get_by_role("button", name="Show the newest")).to_be_visible()
    chosen = page.get_by_label("Trace", exact=True)
    expect(chosen).to_have_value(trace["taskId"])
    page.get_by_role("button", name="Delete").click()
    answer(page, "Delete", trace["taskId"][:8])
    expect(chosen.get_by_role("option")).to_have_count(1)
    (newer,) = node.get("/v1/traces")["traces"]
    assert newer["taskId"] != trace["taskId"]
    expect(chosen).to_have_value(newer["taskId"])
    delete = page.get_by_role("button", name="Delete")
    expect(delete).to_have_attribute("aria-busy", "false")
    delete.click()
    answer(page, "Delete")
    expect(page.get_by_text("There are no traces")).to_be_visible()
