"""The API key, web origins, and the Host check."""

import base64

import pytest

from support.nodes import Cluster

KEY = "open sesame"
FRIEND = "http://ui.example:3000"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("guard"))
    try:
        yield cluster.start("--allow-origin", f"{FRIEND}/", "--no-worker", api_key=KEY)
    finally:
        cluster.close()


def send(node, path="/state", method="GET", **headers):
    request = node.http.build_request(method, path)
    del request.headers["authorization"]
    request.headers.update({name.replace("_", "-"): value for name, value in headers.items()})
    return node.http.send(request)


@pytest.mark.parametrize("path", ["/state", "/events", "/v1/models", "/api/tags", "/openapi.json"])
def test_the_key_is_required(node, path):
    assert send(node, path).status_code == 401
    assert send(node, path, authorization="Bearer wrong").status_code == 401
    assert send(node, path, authorization=f"Bearer {KEY}").status_code == 200
    assert send(node, path, x_api_key=KEY).status_code == 200


def basic(password):
    return f"Basic {base64.b64encode(f'anyone:{password}'.encode()).decode()}"


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/openapi.json"])
def test_a_browser_is_asked_for_the_key_to_the_documentation(node, path):
    for offered in ("", basic("wrong"), "Basic !", "Basic a"):
        refused = send(node, path, authorization=offered)
        assert refused.status_code == 401
        assert refused.headers["www-authenticate"].startswith("Basic ")
    page = send(node, path, authorization=basic(KEY), origin=node.url)
    assert page.status_code == 200 and "openapi" in page.text


def test_the_password_that_a_browser_remembers_opens_nothing_else(node):
    refused = send(node, "/state", authorization=basic(KEY))
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")


def test_health_needs_no_key(node):
    assert send(node, "/health").json() == {"status": "ok"}


def test_a_refusal_is_in_the_routes_dialect(node):
    def refusal(path):
        return send(node, path, "POST").json()["error"]

    assert refusal("/v1/chat/completions")["code"] == "invalid_api_key"
    assert refusal("/v1/embeddings")["code"] == "invalid_api_key"
    assert refusal("/v1/messages")["type"] == "authentication_error"
    assert "API key" in refusal("/api/chat")


def test_the_key_is_not_shown(node):
    assert KEY not in node.output() + (node.home / "exo_log/exo.log").read_text()


@pytest.mark.parametrize(
    "origin", ["http://other.example", "null", f"{FRIEND}0", "http://127.0.0.1:1"]
)
def test_other_origins_are_refused(node, origin):
    for method in ("GET", "OPTIONS"):
        response = send(node, method=method, origin=origin, x_api_key=KEY)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


def test_the_nodes_own_pages_and_named_origins_are_allowed(node):
    assert send(node, origin=node.url, x_api_key=KEY).status_code == 200
    preflight = send(
        node, method="OPTIONS", origin=FRIEND, access_control_request_headers="x-api-key"
    )
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    for response, status in [
        (preflight, 200),
        (send(node, origin=FRIEND, x_api_key=KEY), 200),
        (send(node, origin=FRIEND), 401),
    ]:
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == FRIEND


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:52415", 200),
        ("[::1]:52415", 200),
        ("192.0.2.7", 200),
        ("studio.local:52415", 200),
        ("ui.example", 200),
        ("other.example:52415", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
        ("[", 403),
    ],
)
def test_the_host_header(node, host, status):
    assert send(node, host=host, origin=f"http://{host}", x_api_key=KEY).status_code == status
