"""Colours code with Pygments, in the few kinds that the stylesheet knows."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType

from exo.markdown.tree import Element, Node

#: For all the code of one text. A lexer's patterns can take exponential time.
CPU_SECONDS = 1.0
MAX_CHARACTERS = 100_000

#: The narrowest that a token belongs to decides.
_KINDS = {
    Comment.Preproc: "keyword",
    Comment.PreprocFile: "string",
    Comment: "comment",
    String: "string",
    Number: "number",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Function: "name",
    Name.Class: "name",
    Name.Decorator: "name",
    Name.Tag: "name",
    Name.Attribute: "number",
    Generic.Inserted: "string",
    Generic.Deleted: "deleted",
    Generic.Heading: "name",
    Generic.Subheading: "name",
    Generic.Prompt: "comment",
}


@cache
def _aliases() -> dict[str, str]:
    """Models also name a language by its files' extension, as in `yml`."""
    lexers = [(names, files) for _, names, files, _ in get_all_lexers(plugins=False) if names]
    extensions = {file.removeprefix("*."): names[0] for names, files in lexers for file in files}
    return extensions | {"jsonc": "json"} | {name: name for names, _ in lexers for name in names}


@cache
def _lexer(alias: str) -> Lexer:
    return get_lexer_by_name(alias)


@cache
def _kind(token: _TokenType) -> str | None:
    return next((_KINDS[it] for it in reversed(token.split()) if it in _KINDS), None)


def _spans(lexer: Lexer, code: str) -> list[Node]:
    # Lexers expect a last line break. `get_tokens` would add it, but change other characters too.
    tokens = lexer.get_tokens_unprocessed(code + "\n")
    groups = groupby(tokens, lambda token: _kind(token[1]))
    runs = [(kind, "".join(text for _, _, text in group)) for kind, group in groups]
    if "".join(text for _, text in runs) != code + "\n":
        return [code]
    runs = [run for run in runs if run[1]]
    runs[-1] = (runs[-1][0], runs[-1][1][:-1])
    return [Element("span", {"class": kind}, [it]) if kind else it for kind, it in runs if it]


class Highlighter:
    """For one text, on the main thread. Once its time is spent, code stays plain."""

    def __init__(self) -> None:
        self._seconds = CPU_SECONDS

    def coloured(self, code: str, language: str) -> list[Node]:
        alias = language and _aliases().get(language.lower())
        if not alias or len(code) > MAX_CHARACTERS or self._seconds <= 0:
            return [code]
        lexer = _lexer(alias)
        try:
            with self._limit():
                return _spans(lexer, code)
        except Exception:
            # Out of time, or a fault in one of some hundreds of lexers.
            return [code]

    @contextmanager
    def _limit(self) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            raise TimeoutError

        signal.signal(signal.SIGVTALRM, interrupt)
        seconds, self._seconds = self._seconds, 0
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            left, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self._seconds = min(left, seconds)
