"""Runs a node and its API: as `exo` itself, or in the background of a subcommand."""

import asyncio
import errno
import gc
import importlib
import logging
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from threading import Thread

import uvloop

import exo_rs
from exo.cli import log, nvidia
from exo.cli.daemon import detach
from exo.cli.error import CliError
from exo.cli.flags import NODE_SETTINGS
from exo_rs import ExoError, Node, Pidfile, PidfileError, _native

LISTEN_BACKLOG = 2048
CONNECT_SECONDS = 1

logger = logging.getLogger("exo")


def _lock_home(remedy: str) -> Pidfile:
    path, _ = _native._files()
    try:
        return Pidfile(path, 0o600)
    except PidfileError as cause:
        raise CliError(f"cannot use the home folder {path.parent}: {cause}; {remedy}") from None


def _answers(host: str, port: int) -> bool:
    """macOS lets one address be bound while another program holds all of them, and the reverse."""
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if address not in ("127.0.0.1", "::1", "localhost"):
        return False
    with suppress(OSError), socket.create_connection((address, port), CONNECT_SECONDS):
        return True
    return False


def listen(host: str, port: int) -> socket.socket:
    in_use = CliError(f"port {port} is already in use; choose another with --api-port")
    if _answers(host, port):
        raise in_use
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as cause:
        if isinstance(cause, OSError) and cause.errno == errno.EADDRINUSE:
            raise in_use from None
        raise CliError(f"cannot serve the API on {host}, port {port}: {cause}") from None


def _banner(node: Node, arguments: Namespace) -> list[str]:
    settings, host = node.settings, arguments.api_host
    is_shared = host in ("0.0.0.0", "::")
    # A browser cannot open the address that stands for all of them.
    host = "127.0.0.1" if is_shared else f"[{host}]" if ":" in host else host
    url = f"http://{host}:{arguments.api_port}"
    clients = "needs the API key" if arguments.api_key else "no API key"
    clients += "; open to the network" if is_shared else ""
    joining = (
        "nodes need the cluster key, and links are encrypted"
        if settings["cluster_key"]
        else "any node on this network can join, unless you set --cluster-key"
    )
    return [
        f"exo {exo_rs.__version__}, node {node.id}",
        f"  Name       {node.cluster()['names'][node.id]}",
        f"  Dashboard  {'off' if arguments.no_api else url}",
        f"  API        {'off' if arguments.no_api else f'{url}/v1 ({clients})'}",
        f"  Cluster    {settings['namespace']!r}: {joining}",
        f"  Back end   {', '.join(settings['backends']) or 'none'}",
        f"  Log        {_native._files()[1] / 'exo.log'}",
    ]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports make many objects and no garbage, so collecting during them only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


async def _run(
    arguments: Namespace,
    listener: socket.socket | None,
    stop: asyncio.Event,
    started: Callable[[Node], None],
    is_visitor: bool = False,
) -> None:
    settings = {name: getattr(arguments, name) for name in NODE_SETTINGS}
    starting = asyncio.create_task(Node.start(**settings, _visitor=is_visitor))
    await asyncio.sleep(0)
    if listener is not None:
        # The node starts on its own threads meanwhile.
        with _collector_paused():
            api = importlib.import_module("exo.api.app")
            server = importlib.import_module("exo.api.server")
    async with await starting as node, asyncio.TaskGroup() as tasks:
        if listener is not None:
            app = api.create_app(
                node,
                api_host=arguments.api_host,
                api_key=arguments.api_key,
                origins=arguments.allow_origin,
            )
            tasks.create_task(server.serve(app, listener, stop))
        started(node)
        logger.info("%s has started, as node %.8s", node.cluster()["names"][node.id], node.id)
        await stop.wait()
        logger.info("stopping")
        # This ends the replies in flight, for which the server is waiting.
        await node.shutdown()


def _prepare(
    arguments: Namespace, cleanup: ExitStack, if_locked: str
) -> tuple[Pidfile, socket.socket | None]:
    """Claims the home folder and the API's port, before any slow work."""
    pidfile = _lock_home(if_locked)
    cleanup.callback(pidfile.close)
    if arguments.no_api:
        return pidfile, None
    return pidfile, cleanup.enter_context(listen(arguments.api_host, arguments.api_port))


def _begin(arguments: Namespace, pidfile: Pidfile, *, is_brief: bool) -> list[str]:
    """Starts the log, and returns the warnings that it begins with. A node that lasts for one
    command adds to the last file, since a few of them would rotate away the log of a crash."""
    try:
        pidfile.write()
    except PidfileError as cause:
        raise CliError(cause) from None
    quiet = is_brief or arguments.quiet
    level = logging.DEBUG if arguments.verbose else logging.WARNING if quiet else logging.INFO
    log.configure(_native._files()[1], terminal_level=level, new_file=not is_brief)
    if arguments.worker is False or (idle := nvidia.idle_gpu()) is None:
        return []
    warning = f"{idle.problem}; {idle.remedy}"
    logger.warning("%s", warning)
    return [warning]


def _stop_on_signals(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    def first(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(1))
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, first)


def serve(arguments: Namespace) -> None:
    """Runs until SIGINT or SIGTERM. A second signal exits at once."""
    daemon = detach() if arguments.legacy_daemon else None
    with ExitStack() as cleanup:

        def started(node: Node) -> None:
            lines = _banner(node, arguments)
            if daemon:
                lines.append(f"  Process    detached; `kill {os.getpid()}` stops it")
                lines += (f"  Warning    {warning}" for warning in warnings)
            banner = "" if arguments.quiet else "\n".join(lines) + "\n"
            if daemon:
                daemon.report(0, banner)
            else:
                sys.stderr.write(banner)

        try:
            remedy = "a second node needs its own EXO_HOME, --api-port and --zenoh-port"
            pidfile, listener = _prepare(arguments, cleanup, remedy)
            warnings = _begin(arguments, pidfile, is_brief=False)
            runner = cleanup.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            stop = asyncio.Event()
            _stop_on_signals(runner.get_loop(), stop)
            runner.run(_run(arguments, listener, stop, started))
        except (CliError, ExoError) as error:
            if daemon:
                daemon.report(1, f"exo: {error}\n")
            raise


@contextmanager
def in_background(arguments: Namespace, *, is_visitor: bool) -> Iterator[None]:
    """Runs a node for as long as the block. It is in this process, so it cannot be left behind."""
    with ExitStack() as cleanup:
        remedy = "give the running node's --api-port; one with --no-api takes no commands"
        pidfile, listener = _prepare(arguments, cleanup, remedy)
        _begin(arguments, pidfile, is_brief=True)
        loop, stop = uvloop.new_event_loop(), asyncio.Event()
        cleanup.callback(loop.close)
        ready: Future[Node] = Future()

        def run() -> None:
            try:
                running = _run(arguments, listener, stop, ready.set_result, is_visitor)
                loop.run_until_complete(running)
            except Exception as error:
                if ready.done():
                    raise
                ready.set_exception(error)

        thread = Thread(target=run, name="exo-node", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(loop.call_soon_threadsafe, stop.set)
        ready.result()
        yield
