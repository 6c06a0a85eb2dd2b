"""How a node treats runners that crash, babble or will not exit."""

import asyncio
import json
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack

import pytest

import exo_rs
from support import crashing, unruly
from support.models import MODEL
from support.nodes import free_port
from support.waiting import wait_for


@pytest.fixture
async def start(tmp_path, models_root, monkeypatch):
    """Starts a node whose runner has the given manner. Every node is in the same cluster."""
    monkeypatch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(models_root))
    shared = {"namespace": uuid.uuid4().hex, "discovery_port": free_port(), "interfaces": ["lo"]}
    async with AsyncExitStack() as stack:

        async def start(manner="obey", **settings):
            runner = [sys.executable, "-P", unruly.__file__, manner, str(tmp_path / "record")]
            own = {"zenoh_port": free_port(), "backends": ["MlxCpu"], "runner_command": runner}
            home = tmp_path / uuid.uuid4().hex
            node = await exo_rs.Node.start(home=home, offline=True, **shared, **own | settings)
            return await stack.enter_async_context(node)

        yield start


@pytest.fixture
def told(tmp_path):
    """The messages of one kind that runners have received."""

    def told(kind):
        record = tmp_path / "record"
        lines = record.read_text().split("\n")[:-1] if record.exists() else []
        return [message[kind] for message in map(json.loads, lines) if kind in message]

    return told


async def through(route, start, **runner):
    """The node to ask: the runner's own, or one that is not a worker."""
    host = await start(**runner)
    if route == "local":
        return host
    asked = await start(worker=False)
    await until(lambda: json.loads(asked.state_json())["downloads"].get(host.id), "its peer")
    return asked


@pytest.fixture(params=["local", "relayed"])
async def node(request, start):
    return await through(request.param, start)


@pytest.fixture(params=["local", "relayed"])
async def fragile(request, start, tmp_path):
    runner = [sys.executable, "-P", crashing.__file__, str(tmp_path / "record")]
    return await through(request.param, start, runner_command=runner)


async def until(condition, what):
    return await asyncio.to_thread(wait_for, condition, what)


def ask(node, prompt, tokens=5):
    return node.generate({"model": MODEL, "prompt": {"text": prompt}, "max_tokens": tokens})


async def numbers(reply):
    events = [event async for event in reply]
    kinds = [event["type"] for event in events if event["type"] != "token"]
    assert kinds == ["started", "finished"]
    return [event["id"] for event in events[1:-1]]


async def test_a_reply_that_advances_survives_any_number_of_crashes(node, told):
    assert await numbers(ask(node, "stumble", 8)) == list(range(8))
    requests = [order["request"] for order in told("generate")]
    assert [len(request["resume"]) for request in requests] == [0, 2, 4, 6]
    (seed,) = {request["sampling"]["seed"] for request in requests}
    assert seed is not None


def prompts(told):
    return [order["request"]["prompt"]["text"] for order in told("generate")]


@pytest.mark.parametrize("prompt", ["poison", "SIGSEGV"])
async def test_a_request_that_crashes_its_runner_is_not_given_to_the_next(fragile, told, prompt):
    with pytest.raises(exo_rs.InvalidRequestError, match="crashed the model's runner"):
        await numbers(ask(fragile, prompt))
    assert await numbers(ask(fragile, "count")) == list(range(5))
    assert prompts(told) == [prompt, "count"]


async def test_a_failure_that_the_machine_may_have_caused_gets_one_more_runner(fragile, told):
    with pytest.raises(exo_rs.UnavailableError, match=r"second runner.*SIGABRT"):
        await numbers(ask(fragile, "SIGABRT"))
    assert prompts(told) == ["SIGABRT"] * 2


async def test_a_cancelled_requests_crash_is_not_put_down_to_another(fragile):
    cancelled = ask(fragile, "long")
    assert (await anext(cancelled))["type"] == "started"
    bystander = ask(fragile, "count")
    assert (await anext(bystander))["type"] == "started"
    cancelled.close()
    assert [event.get("id") async for event in bystander] == [*range(5), None]


async def test_a_request_whose_runners_are_killed_is_given_to_three(fragile, told):
    with pytest.raises(exo_rs.UnavailableError, match="cut off"):
        await numbers(ask(fragile, "SIGKILL"))
    assert await numbers(ask(fragile, "count")) == list(range(5))
    assert prompts(told) == ["SIGKILL"] * 3 + ["count"]


async def test_requests_that_shared_a_step_with_culprits_resume(fragile, told):
    """No request has had a token when the first runner crashes, so all five are suspects."""
    await numbers(ask(fragile, "gather 5"))
    batch = ["count", "poison", "SIGSEGV", "poison", "count"]
    replies = (numbers(ask(fragile, prompt)) for prompt in batch)
    results = await asyncio.gather(*replies, return_exceptions=True)
    assert results[0] == results[4] == list(range(5))
    assert [type(result) for result in results[1:4]] == [exo_rs.InvalidRequestError] * 3
    assert sorted(prompts(told)[1:]) == sorted(batch * 2)


async def test_a_reader_that_falls_far_behind_loses_nothing_and_holds_up_nobody(node):
    stalled = ask(node, "count", 20_000)
    assert (await anext(stalled))["type"] == "started"
    assert await numbers(ask(node, "count")) == list(range(5))
    assert [event.get("id") async for event in stalled] == [*range(20_000), None]


async def test_closing_a_reply_cancels_it_in_the_runner(node, told):
    reply = ask(node, "hang")
    await until(lambda: json.loads(node.state_json())["tasks"], "the task to show")
    reply.close()
    assert await until(lambda: told("cancel"), "the runner to be told")
    await until(lambda: not json.loads(node.state_json())["tasks"], "the task to go")


async def test_a_garbled_message_costs_a_restart_and_is_not_logged(start, caplog):
    node = await start()
    assert await numbers(ask(node, "garble")) == list(range(5))
    await until(lambda: "bad message" in caplog.text, "the failure to be logged")
    assert "secret" not in caplog.text + node.events_json()


async def test_a_runner_that_never_starts_is_tried_five_times_and_quoted(start, told):
    node = await start("crash")
    for _ in range(2):
        with pytest.raises(exo_rs.UnavailableError, match=r"5 attempts.*status: 1.*libfoo is unh"):
            await numbers(ask(node, "count"))
    assert len(told("start")) == 5
    (warning,) = node.cluster()["warnings"]
    assert "libfoo is unhappy" in warning and len(warning) < 10_000


async def test_a_missing_program_fails_once(start):
    node = await start(runner_command=["/no/such/python"])
    with pytest.raises(exo_rs.UnavailableError, match="failed: cannot start the runner /no/such"):
        await numbers(ask(node, "count"))


async def test_a_runner_gets_its_settings_and_is_killed_if_it_will_not_exit(start, told, tmp_path):
    node = await start("linger", threads=3, batch=False, memory_override_mb=2000)
    await numbers(ask(node, "count"))
    (settings,) = (spec["settings"] for spec in told("start"))
    assert (settings["threads"], settings["max_concurrent_requests"]) == (3, 1)
    assert 1000 << 20 < settings["memory_budget"] < 2000 << 20
    await node.shutdown()
    listing = await asyncio.to_thread(subprocess.getoutput, "ps -A -ww -o args=")
    assert "pytest" in listing and str(tmp_path) not in listing
