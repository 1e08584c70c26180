"""`detbench.load_detector`: load a detector in the caller's own process."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from detbench.commands.arguments import (
    ClassRules,
    PathLike,
    Texts,
    class_groups,
    documenting_axes,
    paths,
)
from detbench.core.errors import DetbenchError, Unsupported
from detbench.core.files import read_text
from detbench.models.detector import Detector, StagedDetector
from detbench.models.fingerprint import Fingerprinter
from detbench.models.imports import any_edited_in_memory
from detbench.models.loader import Loader
from detbench.models.registry import Registry
from detbench.models.resolving import (
    SettledCards,
    calibration_images,
    examined,
    require_takers,
    resolve,
)
from detbench.models.setting import LOADING_AXES, NATIVE, Setting, Task, parse_options, require_axes
from detbench.models.weights import find_weights
from detbench.models.wrappers import MergedDetector
from detbench.suppression.recipe import Recipe


@documenting_axes(LOADING_AXES)
def load_detector(
    name: PathLike,
    weights: PathLike | None = None,
    *,
    options: Mapping[str, object] | Sequence[str] | None = None,
    nms: PathLike | Recipe = NATIVE,
    class_names: Sequence[str] = (),
    class_map: ClassRules = None,
    max_detections: int | None = None,
    calibration: PathLike | Sequence[str] | None = None,
    card: PathLike | None = None,
    plugins: Texts = None,
    **axes: Any,
) -> Detector:
    """Load a detector in this process, just as `run` loads it to measure it.

    Args:
        name: `NAME`, `NAME=WEIGHTS` or the path of a model or bundle; see `list_plugins`.
        weights: A file, a folder, or a name such as a Hub id. Default: the published ones.
        options: Options for the plugin, as with `--option`.
        nms: `native`, `deploy`, `METHOD`, `METHOD:IOU`, a recipe's `.toml`, or a `Recipe`.
        class_names: The prompts of an open-vocabulary detector.
        class_map: Lets one class stand for several, in NMS and in `class_names`, as `--map` does.
        max_detections: For dense scenes: raises the detector's own cap on boxes per image.
        calibration: For int8: a folder of images, a list of them, or a `.txt` of paths.
        card: For a model that another tool exported: the `card.toml` of its row, which says how
            to feed the model and read its outputs. Default: the card beside the model, completed
            by what the latest run of that file on this machine found out.
        plugins: `.py` files to load.
        **axes: One value for any of these. A bundle keeps its own runtime, precision and tile.

    Raises:
        Unsupported: If the detector, runtime and hardware cannot work together.

    Example:
        >>> detector = detbench.load_detector("best.onnx", runtime="onnxruntime", nms="deploy")
        >>> [found] = detector.predict([detbench.read_image("photo.jpg")])
        >>> found.xyxy, found.scores, [detector.class_names[label] for label in found.labels]
    """
    require_axes(axes, LOADING_AXES)
    plugin_files = tuple(map(os.path.abspath, paths(plugins)))
    # Cached exports are keyed by the code on disk, which may no longer be the code that runs here.
    shares_exports = not any_edited_in_memory(reloaded=plugin_files)
    registry = Registry(plugin_files)
    task = Task(tuple(map(str, class_names)), class_groups(class_map), max_detections)
    name, inline_weights = registry.read_entry(name)
    spec = registry.detector(name)
    if missing := spec.missing():
        raise Unsupported(missing)

    axis_values = {axis: value for axis, value in axes.items() if value is not None}
    axis_values.setdefault("precision", "")  # An empty precision stands for the file's own.
    request = Setting(
        detector=name,
        weights=os.fspath(weights) if weights else inline_weights,
        options=_single_values(parse_options(options or {})),
        **axis_values,
        nms=nms.method if isinstance(nms, Recipe) else os.fspath(nms),
        recipe=nms if isinstance(nms, Recipe) else None,
        calibration=calibration_images(calibration) if calibration else (),
        card=read_text(os.fspath(card)) if card else "",
        plugins=plugin_files,
    )
    if spec.examine and not card and os.path.isfile(request.weights):
        request = replace(request, card=SettledCards(spec, Path(request.weights)).read())
    require_takers(request.options, [spec])
    setting = resolve(request, registry, examined(request, registry))
    setting = replace(setting, weights_path=str(find_weights(spec, setting.weights) or ""))

    fingerprint = Fingerprinter(registry, task)(setting)
    detector = Loader(setting, fingerprint, task, registry, shares_exports).load().detector
    # The loader has already wrapped a plain or tiled detector.
    if task.class_map and isinstance(detector, StagedDetector):
        return MergedDetector(detector, task.class_map)
    return detector


def _single_values(options: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the one value of each option, and refuse an option that has several."""
    for key, values in options.items():
        if len(values) != 1:
            raise DetbenchError(f"The option {key} takes one value here, not {len(values)}")
    return {key: value for key, [value] in options.items()}
