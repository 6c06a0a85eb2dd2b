"""Making and editing pictures in the browser, with a runner that follows a script."""

import base64
import re

from playwright.sync_api import expect

from support import pictures
from support.image_models import KLEIN, KONTEXT, QWEN, SCHNELL
from support.pages import PHONE, answer
from support.scripted import (
    COMMAND,
    STARTED,
    failed,
    image,
    image_progress,
    image_script,
    preview,
    request_in,
)
from support.waiting import wait_for

#: Gives a file to the page as a browser does, and says whether the page took it.
GIVE = """(target, [type, name, mime, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: mime }));
  const init = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = type === "paste" ? new ClipboardEvent(type, init) : new DragEvent(type, init);
  return !target.dispatchEvent(event);
}"""
ASKS_BEFORE_CLOSING = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def ask(page, prompt, model=None):
    """Returns the new job."""
    jobs = page.get_by_role("article")
    if model:
        page.get_by_label("Model", exact=True).select_option(model)
        # Until the next drawing, the form sends the model that it had.
        page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("form button.primary")).to_have_attribute("aria-busy", "false")
    before = jobs.count()
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.keyboard.press("Enter")
    expect(jobs).to_have_count(before + 1)
    return jobs.first


def downloaded(page, job):
    with page.expect_download() as download:
        job.get_by_role("link", name="Download").first.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def asked(page, job):
    return request_in(downloaded(page, job)[1])["prompt"]["image"]


def inputs_of(prompt):
    return [base64.b64decode(url.partition(",")[2]) for url in prompt["images"]]


def test_a_picture_is_made_downloaded_and_edited(visit, scripted_images):
    page = visit(scripted_images, "images")
    page.get_by_label("Model", exact=True).select_option(SCHNELL)
    page.get_by_label("Size").select_option("256x256")
    page.get_by_label("Pictures").select_option("2")
    page.get_by_text("Advanced").click()
    page.get_by_label("Seed").fill("41")
    job = ask(page, "A <b>fox</b>")
    captions = [f"256×256 · seed {seed} · 4 steps · 2 s" for seed in (41, 42)]
    expect(job.locator("figcaption")).to_contain_text(captions)
    name, first = downloaded(page, job)
    assert name == "a-b-fox-b-41.png" and request_in(first)["model"] == SCHNELL

    job.get_by_role("button", name="Enlarge").first.click()
    expect(page.get_by_role("dialog").get_by_role("img")).to_have_js_property("naturalWidth", 256)
    page.keyboard.press("Escape")
    job.get_by_role("button", name="Edit this").first.click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(re.compile(f"{KLEIN}|{KONTEXT}"))
    # The input outlasts the job that it came from.
    job.get_by_role("button", name="Remove").click()
    page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(page.get_by_role("article")).to_have_count(0)
    second = pictures.file_of(pictures.disc("red"))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add another").click()
    chooser.value.set_files({"name": "red.png", "mimeType": "image/png", "buffer": second})
    expect(page.get_by_alt_text("Remove picture 2")).to_be_visible()
    assert inputs_of(asked(page, ask(page, "Green", KLEIN))) == [first, second]
    assert inputs_of(asked(page, ask(page, "A cat", QWEN))) == []


def test_a_model_gets_only_the_fields_that_it_takes_and_they_persist(visit, scripted_images):
    page = visit(scripted_images, "images")
    model, typed = page.get_by_label("Model", exact=True), page.locator("details label")
    model.select_option(QWEN)
    page.get_by_text("Advanced").click()
    expect(typed).to_have_text(["Seed", "Steps", "Guidance", "Negative prompt"])
    page.get_by_label("Guidance").fill("2,5")
    page.get_by_label("Negative prompt").fill("blur")
    page.get_by_label("Format").select_option("webp")
    page.reload()
    expect(page.get_by_text("Advanced: guidance, negative prompt")).to_be_visible()
    wanted = {"guidance": 2.5, "negative_prompt": "blur", "output_format": "webp"}
    assert asked(page, ask(page, "A fox")).items() >= wanted.items()

    wanted |= {"guidance": None, "negative_prompt": None}
    assert asked(page, ask(page, "A fox", SCHNELL)).items() >= wanted.items()
    expect(typed).to_have_text(["Seed", "Steps"])
    expect(page.get_by_role("button", name="Add a picture")).to_have_count(0)
    model.select_option(KONTEXT)
    expect(typed).to_have_text(["Seed", "Steps", "Guidance"])
    page.get_by_role("button", name="Edit", exact=True).click()
    expect(page.get_by_text("Add a picture first")).to_be_visible()
    model.select_option(SCHNELL)
    expect(page.get_by_text("Add a picture first")).to_be_hidden()


def test_pictures_are_pasted_and_dropped_anywhere_on_the_page(visit, scripted_images):
    def give(selector, how, contents, name="disc.png", mime="image/png"):
        assert page.locator(selector).evaluate(GIVE, [how, name, mime, list(contents)])

    red, blue, green = (pictures.file_of(pictures.disc(it)) for it in ("red", "blue", "green"))
    page = visit(scripted_images, "images", viewport=PHONE)
    model, problem = page.get_by_label("Model", exact=True), page.locator("form [role=alert]")
    model.select_option(SCHNELL)
    expect(page.get_by_role("button", name="Add a picture")).to_have_count(0)
    give("textarea", "drop", red)
    expect(problem).to_contain_text("does not edit pictures")
    model.select_option(KLEIN)
    expect(problem).to_have_count(0)
    give("textarea", "drop", b"words", "notes.txt", "text/plain")
    expect(problem).to_contain_text("notes.txt")

    give("header.top", "dragover", red)
    ways = [("textarea", "paste", red), ("header.top", "drop", blue), ("body", "paste", green)]
    for number, way in enumerate(ways, 1):
        give(*way)
        expect(page.get_by_alt_text(f"Remove picture {number}")).to_be_visible()
    expect(problem).to_have_count(0)
    assert inputs_of(asked(page, ask(page, "Mix them"))) == [red, blue, green]


def test_neither_a_draft_nor_a_picture_is_lost_unasked(visit, scripted_images):
    page = visit(scripted_images, "images")
    prompt = page.get_by_label("Prompt", exact=True)
    expect(prompt).to_be_visible()
    assert not page.evaluate(ASKS_BEFORE_CLOSING)
    job = ask(page, "A fox", KLEIN)
    expect(job).to_have_attribute("aria-busy", "false")
    assert page.evaluate(ASKS_BEFORE_CLOSING)
    downloaded(page, job)
    assert not page.evaluate(ASKS_BEFORE_CLOSING)

    prompt.fill("A long thought")
    job.get_by_role("button", name="Edit this").click()
    answer(page, "Cancel", "not sent")
    expect(prompt).to_have_value("A long thought")
    job.get_by_role("button", name="Edit this").click()
    answer(page, "Replace")
    expect(page.get_by_alt_text("Remove picture 1")).to_be_visible()

    prompt.fill(image_script(STARTED, image_progress(1)))
    page.get_by_role("button", name="Edit", exact=True).click()
    expect(job).to_contain_text("1 of 4 steps")
    page.keyboard.press("Escape")
    expect(job).to_contain_text("stopped")


def test_progress_previews_stopping_and_failures_on_a_phone(visit, scripted_images):
    page = visit(scripted_images, "images", viewport={"width": 340, "height": 640}, has_touch=True)
    page.get_by_label("Pictures").select_option("2")
    events = [STARTED, preview(), image(), image_progress(3, index=1), preview(index=1)]
    job = ask(page, image_script(*events), QWEN)
    expect(job).to_contain_text("Picture 2 of 2 · 3 of 4 steps")
    expect(job.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "75")
    expect(job.get_by_alt_text("Preview", exact=True)).to_have_js_property("naturalWidth", 64)
    expect(job.get_by_role("button", name="Stop")).to_be_in_viewport()
    for part in ("html", "main", "header.top nav"):
        assert page.locator(part).evaluate("it => it.scrollWidth <= it.clientWidth"), part
    job.get_by_role("button", name="Stop").click()
    expect(job).to_contain_text("qwen-image · stopped")
    expect(job.locator("figure")).to_have_count(1)
    metrics = scripted_images.http
    wait_for(lambda: "exo_requests_generating 0" in metrics.get("/metrics").text, "the work to end")

    expect(ask(page, image_script(STARTED, failed("it broke"))).get_by_role("alert")).to_have_text(
        "It broke"
    )
    page.get_by_text("Advanced").click()
    page.get_by_label("Seed", exact=True).fill("lucky")
    expect(ask(page, "A fox").get_by_role("alert")).to_have_text("Seed must be an integer")


def test_the_other_pages_know_an_image_model(visit, cluster, image_models):
    nodes = [cluster.prepare(models=image_models).start(command=COMMAND) for _ in range(2)]
    cluster.wait_until_joined(nodes)
    nodes[0].place(QWEN, min_nodes=2)
    page = visit(nodes[0], "chat")
    expect(page.get_by_role("log")).to_contain_text(
        re.compile("Download a model|Try a small model")
    )

    page.get_by_role("link", name="Models", exact=True).first.click()
    page.get_by_label("Search models").fill("tiny/qwen images")
    row = page.get_by_role("list", name="Catalogue").locator("> li")
    expect(row).to_contain_text(["makes images"])
    expect(row).to_have_count(1)
    row.get_by_role("button").click()
    expect(row.locator(".placement").first).to_contain_text("blocks 1–4")
    expect(row.get_by_label("New alias")).to_be_attached()
    expect(row).not_to_contain_text(re.compile("tok/s|context|system prompt", re.IGNORECASE))

    page.get_by_role("link", name="Cluster").click()
    instance = page.locator(".instance")
    expect(instance).to_contain_text("CFG on two halves")
    expect(instance.locator("li")).to_contain_text(
        ["prompt, blocks 1–4", "negative prompt, blocks"]
    )
    instance.get_by_role("button", name="Images").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(QWEN)


def test_without_an_image_model_the_page_leads_to_one(visit, cluster):
    page = visit(cluster.start(), "images")
    page.get_by_role("link", name="Download an image model").click()
    rows = page.get_by_role("list", name="Catalogue").locator("> li")
    expect(rows.first).to_contain_text("images")
    expect(rows.filter(has_not_text="images")).to_have_count(0)
