"""Text that CommonMark reads as markup, but that a model means as written."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

# markdown-it tries a rule only at punctuation, so each pattern starts there.
_LITERAL = re.compile(
    r"""(?<=\b[A-Za-z]):\\[^\s*`\[\]]*  # C:\_build
    | (?<!\S)\\\\(?=\w)                 # \\server
    | \\\.(?=\S) | (?<!\d)\\\.          # me\.config, but "1\. " escapes a list's number
    | __[a-z][a-z\d_]{0,60}__           # __init__
    | (?<=[/("'])\*(?=\.\w)             # src/*.py
    | (?<=/)\*\*(?=/)                   # src/**/tests
    """,
    re.VERBOSE | re.ASCII,
)
#: Latin and Greek letters, and numbers. Chinese and Japanese have no spaces, so their letters do
#: not count: emphasis starts among them.
_OPERAND = r"A-Za-z\u00c0-\u024f\u0370-\u03ff\u1e00-\u1fff\d²³¹¼½¾\u2070-\u2089"
#: The stars of 2*3, x**2 and (a+b)*(c+d).
_OPERATOR = re.compile(rf"(?<=[{_OPERAND})\]])\*{{1,2}}(?=[{_OPERAND}(])")


def _match_here(pattern: re.Pattern[str], state: StateInline) -> str:
    match = pattern.match(state.src, state.pos)
    return match[0] if match and match.end() <= state.posMax else ""


def _operator(state: StateInline) -> str:
    """Stars between operands never open emphasis. They may close it, as in **L**ight and *n*th."""
    stars = _match_here(_OPERATOR, state)
    if not stars or not state.delimiters:
        return stars
    last = state.delimiters[-1]
    is_awaited = last.open and not last.close and last.length == len(stars)
    return "" if is_awaited and not state.src[state.pos + len(stars)].isdigit() else stars


def _literal(state: StateInline, silent: bool) -> bool:
    text = _match_here(_LITERAL, state) or _operator(state)
    if text and not silent:
        state.append_pending(text)
    state.pos += len(text)
    return bool(text)


def plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "literal", _literal)
