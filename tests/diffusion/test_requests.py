"""The life of a request for pictures in real runners: its events, its faults and its memory."""

import contextlib
import itertools
import re
import signal

import numpy as np
import pytest

import exo_rs
from diffusion import folders
from diffusion.cases import TINY
from diffusion.pictures import data_url, distance, input_files, pictures, request
from support.runners import Runners, halves, pipeline
from support.waiting import wait_for

NAME = "qwen-image"
PLENTY = 1 << 40
ENDLESS = {"n": 64, "num_inference_steps": 100}


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    with Runners(folders.folder(NAME), pipeline(0, 2, 4), tmp_path_factory.mktemp("logs")) as it:
        yield it


def send(runners, request, **order):
    number = next(runners.ids)
    runners.send({"generate": {"id": number, "request": {"model": "any"} | request} | order})
    return number


def read(runners, number, until=lambda event: event["type"] in ("finished", "failed")):
    """One request's events. Those of others are dropped, but none of them may finish."""
    events = []
    while not events or not until(events[-1]):
        message = runners.receive()["event"]
        assert message["id"] == number or message["event"]["type"] != "finished"
        events += [message["event"]] * (message["id"] == number)
    return events


def is_denoising(event):
    return event.get("stage") == "denoising"


def set_budget(runners, rank, size):
    """Returns the events that came meanwhile."""
    runners.send({"set_budget": {"bytes": size}}, rank)
    return [it["event"]["event"] for it in iter(runners.receive, "budget_applied")]


@contextlib.contextmanager
def last_rank_paused(runners):
    runners.processes[-1].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        runners.processes[-1].send_signal(signal.SIGCONT)


def assert_still_right(runners):
    found = pictures(read(runners, send(runners, request(NAME))))
    assert distance(found[0], folders.recorded(NAME, "generate")["picture"]) <= 1


def test_each_picture_has_its_progress_its_previews_and_its_own_seed(runners):
    [events] = runners.run(request(NAME, seed=6, n=2, partial_images=2, num_inference_steps=5))
    progress = [it for it in events if it["type"] == "image_progress"]
    each = [*(("denoising", done) for done in range(6)), ("decoding", 5)]
    expected = [(0, "encoding", 0), *((index, *it) for index in (0, 1) for it in each)]
    assert [(it["index"], it["stage"], it["steps_done"]) for it in progress] == expected
    rest = [it for it in events if it not in progress]
    kinds = ["started", *["image_preview", "image_preview", "image"] * 2, "finished"]
    assert [it["type"] for it in rest] == kinds
    assert [(it["partial_index"], it["total_partials"]) for it in rest[4:6]] == [(0, 2), (1, 2)]
    facts = [(it["index"], it["seed"], it["size"], it["steps"]) for it in (rest[3], rest[6])]
    assert facts == [(0, 6, "80x96", 5), (1, 7, "80x96", 5)]
    assert rest[-1]["usage"]["completion_tokens"] == 60
    assert rest[-1]["usage"]["prompt_tokens"] == len(folders.recorded(NAME, "generate")["text"])
    assert rest[-1]["stats"]["peak_memory_bytes"] > 0 and rest[3]["seconds"] > 0


def test_a_resumed_request_makes_only_the_pictures_that_are_missing(runners):
    some, none = runners.run(request(NAME, seed=5, n=3, resume=[0, 1]), request(NAME, resume=[0]))
    assert {it["index"] for it in some if "index" in it} == {2}
    assert distance(pictures(some)[0], folders.recorded(NAME, "generate")["picture"]) <= 1
    assert [it["type"] for it in none] == ["started", "finished"]


@pytest.mark.parametrize("splits", [pipeline(0, 4), halves(0, 2, 4)], ids=["one", "four"])
def test_a_request_can_be_cancelled_at_any_stage(splits, tmp_path):
    moments = [
        lambda event: event["type"] == "started",
        lambda event: event.get("steps_done") == 0 and is_denoising(event),
        lambda event: event.get("steps_done") == 2,
        lambda event: event["type"] == "image_preview",
    ]
    endless = request(NAME, num_sync_steps=1, partial_images=50, **ENDLESS)
    with Runners(folders.folder(NAME), splits, tmp_path) as runners:
        for moment in moments:
            first = send(runners, endless)
            read(runners, first, moment)
            runners.send({"cancel": {"id": send(runners, endless)}})
            runners.send({"cancel": {"id": first}})
            assert_still_right(runners)


def test_the_queue_has_a_bound(runners):
    numbers = []
    with last_rank_paused(runners):
        answer = {"type": "started"}
        while answer["type"] == "started":
            numbers.append(send(runners, request(NAME)))
            [answer] = read(runners, numbers[-1], lambda _: True)
        assert (answer["kind"], len(numbers)) == ("overloaded", 1 + 256 + 1)
        wait_for(lambda: runners.stats.get("num_waiting") == 256, "the queue to be reported")
        for number in reversed(numbers):
            runners.send({"cancel": {"id": number}})
        wait_for(lambda: runners.stats["num_running"] == 0, "the requests to be cancelled")
    assert_still_right(runners)


def least_budget(runners, rank):
    """To within 16 kB. A refusal names it in megabytes."""

    def answer(budget):
        set_budget(runners, rank, budget)
        number = send(runners, request(NAME, **ENDLESS))
        [event] = read(runners, number, lambda _: True)
        runners.send({"cancel": {"id": number}})
        return event

    refusal = answer(1)
    assert refusal["kind"] == "unavailable"
    enough = 10**6 * int(re.search(rf"needs (\d+) MB on rank {rank}", refusal["message"])[1])
    for halving in range(1, 7):
        if answer(less := enough - (10**6 >> halving))["type"] == "started":
            enough = less
    return enough


@pytest.fixture
def restored_budgets(runners):
    yield
    for rank in 0, 1:
        set_budget(runners, rank, PLENTY)
    assert_still_right(runners)


@pytest.mark.usefixtures("restored_budgets")
def test_a_picture_with_no_room_for_kept_keys_is_made_exactly(runners):
    set_budget(runners, 1, least_budget(runners, 1))
    found = pictures(read(runners, send(runners, request(NAME, num_sync_steps=1))))
    assert distance(found[0], folders.recorded(NAME, "generate")["picture"]) <= 1


@pytest.mark.usefixtures("restored_budgets")
def test_a_budget_that_shrinks_makes_a_picture_begin_again_or_fail(runners):
    def outcome(budget):
        set_budget(runners, 0, PLENTY)
        with last_rank_paused(runners):
            # With a preview, rank 0 needs its kept keys beside the VAE's scratch.
            number = send(runners, request(NAME, num_sync_steps=1, partial_images=1))
            read(runners, number, is_denoising)
            events = set_budget(runners, 0, budget)
        return events if events and events[-1]["type"] == "failed" else read(runners, number)

    found = pictures(outcome(least_budget(runners, 0)))
    assert len(found) == 2
    assert distance(found[1], folders.recorded(NAME, "generate")["picture"]) <= 1
    assert "not enough memory" in outcome(1)[-1]["message"]


@pytest.mark.usefixtures("restored_budgets")
def test_a_followers_budget_does_not_matter_to_the_final_decode(runners):
    number = send(runners, request(NAME, size="192x192", num_inference_steps=1))
    read(runners, number, lambda event: event.get("stage") == "decoding")
    events = set_budget(runners, 1, 1)
    if not events or events[-1]["type"] == "image":
        events += read(runners, number)
    assert len(pictures(events)) == 1


def test_a_trace_names_each_step_on_each_rank(runners):
    read(runners, send(runners, request(NAME, num_sync_steps=2), trace="fox"))
    spans = runners.receive()["trace"]["spans"]
    steps = ["sync 0"] * 2 + ["sync 1"] * 2 + ["async 2"] * 4 + ["async 3"] * 4
    for rank in 0, 1:
        own = [it for it in spans if it["rank"] == rank]
        names = [it["name"] for it in own if it["category"] == "compute"]
        assert [name for name in names if "sync" in name] == steps
        assert {name for name in names if "sync" not in name} == (
            set() if rank else {"encoding", "decoding"}
        )
        assert {it["category"] for it in own if it["on_link"]} == {"comms"}
        lane = [it for it in own if not it["on_link"]]
        for earlier, later in itertools.pairwise(lane):
            assert earlier["start_us"] + earlier["duration_us"] <= later["start_us"]


def test_a_bad_request_fails_alone(tmp_path):
    name = "flux-kontext"
    [file] = input_files(TINY[name].cases["edit"])
    faults = [
        (request(name, "edit", images=[data_url(b"hello")]), "image", "image 0 is not a PNG"),
        (request(name, "edit", images=[data_url(file[:-200])]), "image", "cannot be decoded"),
        (request(name, "edit", images=[data_url(file)] * 2), "image", "at most 1"),
        (request(name, "edit", images=[]), "model", "from text alone"),
        (request(name, "edit", size="100x100"), "size", "16 divides"),
        ({"prompt": {"text": "Hello"}}, "model", "does not generate text"),
    ]
    with Runners(folders.folder(name), pipeline(0, 5), tmp_path) as runners:
        *refusals, events = runners.run(*(it for it, _, _ in faults), request(name, "edit"))
    for [refusal], (_, param, words) in zip(refusals, faults, strict=True):
        assert (refusal["kind"], refusal["param"]) == ("invalid_request", param)
        assert words in refusal["message"]
    assert distance(pictures(events)[0], folders.recorded(name, "edit")["picture"]) <= 1


def test_a_result_that_is_no_number_fails_only_its_request(tmp_path):
    name, spoiled = "z-image-turbo", "~"
    tokenizer = exo_rs.Tokenizer.load(folders.folder(name) / "tokenizer")

    def weights(name, component):
        arrays = folders.weights(name, component)
        if component == "text_encoder":
            arrays["model.embed_tokens.weight"][tokenizer.encode(spoiled)] = np.nan
        return arrays

    folder = folders.write(name, tmp_path / name, weights=weights)
    with Runners(folder, pipeline(0, 3, 5), tmp_path) as runners:
        bad, good = runners.run(request(name, prompt=spoiled, num_sync_steps=1), request(name))
    assert (bad[-1]["kind"], "not a number" in bad[-1]["message"]) == ("internal", True)
    assert distance(pictures(good)[0], folders.recorded(name, "generate")["picture"]) <= 1
