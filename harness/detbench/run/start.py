"""Open a new run, or an earlier one to resume. Nothing is written until every check has passed."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError
from detbench.core.files import write_file, write_record
from detbench.datasets.coco import write_coco
from detbench.run.cluster import Cluster
from detbench.run.config import make_config
from detbench.run.folder import Run, new_folder, read_manifest, require_empty
from detbench.run.plan import make_plan, open_data, require_same_plan
from detbench.run.records import PREDICTIONS
from detbench.run.runner import file_predictions


def start_run(
    file: Path | None,
    flags: dict[str, Any],
    out: Path | None,
    resume: Path | None,
    command: str,
    cluster: Cluster | None,
    say: Callable[[str], None],
) -> Run:
    stored = read_manifest(resume) if resume else None
    if not resume:
        require_empty(out)
    config = make_config(file, flags, stored.config if stored else None)
    _vouch_for_plugins(config.plugin, named=make_config(file, flags).plugin)
    dataset = open_data(config, say)
    manifest = make_plan(config, dataset, command, on_cluster=cluster is not None)
    for device in config.device if cluster else ():
        assert cluster
        cluster.workers_with(device, config.plugin)
    if resume and stored:
        require_same_plan(stored, manifest, resume)
        manifest.command, manifest.created = stored.command, stored.created
    for cell in manifest.cells:
        if cell.detector == PREDICTIONS:
            file_predictions(config, dataset, cell)
    folder = resume.resolve() if resume and resume.is_symlink() else resume or new_folder(out)
    if manifest != stored:
        write_record(folder / "manifest.json", manifest)  # first, so that any start can be resumed
    if not (folder / "dataset.json").exists():
        write_coco(dataset, folder / "dataset.json")
    run = Run(folder, manifest)
    run.dataset = dataset
    if manifest.calibration:
        write_file(run.calibration_list, "\n".join(manifest.calibration))
    return run


def _vouch_for_plugins(wanted: list[str], named: list[str]) -> None:
    """A run folder may be someone else's, so it can only ask for files that this user has named."""
    for file in wanted:
        mark = cache_folder() / "plugin-files" / hashlib.sha256(file.encode()).hexdigest()
        if file in named:
            write_file(mark, file)
        elif not mark.exists():
            raise DetbenchError(
                f"Resuming would run the code in {file}. To allow it, give --plugin."
            )
