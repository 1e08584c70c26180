"""Settle what `export` writes: the decision's row, once it has been measured in a bundle's form."""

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

MOST_AP_LOST = 0.01  # chosen: what a move to another runtime may clearly cost


class Choice(NamedTuple):
    """What the user asked to export, and the means to measure and to complain."""

    budget: Budget | None
    """`None` for the run's own."""
    is_named: bool
    """Whether one row was named. It is then written even if it misses the run's own budget."""
    registry: Registry
    measure: Callable[[Row, dict[str, str]], Row]
    """Measures a row again with other settings, as a new row of its run, and returns that."""
    explain: Callable[[Decision, Row | None], Exception]
    """Words why a decision cannot be shipped, given any row that it was moved to."""


def settle(rows: Sequence[Row], choice: Choice) -> Assessment:
    """Decide among rows of one run, and measure until the chosen row can be written as it is.

    A row on torch moves to a runtime that exports, and a row whose sweep found better NMS moves to
    that NMS. Its threshold is then fitted again there, since the decision is made again.
    """
    is_whole = is_whole_run(rows) and not choice.is_named
    numbers = {row.number for row in rows}
    exported_as = rows[0].stored.run.requirements.exported_as
    numbers |= {exported_as[number] for number in numbers if number in exported_as}
    while True:
        run = open_run(rows[0].run_folder)
        rows = [row for row in run.rows if is_whole or row.number in numbers]
        decision = _shippable(rows, choice)
        source = decision.assess(decision.nearest)
        if choice.registry.runtime(source.row.setting.runtime).export and not source.swept_recipe:
            return source
        target = _measure_as_bundle(source, choice)
        moved = Assessment(target, decision.budget)
        loss = ap_change(source.row, target)
        has_lost_ap = loss.value < -MOST_AP_LOST and not loss.high >= 0
        if not has_lost_ap and (moved.fits or not source.fits):
            target.stored.run.requirements.exported_as[source.row.number] = target.number
            target.stored.run.save_requirements()
            numbers = numbers - {source.row.number} | {target.number}
        elif not source.swept_recipe:  # with one, the row's own NMS is still worth a try
            raise choice.explain(decision, target)


def _shippable(rows: Sequence[Row], choice: Choice) -> Decision:
    """Decide, and refuse unless the row and its threshold can be shipped."""
    decision = decide(rows, choice.budget)
    if decision is None:
        require_scored(rows[0])
    assert decision is not None
    row = decision.nearest
    may_miss = choice.is_named and choice.budget is None
    has_no_threshold = any(result.status == "missed" for result in decision.threshold.results)
    if has_no_threshold or not (decision.row or may_miss):
        raise choice.explain(decision, None)
    if row.execution.cannot_export is None and not row.setting.is_file:
        cause = loader_of(row, choice.registry).source().cannot_export
        row = dataclasses.replace(row, execution=replace(row.execution, cannot_export=cause))
    if row.cannot_export:
        raise choice.explain(decision, None)
    loader_of(row, choice.registry)  # which refuses weights that have changed
    return decision


def _measure_as_bundle(source: Assessment, choice: Choice) -> Row:
    """Measure a row with its swept NMS, on its own runtime or the first that can export it."""
    row = source.row
    changes = {"nms": _nms_flag(row, source.swept_recipe)} if source.swept_recipe else {}
    runtimes = [choice.registry.runtime(row.setting.runtime)]
    if not runtimes[0].export:
        device = row.setting.device.partition(":")[0]
        runtimes = [spec for spec in choice.registry.runtimes.values() if spec.export]
        runtimes = [spec for spec in runtimes if not spec.missing()]
        runtimes.sort(key=lambda spec: device not in spec.preferred_on)
    causes = ["No runtime that exports is installed; add openvino or onnxruntime."]
    for runtime in runtimes:
        target = choice.measure(row, changes | {"runtime": runtime.name})
        if target.is_scored:
            return target
        causes = [caveat.text for caveat in target.caveats]
    raise Shortfall(f"Row {row.number}, {row.name}, has no exported form. {' '.join(causes)}")


def _nms_flag(row: Row, recipe: Recipe) -> str:
    """Return the value of `--nms` that gives a row's swept recipe."""
    sweep = row.stored.sweep()
    if sweep and sweep.nms:
        return sweep.nms
    path = row.stored.path / "swept-nms.toml"
    write_file(path, recipe.as_toml())
    return str(path)
