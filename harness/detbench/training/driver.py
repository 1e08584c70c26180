"""Fine-tune several detectors under one budget, and write a config that `detbench run` takes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pandas as pd

from detbench.core.errors import DetbenchError, Unavailable, counted
from detbench.core.files import read_record, write_record
from detbench.core.images import read_image
from detbench.core.tables import Tabular
from detbench.core.telemetry import opt_out
from detbench.datasets.loading import BUILT_IN, Source
from detbench.datasets.predictions.collector import Collector
from detbench.metrics.evaluation import evaluate
from detbench.plugin.detector import Detector
from detbench.plugin.registry import Registry
from detbench.plugin.specs import DetectorSpec, LoadOptions, TrainingJob
from detbench.plugin.weights import find_weights
from detbench.training.splits import Splits, find_splits

TIMM, SCRATCH = "timm:", "scratch"
RECORD = "training.json"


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
    splits = find_splits(Source(data, registry.label_formats), images)
    if splits.left_out:
        copies = counted(splits.left_out, "image")
        report("data", 1, f"left out {copies} with a copy in a split that chooses or is reported")
    digest = splits.train.labels_digest()
    for (name, spec, written), (weights, backbone) in zip(named, starts, strict=True):
        folder, wanted = out / name, TrainingRecord(written or "published", budget, digest)
        earlier = out / spec.name / RECORD  # 0.1 named its folder as it was asked for
        if earlier.exists() and read_record(earlier, TrainingRecord).start == wanted.start:
            folder = earlier.parent
        record = _claim(folder, wanted)
        if not record.weights:
            start = LoadOptions(
                weights=weights,
                published=written is None,
                device=options.device,
                threads=options.threads,
                size=budget.size,
                class_names=splits.train.class_names,
                backbone=spec.backbone,
            )
            _train_one(spec, start, backbone, splits, folder, record, report)
        records = {
            path.parent.name: read_record(path, TrainingRecord)
            for path in sorted(out.glob(f"*/{RECORD}"))
        }
        records = {name: done for name, done in records.items() if done.weights}
        config = {
            "data": data if data in BUILT_IN else str(Path(data).absolute()),
            "split": splits.report_on,
            "detector": [f"{name}={name}/{done.weights}" for name, done in records.items()],
            "plugin": [str(plugin.absolute()) for plugin in plugins],
        }
        write_record(
            out / "run.toml", config | ({"images": str(images.absolute())} if images else {})
        )
    return Training(out / "run.toml", records)


def _claim(folder: Path, wanted: TrainingRecord) -> TrainingRecord:
    path = folder / RECORD
    if not path.exists() or list(folder.iterdir()) == [path]:  # no work to lose
        write_record(path, wanted)
    found = read_record(path, TrainingRecord)
    for field in ("start", "budget", "labels_digest"):
        if getattr(found, field) != getattr(wanted, field):
            what = field.replace("labels_digest", "training set")
            raise DetbenchError(f"{folder}: was trained with another {what}. Give another --out.")
    return found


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
