"""The traces that the node has written. These routes read files, so they run on threads."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field

from exo.api.errors import ApiError, JsonObject, invalid
from exo.api.routing import Body, Items, ThisNode, new_router
from exo_rs import Node

FORMAT_VERSION = 1
MAX_DELETIONS = 4096

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

router = new_router("Traces")


class DeleteTracesBody(Body):
    task_ids: Annotated[Items[str], Field(alias="taskIds", max_length=MAX_DELETIONS)]


def _folder(node: Node) -> Path:
    return Path(node.settings["folders"]["cache"], "traces")


def _file(folder: Path, task_id: str) -> Path:
    if not _NAME.fullmatch(task_id):
        raise invalid("task_id", f"{task_id[:140]!r} is not the id of a trace")
    return folder / f"trace_{task_id}.json"


def _contents(node: Node, task_id: str) -> bytes:
    try:
        return _file(_folder(node), task_id).read_bytes()
    except OSError:
        raise ApiError(404, f"Trace not found: {task_id}") from None


def _spans(node: Node, task_id: str) -> list[JsonObject]:
    try:
        trace = json.loads(_contents(node, task_id))
        # exo 0.3 wrote the same events, with no version.
        if trace.get("otherData", {}).get("version", FORMAT_VERSION) == FORMAT_VERSION:
            return [
                {
                    "name": str(event["name"]),
                    "startUs": int(event["ts"]),
                    "durationUs": int(event["dur"]),
                    "rank": int(event["args"]["rank"]),
                    "category": str(event["cat"]),
                }
                for event in trace["traceEvents"]
                if event["ph"] == "X"
            ]
        fault = "was written by a later version of exo"
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        fault = "is not a trace"
    raise invalid("task_id", f"trace_{task_id}.json {fault}")


def _by_category(spans: Iterable[JsonObject]) -> JsonObject:
    durations = defaultdict(list)
    for span in spans:
        durations[span["category"]].append(span["durationUs"])
    figures = {
        category: {
            "totalUs": sum(each),
            "count": len(each),
            "minUs": min(each),
            "maxUs": max(each),
            "avgUs": sum(each) / len(each),
        }
        for category, each in durations.items()
    }
    return {"byCategory": figures}


@router.get("/v1/traces")
def list_traces(node: ThisNode) -> JsonObject:
    """The newest first."""
    found = []
    for file in _folder(node).glob("trace_*.json"):
        # The node may be making room.
        with suppress(OSError):
            found.append((file.stat(), file.stem.removeprefix("trace_")))
    found.sort(key=lambda trace: trace[0].st_mtime_ns, reverse=True)
    traces = [
        {
            "taskId": name,
            "createdAt": datetime.fromtimestamp(facts.st_mtime, UTC).isoformat(),
            "fileSize": facts.st_size,
        }
        for facts, name in found
        if _NAME.fullmatch(name)
    ]
    return {"traces": traces}


@router.get("/v1/traces/{task_id}")
def get_trace(task_id: str, node: ThisNode) -> Response:
    return JSONResponse({"taskId": task_id, "traces": _spans(node, task_id)})


@router.get("/v1/traces/{task_id}/stats")
def get_trace_stats(task_id: str, node: ThisNode) -> JsonObject:
    spans = _spans(node, task_id)
    start = min((span["startUs"] for span in spans), default=0)
    end = max((span["startUs"] + span["durationUs"] for span in spans), default=0)
    by_rank = {
        str(rank): _by_category(span for span in spans if span["rank"] == rank)
        for rank in sorted({span["rank"] for span in spans})
    }
    return {
        "taskId": task_id,
        "totalWallTimeUs": end - start,
        **_by_category(spans),
        "byRank": by_rank,
    }


@router.get("/v1/traces/{task_id}/raw")
def get_raw_trace(task_id: str, node: ThisNode) -> Response:
    """In Chrome's trace format, which Perfetto opens."""
    contents = _contents(node, task_id)
    headers = {"Content-Disposition": f'attachment; filename="trace_{task_id}.json"'}
    return Response(contents, media_type="application/json", headers=headers)


@router.post("/v1/traces/delete")
def delete_traces(body: DeleteTracesBody, node: ThisNode) -> JsonObject:
    """From this node alone."""
    folder, outcome = _folder(node), dict[str, list[str]](deleted=[], notFound=[])
    for task_id, file in [(task_id, _file(folder, task_id)) for task_id in body.task_ids]:
        try:
            file.unlink()
            outcome["deleted"].append(task_id)
        except FileNotFoundError:
            outcome["notFound"].append(task_id)
        except OSError as cause:
            raise ApiError(507, f"cannot delete {file}: {cause.strerror}") from None
    return outcome
