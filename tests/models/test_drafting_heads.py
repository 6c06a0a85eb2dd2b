"""A model's own head drafts with no flag, on any split, and never changes or stops a reply."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from models import draft_heads
from models.draft_heads import FAMILIES
from support import tiny
from support.equivalence import BRIEF_PROMPTS, PROMPTS, SYSTEM, assert_same, requests
from support.models import folder_name
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import wait_for

ON, OFF = ({"EXO_CPU_KERNELS": kernels} for kernels in ("on", "off"))
USES_HEAD = "drafts come from the model's multi-token prediction head"
#: One of each kind of cache that a head has, and of layer that takes its drafts back.
SERVED = ["qwen3_5_moe", "nemotron_h", "glm_moe_dsa", "deepseek_v4", "gemma4-moe"]
#: Otherwise measured times decide, and a tiny model's head may not pay.
Drafting = partial(Runners, draft_tokens=3)


def counting(prompt=(1, 2, 3), **fields):
    """The reply repeats nothing, so prompt lookup has no drafts for it."""
    sampling = {"sampling": {"temperature": 0}, "top_logprobs": 0, "max_tokens": 48, "bench": True}
    return {"prompt": {"tokens": list(prompt)}} | sampling | fields


def write(name, folder, **options):
    """The family, its model's folder, and the settings that name its head's."""
    family = FAMILIES[name].untied()
    model, head = family.write_published(folder, *draft_heads.predictable(family), **options)
    return family, model, {"draft_head_dir": str(head)} if head else {}


def logs(runners):
    return [log.read_text() for log in runners.logs]


def assert_head_drafts(runners, request, expected):
    (events,) = runners.run(request)
    assert_same([events], [expected])
    ids = token_ids(events)
    assert len(set(zip(ids, ids[1:], ids[2:], strict=False))) == len(ids) - 2
    wait_for(lambda: runners.stats.get("accepted_tokens"), lambda: f"drafts: {runners.stats}")


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("env", [ON, OFF], ids=["kernels", "MLX"])
def test_drafts_are_accepted_and_replies_stay_the_same(name, env, tmp_path):
    family, folder, settings = write(name, tmp_path)
    whole = pipeline(0, family.layers)
    batch = requests(PROMPTS if env is ON else BRIEF_PROMPTS, max_tokens=16)
    with Drafting(folder, whole, tmp_path, env=env, speculation=False, **settings) as runners:
        alone, *plain = runners.run(counting(), *batch)
        assert "head" not in logs(runners)[0].replace(str(tmp_path), "")
    # An assistant reads the caches of both of this model's layers.
    splits = [whole] if family.head_config else [whole, pipeline(0, 1, family.layers)]
    for split in splits:
        with Drafting(folder, split, tmp_path, env=env, **settings) as runners:
            assert [USES_HEAD in log for log in logs(runners)] == [False, True][-len(split) :]
            assert_head_drafts(runners, counting(), alone)
            assert_same(runners.run(*batch), plain)
            again = runners.run(*batch)
            assert_same(again, plain)
            assert again[0][-1]["usage"]["cached_tokens"] >= len(SYSTEM)


def test_a_tensor_splits_first_rank_has_the_whole_head(tmp_path):
    _, folder, _ = write("qwen3_5_moe", tmp_path)
    with Drafting(folder, tensor(1, 1), tmp_path) as runners:
        assert [USES_HEAD in log for log in logs(runners)] == [True, False]
        assert_head_drafts(runners, counting(), *runners.run(counting(speculate=False)))


def test_an_assistant_drafts_only_on_a_rank_that_has_the_caches_it_reads(tmp_path):
    family = draft_heads.gemma("gemma4-shared", width=64, heads=2).untied()
    folder, head = family.write_published(tmp_path, *draft_heads.predictable(family))
    with Drafting(folder, pipeline(0, 1, 5), tmp_path, draft_head_dir=str(head)) as runners:
        (plain,) = runners.run(counting(speculate=False))
        assert_head_drafts(runners, counting(), plain)
    with Drafting(folder, tensor(1, 1), tmp_path, draft_head_dir=str(head)) as runners:
        assert "no draft head: the assistant reads the cache of layer 1" in logs(runners)[0]
        assert_same(runners.run(counting()), [plain])


def test_a_head_drafts_after_a_prompt_that_a_linked_instance_computed(tmp_path):
    family, folder, _ = write("qwen3_5", tmp_path)
    whole, request = pipeline(0, family.layers), counting([*tiny.tokens(60), 1])
    with (
        Drafting(folder, whole, tmp_path, speculation=False) as prefiller,
        Drafting(folder, whole, tmp_path, min_linked_tokens=20) as runners,
    ):
        (plain,) = prefiller.run(request | {"use_prefix_cache": False})
        runners.link(prefiller)
        assert_head_drafts(runners, request, plain)
        assert runners.stats["linked_hit_tokens"] == 60


def cut_short(head):
    file = head / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def changing(change):
    return lambda head: tiny.rewrite(head, change)


def without(name):
    return changing(lambda tensors: {key: tensors[key] for key in tensors if key != name})


def replacing(name, value):
    return changing(lambda tensors: tensors | {name: value})


def with_heads(count):
    def change(head):
        config = FAMILIES["gemma4-shared"].head_config["text_config"]
        tiny.reconfigure(head, {"text_config": config | {"num_attention_heads": count}})

    return change


ORDERING = "masked_embedding.token_ordering"


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("qwen3_5", cut_short, "model.safetensors"),
        ("qwen3_5", without("pre_fc_norm_hidden.weight"), "has no head for this model"),
        ("qwen3_5", without("layers.0.mlp.up_proj.weight"), "layers.0.mlp.up_proj"),
        ("qwen3_5", replacing("fc.weight", mx.zeros((32, 64))), "fc.weight has shape"),
        ("gemma4-shared", with_heads(8), "attention does not match the model's"),
        ("gemma4-shared", replacing(ORDERING, mx.arange(1, 289)), "names token 288 of 288"),
    ],
)
def test_a_model_runs_without_a_broken_head_and_says_why(name, damage, reason, tmp_path):
    family = FAMILIES[name]
    folder, head = family.write_apart(tmp_path, *family.seeded())
    damage(head)
    with Drafting(
        folder, pipeline(0, family.layers), tmp_path, draft_head_dir=str(head)
    ) as runners:
        (line,) = (line for line in logs(runners)[0].splitlines() if "no draft head" in line)
        assert reason in line
        assert len(token_ids(runners.run(counting(max_tokens=4))[0])) == 4


@pytest.mark.parametrize("env", [ON, OFF], ids=["kernels", "MLX"])
def test_a_head_whose_logits_are_not_numbers_changes_nothing(env, tmp_path):
    family, folder, _ = write("qwen3_5_moe", tmp_path)
    replacing("mtp.fc.weight", mx.full((64, 128), np.nan))(folder)
    with Drafting(folder, pipeline(0, family.layers), tmp_path, env=env) as runners:
        assert_same(runners.run(counting()), runners.run(counting(speculate=False)))
        wait_for(lambda: runners.stats.get("queried_tokens") == 6, "a heartbeat")
        assert runners.stats["accepted_tokens"] == 0


def test_a_head_gives_way_to_the_context_when_memory_is_short(tmp_path):
    family, folder, _ = write("qwen3_5", tmp_path)
    stages = pipeline(0, 1, family.layers)
    # It is the scratch space of a chunk and the weights, with room for under 2,048 tokens.
    tight = 256 * 64 * 4 * 32 + 700_000
    with Drafting(folder, stages, tmp_path, memory_budget=tight) as runners:
        assert "no draft head: there is too little memory" in logs(runners)[1]
        plain = runners.run(counting())
    with Drafting(folder, stages, tmp_path) as runners:
        assert_head_drafts(runners, counting(), *plain)
        runners.send({"set_budget": {"bytes": tight}}, rank=1)
        assert runners.receive() == "budget_applied"
        assert "the draft head is unloaded" in logs(runners)[1]
        assert_same(runners.run(counting()), plain)


MODEL, HEAD = "me/counter", "me/counter-MTP"
CARD = f"""
model_id = "{MODEL}"
draft_head_repo = "{HEAD}"
tasks = ["TextGeneration"]
backends = ["MlxMetal", "MlxCuda", "MlxCpu"]
n_layers = 2
hidden_size = 64
supports_tensor = false
storage_size = {{ in_bytes = 1000000 }}
"""


def test_the_last_rank_fetches_the_head_that_a_card_names(cluster, hub, tmp_path):
    family = FAMILIES["qwen3_5"].untied()
    tensors = draft_heads.predictable(family)
    hub.models[MODEL], hub.models[HEAD] = family.write_apart(
        tmp_path, *tensors, shards=4, index=True
    )
    (hub.models[HEAD] / "tokenizer.json").unlink()
    tiny.reconfigure(hub.models[HEAD], {"model_type": "qwen3_5_mtp"})
    nodes = [cluster.prepare(hub=hub.url, env={"EXO_DRAFT_TOKENS": 3}) for _ in range(2)]
    for node in nodes:
        (node.home / "custom_model_cards").mkdir()
        (node.home / "custom_model_cards" / "counter.toml").write_text(CARD)
        node.start(wait=False)
    cluster.wait_until_joined([node.wait_until_up() for node in nodes])
    instance = nodes[0].place(MODEL, min_nodes=2, sharding="Pipeline")

    (placed,) = nodes[0].state()["instances"][instance].values()
    assignments = placed["shardAssignments"]
    shards = {
        node: assignments["runnerToShard"][assignments["nodeToRunner"][node.id]] for node in nodes
    }
    shards = {node: next(iter(shard.values())) for node, shard in shards.items()}
    first, last = sorted(nodes, key=lambda node: shards[node]["deviceRank"])
    size = (hub.models[HEAD] / "model.safetensors").stat().st_size
    assert shards[last]["modelCard"]["profile"]["draftHead"]["layer"]["bytes"] == size
    has_head = [(it.home / "models" / folder_name(HEAD)).exists() for it in (first, last)]
    assert has_head == [False, True]
    assert HEAD not in last.command("ls").stdout

    body = {"model": MODEL, "prompt": [1, 2, 3], "max_tokens": 48, "temperature": 0}
    first.post("/v1/completions", **body)

    def accepted():
        lines = first.http.get("/metrics").text.splitlines()
        counts = (it for it in lines if it.startswith("exo_spec_decode_num_accepted_tokens_total"))
        return sum(float(line.split()[-1]) for line in counts)

    wait_for(accepted, "accepted drafts")


def test_a_launch_goes_ahead_of_a_head_that_stalls(cluster, hub, tmp_path):
    family = FAMILIES["qwen3_5"].untied()
    folder, hub.models[HEAD] = family.write_apart(tmp_path, *draft_heads.predictable(family))
    models = tmp_path / "models"
    models.mkdir()
    folder.rename(models / folder_name(MODEL))
    hub.hold_at = 0
    node = cluster.prepare(models=models, hub=hub.url)
    (node.home / "custom_model_cards").mkdir()
    (node.home / "custom_model_cards" / "counter.toml").write_text(CARD)
    node.start(wait=False)
    cluster.wait_until_joined([node.wait_until_up()])
    node.place(MODEL)
    node.post("/v1/completions", model=MODEL, prompt=[1, 2, 3], max_tokens=4)

    weights = node.home / "models" / folder_name(HEAD) / "model.safetensors"
    assert not weights.exists()
    hub.released.set()
    wait_for(weights.exists, "the head, for the next load")
