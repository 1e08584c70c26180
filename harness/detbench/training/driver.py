"""Fine-tune several detectors under one budget, and write a config that `detbench run` takes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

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

TIMM, SCRATCH = "timm:", "scratch"
RECORD = "training.json"
CONFIG = "run.toml"


class Budget(msgspec.Struct, frozen=True, omit_defaults=True):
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
    """How one checkpoint was made. It has `weights` once the job is done."""

    start: str
    budget: Budget
    labels_digest: str
    weights: str = ""
    val_ap: float | None = None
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
    """A file for `run`, which measures every checkpoint on the split that had no say in it."""
    records: dict[str, TrainingRecord]
    """By detector."""

    @property
    def table(self) -> pd.DataFrame:
        lines = [
            (name, record.start, str(self.config.parent / name / record.weights), record.val_ap)
            for name, record in self.records.items()
        ]
        return pd.DataFrame(lines, columns=["detector", "start", "weights", "val_AP"])


def _named(registry: Registry, entry: str) -> tuple[str, DetectorSpec, str | None]:
    """The name that the result will have, which says its backbone; the detector; and its start."""
    name, _, start = entry.partition("=")
    spec = registry.detector(name)
    start = start or (f"{TIMM}{spec.backbone}" if spec.backbone else "")
    if spec.on_backbone and start.startswith(TIMM):
        return spec.on_backbone(start.removeprefix(TIMM)), spec, start
    if spec.on_backbone and spec.identify and start and Path(start).exists():
        return spec.identify(Path(start)), spec, start
    return spec.name, spec, start or None


def starting_point(spec: DetectorSpec, written: str | None) -> tuple[Path | None, str | None]:
    """The weights to start from, or else the timm backbone, if any."""
    if missing := spec.missing():
        raise DetbenchError(missing)
    if spec.train is None:
        raise DetbenchError(f"{spec.name} cannot be trained here. See `detbench list`.")
    others = f"{spec.name}={TIMM}resnet18.a1_in1k, {spec.name}={SCRATCH} or {spec.name}=WEIGHTS"
    if written == SCRATCH or (written or "").startswith(TIMM):
        return None, None if written == SCRATCH else str(written).removeprefix(TIMM)
    if written is None and spec.weights is None:
        raise DetbenchError(f"{spec.name} has no published weights. Write {others}.")
    try:
        return find_weights(spec, written or ""), None
    except Unavailable as error:
        raise Unavailable(f"{error}\nOr write {others}.") from None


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
    """Train each in turn. The same call again skips those that are done and resumes the rest."""
    opt_out()
    registry = Registry(plugins)
    named = [_named(registry, entry) for entry in detectors]
    if not named:
        raise DetbenchError("Name a detector to train")
    if len({name for name, *_ in named}) < len(named):
        raise DetbenchError("Name each detector once; give another --out for another start")
    starts = [starting_point(spec, written) for _, spec, written in named]
    splits = find_splits(Source(data, registry.label_formats), images, group)
    if splits.left_out:
        copies = counted(splits.left_out, "image")
        report("data", 1, f"left out {copies} with a copy in a split that chooses or is reported")
    if splits.related:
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
            _require_same_data(out / name, record, labels_digest, data_digests)
            if not record.data_digests:
                report(name, 1, "its record has no hashes of images or weights; assumed unchanged")
        jobs = []
        for (name, spec, written), (weights, backbone) in zip(named, starts, strict=True):
            wanted = TrainingRecord(
                start=written or "published",
                budget=budget,
                labels_digest=labels_digest,
                data_digests=data_digests,
                model_digests=_model_digests(registry, spec, weights),
            )
            # Version 0.1 named a folder after the detector, whatever its backbone.
            is_named_so = spec.name in earlier and earlier[spec.name].start == wanted.start
            folder = out / (spec.name if is_named_so else name)
            record = earlier.get(folder.name, wanted)
            _require_same_model(folder, record, wanted)
            start = LoadOptions(
                weights=weights,
                published=written is None,
                device=options.device,
                threads=options.threads,
                size=budget.size,
                class_names=splits.train.class_names,
                backbone=spec.backbone,
            )
            jobs.append((spec, start, backbone, folder, record))
        for spec, start, backbone, folder, record in jobs:
            if not record.weights:
                write_record(folder / RECORD, record)
                _train_one(spec, start, backbone, splits, folder, record, report)
            finished = _write_config(out, config)
    return Training(out / CONFIG, finished)


def _data_digests(splits: Splits) -> dict[str, str]:
    def images_digest(paths: list[str]) -> str:
        summaries = summarise(paths)
        return value_digest([found.sha256 for found in summaries if isinstance(found, Summary)])

    return {
        "training images": images_digest(splits.train.paths()),
        "validation labels": splits.choose_on.labels_digest(),
        "validation images": images_digest(splits.choose_on.paths()),
    }


def _model_digests(registry: Registry, spec: DetectorSpec, weights: Path | None) -> dict[str, str]:
    digests = {}
    if weights:
        digests["start weights"] = weights_digest(weights, weight_files(weights, spec))
    plugin = registry.plugin_of(spec)
    if not plugin.built_in:  # an upgrade of detbench must not turn finished checkpoints away
        digests["plugin code"] = value_digest([file_digest(file) for file in plugin.files()])
    return digests


def _records_with_work(out: Path) -> dict[str, TrainingRecord]:
    """Return the record of each folder that also holds a checkpoint or a state to resume."""
    return {
        path.parent.name: read_record(path, TrainingRecord)
        for path in sorted(out.glob(f"*/{RECORD}"))
        if list(path.parent.iterdir()) != [path]
    }


def _require_same_data(
    folder: Path, record: TrainingRecord, labels_digest: str, data_digests: dict[str, str]
) -> None:
    if record.labels_digest != labels_digest:
        raise _trained_otherwise(folder, "another training set")
    _require_same_digests(folder, record.data_digests, data_digests)


def _require_same_model(folder: Path, record: TrainingRecord, wanted: TrainingRecord) -> None:
    # Weights are known by their content, so the file may have been moved or renamed.
    have_weights = all("start weights" in each.model_digests for each in (record, wanted))
    if record.start != wanted.start and not have_weights:
        raise _trained_otherwise(folder, "another start")
    if record.budget != wanted.budget:
        raise _trained_otherwise(folder, "another budget")
    _require_same_digests(folder, record.model_digests, wanted.model_digests)


def _require_same_digests(folder: Path, stored: dict[str, str], wanted: dict[str, str]) -> None:
    for name, digest in stored.items():
        if digest != wanted.get(name):
            raise _trained_otherwise(folder, f"other {name}")


def _trained_otherwise(folder: Path, difference: str) -> DetbenchError:
    return DetbenchError(
        f"{folder}: was trained with {difference}. Give another --out, or move that folder away."
    )


def _write_config(out: Path, config: dict[str, Any]) -> dict[str, TrainingRecord]:
    """Write the config that scores every finished model in the folder, and return their records."""
    finished = {name: record for name, record in _records_with_work(out).items() if record.weights}
    path = out / CONFIG
    earlier = read_record(path, dict[str, Any]) if path.exists() else {}
    # The models of earlier calls still need their plugins. A file given again may have moved.
    given = {Path(file).name for file in config["plugin"]}
    kept = [file for file in earlier.get("plugin", []) if Path(file).name not in given]
    config = config | {
        "detector": [f"{name}={name}/{record.weights}" for name, record in finished.items()],
        "plugin": [*(file for file in kept if Path(file).exists()), *config["plugin"]],
    }
    write_record(path, {key: value for key, value in config.items() if value is not None})
    return finished


def _train_one(
    spec: DetectorSpec,
    start: LoadOptions,
    backbone: str | None,
    splits: Splits,
    folder: Path,
    record: TrainingRecord,
    report: Callable[[str, float, str], None],
) -> None:
    def validate(detector: Detector) -> float:
        dataset = splits.choose_on
        collector = Collector(dataset, detector.class_names)
        for image, image_id in enumerate(dataset.image_ids):
            collector.add([image_id], detector.predict([read_image(dataset.path_of(image))]))
        ap = evaluate(dataset, collector.predictions()).metrics["AP"] or 0.0
        record.val_ap = max(ap, record.val_ap or 0.0)
        write_record(folder / RECORD, record)
        return ap

    def on_step(share: float, status: str) -> None:
        record.status, record.wall_minutes = status, (time.monotonic() - started) / 60
        report(folder.name, share, status)

    assert spec.train is not None
    budget, started = record.budget, time.monotonic() - 60 * (record.wall_minutes or 0)
    job = TrainingJob(
        start=start,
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
    write_record(folder / RECORD, record)
