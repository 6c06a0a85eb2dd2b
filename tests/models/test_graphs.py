"""The path that a GPU runs, held to what can be counted without one."""

import sys
from collections import Counter
from statistics import median

import pytest

from models.cases import CASES
from support import graphs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the spy needs LD_PRELOAD")

#: A kind of model, its streams, and whether they have penalties.
COUNTED = [(kind, streams, False) for kind in graphs.KINDS for streams in (1, 8)]
COUNTED += [("dense", 1, True), ("dense", 8, True), ("dense", 32, False), ("experts", 32, True)]
#: These need a deep model, and so take longer.
IN_PLACE = [("dense", 1), ("experts", 1), ("hybrid", 1), ("dense", 3), ("latent", 3)]
LAYERS = 4


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    return graphs.build_spy(tmp_path_factory.mktemp("spy"))


def write_models(root, kinds, layers):
    cases = {kind: CASES[graphs.KINDS[kind]] for kind in kinds}
    return {kind: graphs.write_model(root / kind, case, layers) for kind, case in cases.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("shallow"), graphs.KINDS, LAYERS)


@pytest.fixture(scope="module")
def counted(spy, folders):
    """exo's steps and mlx-lm's."""
    loads = {case: graphs.Load(folders[case[0]], *case[1:], steps=3) for case in COUNTED}
    traces = [graphs.trace(spy, product, list(loads.values())) for product in ("exo", "mlx-lm")]
    return {case: [trace[load] for trace in traces] for case, load in loads.items()}


@pytest.fixture(scope="module")
def variants(spy, folders):
    """The primitives of exo's last step, under loads that mlx-lm is not given."""
    loads = {
        "uneven": graphs.Load(folders["dense"], 3, steps=1, first_prompt=260),
        ("8 bits", 1): graphs.Load(folders["dense"], 1, steps=1, kv_bits=8),
        ("8 bits", 8): graphs.Load(folders["dense"], 8, steps=1, kv_bits=8),
    }
    trace = graphs.trace(spy, "exo", list(loads.values()))
    return {name: trace[load][-1].primitives for name, load in loads.items()}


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


def test_neither_more_streams_nor_uneven_ones_add_primitives(counted, variants):
    eight, more = (counted["dense", streams, False][0][-1].primitives for streams in (8, 32))
    assert more == eight == variants["uneven"]


@pytest.mark.parametrize("streams", [1, 8])
def test_an_8_bit_cache_goes_into_the_products_as_it_is(counted, variants, streams):
    quantised = variants["8 bits", streams]
    added = quantised - counted["dense", streams, False][0][-1].primitives
    # One primitive both quantises and widens. These are for the new keys and values.
    assert (added["Quantize"], added["QuantizedMatmul"]) == (2 * LAYERS, 2 * LAYERS)
    assert not quantised["Matmul"]
