"""The errors that users see without a traceback."""

import difflib
import textwrap
from collections.abc import Iterable, Sequence


class DetbenchError(Exception):
    """Bad input. The message names the file, the place and the cause."""


class Unavailable(DetbenchError):
    """A file that must be downloaded cannot be had."""


class Unsupported(DetbenchError):
    """A combination of detector, runtime and hardware that cannot work. Its row is skipped."""

    cause = ""
    """Which part refused, as loading found: `detector`, `runtime`, or `plain` for a plain one."""


class Shortfall(DetbenchError):
    """A row misses its budget, or a bundle its check."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def some_of(items: Sequence[object], most: int = 6) -> str:
    """List the first few items and count the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(text: str) -> str:
    """Cut a long message between words."""
    # Half of a secret would escape redaction, so no word is ever split.
    return textwrap.shorten(
        text, 300, placeholder=" ...", break_on_hyphens=False, break_long_words=False
    )


def counted(count: int, noun: str) -> str:
    """`1 image`, `1,200 images`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def summary_of(error: BaseException) -> str:
    """One short line for an exception that came from someone else's code."""
    text = " ".join(str(error).split())
    return text if isinstance(error, DetbenchError) else f"{type(error).__name__}: {shorten(text)}"
