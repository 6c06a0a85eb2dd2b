"""Keeps all of a table's text. GitHub's rules end a cell at any bar, even in $P(A|B)$, and drop
the cells that a row has too many."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore

from exo.markdown import formulas

#: Stands for a bar while blocks are parsed. markdown-it has removed any that the text had.
_HIDDEN = "\0"
_BAR = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r"[\s>]*[-:|][-:| \t]*")
_SPAN = re.compile(rf"`[^`]+`|{formulas.INLINE.pattern}", formulas.INLINE.flags)
TOKENS_PER_CELL = 3
#: However short its text is, a reply may have this many cells.
MIN_CELL_BUDGET = 1000


def _borders(row: str) -> list[int]:
    """Where the bars are that have a cell on each side."""
    first, last = len(row) - len(row.lstrip(" \t>")), len(row.rstrip()) - 1
    return [bar.start() for bar in _BAR.finditer(row) if first < bar.start() < last]


def _fitted(row: str, borders: int, *, is_header: bool) -> str:
    is_too_wide = len(_borders(row)) > borders

    def hide(span: re.Match[str]) -> str:
        # In code, \| is the table's way to write a bar. In TeX it is a norm.
        if span[0][0] == "`":
            return _BAR.sub(_HIDDEN, span[0]) if is_too_wide else span[0]
        return span[0].replace("|", _HIDDEN) if is_too_wide or not _BAR.search(span[0]) else span[0]

    fitted = _SPAN.sub(hide, row)
    if len(_borders(fitted)) < borders:
        fitted = row
    characters = list(fitted)
    for at in [] if is_header else _borders(fitted)[borders:]:
        characters[at] = _HIDDEN
    return "".join(characters)


def _hide_bars(state: StateCore) -> None:
    if state.inlineMode or "|" not in state.src:
        return
    lines, borders = state.src.split("\n"), None
    for at, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        is_header = "|" in below and "-" in below and bool(_RULE.fullmatch(below))
        if not line.strip():
            borders = None
        elif is_header:
            borders = len(_borders(below))
        if borders is not None and "|" in line and not _RULE.fullmatch(line):
            lines[at] = _fitted(line, borders, is_header=is_header)
    state.src = "\n".join(lines)


def _show_bars(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN, "|")
        token.info = token.info.replace(_HIDDEN, "|")
        if "tex" in token.meta:
            token.meta["tex"] = token.meta["tex"].replace(_HIDDEN, "|")


def _too_many_cells(state: StateBlock, line: int, limit: int, silent: bool) -> bool:
    """Ends a table. Short rows are filled out with cells, which could otherwise number the square
    of the text's length."""
    budget = TOKENS_PER_CELL * max(len(state.src), MIN_CELL_BUDGET)
    return silent and state.parentType == "table" and len(state.tokens) > budget


def plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "show_bars", _show_bars)
    # A table ends where a quotation would.
    parser.block.ruler.after("table", "too_many_cells", _too_many_cells, {"alt": ["blockquote"]})
