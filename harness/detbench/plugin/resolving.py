"""From a request to a setting in which nothing is left open."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.files import read_record
from detbench.core.machine import default_threads
from detbench.plugin.bundle import bundle_in
from detbench.plugin.registry import Registry
from detbench.plugin.setting import PRECISIONS, Setting
from detbench.plugin.specs import DetectorSpec, ModelFile
from detbench.suppression.recipe import Recipe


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
