"""The images that int8 is calibrated on."""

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

CALIBRATION_IMAGES = 32


def calibration_images(source: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """An even spread of the images in a folder, a list, or a text file of paths."""
    if not isinstance(source, str | os.PathLike):
        images = list(source)
    elif (path := Path(source).expanduser()).suffix == ".txt":
        lines = [line.strip() for line in read_text(path).splitlines()]
        images = [str(path.parent / line) for line in lines if line]
    else:
        images = list_files(path)
    if not images:
        raise DetbenchError(f"{source}: no images to calibrate on")
    chosen = images[:: max(1, len(images) // CALIBRATION_IMAGES)][:CALIBRATION_IMAGES]
    return tuple(os.path.abspath(image) for image in chosen)


def identified(request: Setting, registry: Registry) -> DetectorSpec:
    """The detector that a request's weights really are."""
    spec, weights = registry.detector(request.detector), _local_weights(request)
    return registry.detector(spec.identify(weights)) if spec.identify and weights else spec


def examined(
    request: Setting, registry: Registry, examples: Callable[[], Dataset | None] = lambda: None
) -> ModelFile:
    """What a request's weights say of themselves."""
    spec, weights = identified(request, registry), _local_weights(request)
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
    path = Path(request.weights).expanduser().absolute()
    return path if request.weights and not request.is_untrained and path.exists() else None


def resolve(request: Setting, registry: Registry, file: ModelFile) -> Setting:
    """Check a setting's names, read its recipe file, and fill in what it leaves open."""
    spec = identified(request, registry)
    setting = replace(
        with_recipe_file(request),
        detector=spec.name,
        options={key: value for key, value in request.options.items() if spec.takes(key)},
        card=file.card,
        runtime=registry.runtime(request.runtime or file.runtime or spec.runtime).name,
        precision=request.precision or file.precision or "fp32",
        tile=_tile(request.tile, file.tile),
        threads=request.threads or default_threads(),
    )
    if setting.precision not in PRECISIONS:
        raise DetbenchError(
            f"Unknown precision {setting.precision!r}. Choose from {', '.join(PRECISIONS)}."
        )
    registry.nms_method(setting.recipe_for(Recipe()).method)
    return setting


def _tile(asked: int | None, of_file: int | None) -> int | None:
    """Settle the tile size. A 0 stays only where it turns off a bundle's own tiles."""
    if asked is None:
        return of_file
    return asked if of_file else asked or None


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


LATEST = "latest"


class SettledCards:
    """One file's cards, by a hash of the images and labels that each was tried on."""

    def __init__(self, spec: DetectorSpec, weights: Path) -> None:
        contents = weights_digest(weights, weight_files(weights, spec))
        self._folder = cache_folder() / "cards" / value_digest([spec.name, contents])

    def read(self, trial_key: str = LATEST) -> str:
        """Return the card that these trials settled, or by default the latest; or else nothing."""
        path = self._folder / f"{trial_key}.toml"
        return read_text(path) if path.exists() else ""

    def write(self, trial_key: str, card: str) -> None:
        """Keep a card for these trials, and as the one for commands that have no labels."""
        for key in (trial_key, LATEST):
            write_file(self._folder / f"{key}.toml", card)
