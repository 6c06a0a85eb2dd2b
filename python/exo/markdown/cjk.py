"""Bold text in Chinese, Japanese and Korean.

CommonMark wants a space outside stars that have punctuation inside, as in "**Note:** this". These
languages put none there, so the stars around a label or a quotation would show.
"""

from unicodedata import east_asian_width

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

_BOLD = "**"


def _is_among_cjk(before: str, after: str) -> bool:
    if not before.strip() or not after.strip():
        return False
    return any(east_asian_width(it) in ("W", "F") for it in (before, after))


def _bold(state: StateInline, silent: bool) -> bool:
    """Such stars close the bold text that is open, or else open one."""
    start, end = state.pos, state.pos + len(_BOLD)
    if silent or end >= state.posMax or not state.src.startswith(_BOLD, start):
        return False
    before, after = state.src[max(start - 1, 0) : start], state.src[end]
    if after == "*" or not _is_among_cjk(before, after):
        return False
    earlier = (it for it in reversed(state.delimiters) if it.marker == ord("*") and it.length > 1)
    last = next(earlier, None)
    may_be_open = last is not None and last.open
    is_open = last is not None and last.open and not last.close
    emphasis.tokenize(state, silent)
    for star in state.delimiters[-len(_BOLD) :]:
        star.open, star.close = not is_open, may_be_open
    return True


def plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("emphasis", "cjk_bold", _bold)
