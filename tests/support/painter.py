"""A runner that pretends to make pictures, and dies where its prompt says.

The prompt is JSON: `deaths` has the number of events after which each runner in turn is killed,
`size` the length of a picture in base64, and `gate` a file to wait for before the first event.
Its argument is a folder, in which it notes each death and any cancellation.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

COMMAND = [sys.executable, "-P", __file__]
STEPS = 4
USAGE = {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1, "reasoning_tokens": 0}
STATS = {"prompt_tps": 0.0, "generation_tps": 0.0, "peak_memory_bytes": 1}
_output = threading.Lock()


def _send(message):
    with _output:
        print(json.dumps(message), flush=True)


def _beat():
    while True:
        _send({"heartbeat": {"stalled_ms": 0, "slowest_step_ms": 0}})
        time.sleep(0.5)


def _events(request, size):
    """Each picture has eight: its progress after each step, a preview between, and itself."""
    yield {"type": "started", "prompt_tokens": 1}
    for index in range(request["prompt"]["image"]["n"]):
        if index in request["resume"]:
            continue
        image = {"index": index, "base64": "A" * size, "format": "png", "size": "64x64"}
        image |= {"seed": request["sampling"]["seed"] + index, "steps": STEPS, "seconds": 0.0}
        for step in range(STEPS):
            progress = {"index": index, "stage": "denoising", "steps_done": step + 1}
            yield {"type": "image_progress", "steps": STEPS} | progress
            if step + 1 < STEPS:
                place = {"partial_index": step, "total_partials": STEPS - 1}
                yield {"type": "image_preview", "image": image} | place
        yield {"type": "image"} | image
    yield {"type": "finished", "reason": "stop", "tool_calls": [], "usage": USAGE, "stats": STATS}


def _paint(order, notes):
    script = json.loads(order["request"]["prompt"]["image"]["prompt"])
    while "gate" in script and not Path(script["gate"]).exists():
        time.sleep(0.02)
    deaths = script.get("deaths", [])[len(list(notes.glob("death*"))) :]
    for count, event in enumerate(_events(order["request"], script.get("size", 4))):
        if [count] == deaths[:1]:
            (notes / f"death{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        _send({"event": {"id": order["id"], "event": event}})


def main(notes):
    threading.Thread(target=_beat, daemon=True).start()
    for message in map(json.loads, sys.stdin):
        if "start" in message:
            for phase in ("loaded", "warming_up", "ready"):
                _send({"phase": phase})
        elif "set_budget" in message:
            _send("budget_applied")
        elif order := message.get("generate"):
            threading.Thread(target=_paint, args=(order, notes), daemon=True).start()
        elif "cancel" in message:
            (notes / "cancelled").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
