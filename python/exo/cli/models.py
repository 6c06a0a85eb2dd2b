"""Looks a model up for a command, and downloads it if the cluster lacks it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import quote

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from exo import state
from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.local_node import instances_of
from exo.cli.terminal import printable
from exo.state import JsonObject
from exo_rs import _native


def model_listing(client: Client, name: str) -> JsonObject:
    return dict(client.call("GET", f"/v1/models/{quote(name, errors='replace')}"))


def look_up(client: Client, name: str) -> JsonObject | None:
    """The listing of a known model."""
    try:
        return model_listing(client, name)
    except ApiFailure as failure:
        if failure.status == 404:
            return None
        raise


def download(client: Client, model: str, **options: object) -> JsonObject:
    """Shows the progress of `/api/pull`, and returns its last line."""
    amount = DownloadColumn(binary_units=True)
    columns = (BarColumn(), amount, TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    task, total = None, 0
    report: JsonObject = {}
    with ExitStack() as cleanup:
        for report in client.stream("/api/pull", {"model": model} | options):
            if "total" in report:
                if task is None:
                    # On a line of its own, since beside the figures it would not fit 80 columns.
                    bar.console.out(printable(report["status"]), highlight=False)
                    task = cleanup.enter_context(bar).add_task(report["status"])
                total = report["total"]
                bar.update(task, total=total, completed=report["completed"])
        if report.get("status") != "success":
            raise CliError("the node stopped before the download was complete")
        if task is not None:
            bar.update(task, completed=total)
    return report


def _require_chat(model_id: str, tasks: list[str]) -> None:
    if "TextEmbedding" in tasks and "TextGeneration" not in tasks:
        remedy = "`exo pull` downloads it, and POST /v1/embeddings uses it"
        raise CliError(f"{model_id} is an embedding model, and cannot chat; {remedy}")
    if "TextRanking" in tasks and "TextGeneration" not in tasks:
        remedy = "`exo pull` downloads it, and POST /v1/rerank uses it"
        raise CliError(f"{model_id} is a reranker, and cannot chat; {remedy}")
    if {"TextToImage", "ImageToImage"} & set(tasks) and "TextGeneration" not in tasks:
        raise CliError(f"{model_id} is an image model, and cannot chat; `exo image` uses it")


def link_if_path(client: Client, name: str) -> str:
    """The id of the model at this path, or else the name as it is. No route takes a path: the node
    finds a link in its home folder."""
    try:
        linked = _native._link_model(name)
    except UnicodeEncodeError:
        raise CliError(f"{name!r} is not UTF-8") from None
    if linked is None:
        return name
    model = str(linked["model_id"])
    try:
        client.call("GET", f"/v1/downloads/{model}")
    except ApiFailure as failure:
        if failure.status != 404:
            raise
        problem = f"the node cannot see {name}: a path needs a node on this machine"
        raise CliError(f"{problem}, run by this user with the same EXO_HOME") from None
    for outdated in linked["outdated"]:
        client.call("DELETE", f"/v1/downloads/{outdated}")
    print(printable(f"using the files at {name}, as {model}"), file=sys.stderr)
    return model


def obtain(
    client: Client,
    name: str,
    require: Callable[[str, list[str]], None] = _require_chat,
    needs_vision: bool = False,
) -> str:
    """Downloads a model that the cluster lacks, once it is known to do the job and to fit. Returns
    its id."""
    if listing := look_up(client, name):
        require(listing["id"], listing["tasks"])
        placed = [one for one in instances_of(client, client.call("GET", "/state")) if one["nodes"]]
        downloaded = client.call("GET", "/models?status=downloaded")["data"]
        model_id = str(listing.get("alias_of", listing["id"]))
        if model_id in [one["model"] for one in placed] + [one["id"] for one in downloaded]:
            return model_id
    with Console(stderr=True).status("looking the model up"):
        trial = client.call("GET", f"/instance/placement?model_id={quote(name, errors='replace')}")
    shards = state.variant(trial)[1]["shardAssignments"]["runnerToShard"]
    card = state.card_of(next(iter(shards.values())))
    require(card["modelId"], card["tasks"])
    # Once the files are here, they decide rather than the card.
    if needs_vision and not (card["vision"] or "vision" in card["capabilities"]):
        remedy = "leave --image out, or use a vision model"
        raise CliError(f"{card['modelId']} takes only text; {remedy}")
    download(client, card["modelId"])
    return str(card["modelId"])
