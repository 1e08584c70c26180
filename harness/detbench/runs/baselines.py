"""Fill in the figures that a row gets from other rows of the same model.

These are its FLOPs, its change in AP from the baseline (the model in fp32 on the default runtime),
and the share of its AP that it keeps on corrupted images.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from detbench.models.imports import conflicts
from detbench.runs.row import Row
from detbench.runs.store.outcome import Accuracy
from detbench.runs.store.stored_row import StoredRow


def relate_rows(rows: Iterable[StoredRow]) -> None:
    """Compute and store those figures where they are missing. No stored figure changes."""
    models: dict[object, list[Row]] = defaultdict(list)
    for row in map(Row.of, rows):
        if row.status in ("ok", "untrained") and not row.stored.is_read_only:
            models[row.plan.model].append(row)
    while models:  # popping frees each model's cached resamples before the next
        _relate_rows_of_model(models.popitem()[1])


def _relate_rows_of_model(rows: list[Row]) -> None:
    """Complete the rows of one model. The baseline with the smallest batch is preferred."""
    counts = (row.execution.gflops for row in rows if not math.isnan(row.execution.gflops))
    gflops = next(counts, None)
    baselines: dict[object, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.setting.batch):
        if row.plan.is_baseline and row.is_scored:
            baselines[row.plan.fingerprint.recipe, row.setting.corruption].append(row)
    for row in rows:
        execution = row.execution
        if gflops and math.isnan(execution.gflops):
            execution = replace(execution, gflops=gflops)
        accuracy = row.accuracy
        if row.is_scored:
            same_recipe = baselines[row.plan.fingerprint.recipe, row.setting.corruption]
            accuracy = _completed_accuracy(row, same_recipe, rows)
        if execution is not row.execution or accuracy is not row.accuracy:
            outcome = replace(row.stored.outcome(), execution=execution, accuracy=accuracy)
            row.stored.save_outcome(outcome)


def _completed_accuracy(row: Row, baselines: list[Row], rows: list[Row]) -> Accuracy:
    """Return a scored row's accuracy with its missing figures filled in, where that is possible.

    The change in AP is from the first of `baselines` that ran the same code. The row's own
    resamples are not cached, so that only those of baselines and clean rows stay in memory.
    """
    accuracy = row.accuracy
    has_copies = len(row.judged_images) < len(row.dataset)
    if has_copies and not accuracy.ap_without_copies.is_known:
        accuracy = replace(accuracy, ap_without_copies=row.judged.ap)
    if not accuracy.change.is_known:
        baseline = next((other for other in baselines if _has_same_code(row, other)), row)
        if baseline is not row:
            change = row.evaluate(row.judged_images).resampled() - baseline.resampled
            accuracy = replace(accuracy, change=change.interval())
    clean = uncorrupted_row(row, rows) if row.setting.corruption else None
    if clean and clean.is_scored and not accuracy.kept.is_known:
        kept = row.evaluate(row.judged_images).resampled().share_of(clean.resampled)
        accuracy = replace(accuracy, kept=kept)
    return accuracy


def uncorrupted_row(row: Row, rows: Iterable[Row]) -> Row | None:
    """Return the row with the same model, code and setting on clean images, if there is one."""
    setting = replace(row.setting, corruption="")
    fingerprint = replace(row.plan.fingerprint, setting="", revision=0)
    for other in rows:
        if (
            other.setting == setting
            and replace(other.plan.fingerprint, setting="", revision=0) == fingerprint
            and other.run_folder == row.run_folder
            and _has_same_code(row, other)
        ):
            return other
    return None


def _has_same_code(row: Row, other: Row) -> bool:
    """Return whether the plugins and imports that two rows share had the same content."""
    code = row.plan.fingerprint.code
    other_code = other.plan.fingerprint.code
    if any(other_code.get(plugin, digest) != digest for plugin, digest in code.items()):
        return False
    return not conflicts(row.stored.imports(), other.stored.imports())
