"""A runner that some prompts kill, alone or in a step that they share with others.

"poison" makes it exit, and a signal's name makes it send itself that signal. After "gather N", the
next N requests share a step. "long" takes a step that crashes once another request has come and
"long" has been cancelled. Any other prompt is answered with the numbers from 0. Every message is
added to the file that the first argument names.
"""

import json
import os
import resource
import signal
import sys
import threading
import time

USAGE = {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1, "reasoning_tokens": 0}
STATS = {"prompt_tps": 1.0, "generation_tps": 1.0, "peak_memory_bytes": 1}
_output = threading.Lock()


def send(message):
    with _output:
        print(json.dumps(message), flush=True)


def beat():
    while True:
        send({"heartbeat": {"stalled_ms": 0, "slowest_step_ms": 0}})
        time.sleep(0.5)


def event(order, kind, **fields):
    send({"event": {"id": order["id"], "event": {"type": kind, **fields}}})


def step(orders):
    """Returns the size of the next step."""
    prompts = [order["request"]["prompt"]["text"] for order in orders]
    for prompt in prompts:
        if prompt == "poison":
            os._exit(3)
        if prompt.startswith("SIG"):
            signal.raise_signal(signal.Signals[prompt])
    for order in orders:
        for number in range(order["request"]["max_tokens"]):
            event(order, "token", id=number, text=f"{number} ", reasoning="")
        event(order, "finished", reason="length", tool_calls=[], usage=USAGE, stats=STATS)
    return int(prompts[0].split()[1]) if prompts[0].startswith("gather") else 1


def main(record):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=beat, daemon=True).start()
    batch, size = [], 1
    for line in sys.stdin:
        with open(record, "a") as file:
            file.write(line)
        message = json.loads(line)
        if "start" in message:
            send({"phase": "ready"})
        elif order := message.get("generate"):
            event(order, "started", prompt_tokens=1)
            batch.append(order)
            if order["request"]["prompt"]["text"] == "long":
                size = 0
            if len(batch) == size:
                batch, size = [], step(batch)
        elif "cancel" in message and len(batch) == 2:
            os._exit(3)


if __name__ == "__main__":
    main(*sys.argv[1:])
