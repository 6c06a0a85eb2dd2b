"""Text and tables for the terminal."""

import re
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the characters by which a model or a peer could drive the terminal."""
    return _CONTROLS.sub("", text)


def print_fields(rows: Iterable[tuple[str, str]]) -> None:
    """Each text beside its label. The terminal wraps a long line, so that a copy of it is whole."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows) + 2
    for label, text in rows:
        print(label.ljust(width) + printable(text).replace("\n", "\n" + " " * width))


def size(count: float) -> str:
    """Of a number of bytes, as the node's log gives it."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def print_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    # In a pipe, a folded id would defeat grep.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
