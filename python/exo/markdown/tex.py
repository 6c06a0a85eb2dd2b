"""Rewrites the TeX that models write into the part of it that math-core reads as they mean it."""

import re

MACROS = {
    "pmb": r"\boldsymbol{#1}",
    "cancelto": r"\overset{#1}{\cancel{#2}}",
    "E": r"\mathbb{E}",
    "euro": r"\text{€}",
    **{name: rf"\operatorname{{{name}}}" for name in ("sgn", "tr", "Tr", "rank", "diag", "lcm")},
}
#: Each formula is typeset alone, so those that number their lines would all start at (1).
_ENVIRONMENTS = {
    **dict.fromkeys(("align", "alignat", "alignedat", "flalign", "split"), "aligned"),
    **dict.fromkeys(("gather", "multline"), "gathered"),
    "eqnarray": "darray",
    "smallmatrix": "matrix",
}
_GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in {
        # Anywhere else, a model means per cent, and the rest of the line must not vanish.
        r"(^|\\\\)[ \t]*%.*": r"\1",
        r"(?<!\\)%": r"\\%",
        r"\\newline\b": r"\\\\",
        r"\\\\\[\s*-?[\d.]+\s*(?:pt|em|ex|mm|cm|in)\s*\]": r"\\\\",
        r"\\\\\s*(?=\\end\b|\Z)": "",
        r"\\(?:begin|end)\{equation\*?\}|\\label\{[^{}]*\}|@\{\}": "",
        r"\\(?:tiny|scriptsize|footnotesize|small|normalsize|[lL]arge|LARGE|[hH]uge)\b": " ",
        r"\\hfill\b": r"\\quad",
        r"(\\begin\{align(?:ed)?at\*?\})\{\d+\}": r"\1",
        r"(\\begin\{eqnarray\*?\})": r"\1{rcl}",
        rf"\\tag\*{_GROUP}": r"\\qquad\\text{\1}",
        rf"\\tag{_GROUP}": r"\\qquad\\text{(\1)}",
        rf"\\substack{_GROUP}": r"{\\begin{subarray}{c}\1\\end{subarray}}",
        r"\\[hm]box\b": r"\\text",
    }.items()
]
_ENVIRONMENT = re.compile(rf"\\(begin|end)\{{({'|'.join(_ENVIRONMENTS)})\*?\}}")
_TEXT = re.compile(rf"(\\text(?:bf|it|rm|sf|tt|normal)?)\s*{_GROUP}")
_MATH_IN_TEXT = re.compile(r"(?<!\\)\$([^$]+)(?<!\\)\$(?!\d)|\\\((.+?)\\\)")
_SPECIAL_IN_TEXT = re.compile(r"\\?([_&#%$])")
_STRUCTURE = re.compile(r"\\(?:begin|end)\b|\\.|[{}&]", re.DOTALL)


def _text(match: re.Match[str]) -> str:
    """math-core takes no formula within text, and drops the space after an escaped sign."""
    parts = []
    for at, part in enumerate(_MATH_IN_TEXT.split(match[2])):
        if part and at % 3:
            parts.append(f"{{{part}}}")
        elif part:
            parts.append(match[1] + "{" + _SPECIAL_IN_TEXT.sub(r"{\\\1}", part) + "}")
    return parts[0] if len(parts) == 1 else "{" + "".join(parts) + "}"


def _in_rows(tex: str) -> str:
    """Outside an environment math-core ignores a line break, which would join two equations."""
    environments, groups, found = 0, 0, set()

    def visit(match: re.Match[str]) -> str:
        nonlocal environments, groups
        mark = match[0]
        environments += (mark == r"\begin") - (mark == r"\end")
        groups += (mark == "{") - (mark == "}")
        if environments == 0 and groups == 0:
            found.add(mark)
        return r"\qquad " if mark == r"\\" and environments == 0 and groups > 0 else mark

    tex = _STRUCTURE.sub(visit, tex)
    name = "aligned" if "&" in found else "gathered" if r"\\" in found else None
    return rf"\begin{{{name}}}{tex}\end{{{name}}}" if name else tex


def normalised(tex: str) -> str:
    for pattern, replacement in _REWRITES:
        tex = pattern.sub(replacement, tex)
    tex = _ENVIRONMENT.sub(lambda it: rf"\{it[1]}{{{_ENVIRONMENTS[it[2]]}}}", tex)
    return _in_rows(_TEXT.sub(_text, tex))
