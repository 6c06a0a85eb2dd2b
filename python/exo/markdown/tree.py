"""What the page is given. No HTML is sent or parsed there, so a model's text cannot be markup."""

from typing import NamedTuple, TypeAlias

Node: TypeAlias = "Element | str"


class Element(NamedTuple):
    """An array in JSON. The page makes a block of code, with its Copy button, of a `pre`."""

    tag: str
    attributes: dict[str, object]
    children: list[Node]

    def add(self, child: Node) -> None:
        if isinstance(child, str) and self.children and isinstance(self.children[-1], str):
            self.children[-1] += child
        elif child:
            self.children.append(child)
