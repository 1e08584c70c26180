"""Relate freshly planned rows to those that a run folder holds, by their fingerprints."""

from collections.abc import Sequence

from msgspec.structs import replace

from detbench.core.errors import DetbenchError, some_of
from detbench.models.setting import Setting
from detbench.runs.planning.matrix import MAX_ROWS
from detbench.runs.planning.planner import Planner
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.manifest import PlannedRow
from detbench.runs.store.stored_row import StoredRow


def number_rows(new: Sequence[PlannedRow], existing: Sequence[PlannedRow]) -> list[PlannedRow]:
    """Number new rows, and their network passes, on from the existing ones."""
    if (total := len(existing) + len(new)) > MAX_ROWS:
        raise DetbenchError(f"That is {total:,} rows; the limit is {MAX_ROWS:,}")
    last_pass = max((row.network_pass for row in existing), default=0)
    passes: dict[tuple[Setting, str], int] = {}
    numbered = []
    for number, row in enumerate(new, len(existing) + 1):
        network = row.setting.without_nms, row.fingerprint.network_key
        network_pass = passes.setdefault(network, last_pass + len(passes) + 1)
        numbered.append(replace(row, number=number, network_pass=network_pass))
    return numbered


def merge_rows(folder: RunFolder, planned: Sequence[PlannedRow]) -> list[PlannedRow]:
    """For each planned row, the folder's row of the same fingerprint, or else a new one."""
    stored = {row.plan.fingerprint.key: row for row in reversed(folder.rows())}
    older = [row for row in stored.values() if row.is_read_only]
    kept: dict[int, PlannedRow] = {}
    new = []
    for row in planned:
        while (twin := stored.get(row.fingerprint.key)) and twin.measurement.outdated_imports():
            row = _next_revision(row)
        if twin:
            repeats = max(twin.plan.repeats, row.repeats)
            kept[twin.plan.number] = replace(_refreshed(twin.plan, row), repeats=repeats)
        elif twin := next((old for old in older if old.stands_for(row)), None):
            kept[twin.plan.number] = twin.plan
        else:
            new.append(row)
    return [*kept.values(), *number_rows(new, folder.manifest.rows)]


def rows_to_resume(folder: RunFolder, planner: Planner, refusal: str) -> list[PlannedRow]:
    """The latest command's rows, and any others that can still be finished as they were begun.

    Refuses if a row of the latest command would no longer mean the same.
    """
    latest = set(folder.manifest.invocations[-1].requested)
    rows = [
        row
        for row in folder.rows()
        if (row.plan.number in latest and not row.is_read_only)
        or not (row.is_finished() or row.outcome().status == "dropped")
    ]
    resumed, changes = [], []
    for row, fresh in zip(rows, planner.plan([row.plan.setting for row in rows]), strict=True):
        old = row.plan
        fresh = replace(
            fresh, fingerprint=replace(fresh.fingerprint, revision=old.fingerprint.revision)
        )
        if row.is_read_only:  # what it imported is not known, so it starts over
            place = {name: getattr(old, name) for name in ("number", "network_pass", "request")}
            resumed.append(replace(fresh, **place, caveats=fresh.caveats or old.caveats))
        elif not (changed := _changes(row, fresh)):
            resumed.append(_refreshed(old, fresh))
        elif not _has_begun(row):
            resumed.append(_refreshed(old, fresh))
            row.measurement.forget()
        elif old.number in latest:
            changes += changed
    if changes:
        raise DetbenchError(
            f"{refusal} Changed: {some_of(list(dict.fromkeys(changes)))}. To measure that as new "
            "rows, give --add-to in place of --resume."
        )
    return resumed


def _changes(row: StoredRow, fresh: PlannedRow) -> list[str]:
    planned = row.plan.fingerprint.changes(fresh.fingerprint, fresh.setting.detector)
    return planned or row.measurement.outdated_imports()


def _has_begun(row: StoredRow) -> bool:
    return row.outcome().status == "ok" or row.measurement.has_chunks()


def _next_revision(row: PlannedRow) -> PlannedRow:
    return replace(row, fingerprint=replace(row.fingerprint, revision=row.fingerprint.revision + 1))


def _refreshed(old: PlannedRow, fresh: PlannedRow) -> PlannedRow:
    """The same row, with its files where they are now."""
    return replace(
        old,
        setting=fresh.setting,
        fingerprint=fresh.fingerprint,
        weight_files=fresh.weight_files,
        bundle_threshold=fresh.bundle_threshold,
        bundle_model=fresh.bundle_model,
        refusal=fresh.refusal,
        caveats=fresh.caveats if old.refusal or fresh.refusal else old.caveats,
    )
