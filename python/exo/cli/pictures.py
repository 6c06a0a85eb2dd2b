"""Reads the pictures that a command sends to a model."""

import base64
from collections.abc import Iterable

from exo.cli.error import CliError

#: In base64, with the prompts, they then fit the API's limit on a body.
MAX_PICTURE_BYTES = 23 << 20


class UnreadablePicture(CliError):
    pass


def read_pictures(paths: Iterable[str]) -> list[str]:
    """As data URLs."""
    urls, room = [], MAX_PICTURE_BYTES
    for path in paths:
        try:
            with open(path, "rb") as file:
                contents = file.read(room + 1)
        except OSError as cause:
            raise UnreadablePicture(f"cannot read {path}: {cause.strerror}") from None
        if (room := room - len(contents)) < 0:
            raise UnreadablePicture(
                f"the inputs take more than {MAX_PICTURE_BYTES >> 20} MiB together"
            )
        urls.append(f"data:;base64,{base64.b64encode(contents).decode()}")
    return urls
