"""Looks a model up for a command, and downloads it if the cluster lacks it."""

from collections.abc import Callable
from contextlib import ExitStack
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

from exo import state
from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.local_node import instances_of
from exo.state import JsonObject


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
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    task, total = None, 0
    report: JsonObject = {}
    with ExitStack() as cleanup:
        for report in client.stream("/api/pull", {"model": model} | options):
            if "total" in report:
                if task is None:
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


def obtain(
    client: Client, name: str, require: Callable[[str, list[str]], None] = _require_chat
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
    download(client, card["modelId"])
    return str(card["modelId"])
