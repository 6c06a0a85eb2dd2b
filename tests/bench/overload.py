"""What one hostile or very large load does to a node's other clients.

PYTHONPATH=tests python tests/bench/overload.py [WORD ...]

For each load, or those whose names have a WORD: the answers, their time, the peak memory of the
node and of its largest runner (on Linux), the slowest `/health`, and the longest gap between the
tokens of another stream. The first row has no load, and gives the usual figures.
"""

import json
import math
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from PIL import Image

from models import towers
from support import minilm, pictures
from support.models import MODEL, QUESTION, STORY, folder_name, models_root
from support.nodes import Cluster, Node
from support.raw import CHAT, HEALTH, answer_on, chunk, connect, head

#: Tiny seeded models: one takes images, and the other has a template that doubles a string.
VISION, DOUBLING = "tiny/vision", "tiny/doubling"
DOUBLING_TEMPLATE = (
    "{% set all = namespace(text='ab') %}"
    "{% for _ in range(60 if 'France' in messages[0].content else 1) %}"
    "{% set all.text = all.text ~ all.text %}{% endfor %}{{ all.text }}"
)
HEALTH_PERIOD_SECONDS = 0.01
MB = 10**6

Answers = list[str]


@dataclass(frozen=True)
class Load:
    #: Everything is encoded beforehand, so this never keeps the GIL from the threads that measure.
    run: Callable[[Node], Answers]
    #: The model of the other stream.
    beside: str = MODEL


def exchange(node: Node, *sent: bytes) -> str:
    with connect(node) as connection:
        connection.settimeout(120)
        with suppress(ConnectionError):
            for data in sent:
                connection.sendall(data)
        try:
            status, body = answer_on(connection)
        except ConnectionError:
            return "closed"
    if status == 200:
        return f"200 of {len(body) / MB:.0f} MB" if len(body) > MB else "200"
    with suppress(ValueError):
        error = json.loads(body)["error"]
        body = (error if isinstance(error, str) else error["message"]).encode()
    return "429" if status == 429 else f"{status} {body.decode()[:64]}"


def raw(*sent: bytes, copies: int = 1, beside: str = MODEL) -> Load:
    def run(node: Node) -> Answers:
        with ThreadPoolExecutor(copies) as pool:
            return list(pool.map(lambda _: exchange(node, *sent), range(copies)))

    return Load(run, beside)


def encode(fields: dict[str, object], spliced: bytes = b"") -> bytes:
    """`spliced` takes the place of the string "@"."""
    return json.dumps({"model": MODEL} | fields).encode().replace(b'"@"', spliced)


def post(path: str, body: bytes, **options: object) -> Load:
    return raw(head(len(body), path), body, **options)


def chat(spliced: bytes = b"", *, beside: str = MODEL, **fields: object) -> Load:
    body = encode({"messages": QUESTION, "max_tokens": 1} | fields, spliced)
    return post(CHAT, body, beside=beside)


def array(item: bytes, count: int) -> bytes:
    return b"[%s%s]" % ((item + b",") * (count - 1), item)


def keys(count: int) -> bytes:
    return b"{%s}" % b",".join(b'"k%d":0' % number for number in range(count))


def token_ids(count: int, item: bytes = b"1", **fields: object) -> Load:
    return post("/v1/completions", encode({"prompt": "@"} | fields, array(item, count)))


def enum(count: int) -> Load:
    return chat(
        array(b"1", count), tools=[{"function": {"name": "f", "parameters": {"enum": "@"}}}]
    )


def history() -> Load:
    use = {"type": "tool_use", "id": "1", "name": "f0", "input": {"path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "word " * 100}
    turn = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    schema = {"properties": {f"p{number}": {"type": "string"} for number in range(20)}}
    tools = [{"name": f"f{number}", "input_schema": schema} for number in range(500)]
    return post("/v1/messages", encode({"messages": turn * 9999, "tools": tools, "max_tokens": 1}))


def thirty_megabytes(unit: str = "word ") -> bytes:
    text = unit * (30 * MB // (len(json.dumps(unit)) - 2))
    return encode({"messages": [{"role": "user", "content": text}]})


def ref_chain() -> Load:
    links = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(1000)}
    schema = {"$defs": links | {"d1000": {"type": "integer"}}, "$ref": "#/$defs/d0"}
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def picture() -> Load:
    message = pictures.says(Image.new("RGB", (10_000, 6000), "red"), "What is it?")
    return chat(model=VISION, messages=[message], beside=VISION)


def logprobs() -> Load:
    fields = {"model": VISION, "messages": QUESTION, "max_tokens": 1000, "n": 16}
    return post("/bench/chat/completions", encode(fields | {"logprobs": True, "top_logprobs": 20}))


def unfinished_heads(node: Node) -> Answers:
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(node, b"GET /")) for _ in range(200)]
        return ["closed" if each.recv(1) == b"" else "answered" for each in connections]


def nothing(_: Node) -> Answers:
    time.sleep(2)
    return []


LOADS: dict[str, Callable[[], Load]] = {
    "no load": lambda: Load(nothing),
    "16 million token ids": lambda: token_ids(16_000_000),
    "16 million token ids, n 16": lambda: token_ids(16_000_000, n=16),
    "2 million token ids": lambda: token_ids(2_000_000, b"1000"),
    "1 million token ids, n 16": lambda: token_ids(1_000_000, b"1000", n=16),
    "enum of 15 million": lambda: enum(15_000_000),
    "enum of 490,000": lambda: enum(490_000),
    "50,000 bad keys": lambda: chat(keys(50_000), logit_bias="@"),
    "450,000 keys": lambda: chat(
        array(keys(50_000), 9), messages=[{"role": "tool", "content": "@"}]
    ),
    "199,000 input items": lambda: post(
        "/v1/responses", encode({"input": "@"}, array(b'{"type":"reasoning"}', 199_000))
    ),
    "99,000 values to manage": lambda: post(
        "/instance",
        encode({"instance": {"MlxRingInstance": {"hostsByNode": "@"}}}, array(keys(49_000), 2)),
    ),
    "30 MB of brackets": lambda: post(CHAT, b"[" * 30 * MB),
    "30 MB integer": lambda: chat(b"9" * 30 * MB, seed="@"),
    "30 MB of escapes": lambda: post(CHAT, thirty_megabytes("é\n")),
    "million-token history, 500 tools": history,
    "40 bodies of 30 MB": lambda: post(CHAT, thirty_megabytes(), copies=40),
    "40 chunked bodies of 30 MB": lambda: raw(
        head(None), chunk(thirty_megabytes()), chunk(b""), copies=40
    ),
    "a million chunks": lambda: raw(head(None), chunk(b" ") * MB),
    "200 unfinished heads": lambda: Load(unfinished_heads),
    "logprobs of 16,000 tokens": logprobs,
    "2,048 embeddings": lambda: post(
        "/v1/embeddings", encode({"model": minilm.MODEL, "input": ["a"] * 2048})
    ),
    "1,000 chained $refs": ref_chain,
    "doubling template": lambda: chat(model=DOUBLING),
    "60-megapixel picture": picture,
}


def ask_health(node: Node, stop: threading.Event, delays: list[float]) -> None:
    while not stop.wait(HEALTH_PERIOD_SECONDS):
        began = time.perf_counter()
        with connect(node, HEALTH) as connection:
            assert answer_on(connection)[0] == 200
        delays.append(time.perf_counter() - began)


def follow_stream(node: Node, model: str, stop: threading.Event, times: list[float]) -> None:
    # With log-probabilities every token has a frame, whether or not it releases text.
    fields = {"model": model, "messages": STORY, "stream": True, "logprobs": True}
    body = encode(fields | {"top_logprobs": 0, "use_prefix_cache": True})
    while not stop.is_set():
        with connect(node, head(len(body), "/bench/chat/completions"), body) as connection:
            while not stop.is_set() and (data := connection.recv(65536)):
                if b'"logprobs"' in data:
                    times.append(time.perf_counter())


@contextmanager
def other_clients(node: Node, model: str) -> Iterator[tuple[list[float], list[float]]]:
    """The delays of `/health`, and the times of a stream's tokens, while the block runs."""
    stop, delays, times = threading.Event(), [], []

    def await_token() -> None:
        count = len(times)
        while len(times) == count and not stream.done():
            time.sleep(HEALTH_PERIOD_SECONDS)

    with ThreadPoolExecutor(2) as pool:
        try:
            stream = pool.submit(follow_stream, node, model, stop, times)
            await_token()
            health = pool.submit(ask_health, node, stop, delays)
            yield delays, times
            await_token()
        finally:
            stop.set()
        stream.result()
        health.result()


def reset_peak(pid: int) -> None:
    with suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_megabytes(pid: int) -> float:
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / MB
    return math.nan


def measure(node: Node, load: Load) -> list[str]:
    runners = node.runner_pids()
    for pid in (node.process.pid, *runners):
        reset_peak(pid)
    with other_clients(node, load.beside) as (delays, times):
        began = time.perf_counter()
        answers = Counter(load.run(node))
        seconds = time.perf_counter() - began
    said = [text if count == 1 else f"{count} x {text}" for text, count in answers.items()]
    if set(runners) - set(node.runner_pids()):
        said.append("A RUNNER DIED")
    return [
        f"{seconds:.1f}",
        f"{peak_megabytes(node.process.pid):.0f}",
        f"{max(map(peak_megabytes, runners)):.0f}",
        f"{max(delays, default=0) * 1e3:.0f}",
        f"{max(later - earlier for earlier, later in pairwise(times)) * 1e3:.0f}",
        "; ".join(said),
    ]


def start(cluster: Cluster, tiny_root: Path) -> Node:
    for model in (VISION, DOUBLING):
        towers.write(tiny_root / folder_name(model), "qwen3_vl")
    (tiny_root / folder_name(DOUBLING) / "chat_template.jinja").write_text(DOUBLING_TEMPLATE)
    node = cluster.start(models=f"{models_root()}{os.pathsep}{tiny_root}")
    for model in (MODEL, minilm.MODEL, VISION, DOUBLING):
        node.place(model)
    return node


def main(root: Path, words: list[str]) -> None:
    with closing(Cluster(root, quiet=True)) as cluster:
        node = start(cluster, root / "tiny")
        print("| Load | Seconds | Node, MB | Runner, MB | `/health`, ms | Gap, ms | Answer |")
        print("|---|--:|--:|--:|--:|--:|---|")
        for name, make in LOADS.items():
            if name == "no load" or not words or any(word in name for word in words):
                print(f"| {' | '.join([name, *measure(node, make())])} |", flush=True)
        assert "Traceback" not in node.output(), node.output()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
