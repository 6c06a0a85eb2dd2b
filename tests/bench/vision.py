"""Times SmolVLM's first token for one picture.

    PYTHONPATH=tests uv run python tests/bench/vision.py [THREADS]

The model is taken from the tests' folder, or downloaded. Every figure is a median of five rounds.
"""

import statistics
import sys
import time
from typing import Any

import exo_rs
from support import models, pictures

ROUNDS = 5
SIZE = (640, 480)


def first_token(model: exo_rs.Model, *parts: Any) -> tuple[float, int]:
    """The seconds that it took, and the tokens in the prompt."""
    messages = [pictures.says(*parts)]
    began = time.perf_counter()
    reply = model.chat(messages, max_tokens=1)
    list(reply)
    return time.perf_counter() - began, reply.usage["prompt_tokens"]


def main() -> None:
    folder = models.models_root() / models.folder_name(pictures.SMOLVLM)
    threads = int(sys.argv[1]) if sys.argv[1:] else None
    model = exo_rs.Model.load(folder if folder.is_dir() else pictures.SMOLVLM, threads=threads)
    print(f"{model.backend}; a JPEG of {SIZE[0]}x{SIZE[1]}")
    rounds = []
    for seed in range(ROUNDS):
        picture = pictures.file_of(pictures.noise(*SIZE, seed), "JPEG")
        rounds.append(
            {
                "A new picture": first_token(model, picture, "Describe it."),
                "Its features cached": first_token(model, "Look.", picture, "Describe it."),
                "Its tokens cached": first_token(model, picture, "What is it?"),
            }
        )
    for name, (_, tokens) in rounds[0].items():
        seconds = statistics.median(times[name][0] for times in rounds)
        print(f"{name:<20} {seconds:7.2f} s, {tokens} prompt tokens")


if __name__ == "__main__":
    main()
