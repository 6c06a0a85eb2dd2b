"""The ranks of a split get ready for a step before its input is there, and answer as one rank does.

Each test holds one rank in a wait for the device, and sees how far the others get.
"""

import signal
import sys
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np
import pytest

from models.test_llama import LLAMA
from support import preload, tiny
from support.disk import BLOCK, DiskRunners
from support.equivalence import BRIEF_PROMPTS, assert_same, requests
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import DEADLINE_SECONDS, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")

both_transports = pytest.mark.parametrize("over_mlx", [0, 1], ids=["link", "mlx"])
REQUESTS = requests(BRIEF_PROMPTS, max_tokens=8, speculate=False, use_prefix_cache=False)
#: Its prompt is one step.
REQUEST = REQUESTS[3]
NORMS_IN_A_LAYER = 2
#: With one layer. Each step samples, so it has the head's norm too.
NORMS_ON_LAST_RANK = NORMS_IN_A_LAYER + 1
#: Quick even on MLX's scalar operations.
NARROW = LLAMA | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
#: The shortest prefix that goes to the disk.
SAVED_TOKENS = 1024


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return preload.build("step_gate", tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("ahead") / "model", LLAMA)


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    """By compute path, one rank's replies to each request alone."""
    replies, logs = {}, tmp_path_factory.mktemp("logs")
    for kernels in ("on", "off"):
        with Runners(folder, pipeline(0, 3), logs, env={"EXO_CPU_KERNELS": kernels}) as runners:
            replies[kernels] = [runners.run(request)[0] for request in REQUESTS]
    return replies


class Gated(Runners):
    def _spawn(self, log, env):
        return super()._spawn(log, env | {"STEP_GATE": log.with_suffix(".gate")})

    def mark(self):
        self.marks = [log.stat().st_size for log in self.logs]

    def events(self, rank):
        """What the rank has done since the latest `mark`, each with its array."""
        lines = self.logs[rank].read_bytes()[self.marks[rank] :].decode().split("\n")[:-1]
        return [tuple(line.split()[1:]) for line in lines if line.startswith("step_gate")]

    def count(self, rank, *kinds):
        return sum(kind in kinds for kind, _ in self.events(rank))

    @contextmanager
    def holding(self, rank, request=REQUEST, norms=0):
        """Begins a reply, with that rank held once it has built so many norms. Gives a list that
        then gets the reply's events."""
        # Ranks are idle once an answer that needs no further step has come.
        self.run(REQUEST | {"max_tokens": 1})
        gate, events = self.logs[rank].with_suffix(".gate"), []
        self.mark()
        gate.write_text(str(self.logs[rank].read_text().count("step_gate norm") + norms))
        self.send({"generate": {"id": next(self.ids), "request": {"model": "any"} | request}})
        yield events
        gate.unlink()
        while not events or events[-1]["type"] not in ("finished", "failed"):
            events.append(self.receive()["event"]["event"])


class SlowFollowers(Gated):
    """Rank 0 then has time to send runs behind runs."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, draft_tokens=1, **settings)

    def _spawn(self, log, env):
        delay = 3000 if self.processes else None
        return super()._spawn(log, env | {"STEP_GATE_MICROSECONDS": delay})


@pytest.fixture
def start(folder, library, tmp_path):
    def start(split, kernels, over_mlx=0):
        env = {"LD_PRELOAD": library, "EXO_CPU_KERNELS": kernels, "EXO_PIPELINE_OVER_MLX": over_mlx}
        return Gated(folder, split, tmp_path, env=env)

    return start


@both_transports
@pytest.mark.parametrize("kernels", ["on", "off"])
def test_pipeline_ranks_build_their_graphs_ahead(start, expected, kernels, over_mlx):
    with start(pipeline(0, 1, 2, 3), kernels, over_mlx) as runners:
        with runners.holding(0) as events:
            wait_for(lambda: runners.count(2, "norm", "node"), "the last rank to build its graph")
            assert runners.count(0, "wait") <= 1
        assert_same([events], expected[kernels][3:])

        if kernels == "off":
            # In the second step, since rank 0 builds nothing ahead while a prompt is in flight.
            with runners.holding(2, norms=NORMS_ON_LAST_RANK + 1) as events:
                three_steps = 3 * NORMS_IN_A_LAYER
                wait_for(lambda: runners.count(0, "norm") == three_steps, "rank 0 to build ahead")
            assert_same([events], expected[kernels][3:])
        assert_same(runners.run(*REQUESTS), expected[kernels])


def test_tensor_ranks_queue_a_step_before_the_token_is_read(start, expected):
    with start(tensor(1, 1, 1), "off") as runners:
        with runners.holding(0) as events:
            wait_for(
                lambda: all(runners.count(rank, "queue") == 2 for rank in range(3)),
                "every rank to queue the second step",
            )
            assert runners.count(0, "wait") <= 1
        assert_same([events], expected["off"][3:])
        # A follower then waits for the step before the one that it has just queued.
        calls = [event for event in runners.events(2) if event[0] in ("queue", "wait")]
        pairs = pairwise(calls)
        assert any((a, b) == ("queue", "wait") and new != old for (a, new), (b, old) in pairs)


@both_transports
def test_the_last_rank_skips_void_runs(library, over_mlx, tmp_path):
    def perturb(_, values):
        return values * (1 + 0.2 * np.random.default_rng(1).standard_normal(values.shape))

    config = NARROW | {"num_hidden_layers": 3}
    folder = tiny.write(tmp_path / "model", config)
    draft = tiny.write(tmp_path / "draft", config, adjust=perturb)
    env = {"LD_PRELOAD": library, "EXO_CPU_KERNELS": "off", "EXO_PIPELINE_OVER_MLX": over_mlx}
    sampled = [
        REQUEST | {"sampling": {"seed": seed, "temperature": 0.5}, "max_tokens": 40}
        for seed in range(3)
    ]
    split = pipeline(0, 1, 2, 3)
    with SlowFollowers(folder, split, tmp_path, env=env, draft_model=str(draft)) as runners:
        plain = runners.run(*sampled)
        speculative = [request | {"speculate": True} for request in sampled]

        def has_skipped():
            runners.mark()
            assert_same(runners.run(speculative[0]), plain[:1])
            # Its answer comes after every run that was still in flight.
            runners.run(REQUEST | {"max_tokens": 1})
            last_ranks_steps = runners.count(2, "norm") / NORMS_ON_LAST_RANK
            return last_ranks_steps < runners.count(1, "norm") / NORMS_IN_A_LAYER

        wait_for(has_skipped, "a run that only the last rank knows to be void")
        assert_same(runners.run(*speculative), plain)


@both_transports
def test_a_reply_is_the_same_if_a_rank_dies_under_overlapped_runs(library, over_mlx, tmp_path):
    config = NARROW | {"num_hidden_layers": 3}
    folder, draft = (tiny.write(tmp_path / name, config) for name in ("model", "draft"))
    # A perfect draft model, and nothing for prompt lookup, so that no rank skips a run.
    sampling = {"temperature": 2, "min_p": 0, "seed": 1, "presence_penalty": 1}
    request = REQUEST | {"sampling": sampling, "max_tokens": 64, "speculate": True}
    env = {"LD_PRELOAD": library, "EXO_CPU_KERNELS": "off", "EXO_PIPELINE_OVER_MLX": over_mlx}
    split, sent = pipeline(0, 1, 2, 3), []
    with SlowFollowers(folder, split, tmp_path, env=env, draft_model=str(draft)) as runners:
        middle = runners.processes[1]

        def has_sixth_step():
            return runners.count(1, "norm") > 5 * NORMS_IN_A_LAYER

        def has_lost_a_rank():
            """The last rank is held in the fifth step, so only a run behind that is a sixth. If
            the scheduler sends none, the reply ends and another is tried."""
            with (
                suppress(RuntimeError),
                runners.holding(2, request, norms=4 * NORMS_ON_LAST_RANK + 1) as events,
                suppress(AssertionError),
            ):
                wait_for(has_sixth_step, "a run behind a run", seconds=2)
                middle.kill()
                middle.wait()
            sent[:] = token_ids(events)
            return middle.poll() is not None

        wait_for(has_lost_a_rank, "two runs in flight")
        assert [it.wait(DEADLINE_SECONDS) for it in runners.processes] == [1, -signal.SIGKILL, 1]

    settings = {"env": {"EXO_CPU_KERNELS": "off"}, "draft_model": str(draft)}
    with Runners(folder, pipeline(0, 1, 3), tmp_path, **settings) as runners:
        (plain,) = runners.run(request | {"speculate": False})
        (rest,) = runners.run(request | {"resume": sent})
    assert token_ids(rest) and sent + token_ids(rest) == token_ids(plain)


@pytest.mark.parametrize(
    ("split", "kernels", "over_mlx"),
    [
        (pipeline(0, 1, 2, 3), "off", 0),
        (pipeline(0, 1, 2, 3), "off", 1),
        (tensor(1, 1, 1), "off", 0),
        (tensor(1, 1, 1), "on", 0),
    ],
    ids=["link", "mlx", "tensor", "tensor-kernels"],
)
def test_ranks_that_wait_on_a_lost_rank_exit(start, split, kernels, over_mlx):
    with start(split, kernels, over_mlx) as runners:
        with pytest.raises(RuntimeError, match="'permanent': False"), runners.holding(0):
            wait_for(lambda: runners.count(2, "norm", "node"), "the last rank to build its graph")
            runners.processes[0].kill()
        assert [process.wait(DEADLINE_SECONDS) for process in runners.processes[1:]] == [1, 1]


@pytest.mark.parametrize("paths", [("on", "on"), ("on", "off"), ("off", "on")], ids="-".join)
def test_our_kernels_sum_only_if_every_rank_runs_them(folder, expected, paths, tmp_path):
    remaining = iter(paths)

    class Mixed(Runners):
        def _spawn(self, log, _):
            return super()._spawn(log, {"EXO_CPU_KERNELS": next(remaining)})

    with Mixed(folder, tensor(2, 1), tmp_path) as runners:
        assert token_ids(runners.run(REQUEST)[0]) == token_ids(expected["on"][3])
        for log in runners.logs:
            assert ("sum in exo's kernels" in log.read_text()) == ("off" not in paths)


@contextmanager
def streaming(runners):
    """Keeps a reply going, whose tokens the list that this gives then has."""
    number, events, receive = 10**6, [], runners.receive

    def receive_others():
        while (message := receive())["event"]["id"] == number:
            events.append(message["event"]["event"])
        return message

    request = {"model": "any"} | REQUEST | {"max_tokens": 1000}
    runners.send({"generate": {"id": number, "request": request}})
    while not token_ids(events):
        events.append(receive()["event"]["event"])
    runners.receive = receive_others
    yield events
    while len(token_ids(events)) < REQUEST["max_tokens"]:
        events.append(receive()["event"]["event"])


@pytest.mark.parametrize("split", [pipeline(0, 1, 2), tensor(1, 1)], ids=["pipeline", "tensor"])
def test_caches_move_while_steps_are_ahead(split, tmp_path):
    """From a linked instance, to the disk, and back from it, each time beside a reply."""
    folder = tiny.write(tmp_path / "model", NARROW)
    prompt = tiny.tokens(SAVED_TOKENS + 1, seed=9)
    request = REQUESTS[0] | {"prompt": {"tokens": prompt}, "use_prefix_cache": True}
    env, disks = {"EXO_CPU_KERNELS": "off"}, [tmp_path / "first", tmp_path / "second"]
    with (
        Runners(folder, split, tmp_path, env=env) as prefiller,
        DiskRunners(folder, split, disks, env=env, min_linked_tokens=BLOCK) as decoder,
    ):
        plain = prefiller.run(request | {"use_prefix_cache": False})
        beginning = token_ids(prefiller.run(REQUEST)[0])
        transfers = decoder.link(prefiller)
        with streaming(prefiller) as beside_export, streaming(decoder) as beside_import:
            assert_same(decoder.run(request), plain)
            decoder.wait_until_saved(SAVED_TOKENS)
        assert transfers[-1] == SAVED_TOKENS
    with DiskRunners(folder, split, disks, env=env) as runners, streaming(runners) as beside_disk:
        restored = runners.run(request)
    assert_same(restored, plain)
    assert restored[0][-1]["usage"]["cached_tokens"] == SAVED_TOKENS
    for events in (beside_export, beside_import, beside_disk):
        assert token_ids(events)[: len(beginning)] == beginning
