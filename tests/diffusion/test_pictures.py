"""Pictures from real runner processes, against diffusers' and against each other."""

import numpy as np
import pytest

from diffusion import folders
from diffusion.cases import TINY
from diffusion.pictures import PATCHED, distance, num_blocks, pictures, request
from support.runners import Runners, halves, pipeline, tensor

BOTH_PATHS = pytest.mark.parametrize("kernels", ["on", "off"])


def start(name, splits, logs, kernels="on"):
    return Runners(folders.folder(name), splits, logs, env={"EXO_CPU_KERNELS": kernels})


def even_cuts(name, stages):
    return [stage * num_blocks(name) // stages for stage in range(stages + 1)]


@BOTH_PATHS
@pytest.mark.parametrize("name", TINY)
def test_the_picture_is_diffusers_on_one_rank_and_on_two(name, kernels, tmp_path):
    cases = TINY[name].cases
    # Our kernels round the inputs of a quantised matrix to bytes.
    levels = 6 if kernels == "on" and TINY[name].bits else 1
    # MLX is slow on a CPU, and two ranks run all the code that one does.
    for stages in (1, 2) if kernels == "on" or name == "qwen-image" else (2,):
        with start(name, pipeline(*even_cuts(name, stages)), tmp_path, kernels) as runners:
            replies = runners.run(*(request(name, case) for case in cases))
        for case, events in zip(cases, replies, strict=True):
            assert distance(pictures(events)[0], folders.recorded(name, case)["picture"]) <= levels


@pytest.mark.parametrize("cuts", [(0, 5), (0, 1, 4, 5), (0, 0, 5)])
def test_previews_are_diffusers_latents_after_each_step(cuts, tmp_path):
    with start("flux-dev", pipeline(*cuts), tmp_path) as runners:
        [events] = runners.run(request("flux-dev", partial_images=9))
    found = pictures(events)
    assert distance(found[:-1], folders.recorded("flux-dev", "patches")["previews"]) <= 1
    assert distance(found[-1], folders.recorded("flux-dev", "generate")["picture"]) <= 1


@pytest.mark.parametrize(
    ("name", "case", "splits"),
    [
        ("qwen-image", "generate", pipeline(0, 1, 3, 4)),
        ("qwen-edit-2509", "edit", halves(0, 4)),
        ("z-image", "generate", halves(0, 5)),
        ("klein-base", "generate", halves(0, 2, 5)[:2] + halves(0, 4, 5)[2:]),
    ],
)
def test_the_splits_of_cfg_change_no_step(name, case, splits, tmp_path):
    unguided = {"guidance": 0, "negative_prompt": None}
    requests = request(name, case, partial_images=9), request(name, case, **unguided)
    with start(name, pipeline(0, num_blocks(name)), tmp_path) as runners:
        expected = [pictures(events) for events in runners.run(*requests)]
    with start(name, splits, tmp_path) as runners:
        found = [pictures(events) for events in runners.run(*requests)]
    assert len(found[0]) == TINY[name].cases[case].steps
    assert distance(found[0], expected[0]) == distance(found[1], expected[1]) == 0
    assert distance(found[0][-1], found[1][0]) > 10


@BOTH_PATHS
@pytest.mark.parametrize("run", PATCHED, ids=lambda run: f"{run.name}.{run.key}")
def test_patches_give_pipefusions_picture(run, kernels, tmp_path):
    name, case, stages, sync_steps = run
    with start(name, pipeline(*even_cuts(name, stages)), tmp_path, kernels) as runners:
        [events] = runners.run(request(name, case, num_sync_steps=sync_steps))
    expected = folders.recorded(name, "patches")[run.key]
    assert distance(pictures(events)[0], expected) <= 1
    assert distance(expected, folders.recorded(name, case)["picture"]) > 5


def test_two_halves_patch_as_one_pipeline_does_and_keep_nothing_for_the_next_picture(tmp_path):
    with start("qwen-image", halves(0, 2, 4), tmp_path) as runners:
        [events] = runners.run(request("qwen-image", num_sync_steps=1, seed=6, n=2))
    expected = folders.recorded("qwen-image", "patches")["2-stages.1-sync"]
    assert distance(pictures(events)[1], expected) <= 1


def test_more_synchronous_steps_bring_z_image_nearer_to_the_exact_picture(tmp_path):
    requests = [request("z-image", num_inference_steps=8, num_sync_steps=it) for it in (1, 4, 7, 8)]
    with start("z-image", pipeline(0, 3, 5), tmp_path) as runners:
        *patched, exact = (pictures(events) for events in runners.run(*requests))
    errors = [np.abs(it - exact).mean() for it in patched]
    assert errors[0] > errors[1] > errors[2] > 0


def test_states_travel_between_ranks_that_compute_in_different_types(tmp_path):
    class Mixed(Runners):
        def _spawn(self, log, env):
            return super()._spawn(
                log, {"EXO_CPU_KERNELS": ["off", "on", "off"][len(self.processes)]}
            )

    with Mixed(folders.folder("klein", "BF16"), pipeline(0, 1, 3, 5), tmp_path) as runners:
        replies = runners.run(request("klein"), request("klein", seed=8, num_sync_steps=1))
    expected = folders.recorded("klein", "generate")["picture"]
    rounding, other_seed = (np.abs(pictures(it)[0] - expected).mean() for it in replies)
    assert rounding < other_seed / 5


@pytest.mark.parametrize(
    ("splits", "reason"),
    [
        (tensor(1, 1), "split by blocks"),
        (pipeline(0, 2, 3), "it has 4 layers"),
        (halves(0, 4)[:1] + halves(0, 3)[:1], "it has 4 blocks"),
        (halves(0, 2, 4)[:3], "two halves"),
    ],
)
def test_a_split_that_would_be_wrong_is_refused(splits, reason, tmp_path):
    with pytest.raises(RuntimeError, match=reason):
        start("qwen-image", splits, tmp_path)
