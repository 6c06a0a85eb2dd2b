"""`exo_rs` as a notebook uses it: the example, made-up clusters, and reprs."""

import asyncio
import contextlib
import json
import uuid
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import exo_rs
from diffusion import folders
from support.models import ANSWER, MODEL, QUESTION
from support.nodes import environment, free_port
from support.waiting import DEADLINE_SECONDS

TOUR = Path(__file__).resolve().parents[1] / "examples" / "tour.ipynb"
LLAMA = "llama-3.3-70b-instruct-8bit"
GIB = 1 << 30


def shown(cell):
    return "".join(out.get("text") or out["data"]["text/plain"] for out in cell.outputs)


def test_the_tour_runs_in_a_kernel(tmp_path, models_root):
    tour = nbformat.read(TOUR, as_version=4)
    nbformat.validate(tour)
    cells = [cell for cell in tour.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    # Checked before it runs, since another node would reach the network.
    (start,) = (cell for cell in cells if "Node.start" in cell.source)
    assert 'interfaces=["lo"]' in start.source and 'namespace=f"tour-{uuid' in start.source
    start.source = start.source.replace("52423", str(free_port()))

    env = environment(
        HOME=tmp_path, EXO_MODELS_READ_ONLY_DIRS=models_root, EXO_OFFLINE="true", EXO_THREADS=1
    )
    NotebookClient(tour, timeout=DEADLINE_SECONDS).execute(env=env, cwd=str(tmp_path))

    def output(code):
        (cell,) = (cell for cell in cells if code in cell.source)
        return shown(cell)

    assert output("model.chat(") == output("node.chat(") == ANSWER
    assert "30 layers" in output("Model.load") and "generation_tps" in output("reply.stats")
    assert output("model.hidden_states(") == "[(3, 5, 576), (3, 1, 576)]"
    assert "cluster of 1" in output("Node.start") and "'warnings': []" in output("node.cluster()")
    assert "GiB free" in output("state_json") and "Runner" in output("state_json")
    assert "32 layers" in output("snapshot.plan")
    assert "studio" in output("plan(LLAMA)") and "laptop" in output("plan(LLAMA)")
    assert "84.0 GiB is available in all" in output("deepseek")
    wifi, *_, rdma = output("plans(LLAMA)").splitlines()
    assert "Pipeline" in wifi and "Tensor" in rdma
    assert (tmp_path / ".exo-tour" / "node_id").exists()


def test_a_made_up_cluster_is_an_ordinary_state():
    state = exo_rs.State.made_up({"big": 56, "small": {"memory": 28, "backend": "cuda"}})
    assert exo_rs.State.from_json(state.to_json()) == state
    plan = state.plan(LLAMA)
    assert (plan.sharding, plan.instance_meta) == ("Pipeline", "MlxRing")
    assert sorted(plan.nodes) == ["big", "small"] and plan.context_tokens >= 2048
    assert plan.memory["small"] <= 28 * GIB < plan.memory["big"] <= 56 * GIB
    shards = plan.instance["MlxRingInstance"]["shardAssignments"]["runnerToShard"]
    card = next(iter(shards.values()))["PipelineShardMetadata"]["modelCard"]
    assert state.plan(card).memory == plan.memory
    placed = json.loads(exo_rs.place(state, json.dumps({"model_card": card})))
    assert set(placed["MlxRingInstance"]["hostsByNode"]) == {"big", "small"}


def test_plans_follow_links_and_speeds():
    def plans(link, speed=400):
        machines = {name: {"memory": 100, "speed": speed} for name in "ab"}
        return exo_rs.State.made_up(machines, link=link).plans(LLAMA)

    def kinds(link):
        return sorted((len(one.nodes), one.sharding, one.instance_meta) for one in plans(link))

    ring = [(1, "Pipeline", "MlxRing"), (2, "Pipeline", "MlxRing"), (2, "Tensor", "MlxRing")]
    assert kinds("thunderbolt") == ring
    assert kinds("rdma") == sorted([*ring, (2, "Pipeline", "MlxJaccl"), (2, "Tensor", "MlxJaccl")])
    speeds = [plan.tokens_per_second for plan in plans("rdma")]
    assert speeds == sorted(speeds, reverse=True)
    times = [1 / plans("wifi", speed)[0].tokens_per_second for speed in (200, 400, 800)]
    # Reading the weights takes half as long each time, and the rest is fixed.
    assert times[0] - times[1] == pytest.approx(2 * (times[1] - times[2]))
    assert times[0] > times[1] > 1 / speeds[0]


@pytest.mark.parametrize(
    ("nodes", "link", "words"),
    [
        ({}, "wifi", "from 1 to 128"),
        ([8, 8], "wifi", "a dict from names to GiB"),
        ({"a": "8GB"}, "wifi", "a: memory must be a number"),
        ({"a": -1}, "wifi", "above 0"),
        ({"a": {"memory": 8, "sped": 1}}, "wifi", "sped"),
        ({"a": {"memory": 8, "backend": "tpu"}}, "wifi", "metal"),
        ({"a": 8}, "usb", "thunderbolt"),
    ],
)
def test_a_bad_made_up_cluster_is_refused(nodes, link, words):
    with pytest.raises(exo_rs.InvalidRequestError, match=words):
        exo_rs.State.made_up(nodes, link=link)


def test_a_model_that_cannot_be_planned():
    state = exo_rs.State.made_up({"a": 8})
    assert state.plans(LLAMA) == []
    with pytest.raises(exo_rs.PlacementError, match=r"a has 8\.0 GiB"):
        state.plan(LLAMA)
    with pytest.raises(exo_rs.ModelNotFoundError, match="Did you mean"):
        state.plan("lama-3.2-1b")


async def test_every_public_object_has_a_helpful_repr(tmp_path, model_dir):
    network = {"namespace": uuid.uuid4().hex, "interfaces": ["lo"]}
    port = free_port()
    session, handle = exo_rs.SessionHandle.new(
        "abc", listen_port=port, discovery_service_port=free_port(), **network
    )
    node = await exo_rs.Node.start(
        home=tmp_path, zenoh_port=0, discovery_port=free_port(), offline=True, **network
    )
    model = await asyncio.to_thread(exo_rs.Model.load, model_dir, threads=1)
    reply = model.chat(QUESTION, max_tokens=2, temperature=0)
    piece, _ = next(reply), reply.read()
    generation = node.chat(MODEL, QUESTION)
    state = exo_rs.State.made_up({"studio": 96})
    pidfile = exo_rs.Pidfile(tmp_path / "mine.pid", 0o600)
    with contextlib.closing(exo_rs.Model.load(folders.folder("qwen-image"))) as image_model:
        image = image_model.generate_image("A fox", size="64x64", steps=1, seed=3)
    telling = [
        (image, "64x64 png, seed 3"),
        (node, node.id),
        (generation, generation.command_id),
        (node.power_meter(), "report()"),
        (model, "30 layers"),
        (reply, "2 tokens"),
        (piece, '"The"'),
        (exo_rs.Tokenizer.load(model_dir), "49152 tokens"),
        (state, "nodes=1"),
        (state.plan(LLAMA), "studio 80 layers"),
        (pidfile, 'mine.pid": locked'),
        (handle, f"node abc: port {port}, 0 peers"),
        (session, "node abc"),
        (session.last_value_publisher("a/b"), "a/b"),
        (session.last_value_subscriber("a/*"), "a/*"),
        (session.last_value_aggregator("load"), "load/"),
        (session.storage_interface(), "node abc"),
        (session.storage_interface().get_many("k/**"), "k/**"),
        (exo_rs.FromSwarm.Message("news", b"123"), '"news": 3 bytes'),
        (exo_rs.FromSwarm.Connection(False, node_id="def"), "node def left"),
    ]
    try:
        for thing, words in telling:
            assert words in repr(thing) and type(thing).__name__.split("_")[-1] in repr(thing)
    finally:
        for thing in (generation, model, handle, pidfile):
            thing.close()
        await node.shutdown()
    assert "closed" in repr(handle) and "closed" in repr(pidfile)

    public = (getattr(exo_rs, name) for name in dir(exo_rs) if not name.startswith("_"))
    for kind in (one for one in public if isinstance(one, type)):
        if issubclass(kind, Exception):
            assert kind.__name__ in repr(kind("why")) and "why" in repr(kind("why"))
        else:
            assert any(isinstance(thing, kind) for thing, _ in telling), kind
