"""Print to the terminal. Results go to standard output, and everything else to standard error."""

import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from detbench.reports.blocks import Block, Code, Table

TEXT_WIDTH = 100  # characters; set by judgement
# Set by judgement: between lines of progress, when standard error is not a terminal.
LOG_INTERVAL_S = 30
REDRAW_INTERVAL_S = 0.2  # set by judgement: between redraws of a progress bar
_PLAIN_SYMBOLS = str.maketrans({"→": "->", "±": "+-", "Δ": "d"})
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Escape control characters, so that text cannot move the cursor or change colours."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], str(text))


def _for_terminal(text: object) -> str:
    """Return printable text, with ASCII in place of our symbols if the terminal lacks Unicode."""
    is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
    return printable(text) if is_unicode else printable(text).translate(_PLAIN_SYMBOLS)


def log(message: str) -> None:
    """Print a message that is not part of the result, to standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str = "", indent: str = "") -> None:
    """Print paragraphs of the result, wrapped without breaking paths or URLs."""
    wrapper = textwrap.TextWrapper(
        TEXT_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    print("\n".join(wrapper.fill(line) for line in _for_terminal(text).split("\n")), flush=True)


def show_json(value: Any) -> None:
    """Print one JSON object, with null for NaN."""
    import msgspec

    show_utf8(msgspec.json.format(msgspec.json.encode(value), indent=2).decode() + "\n")


def show_utf8(text: str) -> None:
    """Print a document for other programs, which read UTF-8 whatever the terminal does."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table whose first `left` columns are text and whose others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    cells = [[Text(_for_terminal(cell)) for cell in row] for row in rows]
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for index, header in enumerate(headers):
        table.add_column(
            Text(_for_terminal(header), "bold"),
            justify="left" if index < left else "right",
            overflow="fold",
            no_wrap=index >= left,
        )
    padded_width = sum(
        max(len(cell) for cell in column) + 2 for column in zip(headers, *cells, strict=True)
    )
    width = shutil.get_terminal_size((TEXT_WIDTH, 0)).columns
    if padded_width <= width:
        table.padding = (0, 0, 0, 1)  # There is room for another space between the columns.
    for row in cells:
        table.add_row(*row)
    console = Console(width=width)
    with console.capture() as captured:  # If rich printed this, a closed pipe would exit 1.
        console.print(table)
    print(captured.get(), end="", flush=True)


def show_blocks(blocks: Iterable[Block]) -> None:
    """Print paragraphs, lists, tables and code, with a line between them."""
    for index, block in enumerate(filter(None, blocks)):
        if isinstance(block, list):
            for item in block:
                show(f"- {item}", indent="  ")
            continue
        if index:
            print()
        if isinstance(block, Table):
            show_table(*block)
        elif isinstance(block, Code):
            print(printable(block.text))
        else:
            show(block)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, float, str], None]]:
    """Yield a function `report(task, share_done, status)` that draws a bar for each task.

    A share of 1 ends the task and logs its status. If standard error is not a terminal, an
    occasional line is logged instead of a bar. Drawing happens only within `report`, and never in a
    thread, so it cannot disturb a timed call.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, force_jupyter=False)
    interval_s = REDRAW_INTERVAL_S if console.is_terminal else LOG_INTERVAL_S
    shown_at = -float(interval_s)
    tasks: dict[str, TaskID] = {}
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )

    def report(name: str, share: float, status: str) -> None:
        """Update one task, and redraw if the last drawing is old enough."""
        nonlocal shown_at
        if share >= 1:
            log(f"{name}: {status}")
            if name in tasks:
                bars.remove_task(tasks.pop(name))
            return
        if name not in tasks:
            tasks[name] = bars.add_task(printable(name), total=1, status="")
        if time.monotonic() - shown_at > interval_s:
            shown_at = time.monotonic()
            bars.update(tasks[name], completed=share, status=printable(status), refresh=True)
            if not console.is_terminal:
                log(f"{name}: {share:.0%}, {status}")

    with bars:
        yield report
