"""`search`"""

import dataclasses
import inspect
import math
import shlex
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from detbench.commands import running
from detbench.commands.arguments import PathLike, texts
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
from detbench.reports.searches import SearchProgress, reason_text
from detbench.reports.tables import plan_lines
from detbench.reports.terminal import log, progress_bars
from detbench.runs.planning.start import Work
from detbench.runs.run import Run, open_run, select_rows
from detbench.runs.runner import Runner
from detbench.runs.workers.executor import Executor


def search(
    config: PathLike | None = None,
    *,
    budget: str | Iterable[str] | None = None,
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
        >>> found = detbench.search(detector="a.pt,b.onnx", data="data.yaml", budget="p95<=30ms")
        >>> detbench.export(found, out="shipped")
    """
    started, arguments = time.monotonic(), inspect.signature(running.run).bind(config, **settings)
    arguments.apply_defaults()
    if minutes is not None and not 0 < minutes < math.inf:
        raise DetbenchError(f"--minutes takes a number above 0, not {minutes}")
    is_resumed = bool(settings.get("resume"))
    earlier = settings.get("resume") or settings.get("add_to")
    limits = Budget.parse(texts(budget) or _earlier_budget(earlier, is_resumed))
    terms = limits.texts
    more = [word for term in terms or texts(budget) for word in ("--budget", term)]
    request = running.request_of(arguments.arguments, "search", more)
    with closing(request.executor):
        if request.given.get("timing") is False:
            raise DetbenchError("A search rules settings out by their speed, so it needs timing")
        given = dict(request.given)
        corruptions = parse_corruptions(given.pop("corrupt", ()))  # for the winner alone
        fields = [term.field for term in limits if term.field and not term.is_of_class]
        if fields and not is_resumed and (given.get("by") or not given.get("metadata")):
            given["by"] = list(dict.fromkeys([*given.get("by", ()), *fields]))
        request = dataclasses.replace(
            request,
            given=given,
            budget=terms,
            fill_in=filled_in,
            check=lambda data: _check(limits, data),
        )
        with running.started(request, arguments.arguments) as work:
            seconds = 60 * (minutes or math.inf) - (time.monotonic() - started)
            try:
                findings = _search(work, request.executor, limits, seconds, is_resumed)
            except (KeyboardInterrupt, OSError):
                folder = shlex.quote(str(work.folder.path))
                log(f"Stopped. To finish: detbench search --resume {folder}")
                raise
    found = as_search(findings, open_run(work.folder.path))
    if not corruptions or not found.row:
        return found
    for winner in found.frontier or [found.row]:
        place = f"{work.folder.path}:{winner.number}"
        running.run(add_to=place, corrupt=corruptions, cluster=settings.get("cluster"))
    return as_search(findings, open_run(work.folder.path))


def _earlier_budget(run: PathLike | None, is_resumed: bool) -> list[str]:
    """Return the budget of the search that is resumed, or that of the run that is added to."""
    if run is None:
        return []
    row = select_rows(run)[0]
    if is_resumed:
        return row.manifest.invocations[-1].budget or []
    return row.stored.run.requirements.budget


def _check(budget: Budget, dataset: Dataset) -> None:
    """Refuse a term that no detector could meet on these labels."""
    nothing = evaluate(dataset, Collector(dataset, dataset.class_names).predictions())
    fitter = ThresholdFitter(nothing)
    for term in budget.of_kind("AP", "threshold"):
        has_objects = len(fitter.scope_of(term, fitter.boxes).object_labels) > 0
        if term.metric.kind == "AP":
            has_objects = judge_ap(term, nothing).figure.is_known
        if not has_objects:
            raise DetbenchError(f"--budget: these images have no objects for {term.name}")


def _search(
    work: Work, executor: Executor, budget: Budget, seconds: float, is_resumed: bool
) -> Findings:
    folder, planned = work.folder, Run(work.folder)
    log("\n".join(plan_lines(planned, folder.manifest.invocations[-1].requested)))
    with progress_bars() as show_progress:
        progress, registry = (
            SearchProgress(planned.rows, show_progress),
            Registry(folder.manifest.config.plugin),
        )
        files = [row for row in work.rows if row.plan.setting.is_file]
        Runner(work._replace(rows=files), executor, progress.on_job, lambda _: None).run()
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
