"""Begin a run, resume one, or add to one. Nothing is written until every check has passed."""

import hashlib
import os
import platform
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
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
from detbench.runs.planning.run_data import Changed, RunData, with_default_data
from detbench.runs.store.config import DATA_FIELDS, RunConfig
from detbench.runs.store.folder import RunFolder, claimed, locked, require_empty, stored_format
from detbench.runs.store.manifest import DataRecord, Invocation, Manifest, PlannedRow
from detbench.runs.store.outcome import Caveat
from detbench.runs.store.requirements import Requirements
from detbench.runs.store.stored_row import StoredRow
from detbench.runs.workers.executor import Executor

FREE_ON_RESUME = (*DATA_FIELDS, "timeout", "plugin", "photos")  # data is checked by its contents


@dataclass(frozen=True)
class Request:
    """One command to measure."""

    given: dict[str, Any]
    """The fields of `RunConfig` that were given."""
    command: str
    executor: Executor
    log: Callable[[str], None]
    retimes_disturbed: bool
    """Whether the rows that it asks for again are timed again, if their timing is flagged."""
    budget: list[str] | None = None
    """Set for a search, as are the next two."""
    fill_in: Callable[[Sequence[Setting], RunData, Registry], list[Setting]] | None = None
    check: Callable[[Dataset], None] | None = None


class Work(NamedTuple):
    """A locked run folder, and the rows in it that are to be finished."""

    folder: RunFolder
    rows: list[StoredRow]
    files: dict[int, Predictions]
    """The content of each file of predictions, by row."""
    spare_images: Sequence[str] = ()
    """The paths of images that are not scored, but may be timed."""


@contextmanager
def new_run(request: Request, out: Path | None) -> Iterator[Work]:
    if out:
        require_empty(out)
    config = RunConfig(**request.given)
    registry = _registry(config, request)
    if request.fill_in and not config.axis("device") and not config.survey:
        has_gpu = "cuda" in request.executor.devices_to_survey(config.plugin)
        config = replace(config, device=["cuda" if has_gpu else "cpu"])
    defaults = [spec.name for spec in registry.detectors.values() if spec.default]
    asked = replace(config, detector=config.detector or defaults)
    settings = _requested(asked, [Setting(detector="", precision="")], registry, request)
    config = with_default_data(config, request.log)
    needs_images = any(entry.partition("=")[0] != PREDICTIONS for entry in asked.detector)
    data = RunData.new(config, needs_images, request.log)
    rows = number_rows(_planned(settings, data, registry, request, not config.detector), [])
    files = _prepare(rows, data, request)
    invocation = asdict(_invocation(request, rows))
    manifest = Manifest(**invocation, config=config, data=_record_of(data), rows=rows)
    with claimed(out) as path:
        folder = RunFolder(path, manifest)
        folder.requirements = Requirements(budget=request.budget or [])
        folder.save(manifest, data.dataset, data.relations)
        yield Work(folder, folder.rows(), files, data.spare_images)


@contextmanager
def resumed_run(request: Request, path: Path) -> Iterator[Work]:
    with _reopened(path) as folder:
        stored = folder.manifest.config
        config = replace(stored, **request.given)
        refusal, budget = f"Cannot resume {path}.", folder.manifest.invocations[-1].budget
        if (budget is None) != (request.budget is None):
            command = "run" if budget is None else "search"
            raise DetbenchError(f"{refusal} That takes `detbench {command} --resume`.")
        changed = [
            f"the setting {name}"
            for name in request.given
            if name not in FREE_ON_RESUME and getattr(config, name) != getattr(stored, name)
        ]
        if budget != request.budget:
            changed.append("the budget")
        if changed:
            raise DetbenchError(f"{refusal} Changed: {some_of(changed)}. Use --add-to for that.")
        registry = _registry(config, request)
        needs_images = not all(row.setting.is_file for row in folder.manifest.rows)
        data = _same_data(folder, config, needs_images, request, refusal)
        rows = rows_to_resume(folder, Planner(data, registry, request.log), refusal)
        manifest = replace(folder.manifest, config=config, data=_record_of(data))
        if budget is not None:
            folder.requirements.budget = budget
        retimes = request.retimes_disturbed and budget is not None
        yield _with_rows(folder, manifest, rows, data, request, retimes)


@contextmanager
def extended_run(request: Request, path: Path, numbers: set[int]) -> Iterator[Work]:
    """Add to a run, from the settings of the rows with these numbers."""
    with _reopened(path) as folder:
        config = _inherited(folder.manifest.config, request.given)
        registry = _registry(config, request)
        is_whole = len(numbers) == len(folder.manifest.rows)
        if is_whole:  # but for a recipe that a search found for one row
            numbers = {n for command in folder.manifest.invocations for n in command.requested}
        inherited = [row.request for row in folder.manifest.rows if row.number in numbers]
        if "calibration" in request.given:
            inherited = [replace(setting, calibration=()) for setting in inherited]
        settings = _requested(RunConfig(**request.given), inherited, registry, request)
        if request.fill_in and is_whole:  # the new ones must beat the run's own
            settings = [*(own for own in inherited if _keeps_to(own, request.given)), *settings]
        needs_images = not all(setting.is_file for setting in settings)
        data = _same_data(folder, config, needs_images, request, f"Cannot add to {path}.")
        rows = merge_rows(folder, _planned(settings, data, registry, request))
        additions = [*folder.manifest.additions, _invocation(request, rows)]
        record = _record_of(data)
        manifest = replace(folder.manifest, config=config, data=record, additions=additions)
        _update_requirements(folder, request, {row.number for row in rows})
        yield _with_rows(folder, manifest, rows, data, request, request.retimes_disturbed)


def _record_of(data: RunData) -> DataRecord:
    return replace(data.record, spare_images=len(data.spare_images))


def _update_requirements(folder: RunFolder, request: Request, requested: set[int]) -> None:
    """Let a search set the run's budget and rule rows out. A row that is asked for is back in."""
    requirements = folder.requirements
    if request.budget is not None:
        requirements.budget = request.budget
        requirements.excluded_rows = [
            row.number for row in folder.manifest.rows if not _keeps_to(row.setting, request.given)
        ]
    requirements.excluded_rows = sorted(set(requirements.excluded_rows) - requested)


def _keeps_to(setting: Setting, given: dict[str, Any]) -> bool:
    """Whether a setting has a given value on each axis. Naming a detector rules out no other."""
    options = given.get("option", {}).items()
    if any(setting.options.get(key) not in values for key, values in options):
        return False
    axes = [axis for axis in AXES if given.get(axis.flag) and axis.name != "corruption"]
    return all((getattr(setting, axis.name) or 0) in given[axis.flag] for axis in axes)


@contextmanager
def _reopened(path: Path) -> Iterator[RunFolder]:
    stored_format(path)
    path = path.resolve() if path.is_symlink() else path  # results/latest may move on
    with locked(path):
        yield RunFolder.open(path)


def _inherited(stored: RunConfig, given: dict[str, Any]) -> RunConfig:
    if "repeats" in given:
        stored = replace(stored, timing=True)
    if given.get("timing") is False:
        stored = replace(stored, repeats=1)
    plugins = {Path(file).name: file for file in (*stored.plugin, *given.get("plugin", ()))}
    return replace(stored, **given | {"plugin": list(plugins.values())})


def _registry(config: RunConfig, request: Request) -> Registry:
    if config.repeats > 1 and not config.timing:
        raise DetbenchError("--repeats times the rows again, so it cannot go with --no-timing")
    return trusted_registry(config.plugin, request.given.get("plugin", ()))


def trusted_registry(files: Sequence[str], named: Iterable[str]) -> Registry:
    """Load a run's plugins. Its folder may be someone else's, so only files this user has named."""
    named = {os.path.realpath(file) for file in named}
    for file in files:
        mark = cache_folder() / "plugin-files" / hashlib.sha256(file.encode()).hexdigest()
        if file in named:
            write_file(mark, file)
        elif not mark.exists():
            raise DetbenchError(f"This would run the code in {file}. To allow it, give --plugin.")
    return Registry(files)


def _requested(
    asked: RunConfig, inherited: Sequence[Setting], registry: Registry, request: Request
) -> list[Setting]:
    def devices() -> Container[str]:
        return request.executor.devices_to_survey(asked.plugin)

    return requested_settings(asked, inherited, registry, devices)


def _planned(
    settings: Sequence[Setting],
    data: RunData,
    registry: Registry,
    request: Request,
    are_defaults: bool = False,
) -> list[PlannedRow]:
    """Plan each distinct setting once."""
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


def _same_data(
    folder: RunFolder, config: RunConfig, needs_images: bool, request: Request, refusal: str
) -> RunData:
    try:
        return RunData.of_run(folder, config, needs_images, request.log)
    except Changed as change:
        raise DetbenchError(
            f"{refusal} Changed: {change}. A run keeps one set of data, so start a new one."
        ) from None


def _with_rows(
    folder: RunFolder,
    manifest: Manifest,
    rows: Sequence[PlannedRow],
    data: RunData,
    request: Request,
    retimes_disturbed: bool,
) -> Work:
    """Put these rows into the folder's plan, in the place of any with their numbers."""
    folder.dataset = data.dataset
    if folder.relations and folder.relations.leaks.keys() != data.relations.leaks.keys():
        _forget_clean_figures(folder, len(folder.relations.leaks.keys() - data.relations.leaks))
    for stored in map(folder.row, rows):
        if retimes_disturbed and stored.outcome().latency.is_disturbed:
            stored.measurement.forget_times()
    unfinished = [row for row in rows if not folder.row(row).is_finished()]
    files = _prepare(unfinished, data, request)
    by_number = {row.number: row for row in (*manifest.rows, *rows)}
    folder.save(replace(manifest, rows=list(by_number.values())), data.dataset, data.relations)
    return Work(folder, [folder.row(row) for row in unfinished], files, data.spare_images)


def _forget_clean_figures(folder: RunFolder, former_copies: int) -> None:
    """Clear the figures that leave out the copies in training, since those are now other images.

    `former_copies` counts the images that training no longer has, but that a model may have seen.
    """
    for row in folder.rows():
        outcome = row.outcome()
        if outcome.status == "ok" and not row.is_read_only:
            unknown = dict.fromkeys(("ap_without_copies", "change", "kept"), Interval())
            caveats = list(outcome.caveats)
            if former_copies:
                images = counted(former_copies, "scored image")
                text = f"When it was measured, training also had {images} that it has lost since."
                caveats.append(
                    Caveat("accuracy", f"{text} If it learnt from them, its AP is too high.")
                )
            accuracy = replace(outcome.accuracy, **unknown)
            row.save_outcome(replace(outcome, accuracy=accuracy, caveats=tuple(caveats)))


def _prepare(rows: Sequence[PlannedRow], data: RunData, request: Request) -> dict[int, Predictions]:
    """Check that these rows can run, and read those that are files."""
    request.executor.check([row.setting for row in rows if not row.setting.is_file])
    files = [row for row in rows if row.setting.is_file]
    return {row.number: data.predictions_in(row.setting) for row in files}


def _invocation(request: Request, rows: Sequence[PlannedRow]) -> Invocation:
    versions = versions_of(["detbench", "numpy", "pycocotools"])
    for row in rows:
        versions |= row.fingerprint.versions
    return Invocation(
        command=request.command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=this_machine(),
        versions={"python": ""} | versions | {"python": platform.python_version()},
        requested=[row.number for row in rows],
        budget=request.budget,
    )
