"""`exo_rs.Node`, and the behaviour that all of the extension's calls share."""

import asyncio
import json
import logging
import subprocess
import sys
import uuid

import pytest

import exo_rs
from support.models import ANSWER, MODEL, QUESTION
from support.nodes import environment, free_port
from support.waiting import DEADLINE_SECONDS, wait_for


@pytest.fixture
def settings(tmp_path):
    return {
        "home": str(tmp_path),
        "namespace": uuid.uuid4().hex,
        "interfaces": ["lo"],
        "zenoh_port": free_port(),
        "discovery_port": free_port(),
        "offline": True,
    }


async def test_a_node_chats(settings, models_root, monkeypatch):
    monkeypatch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(models_root))
    async with await exo_rs.Node.start(**settings) as node:
        events = [event async for event in node.chat(MODEL, QUESTION, temperature=0)]
        assert "".join(event.get("text", "") for event in events) == ANSWER
        assert (events[0]["type"], events[-1]["type"]) == ("started", "finished")
        assert len(json.loads(node.state_json())["instances"]) == 1
        assert node.id in repr(node)


async def test_errors_are_typed(settings):
    with pytest.raises(ValueError, match="zenoh_prot"):
        exo_rs.Node.start(zenoh_prot=1, **settings)
    async with await exo_rs.Node.start(**settings) as node:
        with pytest.raises(exo_rs.StartError):
            await exo_rs.Node.start(**settings)
        with pytest.raises(exo_rs.InvalidRequestError) as refusal:
            await anext(node.chat(MODEL, QUESTION, top_p=2))
        assert (refusal.value.kind, refusal.value.param) == ("invalid_request", "top_p")
        with pytest.raises(exo_rs.InvalidRequestError, match="temprature"):
            node.chat(MODEL, QUESTION, temprature=1)
        with pytest.raises(exo_rs.PlacementError):
            await node.place("llama-3.2-1b", min_nodes=2)
        with pytest.raises(LookupError):
            node.instance("nope")
        loop = []
        loop.append(loop)
        with pytest.raises(exo_rs.InvalidRequestError, match="nested"):
            node.chat(MODEL, loop)
    with pytest.raises(exo_rs.UnavailableError):
        await node.changed(2**60)


async def test_earlier_names_still_work(settings):
    assert exo_rs.Piece is exo_rs.Token
    machines = {"studio": 96, "laptop": 24}
    synthetic = exo_rs.State.synthetic(machines, link="rdma")
    assert exo_rs.State.made_up(machines, link="rdma") == synthetic != exo_rs.State()
    async with await exo_rs.Node.start(**settings) as node:
        for preview in (node.placement, node.preview_placement):
            assignments = (await preview("smollm2-135m"))["MlxRingInstance"]["shardAssignments"]
            assert (assignments["modelId"], list(assignments["nodeToRunner"])) == (MODEL, [node.id])


async def test_a_call_can_be_cancelled_and_logs_reach_python(settings, caplog):
    async with await exo_rs.Node.start(**settings) as node:
        caplog.set_level(logging.INFO, "exo_rs")
        await node.place("smollm2-135m")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.create_task(node.changed(2**60)), 0.05)
    wait_for(lambda: "is placed" in caplog.text, "a line of the log")


def run_python(program, settings):
    result = subprocess.run(
        [sys.executable, "-c", f"import asyncio, os, exo_rs\nsettings = {settings!r}\n{program}"],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_interpreter_exits_cleanly_with_calls_in_flight(settings):
    program = """
async def main():
    global node, calls
    node = await exo_rs.Node.start(**settings)
    calls = [asyncio.create_task(node.models()) for _ in range(50)]
    await asyncio.sleep(0)
    print("done")
asyncio.run(main())
"""
    assert run_python(program, settings) == "done\n"


def test_forking_is_safe_before_the_first_call_and_refused_after_it(settings):
    program = """
def in_child():
    if os.fork() == 0:
        try:
            print(type(asyncio.run(exo_rs.Node.start(**settings))).__name__, flush=True)
        except exo_rs.UnavailableError:
            print("refused", flush=True)
        os._exit(0)
    os.wait()

import warnings
warnings.simplefilter("ignore")
in_child()
asyncio.run(exo_rs.Node.start(**settings))
in_child()
"""
    assert run_python(program, settings) == "Node\nrefused\n"


def test_every_public_name_belongs_to_the_package_and_is_documented():
    members = [getattr(exo_rs, name) for name in exo_rs._native.__all__]
    assert all(member.__doc__ for member in members)
    assert {member.__module__ for member in members if isinstance(member, type)} == {"exo_rs"}
