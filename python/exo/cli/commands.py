"""The subcommands, which are clients of the local node."""

import json
import select
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from urllib.parse import quote

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.table import Table

from exo import state
from exo.cli.bench import measure
from exo.cli.chat import Chat, printable
from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.image import Output, draw, read_inputs
from exo.cli.names import node_name
from exo.state import JsonObject
from exo_rs import InvalidRequestError, State, _native
from exo_rs.types import InstanceSummary

#: After this, a pipe that has brought nothing is mentioned, since it may never end.
SILENT_PIPE_SECONDS = 2
NO_IMAGE_MODEL = "is not an image model; the dashboard's Models page lists those"


@contextmanager
def _node(arguments: Namespace) -> Iterator[Client]:
    """A client of the running node, or of one that lasts as long as the block."""
    client = Client(arguments)
    with ExitStack() as cleanup:
        if not client.is_up():
            from exo.cli.serve import in_background

            arguments.no_api = False
            cleanup.enter_context(in_background(arguments))
        yield client


def _listing(client: Client, name: str) -> JsonObject:
    return dict(client.call("GET", f"/v1/models/{quote(name, errors='replace')}"))


def _look_up(client: Client, name: str) -> JsonObject | None:
    """The listing of a known model."""
    try:
        return _listing(client, name)
    except ApiFailure as failure:
        if failure.status == 404:
            return None
        raise


def _download(client: Client, model: str) -> None:
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    reports = (line for line in client.stream("/api/pull", {"model": model}) if "total" in line)
    if (first := next(reports, None)) is None:
        return
    with Progress(*columns, console=console) as bar:
        task = bar.add_task(first["status"])
        for report in chain([first], reports):
            bar.update(task, total=report["total"], completed=report["completed"])
        bar.update(task, completed=report["total"])


def _require_chat(model_id: str, tasks: list[str]) -> None:
    if "TextEmbedding" in tasks and "TextGeneration" not in tasks:
        remedy = "`exo pull` downloads it, and POST /v1/embeddings uses it"
        raise CliError(f"{model_id} is an embedding model, and cannot chat; {remedy}")
    if "TextRanking" in tasks and "TextGeneration" not in tasks:
        remedy = "`exo pull` downloads it, and POST /v1/rerank uses it"
        raise CliError(f"{model_id} is a reranker, and cannot chat; {remedy}")
    if {"TextToImage", "ImageToImage"} & set(tasks) and "TextGeneration" not in tasks:
        raise CliError(f"{model_id} is an image model, and cannot chat; `exo image` uses it")


def _require_generation(model_id: str, tasks: list[str]) -> None:
    if "TextToImage" not in tasks:
        edits = "only edits pictures; give it one with --input"
        raise CliError(f"{model_id} {edits if 'ImageToImage' in tasks else NO_IMAGE_MODEL}")


def _require_edits(model_id: str, tasks: list[str]) -> None:
    if "ImageToImage" not in tasks:
        generates = "does not edit pictures; leave --input out, or use another model"
        raise CliError(f"{model_id} {generates if 'TextToImage' in tasks else NO_IMAGE_MODEL}")


def _obtain(
    client: Client, name: str, require: Callable[[str, list[str]], None] = _require_chat
) -> str:
    """Downloads a model that the cluster lacks, once it is known to do the job and to fit. Returns
    its id."""
    if listing := _look_up(client, name):
        require(listing["id"], listing["tasks"])
        placed = [one for one in _instances(client, client.call("GET", "/state")) if one["nodes"]]
        downloaded = client.call("GET", "/models?status=downloaded")["data"]
        if listing["id"] in [one["model"] for one in placed] + [one["id"] for one in downloaded]:
            return str(listing["id"])
    with Console(stderr=True).status("looking the model up"):
        trial = client.call("GET", f"/instance/placement?model_id={quote(name, errors='replace')}")
    shards = state.variant(trial)[1]["shardAssignments"]["runnerToShard"]
    card = state.card_of(next(iter(shards.values())))
    require(card["modelId"], card["tasks"])
    _download(client, card["modelId"])
    return str(card["modelId"])


def _piped() -> str:
    if not select.select([sys.stdin], [], [], SILENT_PIPE_SECONDS)[0] and sys.stderr.isatty():
        print("waiting for standard input to end; `< /dev/null` skips it", file=sys.stderr)
    return sys.stdin.buffer.read().decode(errors="replace")


def run(arguments: Namespace) -> None:
    interactive = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if interactive or sys.stdin is None else _piped()
    prompt = "\n\n".join(filter(None, [" ".join(arguments.prompt), piped.strip("\n")]))
    if not prompt and not interactive:
        raise CliError("there is no prompt; give one as an argument or on standard input")
    with _node(arguments) as client:
        _obtain(client, arguments.model)
        chat = Chat(client, arguments)
        if prompt:
            chat.ask(prompt)
        else:
            chat.converse()


def image(arguments: Namespace) -> None:
    inputs, output = read_inputs(arguments.inputs), Output(arguments)
    with _node(arguments) as client:
        require = _require_edits if inputs else _require_generation
        draw(client, arguments, _obtain(client, arguments.model, require), inputs, output)


def pull(arguments: Namespace) -> None:
    with _node(arguments) as client:
        if arguments.json:
            for progress in client.stream("/api/pull", {"model": arguments.model}):
                print(json.dumps(progress), flush=True)
        else:
            _download(client, arguments.model)
            listing = _look_up(client, arguments.model)
            print(f"{listing['id'] if listing else arguments.model} is downloaded")


def bench(arguments: Namespace) -> None:
    with _node(arguments) as client:
        _obtain(client, arguments.model)
        measure(client, arguments)


def _instances(client: Client, cluster: object) -> list[InstanceSummary]:
    """`cluster` is the body of `/state`."""
    try:
        return State.from_json(json.dumps(cluster)).instances()
    except InvalidRequestError:
        raise client.not_exo() from None


def ps(arguments: Namespace) -> None:
    client = Client(arguments)
    cluster = client.call("GET", "/state")
    instances = _instances(client, cluster)
    if arguments.json:
        return print(json.dumps(instances))
    if not instances:
        return print("no model is loaded; `exo run MODEL` loads one", file=sys.stderr)
    table = Table("ID", "MODEL", "NODES", "STATUS", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for one in instances:
        nodes = "\n".join(node_name(cluster, node) for node in one["nodes"])
        cells = (one["id"][:8], one["model"], nodes, one["status"])
        table.add_row(*map(printable, cells))
    # In a pipe, a folded id would defeat grep.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def stop(arguments: Namespace) -> None:
    client, name = Client(arguments), arguments.model
    instances = _instances(client, client.call("GET", "/state"))
    chosen = [one for one in instances if name in (one["id"], one["id"][:8], one["model"])]
    if not chosen:
        try:
            model_id = _listing(client, name)["id"]
        except ApiFailure as failure:
            raise CliError(f"`exo ps` lists no {name!r}: {failure}") from None
        chosen = [one for one in instances if one["model"] == model_id]
    if not chosen:
        raise CliError(f"{name!r} has no instance; `exo ps` lists them")
    for one in chosen:
        client.call("DELETE", f"/instance/{quote(one['id'], safe='')}")
        if not arguments.json:
            print(printable(f"stopped {one['model']} ({one['id'][:8]})"))
    if arguments.json:
        print(json.dumps([one["id"] for one in chosen]))


def clear_cache(arguments: Namespace) -> None:
    client = Client(arguments)
    if client.is_up():
        freed, where = client.call("DELETE", "/v1/disk-cache")["freed_bytes"], "in the cluster"
    else:
        freed, where = _native._clear_disk_cache(), "on this machine"
    summary = f"freed {freed / 1e6:,.0f} MB {where}"
    print(json.dumps({"freed_bytes": freed}) if arguments.json else summary)


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "run": run,
    "image": image,
    "pull": pull,
    "bench": bench,
    "ps": ps,
    "stop": stop,
    "clear-cache": clear_cache,
}
