"""TeX as MathML, which browsers typeset themselves. Only what is listed here reaches the page."""

import re
from functools import lru_cache
from html.parser import HTMLParser

from math_core import LatexError, LatexToMathML

from exo.markdown.tex import MACROS, normalised
from exo.markdown.tree import Element

MAX_CHARACTERS = 4000
MAX_DEPTH = 64

_TAGS = re.compile(
    "math|m(?:i|n|o|text|space|row|frac|sqrt|root|style|padded|phantom|enclose|su[bp]|subsup"
    "|under|over|underover|multiscripts|prescripts|table|tr|td)|b|i|em|code|span"
)
_ATTRIBUTES = re.compile(
    "class|display|displaystyle|scriptlevel|mathvariant|form|stretchy|symmetric|largeop"
    "|movablelimits|[lr]space|(?:min|max)size|accent|accentunder|linethickness|notation"
    "|width|height|depth|voffset"
)
_PROPERTIES = re.compile(
    r"(?:border|margin|padding)-\w+|text-align|justify-items|width|height|color|math-shift"
    "|font-size|font-variant-caps"
)
#: A macro that repeats its argument can double a formula's size at every step.
_DEFINITION = re.compile(r"\\(?:[a-z]*command|[gex]?def|let)(?![A-Za-z])")
_PRIMES = [[prime] for prime in "\u2032\u2033\u2034\u2057"]
_LINES = {"mover": "top", "munder": "bottom"}
_CONVERTER = LatexToMathML(macros=MACROS, allow_unreliable_rendering=True, fancy_error=False)


class _NotAllowedError(Exception):
    pass


def _allowed(names: re.Pattern[str], name: str) -> str:
    if not names.fullmatch(name):
        raise _NotAllowedError(name)
    return name


def _style(declarations: str) -> dict[str, str]:
    pairs = (it.partition(":") for it in declarations.split(";") if it.strip())
    style = {_allowed(_PROPERTIES, name.strip()): value.strip() for name, _, value in pairs}
    if "color" in style:
        # Pure blue or black could not be read in the dark theme, nor white in the light one.
        style["color"] = f"color-mix(in srgb, {style['color']} 55%, var(--text))"
    return style


def _for_any_font(element: Element) -> Element:
    """math-core counts on fonts that are adjusted for it, and the page has only the system's."""
    match element:
        case Element("msup", _, [base, Element("mo", _, sign)]) if sign in _PRIMES:
            # A font's ordinary prime is small and raised already.
            prime = Element("mo", {"lspace": "0", "rspace": "0"}, sign)
            return Element("mrow", {}, [base, prime])
        case Element("mover" | "munder", _, [base, Element("mo", _, ["\u0332"])]):
            # A line that is stretched from a glyph overshoots, or stays short.
            return Element("menclose", {"notation": _LINES[element.tag]}, [base])
    return element


class _Reader(HTMLParser):
    """math-core writes HTML's entities, which an XML parser would refuse."""

    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("", {}, [])]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if len(self.open) > MAX_DEPTH:
            raise _NotAllowedError(tag)
        element = Element(_allowed(_TAGS, tag), {}, [])
        for name, value in attrs:
            if name == "style":
                element.attributes[name] = _style(value or "")
            else:
                element.attributes[_allowed(_ATTRIBUTES, name)] = value
        self.open.append(element)

    def handle_endtag(self, tag: str) -> None:
        element = self.open.pop()
        self.open[-1].add(_for_any_font(element))

    def handle_data(self, data: str) -> None:
        self.open[-1].add(data)


# The formulas of a list or a table come again and again while it streams.
@lru_cache(maxsize=256)
def typeset(tex: str, *, is_display: bool) -> Element | None:
    """None if it cannot be typeset."""
    if len(tex) > MAX_CHARACTERS or _DEFINITION.search(tex):
        return None
    reader = _Reader()
    try:
        reader.feed(_CONVERTER.convert_with_local_state(normalised(tex), displaystyle=is_display))
    except (LatexError, _NotAllowedError):
        return None
    math = reader.open[0].children[0]
    return math if isinstance(math, Element) and math.children else None
