"""Two network namespaces joined by a cable that a test can pull. The host's is untouched."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager

import httpx

CABLE = "cable"
CLONE_NEWNET = 0x40000000


def are_available():
    probe = ["unshare", "--net", "ip", "link", "add", "type", "veth"]
    try:
        return sys.platform == "linux" and not subprocess.call(probe, stderr=subprocess.DEVNULL)
    except FileNotFoundError:
        return False


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespace:
    """Lasts as long as its holder, which exits when this process does."""

    def __init__(self):
        self.holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.holder.stdout.readline()
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """Sockets and processes that this thread makes meanwhile belong to the namespace."""
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/proc/{self.holder.pid}/ns/net") as inside,
        ):
            _enter(inside)
            try:
                yield
            finally:
                _enter(home)

    def ip(self, words):
        with self.entered():
            subprocess.run(["ip", *words.split()], check=True)

    def start(self, node):
        """Starts a prepared node in here, and lets its HTTP client reach it."""
        namespace = self

        class Transport(httpx.HTTPTransport):
            def handle_request(self, request):
                with namespace.entered():
                    return super().handle_request(request)

        node.http.close()
        node.http = httpx.Client(
            base_url=node.url, timeout=node.http.timeout, transport=Transport(), trust_env=False
        )
        node.flags += ["--interface", CABLE]
        with self.entered():
            node.start(wait=False)
        return node.wait_until_up()


@contextmanager
def cabled_pair():
    left, right = Namespace(), Namespace()
    try:
        left.ip(f"link add {CABLE} type veth peer name {CABLE} netns {right.holder.pid}")
        for number, side in enumerate((left, right), 1):
            side.ip(f"address add 192.0.2.{number}/24 dev {CABLE}")
            side.ip(f"link set {CABLE} up")
        yield left, right
    finally:
        for side in (left, right):
            side.holder.communicate()
