"""`detbench pick`: choose the best row of a run under a budget.

A row is one detector measured under one setting. A budget is a list of limits, called
terms, such as `p95<=50ms`.
"""

from typer import Exit

from detbench.commands import flags
from detbench.commands.arguments import BudgetTerms, texts
from detbench.commands.exit_codes import DONE, FAILED
from detbench.core.errors import DetbenchError
from detbench.decide.budget import Budget
from detbench.decide.decision import Decision, decide
from detbench.reports.picks import pick_blocks, pick_json
from detbench.reports.terminal import show_blocks, show_json
from detbench.runs.run import Rows, select_rows


def pick(*runs: Rows, budget: BudgetTerms = None) -> Decision:
    """Choose the most accurate row that fits a budget, and the score threshold to ship it with.

    If the budget sets a minimum accuracy and no limit on speed, choose the fastest instead. With
    a recall term and no precision term, choose the most precise row at that recall, and vice versa.

    Args:
        *runs: Runs or rows on the same data: objects, paths, or `RUN:3` and `RUN:detr-r50`.
        budget: Terms such as `p95<=50ms`, `memory<=2GB`, `throughput>=30` (images a second),
            `AP>=35` (points), `recall[class=person]>=0.9` and `licence!=AGPL`. Default: the
            run's latest budget, which `none` sets aside.

    Returns:
        A `Decision`, whose `row` is `None` if nothing fits.

    Raises:
        DetbenchError: If the data differ, or speed counts and the hardware differs.

    Example:
        >>> decision = detbench.pick("results/latest", budget=["p95<=50ms", "recall>=0.9"])
        >>> if decision.row:
        ...     print(decision.row.setting, decision.threshold.score, decision.unproven)
    """
    terms = parse_budget(budget)
    if decision := decide(select_rows(runs), terms):
        return decision
    raise DetbenchError(
        "No row has an accuracy to choose by; untrained and corrupted rows never win"
    )


def parse_budget(budget: BudgetTerms) -> Budget | None:
    """Parse a `budget` argument. Without terms, return `None`: the run's own budget applies."""
    terms = texts(budget)
    return Budget.parse(terms) if terms else None


def pick_command(
    runs: flags.Runs,
    budget: flags.Budget = None,
    as_json: flags.Json = False,
) -> None:
    """Name the best row under a budget, and its score threshold. Exit 1 if none fits."""
    decision = pick(runs, budget=budget)
    if as_json:
        show_json(pick_json(decision))
    else:
        show_blocks(pick_blocks(decision))
    raise Exit(DONE if decision.row else FAILED)
