"""A small HTTP client for the local node. It never goes through a proxy."""

import json
import socket
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from exo.cli.error import CliError

#: Streams carry a keep-alive well within this.
SILENCE_DEADLINE_SECONDS = 120
CONNECT_DEADLINE_SECONDS = 5


class ApiFailure(CliError):
    def __init__(self, body: Any, status: int | None = None) -> None:
        error = body.get("error", body) if isinstance(body, dict) else body
        super().__init__(error.get("message", error) if isinstance(error, dict) else error)
        self.status = status
        self.code = error.get("code") if isinstance(error, dict) else None


class Client:
    def __init__(self, arguments: Namespace, deadline: float = SILENCE_DEADLINE_SECONDS) -> None:
        host = arguments.api_host
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._port: int = arguments.api_port
        self.where = f"{self._host}, port {self._port}"
        self._deadline = deadline
        key = arguments.api_key
        self._headers = {"Authorization": f"Bearer {key}".encode()} if key else {}

    def is_up(self) -> bool:
        try:
            socket.create_connection((self._host, self._port), CONNECT_DEADLINE_SECONDS).close()
        except (OSError, UnicodeError):
            return False
        return True

    def is_on_this_machine(self) -> bool:
        return self._host in ("127.0.0.1", "::1", "localhost")

    def not_exo(self) -> CliError:
        return CliError(f"the server at {self.where} is not exo; see --api-port")

    def _refusal(self, response: HTTPResponse) -> ApiFailure:
        if response.status != 401:
            return ApiFailure(json.load(response), response.status)
        fault = "the API key is wrong" if self._headers else "the node needs its API key"
        return ApiFailure(f"{fault}; set EXO_API_KEY, or pass --api-key", response.status)

    @contextmanager
    def _open(
        self, method: str, path: str, body: object, deadline: float | None
    ) -> Iterator[HTTPResponse]:
        where = self.where
        payload = None if body is None else json.dumps(body).encode()
        try:
            with closing(HTTPConnection(self._host, self._port, deadline)) as connection:
                connection.request(method, path, payload, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
        except ConnectionRefusedError:
            raise CliError(f"no node is running at {where}; start one with `exo`") from None
        except ValueError:
            raise self.not_exo() from None
        except TimeoutError:
            raise CliError(f"the server at {where} has not answered in {deadline} s") from None
        except (OSError, HTTPException) as cause:
            raise CliError(f"lost the node at {where}: {cause}") from None

    def call(self, method: str, path: str, body: object = None, *, patient: bool = False) -> Any:
        """A `patient` call is for a reply that is silent until it is complete."""
        deadline = None if patient else self._deadline
        with self._open(method, path, body, deadline) as response:
            return json.load(response)

    def stream(self, path: str, body: object, *, comment: str | None = None) -> Iterator[Any]:
        """The objects of a server-sent or line-delimited stream, with those in the comments of that
        name. An error among them is raised."""
        with self._open("POST", path, body, self._deadline) as response:
            while chunk := response.readline():
                text = chunk.removeprefix(b"data: ")
                if comment:
                    text = text.removeprefix(f": {comment} ".encode())
                if text.startswith(b"{"):
                    if "error" in (item := json.loads(text)):
                        raise ApiFailure(item)
                    yield item
