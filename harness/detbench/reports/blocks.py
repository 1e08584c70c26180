"""Paragraphs and tables, which the terminal and Markdown each lay out in their own way."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: int = 1
    """How many leading columns are text; the others are figures."""


class Code(NamedTuple):
    text: str


Block: TypeAlias = str | list[str] | Table | Code


def escaped(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    flat = html.escape(" ".join(str(text).split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^(?:#|[-+](?= ))", r"\\\g<0>", flat)


def to_markdown(blocks: Iterable[Block]) -> str:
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
