"""Serves the dashboard's files, at the paths that no route has, and its page about the API."""

import os
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exo.api.versioned_page import VERSION_QUERY, versioned_page

BUNDLED = Path(__file__).parent.parent / "dashboard"
#: The page may load and call nothing but this node, and cannot turn a string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
#: A browser asks each time, so that an upgrade never mixes old files with new.
HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
BUNDLED_HEADERS = HEADERS | {"Content-Security-Policy": POLICY}
#: Except for a file whose address changes with its contents.
KEEP = {"Cache-Control": "max-age=31536000, immutable"}


def _front_page() -> HTMLResponse:
    page, script = versioned_page(BUNDLED)
    policy = POLICY.replace("script-src 'self'", f"script-src 'self' '{script}'")
    return HTMLResponse(page, headers=HEADERS | {"Content-Security-Policy": policy})


class Site:
    def __init__(self, folder: Path, headers: dict[str, str], otherwise: ASGIApp) -> None:
        # A missing folder is a 404, and no reason to keep the API from starting.
        self._files = StaticFiles(directory=folder, html=True, check_dir=False)
        self._folder = folder
        self._headers = headers
        self._otherwise = otherwise

    @classmethod
    def from_environment(cls, *, otherwise: ASGIApp) -> "Site":
        if own := os.environ.get("EXO_DASHBOARD_DIR"):
            return cls(Path.home() / own, HEADERS, otherwise)
        return cls(BUNDLED, BUNDLED_HEADERS, otherwise)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "HEAD") or not self._folder.is_dir():
            return await self._otherwise(scope, receive, send)
        headers = self._headers
        if self._folder == BUNDLED:
            if scope["path"] == "/":
                return await (await run_in_threadpool(_front_page))(scope, receive, send)
            if scope["query_string"].startswith(VERSION_QUERY.encode()):
                headers = headers | KEEP

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        await self._files(scope, receive, send_with_headers)


def add_documentation(app: Starlette) -> None:
    async def page(_: Request) -> FileResponse:
        return FileResponse(BUNDLED / "docs.html", headers=BUNDLED_HEADERS)

    for path in ("/docs", "/redoc"):
        app.add_route(path, page, include_in_schema=False)
    # The page's files have a path of their own, which EXO_DASHBOARD_DIR does not replace.
    app.mount("/assets/bundled", Site(BUNDLED / "assets", BUNDLED_HEADERS, app.router.not_found))
