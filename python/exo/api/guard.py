"""Decides who may use the API: by host name, by web origin, and by key.

This is plain ASGI, and leaves `send` alone unless a reply needs CORS headers.
"""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exo.api.errors import ApiError, error_response

#: Public DNS holds no names under these, so a stranger cannot point one at this machine.
PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
#: These say nothing about the cluster, and probes cannot always send a key.
OPEN_PATHS = frozenset({"/", "/health"})
#: The dashboard's own files, which must load before it can ask for the key.
OPEN_FOLDER = "/assets/"
#: A browser cannot add a header to these, so it is asked for the key as a password. No other path
#: takes that form, since a browser repeats it unasked.
DOCUMENTATION_PATHS = frozenset({"/docs", "/redoc", "/openapi.json"})
PREFLIGHT_LIFETIME_SECONDS = 600


def _host_name(url: str) -> str | None:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_open(path: str) -> bool:
    return path in OPEN_PATHS or (path.startswith(OPEN_FOLDER) and ".." not in path.split("/"))


def _password(basic_token: str) -> str:
    try:
        return base64.b64decode(basic_token).decode("latin-1").partition(":")[2]
    except ValueError:
        return ""


class Guard:
    def __init__(
        self, app: ASGIApp, *, api_host: str, api_key: str | None, origins: Sequence[str]
    ) -> None:
        self._app = app
        self._key = api_key.encode(errors="surrogateescape") if api_key else None
        self._origins = frozenset(origins)
        own_names = {socket.gethostname().lower(), api_host.lower()}
        self._names = own_names | {_host_name(origin) for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        app = self._app
        try:
            self._check_host(headers.get("host", ""))
            if origin := self._foreign_origin(headers):
                send = _with_cors(send, origin)
            if origin and scope["method"] == "OPTIONS":
                app = _preflight(headers)
            elif not _is_open(scope["path"]):
                self._check_key(headers, or_password=scope["path"] in DOCUMENTATION_PATHS)
        except ApiError as refusal:
            app = error_response(scope["path"], refusal)
        await app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """In DNS rebinding, a web page reaches us as its own origin, under its own public name."""
        name = _host_name(f"//{host}")
        if name is None or not (
            "." not in name
            or name in self._names
            or name.endswith(PRIVATE_SUFFIXES)
            or _is_address(name)
        ):
            remedy = f"use the node's address, or start it with --allow-origin http://{host}"
            raise ApiError(403, f"the host name {host!r} is not allowed; {remedy}")

    def _foreign_origin(self, headers: Headers) -> str | None:
        """The origin of an allowed page that is not one of our own."""
        origin = headers.get("origin")
        if origin is None or origin.partition("://")[2] == headers.get("host"):
            return None
        if origin.lower() in self._origins or "*" in self._origins:
            return origin
        remedy = f"start the node with --allow-origin {origin}"
        raise ApiError(403, f"pages from the origin {origin!r} are not allowed; {remedy}")

    def _check_key(self, headers: Headers, *, or_password: bool) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            _password(token) if or_password and scheme.lower() == "basic" else "",
            headers.get("x-api-key", ""),
        ]
        if not any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in offered):
            fault = "the API key is wrong" if any(offered) else "this node needs an API key"
            message = f"{fault}; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            challenge = 'Basic realm="exo", charset="UTF-8"' if or_password else "Bearer"
            raise ApiError(401, message, headers={"WWW-Authenticate": challenge})


def _preflight(headers: Headers) -> Response:
    granted = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, DELETE",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_LIFETIME_SECONDS),
    }
    return Response(headers=granted)


def _with_cors(send: Send, origin: str) -> Send:
    added = [(b"access-control-allow-origin", origin.encode("latin-1")), (b"vary", b"Origin")]

    async def send_with_cors(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *added]}
        await send(message)

    return send_with_cors
