"""Corrects the OpenAPI document that FastAPI derives from the routes' signatures.

A signature shows the request. It does not show the errors, the streams or the guard's key.
"""

import json
import re
from dataclasses import dataclass

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from exo.api import errors
from exo.api.guard import OPEN_PATHS
from exo.state import JsonObject

DESCRIPTION = """\
The OpenAI, Claude and Ollama APIs, and the routes that manage the cluster. Any node answers for
any model. Ollama's routes are also served without `/ollama`. A body is read as JSON whatever its
content type, except for the form of an image edit.
"""
SSE = "text/event-stream"
NDJSON = "application/x-ndjson"


@dataclass(frozen=True)
class Route:
    summary: str
    #: Apart from those of the guard and of reading a request, which any route may give.
    statuses: tuple[int, ...] = ()
    #: The media type of the reply when `stream` is true.
    stream: str | None = None
    #: Whether the body may also be a form, with files as `image`.
    takes_form: bool = False
    #: Those of a reply that is not JSON.
    media_types: tuple[str, ...] = ()


_LOOKUP = (400, 404, 503)
_CHANGE = (*_LOOKUP, 507)
_RUN = (*_LOOKUP, 429, errors.CANCELLED)
_DRAW = (*_RUN, 507)
_PICTURE = Route(
    "Get a stored picture", (404,), media_types=("image/png", "image/jpeg", "image/webp")
)

ROUTES = {
    "POST /v1/chat/completions": Route("Answer a conversation", _RUN, SSE),
    "POST /v1/completions": Route("Continue a text", _RUN, SSE),
    "POST /v1/responses": Route("Create a response", (*_RUN, 507), SSE),
    "GET /v1/responses/{response_id}": Route("Get a stored response", (*_LOOKUP, 429)),
    "DELETE /v1/responses/{response_id}": Route("Delete a stored response", _CHANGE),
    "GET /v1/responses/{response_id}/input_items": Route("List a response's input", _LOOKUP),
    "POST /v1/responses/input_tokens": Route("Count a response's input tokens", _RUN),
    "POST /v1/embeddings": Route("Embed texts", _RUN),
    "POST /v1/rerank": Route("Rank documents by their relevance to a query", _RUN),
    "POST /tokenize": Route("Tokenize a text or a conversation", _RUN),
    "POST /detokenize": Route("Decode token ids", _RUN),
    "GET /tokenizer_info": Route("Describe a model's tokenizer", _LOOKUP),
    "POST /bench/chat/completions": Route("Measure a reply", _RUN, SSE),
    "POST /v1/messages": Route("Create a message", _RUN, SSE),
    "POST /v1/messages/count_tokens": Route("Count a prompt's tokens", _RUN),
    "POST /ollama/api/chat": Route("Answer a conversation", _RUN, NDJSON),
    "POST /ollama/api/generate": Route("Answer a prompt", _RUN, NDJSON),
    "POST /ollama/api/embed": Route("Embed texts", _RUN),
    "POST /ollama/api/embeddings": Route("Embed one text", _RUN),
    "POST /ollama/api/show": Route("Describe a model", _LOOKUP),
    "POST /ollama/api/pull": Route("Download a model", (*_CHANGE, 409, 502), NDJSON),
    "DELETE /ollama/api/delete": Route("Delete a model's files", _CHANGE),
    "POST /ollama/api/copy": Route("Give a model an alias", _CHANGE),
    "POST /ollama/api/create": Route("Give a model an alias with settings", _CHANGE, NDJSON),
    "GET /ollama/api/tags": Route("List the downloaded models"),
    "GET /ollama/api/ps": Route("List the placed models"),
    "GET /ollama/api/version": Route("Get the version of Ollama's API"),
    "GET /health": Route("Check that the node answers"),
    "GET /metrics": Route("Get Prometheus metrics"),
    "GET /node_id": Route("Get this node's id"),
    "GET /v1/cluster": Route("Get the cluster in brief"),
    "GET /v1/cluster/history": Route("List what has happened to the cluster"),
    "GET /v1/cluster/logs": Route("Read a node's log", _LOOKUP),
    "GET /state": Route("Get the cluster's state"),
    "GET /state/{path}": Route("Get a part of the state", (404,)),
    "GET /events": Route("List recent events"),
    "POST /v1/cancel/{command_id}": Route("Cancel a reply", (404,)),
    "DELETE /v1/disk-cache": Route("Empty the prefix cache on disk", (503, 507)),
    "GET /v1/feature-flags": Route("Get the feature flags"),
    "GET /onboarding": Route("Say whether onboarding is complete"),
    "POST /onboarding": Route("Complete onboarding", (507,)),
    "POST /place_instance": Route("Place a model", _CHANGE),
    "POST /instance": Route("Create an instance", _CHANGE),
    "GET /instance/placement": Route("Preview one placement", _LOOKUP),
    "GET /instance/previews": Route("Preview every placement", (400, 503)),
    "GET /instance/estimates": Route("Estimate what fits", (503,)),
    "GET /instance/await": Route("Wait for an instance"),
    "GET /instance/{instance_id}": Route("Get an instance", (404,)),
    "DELETE /instance/{instance_id}": Route("Delete an instance", _CHANGE),
    "GET /v1/instances": Route("List the instances"),
    "GET /v1/instance-links": Route("List the instance links"),
    "POST /v1/instance-links": Route("Link instances", _CHANGE),
    "PUT /v1/instance-links/{link_id}": Route("Replace a link", _CHANGE),
    "DELETE /v1/instance-links/{link_id}": Route("Delete a link", _CHANGE),
    "GET /models": Route("List the models", (400,)),
    "GET /v1/models": Route("List the models", (400,)),
    "GET /v1/models/{model}": Route("Get a model", _LOOKUP),
    "GET /models/search": Route("Search the Hub", (400, 503)),
    "POST /models/add": Route("Add a model's card", (400, 503, 507)),
    "DELETE /models/custom/{model_id}": Route("Delete a custom card", _CHANGE),
    "GET /v1/model-settings": Route("List the aliases and the models' settings"),
    "GET /v1/model-settings/{name}": Route("Get an alias or a model's settings", _LOOKUP),
    "PUT /v1/model-settings/{name}": Route("Replace an alias or a model's settings", _CHANGE),
    "DELETE /v1/model-settings/{name}": Route("Delete an alias or a model's settings", _CHANGE),
    "POST /download/start": Route("Start a download", _CHANGE),
    "POST /download/cancel": Route("Pause a download", _CHANGE),
    "DELETE /download/{node_id}/{model_id}": Route("Delete a model's files", _CHANGE),
    "GET /v1/downloads/{model_id}": Route("List a model's files on every node", _LOOKUP),
    "DELETE /v1/downloads/{model_id}": Route("Delete a model's files from every node", _CHANGE),
    "POST /v1/images/generations": Route("Make pictures", _DRAW, SSE),
    "POST /v1/images/edits": Route("Edit pictures", _DRAW, SSE, takes_form=True),
    "POST /bench/images/generations": Route("Measure the making of pictures", _DRAW),
    "POST /bench/images/edits": Route("Measure an edit", _DRAW, takes_form=True),
    "GET /images": Route("List the stored pictures"),
    "GET /images/{image_id}": _PICTURE,
    "GET /v1/images/{image_id}": _PICTURE,
    "GET /v1/traces": Route("List the traces"),
    "GET /v1/traces/{task_id}": Route("Get a trace's spans", (400, 404)),
    "GET /v1/traces/{task_id}/stats": Route("Sum up a trace", (400, 404)),
    "GET /v1/traces/{task_id}/raw": Route("Download a trace", (400, 404)),
    "POST /v1/traces/delete": Route("Delete traces", (507,)),
}

_CAUSES = {
    400: "The request is malformed, is past a limit, or cannot be honoured",
    401: "The API key is missing or wrong",
    403: "The web origin or the host name is not allowed",
    404: "No such model, instance, reply or other thing exists",
    408: "The body did not arrive in time",
    409: "The download was cancelled",
    413: "The body is too large",
    422: "The request has the wrong shape",
    429: "The model's queue is full, or the node has no memory or connection to spare",
    errors.CANCELLED: "The reply was cancelled",
    500: "A fault in exo",
    502: "The download failed",
    503: "The model, the master or the Hub is unavailable",
    507: "The change could not be written to disk, and was not made",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

_TEXT = {"type": "string"}
_TEXT_OR_NULL = {"type": ["string", "null"]}


def _object(**members: object) -> JsonObject:
    return {"type": "object", "properties": members, "required": list(members)}


_STREAM_ITEMS = {
    SSE: {
        "description": "One event. Its `data` is JSON, or the `[DONE]` that ends some streams.",
        "type": "object",
        "properties": {"event": _TEXT, "data": _TEXT},
        "required": ["data"],
    },
    NDJSON: {"description": "One line.", "type": "object"},
}
_EXO_CAUSE = _object(message=_TEXT, type=_TEXT, param=_TEXT_OR_NULL, code={"type": "integer"})
_FAULT = _object(
    type=_TEXT, loc={"type": "array", "items": {"type": ["string", "integer"]}}, msg=_TEXT, input={}
)
_ERROR_SCHEMAS = {
    "ExoError": _object(error=_EXO_CAUSE),
    "ExoValidationError": _object(error=_EXO_CAUSE, detail={"type": "array", "items": _FAULT}),
    "OpenAiError": _object(
        error=_object(message=_TEXT, type=_TEXT, param=_TEXT_OR_NULL, code=_TEXT_OR_NULL)
    ),
    "ClaudeError": _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT)),
    "OllamaError": _object(error=_TEXT),
}
_SCHEMA_BY_SHAPE: dict[errors.ErrorShape, str] = {
    errors.exo_error: "ExoError",
    errors.openai_error: "OpenAiError",
    errors.claude_error: "ClaudeError",
    errors.ollama_error: "OllamaError",
}


def _failures(path: str, operation: JsonObject, route: Route) -> JsonObject:
    shape = errors.shape_for(path)
    statuses = {403, 500, *route.statuses}
    if path not in OPEN_PATHS:
        statuses |= {401, 429}
    if "requestBody" in operation:
        statuses |= {400, 408} if route.takes_form else {400, 408, 413}
    if "requestBody" in operation or any(
        parameter["in"] == "query" for parameter in operation.get("parameters", ())
    ):
        statuses.add(422 if shape is errors.exo_error else 400)

    def failure(status: int) -> JsonObject:
        name = "ExoValidationError" if status == 422 else _SCHEMA_BY_SHAPE[shape]
        schema = {"$ref": f"#/components/schemas/{name}"}
        return {"description": _CAUSES[status], "content": {"application/json": {"schema": schema}}}

    return {str(status): failure(status) for status in sorted(statuses)}


def _correct(method: str, path: str, operation: JsonObject, *, needs_key: bool) -> None:
    route = ROUTES.get(f"{method.upper()} {path}", Route(operation["summary"], _RUN))
    success = operation["responses"]["200"] | {"description": "Success"}
    content = success["content"]
    if route.stream:
        content["application/json"] = {"schema": {"type": "object"}}
    for media_type in _STREAM_ITEMS.keys() & {route.stream, *content}:
        content[media_type] = {"schema": _STREAM_ITEMS[media_type]}
    if route.media_types:
        success["content"] = {media_type: {} for media_type in route.media_types}
    operation["operationId"] = "_".join([method, *re.findall(r"\w+", path)])
    operation["summary"] = route.summary
    operation["responses"] = {"200": success} | _failures(path, operation, route)
    if path not in OPEN_PATHS:
        # The empty requirement says that a request may also come with no key.
        operation["security"] = [{name: []} for name in _KEY_SCHEMES] + ([] if needs_key else [{}])


def _add_form(operation: JsonObject, schemas: JsonObject) -> None:
    """It has the JSON's fields, with files for pictures."""
    content = operation["requestBody"]["content"]
    schema = schemas[content["application/json"]["schema"]["$ref"].rpartition("/")[2]]
    fields = {name: it for name, it in schema["properties"].items() if name != "images"}
    file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
    fields["image"] = {"type": "array", "items": file}
    form = {"type": "object", "properties": fields, "required": [*schema["required"], "image"]}
    operation["requestBody"]["content"] = {"multipart/form-data": {"schema": form}} | content


def _document(app: FastAPI, *, needs_key: bool) -> JsonObject:
    document = get_openapi(
        title=app.title, version=app.version, description=DESCRIPTION, routes=app.routes
    )
    components = document["components"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _correct(method, path, operation, needs_key=needs_key)
            if (route := ROUTES.get(f"{method.upper()} {path}")) and route.takes_form:
                _add_form(operation, components["schemas"])
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    components["schemas"] |= _ERROR_SCHEMAS
    components["securitySchemes"] = _KEY_SCHEMES
    # Where two dialects have a class of the same name, pydantic spells out the whole module.
    return dict(json.loads(json.dumps(document).replace("exo__api__dialects__", "")))


def install(app: FastAPI, *, needs_key: bool) -> None:
    """The document is made on the first request for it, so that it does not slow the start."""

    def openapi() -> JsonObject:
        app.openapi_schema = app.openapi_schema or _document(app, needs_key=needs_key)
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]
