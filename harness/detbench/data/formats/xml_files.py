"""Parse XML label files and the numbers in them, for the Pascal VOC and CVAT readers."""

from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_TEXT_BYTES, read_bytes


def read_xml(file: Path | str, root_tag: str, expected: str) -> ElementTree.Element:
    """Parse a file whose root must be `root_tag`. `expected` names the format in error messages."""
    try:
        root = ElementTree.fromstring(read_bytes(file, MAX_TEXT_BYTES).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DetbenchError(f"{file}: not valid XML: {error}") from None
    if root.tag.lower() != root_tag:
        raise DetbenchError(f"{file}: not {expected}: the root is <{root.tag}>, not <{root_tag}>")
    return root


def numbers(text_of: Callable[[str], str | None], *names: str) -> list[float]:
    """Return `text_of(name)` as a float for each name. Some locales write a decimal comma."""
    found = []
    for name in names:
        try:
            found.append(float((text_of(name) or "").replace(",", ".")))
        except ValueError:
            raise ValueError(f"{name} is {text_of(name)!r}, not a number") from None
    return found


def whole_number(text: str | None) -> int:
    """Parse a size or a count. Return 0 unless the text is a whole number of at most 9 digits."""
    digits = (text or "").strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else 0
