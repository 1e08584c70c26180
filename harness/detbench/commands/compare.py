"""`detbench compare`: show what changed between two runs, and check for a regression.

A row is one detector measured under one setting. Given limits on what may get worse, the
comparison is a gate for CI, and the exit code gives its verdict.
"""

from functools import partial
from typing import Annotated

from typer import Argument, Exit, Option

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts, texts
from detbench.commands.exit_codes import DONE, FAILED, INCONCLUSIVE
from detbench.data.slicing import sliced
from detbench.decide import comparison as comparing
from detbench.decide.gate import Gate
from detbench.reports.blocks import to_markdown
from detbench.reports.comparisons import comparison_blocks, comparison_json
from detbench.reports.terminal import printable, show_blocks, show_json, show_utf8
from detbench.runs.run import Rows, select_rows

# The verdict is `None` if no limit was given.
EXIT_CODES = {None: DONE, "pass": DONE, "regression": FAILED, "inconclusive": INCONCLUSIVE}


def compare(
    before: Rows,
    after: Rows,
    *,
    max_ap_drop: float | None = None,
    max_latency_rise: float | None = None,
    max_p95_rise: float | None = None,
    if_unsure: str = "fail",
    by: Texts = None,
    metadata: PathLike | None = None,
) -> comparing.Comparison:
    """Pair the rows of two runs by their settings, and give each change with its 95% interval.

    Args:
        before: The baseline: a run, a row, a path, or `RUN:3`. A search stands for its choice.
        after: The same, for the later side.
        max_ap_drop: The loss of AP that may pass, in points. This also gates each class's AP,
            and the baseline's promised recall or precision at each side's own threshold.
        max_latency_rise: The rise in p50 that may pass, in per cent. A rise in p95 that is
            clearly over it is a regression too.
        max_p95_rise: The rise in p95 that may pass, in per cent. To pass, p95 must then be shown to
            stay within it.
        if_unsure: `pass` lets an interval that spans its limit pass, so that only clear harm fails.
            Runs that cannot be compared fairly stay inconclusive.
        by: Fields to slice by, as in `run`. The gate checks these slices besides the runs' own.
        metadata: A CSV file with a line per image.

    Returns:
        A `Comparison`. With a limit, its `verdict` is `pass`, `regression` or `inconclusive`.

    Example:
        >>> detbench.compare("baseline:1", "results/latest:1", max_ap_drop=0.5).verdict
    """
    gate = Gate(max_ap_drop, max_latency_rise, max_p95_rise, if_unsure)
    add_slices = partial(sliced, by=texts(by), metadata=metadata)
    return comparing.compare(select_rows(before), select_rows(after), gate, add_slices)


def compare_command(
    before: Annotated[str, Argument(metavar="BEFORE", help=flags.RUN_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="The same, for the later side.")],
    max_ap_drop: Annotated[float | None, Option(min=0, metavar="POINTS")] = None,
    max_latency_rise: Annotated[float | None, Option(min=0, metavar="PERCENT")] = None,
    max_p95_rise: Annotated[float | None, Option(min=0, metavar="PERCENT")] = None,
    if_unsure: Annotated[
        str, Option(metavar="fail|pass", help="What an interval that spans its limit does.")
    ] = "fail",
    by: flags.By = None,
    metadata: flags.Metadata = None,
    markdown: Annotated[bool, Option("--markdown", help="Print for a pull request.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Show what changed. With a limit, exit 0 on a pass, 1 on a regression, 3 if unclear."""
    comparison = flags.forward(compare, locals(), before, after)
    if as_json:
        show_json(comparison_json(comparison))
    elif markdown:
        show_utf8(printable(to_markdown(comparison_blocks(comparison))))
    else:
        show_blocks(comparison_blocks(comparison))
    raise Exit(EXIT_CODES[comparison.verdict])
