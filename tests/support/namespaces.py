"""Network namespaces on a cable or a switch, for a test to break. The host's is untouched."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

CABLE = "cable"
CLONE_NEWNET = 0x40000000
#: The number of a gateway that does not exist, and of the routing table that leads to it.
NOWHERE = 99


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

    @contextmanager
    def dropping(self, *selectors: str) -> Iterator[None]:
        """Silently loses outgoing packets that match an `ip rule` selector, as a firewall would.
        For a host of `lan`."""
        rules = [
            f"{family} rule {{}} {selector} table {NOWHERE}"
            for selector in selectors
            for family, other_separator in (("-4", ":"), ("-6", "."))
            if other_separator not in selector
        ]
        for rule in rules:
            self.ip(rule.format("add"))
        yield
        for rule in rules:
            self.ip(rule.format("delete"))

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


def ipv4(number: int) -> str:
    return f"192.0.2.{number}"


def ipv6(number: int) -> str:
    return f"2001:db8::{number}"


def add_ipv4(host: Namespace, number: int) -> None:
    host.ip(f"address add {ipv4(number)}/24 dev {CABLE}")
    _add_dead_end(host, ipv4(NOWHERE))


def _add_dead_end(host: Namespace, gateway: str) -> None:
    host.ip(f"neighbour replace {gateway} lladdr 02:00:00:00:00:99 dev {CABLE} nud permanent")
    host.ip(f"route replace default via {gateway} dev {CABLE} table {NOWHERE}")


@contextmanager
def lan(count: int) -> Iterator[list[Namespace]]:
    """Hosts on one switch, numbered from 1. They have IPv6 addresses, and `add_ipv4` gives more."""
    switch, *hosts = everything = [Namespace() for _ in range(count + 1)]
    try:
        switch.ip("link add switch up type bridge mcast_snooping 0")
        for number, host in enumerate(hosts, 1):
            switch.ip(f"link add port{number} type veth peer name {CABLE} netns {host.holder.pid}")
            switch.ip(f"link set port{number} master switch up")
            # An address of the kernel's choosing would be unusable for its first two seconds.
            host.ip(f"link set {CABLE} addrgenmode none")
            host.ip(f"link set {CABLE} up")
            for address in (f"fe80::{number}", ipv6(number)):
                host.ip(f"address add {address}/64 dev {CABLE} nodad")
            _add_dead_end(host, ipv6(NOWHERE))
        yield hosts
    finally:
        for namespace in everything:
            namespace.holder.communicate()
