"""A runner that misbehaves as its first argument and its prompts say, for what a node must survive.

Each start adds the runner's spec to the file that the second argument names. A text prompt is
answered with the numbers from 0, one a token.
"""

import json
import os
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


def answer(request_id, request):
    def event(kind, **fields):
        send({"event": {"id": request_id, "event": {"type": kind, **fields}}})

    prompt, first = request["prompt"]["text"], len(request["resume"])
    event("started", prompt_tokens=1)
    for number in range(first, request["max_tokens"]):
        if prompt == "poison" or (prompt == "stumble" and number == first + 2):
            os._exit(3)
        if prompt == "garble" and not first and number == 2:
            send({"event": "a secret reply"})
        event("token", id=number, text=f"{number} ", reasoning="")
    if prompt != "hang":
        event("finished", reason="length", tool_calls=[], usage=USAGE, stats=STATS)


def main(manner, record):
    def note(message):
        with open(record, "a") as file:
            print(json.dumps(message), file=file)

    note(json.loads(sys.stdin.readline()))
    if manner == "crash":
        sys.exit("x" * 100_000 + "\nlibfoo is unhappy")
    print("a banner from some library", flush=True)
    threading.Thread(target=beat, daemon=True).start()
    send({"phase": "ready"})
    for message in map(json.loads, sys.stdin):
        note(message)
        if "set_budget" in message:
            send("budget_applied")
        if order := message.get("generate"):
            answer(order["id"], order["request"])
    if manner == "linger":
        time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
