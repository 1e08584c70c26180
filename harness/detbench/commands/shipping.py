"""`export` and `predict`"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from detbench.commands.arguments import PathLike, Texts, paths
from detbench.commands.detectors import load_detector
from detbench.core.arrays import Pixels
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, Shortfall, Unsupported
from detbench.core.files import output_folder, write_file
from detbench.models.bundle_record import Threshold, bundle_in
from detbench.models.detector import Detector, StagedDetector
from detbench.models.registry import Registry
from detbench.models.wrappers import TiledDetector
from detbench.reports.terminal import log, progress_bars
from detbench.ship.predicting import (
    Find,
    Predicted,
    find_sources,
    predict_files,
    readable_images,
)
from detbench.suppression.recipe import DEPLOY_FLOOR

if TYPE_CHECKING:
    from detbench.decide.decision import Decision
    from detbench.runs.row import Row
    from detbench.runs.run import Rows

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
IMAGES_TO_SEE_SCORE_RANGE = 20  # chosen; only images with boxes count


def export(
    run: Rows, *, out: PathLike, budget: str | Iterable[str] | None = None, plugin: Texts = None
) -> Path:
    """Write the row that `pick` names, with its score threshold, as a bundle that needs no torch.

    A row on torch is first measured on the nearest runtime that exports, as a new row of its run.
    So is a row for which a sweep found better NMS.

    Args:
        run: A run; or one row or `RUN:3`, which is written even if it misses the run's budget.
        out: An empty or new folder.
        budget: Terms as in `pick`, which become the run's budget. Default: the run's budget.
        plugin: `.py` files that the row needs, if they have not been named on this machine.

    Returns:
        The bundle's folder.

    Raises:
        Unsupported: If the detector has no model card.
        Shortfall: If nothing fits the budget, or the bundle does not give the row's boxes.

    Example:
        >>> folder = detbench.export("results/latest", budget="recall>=0.9", out="shipped")
        >>> detector = detbench.load_detector(folder)
    """
    from detbench.commands.deciding import given_budget, pick
    from detbench.reports.blocks import to_markdown
    from detbench.reports.bundles import readme_blocks
    from detbench.reports.outputs import write_reports
    from detbench.runs.planning.start import trusted_registry
    from detbench.runs.run import open_run, select_rows
    from detbench.ship.choosing import Choice, settle
    from detbench.ship.exporting import write_bundle

    with output_folder(folder := Path(out).expanduser()):
        terms = given_budget(budget)
        rows = select_rows(run)
        if len({row.run_folder for row in rows}) > 1:
            rows = [pick(rows, budget=budget).nearest]
        is_folder = isinstance(run, str | os.PathLike) and Path(run).expanduser().is_dir()
        registry = trusted_registry(rows[0].manifest.config.plugin, paths(plugin))
        measure = partial(_measure_again, plugin=plugin)
        earlier = open_run(rows[0].run_folder).store.requirements

        choice = Choice(terms, len(rows) == 1 and not is_folder, registry, measure, _refusal)
        shipped = settle(rows, choice)
        bundle = write_bundle(shipped, registry, folder)
        write_file(folder / "README.md", to_markdown(readme_blocks(bundle)))

    source = open_run(rows[0].run_folder)
    source.store.requirements.budget = shipped.budget.texts
    if source.store.requirements != earlier:
        try:
            source.store.save_requirements()
            write_reports(source)
        except OSError as error:
            log(f"{source.folder}: cannot keep this budget for its report ({error.strerror}).")
    return folder


def _measure_again(row: Row, changes: dict[str, str], plugin: Texts) -> Row:
    """Measure a row with another runtime or NMS, and return the new row."""
    from detbench.commands.running import run

    log(f"A bundle needs row {row.number} with {' and '.join(changes.values())}. Measuring that.")
    place = f"{row.run_folder}:{row.number}"
    extended = run(add_to=place, runtime=changes["runtime"], nms=changes.get("nms"), plugin=plugin)
    return extended.rows[extended.manifest.invocations[-1].requested[0] - 1]


def _refusal(decision: Decision, moved_to: Row | None) -> DetbenchError:
    """Word why a decision cannot be exported."""
    from detbench.reports.bundles import export_refusal

    row = decision.nearest
    is_shortfall = moved_to or not row.cannot_export or not decision.row
    return (Shortfall if is_shortfall else Unsupported)(export_refusal(decision, moved_to))


def predict(
    model: PathLike,
    *sources: PathLike,
    out: PathLike,
    threshold: float | None = None,
    device: str = "cpu",
    precision: str | None = None,
    plugin: Texts = None,
) -> Predicted:
    """Find objects in images and videos. Writes a COCO file of the boxes, and drawn copies.

    A file or frame that cannot be read is named, and costs only itself.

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
    with output_folder(folder := Path(out).expanduser()):
        files = find_sources([Path(source).expanduser() for source in sources])
        name, weights = Registry(paths(plugin)).read_entry(model)
        bundle = bundle_in(Path(weights).expanduser()) if weights else None
        cut = Threshold(score=DEPLOY_FLOOR if threshold is None else threshold, goal="")
        cut = bundle.threshold if bundle and bundle.threshold and threshold is None else cut
        detector = load_detector(
            f"{name}={weights}", device=device, precision=precision, plugins=plugin
        )
        for note in detector.notes:
            log(f"Note: {note}")
        names = list(detector.class_names)
        floors = [cut.by_class.get(name, cut.score) if name else math.inf for name in names]

        def find_all(image: Pixels) -> Detections:
            [found] = detector.predict([image])
            if fault := found.fault(len(names)):
                raise DetbenchError(f"{model}: {fault}")
            return found

        def find(image: Pixels) -> Detections:
            found = find_all(image)
            return found[found.scores >= [floors[label] for label in found.labels]]

        if threshold is not None and not 0 <= threshold <= 1:
            _decode_from(detector, min(threshold, DEPLOY_FLOOR), overrides_recipe=True)
            _require_wider_scores(threshold, find_all, readable_images(files))
        _decode_from(detector, min(floors), overrides_recipe=threshold is not None)
        with progress_bars() as show_progress:
            return predict_files(find, names, files, folder, partial(show_progress, "predict"), log)


def _require_wider_scores(threshold: float, find: Find, images: Iterable[Pixels]) -> None:
    """Refuse a threshold outside 0 to 1, unless the detector gives a score outside that range.

    A detector does not declare its range, so the first images in which it finds anything decide.
    """
    fraction = threshold / 100 if 1 < threshold <= 100 else float(threshold > 0)
    fix = f"Give a score from 0 to 1, such as --threshold {fraction:g}"
    has_scores = False
    for found in islice(filter(len, map(find, images)), IMAGES_TO_SEE_SCORE_RANGE):
        if found.scores.min() < 0 or found.scores.max() > 1:
            return
        has_scores = True
    if has_scores:
        raise DetbenchError(f"--threshold {threshold:g}: is outside this detector's scores. {fix}")
    log(f"Note: --threshold {threshold:g} is outside most detectors' scores. {fix}")


def _decode_from(detector: Detector, threshold: float, overrides_recipe: bool) -> None:
    """Move a detector's score floor to the threshold, where that gives the same boxes above it.

    A higher floor decodes far fewer boxes. With `overrides_recipe`, the floor is also lowered,
    since a recipe may have a higher threshold built in.
    """
    staged = detector.detector if isinstance(detector, TiledDetector) else detector
    if not isinstance(staged, StagedDetector):
        return
    recipe = staged.recipe
    if overrides_recipe:
        recipe = replace(recipe, score_floor=min(recipe.score_floor, threshold), class_floors={})
    if staged is detector and recipe.method in UNAFFECTED_BY_WEAKER_BOXES:
        recipe = replace(recipe, score_floor=max(recipe.score_floor, threshold))
    staged.recipe = recipe
