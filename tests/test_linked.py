"""Prefill on one node and decode on another, with a real model."""

import json
import signal

import pytest

from support.models import MODEL
from support.waiting import wait_for

SETTINGS = {"ENABLE_DISAGGREGATION": "true", "EXO_TRACING_ENABLED": "true"}


def question(topic, sentences=40):
    facts = " ".join(f"The {topic} number {n} weighs {n * 7} grams." for n in range(sentences))
    return [{"role": "user", "content": f"{facts} What does number 3 weigh?"}]


def ask(node, messages, **fields):
    fields = {
        "temperature": 0,
        "max_tokens": 12,
        "logprobs": True,
        "use_prefix_cache": True,
    } | fields
    return node.post("/bench/chat/completions", model=MODEL, messages=messages, **fields)


def place_on(node):
    previews = node.get("/instance/previews", model_id=MODEL, node_ids=node.id)["previews"]
    instance_id = node.post("/instance", instance=previews[0]["instance"])["instance_id"]
    node.wait_until_ready(instance_id)
    return instance_id


def link(prefiller, decoder):
    """Returns the ids of the two instances."""
    ids = place_on(prefiller), place_on(decoder)
    decoder.post("/v1/instance-links", prefill_instances=ids[:1], decode_instances=ids[1:])
    for node in (prefiller, decoder):
        wait_for(lambda node=node: node.get("/v1/instance-links"), "the link")
    return ids


def tokens_in(node, trace, category):
    path = f"/v1/traces/{trace}"
    wait_for(lambda: node.http.get(path).is_success, "the trace")
    spans = (span for span in node.get(path)["traces"] if span["category"] == category)
    return sum(int(word) for span in spans for word in span["name"].split() if word.isdigit())


@pytest.mark.parametrize("count", [1, 2], ids=["one node", "two nodes"])
def test_the_prefiller_reads_a_long_prompt_and_the_reply_is_the_same(cluster, models_root, count):
    nodes = cluster.form(count, models=models_root, env=SETTINGS)
    prefiller, decoder = nodes[0], nodes[-1]
    prefill, _ = link(prefiller, decoder)
    linked = ask(prefiller, question("apple"))
    length = linked["generation_stats"]["prompt_tokens"]
    assert tokens_in(prefiller, linked["id"], "transfer") == length - 1
    assert tokens_in(prefiller, linked["id"], "prefill") == 1
    assert tokens_in(decoder, linked["id"] + "-prefill", "prefill") == length - 1

    follow_up = [*question("apple"), linked["choices"][0]["message"], question("pear", 1)[0]]
    assert tokens_in(decoder, ask(decoder, follow_up)["id"], "transfer") == 0
    wait_for(lambda: not decoder.state()["tasks"], "both sides to be idle")

    decoder.http.delete(f"/instance/{prefill}")
    assert decoder.get("/v1/instance-links") == []
    alone = ask(decoder, question("apple"), use_prefix_cache=False)
    assert alone["choices"][0]["logprobs"] == linked["choices"][0]["logprobs"]
    assert "did not finish" not in decoder.output()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_decoder_finishes_the_prompt_when_the_prefiller_is_lost(cluster, models_root, fault):
    decoder, prefiller = cluster.form(2, models=models_root, env=SETTINGS)
    link(prefiller, decoder)
    body = {"model": MODEL, "messages": question("plum", 110), "temperature": 0, "max_tokens": 12}
    text, reply_id = "", None
    with decoder.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "processed_tokens" in line and 'tokens":0' not in line)
        prefiller.process.send_signal(fault)
        for chunk in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
            text, reply_id = text + chunk["choices"][0]["delta"].get("content", ""), chunk["id"]
    assert (
        tokens_in(decoder, reply_id, "transfer") > 0 and tokens_in(decoder, reply_id, "prefill") > 1
    )
    assert "did not finish prefilling" in decoder.output()
    assert decoder.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"] == text


def test_hanging_up_stops_the_prefiller_too(cluster, models_root):
    prefiller, decoder = cluster.form(2, models=models_root, env=SETTINGS)
    link(prefiller, decoder)
    body = {"model": MODEL, "messages": question("fig", 450), "stream": True}
    with decoder.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        next(it for it in reply.iter_lines() if "processed_tokens" in it and 'tokens":0' not in it)
    wait_for(lambda: len(decoder.get("/v1/traces")["traces"]) == 2, "both sides to end")
    ids = [trace["taskId"] for trace in decoder.get("/v1/traces")["traces"]]
    assert tokens_in(decoder, max(ids, key=len), "prefill") < 4000
