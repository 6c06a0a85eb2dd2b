"""A client that is slow, silent or endless loses its connection, and keeps nobody else out."""

import json
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from exo.api.connection import MAX_CHUNKS, MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED_REQUESTS
from support import scripted as script
from support.models import MODEL, QUESTION
from support.nodes import Cluster
from support.raw import (
    CHAT,
    HEALTH,
    answer_on,
    chunk,
    connect,
    head,
    node_with,
    scripted_body,
    was_dropped,
)
from support.waiting import wait_for

GOOD = json.dumps({"model": MODEL, "messages": QUESTION}).encode()
#: More bytes than the sockets hold, in more events than any queue between here and the runner.
FLOOD_TOKENS, FLOOD_TEXT = 20_000, "x" * 500


def flood(stream, tokens=FLOOD_TOKENS):
    text = FLOOD_TEXT * (FLOOD_TOKENS // tokens)
    events = [script.STARTED, *[script.token(text)] * tokens, script.finished("length")]
    body = scripted_body(*events, stream=stream)
    return head(len(body)), body


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, models_root):
    command = node_with(
        "connection.HEAD_DEADLINE_SECONDS = connection.SEND_DEADLINE_SECONDS = 1",
        "connection.DISCARD_DEADLINE_SECONDS = body.BODY_LAG_SECONDS = 1",
    )
    with closing(Cluster(tmp_path_factory.mktemp("impatient"))) as cluster:
        node = cluster.prepare(models=models_root).start(command=command)
        node.place()
        yield node
        assert "Traceback" not in node.output()


def test_a_connection_that_sends_nothing_is_closed(impatient):
    with connect(impatient) as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("answered", "begun", "drip"),
    [
        (b"", b"GET /health HTTP/1.1\r\nX-Slow: ", b"x"),
        (HEALTH, b"GET /health HTTP/1.1\r\nX-Slow: ", b"x"),
        (HEALTH, b"", b"\r\n"),
        (head(10**9), b"", b"x"),
        (head(10**6, "/nowhere"), b"", b"x"),
    ],
    ids=["head", "second head", "blank lines", "refused body", "unwanted body"],
)
def test_a_trickle_does_not_keep_a_connection(impatient, answered, begun, drip):
    with connect(impatient, answered) as connection:
        if answered:
            answer_on(connection)
        connection.sendall(begun)
        wait_for(lambda: was_dropped(connection, drip), "the node to drop the client")


def test_the_deadline_on_heads_spares_idle_connections_and_long_replies(impatient):
    slow = scripted_body(script.STARTED, script.pause(2), script.finished())
    with connect(impatient, HEALTH) as idle, connect(impatient, head(1, "/nowhere")) as early:
        assert (answer_on(idle)[0], answer_on(early)[0]) == (200, 404)
        early.sendall(b"x")
        # The start of a pipelined request must not time the reply out either.
        with connect(impatient, head(len(slow)), slow, b"GET /hea") as waiting:
            assert answer_on(waiting)[0] == 200
        for connection in (idle, early):
            connection.sendall(HEALTH)
            assert answer_on(connection)[0] == 200


@pytest.mark.parametrize(
    "sent", [head(2) + b"{", head(None) + chunk(b"{")], ids=["sized", "chunked"]
)
def test_a_body_that_stops_is_a_408(impatient, sent):
    with connect(impatient, sent) as connection:
        status, body = answer_on(connection)
    assert status == 408 and "too slowly" in json.loads(body)["error"]["message"]


def test_a_large_body_cannot_trickle_through_its_whole_deadline(impatient):
    with connect(impatient, head(30_000_000)) as connection:
        wait_for(lambda: was_dropped(connection, b" "), "the node to drop the client")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped(impatient, stream):
    with connect(impatient, *flood(stream, tokens=20)) as connection:
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        wait_for(lambda: was_dropped(connection), "the node to drop the client")


def test_a_client_that_stops_reading_holds_up_nobody(scripted):
    with connect(scripted, *flood(stream=True)) as stalled:
        assert stalled.recv(1, socket.MSG_PEEK)
        # The scripted runner takes one request at a time, so it has got rid of the whole flood.
        assert "France" in scripted.reply(QUESTION)
        wait_for(lambda: not scripted.get("/state/tasks"), "the unread reply to free its runner")
        status, body = answer_on(stalled)
    assert (status, body.count(FLOOD_TEXT.encode())) == (200, FLOOD_TOKENS)
    assert body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("spare", "status"), [(200, 200), (0, 400)])
def test_the_limit_on_headers(scripted, spare, status):
    padding = f"X-Padding: {'x' * (MAX_HEAD_BYTES - spare)}\r\n"
    with connect(scripted, head(len(GOOD), extra=padding) + GOOD) as connection:
        assert answer_on(connection)[0] == status


ENDLESS = {
    "headers": (head(0, extra="a: b\r\n" * MAX_HEADERS), MAX_HEADERS),
    "trailers": (head(None) + b"0\r\n" + b"a: b\r\n" * MAX_HEADERS, MAX_HEADERS),
    "a trailer": (head(None) + b"0\r\na: " + b"b" * 2 * MAX_HEAD_BYTES, MAX_HEAD_BYTES),
    "an extension": (head(None) + b"1;" + b"a" * 2 * MAX_HEAD_BYTES, MAX_HEAD_BYTES),
    "chunks": (head(None) + chunk(b" ") * (MAX_CHUNKS + 1), MAX_CHUNKS),
    "requests": (HEALTH * (MAX_PIPELINED_REQUESTS + 2), MAX_PIPELINED_REQUESTS),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_what_could_go_on_for_ever_has_a_limit(scripted, name):
    sent, limit = ENDLESS[name]
    with connect(scripted) as connection:
        with suppress(ConnectionError):
            connection.sendall(sent)
        status, body = answer_on(connection)
    assert status == 400 and str(limit) in body.decode()


def test_pipelined_requests_are_answered(scripted):
    last = HEALTH.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    with connect(scripted, HEALTH * MAX_PIPELINED_REQUESTS + last) as connection:
        answers = connection.makefile("rb").read()
    assert answers.count(b"200 OK") == MAX_PIPELINED_REQUESTS + 1


def test_a_node_with_256_descriptors_stays_open_to_others(cluster, models_root):
    command = node_with("resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    node = cluster.prepare(models=models_root).start(command=command)
    with ExitStack() as stack:
        # This process may have only 256 as well, so each kind fills the node's 64 places in turn.
        for sent in (b"", b"GET /", head(2) + b"{"):
            crowd = [stack.enter_context(connect(node, sent)) for _ in range(70)]
            with connect(node, head(len(GOOD)), GOOD) as newcomer:
                assert answer_on(newcomer)[0] == 200
            with suppress(ConnectionError):
                assert crowd[0].recv(1) == b""
            stack.close()

        unending = scripted_body(script.STARTED, stream=True, n=16)
        statuses = []
        for _ in range(60):
            connection = stack.enter_context(connect(node, head(len(unending)), unending))
            statuses.append(int(connection.recv(12, socket.MSG_WAITALL)[-3:]))
        assert statuses == [200] * 56 + [429] * 4
        with connect(node, HEALTH) as connection:
            assert answer_on(connection)[0] == 200
        with connect(node, head(len(GOOD), CHAT), GOOD) as connection:
            assert "56 requests" in json.loads(answer_on(connection)[1])["error"]["message"]
    assert "Traceback" not in node.output() and "open files" not in node.output()
