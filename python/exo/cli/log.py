"""The node's log: one line for each thing that happened, on the terminal and in a rotating file."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

MAX_FILE_BYTES = 10 * 1024 * 1024
KEPT_FILES = 5


class _OneLine(logging.Formatter):
    """Escapes control characters, so that a peer's or a file's name cannot forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def configure(folder: Path, *, terminal_level: int, new_file: bool) -> None:
    terminal = logging.StreamHandler()
    terminal.setLevel(terminal_level)
    terminal.setFormatter(_OneLine("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    logging.getLogger().addHandler(terminal)
    for name in ("exo", "exo_rs"):
        logging.getLogger(name).setLevel(min(terminal_level, logging.INFO))

    path = folder / "exo.log"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = RotatingFileHandler(path, "a", MAX_FILE_BYTES, KEPT_FILES, encoding="utf-8")
        if new_file and path.stat().st_size:
            file.doRollover()
    except OSError as cause:
        logging.getLogger(__name__).warning("cannot write %s: %s", path, cause.strerror)
        return
    file.setFormatter(_OneLine("%(asctime)s %(levelname)-7s %(name)s: %(message)s"))
    logging.getLogger().addHandler(file)
