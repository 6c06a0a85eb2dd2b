"""The `exo` command."""

import json
import os
import plistlib
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support.models import ANSWER, MODEL, QUESTION, STORY
from support.nodes import EXO
from support.waiting import wait_for

ASK = QUESTION[0]["content"]
GREEDY = ("--temperature", "0")
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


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


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["rnu"], 2, "did you mean run?"),
        (["ls"], 2, "use `exo list`"),
        (["serve"], 2, "use `exo`"),
        (["rm", "one", "./two"], 2, "'./two' is a path; give the id"),
        (["set", "mine", "--from", "/models/a.gguf"], 2, "'/models/a.gguf' is a path"),
        (["stop"], 2, "MODEL --all is required"),
        (["stop", "x", "--all"], 2, "not allowed with"),
        (["--idle-unload", "soon"], 2, "is not a duration"),
        (["stop", "x", "--jsno"], 2, "did you mean --json?"),
        (["run"], 2, "required: MODEL\n"),
        (["help"], 0, "  doctor  "),
        (["help", "run"], 0, "usage: exo run [flags] MODEL [PROMPT]\n"),
    ],
)
def test_help_and_slips(words, status, expected):
    result = subprocess.run([*EXO, *words], capture_output=True, text=True)
    assert result.returncode == status and expected in result.stdout + result.stderr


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
    assert "--cluster-key" in node.output() and f"Dashboard  {node.url}\n" in node.output()
    node.stop()
    assert node.start().id == first_id
    assert "stopping" in (node.home / "exo_log/exo.log.1").read_text()


def test_the_daemon_detaches_without_a_bare_fork_and_downloads(cluster, hub, model_dir, tmp_path):
    hub.models[MODEL] = model_dir
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.fork\n")
    node = cluster.prepare(hub=hub.url, env={"PYTHONPATH": tmp_path})
    result = node.command("--legacy-daemon")
    assert result.returncode == 0
    pidfile = node.home / "exo.pid"
    pid = int(pidfile.read_text())
    try:
        assert node.get("/health") == {"status": "ok"}
        assert node.url in result.stderr and f"kill {pid}" in result.stderr
        assert os.getsid(pid) != os.getsid(0)
        assert node.command("pull", MODEL).returncode == 0
        assert "already running" in one_line(node.command("--legacy-daemon"))
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not pidfile.exists(), "the daemon to stop")


def test_a_daemon_that_cannot_start_says_so(cluster):
    node = cluster.prepare()
    with socket.create_server(("127.0.0.1", node.zenoh_port)):
        assert "in use" in one_line(node.command("--legacy-daemon"))


def test_run_starts_a_node_and_downloads_the_model(cluster, hub, model_dir):
    # A download that ends before the node next looks is logged only as done.
    hub.models[MODEL], hub.hold_at = model_dir, 100 << 20
    node = cluster.prepare(hub=hub.url)
    path = node.home / "exo_log/exo.log"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(node.command, "run", MODEL, *GREEDY, ASK)
        try:
            wait_for(lambda: path.exists() and "downloading" in path.read_text(), "the download")
        finally:
            hub.released.set()
    result = running.result()
    assert (result.returncode, result.stdout) == (0, ANSWER + "\n"), result.stderr
    assert not (node.home / "exo.pid").exists()
    log = path.read_text()
    lines = (f"downloading {MODEL}", f"{MODEL} is downloaded", "is placed on", f"{MODEL} is ready")
    assert [log.count(line) for line in lines] == [1] * 4, log
    assert "nope/nope" in one_line(node.command("run", "nope/nope", "Hi"))


def test_run_downloads_nothing_that_it_cannot_use(cluster, hub, model_dir, minilm_dir):
    hub.models |= {MODEL: model_dir, "someone/embedder": minilm_dir}
    # 200 MiB for the model, beside the runner's process.
    node = cluster.start(hub=hub.url, env={"OVERRIDE_MEMORY_MB": 200 + 128})
    for name in ("all-minilm", "someone/embedder"):
        assert "is an embedding model" in one_line(node.command("run", name, "Hi"))
    assert "not enough memory" in one_line(node.command("run", MODEL, "Hi"))
    assert not list(node.home.rglob("*.safetensors*"))


def test_a_misspelt_model_gets_suggestions(served):
    for words in (["run", "smolm2-135m", "Hi"], ["pull", "smolm2-135m"], ["stop", "smolm2-135m"]):
        assert f"Did you mean {MODEL}?" in one_line(served.command(*words))
    reply = served.http.post(
        "/v1/chat/completions", json={"model": "smolm2-135m", "messages": QUESTION}
    )
    assert reply.status_code == 404 and f"Did you mean {MODEL}?" in reply.text
    assert "give more of the name" in one_line(served.command("run", "qwen3-0.6b", "Hi"))


def test_sigterm_stops_the_node_that_a_command_started(cluster, hub, model_dir):
    hub.models[MODEL], hub.hold_at = model_dir, 1 << 20
    node = cluster.prepare("pull", MODEL, hub=hub.url).start()
    wait_for(lambda: "DownloadOngoing" in json.dumps(node.state()), "the download to begin")
    assert node.stop() == 128 + signal.SIGTERM
    assert not (node.home / "exo.pid").exists() and "Traceback" not in node.output()


def test_a_command_without_the_key_says_how_to_give_it(cluster):
    node = cluster.start(api_key="secret")
    assert "wrong; set EXO_API_KEY" in one_line(node.command("ps", "--api-key", "guess"))
    result = node.command("ps")
    assert (result.returncode, result.stdout) == (0, "") and "no model is loaded" in result.stderr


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
        assert "/clear" in say(b"/help\n")
        assert "Ctrl-D" in say(b"/set parameter temperature 0\n")
        assert "next message" in say(f"/image {__file__}\n".encode())
        assert "pictures are dropped" in say(b"What is this?\n")
        assert "forgotten" in say(b"/clear\n")
        assert ANSWER in say(b'"""\n' + ASK.encode() + b'\n"""\n')
        os.write(ours, b"/bye\n")

        def has_exited():
            # On macOS, restoring a terminal waits until its output has been read.
            while select.select([ours], [], [], 0)[0]:
                os.read(ours, 4096)
            return process.poll() is not None

        wait_for(has_exited, "the conversation to end")
        assert process.returncode == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_ps_and_stop(cluster, models_root):
    node = cluster.prepare(models=models_root)
    assert "no node is running" in one_line(node.command("ps"))
    instance_id = node.start().place()
    listed = json.loads(node.command("ps", "--json").stdout)
    released = {"id": instance_id, "model": MODEL, "nodes": [node.id], "status": "ready"}
    assert listed == [node.get("/v1/instances")["instances"][0] | released]
    _, row = node.command("ps").stdout.splitlines()
    assert MODEL in row and node.get("/v1/cluster")["names"][node.id] in row
    assert json.loads(node.command("stop", "smollm2-135m", "--json").stdout) == [instance_id]
    assert "has no instance" in one_line(node.command("stop", MODEL))


@pytest.fixture
def installed(tmp_path):
    """A home folder with `exo` where the service files look for it."""
    (tmp_path / ".local/bin").mkdir(parents=True)
    (tmp_path / ".local/bin/exo").symlink_to(Path(sys.executable).with_name("exo"))
    return tmp_path


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(installed):
    result = subprocess.run(
        ["systemd-analyze", "--user", "verify", EXAMPLES / "exo.service"],
        env=os.environ | {"HOME": str(installed), "XDG_RUNTIME_DIR": str(installed)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "exo.service" not in result.stderr, result.stderr


def test_the_launchd_agents_command_runs_a_node(cluster, installed):
    agent = plistlib.loads((EXAMPLES / "exo.plist").read_bytes())
    (installed / "Library/Logs").mkdir(parents=True)
    *shell, script = agent["ProgramArguments"]
    node = cluster.prepare(env={"HOME": installed} | agent["EnvironmentVariables"])
    node.start(command=[*shell, f'{script} "$@"', "sh"])
    # launchd signals the process that it started, and restarts one that exits with a failure.
    assert (node.home / "exo.pid").read_text() == str(node.process.pid)
    assert node.stop() == 0
