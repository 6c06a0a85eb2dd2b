"""Every kind of cache comes back from the disk after a kill, on both paths and in another split."""

import json

import pytest

from models import towers
from models.cases import CASES
from models.test_linked_caches import KINDS, OFF, ON, request, write
from models.test_towers import FIRST, SECOND, encodings
from models.test_towers import request as chat
from support import tiny
from support.disk import DiskRunners, files
from support.equivalence import assert_same, logprobs
from support.pictures import says
from support.runners import pipeline, tensor

both_paths = pytest.mark.parametrize("env", [ON, OFF], ids=["kernels", "MLX"])
#: These can be cut anywhere. The others have windows or recurrent layers.
WITHOUT_STATES = ("qwen3", "minimax_m3", "deepseek_v32")
SYSTEM = [*tiny.tokens(1030, seed=1), tiny.END]
PROMPT = [*SYSTEM, *tiny.tokens(70, seed=2)]


def cached(events):
    return events[-1]["usage"]["cached_tokens"]


def count_states(kind, whole):
    return 0 if kind in WITHOUT_STATES else whole[0]["pipeline"]["layers"]["end"]


@pytest.mark.parametrize("kind", KINDS)
@both_paths
def test_a_pipelines_prefix_is_found_by_a_tensor_split_in_the_other_order(kind, env, tmp_path):
    folder, whole, stages = write(kind, tmp_path / "model")
    disks = [tmp_path / "a", tmp_path / "b"]
    with DiskRunners(folder, stages, disks, env=env) as runners:
        afresh = runners.run(request(PROMPT))
        runners.wait_until_saved(len(PROMPT) - 1, count_states(kind, whole))
    with DiskRunners(folder, tensor(1, 1), disks[::-1], env=env) as runners:
        restored = runners.run(request(PROMPT))
    assert (cached(afresh[0]), cached(restored[0])) == (0, len(PROMPT) - 1)
    assert_same(restored, afresh)


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "qwen3_5", "deepseek_v4"])
def test_a_new_conversation_finds_the_system_prompt_and_not_a_bit_changes(kind, tmp_path):
    folder, whole, _ = write(kind, tmp_path / "model")
    other = [*SYSTEM, *tiny.tokens(300, seed=3)]
    with DiskRunners(folder, whole, [tmp_path / "a"], env=ON) as runners:
        (afresh,) = runners.run(request(other, use_prefix_cache=False))
        runners.run(request(PROMPT))
        runners.wait_until_saved(len(PROMPT) - 1, count_states(kind, whole))
    with DiskRunners(folder, whole, [tmp_path / "a"], env=ON) as runners:
        (restored,) = runners.run(request(other))
    assert cached(restored) == (1024 if kind in WITHOUT_STATES else len(SYSTEM))
    assert logprobs(restored) == logprobs(afresh)


@both_paths
def test_an_8_bit_cache_stays_small_and_is_not_taken_for_another_format(env, tmp_path):
    config = CASES["gpt_oss"].config | {"head_dim": 64}
    folder, disk = tiny.write(tmp_path / "model", config), tmp_path / "a"
    layers = config["num_hidden_layers"]
    with DiskRunners(folder, pipeline(0, layers), [disk], env=env, compact_kv=True) as runners:
        afresh = runners.run(request(PROMPT))
        runners.wait_until_saved(len(PROMPT) - 1, layers)
    values = 64 * config["num_key_value_heads"] * 2 * config["head_dim"] * layers // 2
    assert values < files(disk)[0].stat().st_size < 1.25 * values
    with DiskRunners(folder, pipeline(0, layers), [disk], env=env, compact_kv=True) as runners:
        (restored,) = runners.run(request(PROMPT))
    assert cached(restored) == len(PROMPT) - 1 and logprobs(restored) == logprobs(afresh[0])
    # These are quick to compute on, and differ in either the bits or the path.
    with DiskRunners(folder, pipeline(0, layers), [disk], env=ON, compact_kv=env is OFF) as runners:
        assert cached(runners.run(request(PROMPT))[0]) == 0
        assert "damaged" not in runners.logs[0].read_text()


def test_an_image_is_part_of_the_prefix_and_is_not_encoded_again(tmp_path):
    folder, disk = towers.write(tmp_path / "model", "qwen3_vl"), tmp_path / "a"
    layers = json.loads((folder / "config.json").read_text())["text_config"]["num_hidden_layers"]
    text = " ".join(map(str, range(300)))
    with DiskRunners(folder, pipeline(0, layers), [disk]) as runners:
        (afresh,) = runners.run(chat(says(FIRST, text)))
        length = afresh[-1]["usage"]["prompt_tokens"]
        runners.wait_until_saved(length - 1)
    with DiskRunners(folder, pipeline(0, layers), [disk]) as runners:
        (restored,) = runners.run(chat(says(FIRST, text)))
        assert cached(restored) == length - 1 and encodings(runners) == [0]
        assert logprobs(restored) == logprobs(afresh)
        assert cached(runners.run(chat(says(SECOND, text)))[0]) < 64
