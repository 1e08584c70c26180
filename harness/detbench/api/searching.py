"""`search`"""

import dataclasses
import inspect
import math
import shlex
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from detbench.api import running
from detbench.api.arguments import PathLike, texts
from detbench.core.corruptions import parse_corruptions
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.datasets.predictions.collector import Collector
from detbench.decide.budget import Bound, Limit, parse_budget
from detbench.measure.executor import Executor
from detbench.measure.start import Work
from detbench.metrics.evaluation import evaluate
from detbench.plugin.registry import Registry
from detbench.render import outputs
from detbench.render.searches import SearchProgress, reason_text
from detbench.render.summary import plan_lines
from detbench.render.terminal import log, progress_bars
from detbench.results.run import Run, open_run, select_rows
from detbench.results.runner import Runner
from detbench.searching.folder_lab import FolderLab
from detbench.searching.outcome import Search, as_search, store_findings
from detbench.searching.space import filled_in
from detbench.searching.strategy import Findings, find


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
            the default is that of the folder's last search.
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
    terms = texts(budget) or _earlier_budget(settings.get("resume") or settings.get("add_to"))
    limits = parse_budget(terms)
    more = [word for term in terms for word in ("--budget", term)]
    request = running.request_of(arguments.arguments, "search", more)
    with closing(request.executor):
        if request.given.get("timing") is False:
            raise DetbenchError("A search rules settings out by their speed, so it needs timing")
        given = dict(request.given)
        corruptions = parse_corruptions(given.pop("corrupt", ()))  # for the winner alone
        fields = [b.measure.field for b in limits if isinstance(b, Bound) and b.measure.field]
        if fields and not settings.get("resume") and (given.get("by") or not given.get("metadata")):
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
                findings = _search(work, request.executor, limits, seconds)
            except (KeyboardInterrupt, OSError):
                folder = shlex.quote(str(work.folder.path))
                log(f"Stopped. To finish: detbench search --resume {folder}")
                raise
    if corruptions and findings.proved:
        for winner in findings.proved:
            place = f"{work.folder.path}:{winner.number}"
            running.run(add_to=place, corrupt=corruptions, cluster=settings.get("cluster"))
    return as_search(findings, limits, open_run(work.folder.path))


def _earlier_budget(run: PathLike | None) -> list[str]:
    commands = select_rows(run)[0].manifest.invocations if run else []
    return next((c.budget for c in reversed(commands) if c.budget is not None), [])


def _check(budget: Sequence[Limit], dataset: Dataset) -> None:
    """Refuse a term that no detector could meet on these labels."""
    nothing = evaluate(dataset, Collector(dataset, dataset.class_names).predictions())
    for limit in budget:
        measure = limit.measure if isinstance(limit, Bound) else None
        if measure and measure.on and np.isnan(measure.on(nothing).value):
            raise DetbenchError(f"--budget: these images have no objects for {measure.name}")


def _search(work: Work, executor: Executor, budget: Sequence[Limit], seconds: float) -> Findings:
    folder, planned = work.folder, Run(work.folder)
    log("\n".join(plan_lines(planned, folder.manifest.invocations[-1].requested)))
    with progress_bars() as show_progress:
        progress, registry = (
            SearchProgress(planned.rows, show_progress),
            Registry(folder.manifest.config.plugin),
        )
        files = [row for row in work.rows if row.plan.setting.is_file]
        Runner(work._replace(rows=files), executor, progress.on_job, lambda _: None).run()
        lab = FolderLab(folder, registry, executor, seconds, progress.on_job, progress.on_leader)
        findings = find(lab.entrants(), budget, lab)
        reasons = {entrant: reason_text(reason) for entrant, reason in findings.reasons.items()}
        store_findings(findings, reasons, lab, folder)
    outputs.write_all(Run(folder))
    return findings
