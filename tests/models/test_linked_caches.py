"""Every kind of cache moves between instances, however each is split and whatever it runs on."""

import json

import pytest

from models import deepseek_v4, deepseek_v41
from models.cases import CASES
from support import tiny
from support.equivalence import assert_same, logprobs
from support.runners import Runners, pipeline, tensor, token_ids

#: Plain, sliding with sinks, shared between layers, gated delta, Mamba-2, latent with an indexer.
KINDS = [
    "qwen3",
    "gpt_oss",
    "gemma4-shared",
    "qwen3_5",
    "nemotron_h",
    "lfm2_moe",
    "llama4",
    "minimax_m3",
    "kimi_k3",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
]
MIN_LINKED = 20
HISTORY = tiny.tokens(101, seed=1)
#: The second goes on from the first, so both sides have a part of it cached.
PROMPTS = [[*HISTORY, tiny.END, 7, 8], [*HISTORY, tiny.END, *tiny.tokens(70, seed=2)]]
ON, OFF = ({"EXO_CPU_KERNELS": kernels} for kernels in ("on", "off"))


def request(prompt, **fields):
    sampling = {"sampling": {"temperature": 0}, "top_logprobs": 0, "max_tokens": 6, "bench": True}
    return {"prompt": {"tokens": prompt}} | sampling | fields


def write(kind, folder):
    """The model, a whole instance's split, and a pipeline's."""
    if kind == "deepseek_v4":
        folder, cut = deepseek_v4.write(folder), 1
    elif kind == "deepseek_v41":
        folder, cut = deepseek_v41.write(folder), deepseek_v41.CUT
    else:
        folder, cut = CASES[kind].write(folder), CASES[kind].cut
        tiny.reconfigure(folder, CASES[kind].served)
    config = json.loads((folder / "config.json").read_text())
    layers = config.get("text_config", config)["num_hidden_layers"]
    return folder, pipeline(0, layers), pipeline(0, cut, layers)


def in_turn(runners, prompts=PROMPTS, **fields):
    return [runners.run(request(prompt, **fields))[0] for prompt in prompts]


def ends(log):
    return [entry for entry in log if isinstance(entry, int)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["kernels to MLX", "MLX to kernels"])
def test_the_reply_is_the_unlinked_one_and_only_what_is_missing_is_sent(kind, way, tmp_path):
    folder, _, stages = write(kind, tmp_path / "model")
    sides = [(stages, ON), (tensor(1, 1), OFF)]
    (from_split, from_env), (to_split, to_env) = sides if way == "kernels to MLX" else sides[::-1]
    with (
        Runners(folder, from_split, tmp_path, env=from_env) as prefiller,
        Runners(folder, to_split, tmp_path, env=to_env, min_linked_tokens=MIN_LINKED) as decoder,
    ):
        plain = in_turn(decoder, use_prefix_cache=False)
        log = decoder.link(prefiller)
        assert_same(in_turn(decoder), plain)
        first, second = (entry for entry in log if isinstance(entry, dict))
        assert (first["from"], second["from"]) == (0, len(HISTORY) + 1)
        assert ends(log)[-1] == len(PROMPTS[1]) - 1
        # A cache that failed to fit would have given the right reply too.
        assert not any("does not fit" in file.read_text() for file in decoder.logs)


# DeepSeek V4.1 attends with MLX's operations, whose order of sums depends on a step's rows.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "deepseek_v41"])
def test_between_kernels_not_a_bit_changes_even_past_a_window(kind, tmp_path):
    folder, whole, stages = write(kind, tmp_path / "model")
    prompts = [*PROMPTS, [*PROMPTS[1], *tiny.tokens(300, seed=3)]]
    with (
        Runners(folder, stages, tmp_path, env=ON) as prefiller,
        Runners(folder, whole, tmp_path, env=ON, min_linked_tokens=MIN_LINKED) as decoder,
    ):
        plain = in_turn(decoder, prompts, use_prefix_cache=False)
        log = decoder.link(prefiller)
        # With this cached, the prefiller sends much that it did not compute for the decoder.
        prefiller.on_frame, answer = None, prefiller.on_frame
        in_turn(prefiller, [PROMPTS[1]])
        prefiller.on_frame = answer
        assert list(map(logprobs, in_turn(decoder, prompts))) == list(map(logprobs, plain))
        assert len(ends(log)) > len(prompts), "the cache should be streamed"


@pytest.mark.parametrize("env", [ON, OFF], ids=["kernels", "MLX"])
def test_8_bit_caches_are_sent_and_taken(env, tmp_path):
    folder = tiny.write(tmp_path / "model", CASES["qwen3"].config | {"head_dim": 32})
    whole, settings = pipeline(0, CASES["qwen3"].config["num_hidden_layers"]), {"compact_kv": True}
    with (
        Runners(folder, whole, tmp_path, env=env, **settings) as prefiller,
        Runners(
            folder, whole, tmp_path, env=env, min_linked_tokens=MIN_LINKED, **settings
        ) as decoder,
    ):
        plain = in_turn(decoder, use_prefix_cache=False)
        log = decoder.link(prefiller)
        assert_same(in_turn(decoder), plain)
        assert ends(log)[-1] == len(PROMPTS[1]) - 1


def cut(frame, body):
    return "closed", b""


def damage(frame, body):
    return {"part": frame["part"] | {"length": len(body) // 2}}, body[: len(body) // 2]


def misplace(frame, body):
    return {"part": frame["part"] | {"end": 10**6}}, body


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "qwen3_5"])
def test_after_a_cut_or_damaged_transfer_the_decoder_does_the_work(kind, tmp_path):
    folder, _, stages = write(kind, tmp_path / "model")
    with (
        Runners(folder, stages, tmp_path) as prefiller,
        Runners(folder, stages, tmp_path, min_linked_tokens=MIN_LINKED) as decoder,
    ):
        prompts = [tiny.tokens(150, seed=seed) for seed in range(3)]
        plain = in_turn(decoder, prompts, use_prefix_cache=False)
        for prompt, expected, fault in zip(prompts, plain, (cut, damage, misplace), strict=True):

            def at_the_end(frame, body, fault=fault):
                is_last = "part" in frame and frame["part"]["end"] == 149
                return fault(frame, body) if is_last else (frame, body)

            log = decoder.link(prefiller, at_the_end)
            assert_same(in_turn(decoder, [prompt]), [expected])
            assert ends(log)[-1] == 149


def test_a_batch_a_short_prompt_and_a_draft_model(tmp_path):
    folder, whole, _ = write("qwen3", tmp_path / "model")
    draft, *_ = write("qwen3", tmp_path / "draft")
    asked = [request(tiny.tokens(count, seed=count)) for count in (5, 90, 130, 130, 200)]
    settings = {"min_linked_tokens": MIN_LINKED, "draft_model": str(draft), "draft_tokens": 3}
    with (
        Runners(folder, whole, tmp_path) as prefiller,
        Runners(folder, whole, tmp_path, max_concurrent_requests=3, **settings) as decoder,
    ):
        plain = prefiller.run(*(one | {"use_prefix_cache": False} for one in asked))
        log = decoder.link(prefiller)
        assert list(map(token_ids, decoder.run(*asked))) == list(map(token_ids, plain))
        # Requests are tokenized on threads of their own, so they are admitted in any order.
        lengths = sorted(len(ask["tokens"]) for ask in log if isinstance(ask, dict))
        assert lengths == [89, 129, 199]
