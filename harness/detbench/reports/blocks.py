"""The building blocks of a report, which the terminal, Markdown and HTML each render their own way.

A block is a paragraph (`str`), a bulleted list (`list[str]`), a `Table` or `Code`. Renderers skip
empty strings and lists, so a report can use `""` for a part that does not apply.
"""

import html
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Table(NamedTuple):
    """A table of cells, each of which is shown with `str`."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: int = 1
    """How many leading columns are left-aligned text. The others are right-aligned numbers."""


class Code(NamedTuple):
    """A command or code sample, which is never wrapped."""

    text: str


Block: TypeAlias = str | list[str] | Table | Code

_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*\[\]|~$]"  # characters that are special anywhere
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore at the edge of a word
    r"|^(?:#|[-+](?= ))"  # the start of a heading or a list item
)


def escaped(text: object) -> str:
    """Escape text so that Markdown shows it literally, on one line."""
    one_line = html.escape(" ".join(str(text).split()), quote=False)
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line)


def to_markdown(blocks: Iterable[Block]) -> str:
    """Render blocks as a Markdown document, with all their text escaped."""
    parts = []
    for block in filter(None, blocks):
        if isinstance(block, Table):
            rule = [":--" if i < block.left else "--:" for i in range(len(block.headers))]
            header, *rows = (
                [escaped(cell) for cell in row] for row in (block.headers, *block.rows)
            )
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        elif isinstance(block, Code):
            parts.append("\n".join(f"    {line}" for line in block.text.splitlines()))
        elif isinstance(block, list):
            parts.append("\n".join(f"- {escaped(item)}" for item in block))
        else:
            parts.append(escaped(block))
    return "\n\n".join(parts) + "\n"
