"""States, events and placements recorded from exo, and the calls of published chat templates."""

import json

import pytest

import exo_rs
from models.cases import CASES
from support import shared, tiny
from support.nodes import variant
from support.runners import Runners, pipeline

GENERATION_TASKS = ("TextGeneration", "ImageGeneration", "ImageEdits")
#: exo refuses these for its order of filters, and for an uneven split of heads.
ONLY_WE_PLACE = {"backend_filtered_after_smallest", "tensor_kv_indivisible"}
#: Each has a rank that overflows its node.
ONLY_EXO_PLACES = {"jaccl4_tensor", "tensor_ignores_per_node_memory"}


def response(name):
    return json.loads((shared.CONTRACT / "wire" / f"{name}.json").read_text())["response"]


def vectors(name, count):
    lines = (shared.CONTRACT / "vectors" / f"{name}.jsonl").read_text().splitlines()
    assert len(lines) == count
    return [json.loads(line) for line in lines]


def read_state(fields):
    return exo_rs.State.from_json(json.dumps(fields))


def folded(events):
    state = exo_rs.State()
    for event in events:
        state = state.apply(json.dumps(event))
    return state


@shared.needs_contract
def test_recorded_states_come_back_unchanged():
    names = ["empty", "mid_download", "one_node_generating", "one_node_ready", "two_nodes_pipeline"]
    states = [response(f"state_{name}") for name in names]
    states += [vector["state"] for vector in vectors("reducer", 28)]
    for state in states:
        assert json.loads(read_state(state).to_json()) == state


@shared.needs_contract
def test_recorded_events_are_read():
    events = response("events_sample")
    assert len(events) == 44
    state = folded({"idx": index, "event": event} for index, event in enumerate(events))
    assert state.last_event_applied_idx == len(events) - 1


def comparable(state, events):
    """A state's JSON in one order, and without what exo never removes from it: the runners and
    worker tasks of placements that have ended, and the identities of nodes that have left."""
    state, placed = json.loads(state.to_json()), {}
    for name, fields in (variant(indexed["event"]) for indexed in events):
        ended = None
        if name == "InstanceCreated":
            instance = variant(fields["instance"])[1]
            if placed.get(instance["instance_id"]) != instance:
                ended = placed.get(instance["instance_id"])
            placed[instance["instance_id"]] = instance
        elif name == "InstanceDeleted":
            ended = placed.pop(fields["instance_id"], None)
        elif name == "NodeTimedOut":
            state["nodeIdentities"].pop(fields["node_id"], None)
        if ended:
            forget_placement(state, ended)
    state["topology"]["nodes"].sort()
    for cycle in state["thunderboltBridgeCycles"]:
        cycle.sort()
    return state


def forget_placement(state, instance):
    for runner in instance["shard_assignments"]["runner_to_shard"]:
        state["runners"].pop(runner, None)
        state["prefillServerPorts"].pop(runner, None)
    for task_id, task in list(state["tasks"].items()):
        kind, fields = variant(task)
        if fields["instanceId"] == instance["instance_id"] and kind not in GENERATION_TASKS:
            del state["tasks"][task_id]


@shared.needs_contract
def test_the_reducer_reaches_exos_states():
    for vector in vectors("reducer", 28):
        events = vector["events"]
        expected = comparable(read_state(vector["state"]), events)
        assert comparable(folded(events), events) == expected, vector["name"]


def outline(instance):
    """An instance's transport, its kinds of shard, and its nodes."""
    transport, fields = variant(instance)
    assignments = fields["shardAssignments"]
    kinds = {variant(shard)[0] for shard in assignments["runnerToShard"].values()}
    return transport, kinds, set(assignments["nodeToRunner"])


@shared.needs_contract
def test_what_exo_places_is_placed_alike():
    for vector in vectors("placement", 48):
        name, theirs = vector["name"], vector.get("result")
        arguments = read_state(vector["state"]), json.dumps(vector["command"])
        try:
            ours = json.loads(exo_rs.place(*arguments, vector.get("requiredNodes")))
        except exo_rs.PlacementError:
            ours = None
        assert (ours is not None and theirs is None) == (name in ONLY_WE_PLACE), name
        assert (ours is None and theirs is not None) == (name in ONLY_EXO_PLACES), name
        if ours and theirs:
            transport, kinds, nodes = outline(theirs)
            assert outline(ours)[:2] == (transport, kinds), name
            if kinds == {"PipelineShardMetadata"}:
                assert outline(ours)[2] == nodes, name


@shared.needs_templates
def test_every_published_template_is_found():
    assert len(shared.published_templates()) == 17


@pytest.mark.parametrize("path", shared.published_templates())
def test_a_published_template_has_its_own_call_read_back(path, tmp_path):
    config = CASES["qwen3"].config | {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    folder = tiny.write(tmp_path / "model", config)
    (folder / "chat_template.jinja").write_text(path.read_text())
    arguments = {"code": "007", "count": 7, "flag": True, "more": {"list": ['a\n"b"', 1.5]}}
    types = {"code": "string", "count": "integer", "flag": "boolean", "more": "object"}
    schema = {"type": "object", "properties": {key: {"type": it} for key, it in types.items()}}
    function = {"name": "find", "description": "Finds.", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    call = {"id": "1", "function": {"name": "find", "arguments": arguments}}
    history = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
    ]
    tokenizer = exo_rs.Tokenizer.load(folder)
    turn = tokenizer.render(history, tools=tools).partition("QUESTION")[2].partition("RESULT")[0]
    # Llama's calls have no marker, so they count only at the start of a reply.
    turn = turn.split("assistant<|end_header_id|>")[-1]

    # The turn is replayed as the start of a reply, which the model can only end.
    chat = {"messages": history[:1], "tools": tools, "enable_thinking": False}
    replayed = tokenizer.encode(turn.replace("<end>", ""))
    sampling = {"temperature": 0, "logit_bias": {tiny.END: 100}}
    with Runners(folder, pipeline(0, 1), tmp_path) as runners:
        (events,) = runners.run(
            {"prompt": {"chat": chat}, "resume": replayed, "sampling": sampling}
        )
    calls = [(it["name"], json.loads(it["arguments"])) for it in events[-1]["tool_calls"]]
    assert calls == [("find", arguments)]
