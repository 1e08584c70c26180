"""`detbench search`: find the best setting under a budget, without measuring every one in full.

A budget is a list of limits, called terms, such as `p95<=50ms`. Without a budget, the search finds
the frontier: the settings that no other beats in both accuracy and speed. The strategy itself is in
`detbench.decide.search`.
"""

import dataclasses
import inspect
import math
import time
from contextlib import closing
from typing import Annotated, Any

from typer import Exit, Option

from detbench.commands import flags
from detbench.commands.arguments import BudgetTerms, PathLike, texts
from detbench.commands.exit_codes import DONE, FAILED
from detbench.commands.run import make_request, open_work, run, suggesting_resume, with_run_flags
from detbench.core.corruptions import parse_corruptions
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.data.predictions.collector import Collector
from detbench.decide.budget import Budget
from detbench.decide.judging import judge_ap
from detbench.decide.operating_point import ThresholdFitter
from detbench.decide.search.findings import (
    Search,
    as_search,
    store_findings,
    time_the_choice_afresh,
)
from detbench.decide.search.folder_measurer import FolderMeasurer
from detbench.decide.search.space import filled_in
from detbench.decide.search.strategy import Findings, find
from detbench.metrics.evaluation import evaluate
from detbench.models.registry import Registry
from detbench.reports import outputs
from detbench.reports.row_tables import plan_lines
from detbench.reports.searches import SearchProgress, reason_text, search_blocks, search_json
from detbench.reports.terminal import log, progress_bars, show_blocks, show_json
from detbench.runs.planning.start import Work
from detbench.runs.run import Run, open_run, select_rows
from detbench.runs.runner import Runner
from detbench.runs.workers.executor import Executor


def search(
    config: PathLike | None = None,
    *,
    budget: BudgetTerms = None,
    minutes: float | None = None,
    **settings: Any,
) -> Search:
    """Find the best setting under a budget, for a small share of the work that `run` would do.

    Sizes, runtimes, precisions and recipes that are left out are filled in. The winner is scored on
    all the images and timed afresh. The result is an ordinary run folder.

    Args:
        config: A TOML file of settings, as for `run`.
        budget: Terms as in `pick`. With none, it finds the frontier. With `resume` or `add_to`,
            the default is the run's latest budget, and `none` clears that.
        minutes: Stop after about this long, with the best so far.
        **settings: The keywords of `run`.

    Returns:
        A `Search`, whose `row` is `None` if nothing fits.

    Example:
        >>> space = {"detector": ["best.onnx", "other.onnx"], "precision": "fp32"}
        >>> found = detbench.search(**space, data="data.yaml", budget="p95<=500ms")
        >>> detbench.export(found, out="bundle")
    """
    start_time = time.monotonic()
    bound = inspect.signature(run).bind(config, **settings)
    bound.apply_defaults()
    if minutes is not None and not 0 < minutes < math.inf:
        raise DetbenchError(f"--minutes takes a number above 0, not {minutes}")
    is_resumed = bool(settings.get("resume"))
    earlier_run = settings.get("resume") or settings.get("add_to")
    limits = Budget.parse(texts(budget) or _earlier_budget(earlier_run, is_resumed))
    # `none` parses to no terms, but the recorded command line must still show it.
    budget_flags = [word for term in limits.texts or texts(budget) for word in ("--budget", term)]
    request = make_request(bound.arguments, "search", budget_flags)
    with closing(request.executor):
        given = dict(request.given)
        if given.get("timing") is False:
            raise DetbenchError("A search rules settings out by their speed, so it needs timing")
        # Only the winners are scored on corrupted images, after the search.
        corruptions = parse_corruptions(given.pop("corrupt", ()))
        # A term such as AP[camera=gate] needs the images sliced by its field. Metadata without
        # `by` slices by all of its columns already.
        fields = [term.field for term in limits if term.field and not term.is_of_class]
        if fields and not is_resumed and (given.get("by") or not given.get("metadata")):
            given["by"] = list(dict.fromkeys([*given.get("by", ()), *fields]))
        request = dataclasses.replace(
            request,
            given=given,
            budget=limits.texts,
            fill_in=filled_in,
            check=lambda dataset: _require_objects_for_terms(limits, dataset),
        )
        with open_work(request, bound.arguments) as work, suggesting_resume("search", work):
            seconds_left = 60 * (minutes or math.inf) - (time.monotonic() - start_time)
            findings = _search(work, request.executor, limits, seconds_left, is_resumed)
    folder = work.folder.path
    found = as_search(findings, open_run(folder))
    if not corruptions or not found.row:
        return found
    for winner in found.frontier or [found.row]:
        run(
            add_to=f"{folder}:{winner.number}", corrupt=corruptions, cluster=settings.get("cluster")
        )
    return as_search(findings, open_run(folder))


def _earlier_budget(earlier_run: PathLike | None, is_resumed: bool) -> list[str]:
    """Return the budget of the search that is resumed, or that of the run that is added to."""
    if earlier_run is None:
        return []
    row = select_rows(earlier_run)[0]
    if is_resumed:
        return row.manifest.invocations[-1].budget or []
    return row.stored.run.requirements.budget


def _require_objects_for_terms(budget: Budget, dataset: Dataset) -> None:
    """Refuse an accuracy term about a class or slice that has no labelled objects.

    No detector could meet such a term. Scoring an empty set of predictions shows which they are.
    """
    empty_evaluation = evaluate(dataset, Collector(dataset, dataset.class_names).predictions())
    fitter = ThresholdFitter(empty_evaluation)
    for term in budget.of_kind("AP", "threshold"):
        has_objects = len(fitter.scope_of(term, fitter.boxes).object_labels) > 0
        if term.metric.kind == "AP":
            has_objects = judge_ap(term, empty_evaluation).figure.is_known
        if not has_objects:
            raise DetbenchError(f"--budget: these images have no objects for {term.name}")


def _search(
    work: Work, executor: Executor, budget: Budget, seconds: float, is_resumed: bool
) -> Findings:
    """Search for about `seconds` at most, and store the findings and reports in the run folder."""
    folder = work.folder
    planned = Run(folder)
    log("\n".join(plan_lines(planned, folder.manifest.invocations[-1].requested)))
    with progress_bars() as show_progress:
        progress = SearchProgress(planned.rows, show_progress)
        registry = Registry(folder.manifest.config.plugin)
        # A file of predictions has no settings to search, so it is simply scored first.
        file_rows = [row for row in work.rows if row.plan.setting.is_file]
        Runner(work._replace(rows=file_rows), executor, progress.on_job, lambda _: None).run()
        measurer = FolderMeasurer(
            work, registry, executor, seconds, progress.on_job, progress.on_leader, is_resumed
        )
        candidates = measurer.candidates()
        findings = find(candidates, budget, measurer)
        reasons = {candidate: reason_text(reason) for candidate, reason in findings.reasons.items()}
        store_findings(findings, reasons, measurer)
        time_the_choice_afresh(folder, measurer, candidates)
    outputs.write_all(Run(folder))
    return findings


@with_run_flags
def search_command(
    budget: flags.Budget = None,
    minutes: Annotated[float | None, Option(help="Stop by then, with the best so far.")] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Find the best setting under a budget, or with none the frontier. Exit 1 if none fits."""
    found = search(budget=budget, minutes=minutes, **settings)
    if as_json:
        show_json(search_json(found))
    else:
        show_blocks(search_blocks(found))
    raise Exit(DONE if found.row else FAILED)
