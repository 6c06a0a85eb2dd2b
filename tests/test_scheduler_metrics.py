"""What `/metrics` says of the schedulers on its node."""

from prometheus_client.parser import text_string_to_metric_families

from support.models import MODEL
from support.waiting import wait_for

VERSE = "One fish, two fish, red fish, blue fish. " * 4


def scheduler_metrics(node):
    """By name, with the tier after it where there is one."""
    families = text_string_to_metric_families(node.http.get("/metrics").text)
    return {
        sample.name.removeprefix("exo_") + sample.labels.get("tier", ""): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("model") == MODEL and sample.labels["instance_id"]
    }


def test_hits_drafts_and_cache_use_are_counted(cluster, models_root):
    node = cluster.start(models=models_root, env={"EXO_DRAFT_TOKENS": 3})
    body = {"model": MODEL, "prompt": VERSE, "max_tokens": 30, "temperature": 0}
    # The reply repeats one token, so prompt lookup is always right.
    body |= {"logit_bias": {"100": 100}}
    usages = [node.post("/v1/completions", **body)["usage"] for _ in range(2)]
    length = usages[0]["prompt_tokens"]

    def settled():
        found = scheduler_metrics(node)
        has_both = found.get("prefix_cache_queries_total") == 2 * length
        return has_both and found["num_requests_running"] == 0 and found

    metrics = wait_for(settled, lambda: f"a heartbeat: {scheduler_metrics(node)}")
    hits = [metrics[f"prefix_cache_hits_total{tier}"] for tier in ("memory", "disk", "linked")]
    assert hits == [length - 1, 0, 0]
    drafts, proposed, accepted = (
        metrics[f"spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts <= proposed == accepted < 2 * 30
    assert metrics["kv_cache_usage_perc"] == 0 < metrics["prefix_cache_usage_perc"] < 1
    assert metrics["num_requests_waiting"] == metrics["num_preemptions_total"] == 0
