"""The path that a GPU runs, held to what can be counted without one."""

import sys
from collections import Counter
from statistics import median

import pytest

from models.cases import CASES
from support import graphs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the spy needs LD_PRELOAD")

KINDS = ["dense", "experts", "hybrid"]
#: A kind of model, its streams, and whether they have penalties.
COUNTED = [(kind, 1, False) for kind in KINDS]
#: These need a deep model, and so take longer.
IN_PLACE = [(kind, 1) for kind in KINDS]


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    return graphs.build_spy(tmp_path_factory.mktemp("spy"))


def write_models(root, kinds, layers):
    cases = {kind: CASES[graphs.KINDS[kind]] for kind in kinds}
    return {kind: graphs.write_model(root / kind, case, layers) for kind, case in cases.items()}


@pytest.fixture(scope="module")
def counted(spy, tmp_path_factory):
    """exo's steps and mlx-lm's."""
    folders = write_models(tmp_path_factory.mktemp("shallow"), KINDS, layers=4)
    loads = {case: graphs.Load(folders[case[0]], *case[1:], steps=4) for case in COUNTED}
    traces = [graphs.trace(spy, product, list(loads.values())) for product in ("exo", "mlx-lm")]
    return {case: [trace[load] for trace in traces] for case, load in loads.items()}


@pytest.fixture(scope="module")
def deep(spy, tmp_path_factory):
    kinds = {kind for kind, _ in IN_PLACE}
    folders = write_models(tmp_path_factory.mktemp("deep"), kinds, layers=16)
    loads = {case: graphs.Load(folders[case[0]], case[1], steps=16) for case in IN_PLACE}
    trace = graphs.trace(spy, "exo", list(loads.values()))
    return {case: trace[load] for case, load in loads.items()}


@pytest.mark.parametrize("case", COUNTED, ids=str)
def test_a_step_has_no_more_primitives_than_mlx_lms(counted, case):
    ours, theirs = ([step.primitives for step in steps] for steps in counted[case])
    ours, theirs = max(ours, key=Counter.total), min(theirs, key=Counter.total)
    assert 0 < ours.total() <= theirs.total(), f"more: {ours - theirs}; fewer: {theirs - ours}"


@pytest.mark.parametrize("case", COUNTED, ids=str)
def test_the_next_step_is_queued_before_the_one_wait_for_tokens(counted, case):
    ours, _ = counted[case]
    assert [(step.waits, step.stalls) for step in ours] == [(1, False)] * len(ours)


@pytest.mark.parametrize("case", IN_PLACE, ids=str)
def test_tokens_are_written_into_the_cache_in_place(deep, case):
    assert all(step.updates for step in deep[case])
    assert median(step.copies for step in deep[case]) == 0
