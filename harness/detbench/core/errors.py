"""The errors that users see without a traceback, and helpers for wording them.

A row is one detector with one set of settings: a line of the results table.
"""

import difflib
import textwrap
from collections.abc import Iterable, Sequence


class DetbenchError(Exception):
    """The input is bad. The message names the file, the place and the cause."""


class Unavailable(DetbenchError):
    """A file that is needed cannot be downloaded."""


class Unsupported(DetbenchError):
    """A combination of detector, runtime and hardware cannot work, so its row is skipped."""

    cause = ""
    """Which part refused while loading: `detector` or `runtime`.

    It is `plain` if the detector has only `predict`, and no separate stages for a runtime to run.
    """


class Shortfall(DetbenchError):
    """A row misses the user's budget, or an exported bundle fails its check."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the closest known word, or an empty string."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def some_of(items: Sequence[object], most: int = 6) -> str:
    """List the first few items and count the rest, as in `a, b and 3 more`."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(text: str) -> str:
    """Cut a message to at most 300 characters, between words."""
    # Words are never split, because half of a secret would escape redaction.
    return textwrap.shorten(
        text, 300, placeholder=" ...", break_on_hyphens=False, break_long_words=False
    )


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 image` or `1,200 images`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def summary_of(error: BaseException) -> str:
    """Return an exception as one line. One from another library is shortened and gets its type."""
    text = " ".join(str(error).split())
    return text if isinstance(error, DetbenchError) else f"{type(error).__name__}: {shorten(text)}"
