"""From a config to the dataset and the cells, with every check that can come before the work."""

import hashlib
import math
import platform
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from detbench.core.compiled import in_threads
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, Unavailable
from detbench.core.files import digest_of
from detbench.core.images import verified_size
from detbench.datasets.loading import BUILT_IN, load_dataset
from detbench.datasets.photos import require_photos
from detbench.datasets.splits import NoSuchSplit
from detbench.plugin import loading
from detbench.plugin.registry import Registry
from detbench.plugin.specs import PRECISIONS, UNTRAINED
from detbench.run.config import RunConfig
from detbench.run.machine import has_bf16, this_machine
from detbench.run.process import accelerators
from detbench.run.records import PREDICTIONS, Cell, DataFacts, Manifest
from detbench.suppression.recipe import Recipe

DEFAULT_DETECTORS = ("faster-rcnn-r50", "retinanet-r50", "fcos-r50", "yolov8n", "detr-r50")
DEFAULT_PHOTOS = 50
MAX_ROWS = 2000
PACKAGES = """detbench numpy numba pillow pycocotools torch torchvision timm transformers
    ultralytics onnxruntime onnxruntime-gpu openvino nncf""".split()


def open_data(config: RunConfig, say: Callable[[str], None]) -> Dataset:
    """The photos to run on. With none named, `config` is changed to say which were taken."""
    if config.data is None:
        try:
            load_dataset("coco-val2017", limit=config.limit or DEFAULT_PHOTOS)
            config.data, config.limit = "coco-val2017", config.limit or DEFAULT_PHOTOS
        except Unavailable:
            say("COCO's host cannot be reached, so this run uses `sample`, a built-in smoke test.")
            config.data = "sample"
    return read_data(config, config.limit, photos=_needs_photos(config))


def read_data(config: RunConfig, limit: int | None, photos: bool) -> Dataset:
    return load_dataset(
        config.data or "",
        split=config.split,
        images=config.images,
        limit=limit,
        classes=config.classes,
        class_map=config.map,
        photos=photos,
    )


def _needs_photos(config: RunConfig) -> bool:
    return any(entry.partition("=")[0] != PREDICTIONS for entry in config.detector or [""])


def make_plan(config: RunConfig, dataset: Dataset, command: str, on_cluster: bool) -> Manifest:
    """Check everything, fetch weights, and list the cells."""
    registry = Registry(config.plugin)
    _check_names(config, registry, on_cluster)
    settings = list(_settings(config, registry, on_cluster))
    entries = list(dict.fromkeys(config.detector or DEFAULT_DETECTORS))
    axes = (entries, settings, config.threads, config.batch, config.size, config.nms)
    if (rows := math.prod(len(axis) or 1 for axis in axes)) > MAX_ROWS:
        raise DetbenchError(f"That is {rows:,} rows; the limit is {MAX_ROWS:,}")
    if not dataset.objects.required.any():
        raise DetbenchError(f"The {len(dataset)} photos of {dataset.name} have no objects to score")
    photos: list[str] = []
    if _needs_photos(config):
        require_photos(dataset)
        photos = _digests([str(dataset.path_of(image)) for image in range(len(dataset))])
    calibration = _calibration(config, set(photos)) if "int8" in config.precision else []

    cells: list[Cell] = []
    for entry in entries:
        for cell in _cells_of(entry, config, settings, registry):
            first_row = cells[-1].first_row + len(cells[-1].nms) if cells else 1
            cells.append(replace(cell, number=len(cells) + 1, first_row=first_row))
    files = [*config.plugin, *(each for each in config.nms if each.endswith(".toml")), *calibration]
    return Manifest(
        command=command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        config=config,
        machine=this_machine(),
        versions={"python": platform.python_version(), **loading.versions_of(PACKAGES)},
        data=DataFacts(
            dataset.name,
            dataset.split,
            len(dataset),
            str(dataset.image_root.absolute()),
            list(dataset.categories),
            dataset.labels_digest(),
            hashlib.sha256("".join(photos).encode()).hexdigest() if photos else "",
        ),
        file_sha256=dict(zip(files, _digests(files), strict=True)),
        calibration=calibration,
        cells=cells,
    )


def _digests(files: list[str]) -> list[str]:
    blocks = [files[at : at + 64] for at in range(0, len(files), 64)]
    hashed = in_threads(lambda block: [digest_of(Path(file)) for file in block], blocks)
    return [digest for block in hashed for digest in block]


def _check_names(config: RunConfig, registry: Registry, on_cluster: bool) -> None:
    for name in {entry.partition("=")[0] for entry in config.detector} - {PREDICTIONS}:
        registry.detector(name)
    for name in config.runtime:
        registry.runtime(name)
    for written in config.nms:
        registry.nms_method(loading.choose_recipe(written, Recipe()).method)
    for name in set(config.precision).difference(PRECISIONS):
        raise DetbenchError(f"Unknown precision {name!r}. Choose from {', '.join(PRECISIONS)}.")
    for name in set(config.device) - {"cpu"}:
        if not on_cluster and name not in (found := accelerators(*config.plugin)):
            raise DetbenchError(f"No device {name!r}. Found: {', '.join(['cpu', *found])}.")
    if config.repeats > 1 and not config.timing:
        raise DetbenchError("--repeats times the rows again, so it cannot go with --no-timing")


def _settings(
    config: RunConfig, registry: Registry, on_cluster: bool
) -> Iterator[tuple[str, str, str]]:
    """Device, runtime and precision. An empty runtime is the detector's own."""
    chosen = config.device, config.runtime, config.precision
    axes = (
        dict.fromkeys(axis or [usual])
        for axis, usual in zip(chosen, ("cpu", "", "fp32"), strict=True)
    )
    yield from product(*axes)
    if config.survey and not any(chosen):
        if "openvino" in registry.runtimes:
            yield "cpu", "openvino", "bf16" if has_bf16() else "fp32"
        if not on_cluster and "cuda" in accelerators(*config.plugin):
            yield from product(["cuda"], [""], ["fp32", "fp16"])


def _cells_of(
    entry: str, config: RunConfig, settings: list[tuple[str, str, str]], registry: Registry
) -> Iterator[Cell]:
    name, _, written = entry.partition("=")
    if name == PREDICTIONS:
        if not written or not Path(written).exists():
            raise DetbenchError(f"{entry}: write predictions=FILE, with a file that exists")
        digest = digest_of(Path(written))
        yield Cell(
            detector=name, weights=written, weights_path=written, weights_sha256=digest, nms=[""]
        )
        return
    spec = registry.detector(name)
    base = Cell(detector=spec.name, family=spec.family, licence=spec.licence, weights=written)
    base.nms, base.untrained = list(dict.fromkeys(config.nms or ["native"])), written == UNTRAINED
    if missing := spec.missing():
        base.verdict, base.note = "skipped", missing
    else:
        try:
            path, base.published = loading.find_weights(spec, written or None)
            if path:
                base.weights_path, base.weights_sha256 = str(path), loading.weights_digest(path)
        except Unavailable as error:
            base.note = str(error)
            base.verdict, base.untrained = ("failed", False) if config.detector else ("", True)
    sizes: list[int | None] = [*config.size] or [None]
    axes = sizes, settings, config.threads or [loading.default_threads()], config.batch or [1]
    for size, (device, runtime, precision), threads, batch in dict.fromkeys(product(*axes)):
        cell = replace(base, device=device, runtime=runtime or spec.runtime, precision=precision)
        yield replace(cell, threads=threads, batch=batch, size=size)


def _calibration(config: RunConfig, scored: set[str]) -> list[str]:
    """Photos for int8: the user's, or else the training split's. None of them is scored."""
    if config.calibration:
        photos = loading.calibration_photos(config.calibration)
    elif config.data in BUILT_IN:
        return []
    else:
        try:
            train = load_dataset(config.data or "", split="train", images=config.images)
        except NoSuchSplit:
            return []
        photos = loading.calibration_photos([str(train.path_of(at)) for at in range(len(train))])
    for photo in photos:
        verified_size(photo)
    unseen = [
        photo
        for photo, digest in zip(photos, _digests(photos), strict=True)
        if digest not in scored
    ]
    if config.calibration and len(unseen) < len(photos):
        twin = next(photo for photo in photos if photo not in unseen)
        raise DetbenchError(f"{twin} is also scored. Calibrate on other photos.")
    return unseen


def require_same_plan(stored: Manifest, now: Manifest, folder: Path) -> None:
    """Refuse to resume a run whose rows would no longer mean the same."""
    changes = [
        f"the setting {name}"
        for name in RunConfig.__struct_fields__
        if name != "timeout" and getattr(stored.config, name) != getattr(now.config, name)
    ]
    changes += ["the labels"] * (stored.data.labels_sha256 != now.data.labels_sha256)
    changes += ["the photos"] * (stored.data.photos_sha256 != now.data.photos_sha256)
    for was, is_now in ((stored.file_sha256, now.file_sha256), (stored.versions, now.versions)):
        changes += [name for name in was if was[name] != is_now.get(name)]
    for old, new in zip(stored.cells, now.cells, strict=False):
        if not old.verdict and old.weights_sha256 != new.weights_sha256:
            changes.append(f"the weights of {old.detector}")
    rows = [
        [(c.detector, c.device, c.runtime, c.precision, c.threads) for c in m.cells]
        for m in (stored, now)
    ]
    if changes := changes or ["this machine's cores or devices"] * (rows[0] != rows[1]):
        raise DetbenchError(
            f"Cannot resume {folder}. Changed: {', '.join(dict.fromkeys(changes))}."
        )
