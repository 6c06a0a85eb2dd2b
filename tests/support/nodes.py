"""Real `exo` processes, kept to the loopback interface and to a namespace of their own."""

import os
import random
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress

import httpx

from support.models import MODEL
from support.waiting import DEADLINE_SECONDS, wait_for

EXO = [sys.executable, "-m", "exo"]
_HIDE_MLX = """
from importlib import metadata

def distribution(name, real=metadata.distribution):
    return real("no-such-distribution" if name.startswith("mlx") else name)

metadata.distribution = distribution
from exo.cli import main
main()
"""
WITHOUT_MLX = [sys.executable, "-c", _HIDE_MLX]

#: Below the ranges from which systems draw ports, so that no connection takes one first.
_ports = iter(random.sample(range(20000, 32000, 2), 6000))


def free_port(following=0):
    """A port that is free, as are the `following` ones after it."""
    for port in _ports:
        with suppress(OSError):
            for number in range(port, port + following + 1):
                with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
                    tcp.bind(("127.0.0.1", number))
                    udp.bind(("127.0.0.1", number))
            return port
    raise AssertionError("no port is free")


def environment(**variables):
    """This process's, without the settings of whoever runs the tests. None removes a variable."""
    ours = ("EXO_", "OVERRIDE_MEMORY_MB", "ENABLE_DISAGGREGATION", "HF_HUB_OFFLINE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    kept["EXO_DEVICE"] = os.environ.get("EXO_DEVICE")
    return {name: str(value) for name, value in (kept | variables).items() if value is not None}


def variant(union):
    """The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`."""
    ((tag, fields),) = union.items()
    return tag, fields


def ok(response):
    assert response.status_code == 200, f"{response.status_code}: {response.text}"
    return response.json()


class Node:
    """One node's home, ports and flags, and its process once it has started."""

    def __init__(self, home, flags, env, api_key=None):
        self.home = home
        self.api_port, self.zenoh_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.api_port}"
        self.flags = [
            "--api-port",
            str(self.api_port),
            "--zenoh-port",
            str(self.zenoh_port),
            *flags,
        ]
        self.env = environment(
            **{"EXO_HOME": home, "HF_HUB_CACHE": home / "hf", "EXO_API_KEY": api_key} | env
        )
        self.process = None
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=DEADLINE_SECONDS, trust_env=False
        )
        home.mkdir(parents=True, exist_ok=True)

    def start(self, *, wait=True, command=EXO):
        """Starts the process, or starts it again on the same home and ports."""
        with open(self.home / "output.txt", "ab") as output:
            self.process = subprocess.Popen(
                [*command, *self.flags],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return self.wait_until_up() if wait else self

    def wait_until_up(self):
        def node_id():
            assert self.process.poll() is None, f"the node exited:\n{self.output()}"
            with suppress(httpx.TransportError):
                return self.get("/node_id")

        self.id = wait_for(node_id, "the node to answer")
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        # A test may have frozen it.
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(DEADLINE_SECONDS)
        finally:
            self.process.kill()

    def command(self, *words, stdin=""):
        """Runs `exo WORDS` to its end, with this node's environment."""
        return subprocess.run(
            [*EXO, *self.flags, *words],
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=5 * DEADLINE_SECONDS,
        )

    def output(self):
        path = self.home / "output.txt"
        return path.read_text(errors="replace") if path.exists() else ""

    def runner_pids(self):
        listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True)
        rows = (row.split(None, 2) for row in listing.splitlines() if "exo.runner" in row)
        return [int(pid) for pid, parent, _ in rows if int(parent) == self.process.pid]

    def get(self, path, **params):
        return ok(self.http.get(path, params=params or None))

    def post(self, path, **body):
        return ok(self.http.post(path, json=body))

    def state(self):
        return self.get("/state")

    def place(self, model=MODEL, **options):
        """Returns the instance's id once it is ready."""
        instance_id = self.post("/place_instance", model_id=model, **options)["instance_id"]
        self.wait_until_ready(instance_id)
        return instance_id

    def runners(self, instance_id):
        """The tag and the fields of each runner's status; none while there is no such instance."""
        state = self.state()
        if instance_id not in state["instances"]:
            return []
        shards = variant(state["instances"][instance_id])[1]["shardAssignments"]["runnerToShard"]
        return [variant(state["runners"].get(runner, {"RunnerIdle": {}})) for runner in shards]

    def wait_until_ready(self, instance_id):
        def ready():
            runners = self.runners(instance_id)
            assert not any(fields.get("permanent") for _, fields in runners), runners
            return runners and all(tag in ("RunnerReady", "RunnerRunning") for tag, _ in runners)

        wait_for(ready, lambda: f"the instance to be ready: {self.runners(instance_id)}")

    def openai(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.env.get("EXO_API_KEY", "unused"),
            max_retries=0,
            timeout=DEADLINE_SECONDS,
        )

    def reply(self, messages, model=MODEL, **fields):
        """The text of a greedy reply."""
        body = {"model": model, "messages": messages, "temperature": 0} | fields
        return self.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"]


class Cluster:
    """Nodes that find each other and nobody else. `close` stops them."""

    def __init__(self, root, *, quiet=False):
        self.root, self.quiet = root, quiet
        self.namespace = f"test-{uuid.uuid4().hex}"
        self.discovery_port = free_port()
        self.nodes = []

    def prepare(self, *flags, models=None, hub=None, env=None, api_key=None):
        """A node that has not started. It reads the folder `models`, and is offline unless `hub`
        is the URL of a Hub."""
        shared = ["--interface", "lo", "--namespace", self.namespace]
        shared += ["--discovery-port", str(self.discovery_port)]
        variables = {"EXO_MODELS_READ_ONLY_DIRS": models, "EXO_THREADS": 1}
        variables |= {"HF_ENDPOINT": hub} if hub else {"EXO_OFFLINE": "true"}
        home = self.root / f"node{len(self.nodes)}"
        self.nodes.append(Node(home, [*shared, *flags], variables | (env or {}), api_key))
        return self.nodes[-1]

    def start(self, *flags, **options):
        """One more node, which answers but may not have met the others yet."""
        return self.prepare(*flags, **options).start()

    def form(self, count, *flags, **options):
        """`count` nodes that all see each other."""
        nodes = [self.prepare(*flags, **options).start(wait=False) for _ in range(count)]
        self.wait_until_joined([node.wait_until_up() for node in nodes])
        return nodes

    @staticmethod
    def wait_until_joined(nodes):
        ids = {node.id for node in nodes}

        def joined():
            views = [node.get("/v1/cluster") for node in nodes]
            agreed = len({view["master"] for view in views}) == 1
            seen = all(set(node.get("/state/topology/nodes")) == ids for node in nodes)
            return agreed and seen and all(set(view["nodes"]) == ids for view in views)

        wait_for(joined, lambda: f"one cluster: {[node.get('/v1/cluster') for node in nodes]}")

    def close(self):
        for node in self.nodes:
            if node.process:
                node.stop()
            node.http.close()
            if not self.quiet:
                # pytest shows this for a test that has failed.
                print(f"--- {node.home.name} ---\n{node.output()[-8000:]}")
