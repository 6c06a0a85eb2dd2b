"""Renders a text that may still grow, and says how much of it need never be rendered again."""

import re
from typing import NamedTuple

from exo.markdown.code import Highlighter
from exo.markdown.elements import elements
from exo.markdown.parser import parse
from exo.markdown.tree import Node

#: Where a block starts is certain once this many of its lines are whole. A table needs two.
DECIDING_LINES = 2
_LINE_END = re.compile(r"\r\n?|\n")


class Rendering(NamedTuple):
    #: The blocks that nothing can change, and how many lines of the text they take.
    settled: list[Node]
    lines: int
    rest: list[Node]


def render(text: str, *, is_streaming: bool) -> Rendering:
    tokens, undecided = parse(text, is_streaming=is_streaming)
    last = min([len(_LINE_END.findall(text)) - DECIDING_LINES, *undecided])
    starts = [(at, it.map[0]) for at, it in enumerate(tokens) if it.level == 0 and it.map]
    at, lines = max((start for start in starts if start[0] and start[1] <= last), default=(0, 0))
    highlighter = Highlighter()
    return Rendering(elements(tokens[:at], highlighter), lines, elements(tokens[at:], highlighter))
