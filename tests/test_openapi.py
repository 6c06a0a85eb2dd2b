"""`/openapi.json` is valid and true, and no request that is drawn from it harms a node.

For a longer search, set `EXO_TEST_FUZZ_EXAMPLES` and `EXO_TEST_FUZZ_SEED`. schemathesis runs in a
process of its own, and imports this file for `before_call`.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from openapi_spec_validator import validate

from exo.api.openapi import ROUTES
from support.models import ANSWER, MODEL, QUESTION, variant_of
from support.nodes import Cluster, environment

EXAMPLES = os.environ.get("EXO_TEST_FUZZ_EXAMPLES")
SEED = os.environ.get("EXO_TEST_FUZZ_SEED", "1")
CHAT = "/v1/chat/completions"
#: The routes that run the model, and the field that limits the reply.
LIMIT_FIELDS = {
    CHAT: "max_tokens",
    "/bench/chat/completions": "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
    "/v1/messages/count_tokens": "max_tokens",
    "/ollama/api/chat": "num_predict",
    "/ollama/api/generate": "num_predict",
}
TEXT_PROMPTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/ollama/api/generate": {"prompt": "Hi"},
}
MAX_TOKENS = 2
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("document"))) as cluster:
        return cluster.start("--no-worker", api_key="key").get("/openapi.json")


def operations(document):
    paths = document["paths"].items()
    return {f"{method.upper()} {path}": it for path, all in paths for method, it in all.items()}


def test_the_document_is_valid(document):
    validate(document)
    described = operations(document)
    assert len({operation["operationId"] for operation in described.values()}) == len(described)
    assert described.keys() - ROUTES.keys() == set(), "these need a line in exo.api.openapi"


@pytest.mark.parametrize(
    ("path", "status", "error", "stream"),
    [
        (CHAT, "400", "OpenAiError", ["text/event-stream"]),
        ("/v1/responses", "400", "OpenAiError", ["text/event-stream"]),
        ("/v1/images/edits", "400", "OpenAiError", ["text/event-stream"]),
        ("/v1/messages", "400", "ClaudeError", ["text/event-stream"]),
        ("/ollama/api/chat", "400", "OllamaError", ["application/x-ndjson"]),
        ("/place_instance", "422", "ExoValidationError", []),
    ],
)
def test_each_dialect_has_its_own_errors_and_stream(document, path, status, error, stream):
    responses = document["paths"][path]["post"]["responses"]
    assert responses[status]["content"]["application/json"]["schema"]["$ref"].endswith(f"/{error}")
    assert ("422" in responses) == (status == "422")
    assert list(responses["200"]["content"]) == ["application/json", *stream]


def test_an_edit_is_described_as_a_form_and_as_json(document):
    content = document["paths"]["/v1/images/edits"]["post"]["requestBody"]["content"]
    assert list(content) == ["multipart/form-data", "application/json"]
    assert content["multipart/form-data"]["schema"]["required"] == ["model", "prompt", "image"]


def test_the_key_is_described_where_it_is_needed(document, served):
    described = operations(document)
    assert {name for name, it in described.items() if "security" not in it} == {"GET /health"}
    assert described["GET /state"]["security"] == [{"bearer": []}, {"apiKey": []}]
    assert {} in operations(served.get("/openapi.json"))["GET /state"]["security"]


turns = Counter()


def shorten(fields, name):
    """Values that the node should refuse stay as they are."""
    value = fields.get(name)
    unlimited = (-2, -1, 0) if name == "num_predict" else ()
    if value is None or (type(value) is int and (MAX_TOKENS < value < 2**32 or value in unlimited)):
        fields[name] = MAX_TOKENS


def steer_reply(body, limit):
    if limit == "num_predict":
        body["options"] = {} if body.get("options") is None else body["options"]
        if isinstance(body["options"], dict):
            shorten(body["options"], limit)
    else:
        shorten(body, limit)
    if body.get("max_completion_tokens") is not None:
        shorten(body, "max_completion_tokens")


def thinned(path, body, turn):
    """Among many drawn fields one is nearly always refused, and the rest never reach the model.
    So every other request is a good one with at most two of them."""
    if turn % 2:
        return body
    kept = random.Random(turn).sample(sorted(body), min(turn // 2 % 3, len(body)))
    good = {"model": MODEL, "messages": QUESTION, "stream": turn % 4 == 0}
    return good | TEXT_PROMPTS.get(path, {}) | {name: body[name] for name in kept}


def before_call(context, case, kwargs):
    """Names the real model, so that a request gets past the 404, and keeps every wait short."""
    body, query = case.body, case.query
    if isinstance(body, dict) and case.path in LIMIT_FIELDS:
        case.body = body = thinned(case.path, body, turns[case.path])
        turns[case.path] += 1
    if isinstance(body, dict):
        if isinstance(body.get("model"), str) and case.path != "/ollama/api/pull":
            body["model"] = MODEL
        if limit := LIMIT_FIELDS.get(case.path):
            steer_reply(body, limit)
    if isinstance(query, dict) and len(str(query.get("model_id", "?"))) % 2 == 0:
        query["model_id"] = MODEL
    if case.path == "/instance/await":
        case.query = (query or {}) | {"timeout_seconds": short_wait(query or {})}


def short_wait(query):
    given = query.get("timeout_seconds", 0)
    try:
        return 0.01 if 0 <= float(given) <= 300 else given
    except (TypeError, ValueError):
        # A list is sent as repeated parameters, of which the last counts.
        return given if isinstance(given, str) else 0.01


def after_call(context, case, response):
    with open("answers.jsonl", "a") as answers:
        print(json.dumps([case.path, response.status_code]), file=answers)


if os.environ.get("SCHEMATHESIS_HOOKS") == __name__:
    import schemathesis

    schemathesis.hook(before_call)
    schemathesis.hook(after_call)


def test_no_drawn_request_gets_a_500_or_an_answer_that_is_not_described(
    cluster, hub, model_dir, tmp_path
):
    # A folder of its own, since some of the requests delete things. The Hub is an empty mock,
    # since an offline node rightly answers 503 where it needs one.
    models = variant_of(model_dir, tmp_path / "models", MODEL).parent
    node = cluster.start(models=models, hub=hub.url, env={"ENABLE_DISAGGREGATION": "true"})
    node.place()

    flags = {
        "checks": ",".join(CHECKS),
        "phases": "coverage,fuzzing" if EXAMPLES else "fuzzing",
        "max-examples": EXAMPLES or 8,
        "seed": SEED,
        "workers": 1,
        "request-timeout": 120,
        "max-redirects": 0,
        "generation-database": "none",
        "generation-with-security-parameters": "false",
        "suppress-health-check": "all",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{node.url}/openapi.json"]
    run = subprocess.run(
        [*command, "--no-shrink", *(f"--{name}={value}" for name, value in flags.items())],
        env=environment(
            SCHEMATHESIS_HOOKS=Path(__file__).stem,
            PYTHONPATH=Path(__file__).parent,
            NO_PROXY="127.0.0.1",
        ),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr

    lines = (tmp_path / "answers.jsonl").read_text().splitlines()
    answers = Counter(tuple(json.loads(line)) for line in lines)
    assert all(answers[path, 200] and answers[path, 400] for path in LIMIT_FIELDS), answers
    assert node.reply(QUESTION) == ANSWER
    # A request may delete the instance, but none may kill its runner.
    events = node.http.get("/events").text
    assert "RunnerReady" in events and "RunnerFailed" not in events
    assert "Traceback" not in node.output() and "panicked" not in node.output()
