"""What the prefix cache on disk keeps, when it is used, and what it does about faults."""

import json
import os
import shutil
import signal
import stat

import pytest

from models.test_disk_caches import PROMPT, cached
from models.test_linked_caches import request, write
from support import disk as disks
from support import tiny
from support.disk import BLOCK, DiskRunners, files
from support.equivalence import assert_same, logprobs
from support.models import folder_name
from support.runners import pipeline, tensor
from support.waiting import wait_for

WHOLE, STAGES = pipeline(0, 2), pipeline(0, 1, 2)
REUSABLE = len(PROMPT) - 1


@pytest.fixture
def model(tmp_path):
    return write("qwen3", tmp_path / "model")[0]


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def ask(model, splits, folders, prompt=PROMPT, **options):
    """The reply of an instance that is killed once it has saved the prompt."""
    with DiskRunners(model, splits, folders, **options) as runners:
        (events,) = runners.run(request(prompt))
        runners.wait_until_saved(len(prompt) - 1)
        return events


def identities(disk):
    """A file that is written again gets another inode, since the old one is still there."""
    return {file.name: file.stat().st_ino for file in files(disk)}


def test_a_prefix_goes_from_one_rank_to_several_and_back_to_another(model, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    replies = [ask(model, WHOLE, [a]), ask(model, STAGES, [b, a])]
    replies += [ask(model, tensor(1, 1), [b, c]), ask(model, WHOLE, [c])]
    assert list(map(cached, replies)) == [0, REUSABLE, REUSABLE, REUSABLE]
    assert_same(replies[1:], replies[:1] * 3)


def test_ranks_that_hold_only_their_own_files_find_the_prefix(tmp_path, disk):
    config = json.loads((write("qwen3", tmp_path / "plain")[0] / "config.json").read_text())
    model = tiny.write(tmp_path / "model", config | {"tie_word_embeddings": False})
    weights = dict(tiny.mx.load(str(model / "model.safetensors")))
    tiny.mx.eval(weights)
    (model / "model.safetensors").unlink()
    order = ["embed_tokens", "layers.0", "layers.1", "model.norm", "lm_head"]
    ordered = {name: weights[name] for part in order for name in weights if part in name}
    tiny.save(model, ordered, shards=5, index=True)
    halves = [shutil.copytree(model, tmp_path / name) for name in ("first", "second")]
    (halves[0] / "model-00005-of-00005.safetensors").unlink()
    (halves[1] / "model-00001-of-00005.safetensors").unlink()

    class Partial(DiskRunners):
        def send(self, message, rank=0, body=b""):
            if "start" in message:
                message["start"]["model_dir"] = str(halves[rank])
            super().send(message, rank, body)

    ask(model, WHOLE, [disk])
    with Partial(model, STAGES, [disk, tmp_path / "other"]) as runners:
        assert cached(runners.run(request(PROMPT))[0]) == REUSABLE
    tiny.reconfigure(halves[1], {"rope_theta": 501.0})
    with Partial(model, STAGES, [disk, tmp_path / "other"]) as runners:
        assert "the ranks' config.json differ" in runners.logs[0].read_text()
        assert cached(runners.run(request(PROMPT))[0]) == 0


def test_layers_that_move_to_a_rank_with_other_kv_bits_are_computed_again(model, tmp_path):
    class Mixed(DiskRunners):
        def send(self, message, rank=0, body=b""):
            if "start" in message:
                bits = {"compact_kv": self.disks[rank].name == "8"}
                message["start"]["settings"] = message["start"]["settings"] | bits
            super().send(message, rank, body)

    folders = [tmp_path / "8", tmp_path / "16"]
    with Mixed(model, STAGES, folders) as runners:
        runners.run(request(PROMPT))
        runners.wait_until_saved(REUSABLE)
    with Mixed(model, STAGES, folders[::-1]) as runners:
        afresh = runners.run(request(PROMPT, use_prefix_cache=False))
        moved = runners.run(request(PROMPT))
    assert cached(moved[0]) == 0
    assert_same(moved, afresh)


def test_a_turn_writes_only_what_is_new_and_reads_only_what_memory_lacks(model, disk):
    ask(model, WHOLE, [disk])
    before, longer = identities(disk), [*PROMPT, *tiny.tokens(500, seed=4)]
    afresh = ask(model, WHOLE, [disk], longer)
    assert cached(afresh) == REUSABLE
    after = identities(disk)
    assert before.items() <= after.items()
    assert all(int(name[:9]) > REUSABLE for name in after.keys() - before.keys())

    with DiskRunners(model, WHOLE, [disk]) as runners:
        runners.run(request(PROMPT[:700]))
        # Reading this would end the restore.
        files(disk)[0].write_bytes(bytes(100))
        (restored,) = runners.run(request(longer))
        assert cached(restored) == len(longer) - 1 and logprobs(restored) == logprobs(afresh)
        runners.run(request(longer))
        assert runners.logs[0].read_text().count("restored") == 1


def test_what_must_not_be_kept_is_not(model, disk, tmp_path):
    with DiskRunners(model, WHOLE, [disk]) as runners:
        runners.run(request(tiny.tokens(1000, seed=5)))
        runners.run(request(tiny.tokens(1500, seed=6), use_prefix_cache=False))
        runners.run(request(PROMPT))
        runners.wait_until_saved(REUSABLE)
    assert len(files(disk)) == REUSABLE // BLOCK + 1
    with DiskRunners(model, WHOLE, [disk]) as runners:
        assert cached(runners.run(request(PROMPT, use_prefix_cache=False))[0]) == 0
    with DiskRunners(model, STAGES, [disk, None]) as runners:
        assert cached(runners.run(request(PROMPT))[0]) == 0


def test_one_changed_bit_of_the_weights_or_a_changed_config_is_a_miss(model, disk, tmp_path):
    ask(model, WHOLE, [disk])
    assert cached(ask(shutil.copytree(model, tmp_path / "copy"), WHOLE, [disk])) == REUSABLE
    tiny.reconfigure(tmp_path / "copy", {"rope_theta": 501.0})
    assert cached(ask(tmp_path / "copy", WHOLE, [disk])) == 0

    path = model / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4000] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(ask(model, WHOLE, [disk])) == 0


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5"])
def test_after_damage_on_one_rank_the_rest_is_computed_and_written_again(kind, tmp_path):
    model, whole, stages = write(kind, tmp_path / "model")
    states = 0 if kind == "qwen3" else whole[0]["pipeline"]["layers"]["end"]
    folders, replies = [tmp_path / "a", tmp_path / "b"], []
    for turn in range(3):
        if turn == 1:
            torn, swapped, source = files(folders[1])[9:12]
            torn.write_bytes(torn.read_bytes()[:-1])
            shutil.copy(source, swapped)
            (folders[0] / "notes.kv").write_text("not ours")
        with DiskRunners(model, stages, folders) as runners:
            replies += runners.run(request(PROMPT))
            runners.wait_until_saved(REUSABLE, states)
    assert list(map(cached, replies)) == [0, 0 if states else 9 * BLOCK, REUSABLE]
    assert logprobs(replies[0]) == logprobs(replies[1]) == logprobs(replies[2])


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
def test_a_cancelled_prompt_keeps_what_was_read(kind, tmp_path, disk):
    model, whole, _ = write(kind, tmp_path / "model")
    tiny.reconfigure(model, {"max_position_embeddings": 60_000})
    prompt, states = tiny.tokens(50_000, seed=7), 0 if kind == "qwen3" else 2
    with DiskRunners(model, whole, [disk]) as runners:
        runners.send({"generate": {"id": 99, "request": {"model": "any"} | request(prompt)}})
        while runners.receive()["event"]["event"].get("processed_tokens", 0) < 1024:
            pass
        runners.send({"cancel": {"id": 99}})
        last = wait_for(lambda: sorted(disk.glob("*-1.kv" if states else "000001024-*")), "a file")
        length = int(last[-1].name[:9])
        runners.wait_until_saved(length, states)
    with DiskRunners(model, whole, [disk]) as runners:
        afresh = runners.run(request(prompt[: length + 9], use_prefix_cache=False))
        restored = runners.run(request(prompt[: length + 9]))
    assert cached(restored[0]) == length
    assert_same(restored, afresh)


def test_a_cache_that_is_not_finite_is_not_kept(model, disk):
    def spoil(weights):
        # The head is another tensor, so that only prompts with the token are affected.
        table = weights["model.embed_tokens.weight"]
        weights["lm_head.weight"] = table + 0
        table[tiny.VOCABULARY - 1] = float("nan")
        return weights

    tiny.rewrite(model, spoil)
    tiny.reconfigure(model, {"tie_word_embeddings": False})
    bad, other = [*PROMPT[:1090], tiny.VOCABULARY - 1, *PROMPT[:900]], tiny.tokens(1030, seed=9)
    with DiskRunners(model, WHOLE, [disk]) as runners:
        (afresh,) = runners.run(request(PROMPT, use_prefix_cache=False))
        assert runners.run(request(bad))[0][-1]["type"] == "failed"
        runners.run(request(other))
        runners.wait_until_saved(len(other) - 1)
    assert int(files(disk)[-1].name[:9]) <= 1090
    restored = ask(model, WHOLE, [disk])
    assert cached(restored) > 0 and logprobs(restored) == logprobs(afresh)


def test_a_small_or_unusable_disk_costs_only_the_cache(model, disk, tmp_path):
    afresh = ask(model, WHOLE, [disk])
    block = files(disk)[0].stat().st_blocks * 512
    small, bound = tmp_path / "small", 10 * block + 100
    for expected in (0, 10 * BLOCK):
        with DiskRunners(model, WHOLE, [small], max_bytes=bound) as runners:
            (events,) = runners.run(request(PROMPT))
            runners.wait_until_saved(10 * BLOCK)
        assert cached(events) == expected and logprobs(events) == logprobs(afresh)
        assert sum(file.stat().st_size for file in files(small)) <= bound

    (tmp_path / "file").touch()
    with DiskRunners(model, STAGES, [tmp_path / "file" / "cache", disk]) as runners:
        (events,) = runners.run(request(PROMPT))
        assert cached(events) == REUSABLE and logprobs(events) == logprobs(afresh)
        assert runners.logs[0].read_text().count("cannot use the disk cache") == 1


def test_a_batch_with_a_draft_model_is_restored_beside_other_replies(model, disk, tmp_path):
    other = tiny.tokens(1200, seed=8)
    expected = [ask(model, WHOLE, [disk], prompt) for prompt in (PROMPT, other)]
    draft = str(shutil.copytree(model, tmp_path / "draft"))
    with DiskRunners(
        model, WHOLE, [disk], draft_model=draft, draft_tokens=3, max_concurrent_requests=3
    ) as runners:
        asked = [request([1, 2], max_tokens=200), *map(request, (PROMPT, other, PROMPT))]
        _, *replies = runners.run(*asked)
    assert list(map(cached, replies)) == [REUSABLE, len(other) - 1, REUSABLE]
    assert_same(replies, [*expected, expected[0]])


def test_nodes_keep_it_privately_across_a_kill_and_clear_it_together(cluster, tmp_path):
    write("qwen3", tmp_path / "models" / folder_name("test/tiny"))
    nodes = cluster.form(2, "--disk-cache", "0.5", models=tmp_path / "models")
    folders = [node.home / "prefix_cache" for node in nodes]
    body = {"model": "test/tiny", "prompt": PROMPT, "temperature": 0, "max_tokens": 5}
    instance_id = nodes[0].place("test/tiny", min_nodes=2)
    afresh = nodes[0].post("/v1/completions", **body)
    for folder in folders:
        disks.wait_until_saved(folder, REUSABLE)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in files(folder)} == {0o600}
    nodes[0].http.delete(f"/instance/{instance_id}")

    nodes[1].stop(signal.SIGKILL)
    cluster.wait_until_joined([nodes[0], nodes[1].start()])
    restored = nodes[1].post("/v1/completions", **body)
    assert restored["usage"]["prompt_tokens_details"]["cached_tokens"] == REUSABLE
    assert restored["choices"] == afresh["choices"]

    size = sum(file.stat().st_size for folder in folders for file in files(folder))
    assert json.loads(nodes[0].command("clear-cache", "--json").stdout)["freed_bytes"] >= size
    assert not any(map(files, folders))

    nodes[0].stop()
    (folders[0] / "notes.txt").write_bytes(bytes(2_000_000))
    (folders[0] / "left.kv").write_bytes(bytes(2_000_000))
    assert nodes[0].command("clear-cache").stdout == "freed 2 MB on this machine\n"
    assert (folders[0] / "notes.txt").exists()
    refused = nodes[0].command("--disk-cache", "lots")
    assert refused.returncode == 2 and "'lots' is not a number of GB" in refused.stderr
