"""The `exo` command."""

import json
import os
import pty
import select
import signal
import socket
import subprocess

import openai
import pytest

from support.models import ANSWER, MODEL, QUESTION, STORY
from support.nodes import EXO
from support.waiting import wait_for

ASK = QUESTION[0]["content"]
GREEDY = ("--temperature", "0")


def one_line(result):
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("port", ["api_port", "zenoh_port"])
def test_a_port_in_use(cluster, port):
    node = cluster.prepare()
    with socket.create_server(("127.0.0.1", getattr(node, port))):
        line = one_line(node.command())
    assert str(getattr(node, port)) in line and "in use" in line


def test_a_second_node_on_the_same_home(cluster):
    first = cluster.start()
    second = cluster.prepare(env={"EXO_HOME": first.home})
    line = one_line(second.command())
    assert str(first.process.pid) in line and "EXO_HOME" in line
    assert (first.home / "exo.pid").read_text().strip() == str(first.process.pid)


@pytest.mark.parametrize(
    "words",
    [["--api-port", "0"], ["--threads", "x"], ["--allow-origin", "example"], ["--nope"], ["run"]],
)
def test_bad_usage(cluster, words):
    assert cluster.prepare().command(*words).returncode == 2


def test_a_bad_variable_is_named(cluster):
    assert "EXO_THREADS" in one_line(cluster.prepare(env={"EXO_THREADS": "many"}).command())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_node_its_runner_and_its_streams(cluster, models_root, number):
    node = cluster.start(models=models_root)
    with node.openai() as client:
        stream = client.chat.completions.create(
            model=MODEL, messages=STORY, stream=True, logit_bias={"49": 100}
        )
        next(iter(stream))
        (runner,) = node.runner_pids()
        assert node.stop(number) == 0
        with pytest.raises(openai.APIError, match="shut"):
            list(stream)
    with pytest.raises(ProcessLookupError):
        os.kill(runner, 0)
    assert not (node.home / "exo.pid").exists()
    assert "Traceback" not in node.output()


def test_a_restart_keeps_the_id_and_begins_a_new_log(cluster):
    node = cluster.start()
    first_id = node.id
    assert "--cluster-key" in node.output() and node.url in node.output()
    node.stop()
    assert node.start().id == first_id
    assert "stopping" in (node.home / "exo_log/exo.log.1").read_text()


def test_the_daemon_detaches(cluster):
    node = cluster.prepare()
    assert node.command("--legacy-daemon").returncode == 0
    pidfile = node.home / "exo.pid"
    pid = int(pidfile.read_text())
    try:
        assert node.get("/health") == {"status": "ok"}
        assert os.getsid(pid) != os.getsid(0)
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not pidfile.exists(), "the daemon to stop")


def test_a_daemon_that_cannot_start_says_so(cluster):
    node = cluster.prepare()
    with socket.create_server(("127.0.0.1", node.zenoh_port)):
        assert "in use" in one_line(node.command("--legacy-daemon"))


def test_run_starts_a_node_and_downloads_the_model(cluster, hub, model_dir):
    hub.models[MODEL] = model_dir
    node = cluster.prepare(hub=hub.url)
    result = node.command("run", MODEL, *GREEDY, ASK)
    assert (result.returncode, result.stdout) == (0, ANSWER + "\n"), result.stderr
    assert not (node.home / "exo.pid").exists()
    assert "nope/nope" in one_line(node.command("run", "nope/nope", "Hi"))


def test_run_uses_the_running_node(served):
    assert served.command("run", MODEL, *GREEDY, stdin=ASK).stdout == ANSWER + "\n"
    reply = json.loads(served.command("run", "smollm2-135m", ASK, "--json", *GREEDY).stdout)
    assert reply["choices"][0]["message"]["content"] == ANSWER
    assert "no prompt" in one_line(served.command("run", MODEL))
    assert "temperature" in one_line(served.command("run", MODEL, ASK, "--temperature", "9"))


def test_bench(served):
    short = ("bench", "smollm2-135m", "--prompt-tokens", "40", "--max-tokens", "3")
    rates = json.loads(served.command(*short, "--rounds", "2", "--json").stdout)
    assert list(rates) == ["prefill_tps", "decode_tps", "concurrent_tps"]
    assert all(len(rounds) == 2 and min(rounds) > 0 for rounds in rates.values())
    assert "2 streams in all" in served.command(*short, "--rounds", "1", "--streams", "2").stdout
    assert "prompt is too long: 9000" in one_line(served.command(*short, "--prompt-tokens", "9000"))


def test_run_holds_a_conversation_on_a_terminal(served):
    ours, theirs = pty.openpty()
    command = [*EXO, "run", MODEL, *GREEDY, "--max-tokens", "24", *served.flags]
    process = subprocess.Popen(command, env=served.env, stdin=theirs, stdout=theirs, stderr=theirs)

    def say(keys):
        os.write(ours, keys)
        shown = bytearray()

        def prompted():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
            return shown.endswith(b">>> ")

        wait_for(prompted, lambda: f"a prompt after {shown}")
        return shown.decode()

    try:
        say(b"")
        assert ANSWER in say(ASK.encode() + b"\n")
        assert "Madrid" in say(b"And of Spain?\n")
        os.write(ours, b"/bye\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_ps_and_stop(cluster, models_root):
    node = cluster.prepare(models=models_root)
    assert "no node is running" in one_line(node.command("ps"))
    instance_id = node.start().place()
    listed = json.loads(node.command("ps", "--json").stdout)
    assert listed == [{"id": instance_id, "model": MODEL, "nodes": [node.id], "status": "ready"}]
    assert MODEL in node.command("ps").stdout
    assert json.loads(node.command("stop", "smollm2-135m", "--json").stdout) == [instance_id]
    assert "has no instance" in one_line(node.command("stop", MODEL))
