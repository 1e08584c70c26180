"""Choose the row that `detbench export` writes, measuring it again in exportable form if needed.

A row is one detector measured with one set of settings. A budget is the user's limits, such as
`p95<=60ms`. A swept recipe is the better NMS settings that `detbench sweep` found for a row. Only a
form that has been measured is exported, so that the reported numbers describe it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from detbench.core.errors import Shortfall
from detbench.core.files import write_file
from detbench.decide.assessment import Assessment
from detbench.decide.budget import Budget
from detbench.decide.decision import Decision, decide
from detbench.decide.ranking import ap_change
from detbench.models.registry import Registry
from detbench.runs.row import Row
from detbench.runs.run import is_whole_run, open_run
from detbench.ship.exporting import loader_of, require_scored
from detbench.suppression.recipe import Recipe

MAX_AP_LOSS = 0.01  # set by judgement: a significant loss above this rules out the exportable row


class Choice(NamedTuple):
    """What the user asked to export, with callbacks that measure a row and build an error."""

    budget: Budget | None
    """The limits that the row must meet, or `None` to use the run's own."""
    is_named: bool
    """Whether the user named one row, which is then exported even if it misses the run's budget."""
    registry: Registry
    measure: Callable[[Row, dict[str, str]], Row]
    """Measures a row again with other settings, as a new row of its run, and returns that."""
    explain: Callable[[Decision, Row | None], Exception]
    """Builds the error for a decision that cannot be exported, given any row measured for it."""


def settle(rows: Sequence[Row], choice: Choice) -> Assessment:
    """Return the assessment of the row to export, from among rows of one run.

    If the best row's runtime cannot export (as with torch), or if the row has a swept recipe, it is
    measured again with an exporting runtime and that recipe. The new row replaces it, unless it
    loses AP or no longer fits the budget. The decision is then made again, which also fits the
    score threshold to the new row.
    """
    uses_all_rows = is_whole_run(rows) and not choice.is_named
    # With all the rows, `decide` itself drops a fitting row whose entry in `exported_as` fits too.
    row_numbers = {row.number for row in rows}
    # Include the exportable rows that an earlier export measured in place of these.
    exported_as = rows[0].stored.run.requirements.exported_as
    row_numbers |= {exported_as[number] for number in row_numbers if number in exported_as}
    while True:
        run = open_run(rows[0].run_folder)
        rows = [row for row in run.rows if uses_all_rows or row.number in row_numbers]
        decision = _decide_or_refuse(rows, choice)
        # `nearest` is the best row that fits or, if none does, the one that misses by least.
        chosen = decision.assess(decision.nearest)
        can_export = choice.registry.runtime(chosen.row.setting.runtime).export
        if can_export and not chosen.swept_recipe:
            return chosen
        exportable = _measure_exportable(chosen, choice)
        reassessed = Assessment(exportable, decision.budget)
        change = ap_change(chosen.row, exportable)
        # Without an interval the bound is NaN, and the loss then counts as significant.
        has_lost_ap = change.value < -MAX_AP_LOSS and not change.high >= 0
        if not has_lost_ap and (reassessed.fits or not chosen.fits):
            exportable.stored.run.requirements.exported_as[chosen.row.number] = exportable.number
            exportable.stored.run.save_requirements()
            row_numbers = row_numbers - {chosen.row.number} | {exportable.number}
        elif not chosen.swept_recipe:
            raise choice.explain(decision, exportable)
        # Otherwise the swept recipe was rejected. Now that the run has a row measured with it,
        # `swept_recipe` is `None`, so the next pass tries the row's own NMS.


def _decide_or_refuse(rows: Sequence[Row], choice: Choice) -> Decision:
    """Decide among the rows, and raise unless the best row and its threshold can be exported."""
    decision = decide(rows, choice.budget)
    if decision is None:
        require_scored(rows[0])  # no row has a score, so this raises with the reason
    assert decision is not None
    row = decision.nearest
    may_miss_budget = choice.is_named and choice.budget is None
    # A missed result means that no score threshold meets a precision or recall term.
    has_no_threshold = any(result.status == "missed" for result in decision.threshold.results)
    if has_no_threshold or not (decision.row or may_miss_budget):
        raise choice.explain(decision, None)
    # Older runs did not record whether the model can be exported, so its source is asked now. A
    # file of predictions has no model to ask.
    if row.execution.cannot_export is None and not row.setting.is_file:
        cause = loader_of(row, choice.registry).source().cannot_export
        row = dataclasses.replace(row, execution=replace(row.execution, cannot_export=cause))
    if row.cannot_export:
        raise choice.explain(decision, None)
    loader_of(row, choice.registry)  # called only to refuse weights that have changed
    return decision


def _measure_exportable(chosen: Assessment, choice: Choice) -> Row:
    """Measure a row again with any swept recipe, on a runtime that can export.

    That is the row's own runtime if possible. Otherwise the installed runtimes are tried in turn,
    starting with those preferred on the row's device.
    """
    row = chosen.row
    changes = {"nms": _nms_flag(row, chosen.swept_recipe)} if chosen.swept_recipe else {}
    runtimes = [choice.registry.runtime(row.setting.runtime)]
    if not runtimes[0].export:
        device = row.setting.device.partition(":")[0]
        runtimes = [
            spec for spec in choice.registry.runtimes.values() if spec.export and not spec.missing()
        ]
        runtimes.sort(key=lambda spec: device not in spec.preferred_on)
    causes = ["No runtime that exports is installed; add openvino or onnxruntime."]
    for runtime in runtimes:
        measured = choice.measure(row, changes | {"runtime": runtime.name})
        if measured.is_scored:
            return measured
        causes = [caveat.text for caveat in measured.caveats]
    raise Shortfall(f"Row {row.number}, {row.name}, has no exported form. {' '.join(causes)}")


def _nms_flag(row: Row, recipe: Recipe) -> str:
    """Return the value of `--nms` that gives a row's swept recipe.

    That is the sweep's `METHOD:IOU` if the recipe differs from the detector's own in nothing else.
    Otherwise it is the path of a TOML file, which this writes.
    """
    sweep = row.stored.sweep()
    if sweep and sweep.nms:
        return sweep.nms
    path = row.stored.path / "swept-nms.toml"
    write_file(path, recipe.as_toml())
    return str(path)
