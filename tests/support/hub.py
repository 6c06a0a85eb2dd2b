"""A stand-in for the Hugging Face Hub that serves folders."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REVISION = "5" * 40
CHUNK_BYTES = 1 << 20


@cache
def _entry(path, name):
    size = path.stat().st_size
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            lfs = {"oid": hashlib.file_digest(file, "sha256").hexdigest(), "size": size}
            return {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs}
        oid = hashlib.sha1(b"blob %d\0%s" % (size, file.read())).hexdigest()
    return {"type": "file", "path": name, "size": size, "oid": oid}


def _listing(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [_entry(path, str(path.relative_to(folder))) for path in files]


class History:
    """A repository with a folder for each commit."""

    def __init__(self):
        self.commits, self.refs = {}, {}

    def push(self, folder, *refs):
        """Moves `main` and `refs` to a new commit, and returns that."""
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[commit] = folder
        self.refs |= dict.fromkeys(["main", *refs], commit)
        return commit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        self.commit = REVISION
        hub.requests.append((self.command, path))
        if path == "/api/models":
            query = parse_qs(url.query).get("search", [""])[0].lower()
            return self._json([{"id": name} for name in hub.models if query in name.lower()])
        found = re.fullmatch(r"(?:/api/models)?/(.+?)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not found or found[1] not in hub.models:
            return self._json({"error": "Repository not found"}, 404)
        folder = hub.models[found[1]]
        if isinstance(folder, History):
            self.commit = folder.refs.get(found[3], found[3])
            if not (folder := folder.commits.get(self.commit)):
                return self._json({"error": "Revision not found"}, 404)
        if found[2] == "revision":
            return self._json({"id": found[1], "sha": self.commit})
        if found[2] == "tree":
            return self._json(_listing(folder))
        if not (folder / found[4]).is_file():
            return self._json({"error": "Entry not found"}, 404)
        with suppress(ConnectionError):
            self._file(folder / found[4])

    do_HEAD = do_GET

    def _headers(self, status, length, extra=()):
        self.send_response(status)
        for name, value in [("Content-Length", length), ("X-Repo-Commit", self.commit), *extra]:
            self.send_header(name, str(value))
        self.end_headers()

    def _json(self, value, status=200):
        body = json.dumps(value).encode()
        self._headers(status, len(body), [("Content-Type", "application/json")])
        if self.command == "GET":
            self.wfile.write(body)

    def _file(self, path):
        size = path.stat().st_size
        start, end = 0, size
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            self._headers(206, end - start, [("Content-Range", f"bytes {start}-{end - 1}/{size}")])
        else:
            self._headers(200, size)
        with path.open("rb") as file:
            file.seek(start)
            while self.command == "GET" and start < end:
                if start >= self.server.hold_at:
                    self.server.released.wait()
                chunk = file.read(min(CHUNK_BYTES, end - start))
                self.wfile.write(chunk)
                start += len(chunk)
                self.server.sent.append((path.name, len(chunk)))


class MockHub(ThreadingHTTPServer):
    """`models` maps ids to folders, or to a `History`. A file stalls at byte `hold_at` until
    `released` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.requests = []
        self.sent = []
        self.hold_at = float("inf")
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def bytes_sent(self, name):
        return sum(count for file, count in self.sent if file == name)

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()
