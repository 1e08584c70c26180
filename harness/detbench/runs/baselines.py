"""What a row takes from other rows of the same model: its FLOPs, its change in AP, and AP kept."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from detbench.models.imports import conflicts
from detbench.runs.row import Row
from detbench.runs.store.stored_row import StoredRow


def relate_rows(rows: Iterable[StoredRow]) -> None:
    """Fill in what is still empty. No stored figure changes."""
    models: dict[object, list[Row]] = defaultdict(list)
    for row in map(Row.of, rows):
        if row.status in ("ok", "untrained") and not row.stored.is_read_only:
            models[row.plan.model].append(row)
    while models:  # one model's resamples at a time
        _relate(models.popitem()[1])


def _relate(rows: list[Row]) -> None:
    counts = (row.execution.gflops for row in rows if not math.isnan(row.execution.gflops))
    gflops = next(counts, None)
    baselines: dict[object, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.setting.batch):
        if row.plan.is_baseline and row.is_scored:
            baselines[row.plan.fingerprint.recipe, row.setting.corruption].append(row)
    for row in rows:
        outcome = stored = row.stored.outcome()
        if gflops and math.isnan(row.execution.gflops):
            outcome = replace(outcome, execution=replace(outcome.execution, gflops=gflops))
        has_copies = len(row.judged_images) < len(row.dataset)
        if row.is_scored and has_copies and not row.accuracy.ap_without_copies.is_known:
            accuracy = replace(outcome.accuracy, ap_without_copies=row.judged.ap)
            outcome = replace(outcome, accuracy=accuracy)
        baseline = row
        if row.is_scored and not row.accuracy.change.is_known:
            alike = baselines[row.plan.fingerprint.recipe, row.setting.corruption]
            baseline = next((other for other in alike if _has_same_code(row, other)), row)
        if baseline is not row:
            change = (row.evaluate(row.judged_images).resampled() - baseline.resampled).interval()
            outcome = replace(outcome, accuracy=replace(outcome.accuracy, change=change))
        clean = uncorrupted_row(row, rows) if row.setting.corruption else None
        if clean and row.is_scored and clean.is_scored and not row.accuracy.kept.is_known:
            kept = row.evaluate(row.judged_images).resampled().share_of(clean.resampled)
            outcome = replace(outcome, accuracy=replace(outcome.accuracy, kept=kept))
        if outcome is not stored:
            row.stored.save_outcome(outcome)


def uncorrupted_row(row: Row, rows: Iterable[Row]) -> Row | None:
    """The row of the same model, code and setting on the images as they are."""
    wanted = (
        replace(row.setting, corruption=""),
        replace(row.plan.fingerprint, setting="", revision=0),
    )
    return next(
        (
            other
            for other in rows
            if (other.setting, replace(other.plan.fingerprint, setting="", revision=0)) == wanted
            and other.run_folder == row.run_folder
            and _has_same_code(row, other)
        ),
        None,
    )


def _has_same_code(row: Row, other: Row) -> bool:
    code, other_code = row.plan.fingerprint.code, other.plan.fingerprint.code
    if any(other_code.get(plugin, digest) != digest for plugin, digest in code.items()):
        return False
    return not conflicts(row.stored.imports(), other.stored.imports())
