"""One `exo` process."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from exo.cli.client import Client
from exo.cli.error import CliError
from exo.testing._isolation import HOST

POLL_SECONDS = 0.05
STOP_SECONDS = 30
SHOWN_LOG_CHARACTERS = 8000


class NodeError(RuntimeError):
    """A node did not start, or did not do what it was asked. The message ends with its log."""


class Node:
    """A running node. `exo.testing.cluster` makes them."""

    #: The node's id, as the cluster's state has it.
    id: str

    def __init__(
        self, home: Path, port: int, flags: Sequence[str], env: Mapping[str, str], timeout: float
    ) -> None:
        #: Has all of the node's files but its models.
        self.home = home
        #: For the dashboard, and for Anthropic's and Ollama's clients.
        self.url = f"http://{HOST}:{port}"
        #: For OpenAI's clients.
        self.base_url = f"{self.url}/v1"
        self._timeout = timeout
        self._client = Client(
            Namespace(api_host=HOST, api_port=port, api_key=env.get("EXO_API_KEY")), timeout
        )
        self._output = home / "output.log"
        home.mkdir(parents=True, exist_ok=True)
        launch = [sys.executable, "-P", "-m", "exo.testing._launch", str(os.getpid())]
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [*launch, "--api-port", str(port), *flags],
                env={**env, "EXO_HOME": str(home)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Ctrl-C is for the tests, which then stop their nodes in good order.
                start_new_session=True,
            )

    def __repr__(self) -> str:
        return f"<exo.testing.Node {self.url}>"

    def pull(self, model: str) -> None:
        """Downloads a model, unless this machine has it. A request for it then loads it."""
        with self._doing(f"pull {model}"):
            for _ in self._client.stream("/api/pull", {"model": model}):
                pass

    def place(self, model: str, **options: Any) -> str:
        """Downloads and loads a model, and returns the instance's id once it is ready. The options
        are those of `POST /place_instance`, such as `min_nodes` and `sharding`."""
        from exo.cli.local_node import instances_of

        # A download takes as long as it takes, so it comes before the deadline.
        self.pull(model)
        with self._doing(f"place {model}"):
            placed = self._client.call("POST", "/place_instance", {"model_id": model, **options})
        instance_id: str = placed["instance_id"]

        def obstacle() -> str | None:
            instances = instances_of(self._client, self._get("/state"))
            status = next((it["status"] for it in instances if it["id"] == instance_id), "absent")
            if status.startswith("failed"):
                raise CliError(status)
            return None if status in ("ready", "generating") else f"its instance is {status}"

        self._wait(f"load {model}", obstacle)
        return instance_id

    def log(self) -> str:
        """All that the node has printed."""
        with suppress(FileNotFoundError):
            return self._output.read_text(errors="replace")
        return ""

    def stop(self) -> None:
        """Stops the node in good order, if it is still running."""
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        """Ends the node at once, as a crash would. Its runners end with it."""
        self._process.kill()
        self._process.wait(STOP_SECONDS)

    def _get(self, path: str) -> Any:
        return self._client.call("GET", path)

    def _wait_until_up(self) -> None:
        self._wait("start", lambda: None if self._client.is_up() else "its port is closed")
        with self._doing("start"):
            self.id = self._get("/node_id")

    def _wait(self, task: str, obstacle: Callable[[], str | None]) -> None:
        """Polls until there is no obstacle."""
        deadline = time.monotonic() + self._timeout
        with self._doing(task):
            while reason := obstacle():
                if self._process.poll() is not None:
                    raise CliError(f"it exited with status {self._process.returncode}")
                if time.monotonic() > deadline:
                    raise CliError(f"after {self._timeout} s, {reason}")
                time.sleep(POLL_SECONDS)

    @contextmanager
    def _doing(self, task: str) -> Iterator[None]:
        try:
            yield
        except CliError as cause:
            # A node that fails closes its port first, and then says why.
            if not self._client.is_up():
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(min(self._timeout, STOP_SECONDS))
            log = self.log()[-SHOWN_LOG_CHARACTERS:]
            raise NodeError(f"{self!r} could not {task}: {cause}\nIts log:\n{log}") from None
