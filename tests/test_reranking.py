"""`/v1/rerank`, from real nodes and a real cross-encoder."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from support import minilm, msmarco
from support.msmarco import DOCUMENTS, MODEL, QUERY
from support.nodes import Cluster
from support.waiting import wait_for

LOGITS = np.array(msmarco.LOGITS[QUERY])
ORDER = np.argsort(-LOGITS).tolist()
BODY = {"model": MODEL, "query": QUERY, "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def node(tmp_path_factory, msmarco_dir, minilm_dir, models_root):
    with closing(Cluster(tmp_path_factory.mktemp("reranking"))) as cluster:
        yield cluster.start(models=models_root)
        assert "Traceback" not in cluster.nodes[0].output()


def rerank(node, path="/v1/rerank", **fields):
    response = node.http.post(path, json=BODY | fields)
    assert response.status_code == 200, response.text
    return response.json()


def column(reply, name):
    return [result[name] for result in reply["results"]]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_the_reply_has_what_each_client_reads(node, path):
    reply = rerank(node, path)
    assert column(reply, "index") == ORDER
    expected = 1 / (1 + np.exp(-LOGITS[ORDER]))
    assert column(reply, "relevance_score") == pytest.approx(expected, rel=0.02)
    assert column(reply, "document") == [{"text": DOCUMENTS[index]} for index in ORDER]
    assert reply["id"] and reply["model"] == MODEL
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] > 512


def test_each_clients_fields(node):
    objects = [{"text": text, "id": 7} for text in DOCUMENTS[:2]]
    reply = rerank(node, documents=objects, top_n=1, return_documents=False, rank_fields=["text"])
    (best,) = reply["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(1, abs=1e-3)}
    assert column(rerank(node, documents=objects), "document") == objects[::-1]
    raw = rerank(node, documents=DOCUMENTS[:2], use_activation=False, top_n=0)
    assert column(raw, "relevance_score") == pytest.approx(LOGITS[[1, 0]], abs=0.02)
    assert len(rerank(node, documents=["a", "b"], top_n=9)["results"]) == 2
    # The query has 7 tokens, and the tokenizer adds 3.
    for fields in ({"max_tokens_per_doc": 10}, {"truncate_prompt_tokens": 20}):
        assert rerank(node, documents=DOCUMENTS[-1:], **fields)["usage"]["prompt_tokens"] == 20


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"documents": []}, "documents", "1 to 2048 documents, not 0"),
        ({"documents": ["a"] * 2049}, "documents", "not 2049"),
        ({"query": None}, "query", "query"),
        ({"truncation": False}, "documents", "maximum context length is 512"),
        ({"truncate_prompt_tokens": 3}, "query", "no room"),
        ({"instruction": "Count"}, "instruction", "takes no instruction"),
        ({"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ({"relevant_spans": {"mode": "enabled"}}, "relevant_spans", "not supported"),
        ({"model": minilm.MODEL}, "model", f"is not a reranker; use one such as {MODEL}"),
    ],
)
def test_bad_input_is_named(node, fields, param, complaint):
    response = node.http.post("/v1/rerank", json=BODY | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert complaint in error["message"]


def test_a_cross_encoder_makes_no_vectors(node):
    response = node.http.post("/v1/embeddings", json={"model": MODEL, "input": "Hi"})
    assert response.status_code == 400
    assert "It is a reranker, for /v1/rerank" in response.json()["error"]["message"]


def test_one_from_the_hub_is_known_by_its_files_and_outlives_its_runner(cluster, hub, msmarco_dir):
    hub.models["me/ranker"] = msmarco_dir
    node = cluster.start(hub=hub.url)
    assert node.post("/models/add", model_id="me/ranker")["tasks"] == ["TextRanking"]
    node.place("me/ranker")
    texts = [f"{number} " * 50 for number in range(400)]
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(rerank, node, model="me/ranker", documents=texts)
        wait_for(lambda: "exo_requests_generating 1" in node.http.get("/metrics").text, "a score")
        os.kill(*node.runner_pids(), signal.SIGKILL)
        assert not batch.done()
        results = sorted(batch.result()["results"], key=lambda result: result["index"])
    assert [result["index"] for result in results] == list(range(len(texts)))
    again = rerank(node, model="me/ranker", documents=texts[::57])
    scores = [result["relevance_score"] for result in results[::57]]
    assert column(again, "relevance_score") == sorted(scores, reverse=True)
