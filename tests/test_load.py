"""Many requests at once, through real nodes: nothing crosses over, leaks or is done twice."""

import json
from concurrent.futures import ThreadPoolExecutor

from support.models import ANSWER, MODEL, QUESTION, STORY, variant_of
from support.waiting import wait_for

CHAT = "/v1/chat/completions"


def stream(node, body, hang_up_after=None):
    text = ""
    with node.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        assert response.status_code == 200
        lines = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        for count, line in enumerate(lines):
            if count == hang_up_after:
                return None
            text += json.loads(line)["choices"][0]["delta"].get("content", "")
    return text


def test_32_streams_on_two_nodes_neither_cross_nor_leak(cluster, models_root):
    nodes = cluster.form(2, models=models_root)
    nodes[0].place(min_nodes=2)

    def body(number):
        messages = [{"role": "user", "content": f"Repeat this number: {7000 + 37 * number}"}]
        return {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 16}

    def run(number):
        if number % 4 == 3:
            # It would hold its slot until the context is full.
            endless = {"max_tokens": None, "logit_bias": {"2": -100}}
            return stream(nodes[number % 8 // 4], body(number) | endless, hang_up_after=3)
        return stream(nodes[number % 2], body(number))

    with ThreadPoolExecutor(32) as pool:
        replies = dict(enumerate(pool.map(run, range(32))))
    whole = {number: text for number, text in replies.items() if text is not None}
    assert len(whole) == 24 and len(set(whole.values())) > 12
    # All eight that hung up would have to be running for this to wait.
    assert whole == {number: stream(nodes[0], body(number)) for number in whole}

    def is_idle():
        state = nodes[0].state()
        return not state["tasks"] and all("RunnerReady" in it for it in state["runners"].values())

    wait_for(is_idle, "every request to end")


def cached_tokens(node, messages):
    body = {"model": MODEL, "messages": messages, "max_tokens": 4, "temperature": 0}
    return node.post(CHAT, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_conversation_returns_to_the_instance_that_has_its_prefix(cluster, models_root):
    node = cluster.start(models=models_root)
    node.place(), node.place()
    talk = [{"role": "user", "content": "Count these. " + "apple pear " * 50}]
    endless = {"model": MODEL, "messages": STORY, "logit_bias": {"2": -100}, "stream": True}
    # The first instance is busy, so the conversation starts on the second.
    with node.http.stream("POST", CHAT, json=endless) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data: "))
        assert cached_tokens(node, talk) == 0
    wait_for(lambda: not node.state()["tasks"], "both instances to be idle")
    talk += [{"role": "assistant", "content": "Many."}, *QUESTION]
    assert cached_tokens(node, talk) > 100


def test_choices_share_one_prefill(served):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Name a colour. " * 30}]}

    def cached():
        lines = served.http.get("/metrics").text.splitlines()
        return next(int(float(line.split()[1])) for line in lines if line.startswith("exo_cached"))

    before = cached()
    reply = served.post(CHAT, **body, n=4, max_tokens=8, temperature=1.5, seed=1)
    assert len({choice["message"]["content"] for choice in reply["choices"]}) > 1
    assert cached() - before >= 3 * (reply["usage"]["prompt_tokens"] - 1)


def test_a_draft_model_and_8_bit_caches_from_the_command_line(
    cluster, models_root, model_dir, tmp_path
):
    draft = variant_of(model_dir, tmp_path / "drafts", "test/draft")
    flags = ("--draft-model", "test/draft", "--kv-bits", "8")
    node = cluster.start(*flags, models=f"{models_root}:{draft.parent}")
    assert node.reply(QUESTION) == ANSWER
    log = (node.home / "exo_log/runner_log/stderr.log").read_text()
    assert f"drafts come from {draft}" in log and "8-bit cache" in log


def test_a_missing_draft_model_is_reported_and_done_without(cluster, models_root):
    node = cluster.start("--draft-model", "test/absent", models=models_root)
    assert node.reply(QUESTION) == ANSWER
    assert "cannot use the draft model test/absent" in node.output()
