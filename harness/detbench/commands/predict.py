"""`detbench predict`: run a detector on images and videos, and save and draw what it finds.

The model is usually a bundle, which is the folder that `export` writes. A detector's recipe holds
its NMS settings, among them the score floor below which no box is decoded.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Exit, Option

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts, paths
from detbench.commands.exit_codes import FAILED
from detbench.commands.functions.load_detector import load_detector
from detbench.core.arrays import Pixels
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, counted
from detbench.core.files import output_folder
from detbench.models.bundle_record import Threshold, bundle_in
from detbench.models.detector import Detector, StagedDetector
from detbench.models.registry import Registry
from detbench.models.wrappers import TiledDetector
from detbench.reports.terminal import log, progress_bars, show
from detbench.ship.predicting import Predicted, find_sources, predict_files, readable_images
from detbench.suppression.recipe import DEPLOY_FLOOR

# The NMS methods in which a box of lower score never changes one of higher score.
UNAFFECTED_BY_WEAKER_BOXES = (
    "greedy",
    "agnostic",
    "diou",
    "soft-linear",
    "soft-gaussian",
    "matrix",
    "none",
)
# This many images with boxes are checked for scores outside 0 to 1. Set by judgement.
IMAGES_TO_SEE_SCORE_RANGE = 20


def predict(
    model: PathLike,
    *sources: PathLike,
    out: PathLike,
    threshold: float | None = None,
    device: str = "cpu",
    precision: str | None = None,
    plugin: Texts = None,
) -> Predicted:
    """Find objects in images and videos, and write a COCO file of the boxes and drawn copies.

    A file or frame that cannot be read is reported and skipped.

    Args:
        model: A bundle, or anything else that `load_detector` takes.
        *sources: Images, videos, and folders of them.
        out: An empty or new folder.
        threshold: The lowest score to keep, such as 0.5. Default: the bundle's, or else 0.25.
        device: `cpu`, `cuda` or `cuda:N`.
        precision: Default: the model's own.
        plugin: `.py` files to load.

    Example:
        >>> detbench.predict("shipped", "street.mp4", "photos", out="seen").boxes
    """
    if not sources:
        raise DetbenchError("Name an image, a video or a folder")
    if threshold is not None and not math.isfinite(threshold):
        raise DetbenchError(f"--threshold {threshold}: give a score, such as 0.5")
    folder = Path(out).expanduser()
    with output_folder(folder):
        files = find_sources([Path(source).expanduser() for source in sources])
        name, weights = Registry(paths(plugin)).read_entry(model)
        bundle = bundle_in(Path(weights).expanduser()) if weights else None
        if threshold is None and bundle and bundle.threshold:
            cutoff = bundle.threshold
        else:
            cutoff = Threshold(score=DEPLOY_FLOOR if threshold is None else threshold, goal="")
        detector = load_detector(
            f"{name}={weights}", device=device, precision=precision, plugins=plugin
        )
        for note in detector.notes:
            log(f"Note: {note}")
        names = list(detector.class_names)
        # A label with an empty name stands for no class, so its boxes are never kept.
        min_scores = [
            cutoff.by_class.get(name, cutoff.score) if name else math.inf for name in names
        ]

        def detect(image: Pixels) -> Detections:
            [detections] = detector.predict([image])
            if fault := detections.fault(len(names)):
                raise DetbenchError(f"{model}: {fault}")
            return detections

        def detect_above_threshold(image: Pixels) -> Detections:
            detections = detect(image)
            return detections[
                detections.scores >= [min_scores[label] for label in detections.labels]
            ]

        if threshold is not None and not 0 <= threshold <= 1:
            _set_score_floor(detector, min(threshold, DEPLOY_FLOOR), may_lower=True)
            _require_wider_scores(threshold, detect, readable_images(files))
        _set_score_floor(detector, min(min_scores), may_lower=threshold is not None)
        with progress_bars() as show_progress:
            on_progress = partial(show_progress, "predict")
            return predict_files(detect_above_threshold, names, files, folder, on_progress, log)


def _require_wider_scores(
    threshold: float, detect: Callable[[Pixels], Detections], images: Iterable[Pixels]
) -> None:
    """Refuse a threshold outside 0 to 1, unless the detector gives a score outside that range.

    A detector does not declare its range, so the first images in which it finds anything decide.
    If it finds nothing in any image, only log a note.
    """
    # A threshold such as 50 was probably meant in per cent.
    suggested = threshold / 100 if 1 < threshold <= 100 else float(threshold > 0)
    fix = f"Give a score from 0 to 1, such as --threshold {suggested:g}"
    has_scores = False
    non_empty = filter(len, map(detect, images))
    for detections in islice(non_empty, IMAGES_TO_SEE_SCORE_RANGE):
        if detections.scores.min() < 0 or detections.scores.max() > 1:
            return
        has_scores = True
    if has_scores:
        raise DetbenchError(f"--threshold {threshold:g}: is outside this detector's scores. {fix}")
    log(f"Note: --threshold {threshold:g} is outside most detectors' scores. {fix}")


def _set_score_floor(detector: Detector, threshold: float, may_lower: bool) -> None:
    """Move a detector's score floor to the threshold, where that gives the same boxes above it.

    A higher floor decodes far fewer boxes. With `may_lower`, the floor is also lowered,
    since a recipe may have a higher threshold built in.
    """
    staged = detector.detector if isinstance(detector, TiledDetector) else detector
    if not isinstance(staged, StagedDetector):
        return
    recipe = staged.recipe
    if may_lower:
        recipe = replace(recipe, score_floor=min(recipe.score_floor, threshold), class_floors={})
    if staged is detector and recipe.method in UNAFFECTED_BY_WEAKER_BOXES:
        recipe = replace(recipe, score_floor=max(recipe.score_floor, threshold))
    staged.recipe = recipe


def predict_command(
    model: Annotated[str, Argument(metavar="MODEL", help="A bundle, a model's file, or a name.")],
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Images, videos, folders.")],
    out: flags.NewFolder,
    threshold: Annotated[float | None, Option(help="Default: the bundle's, or 0.25.")] = None,
    device: flags.Device = "cpu",
    precision: Annotated[str | None, Option(help="Default: the model's own.")] = None,
    plugin: flags.Plugins = None,
) -> None:
    """Find objects in images and videos, and write COCO JSON and drawn copies."""
    with flags.cleaning_up_on_sigterm():
        predicted = flags.forward(predict, locals(), model, *sources)
    counts = f"{predicted.boxes:,} boxes in {counted(predicted.images, 'image')}"
    show(f"{counts}: {predicted.path}, with drawn copies beside it.")
    if predicted.failures:
        show(f"{counted(len(predicted.failures), 'file')} could not be read in full.")
        raise Exit(FAILED)
