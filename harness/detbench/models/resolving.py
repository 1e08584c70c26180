"""Turn a request into a complete setting, before anything is loaded.

A request is a `Setting` as the user wrote it, with blanks. Resolving fills these from the model's
file and from defaults. This module also chooses the images for int8 calibration, and caches cards.
A card is TOML that says how to feed a model that another tool exported, and how to read its
outputs.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from detbench.core.dataset import Dataset
from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.files import read_record, read_text, value_digest, write_file
from detbench.core.machine import default_threads
from detbench.data.image_files import list_files
from detbench.models.bundle_record import bundle_in
from detbench.models.registry import Registry
from detbench.models.setting import PRECISIONS, Setting
from detbench.models.specs import DetectorSpec, ModelFile
from detbench.models.weights import weight_files, weights_digest
from detbench.suppression.recipe import Recipe

CALIBRATION_IMAGES = 32  # Set by judgement: the most images that int8 is calibrated on.
LATEST = "latest"  # the trial key under which a model's newest card is also stored


def calibration_images(source: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """Return the absolute paths of up to `CALIBRATION_IMAGES` images, evenly spaced in the source.

    The source is a folder, a list of paths, or a `.txt` file of paths relative to that file.
    """
    if not isinstance(source, str | os.PathLike):
        images = list(source)
    elif (path := Path(source).expanduser()).suffix == ".txt":
        lines = [line.strip() for line in read_text(path).splitlines()]
        images = [str(path.parent / line) for line in lines if line]
    else:
        images = list_files(path)
    if not images:
        raise DetbenchError(f"{source}: no images to calibrate on")
    step = max(1, len(images) // CALIBRATION_IMAGES)
    chosen = images[::step][:CALIBRATION_IMAGES]
    return tuple(os.path.abspath(image) for image in chosen)


def identified(request: Setting, registry: Registry) -> DetectorSpec:
    """Return the detector that a request's weights are for, which may not be the one it names."""
    spec = registry.detector(request.detector)
    weights = _local_weights(request)
    return registry.detector(spec.identify(weights)) if spec.identify and weights else spec


def examined(
    request: Setting, registry: Registry, examples: Callable[[], Dataset | None] = lambda: None
) -> ModelFile:
    """Return what a request's weights file says about itself, such as its runtime and precision.

    `examples` gives labelled images, on which a plugin may try out guesses about the model's card.
    """
    spec = identified(request, registry)
    weights = _local_weights(request)
    if weights and (bundle := bundle_in(weights)):
        return ModelFile(
            runtime=bundle.runtime,
            precision=bundle.precision,
            tile=bundle.tile,
            licence=bundle.licence,
        )
    if weights and spec.examine and not spec.missing():
        return spec.examine(weights, request.card, examples)
    return ModelFile()


def _local_weights(request: Setting) -> Path | None:
    """Return the path of a request's weights, if they are a file or folder that exists."""
    path = Path(request.weights).expanduser().absolute()
    return path if request.weights and not request.is_untrained and path.exists() else None


def resolve(request: Setting, registry: Registry, file: ModelFile) -> Setting:
    """Check a request's names, read its recipe file, and fill in what it leaves open.

    The request's own values come first, then those of its weights `file`, and then the defaults.
    """
    spec = identified(request, registry)
    setting = replace(
        with_recipe_file(request),
        detector=spec.name,
        options={key: value for key, value in request.options.items() if spec.takes(key)},
        card=file.card,
        runtime=registry.runtime(request.runtime or file.runtime or spec.runtime).name,
        precision=request.precision or file.precision or "fp32",
        tile=_tile_size(request.tile, file.tile),
        threads=request.threads or default_threads(),
    )
    if setting.precision not in PRECISIONS:
        raise DetbenchError(
            f"Unknown precision {setting.precision!r}. Choose from {', '.join(PRECISIONS)}."
        )
    registry.nms_method(setting.recipe_for(Recipe()).method)
    return setting


def _tile_size(requested: int | None, from_file: int | None) -> int | None:
    """Choose the tile size. A 0 is kept only where it turns off a bundle's own tiling."""
    if requested is None:
        return from_file
    return requested if from_file else requested or None


def require_takers(keys: Iterable[str], specs: Sequence[DetectorSpec]) -> None:
    """Refuse an option that none of these detectors takes."""
    for key in keys:
        if not any(spec.takes(key) for spec in specs):
            known = [option for spec in specs for option in spec.options or ()]
            names = some_of([spec.name for spec in specs]) or "this run"
            raise DetbenchError(f"--option {key}: is no option of {names}.{suggestion(key, known)}")


def with_recipe_file(setting: Setting) -> Setting:
    """Copy a recipe file's values into the setting, so that later edits cannot change it."""
    if setting.recipe is not None or not setting.nms.endswith(".toml"):
        return setting
    return replace(setting, recipe=read_record(Path(setting.nms).expanduser(), Recipe))


class SettledCards:
    """The cache of the cards that were inferred for one model file by trying it on images.

    Each card is stored under a trial key, which is a hash of the images and labels that were tried.
    """

    def __init__(self, spec: DetectorSpec, weights: Path) -> None:
        contents = weights_digest(weights, weight_files(weights, spec))
        self._folder = cache_folder() / "cards" / value_digest([spec.name, contents])

    def read(self, trial_key: str = LATEST) -> str:
        """Return the card for a trial key, by default the latest card, or "" if there is none."""
        path = self._folder / f"{trial_key}.toml"
        return read_text(path) if path.exists() else ""

    def write(self, trial_key: str, card: str) -> None:
        """Store a card under a trial key, and as the latest for commands that have no labels."""
        for key in (trial_key, LATEST):
            write_file(self._folder / f"{key}.toml", card)
