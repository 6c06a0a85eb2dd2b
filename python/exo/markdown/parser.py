"""markdown-it, set up for what models write."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from exo.markdown import cjk, formulas, literals, tables, unfinished

#: Elements within each other. Deeper markup is shown as text.
MAX_DEPTH = 32
_LINKABLE = re.compile(r"https?://|mailto:", re.IGNORECASE | re.ASCII)


def is_linkable(address: str) -> bool:
    """Only the web and mail are linked to."""
    return bool(_LINKABLE.match(address))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return is_linkable(url)

    def normalizeLinkText(self, link: str) -> str:
        """An address is shown as written. Decoded, it could pass for another."""
        return link


def _too_deep(state: StateBlock, line: int, limit: int, silent: bool) -> bool:
    """Keeps a line that is nested too deeply. At its own limit, markdown-it drops the text."""
    if state.level < MAX_DEPTH:
        return False
    state.push("text", "", 0).content = state.getLines(line, line + 1, state.blkIndent, True)
    state.line = line + 1
    return True


def _shallow_sublist(state: StateBlock, line: int, limit: int, silent: bool) -> bool:
    """Models indent bullets by two under "1. ", where CommonMark wants three. This lowers the
    item's indent to theirs, and leaves the parsing to the other rules."""
    if state.tokens and state.tokens[-1].type == "list_item_open":
        below = state.skipEmptyLines(line + 1)
        indent = state.sCount[below]
        start = state.bMarks[below] + state.tShift[below]
        is_bullet = state.src.startswith(("- ", "* ", "+ "), start)
        if is_bullet and indent == state.blkIndent - 1 and indent >= state.listIndent + 2:
            state.blkIndent = indent
    return False


def _parser() -> MarkdownIt:
    parser = _Parser("js-default", {"html": False, "linkify": True, "maxNesting": MAX_DEPTH + 4})
    for module in (formulas, literals, cjk, unfinished, tables):
        parser.use(module.plugin)
    parser.block.ruler.before("table", "too_deep", _too_deep)
    parser.block.ruler.before("table", "shallow_sublist", _shallow_sublist)
    # A definition would hide a line such as "[1]: source", and could change any block before it.
    parser.disable("reference")
    # Otherwise main.py and git@example.com would be links.
    assert parser.linkify is not None
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})
    return parser


_PARSER = _parser()


def parse(text: str, *, is_streaming: bool) -> tuple[list[Token], list[int]]:
    """Also gives the lines whose meaning depends on text that is yet to come."""
    undecided: list[int] = []
    return _PARSER.parse(text, {"is_streaming": is_streaming, "undecided": undecided}), undecided
