"""A small HTTP client for the local node. It never goes through a proxy."""

import json
import socket
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from exo.cli import CliError

#: Streams carry a keep-alive well within this.
SILENCE_DEADLINE_SECONDS = 120
CONNECT_DEADLINE_SECONDS = 5


class ApiFailure(CliError):
    def __init__(self, body: Any, status: int | None = None) -> None:
        error = body.get("error", body) if isinstance(body, dict) else body
        super().__init__(error.get("message", error) if isinstance(error, dict) else error)
        self.status = status


class Client:
    def __init__(self, arguments: Namespace) -> None:
        host = arguments.api_host
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._port: int = arguments.api_port
        key = arguments.api_key
        self._headers = {"Authorization": f"Bearer {key}".encode()} if key else {}

    def is_up(self) -> bool:
        try:
            socket.create_connection((self._host, self._port), CONNECT_DEADLINE_SECONDS).close()
        except OSError:
            return False
        return True

    @contextmanager
    def _open(
        self, method: str, path: str, body: object, deadline: float | None
    ) -> Iterator[HTTPResponse]:
        where = f"{self._host}, port {self._port}"
        payload = None if body is None else json.dumps(body).encode()
        try:
            with closing(HTTPConnection(self._host, self._port, deadline)) as connection:
                connection.request(method, path, payload, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise ApiFailure(json.load(response), response.status)
                    yield response
        except ConnectionRefusedError:
            raise CliError(f"no node is running at {where}; start one with `exo`") from None
        except ValueError:
            raise CliError(f"the server at {where} is not exo; see --api-port") from None
        except (OSError, HTTPException) as cause:
            raise CliError(f"lost the node at {where}: {cause}") from None

    def call(self, method: str, path: str, body: object = None, *, patient: bool = False) -> Any:
        """A `patient` call is for a reply that is silent until it is complete."""
        deadline = None if patient else SILENCE_DEADLINE_SECONDS
        with self._open(method, path, body, deadline) as response:
            return json.load(response)

    def stream(self, path: str, body: object) -> Iterator[Any]:
        """The objects of a server-sent or line-delimited stream. An error among them is raised."""
        with self._open("POST", path, body, SILENCE_DEADLINE_SECONDS) as response:
            while chunk := response.readline():
                text = chunk.removeprefix(b"data: ")
                if text.startswith(b"{"):
                    if "error" in (item := json.loads(text)):
                        raise ApiFailure(item)
                    yield item
