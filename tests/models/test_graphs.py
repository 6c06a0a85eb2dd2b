"""The path that a GPU runs, held to what can be counted without one."""

import sys
from collections import Counter
from statistics import median

import pytest

from models.cases import CASES
from support import graphs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the spy needs LD_PRELOAD")


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    return graphs.build_spy(tmp_path_factory.mktemp("spy"))


@pytest.fixture(scope="module", params=graphs.KINDS)
def folder(request, tmp_path_factory):
    case = CASES[graphs.KINDS[request.param]]
    return graphs.write_model(tmp_path_factory.mktemp("graphs") / "model", case)


@pytest.fixture(scope="module")
def calls(spy, folder):
    return graphs.trace(spy, "exo", folder)


def test_a_step_has_no_more_primitives_than_mlx_lms(spy, folder, calls):
    theirs = [step["primitives"] for step in graphs.steps(graphs.trace(spy, "mlx-lm", folder))]
    theirs = min(theirs, key=Counter.total)
    ours = max((step["primitives"] for step in graphs.steps(calls)), key=Counter.total)
    assert 0 < ours.total() <= theirs.total(), f"more: {ours - theirs}; fewer: {theirs - ours}"


def test_a_token_is_written_into_the_cache_in_place(calls):
    steps = graphs.steps(calls)
    assert all(step["updates"] for step in steps)
    assert median(step["copies"] for step in steps) == 0


def test_the_next_step_is_queued_before_a_token_is_read(calls):
    latest, waits = None, []
    for call in calls:
        if call["call"] == "queue":
            latest = call["output"]
        else:
            assert not call["primitives"]
            waits.append(call["output"] == latest)
    # Only the reply's last token has no step after it.
    assert waits == [False] * graphs.STEPS + [True]
