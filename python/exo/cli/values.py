"""Reads and checks the values of flags."""

import json
import re
from argparse import ArgumentTypeError
from pathlib import Path
from urllib.parse import urlsplit

from exo.state import JsonObject
from exo_rs import InvalidRequestError, _native

#: The API's limit on the choices of one request.
MAX_STREAMS = 16
#: And on the lines of a log.
MAX_LOG_LINES = 10_000
#: And on the Hub's answers to a search.
MAX_SEARCH_RESULTS = 100
_DECIMAL = r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+"


def _whole_number(text: str, highest: int, what: str, lowest: int = 1) -> int:
    is_number = text.isascii() and text.isdecimal() and len(text) < 20
    if not (is_number and lowest <= int(text) <= highest):
        raise ArgumentTypeError(f"{text!r} is not {what} from {lowest} to {highest}")
    return int(text)


def port(text: str) -> int:
    return _whole_number(text, 65535, "a port")


def count(text: str) -> int:
    return _whole_number(text, 2**32 - 1, "a number")


def reply_length(text: str) -> int:
    # A speed needs two tokens, since the first belongs to the prompt's time.
    return _whole_number(text, 2**32 - 1, "a number", lowest=2)


def streams(text: str) -> int:
    return _whole_number(text, MAX_STREAMS, "a number")


def results(text: str) -> int:
    return _whole_number(text, MAX_SEARCH_RESULTS, "a number")


def lines(text: str) -> int:
    return _whole_number(text, MAX_LOG_LINES, "a number", lowest=0)


def seed(text: str) -> int:
    return _whole_number(text, 2**63 - 1, "a number", lowest=0)


def count_or_all(text: str) -> int:
    return -1 if text == "-1" else _whole_number(text, 2**32 - 1, "a number", lowest=0)


def number(text: str) -> float:
    if not re.fullmatch(_DECIMAL, text.removeprefix("-")):
        raise ArgumentTypeError(f"{text!r} is not a number such as 0.5")
    return float(text)


def size(text: str) -> str:
    if not re.fullmatch(r"auto|[0-9]{1,9}x[0-9]{1,9}", text):
        raise ArgumentTypeError(f"{text!r} is not a size such as 1024x768")
    return text


def guidance(text: str) -> float:
    if not re.fullmatch(_DECIMAL, text):
        raise ArgumentTypeError(f"{text!r} is not a number such as 3.5")
    return float(text)


def gigabytes(text: str) -> float:
    if not re.fullmatch(_DECIMAL, text):
        raise ArgumentTypeError(f"{text!r} is not a number of GB, such as 20 or 0.5")
    return float(text)


def response_format(text: str) -> JsonObject:
    if text == "json":
        return {"type": "json_object"}
    try:
        schema = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except OSError as cause:
        fault = f"{text!r} is not `json`, a JSON schema or a file of one: {cause.strerror}"
        raise ArgumentTypeError(fault) from None
    except (ValueError, RecursionError) as cause:
        raise ArgumentTypeError(f"the schema is not JSON: {cause}") from None
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def duration(text: str) -> float:
    """In seconds, with -1 for no limit."""
    try:
        return float(_native._seconds(text))
    except InvalidRequestError as cause:
        raise ArgumentTypeError(str(cause)) from None


def key(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the key is empty")
    return text


def origin(text: str) -> str:
    url = urlsplit(text.lower())
    if text != "*" and not (url.scheme and url.netloc and url.path in ("", "/")):
        raise ArgumentTypeError(f"{text!r} is not an origin such as http://localhost:3000")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return text if text == "*" else f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


def peers(text: str) -> list[str]:
    return [peer.strip() for peer in text.split(",") if peer.strip()]
