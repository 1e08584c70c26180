"""Match newly planned rows with the rows that a run folder already holds.

Rows match if they have the same fingerprint: the hashes of their setting, weights and code. If a
module that a plugin imports has changed, the same setting gets the next revision of its
fingerprint, and so becomes a new row.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from detbench.core.errors import DetbenchError, some_of
from detbench.models.setting import Setting
from detbench.runs.planning.matrix import require_row_limit
from detbench.runs.planning.planner import Planner
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.format_1 import equivalent_old_row
from detbench.runs.store.manifest import PlannedRow
from detbench.runs.store.stored_row import StoredRow


def number_rows(new: Sequence[PlannedRow], existing: Sequence[PlannedRow]) -> list[PlannedRow]:
    """Number new rows and their network passes, continuing after the existing rows.

    Rows that differ only in NMS share a network pass, so the network runs once for all of them.
    """
    require_row_limit(len(existing) + len(new))
    last_pass = max((row.network_pass for row in existing), default=0)
    passes: dict[tuple[Setting, str], int] = {}
    numbered = []
    for number, row in enumerate(new, len(existing) + 1):
        network = row.setting.without_nms, row.fingerprint.network_key
        network_pass = passes.setdefault(network, last_pass + len(passes) + 1)
        numbered.append(replace(row, number=number, network_pass=network_pass))
    return numbered


def merge_rows(folder: RunFolder, planned: Sequence[PlannedRow]) -> list[PlannedRow]:
    """Return the folder's matching row for each planned row, or else a newly numbered row."""
    stored = {row.plan.fingerprint.key: row for row in reversed(folder.rows())}
    kept: dict[int, PlannedRow] = {}
    new = []
    for row in planned:
        match = stored.get(row.fingerprint.key)
        while match and match.measurement.outdated_imports():
            row = _with_revision(row, row.fingerprint.revision + 1)
            match = stored.get(row.fingerprint.key)
        if match:
            repeats = max(match.plan.repeats, row.repeats)
            kept[match.plan.number] = replace(_refreshed(match.plan, row), repeats=repeats)
        elif match := equivalent_old_row(stored.values(), row):
            kept[match.plan.number] = match.plan
        else:
            new.append(row)
    return [*kept.values(), *number_rows(new, folder.manifest.rows)]


def rows_to_resume(folder: RunFolder, planner: Planner, error_prefix: str) -> list[PlannedRow]:
    """Return the latest command's rows, and any other rows that can be finished as they began.

    Raise if a row of the latest command has begun, but its weights or code have changed since.
    """
    latest = set(folder.manifest.invocations[-1].requested)
    rows = [
        row
        for row in folder.rows()
        if (row.plan.number in latest and not row.is_read_only)
        or not (row.is_finished() or row.outcome().status == "dropped")
    ]
    resumed = []
    changes = []
    fresh_plans = planner.plan([row.plan.setting for row in rows])
    for row, fresh in zip(rows, fresh_plans, strict=True):
        old = row.plan
        fresh = _with_revision(fresh, old.fingerprint.revision)
        if row.is_read_only:  # its imports were not recorded, so it starts again
            identity = {name: getattr(old, name) for name in ("number", "network_pass", "request")}
            resumed.append(replace(fresh, **identity, caveats=fresh.caveats or old.caveats))
        elif not (changed := _changes(row, fresh)):
            resumed.append(_refreshed(old, fresh))
        elif not _has_begun(row):
            resumed.append(_refreshed(old, fresh))
            row.measurement.forget()
        elif old.number in latest:
            changes += changed
    if changes:
        raise DetbenchError(
            f"{error_prefix} Changed: {some_of(list(dict.fromkeys(changes)))}. To measure that as "
            "new rows, give --add-to in place of --resume."
        )
    return resumed


def _changes(row: StoredRow, fresh: PlannedRow) -> list[str]:
    """Name what has changed since a stored row was planned or measured."""
    planned = row.plan.fingerprint.changes(fresh.fingerprint, fresh.setting.detector)
    return planned or row.measurement.outdated_imports()


def _has_begun(row: StoredRow) -> bool:
    return row.outcome().status == "ok" or row.measurement.has_chunks()


def _with_revision(row: PlannedRow, revision: int) -> PlannedRow:
    return replace(row, fingerprint=replace(row.fingerprint, revision=revision))


def _refreshed(old: PlannedRow, fresh: PlannedRow) -> PlannedRow:
    """Return the old row, updated with the current paths and availability of its files."""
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
