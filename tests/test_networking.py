import asyncio
import secrets
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from exo_rs import FromSwarm, NetworkingHandle, SessionHandle
from support.waiting import DEADLINE_SECONDS

DISCOVERY_PORT = 52413


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, DEADLINE_SECONDS)


async def until(read, wanted):
    """Polls a function, which may return an awaitable, until it gives `wanted`."""
    async with asyncio.timeout(DEADLINE_SECONDS):
        while True:
            value = read()
            if (await value if asyncio.iscoroutine(value) else value) == wanted:
                return
            await asyncio.sleep(0.01)


@pytest.fixture
def namespace():
    return f"test-{secrets.token_hex(8)}"


@pytest.fixture
def start(namespace):
    handles = []

    def start(identity):
        pair = SessionHandle.new(
            identity, namespace, free_port(), DISCOVERY_PORT, interfaces=["lo"]
        )
        handles.append(pair[1])
        return pair

    yield start
    for handle in handles:
        handle.close()


@pytest.fixture
async def pair(start):
    """Two connected handles that subscribe to "topic"."""
    handles = [start(identity)[1] for identity in "ab"]
    for handle, other in zip(handles, "ba", strict=True):
        assert await handle.gossipsub_subscribe("topic") is True
        event = await soon(handle.recv())
        assert (type(event), event.connected, event.node_id) == (FromSwarm.Connection, True, other)
    return handles


def test_events_are_constructible_matchable_and_read_only():
    match FromSwarm.Message("topic", b"\xff"), FromSwarm.Connection(True):
        case FromSwarm.Message(topic, data), FromSwarm.Connection(connected):
            assert (topic, data, connected) == ("topic", b"\xff", True)
        case _:
            pytest.fail("the patterns did not match")
    assert FromSwarm.Connection.__match_args__ == ("connected",)
    assert isinstance(FromSwarm.Connection(connected=False), FromSwarm)
    with pytest.raises(AttributeError):
        FromSwarm.Message(topic="topic", data=b"").topic = "other"


@pytest.mark.parametrize("new", [NetworkingHandle.new, SessionHandle.new])
def test_bad_arguments_raise(new, namespace):
    def attempt(identity="1", port=None, discovery=DISCOVERY_PORT, interface="lo"):
        port = free_port() if port is None else port
        return new(identity, namespace, port, discovery, interfaces=[interface])

    for identity in ("", "0a", "ABC", "xyz", "é", "1" * 33):
        with pytest.raises(ValueError, match="identity"):
            attempt(identity)
    for arguments in ({"port": 0}, {"discovery": 0}, {"interface": "nope0"}):
        with pytest.raises(ValueError, match=r"port|nope0"):
            attempt(**arguments)
    for port in (-1, 65536):
        with pytest.raises(OverflowError):
            attempt(port=port)

    port = free_port()
    holder = attempt("f" * 32, port)
    with pytest.raises(RuntimeError, match=f"port {port} is already in use"):
        attempt(port=port)
    del holder
    attempt(port=port)


async def test_messages_reach_remote_subscribers_only(pair):
    a, b = pair
    assert await a.gossipsub_subscribe("topic") is False
    assert await a.gossipsub_unsubscribe("never") is False
    for handle, topic in [(a, "only a"), (b, "only b"), (a, "été/*"), (b, "été/*")]:
        await handle.gossipsub_subscribe(topic)
    for topic in ("only a", "only b", "été/*"):
        assert await a.gossipsub_publish(topic, b"\x00\xff") is None
    message = await soon(b.recv())
    assert (message.topic, message.data) == ("été/*", b"\x00\xff")

    assert await a.gossipsub_unsubscribe("été/*") is True
    await b.gossipsub_publish("été/*", b"unwanted")
    await b.gossipsub_publish("topic", b"reply")
    assert (await soon(a.recv())).data == b"reply"
    with pytest.raises(RuntimeError, match="limit"):
        await a.gossipsub_publish("topic", bytes(65 << 20))


async def test_nothing_is_lost_to_a_late_or_cancelled_reader(pair):
    a, b = pair
    sent = [str(number).encode() for number in range(3000)]

    async def publish(messages):
        for data in messages:
            await a.gossipsub_publish("topic", data)

    await publish(sent[:2000])
    publishing, received = asyncio.create_task(publish(sent[2000:])), []
    async with asyncio.timeout(DEADLINE_SECONDS):
        while len(received) < len(sent):
            receiving = asyncio.create_task(b.recv())
            await asyncio.sleep(0.0002 if len(received) >= 2000 else 0)
            receiving.cancel()
            with suppress(asyncio.CancelledError):
                received.append((await receiving).data)
            await asyncio.sleep(0)
    await publishing
    assert received == sent


async def test_one_recv_at_a_time_until_the_handle_closes(pair):
    a, b = pair
    waiting = asyncio.create_task(a.recv())
    await asyncio.sleep(0)
    with pytest.raises(RuntimeError, match="already"):
        await a.recv()
    a.close()
    calls = [
        a.gossipsub_subscribe("t"),
        a.gossipsub_unsubscribe("t"),
        a.gossipsub_publish("t", b""),
    ]
    for call in (waiting, a.recv(), *calls):
        with pytest.raises(ConnectionError):
            await soon(call)
    event = await soon(b.recv())
    assert (event.connected, event.node_id) == (False, "a")


LAST_WORDS = """
import asyncio, sys, exo_rs
handle = exo_rs.NetworkingHandle.new("c", sys.argv[1], *map(int, sys.argv[2:]), interfaces=["lo"])
async def main():
    await handle.gossipsub_subscribe("topic")
    await handle.recv()
    await handle.gossipsub_publish("topic", b"goodbye")
    global pending
    pending = asyncio.create_task(handle.recv())
    await asyncio.sleep(0)
asyncio.run(main())
"""


async def test_a_process_exits_cleanly_and_its_last_message_arrives(start, namespace):
    _, handle = start("a")
    await handle.gossipsub_subscribe("topic")
    command = [sys.executable, "-c", LAST_WORDS, namespace, str(free_port()), str(DISCOVERY_PORT)]
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("refused node") for line in done.stderr.splitlines()), done.stderr
    joined, message, left = [await soon(handle.recv()) for _ in range(3)]
    assert (joined.connected, message.data, left.connected) == (True, b"goodbye", False)


async def test_subscribers_get_retained_values_and_then_updates(start):
    a, _ = start("a")
    publisher, replaced, gone = (a.last_value_publisher(f"x/{name}") for name in ("k", "k", "gone"))
    await replaced.put("old")
    assert await publisher.put("new") is None
    await gone.put("withdrawn")
    del replaced, gone
    b, handle = start("b")
    subscribers = [session.last_value_subscriber("x/**") for session in (a, b)]
    for value in ("new", "newer"):
        for subscriber in subscribers:
            assert await soon(subscriber.recv()) == ("x/k", value)
        await publisher.put("newer")
    handle.close()
    while (item := await soon(subscribers[1].recv())) is not None:
        assert item == ("x/k", "newer")
    for declare in (a.last_value_publisher, a.last_value_subscriber, a.last_value_aggregator):
        with pytest.raises(ConnectionError, match="not a valid key"):
            declare("a//b")


async def test_an_aggregator_shows_the_nodes_that_are_up(start):
    (a, _), (b, handle) = start("a"), start("b")
    aggregator = a.last_value_aggregator("metrics")
    keys = [(a, "a/load"), (b, "b/load"), (a, "c/load"), (b, "b/too/deep")]
    publishers = [session.last_value_publisher(f"metrics/{key}") for session, key in keys]
    for number, publisher in enumerate(publishers):
        await publisher.put(str(number))
    await until(aggregator.dump, {"a/load": "0", "b/load": "1"})
    handle.close()
    await until(aggregator.dump, {"a/load": "0"})


async def test_storage_is_copied_to_every_node(start):
    first, handle = start("a")
    a = first.storage_interface()
    for key in ("cards/one", "cards/two", "cards/deep/three", "links/four"):
        assert await a.put(key, key.upper()) is None
    b = start("b")[0].storage_interface()
    await until(lambda: b.get("links/four"), "LINKS/FOUR")
    assert await b.delete("cards/two") is None
    assert await a.get("cards/two") is None
    handle.close()

    assert await b.dump("cards/") == {"one": "CARDS/ONE", "deep/three": "CARDS/DEEP/THREE"}
    assert await b.dump("li") == {"nks/four": "LINKS/FOUR"}
    getter = b.get_many("cards/*")
    assert [await getter.recv() for _ in range(3)] == [("cards/one", "CARDS/ONE"), None, None]
    for call in (b.get, b.delete, lambda key: b.put(key, "")):
        with pytest.raises(ValueError, match="only supports fixed keys"):
            call("cards/*")
    with pytest.raises(ConnectionError):
        await a.put("key", "value")


async def test_each_namespace_has_its_own_storage(start, namespace):
    ours = start("a")[0].storage_interface()
    other, _ = SessionHandle.new(
        "b", f"{namespace}-other", free_port(), DISCOVERY_PORT, interfaces=["lo"]
    )
    await ours.put("key", "value")
    assert await other.storage_interface().dump("") == {}
