"""The one mapping from errors to HTTP statuses, and each dialect's way of writing an error."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, Self

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from exo.api import faults
from exo.state import JsonObject as JsonObject
from exo_rs import ExoError

#: nginx's status for a request that its client gave up on.
CANCELLED = 499
#: A refusal describes this many of a request's faults.
MAX_REPORTED_FAULTS = 8
#: A refusal quotes a faulty string only if it is at most this long.
MAX_QUOTED_CHARACTERS = 200
#: A message may quote its request, so a longer one loses its middle.
MAX_MESSAGE_CHARACTERS = 3000

#: The exceptions that a request can cause, as opposed to a fault in exo.
REFUSALS = (HTTPException, ExoError, RequestValidationError)

_STATUS_BY_KIND = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "placement": 400,
    "not_found": 404,
    "model_not_found": 404,
    "overloaded": 429,
    "cancelled": CANCELLED,
    "unavailable": 503,
    "storage": 507,
}


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


class ApiError(HTTPException):
    """A failed request, in no dialect yet. `kind` is as in `exo_rs.ExoError`."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        kind: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.message = _shortened(message, MAX_MESSAGE_CHARACTERS)
        super().__init__(status, self.message, headers)
        self.param = param and _shortened(param, MAX_QUOTED_CHARACTERS)
        self.kind = kind

    @classmethod
    def of_kind(cls, kind: str, message: str, param: str | None) -> Self:
        return cls(_STATUS_BY_KIND.get(kind, 500), message, param=param, kind=kind)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError.of_kind("invalid_request", message, param)


def exo_error(error: ApiError) -> JsonObject:
    status = error.status_code
    phrase = "Cancelled" if status == CANCELLED else HTTPStatus(status).phrase
    return {
        "error": {"message": error.message, "type": phrase, "param": error.param, "code": status}
    }


def openai_error(error: ApiError) -> JsonObject:
    status, message = error.status_code, error.message
    family = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status, error.kind)
    return {"error": {"message": message, "type": family, "param": error.param, "code": code}}


def claude_error(error: ApiError) -> JsonObject:
    status, message = error.status_code, error.message
    family = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
    }.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": family, "message": message}}


def ollama_error(error: ApiError) -> JsonObject:
    return {"error": error.message}


ErrorShape = Callable[[ApiError], JsonObject]

#: The first prefix that matches a path decides.
_SHAPE_BY_PREFIX: list[tuple[str | tuple[str, ...], ErrorShape]] = [
    ("/v1/messages", claude_error),
    (("/v1/chat/", "/v1/completions", "/v1/responses", "/v1/models"), openai_error),
    (("/v1/embeddings", "/v1/images", "/bench/", "/ollama/v1/"), openai_error),
    (("/tokenize", "/detokenize", "/rerank", "/v1/rerank", "/v2/rerank"), openai_error),
    (("/ollama/", "/api/"), ollama_error),
]


def shape_for(path: str) -> ErrorShape:
    return next((shape for start, shape in _SHAPE_BY_PREFIX if path.startswith(start)), exo_error)


def error_response(path: str, error: ApiError) -> JSONResponse:
    return JSONResponse(shape_for(path)(error), error.status_code, error.headers)


def describe_faults(cause: RequestValidationError, status: int = 400) -> ApiError:
    message, param = faults.describe(cause.errors()[:MAX_REPORTED_FAULTS], cause.body)
    return ApiError(status, message, param=param, kind="invalid_request")


def _detail(fault: Mapping[str, Any]) -> JsonObject:
    value = fault.get("input")
    short = isinstance(value, str) and len(value) <= MAX_QUOTED_CHARACTERS
    quoted = value if short or isinstance(value, int) else None
    return {"type": fault["type"], "loc": fault["loc"], "msg": fault["msg"], "input": quoted}


def answer(request: Request, cause: Exception) -> JSONResponse:
    path = request.scope["path"]
    match cause:
        case ApiError():
            return error_response(path, cause)
        case ExoError():
            return error_response(path, ApiError.of_kind(cause.kind, cause.message, cause.param))
        case RequestValidationError() if shape_for(path) is not exo_error:
            return error_response(path, describe_faults(cause))
        case RequestValidationError():
            found = cause.errors()[:MAX_REPORTED_FAULTS]
            detail = {"detail": [_detail(fault) for fault in found]}
            return JSONResponse(detail | exo_error(describe_faults(cause, 422)), 422)
        case HTTPException():
            error = ApiError(cause.status_code, f"{cause.detail}: {request.method} {path}")
            body = {"detail": cause.detail} | shape_for(path)(error)
            return JSONResponse(body, cause.status_code, cause.headers)
        case _:
            message = f"internal error ({type(cause).__name__}); the node's log has the details"
            return error_response(path, ApiError(500, message, kind="internal"))


def install(app: FastAPI) -> None:
    async def handler(request: Request, cause: Exception) -> JSONResponse:
        return answer(request, cause)

    for kind in (*REFUSALS, Exception):
        app.add_exception_handler(kind, handler)
