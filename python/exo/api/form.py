"""Splits a `multipart/form-data` body into its parts."""

from typing import NamedTuple

from exo.api.errors import invalid

MAX_PARTS = 64
#: Of a part that is not a file. The longest prompt fits, in any script.
MAX_TEXT_BYTES = 256 * 1024


class Part(NamedTuple):
    name: str
    contents: bytes

    def text(self) -> str:
        if len(self.contents) > MAX_TEXT_BYTES:
            raise invalid(self.name, f"{self.name} must be text of at most {MAX_TEXT_BYTES} bytes")
        try:
            return self.contents.decode()
        except UnicodeDecodeError:
            raise invalid(self.name, f"{self.name} must be text in UTF-8") from None


def is_form(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == "multipart/form-data"


def parts(content_type: str, blocks: list[bytes]) -> list[Part]:
    # Few nodes ever get a form, and every import delays the start.
    import multipart

    boundary = multipart.parse_options_header(content_type)[1].get("boundary", "")
    found: list[tuple[str, list[bytes]]] = []
    try:
        with multipart.PushMultipartParser(boundary, max_segment_count=MAX_PARTS) as parser:
            # To the parser, an empty block is the end.
            for block in filter(None, blocks):
                for event in parser.parse(block):
                    if isinstance(event, multipart.MultipartSegment):
                        found.append((event.name or "", []))
                    elif event:
                        found[-1][1].append(event)
    except multipart.MultipartError as cause:
        raise invalid(None, f"the body is not a valid multipart form: {cause}") from None
    return [Part(name, b"".join(pieces)) for name, pieces in found]
