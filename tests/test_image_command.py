"""`exo image`, with a real node whose runner follows a script."""

import base64
import json
import os
import pty
import select
import signal
import subprocess

import pytest
from PIL import Image

from support import pictures
from support.image_models import KLEIN, KONTEXT, QWEN, SCHNELL
from support.nodes import EXO
from support.scripted import STARTED, failed, image, image_progress, image_script, request_in
from support.waiting import DEADLINE_SECONDS, wait_for


@pytest.fixture
def exo(scripted_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: scripted_images.command("image", *words)


def lines(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_every_option_reaches_the_model(exo, tmp_path):
    inputs = [pictures.file_of(pictures.disc(colour)) for colour in ("red", "blue")]
    for name, contents in zip("ab", inputs, strict=True):
        (tmp_path / name).write_bytes(contents)
    flags = "--size 128x64 --quality low --steps 3 --seed 0 --guidance 2.5 --sync-steps 2 --json"
    words = ["-i", "a", "-i", "b", "-o", "out.JPG", "--negative-prompt", "blur", *flags.split()]
    (line,) = lines(exo(KLEIN, "Make", *words, "it green"))
    facts = {"size": "128x64", "seed": 0, "steps": 3, "seconds": 2.0}
    assert json.loads(line) == {"file": "out.JPG"} | facts
    with Image.open("out.JPG") as picture:
        assert picture.format == "JPEG"
    asked = request_in((tmp_path / "out.JPG").read_bytes())["prompt"]["image"]
    wanted = {"prompt": "Make it green", "quality": "low", "guidance": 2.5, "num_sync_steps": 2}
    assert asked.items() >= (wanted | {"negative_prompt": "blur"}).items()
    assert [base64.b64decode(url.partition(",")[2]) for url in asked["images"]] == inputs


def test_only_a_file_that_was_named_is_replaced(exo, tmp_path):
    mine = [tmp_path / name for name in ("fox.png", "fox-1.png", "a-red-fox.png")]
    for path in mine:
        path.write_text("mine")
    assert lines(exo(QWEN, "A fox", "-o", "fox.png", "-n", "2")) == ["fox-2.png", "fox-3.png"]
    assert lines(exo(QWEN, "../A red fox!")) == ["a-red-fox-2.png"]
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert lines(exo(QWEN, "A fox", "-o", "fox.png")) == ["fox.png"]
    assert request_in(mine[0].read_bytes())["model"] == QWEN


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ([KONTEXT, "A fox"], "--input"),
        ([SCHNELL, "A fox", "-i", os.devnull], "does not edit"),
        (["smollm2-135m", "A fox"], "not an image model"),
        ([KLEIN, "A fox", "-i", "absent.png"], "cannot read absent.png"),
        ([QWEN, "A fox", "-o", "absent/fox.png"], "no folder absent"),
        ([QWEN, "A fox", "-o", "fox.gif"], ".gif"),
        ([QWEN, "A fox", "--size", "1000x1000"], "such as 992x992"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(exo, tmp_path, words, fault):
    result = exo(*words)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and fault in line and list(tmp_path.iterdir()) == []


def test_run_points_to_it(scripted_images):
    assert "`exo image`" in scripted_images.command("run", SCHNELL, "Hi").stderr


def test_a_failure_keeps_the_pictures_before_it(exo, tmp_path):
    result = exo(QWEN, image_script(STARTED, image(), failed("broken")), "-n", "2", "-o", "a.png")
    assert (result.returncode, result.stdout, result.stderr) == (1, "a-1.png\n", "exo: broken\n")
    assert [path.name for path in tmp_path.iterdir()] == ["a-1.png"]


def test_a_terminal_shows_the_steps_while_a_pipe_gets_the_picture(scripted_images):
    node, made = scripted_images, image()
    endless = image_script(STARTED, made, image_progress(3))
    reader, terminal = pty.openpty()
    command = [*EXO, *node.flags, "image", QWEN, endless, "-o", "-"]
    env = node.env | {"TERM": "xterm", "COLUMNS": "100"}
    # A background job ignores SIGINT, and would pass that on.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=terminal)
    signal.signal(signal.SIGINT, earlier)
    with process:
        shown = bytearray()

        def shows_the_step():
            if select.select([reader], [], [], 0)[0]:
                shown.extend(os.read(reader, 65536))
            return b"step 3/4" in shown

        try:
            wait_for(shows_the_step, lambda: f"the step: {shown!r}")
            process.send_signal(signal.SIGINT)
            written, _ = process.communicate(timeout=DEADLINE_SECONDS)
        finally:
            process.kill()
    assert written == base64.b64decode(made["base64"])
    os.close(reader)
    os.close(terminal)
    assert process.returncode == 128 + signal.SIGINT
