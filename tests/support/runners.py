"""Real runner processes, driven over their pipes as a node drives them."""

import itertools
import json
import queue
import subprocess
import sys
import threading
import uuid

from support.nodes import environment, free_port
from support.waiting import DEADLINE_SECONDS


def pipeline(*cuts):
    """The splits of ranks whose layers lie between these bounds."""
    return [{"pipeline": {"layers": {"start": a, "end": b}}} for a, b in itertools.pairwise(cuts)]


def halves(*cuts):
    """The same pipeline twice, for the two prompts of an image model's CFG."""
    return [{"cfg": split["pipeline"]} for split in pipeline(*cuts)] * 2


def tensor(*shares):
    return [{"tensor": {"shares": shares}}] * len(shares)


class Runners:
    """The ranks of one instance. It is ready when the constructor returns."""

    def __init__(self, folder, splits, logs, *, env=None, **settings):
        self.messages, self.ids, self.processes = queue.Queue(), itertools.count(), []
        self.on_frame = None
        self.links = []
        #: The scheduler's, as of rank 0's last heartbeat.
        self.stats = {}
        self.logs = [logs / f"rank{rank}-{uuid.uuid4().hex}.log" for rank in range(len(splits))]
        hosts = [f"127.0.0.1:{free_port(following=1)}" for _ in splits]
        spec = {
            "group": uuid.uuid4().hex,
            "model_dir": str(folder),
            "world_size": len(splits),
            "ring": {"hosts": hosts} if len(splits) > 1 else None,
            "settings": {"threads": 1} | settings,
        }
        try:
            for rank, split in enumerate(splits):
                self.processes.append(self._spawn(self.logs[rank], env or {}))
                self.send({"start": spec | {"rank": rank, "split": split}}, rank)
            for _ in splits:
                while self.receive() != {"phase": "ready"}:
                    pass
        except BaseException:
            self.close()
            raise

    def _spawn(self, log, env):
        with open(log, "w") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", "exo.runner"],
                env=environment(**env),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )

        def read():
            with process.stdout:
                for message in map(json.loads, process.stdout):
                    if "prefill" in message:
                        frame = message["prefill"]["frame"]
                        length = frame["part"]["length"] if "part" in frame else 0
                        self.on_frame(message["prefill"]["id"], frame, process.stdout.read(length))
                    elif "link" in message:
                        self.links.append(message["link"])
                    elif "heartbeat" in message:
                        self.stats = message["heartbeat"].get("scheduler", self.stats)
                    else:
                        self.messages.put(message)

        threading.Thread(target=read, daemon=True).start()
        return process

    def send(self, message, rank=0, body=b""):
        self.processes[rank].stdin.write(json.dumps(message).encode() + b"\n" + body)
        self.processes[rank].stdin.flush()

    def link(self, prefiller, meddle=lambda frame, body: (frame, body)):
        """Carries frames as the two instances' nodes would. `meddle` sees those that come here.
        Returns a list that gets each ask and each piece's end."""
        log, offset = [], next(prefiller.ids) << 32

        def ask(number, frame, body):
            log.extend([frame["ask"]] if "ask" in frame else [])
            prefiller.send({"prefill": {"id": offset + number + 2**60, "frame": frame}})

        def answer(number, frame, body):
            log.extend([frame["part"]["end"]] if "part" in frame else [])
            frame, body = meddle(frame, body)
            self.send({"prefill": {"id": number % 2**32, "frame": frame}}, body=body)

        self.on_frame, prefiller.on_frame = ask, answer
        return log

    def receive(self):
        message = self.messages.get(timeout=DEADLINE_SECONDS)
        if "failed" in message:
            raise RuntimeError(message["failed"])
        return message

    def run(self, *requests):
        """Sends the requests together, and returns each one's events."""
        events = {next(self.ids): [] for _ in requests}
        for number, request in zip(events, requests, strict=True):
            order = {"id": number, "request": {"model": "any"} | request}
            self.send({"generate": order | {"linked": self.on_frame is not None}})
        for _ in requests:
            while True:
                message = self.receive()["event"]
                events[message["id"]].append(message["event"])
                if message["event"]["type"] in ("finished", "failed"):
                    break
        return list(events.values())

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdin.close()
        for log in self.logs[: len(self.processes)]:
            # pytest shows this for a test that has failed.
            print(log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def token_ids(events):
    return [event["id"] for event in events if event["type"] == "token"]
