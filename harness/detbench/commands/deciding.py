"""`pick`, `compare`, `slices` and `read_results`"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from detbench.commands.arguments import PathLike, Texts, texts
from detbench.core.errors import DetbenchError
from detbench.data.slicing import sliced
from detbench.decide import comparison as comparing
from detbench.decide.budget import Budget
from detbench.decide.decision import Decision, decide
from detbench.decide.slice_ranking import Slices, slice_rows
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.slice_scores import score_slices
from detbench.runs.comparability import on_common_images, require_same_data
from detbench.runs.run import Rows, open_run, select_rows
from detbench.runs.table import read_published


def pick(*runs: Rows, budget: str | Iterable[str] | None = None) -> Decision:
    """Name the most accurate row that fits a budget, and the score threshold to ship it with.

    If the budget sets a minimum accuracy and no limit on speed, name the fastest instead. With a
    recall term and no precision term, name the most precise at that recall, and the reverse.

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
        >>> decision.row.setting, decision.threshold.score, decision.unproven
    """
    terms = given_budget(budget)
    if decision := decide(select_rows(runs), terms):
        return decision
    raise DetbenchError(
        "No row has an accuracy to choose by; untrained and corrupted rows never win"
    )


def given_budget(budget: str | Iterable[str] | None) -> Budget | None:
    """Read a `budget` argument. `None` stands for the run's own budget."""
    terms = texts(budget)
    return Budget.parse(terms) if terms else None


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
        max_p95_rise: The rise in p95 that may pass, in per cent. A pass must then show it.
        if_unsure: `pass` lets an interval that spans its limit pass, so that only clear harm fails.
            A comparison that is blocked stays inconclusive.
        by: Like `metadata`, as in `run`: slices for the gate, besides the runs' own.
        metadata: A CSV file with a line per image.

    Returns:
        A `Comparison`. With a limit, its `verdict` is `pass`, `regression` or `inconclusive`.

    Example:
        >>> detbench.compare("a:1", "b:1", max_ap_drop=0.5).verdict
        'pass'
    """
    gate = comparing.Gate(max_ap_drop, max_latency_rise, max_p95_rise, if_unsure)
    slice_up = partial(sliced, by=texts(by), metadata=metadata)
    return comparing.compare(select_rows(before), select_rows(after), gate, slice_up)


def slices(
    source: Rows | Evaluation, *, by: Texts = None, metadata: PathLike | None = None
) -> Slices:
    """Give AP on slices of the images, name the weak ones, and find where the ranking flips.

    Args:
        source: Runs or rows on the same data, or an `Evaluation`.
        by: Like `metadata`, as in `run`: slices besides the source's own.
        metadata: A CSV file with a line per image.

    Example:
        >>> detbench.slices("results/latest", by="camera,brightness").table
    """
    if isinstance(source, Evaluation):
        rows, known = [], source.dataset
    else:
        require_same_data(rows := select_rows(source), "be sliced together")
        rows = on_common_images(rows)
        known = rows[0].judged_images
    if not (dataset := sliced(known, texts(by), metadata)).slices:
        raise DetbenchError("Name a field to slice by, such as by='brightness'")
    if isinstance(source, Evaluation):
        found = replace(source.predictions, dataset=dataset)
        return Slices({None: score_slices(replace(source, predictions=found))})
    return slice_rows(rows, dataset)


def read_results(run: PathLike) -> pd.DataFrame:
    """A run's table, with accuracy in unrounded fractions and latency in milliseconds.

    Args:
        run: A run, or a `results.csv` that was published without its run, or that file's folder.

    Example:
        >>> detbench.read_results("results/latest")[["detector", "AP", "p50_ms"]]
    """
    path = Path(run).expanduser()
    if (path / "manifest.json").exists():
        return open_run(path).table
    return read_published(path if path.suffix == ".csv" else path / "results.csv")
