"""Finds TeX formulas, so that their backslashes, underscores and signs are not read as Markdown.

A formula's token has its source as `content`. Once it is closed, `meta` has its `tex`, and says
whether it was written for `display`.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# Each search ends at the next opening mark, so that no input takes quadratic time.
INLINE = re.compile(
    r"""\$\$ (?: [^$\\`] | \\. | \$(?!\$) ){1,2000} \$\$ (?!\$)
    | \$ (?![ ]) (?: [^$\\`\n] | \\[^\n] ){1,2000} (?<![ ]) \$ (?!\d)  # Not "$5 or $6" or "$5-$6".
    | \$ [ ] (?: [^$\\`\n] | \\[^\n] ){1,2000} [ ] \$ (?!\d)
    | \\\( (?: [^\\`] | \\[^()] ){1,2000} \\\)
    | \\\[ (?: [^\\`] | \\[^\[\]] ){1,2000} \\\]
    """,
    re.VERBOSE | re.DOTALL,
)
#: At the end of a reply that is still streaming. A lone dollar sign may yet be a price.
_HALF_WRITTEN = re.compile(r"(?:\\[(\[]|\$\$|\$(?!\d)[^$`\n\\]{0,200}\\)[^$`\n]{0,2000}\Z")
_ESCAPED_BRACKETS = re.compile(r"\\\[[A-Za-z\d][A-Za-z\d, ]*\\\]")
_SIGN = re.compile(r"[\\^_=<>+]")
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[,.;:]?(?!\S)")
_ASCII_WORD = re.compile(r"\w", re.ASCII)

_OPENER = re.compile(
    r"\$\$|\\\[|\\begin\{((?:equation|align|alignat|aligned|gather|multline|eqnarray)\*?)\}"
)
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
#: How far the end is looked for of a formula that opens after other text.
MAX_LINES_AHEAD = 100


def _is_prose(match: re.Match[str]) -> bool:
    """Whether the marks are those of prices, shell variables or a citation."""
    source, text = match[0], match.string
    if not source.startswith("$") or source.startswith("$$"):
        return bool(_ESCAPED_BRACKETS.fullmatch(source))
    inside, after = source[1:-1], text[match.end() : match.end() + 2]
    before = text[max(match.start() - 1, 0) : match.start()]
    # US$5 and 5$/kg, but not CO$_2$ or 3$\times$.
    if _ASCII_WORD.match(before) and before != "_" and inside[0] not in "_^\\":
        return True
    # $HOME/$USER and ${a}${b}.
    if after[:1] == "{" or (_ASCII_WORD.match(after) and inside[-1] in "/,.:;=(["):
        return True
    if _SIGN.search(inside) or not (inside[0] == " " or inside[0].isdigit()):
        return False
    # $ 5 - $ 10, and 5 $ or 10 $.
    is_range = inside[0] == " " and inside[1].isdigit() and after.strip().isdigit()
    return is_range or (len(inside.split()) > 1 and bool(_WORD.search(inside)))


def _inline(state: StateInline, silent: bool) -> bool:
    text, start = state.src, state.pos
    closed = INLINE.match(text, start)
    match = closed or (text is state.env.get("growing") and _HALF_WRITTEN.match(text, start))
    if not match or match.end() > state.posMax or (closed and _is_prose(closed)):
        return False
    if not silent:
        source, end = match[0], match.end()
        is_display = source[:2] in _CLOSERS
        has_line = text[max(start - 1, 0) : start] in "\n" and text[end : end + 1] in "\n"
        token = state.push("math_block" if is_display and has_line else "math_inline", "", 0)
        token.content = source
        if closed:
            width = 2 if is_display or source[0] == "\\" else 1
            token.meta = {"tex": source[width:-width], "display": is_display}
    state.pos = match.end()
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _end(state: StateBlock, first: int, limit: int, closer: str) -> int:
    """A formula that is never closed ends at a blank line, which TeX forbids in it."""
    for number in range(first + 1, limit):
        if state.isEmpty(number) or state.sCount[number] < state.blkIndent:
            return number
        if closer in _line(state, number):
            return number + 1
    return limit


def _paragraph(state: StateBlock, text: str) -> None:
    if text.strip():
        state.push("paragraph_open", "p", 1)
        state.push("inline", "", 0).content = text.strip()
        state.push("paragraph_close", "p", -1)


def _push(state: StateBlock, first: int, end: int, lead: str, opener: str, closer: str) -> None:
    """The formula, and the text that shares its first line (`lead`) and its last."""
    lines = state.getLines(first, end, state.blkIndent, False).lstrip(" \t")
    tex, closed, after = lines[len(lead + opener) :].partition(closer)
    count = len(state.tokens)
    _paragraph(state, lead)
    token = state.push("math_block", "", 0)
    token.content = opener + tex + closed
    if closed:
        token.meta = {"tex": tex if opener in _CLOSERS else token.content, "display": True}
    _paragraph(state, after)
    state.tokens[count].map = [first, end]
    state.line = end


def _block(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """A formula of several lines, or an environment with no marks around it."""
    line = _line(state, first)
    if not (match := _OPENER.match(line)):
        return False
    closer = _CLOSERS.get(match[0]) or rf"\end{{{match[1]}}}"
    is_one_line = closer in line[match.end() :]
    if is_one_line and not match[1]:
        return False
    if not silent:
        end = first + 1 if is_one_line else _end(state, first, limit, closer)
        _push(state, first, end, "", match[0], closer)
    return True


def _block_after_text(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """One that opens at the end of a line of text. "Price: $$" does too, so it must be closed."""
    line = _line(state, first).rstrip()
    lead, opener = line[:-2], line[-2:]
    if opener not in _CLOSERS or not lead.endswith((" ", ":")) or lead.count("$$") % 2:
        return False
    end = _end(state, first, min(limit, first + MAX_LINES_AHEAD), _CLOSERS[opener])
    if end >= state.lineMax - 1:
        state.env["undecided"].append(first)
    if end == first + 1 or not _line(state, end - 1).startswith(_CLOSERS[opener]):
        return False
    if not silent:
        _push(state, first, end, lead, opener, _CLOSERS[opener])
    return True


def plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "math_inline", _inline)
    parser.block.ruler.after("fence", "math_block", _block, {"alt": ["paragraph"]})
    parser.block.ruler.after("heading", "math_after", _block_after_text, {"alt": ["paragraph"]})
