"""Begin a run, resume a run or add rows to a run. Nothing is written until every check passes.

A row is one detector under one setting. Each of the three entry points plans the rows, locks the
run folder, stores the plan and yields the `Work` that is left to do.
"""

import hashlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from detbench.core.dataset import Dataset, Predictions
from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import write_file
from detbench.core.interval import Interval
from detbench.core.machine import this_machine
from detbench.models.imports import versions_of
from detbench.models.registry import Registry
from detbench.models.setting import AXES, PREDICTIONS, Setting
from detbench.runs.planning.matrix import requested_settings
from detbench.runs.planning.planner import Planner
from detbench.runs.planning.revision import merge_rows, number_rows, rows_to_resume
from detbench.runs.planning.run_data import DataChanged, RunData, with_default_data
from detbench.runs.store.config import DATA_FIELDS, RunConfig
from detbench.runs.store.folder import RunFolder, claimed, locked, require_empty, stored_format
from detbench.runs.store.manifest import DataRecord, Invocation, Manifest, PlannedRow
from detbench.runs.store.outcome import Caveat
from detbench.runs.store.requirements import Requirements
from detbench.runs.store.stored_row import StoredRow
from detbench.runs.workers.executor import Executor

# The fields that may differ on resuming. The data is checked by its contents instead of its path.
FREE_ON_RESUME = (*DATA_FIELDS, "timeout", "plugin", "photos")


@dataclass(frozen=True)
class Request:
    """A `run` or `search` command, as the planning needs it."""

    given: dict[str, Any]
    """The fields of `RunConfig` that the user gave."""
    command: str
    """The command line, which the manifest records."""
    executor: Executor
    log: Callable[[str], None]
    retimes_disturbed: bool
    """Whether a finished row that is requested again is timed again if its timing is flagged."""
    budget: list[str] | None = None
    """For a search, the terms of its budget."""
    fill_in: Callable[[Sequence[Setting], RunData, Registry], list[Setting]] | None = None
    """For a search, expands the requested settings into all the candidates to try."""
    check: Callable[[Dataset], None] | None = None
    """For a search, raises if the dataset cannot answer the budget."""


class Work(NamedTuple):
    """A locked run folder, and the rows in it that are still to be finished."""

    folder: RunFolder
    rows: list[StoredRow]
    files: dict[int, Predictions]
    """The content of each file of predictions, by row number."""
    spare_images: Sequence[str] = ()
    """The paths of images that are not scored, but may be timed."""


@contextmanager
def new_run(request: Request, out: Path | None) -> Iterator[Work]:
    """Plan a new run and create its folder: `out`, or else a dated folder in `results`."""
    if out:
        require_empty(out)
    config = RunConfig(**request.given)
    registry = _load_registry(config, request)
    if request.fill_in and not config.axis("device") and not config.survey:
        has_gpu = "cuda" in request.executor.devices_to_survey(config.plugin)
        config = replace(config, device=["cuda" if has_gpu else "cpu"])
    defaults = [spec.name for spec in registry.detectors.values() if spec.default]
    asked = replace(config, detector=config.detector or defaults)
    settings = _requested(asked, [Setting(detector="", precision="")], registry, request)
    config = with_default_data(config, request.log)
    needs_images = any(entry.partition("=")[0] != PREDICTIONS for entry in asked.detector)
    data = RunData.new(config, needs_images, request.log)
    planned = _plan_rows(settings, data, registry, request, are_defaults=not config.detector)
    rows = number_rows(planned, [])
    files = _check_and_read_files(rows, data, request)
    invocation = asdict(_invocation(request, rows))
    manifest = Manifest(**invocation, config=config, data=_data_record(data), rows=rows)
    with claimed(out) as path:
        folder = RunFolder(path, manifest)
        folder.requirements = Requirements(budget=request.budget or [])
        folder.save(manifest, data.dataset, data.relations)
        yield Work(folder, folder.rows(), files, data.spare_images)


@contextmanager
def resumed_run(request: Request, path: Path) -> Iterator[Work]:
    """Reopen a run to finish its latest command. Raise if its settings or data have changed."""
    with _reopened(path) as folder:
        stored = folder.manifest.config
        config = replace(stored, **request.given)
        error_prefix = f"Cannot resume {path}."
        budget = folder.manifest.invocations[-1].budget
        if (budget is None) != (request.budget is None):
            command = "run" if budget is None else "search"
            raise DetbenchError(
                f"{error_prefix} Its latest command was a {command}, so use "
                f"`detbench {command} --resume`."
            )
        changed = [
            f"the setting {name}"
            for name in request.given
            if name not in FREE_ON_RESUME and getattr(config, name) != getattr(stored, name)
        ]
        if budget != request.budget:
            changed.append("the budget")
        if changed:
            raise DetbenchError(
                f"{error_prefix} Changed: {some_of(changed)}. To measure that as new rows, give "
                "--add-to in place of --resume."
            )
        registry = _load_registry(config, request)
        needs_images = not all(row.setting.is_file for row in folder.manifest.rows)
        data = _reload_data(folder, config, needs_images, request, error_prefix)
        rows = rows_to_resume(folder, Planner(data, registry, request.log), error_prefix)
        manifest = replace(folder.manifest, config=config, data=_data_record(data))
        if budget is not None:
            folder.requirements.budget = budget
        retimes = request.retimes_disturbed and budget is not None
        yield _save_plan(folder, manifest, rows, data, request, retimes)


@contextmanager
def extended_run(request: Request, path: Path, numbers: set[int]) -> Iterator[Work]:
    """Add rows to a run, by applying the request's flags to the rows with these numbers."""
    with _reopened(path) as folder:
        config = _merged_config(folder.manifest.config, request.given)
        registry = _load_registry(config, request)
        is_whole_run = len(numbers) == len(folder.manifest.rows)
        if is_whole_run:  # leave out the rows that a search added to try a better NMS
            commands = folder.manifest.invocations
            numbers = {number for command in commands for number in command.requested}
        inherited = [row.request for row in folder.manifest.rows if row.number in numbers]
        if "calibration" in request.given:
            inherited = [replace(setting, calibration=()) for setting in inherited]
        settings = _requested(RunConfig(**request.given), inherited, registry, request)
        if request.fill_in and is_whole_run:  # new settings compete with the run's own
            matching = [setting for setting in inherited if _matches_flags(setting, request.given)]
            settings = [*matching, *settings]
        needs_images = not all(setting.is_file for setting in settings)
        data = _reload_data(folder, config, needs_images, request, f"Cannot add to {path}.")
        rows = merge_rows(folder, _plan_rows(settings, data, registry, request))
        additions = [*folder.manifest.additions, _invocation(request, rows)]
        record = _data_record(data)
        manifest = replace(folder.manifest, config=config, data=record, additions=additions)
        _update_requirements(folder, request, {row.number for row in rows})
        yield _save_plan(folder, manifest, rows, data, request, request.retimes_disturbed)


def _data_record(data: RunData) -> DataRecord:
    return replace(data.record, spare_images=len(data.spare_images))


def _update_requirements(folder: RunFolder, request: Request, requested: set[int]) -> None:
    """Store a search's budget, and exclude the rows that contradict its flags.

    The rows in `requested` were just asked for, so they are never excluded.
    """
    requirements = folder.requirements
    if request.budget is not None:
        requirements.budget = request.budget
        requirements.excluded_rows = [
            row.number
            for row in folder.manifest.rows
            if not _matches_flags(row.setting, request.given)
        ]
    requirements.excluded_rows = sorted(set(requirements.excluded_rows) - requested)


def _matches_flags(setting: Setting, given: dict[str, Any]) -> bool:
    """Return whether a setting has one of the given values for each given axis and option.

    The detector and the corruption are ignored, so naming a detector excludes no other.
    """
    options = given.get("option", {}).items()
    if any(setting.options.get(key) not in values for key, values in options):
        return False
    axes = [axis for axis in AXES if given.get(axis.flag) and axis.name != "corruption"]
    return all((getattr(setting, axis.name) or 0) in given[axis.flag] for axis in axes)


@contextmanager
def _reopened(path: Path) -> Iterator[RunFolder]:
    """Lock and open an existing run folder."""
    stored_format(path)
    path = path.resolve() if path.is_symlink() else path  # results/latest may move on
    with locked(path):
        yield RunFolder.open(path)


def _merged_config(stored: RunConfig, given: dict[str, Any]) -> RunConfig:
    """Override a stored config with the given fields. Plugin files are merged by file name."""
    if "repeats" in given:
        stored = replace(stored, timing=True)
    if given.get("timing") is False:
        stored = replace(stored, repeats=1)
    plugins = {Path(file).name: file for file in (*stored.plugin, *given.get("plugin", ()))}
    return replace(stored, **given | {"plugin": list(plugins.values())})


def _load_registry(config: RunConfig, request: Request) -> Registry:
    """Check the timing flags, and load the run's plugins."""
    if config.repeats > 1 and not config.timing:
        raise DetbenchError("--repeats times the rows again, so it cannot go with --no-timing")
    return trusted_registry(config.plugin, request.given.get("plugin", ()))


def trusted_registry(files: Sequence[str], named: Iterable[str]) -> Registry:
    """Load a run's plugin files, but only if this user has named each, now or in the past.

    A run folder may come from someone else, so its manifest alone must not make us run code.
    `named` holds the files given with `--plugin` now, and they are remembered in the cache.
    """
    named = {os.path.realpath(file) for file in named}
    for file in files:
        consent_marker = cache_folder() / "plugin-files" / hashlib.sha256(file.encode()).hexdigest()
        if file in named:
            write_file(consent_marker, file)
        elif not consent_marker.exists():
            raise DetbenchError(f"This would run the code in {file}. To allow it, give --plugin.")
    return Registry(files)


def _requested(
    asked: RunConfig, inherited: Sequence[Setting], registry: Registry, request: Request
) -> list[Setting]:
    """Expand the axes in `asked` into settings, starting from the inherited settings."""

    devices = partial(request.executor.devices_to_survey, asked.plugin)
    return requested_settings(asked, inherited, registry, devices)


def _plan_rows(
    settings: Sequence[Setting],
    data: RunData,
    registry: Registry,
    request: Request,
    are_defaults: bool = False,
) -> list[PlannedRow]:
    """Plan one unnumbered row for each distinct setting. A search first adds its candidates."""
    planner = Planner(data, registry, request.log)
    planner.require_options_taken(settings, list(request.given.get("option", {})))
    if request.check:
        request.check(data.dataset)
    if request.fill_in:
        settings = list(dict.fromkeys(request.fill_in(settings, data, registry)))
    distinct: dict[Setting, PlannedRow] = {}
    for row in planner.plan(settings, are_defaults):
        planned = replace(row, repeats=0, is_searched=True) if request.fill_in else row
        distinct.setdefault(row.setting, planned)
    return list(distinct.values())


def _reload_data(
    folder: RunFolder, config: RunConfig, needs_images: bool, request: Request, error_prefix: str
) -> RunData:
    """Read a run's data again. Raise, beginning with `error_prefix`, if it has changed."""
    try:
        return RunData.of_run(folder, config, needs_images, request.log)
    except DataChanged as change:
        raise DetbenchError(
            f"{error_prefix} Changed: {change}. A run keeps one set of data, so start a new one."
        ) from None


def _save_plan(
    folder: RunFolder,
    manifest: Manifest,
    rows: Sequence[PlannedRow],
    data: RunData,
    request: Request,
    retimes_disturbed: bool,
) -> Work:
    """Store these rows in the manifest, replacing rows of the same number, and return the work."""
    folder.dataset = data.dataset
    old_leaks = folder.relations.leaks if folder.relations else data.relations.leaks
    if old_leaks.keys() != data.relations.leaks.keys():
        _clear_leak_dependent_figures(folder, len(old_leaks.keys() - data.relations.leaks))
    for stored in map(folder.row, rows):
        if retimes_disturbed and stored.outcome().latency.is_disturbed:
            stored.measurement.forget_times()
    unfinished = [row for row in rows if not folder.row(row).is_finished()]
    files = _check_and_read_files(unfinished, data, request)
    by_number = {row.number: row for row in (*manifest.rows, *rows)}
    folder.save(replace(manifest, rows=list(by_number.values())), data.dataset, data.relations)
    return Work(folder, [folder.row(row) for row in unfinished], files, data.spare_images)


def _clear_leak_dependent_figures(folder: RunFolder, former_copies: int) -> None:
    """Clear the figures that exclude images with a copy in training, as that set has changed.

    `former_copies` counts the images that training no longer has, but that a model may have seen.
    """
    unknown = dict.fromkeys(("ap_without_copies", "change", "kept"), Interval())
    warning = Caveat(
        "accuracy",
        "When this row was measured, training also had "
        f"{counted(former_copies, 'scored image')}, since removed from the training split. If the "
        "model learnt from them, its AP is too high.",
    )
    for row in folder.rows():
        outcome = row.outcome()
        if outcome.status == "ok" and not row.is_read_only:
            caveats = (*outcome.caveats, warning) if former_copies else outcome.caveats
            accuracy = replace(outcome.accuracy, **unknown)
            row.save_outcome(replace(outcome, accuracy=accuracy, caveats=caveats))


def _check_and_read_files(
    rows: Sequence[PlannedRow], data: RunData, request: Request
) -> dict[int, Predictions]:
    """Check that the executor can run these rows, and read the files of predictions by row."""
    request.executor.check([row.setting for row in rows if not row.setting.is_file])
    files = [row for row in rows if row.setting.is_file]
    return {row.number: data.predictions_in(row.setting) for row in files}


def _invocation(request: Request, rows: Sequence[PlannedRow]) -> Invocation:
    """Record the command, the machine and the package versions that these rows are run with."""
    versions = versions_of(["detbench", "numpy", "pycocotools"])
    for row in rows:
        versions |= row.fingerprint.versions
    return Invocation(
        command=request.command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=this_machine(),
        # The first "python" only puts that key at the front.
        versions={"python": ""} | versions | {"python": platform.python_version()},
        requested=[row.number for row in rows],
        budget=request.budget,
    )
