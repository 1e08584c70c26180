"""From names to a detector that is ready to predict."""

import hashlib
import inspect
import os
from collections.abc import Iterable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from detbench.core.compiled import usable_cores
from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError, Unsupported
from detbench.core.files import digest_of, read_record, read_text
from detbench.core.images import read_image
from detbench.core.telemetry import opt_out
from detbench.datasets.photos import list_files
from detbench.plugin.detector import Detector, StagedDetector
from detbench.plugin.registry import Registry
from detbench.plugin.specs import (
    PRECISIONS,
    UNTRAINED,
    DetectorSpec,
    LoadOptions,
    Prepared,
    RuntimeOptions,
)
from detbench.suppression.recipe import DEPLOY_FLOOR, Recipe

CALIBRATION_PHOTOS = 32


class Weights(NamedTuple):
    path: Path | None
    published: bool = False


def default_threads() -> int:
    """One per physical core that this process may use."""
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """The version of each package that is installed."""
    found = {}
    for package in packages:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def find_weights(spec: DetectorSpec, written: str | None) -> Weights:
    """Turn `=WEIGHTS` into something on disk, downloading if need be."""
    if written is None and spec.needs_weights:
        raise DetbenchError(f"{spec.name} has no weights of its own: write {spec.name}=WEIGHTS")
    if written == UNTRAINED or (written is None and spec.weights is None):
        return Weights(None)
    if written is None:
        assert spec.weights is not None
        return Weights(spec.weights.fetch(), published=True)
    if (path := Path(written).expanduser()).exists():
        return Weights(path.absolute())
    if source := spec.find_weights and spec.find_weights(written):
        return Weights(source.fetch())
    raise DetbenchError(f"{written}: no such file or folder of weights for {spec.name}")


def weights_digest(path: Path) -> str:
    """A hash of the weights, and of the files that share their stem and so describe them."""
    if path.is_dir():
        return digest_of(path)
    beside = [
        each for each in sorted(path.parent.iterdir()) if each.name.startswith(f"{path.stem}.")
    ]
    kin = [each for each in beside if each != path and each.suffix in (".toml", ".data")]
    digests = [digest_of(each) for each in (path, *kin)]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if kin else digests[0]


def choose_recipe(written: str, native: Recipe) -> Recipe:
    """Read `native`, `deploy`, `METHOD`, `METHOD:IOU` or the path of a saved recipe."""
    if written == "native":
        return native
    if written == "deploy":
        return replace(native, score_floor=max(native.score_floor, DEPLOY_FLOOR))
    if written.endswith(".toml"):
        return read_record(Path(written).expanduser(), Recipe)
    method, _, iou = written.partition(":")
    try:
        return replace(native, method=method, iou=float(iou) if iou else native.iou)
    except ValueError:
        raise DetbenchError(f"--nms {written}: write METHOD:IOU, such as greedy:0.6") from None


def calibration_photos(source: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """An even spread of the photos in a folder, a list, or a text file of paths."""
    if not isinstance(source, str | os.PathLike):
        photos = list(source)
    elif (path := Path(source).expanduser()).suffix == ".txt":
        photos = [
            str(path.parent / line.strip()) for line in read_text(path).splitlines() if line.strip()
        ]
    else:
        photos = list_files(path)
    if not photos:
        raise DetbenchError(f"{source}: no photos to calibrate on")
    chosen = photos[:: max(1, len(photos) // CALIBRATION_PHOTOS)][:CALIBRATION_PHOTOS]
    return [os.path.abspath(photo) for photo in chosen]


def prepare_process(registry: Registry, runtime: str) -> None:
    """Set what libraries read while they are imported."""
    opt_out()
    for name, value in registry.runtime(runtime).environment.items():
        os.environ.setdefault(name, value)


def apply_runtime(
    registry: Registry,
    spec: DetectorSpec,
    detector: Detector,
    options: LoadOptions,
    *,
    runtime: str | None,
    precision: str,
    batch: int = 1,
    calibration: Sequence[str] = (),
) -> Prepared | None:
    """Swap the detector's networks for the runtime's. A plain detector has none to swap."""
    if not isinstance(detector, StagedDetector):
        if runtime not in (None, spec.runtime) or precision != "fp32":
            raise Unsupported(f"{spec.name} is a plain detector, which brings its own runtime")
        return None
    chosen = registry.runtime(runtime or spec.runtime)
    if missing := chosen.missing():
        raise Unsupported(missing)
    prepared = chosen.prepare(
        detector,
        RuntimeOptions(
            device=options.device,
            precision=precision,
            threads=options.threads or default_threads(),
            batch=batch,
            cache=cache_folder() / "exports" / _export_key(spec, detector, options, batch),
            calibration=(lambda: map(read_image, calibration)) if calibration else None,
            calibration_key=_short_hash([digest_of(Path(photo)) for photo in calibration]),
        ),
    )
    detector.networks = dict(prepared.networks)
    return prepared


def _short_hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _export_key(
    spec: DetectorSpec, detector: StagedDetector, options: LoadOptions, batch: int
) -> str:
    # The adapter's source is part of the key, so that editing a plugin cannot reuse a stale export.
    modules = {inspect.getmodule(kind) for kind in type(detector).__mro__}
    files = {getattr(module, "__file__", None) for module in modules}
    return _short_hash(
        [
            (spec.name, options.size, batch, list(detector.class_names), options.published),
            options.weights and weights_digest(options.weights),
            versions_of(("detbench", *spec.requires)),
            sorted(digest_of(Path(file)) for file in files if file and os.path.isfile(file)),
        ]
    )


def load_detector(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    device: str = "cpu",
    runtime: str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    batch: int = 1,
    size: int | None = None,
    nms: str | os.PathLike[str] | Recipe = "native",
    class_names: Sequence[str] = (),
    calibration: str | os.PathLike[str] | Sequence[str] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> Detector:
    """Load a detector in this process, with the settings that `detbench run` takes.

    `class_names` are the prompts of an open-vocabulary detector. `calibration` is a folder or list
    of photos for int8. An exported runtime is built for batches of exactly `batch`.
    """
    registry = Registry(plugins)
    name, _, inline = name.partition("=")
    spec = registry.detector(name)
    if missing := spec.missing():
        raise Unsupported(missing)
    if precision not in PRECISIONS:
        raise DetbenchError(f"Unknown precision {precision!r}. Choose from {PRECISIONS}.")
    prepare_process(registry, runtime or spec.runtime)
    found = find_weights(spec, os.fspath(weights) if weights else inline or None)
    options = LoadOptions(
        weights=found.path,
        published=found.published,
        device=device,
        threads=threads,
        size=size,
        class_names=class_names,
    )
    detector = spec.load(options)
    photos = calibration_photos(calibration) if calibration else ()
    apply_runtime(
        registry, spec, detector, options,
        runtime=runtime, precision=precision, batch=batch, calibration=photos,
    )  # fmt: skip
    if isinstance(detector, StagedDetector):
        recipe = nms if isinstance(nms, Recipe) else choose_recipe(os.fspath(nms), detector.recipe)
        detector.recipe, detector.method = recipe, registry.nms_method(recipe.method)
    elif nms != "native":
        raise Unsupported(f"{name} is a plain detector, which does its own NMS")
    return detector
