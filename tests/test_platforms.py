"""What Macs and NVIDIA machines need, as far as any machine can test it."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import mlx.core as mx
import pytest
from macholib import mach_o
from macholib.MachO import MachO

import exo_rs
from exo.cli import nvidia
from exo_rs import _mlx, _native
from models.cases import SMALL
from support import tiny
from support.doctor import Report
from support.models import ANSWER, MODEL, QUESTION
from support.nodes import environment, free_port
from support.waiting import wait_for

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
ON_CPU_WHEEL = pytest.mark.skipif("mlx-cpu" not in _mlx.describe(), reason="needs MLX's CPU wheel")


def program(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return folder / name


def needed_libraries(library):
    """Its install name, and the names that it loads."""
    (header,) = MachO(library).headers
    (own,) = (name for kind, _, name in header.commands if kind.cmd == mach_o.LC_ID_DYLIB)
    return own.rstrip(b"\0").decode(), [name for _, _, name in header.walkRelocatables()]


@pytest.mark.parametrize("macos", ["14.0", "15.0", "26.0"])
def test_all_that_a_macs_mlx_needs_is_the_systems_or_opened_before_it(macos, tmp_path):
    install = ["uv", "pip", "install", "--quiet", "--no-config", "--no-deps", "--target", tmp_path]
    install += ["--python-platform", "aarch64-apple-darwin", f"mlx-metal=={_mlx.VERSION}"]
    subprocess.run(install, env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": macos}, check=True)
    (wheel,) = tmp_path.glob("*.dist-info/WHEEL")
    assert f"macosx_{macos.replace('.', '_')}_arm64" in wheel.read_text()

    *libraries, _ = _native._libraries(tmp_path / "mlx/lib/libmlx.dylib", "shim")
    opened = []
    for library in libraries:
        own, needed = needed_libraries(library)
        outside = {name for name in needed if not name.startswith(("/usr/lib/", "/System/"))}
        assert needed and outside <= set(opened), library
        opened.append(own)
    # The name by which the shim finds it.
    assert opened[-1] == "@rpath/libmlx.dylib"


@pytest.mark.parametrize(
    ("extra", "headers"),
    [("mlx-cuda12", "nvidia-cuda-runtime-cu12"), ("mlx-cuda13", "nvidia-cuda-runtime")],
)
def test_a_cuda_extra_brings_the_headers_that_mlx_compiles_against(extra, headers):
    export = ["uv", "export", "--quiet", "--frozen", "--no-hashes", "--extra", extra]
    requirements = subprocess.check_output(export, cwd=PYPROJECT.parent, text=True)
    assert f"\n{headers}==" in requirements


@pytest.mark.parametrize(("heads", "head_dim", "length"), [(64, 8, 1024), (16, 256, 3072)])
def test_a_long_prompt_holds_few_of_its_scores_at_once(heads, head_dim, length, tmp_path):
    config = SMALL | {"model_type": "qwen3", "num_hidden_layers": 1, "head_dim": head_dim}
    config |= {"num_attention_heads": heads, "num_key_value_heads": 1}
    folder = tiny.write(tmp_path / "model", config | {"max_position_embeddings": length})
    model = exo_rs.Model.load(folder, kernels="off")

    # exo and this process's `mx` share one MLX. Two things would make the peak depend on the
    # machine's load: MLX allocates for queued work until it meets this limit, and the scheduler
    # sizes chunks by the clock, where `logits` does not.
    limit = mx.set_memory_limit(1)
    try:
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        model.logits(tiny.tokens(length))
        peak = mx.get_peak_memory() - before
    finally:
        mx.set_memory_limit(limit)

    # In float32. Three blocks are at most half of what a chunk of 256 tokens scores.
    block, cache = (1 << 21) * 4, 2 * head_dim * length * 4
    assert 3 * block <= heads * 256 * length * 4 / 2
    assert 0 < peak < cache + 3 * block


@pytest.mark.parametrize(
    ("listing", "remedy"),
    [
        ("NVIDIA H100 80GB HBM3, 580.95.05, 9.0\n", "--extra mlx-cuda13"),
        ("NVIDIA GeForce RTX 3090, 570.172.08, 8.6\nTesla P4, 570.172.08, 6.1\n", "mlx-cuda12"),
        ("Tesla T4, 535.104.05, 7.5\n", "upgrade NVIDIA's driver from 535.104.05"),
        ("NVIDIA GeForce GTX 1080, 580.95.05, 6.1\n", None),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", None),
        ("", None),
    ],
)
def test_the_extra_that_is_advised_suits_the_gpu_and_its_driver(listing, remedy):
    idle = nvidia.judge(listing)
    assert remedy in idle.remedy if remedy else idle is None


@ON_CPU_WHEEL
def test_a_node_with_an_nvidia_gpu_and_the_cpu_extra_says_so_at_start(cluster, tmp_path):
    smi = program(tmp_path / "bin", "nvidia-smi", "echo 'NVIDIA GeForce RTX 4090, 580.95.05, 8.9'")
    path = {"PATH": f"{smi.parent}:{os.environ['PATH']}"}
    node = cluster.start("--quiet", env=path | {"EXO_DEVICE": None})
    for text in (node.output(), Report(node).says("kernels", "warn")):
        assert "RTX 4090" in text and "`uv sync --extra mlx-cuda13`" in text
    assert "RTX" not in cluster.start(env=path | {"EXO_DEVICE": "cpu"}).output()


def test_a_runner_describes_its_device():
    command = [sys.executable, "-m", "exo.runner", "--device"]
    device = json.loads(subprocess.check_output(command, env=environment(EXO_DEVICE="cpu")))
    assert "kernels" in device["backend"] and device["working_set"] is None


async def test_a_metal_node_asks_for_its_working_set_and_stays_awake_under_a_model(
    tmp_path, models_root, monkeypatch
):
    working_set, awake = 7 * 2**30 + 1, tmp_path / "awake"
    device = f"""[ "$1" = --device ] && echo '{{"working_set": {working_set}}}' && exit"""
    runner = program(tmp_path / "bin", "runner", f'{device}\nexec "{sys.executable}" -m exo.runner')
    program(tmp_path / "bin", "caffeinate", f'echo $$ "$@" >"{awake}"; exec sleep 600')
    monkeypatch.setenv("PATH", f"{runner.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(models_root))
    settings = {"namespace": uuid.uuid4().hex, "interfaces": ["lo"], "offline": True}
    settings |= {"zenoh_port": free_port(), "discovery_port": free_port()}
    settings |= {"backends": ["MlxMetal", "MlxCpu"], "runner_command": [str(runner)]}

    async with await exo_rs.Node.start(home=tmp_path / "home", **settings) as node:
        wait_for(lambda: str(working_set) in node.state_json(), "the working set")
        assert not awake.exists()
        events = [event async for event in node.chat(MODEL, QUESTION, temperature=0)]
        assert "".join(event.get("text", "") for event in events) == ANSWER
        own, *flags = wait_for(lambda: awake.exists() and awake.read_text(), "caffeinate").split()
        assert flags == ["-i", "-w", str(os.getpid())]
    wait_for(lambda: "sleep 600" not in command_of(own), "caffeinate to end")


async def test_a_mac_stays_awake_for_a_download_unless_told_not_to(tmp_path, hub, monkeypatch):
    hub.models["test/tiny"] = tmp_path / "tiny"
    tiny.write(tmp_path / "tiny", SMALL | {"model_type": "llama"})
    awake = tmp_path / "awake"
    stand_in = program(tmp_path / "bin", "caffeinate", f'echo $$ >>"{awake}"; exec sleep 600')
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)

    async def start(name):
        settings = {"namespace": uuid.uuid4().hex, "interfaces": ["lo"], "offline": False}
        settings |= {"zenoh_port": free_port(), "discovery_port": free_port(), "worker": False}
        return await exo_rs.Node.start(home=tmp_path / name, backends=["MlxMetal"], **settings)

    monkeypatch.setenv("EXO_KEEP_AWAKE", "false")
    async with await start("sleepy") as sleepy:
        monkeypatch.delenv("EXO_KEEP_AWAKE")
        async with await start("wakeful") as wakeful:
            for node in (sleepy, wakeful):
                await node.add_model("test/tiny")
            assert not awake.exists()
            hub.hold_at = 0
            pulls = [asyncio.create_task(node.pull("test/tiny")) for node in (sleepy, wakeful)]
            await asyncio.to_thread(
                wait_for, lambda: awake.exists() and awake.read_text(), "caffeinate"
            )
            hub.released.set()
            await asyncio.gather(*pulls)
        # The other node is still up, and has had the same work.
        (own,) = awake.read_text().split()
        wait_for(lambda: "sleep 600" not in command_of(own), "caffeinate to end")


def command_of(pid):
    return subprocess.run(
        ["ps", "-ww", "-o", "args=", "-p", pid], capture_output=True, text=True
    ).stdout
