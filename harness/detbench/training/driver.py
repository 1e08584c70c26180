"""Fine-tune several detectors under one budget, and write a config that `detbench run` takes.

Each detector gets a subfolder of the output, with its checkpoints and a record of how it was
trained. A detector's start is what training begins from: its published weights, a weights file, a
pretrained backbone (`timm:NAME`) or random weights (`scratch`). The training loops themselves
belong to the plugins.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, Unavailable, counted
from detbench.core.files import file_digest, read_record, value_digest, write_record
from detbench.core.images import read_image
from detbench.core.tables import Tabular
from detbench.core.telemetry import opt_out
from detbench.data.image_summaries import Summary, summarise
from detbench.data.loading import BUILT_IN, Source
from detbench.data.predictions.collector import Collector
from detbench.metrics.evaluation import evaluate
from detbench.models.detector import Detector
from detbench.models.registry import Registry
from detbench.models.specs import DetectorSpec, LoadOptions, TrainingJob
from detbench.models.weights import find_weights, weight_files, weights_digest
from detbench.runs.store.folder import locked
from detbench.training.splits import Splits, find_splits

TIMM_PREFIX = "timm:"
SCRATCH = "scratch"
RECORD_FILE = "training.json"
CONFIG_FILE = "run.toml"


class Budget(msgspec.Struct, frozen=True, omit_defaults=True):
    """The limits and settings that every detector is trained with. `size` is in input pixels."""

    epochs: int | None = None
    minutes: float | None = None
    size: int | None = None
    batch: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "minutes", "size", "batch"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise DetbenchError(f"--{name} must be above 0, not {value}")


class TrainingRecord(msgspec.Struct, omit_defaults=True):
    """How one detector was trained. It is stored, so that a later call can resume or skip it."""

    start: str
    """What training started from, as the user wrote it, or `published`."""
    budget: Budget
    labels_digest: str
    """The hash of the training labels."""
    weights: str = ""
    """The final checkpoint's path within the detector's folder. Empty until training is done."""
    val_ap: float | None = None
    """The best AP so far on the images that choose the checkpoint."""
    status: str = ""
    wall_minutes: float | None = None
    data_digests: dict[str, str] = {}
    """Hashes of the rest of the data, by name. Empty in a record from before they were kept."""
    model_digests: dict[str, str] = {}
    """Hashes of the start weights and of a third party's plugin, by name."""


@dataclass(frozen=True)
class Training(Tabular):
    """The outcome of `train`."""

    config: Path
    """A config for `run`, which measures every checkpoint on a split that training never used."""
    records: dict[str, TrainingRecord]
    """How each finished model was trained, by the name of its folder."""

    @property
    def table(self) -> pd.DataFrame:
        """A line for each trained detector, with its start, checkpoint and validation AP."""
        table_rows = [
            (name, record.start, str(self.config.parent / name / record.weights), record.val_ap)
            for name, record in self.records.items()
        ]
        return pd.DataFrame(table_rows, columns=["detector", "start", "weights", "val_AP"])


def _parse_entry(registry: Registry, entry: str) -> tuple[str, DetectorSpec, str | None]:
    """Parse `NAME` or `NAME=START` into the trained model's name, its detector and its start.

    If the detector takes different backbones, the name says which one. The start is `None` for the
    published weights.
    """
    name, _, start = entry.partition("=")
    spec = registry.detector(name)
    # A detector without published weights may name a default timm backbone to start from.
    start = start or (f"{TIMM_PREFIX}{spec.backbone}" if spec.backbone else "")
    # `on_backbone` returns the detector's name with a given backbone, and `identify` returns the
    # name of the detector that a weights file is for.
    if spec.on_backbone and start.startswith(TIMM_PREFIX):
        return spec.on_backbone(start.removeprefix(TIMM_PREFIX)), spec, start
    if spec.on_backbone and spec.identify and start and Path(start).exists():
        return spec.identify(Path(start)), spec, start
    return spec.name, spec, start or None


def _starting_point(
    spec: DetectorSpec, requested_start: str | None
) -> tuple[Path | None, str | None]:
    """Return the weights file and the timm backbone to start from. At most one is not `None`."""
    if missing := spec.missing():
        raise DetbenchError(missing)
    if spec.train is None:
        raise DetbenchError(f"{spec.name} cannot be trained here. See `detbench list`.")
    alternatives = (
        f"{spec.name}={SCRATCH}, {spec.name}={TIMM_PREFIX}resnet18.a1_in1k or {spec.name}=WEIGHTS"
    )
    if requested_start == SCRATCH:
        return None, None
    if requested_start and requested_start.startswith(TIMM_PREFIX):
        return None, requested_start.removeprefix(TIMM_PREFIX)
    if requested_start is None and spec.weights is None:
        raise DetbenchError(f"{spec.name} has no published weights. Write {alternatives}.")
    try:
        return find_weights(spec, requested_start or ""), None
    except Unavailable as error:
        raise Unavailable(f"{error}\nOr write {alternatives}.") from None


def train_all(
    detectors: Sequence[str],
    data: str,
    images: Path | None,
    group: str | None,
    out: Path,
    budget: Budget,
    options: LoadOptions,
    plugins: Sequence[Path],
    report: Callable[[str, float, str], None],
) -> Training:
    """Train the detectors one after another, each in a subfolder of `out`.

    Repeating the call skips the finished detectors and resumes the others. It raises an error if
    the data, the start or the budget has changed. `report` gets a task's name, the share of it that
    is done, and a status line.
    """
    # Telemetry must be turned off before a plugin imports a detector's library.
    opt_out()
    registry = Registry(plugins)
    entries = [_parse_entry(registry, entry) for entry in detectors]
    if not entries:
        raise DetbenchError("Name a detector to train")
    if len({name for name, *_ in entries}) < len(entries):
        raise DetbenchError("Name each detector once; give another --out for another start")
    starts = [_starting_point(spec, requested_start) for _, spec, requested_start in entries]
    splits = find_splits(Source(data, registry.label_formats), images, group)
    if splits.left_out:
        copies = counted(splits.left_out, "image")
        report("data", 1, f"left out {copies} with a copy in the validation or test images")
    if splits.related:  # Some training images share a `--group` value with the reported split.
        shared = f"{splits.report_on} shares its {group} with {counted(splits.related, 'image')}"
        report("data", 1, f"{shared} of the training set, so its AP may be too high")
    labels_digest = splits.train.labels_digest()
    data_digests = _data_digests(splits)
    config = {
        "data": data if data in BUILT_IN else str(Path(data).absolute()),
        "split": splits.report_on,
        "images": str(images.absolute()) if images else None,
        "group": group,
        "plugin": [str(plugin.absolute()) for plugin in plugins],
    }
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        earlier = _records_with_work(out)
        # One config scores every model here, so those that this call does not name count too.
        for name, record in earlier.items():
            if record.labels_digest != labels_digest:
                raise _mismatch_error(out / name, "another training set")
            _require_same_digests(out / name, record.data_digests, data_digests)
            if not record.data_digests:
                report(name, 1, "its record has no hashes of images or weights; assumed unchanged")
        jobs = []
        for (name, spec, requested_start), (weights, backbone) in zip(entries, starts, strict=True):
            wanted = TrainingRecord(
                start=requested_start or "published",
                budget=budget,
                labels_digest=labels_digest,
                data_digests=data_digests,
                model_digests=_model_digests(registry, spec, weights),
            )
            # Version 0.1 named a folder after the detector, whatever its backbone.
            has_old_name = spec.name in earlier and earlier[spec.name].start == wanted.start
            folder = out / (spec.name if has_old_name else name)
            record = earlier.get(folder.name, wanted)
            _require_same_model(folder, record, wanted)
            load_options = LoadOptions(
                weights=weights,
                published=requested_start is None,
                device=options.device,
                threads=options.threads,
                size=budget.size,
                class_names=splits.train.class_names,
                backbone=spec.backbone,
            )
            jobs.append((spec, load_options, backbone, folder, record))
        # Training starts only after every job has passed the checks above.
        for spec, load_options, backbone, folder, record in jobs:
            if not record.weights:
                write_record(folder / RECORD_FILE, record)
                _train_one(spec, load_options, backbone, splits, folder, record, report)
            finished = _write_config(out, config)
    return Training(out / CONFIG_FILE, finished)


def _images_digest(dataset: Dataset) -> str:
    """Return one hash of the contents of a dataset's images.

    `summarise` gives an error for an unreadable image, but `find_splits` has refused those already.
    """
    summaries = summarise(dataset.paths())
    return value_digest([summary.sha256 for summary in summaries if isinstance(summary, Summary)])


def _data_digests(splits: Splits) -> dict[str, str]:
    """Return hashes of the data other than the training labels, by their names in messages."""
    return {
        "training images": _images_digest(splits.train),
        "validation labels": splits.choose_on.labels_digest(),
        "validation images": _images_digest(splits.choose_on),
    }


def _model_digests(registry: Registry, spec: DetectorSpec, weights: Path | None) -> dict[str, str]:
    """Return hashes of the start weights and of third-party plugin code, where there are any."""
    digests = {}
    if weights:
        digests["start weights"] = weights_digest(weights, weight_files(weights, spec))
    plugin = registry.plugin_of(spec)
    if not plugin.built_in:  # an upgrade of detbench must not invalidate finished checkpoints
        digests["plugin code"] = value_digest([file_digest(file) for file in plugin.files()])
    return digests


def _records_with_work(out: Path) -> dict[str, TrainingRecord]:
    """Return the record of each folder that also holds a checkpoint or a state to resume."""
    return {
        path.parent.name: read_record(path, TrainingRecord)
        for path in sorted(out.glob(f"*/{RECORD_FILE}"))
        if list(path.parent.iterdir()) != [path]
    }


def _require_same_model(folder: Path, record: TrainingRecord, wanted: TrainingRecord) -> None:
    """Refuse a folder that was trained from another start, or with another budget or plugin."""
    # Weights are known by their content, so the file may have been moved or renamed.
    have_weights = all("start weights" in each.model_digests for each in (record, wanted))
    if record.start != wanted.start and not have_weights:
        raise _mismatch_error(folder, "another start")
    if record.budget != wanted.budget:
        raise _mismatch_error(folder, "another budget")
    _require_same_digests(folder, record.model_digests, wanted.model_digests)


def _require_same_digests(folder: Path, stored: dict[str, str], wanted: dict[str, str]) -> None:
    for name, digest in stored.items():
        if digest != wanted.get(name):
            raise _mismatch_error(folder, f"other {name}")


def _mismatch_error(folder: Path, difference: str) -> DetbenchError:
    return DetbenchError(
        f"{folder}: was trained with {difference}. Give another --out, or move that folder away."
    )


def _write_config(out: Path, config: dict[str, Any]) -> dict[str, TrainingRecord]:
    """Write the config that scores every finished model in the folder, and return their records."""
    finished = {name: record for name, record in _records_with_work(out).items() if record.weights}
    path = out / CONFIG_FILE
    earlier = read_record(path, dict[str, Any]) if path.exists() else {}
    # The models of earlier calls still need their plugins. A file given again may have moved.
    given_names = {Path(file).name for file in config["plugin"]}
    earlier_plugins = [
        file for file in earlier.get("plugin", []) if Path(file).name not in given_names
    ]
    config = config | {
        "detector": [f"{name}={name}/{record.weights}" for name, record in finished.items()],
        "plugin": [*(file for file in earlier_plugins if Path(file).exists()), *config["plugin"]],
    }
    write_record(path, {key: value for key, value in config.items() if value is not None})
    return finished


def _train_one(
    spec: DetectorSpec,
    load_options: LoadOptions,
    backbone: str | None,
    splits: Splits,
    folder: Path,
    record: TrainingRecord,
    report: Callable[[str, float, str], None],
) -> None:
    """Run one detector's training loop, keeping its record up to date in `folder`.

    `backbone` names the timm model whose ImageNet weights training starts from, if any.
    `load_options.backbone` is only the detector's default, for building a model without weights.
    """

    def validate(detector: Detector) -> float:
        """Return the AP on the images that choose the checkpoint, and record the best so far."""
        dataset = splits.choose_on
        collector = Collector(dataset, detector.class_names)
        for image, image_id in enumerate(dataset.image_ids):
            collector.add([image_id], detector.predict([read_image(dataset.path_of(image))]))
        ap = evaluate(dataset, collector.predictions()).metrics["AP"] or 0.0
        record.val_ap = max(ap, record.val_ap or 0.0)
        write_record(folder / RECORD_FILE, record)
        return ap

    def on_step(share: float, status: str) -> None:
        record.status = status
        record.wall_minutes = (time.monotonic() - started) / 60
        report(folder.name, share, status)

    assert spec.train is not None
    budget = record.budget
    # The clock includes the time that was spent before a resume.
    started = time.monotonic() - 60 * (record.wall_minutes or 0)
    job = TrainingJob(
        start=load_options,
        backbone=backbone,
        train=splits.train,
        validate=validate,
        epochs=budget.epochs,
        minutes=budget.minutes,
        batch=budget.batch,
        seed=budget.seed,
        folder=folder,
        report=on_step,
    )
    record.weights = spec.train(job).relative_to(folder).as_posix()
    write_record(folder / RECORD_FILE, record)
