"""While a reply streams, shows its half-written end as it is likely to turn out."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore

_ONLY_MARKS = re.compile(r"[-=+*_#>|:`~ \t]{1,200}")
_OPENING_MARKS = re.compile(r"(?<= )[*`]{1,3}\Z")
_HALF_LINK = re.compile(r"!?\[([^\[\]]*)\]\((?:h[^\s)]{0,500})?\Z")


def _hold_back_marks(state: StateCore) -> None:
    """A last line of marks alone could become anything. The "-" that starts a list would first
    make a heading of the line above."""
    start = state.src.rfind("\n") + 1
    if state.env.get("is_streaming") and _ONLY_MARKS.fullmatch(state.src, start):
        state.src = state.src[:start]


def _closes(parser: MarkdownIt, text: str, marks: str) -> bool:
    if marks[0] not in text or text.endswith(marks[0]):
        return False
    tokens = parser.parseInline(text + marks)[0].children or []
    return [token.type for token in tokens if token.content or token.nesting][-1:] != ["text"]


def _close_spans(state: StateCore) -> None:
    """Closes open code or bold text, and shows only the label of a link whose address is still
    coming."""
    last = next((token for token in reversed(state.tokens) if token.nesting >= 0), None)
    if not state.env.get("is_streaming") or last is None or last.type != "inline":
        return
    text = _HALF_LINK.sub(r"\1", _OPENING_MARKS.sub("", last.content)).rstrip()
    closing = next((marks for marks in ("`**", "`", "**") if _closes(state.md, text, marks)), "")
    last.content = text + closing
    if not closing:
        # This alone may end in half a formula.
        state.env["growing"] = last.content


def plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hold_back_marks", _hold_back_marks)
    parser.core.ruler.before("inline", "close_spans", _close_spans)
