"""`exo image`. The files' names go to standard output, and progress to standard error."""

import base64
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Event, Thread

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from exo import state
from exo.cli.client import Client
from exo.cli.error import CliError
from exo.cli.local_node import connect
from exo.cli.models import link_if_path, obtain
from exo.cli.pictures import read_pictures
from exo.state import JsonObject

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
STAGES = {"encoding": "reading the prompt", "denoising": "drawing", "decoding": "finishing"}
#: Of a file that is named after its prompt.
NAME_CHARACTERS = 40
LOAD_POLL_SECONDS = 0.5
NO_IMAGE_MODEL = "is not an image model; the dashboard's Models page lists those"


class Output:
    """Where the pictures go. Only a file that `-o` names, for one picture, is ever replaced; any
    other gets the first number that is free. Faults show now, before the pictures are made."""

    def __init__(self, arguments: Namespace) -> None:
        given: str = arguments.output or "."
        self.is_standard = given == "-"
        self._is_several = arguments.count > 1
        if self.is_standard and (self._is_several or arguments.json or sys.stdout.isatty()):
            raise CliError("`-o -` writes one picture to a pipe, with no --json")
        is_folder = given.endswith(os.sep) or os.path.isdir(given)
        self._replaces = not is_folder and not self._is_several
        self._path = Path(given)
        if is_folder:
            words = re.findall(r"\w+", " ".join(arguments.prompt).lower())
            name = "-".join(words)[:NAME_CHARACTERS].rstrip("-") or "image"
            self._path /= f"{name}.{arguments.format or 'png'}"
        suffix = self._path.suffix.lower()
        self.format: str = arguments.format or FORMATS.get(suffix, "png")
        if suffix and FORMATS.get(suffix) != self.format:
            fault = (
                f"--format is {self.format}" if arguments.format else "exo writes PNG, JPEG, WebP"
            )
            raise CliError(f"cannot write a {suffix} file, since {fault}")
        if not self.is_standard:
            self._check_access()

    def _check_access(self) -> None:
        path, folder = self._path, self._path.parent
        if not os.path.isdir(folder):
            raise CliError(f"cannot write {path}: there is no folder {folder}")
        if not os.access(path if self._replaces and os.path.exists(path) else folder, os.W_OK):
            raise CliError(f"cannot write {path}: permission denied")

    def _candidates(self) -> Iterator[Path]:
        if not self._is_several:
            yield self._path
        for number in count(1 if self._is_several else 2):
            yield self._path.with_stem(f"{self._path.stem}-{number}")

    def write(self, contents: bytes) -> Path:
        candidates = self._candidates()
        while True:
            path = next(candidates)
            try:
                with (
                    suppress(FileExistsError),
                    open(path, "wb" if self._replaces else "xb") as file,
                ):
                    file.write(contents)
                    return path
            except OSError as cause:
                raise CliError(f"cannot write {path}: {cause.strerror}") from None


class _Bar:
    """Shows the model's loading, and then each picture's steps."""

    def __init__(self, pictures: int) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[counted]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("waiting for the model", total=None, counted="")
        self._pictures = pictures
        self._has_begun = Event()

    @contextmanager
    def shown(self, client: Client, model_id: str) -> Iterator[None]:
        if not self._progress.disable:
            Thread(target=self._follow_loading, args=(client, model_id), daemon=True).start()
        try:
            with self._progress:
                yield
        finally:
            self._has_begun.set()

    def _follow_loading(self, client: Client, model_id: str) -> None:
        # If the node has gone, the request says so.
        with suppress(CliError):
            while not self._has_begun.wait(LOAD_POLL_SECONDS):
                done, total = state.layers_loading(client.call("GET", "/state"), model_id)
                if total and not self._has_begun.is_set():
                    self._update("loading the model", done, total, f"{done / total:.0%}")

    def _update(self, description: str, done: int, total: int, counted: str) -> None:
        # A full bar would stop its clock.
        completed = min(done, total - 0.01)
        self._progress.update(
            self._task, description=description, completed=completed, total=total, counted=counted
        )

    def on_progress(self, progress: JsonObject) -> None:
        self._has_begun.set()
        which = f"{progress['index'] + 1} of {self._pictures}: " if self._pictures > 1 else ""
        done, steps = progress["steps_done"], progress["steps"]
        self._update(which + STAGES[progress["stage"]], done, steps, f"step {done}/{steps}")

    def print(self, line: str) -> None:
        self._progress.stop()
        print(line, flush=True)
        self._progress.start()


def _request(arguments: Namespace, model_id: str, output: Output) -> JsonObject:
    return {
        "model": model_id,
        "prompt": " ".join(arguments.prompt),
        "n": arguments.count,
        "size": arguments.size,
        "quality": arguments.quality,
        "output_format": output.format,
        "stream": True,
        "seed": arguments.seed,
        "num_inference_steps": arguments.steps,
        "guidance": arguments.guidance,
        "negative_prompt": arguments.negative_prompt,
        "num_sync_steps": arguments.sync_steps,
    }


def draw(
    client: Client, arguments: Namespace, model_id: str, inputs: list[str], output: Output
) -> None:
    """Each picture is written as it arrives, so an interruption keeps those before it."""
    route = "/v1/images/edits" if inputs else "/v1/images/generations"
    request = _request(arguments, model_id, output) | {"image": inputs}
    bar, written = _Bar(arguments.count), 0
    with bar.shown(client, model_id):
        for item in client.stream(route, request, comment="image_progress"):
            if "stage" in item:
                bar.on_progress(item)
                continue
            contents = base64.b64decode(item["data"]["b64_json"])
            written += 1
            if output.is_standard:
                sys.stdout.buffer.write(contents)
                continue
            path = str(output.write(contents))
            facts = {name: item[name] for name in ("size", "seed", "steps", "seconds")}
            bar.print(json.dumps({"file": path} | facts) if arguments.json else path)
    if written < arguments.count:
        raise CliError("the node stopped before the picture was complete")


def _require_generation(model_id: str, tasks: list[str]) -> None:
    if "TextToImage" not in tasks:
        edits = "only edits pictures; give it one with --input"
        raise CliError(f"{model_id} {edits if 'ImageToImage' in tasks else NO_IMAGE_MODEL}")


def _require_edits(model_id: str, tasks: list[str]) -> None:
    if "ImageToImage" not in tasks:
        generates = "does not edit pictures; leave --input out, or use another model"
        raise CliError(f"{model_id} {generates if 'TextToImage' in tasks else NO_IMAGE_MODEL}")


def image(arguments: Namespace) -> None:
    inputs, output = read_pictures(arguments.inputs), Output(arguments)
    with connect(arguments) as client:
        arguments.model = link_if_path(client, arguments.model)
        require = _require_edits if inputs else _require_generation
        draw(client, arguments, obtain(client, arguments.model, require), inputs, output)
