"""markdown-it's tokens as elements."""

from collections.abc import Iterator

from markdown_it.token import Token

from exo.markdown.code import Highlighter
from exo.markdown.mathml import typeset
from exo.markdown.parser import MAX_DEPTH, is_linkable
from exo.markdown.tree import Element, Node

#: These take their side from their first letter. Lines of text do so through the stylesheet.
_DIRECTED = ("ul", "ol", "blockquote", "table")
_ALIGNMENTS = {"text-align:center": "centre", "text-align:right": "right"}
_BREAKS = ("softbreak", "hardbreak")


def _flattened(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        previous = ""
        for it in (token.children or []) if token.type == "inline" else [token]:
            # A displayed formula has ended its line already.
            if previous != "math_block" or it.type not in _BREAKS:
                yield it
            previous = it.type


def elements(tokens: list[Token], highlighter: Highlighter) -> list[Node]:
    path = [Element("", {}, [])]
    links = too_deep = 0
    for token in _flattened(tokens):
        if token.nesting == 0:
            path[-1].add(_leaf(token, highlighter, is_in_link=links > 0))
        elif too_deep or (token.nesting > 0 and not token.block and len(path) > 2 * MAX_DEPTH):
            # markdown-it puts no limit on emphasis within emphasis.
            too_deep += token.nesting
            path[-1].add("" if token.tag == "a" else token.markup)
        elif token.nesting > 0:
            element = _container(token, is_in_link=links > 0)
            path[-1].add(element)
            path.append(element)
        else:
            path.pop()
        if token.tag == "a":
            links += token.nesting
    return path[0].children


def _container(token: Token, *, is_in_link: bool) -> Element:
    if token.tag == "a":
        return _link(str(token.attrs["href"]), [], is_in_link=is_in_link)
    attributes: dict[str, object] = {
        "dir": "auto" if token.tag in _DIRECTED else None,
        "start": token.attrs.get("start"),
        "class": _ALIGNMENTS.get(str(token.attrs.get("style"))),
    }
    return Element(token.tag, {name: it for name, it in attributes.items() if it is not None}, [])


def _leaf(token: Token, highlighter: Highlighter, *, is_in_link: bool) -> Node:
    match token.type:
        case "softbreak" | "hardbreak":
            return "\n"
        case "hr":
            return Element("hr", {}, [])
        case "code_inline":
            return Element("code", {"dir": "ltr"}, [token.content])
        case "code_block" | "fence":
            language = "".join(token.info.split()[:1])
            code = highlighter.coloured(token.content.removesuffix("\n"), language)
            return Element("pre", {"language": language}, code)
        case "math_inline" | "math_block":
            return _formula(token)
        case "image":
            # Loading a picture would let a reply send what it has read to any server.
            address = str(token.attrs["src"])
            return _link(address, [token.content or address], is_in_link=is_in_link)
    return token.content


def _formula(token: Token) -> Element:
    math = typeset(token.meta["tex"], is_display=token.meta["display"]) if token.meta else None
    classes = "formula" + " display" * (token.type == "math_block") + " source" * (math is None)
    attributes: dict[str, object] = {"class": classes, "dir": "ltr"}
    if math:
        attributes["title"] = token.content
    return Element("div" if token.block else "span", attributes, [math or token.content])


def _link(address: str, label: list[Node], *, is_in_link: bool) -> Element:
    if is_in_link or not is_linkable(address):
        return Element("span", {}, label)
    opens_apart = {"target": "_blank", "rel": "noopener noreferrer"}
    return Element("a", {"href": address, "title": address, **opens_apart}, label)
