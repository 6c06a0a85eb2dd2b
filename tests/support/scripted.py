"""A real node and API whose runner follows a script, for the replies that a small model will not
give on demand: reasoning, tool calls, silence, and failures at a chosen point.

A message made by `script` holds the events to send. Any other request is answered with itself,
as JSON, which shows what a dialect made of its input. For pictures, the script is a prompt made by
`image_script`, and the JSON follows the end of each file, where `request_in` finds it.
"""

import base64
import io
import json
import os
import sys
import threading
import time

MARK = "SCRIPT "
COMMAND = [sys.executable, "-P", __file__, "node"]
KEEP_ALIVE_SECONDS = 0.5
USAGE = {"prompt_tokens": 10, "cached_tokens": 4, "completion_tokens": 5, "reasoning_tokens": 2}
STARTED = {"type": "started", "prompt_tokens": USAGE["prompt_tokens"]}


def token(text="", reasoning="", calls=()):
    released = {"text": text, "reasoning": reasoning, "tool_calls": list(calls)}
    return {"type": "token", "id": 7, "logprobs": None} | released


def call_delta(index, arguments="", name=None, call_id=None):
    return {"index": index, "id": call_id, "name": name, "arguments": arguments}


def streamed_call(index, name, arguments, size=4):
    """Tokens that announce a call, and then give its arguments `size` characters at a time."""
    text = _json_text(arguments)
    pieces = [call_delta(index, text[at : at + size]) for at in range(0, len(text), size)]
    return [token(calls=[delta]) for delta in [call_delta(index, name=name), *pieces]]


def _json_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def finished(reason="stop", calls=(), incomplete=()):
    """`calls` are names and arguments. `incomplete` has the indices of those that were cut off."""
    return {
        "type": "finished",
        "reason": reason,
        "stop_sequence": None,
        "tool_calls": [
            {"name": name, "arguments": _json_text(given), "incomplete": index in incomplete}
            for index, (name, given) in enumerate(calls)
        ],
        "usage": USAGE,
        "stats": {"prompt_tps": 100.0, "generation_tps": 10.0, "peak_memory_bytes": 1},
    }


def failed(message):
    return {"type": "failed", "kind": "internal", "message": message, "param": None}


def pause(seconds):
    return {"pause": seconds}


def until(path):
    """Holds the runner, and so every later request, until that file exists."""
    return {"until": str(path)}


def image_progress(steps_done, stage="denoising", index=0, steps=4):
    counts = {"index": index, "stage": stage, "steps_done": steps_done, "steps": steps}
    return {"type": "image_progress"} | counts


def _picture(index=0, colour="teal", size="64x64", format="png", seed=7, steps=4, trailer=b""):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", tuple(map(int, size.split("x"))), colour).save(file, format)
    encoded = base64.b64encode(file.getvalue() + trailer).decode()
    facts = {"format": format, "size": size, "seed": seed, "steps": steps, "seconds": 2.0}
    return {"index": index, "base64": encoded} | facts


def image(**picture):
    return {"type": "image"} | _picture(**picture)


def preview(partial_index=0, total_partials=1, **picture):
    place = {"partial_index": partial_index, "total_partials": total_partials}
    return {"type": "image_preview", "image": _picture(colour="gray", **picture)} | place


def image_script(*events):
    return MARK + json.dumps(events)


def request_in(file):
    """`file` is a picture's bytes, or their base64."""
    contents = base64.b64decode(file) if isinstance(file, str) else file
    return json.loads(contents.partition(MARK.encode())[2])


def script(*events):
    return [{"role": "user", "content": MARK + json.dumps(events)}]


_output = threading.Lock()


def _send(message):
    with _output:
        print(json.dumps(message), flush=True)


def _beat():
    while True:
        _send({"heartbeat": {"stalled_ms": 0, "slowest_step_ms": 0}})
        time.sleep(0.5)


def _with_deltas(events):
    """A real runner announces every call, so a script that names some only at its end does too."""
    if any(event.get("type") == "token" and event.get("tool_calls") for event in events):
        yield from events
        return
    for event in events:
        if event.get("type") == "finished" and event["tool_calls"]:
            deltas = [
                call_delta(index, call["arguments"], call["name"], call.get("id"))
                for index, call in enumerate(event["tool_calls"])
            ]
            yield token(calls=deltas)
        yield event


def _image_events(request, asked):
    if asked["prompt"].startswith(MARK):
        yield from json.loads(asked["prompt"].removeprefix(MARK))
        return
    yield STARTED
    steps, previews = asked["num_inference_steps"] or 4, asked["partial_images"]
    for index in range(asked["n"]):
        picture = {"index": index, "size": asked["size"] or "96x64", "steps": steps}
        picture |= {"format": asked["output_format"], "seed": request["sampling"]["seed"] + index}
        yield image_progress(0, "encoding", index, steps)
        yield from (preview(place, previews, **picture) for place in range(previews))
        yield image_progress(steps, "decoding", index, steps)
        yield image(**picture, trailer=(MARK + json.dumps(request)).encode())
    yield finished()


def _events(request):
    if asked := request["prompt"].get("image"):
        return _image_events(request, asked)
    last = request["prompt"].get("chat", {"messages": [{}]})["messages"][-1].get("content")
    if isinstance(last, str) and last.startswith(MARK):
        return _with_deltas(json.loads(last.removeprefix(MARK)))
    return [STARTED, token(json.dumps(request)), finished()]


def _runner():
    threading.Thread(target=_beat, daemon=True).start()
    for message in map(json.loads, sys.stdin):
        if "start" in message:
            for phase in ("loaded", "warming_up", "ready"):
                _send({"phase": phase})
        elif "set_budget" in message:
            _send("budget_applied")
        elif order := message.get("generate"):
            for event in _events(order["request"]):
                if "pause" in event:
                    time.sleep(event["pause"])
                elif "until" in event:
                    while not os.path.exists(event["until"]):
                        time.sleep(0.02)
                else:
                    _send({"event": {"id": order["id"], "event": event}})


def _node():
    from functools import partial
    from types import SimpleNamespace

    import exo_rs
    from exo.api import reply
    from exo.cli import main, serve

    runner = [sys.executable, "-P", __file__, "runner"]
    serve.Node = SimpleNamespace(start=partial(exo_rs.Node.start, runner_command=runner))
    reply.KEEP_ALIVE_SECONDS = KEEP_ALIVE_SECONDS
    main()


if __name__ == "__main__":
    {"node": _node, "runner": _runner}[sys.argv.pop(1)]()
