"""`detbench compare` and `detbench pick`"""

from typing import Annotated

from typer import Argument, Exit, Option

from detbench.cli import options
from detbench.cli.console import printable, show_blocks, show_json


def compare(
    before: Annotated[str, Argument(metavar="BEFORE", help=options.RUN_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="The same, for the later side.")],
    max_ap_drop: Annotated[float | None, Option(min=0, metavar="POINTS")] = None,
    max_latency_rise: Annotated[float | None, Option(min=0, metavar="PERCENT")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print for a pull request.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what changed. With a limit, exit 0 on a pass, 1 on a regression, 3 if unclear."""
    from detbench.report import compare as comparing
    from detbench.report.blocks import to_markdown
    from detbench.run.folder import open_rows

    gate = comparing.Gate(max_ap_drop, max_latency_rise)
    result = comparing.compare(open_rows(before), open_rows(after), gate)
    if as_json:
        show_json(result)
    elif markdown:
        print(printable(to_markdown(comparing.comparison_blocks(result))), end="")
    else:
        show_blocks(comparing.comparison_blocks(result))
    raise Exit(comparing.EXIT_CODES[result.verdict or comparing.PASS])


def pick(
    run: options.Rows,
    budget: Annotated[
        list[str] | None,
        options.many(
            "TERM",
            "'p95<=50ms', p50, memory, gpu-memory, 'throughput>=30', 'AP>=35', 'licence!=AGPL'.",
        ),
    ] = None,
) -> None:
    """Name the best row under a budget, and print the Python that loads it. Exit 1 if none fits."""
    from detbench.report import pick as picking
    from detbench.run.folder import open_rows

    limits = picking.parse_budget(options.listed(budget, str, "--budget"))
    best, blocks = picking.pick(open_rows(run), limits)
    show_blocks(blocks)
    raise Exit(0 if best else 1)
