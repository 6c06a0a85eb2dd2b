"""HTTP on bare sockets, for what no client would send or wait for."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPResponse

from support import scripted
from support.models import MODEL
from support.nodes import Node
from support.waiting import DEADLINE_SECONDS

CHAT = "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def head(length: int | None, path: str = CHAT, extra: str = "") -> bytes:
    """Without a length, the body is chunked."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n{extra}\r\n".encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def connect(node: Node, *sent: bytes) -> Iterator[socket.socket]:
    """A connection that has sent these bytes, and reads only when the caller does."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(DEADLINE_SECONDS)
        connection.connect(("127.0.0.1", node.api_port))
        for data in sent:
            connection.sendall(data)
        yield connection


def answer_on(connection: socket.socket) -> tuple[int, bytes]:
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def was_dropped(connection: socket.socket, probe: bytes = b"\r\n") -> bool:
    """A closed socket shows only when something is sent to it."""
    try:
        connection.send(probe)
    except ConnectionError:
        return True
    return False


def scripted_body(*events: object, **fields: object) -> bytes:
    return json.dumps({"model": MODEL, "messages": scripted.script(*events)} | fields).encode()


def node_with(*statements: str) -> list[str]:
    """The command for a scripted node that first runs these, to shorten its deadlines."""
    imports = "import resource, runpy; from exo.api import body, connection, server"
    run = f"runpy.run_path({scripted.__file__!r}, run_name='__main__')"
    return [scripted.COMMAND[0], "-c", "\n".join([imports, *statements, run]), "node"]
