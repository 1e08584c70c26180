"""Which of a run's rows still stand, after a model was retrained or a search was narrowed."""

from collections.abc import Sequence

from detbench.results.row import Row
from detbench.store.manifest import Manifest


def current_rows(rows: Sequence[Row]) -> list[Row]:
    """Leave out the rows that are replaced or excluded, unless that is all of them."""
    runs = {row.run_folder: row.stored.run for row in rows}
    set_aside = {
        folder: replaced_rows(run.manifest).union(run.requirements.excluded_rows)
        for folder, run in runs.items()
    }
    return [row for row in rows if row.number not in set_aside[row.run_folder]] or list(rows)


def replaced_rows(manifest: Manifest) -> set[int]:
    """Return the numbers of the rows whose model is no longer the one that its name stands for.

    A later command has found other weights at the same path, or has measured the same setting
    again because its code had changed.
    """
    plans = {plan.number: plan for plan in manifest.rows if not plan.refusal}
    latest_weights = {}
    latest_key = {}
    for command in manifest.invocations:
        for plan in filter(None, map(plans.get, command.requested)):
            latest_weights[plan.setting.detector, plan.setting.weights] = plan.fingerprint.weights
            latest_key[plan.setting] = plan.fingerprint.key

    replaced = set()
    for number, plan in plans.items():
        weights = latest_weights.get((plan.setting.detector, plan.setting.weights))
        has_other_weights = weights not in (None, plan.fingerprint.weights)
        if has_other_weights or latest_key.get(plan.setting) not in (None, plan.fingerprint.key):
            replaced.add(number)
    return replaced
