"""`export` and `predict`"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from detbench.api.arguments import PathLike, Texts, paths, texts
from detbench.api.detectors import load_detector
from detbench.core.arrays import Pixels
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, Shortfall, some_of
from detbench.core.files import require_no_files, write_file
from detbench.plugin.bundle import Threshold, bundle_in
from detbench.plugin.detector import StagedDetector
from detbench.render.terminal import log, progress_bars
from detbench.shipping.predicting import Predicted, named_files, predict_files
from detbench.suppression.recipe import DEPLOY_FLOOR

if TYPE_CHECKING:
    from detbench.plugin.registry import Registry
    from detbench.results.row import Row
    from detbench.results.run import Rows

MOST_AP_LOST = 0.01


def export(
    run: Rows, *, out: PathLike, budget: str | Iterable[str] | None = None, plugin: Texts = None
) -> Path:
    """Write a measured row as a bundle, which `load_detector` runs without torch.

    A row on torch is first measured on the nearest runtime that exports, as a new row of its run.

    Args:
        run: A row or `RUN:3`; or a run with one row, or that a search made.
        out: An empty or new folder.
        budget: Terms as in `pick`, which the exported row must meet. Default: its search's.
        plugin: `.py` files that the row needs, if they have not been named on this machine.

    Returns:
        The bundle's folder.

    Raises:
        Unsupported: If the detector has no model card.
        Shortfall: If the row misses the budget, or the bundle does not give the row's boxes.

    Example:
        >>> folder = detbench.export("results/latest:3", out="shipped")
        >>> detector = detbench.load_detector(folder)
    """
    from detbench.decide.budget import parse_budget
    from detbench.measure.start import trusted_registry
    from detbench.render.blocks import to_markdown
    from detbench.render.bundles import readme_blocks
    from detbench.render.picks import missed
    from detbench.shipping.exporting import write_bundle

    require_no_files(folder := Path(out).expanduser())
    row, searched_for = _one_row(run)
    limits = parse_budget(texts(budget) or searched_for)
    registry = trusted_registry(row.manifest.config.plugin, paths(plugin))
    if row.setting.is_file or not registry.runtime(row.setting.runtime).export:
        row = _nearest_exported(row, registry, plugin)
    if misses := [missed(limit, row) for limit in limits if limit.miss(row)]:
        raise Shortfall(f"Row {row.number}, {row.name}, is not written: {', and '.join(misses)}.")
    bundle = write_bundle(row, registry, folder)
    write_file(folder / "README.md", to_markdown(readme_blocks(bundle)))
    return folder


def _one_row(run: Rows) -> tuple[Row, list[str]]:
    """And if it won a search, that search's budget."""
    from detbench.results.run import search_winner, select_rows

    rows = select_rows(run)
    search, winner = rows[0].stored.run.search(), search_winner(rows)
    if search and winner:
        return winner, search.budget
    if search and search.budget and len(rows) == len(rows[0].manifest.rows):
        folder = rows[0].run_folder
        raise Shortfall(f"{folder}: its search found nothing that fits. Name a row: {folder}:ROW.")
    scored = [row for row in rows if row.can_ship] or rows[:1]
    if len(scored) > 1:
        folder = scored[0].run_folder
        choices = some_of([f"{row.number} ({row.name})" for row in scored], 8)
        raise DetbenchError(
            f"{folder}: which row? Write {folder}:ROW, with one of {choices}. `detbench pick` "
            "names the best."
        )
    return scored[0], []


def _nearest_exported(row: Row, registry: Registry, plugin: Texts) -> Row:
    """The same setting on the first runtime that exports it, if that loses no accuracy."""
    from detbench.api.running import run
    from detbench.decide.ranking import ap_change
    from detbench.render.formats import change
    from detbench.shipping.exporting import loader_of, require_exportable

    require_exportable(row, loader_of(row, registry).source().cannot_export)
    runtimes = [spec for spec in registry.runtimes.values() if spec.export and not spec.missing()]
    suits = {
        spec.name: row.setting.device.partition(":")[0] in spec.preferred_on for spec in runtimes
    }
    causes = ["No runtime that exports is installed; add openvino or onnxruntime."]
    for name in sorted(suits, key=suits.__getitem__, reverse=True):
        log(f"Row {row.number} runs on {row.setting.runtime}. Measuring the same on {name}.")
        extended = run(add_to=f"{row.run_folder}:{row.number}", runtime=name, plugin=plugin)
        nearest = extended.rows[extended.manifest.invocations[-1].requested[0] - 1]
        if not nearest.is_scored:
            causes = [caveat.text for caveat in nearest.caveats]
            continue
        if (loss := ap_change(row, nearest)).value < -MOST_AP_LOST and not loss.high >= 0:
            raise Shortfall(
                f"On {name} its AP changes by {change(loss)}. To take that even so, export "
                f"{row.run_folder}:{nearest.number}."
            )
        log(f"That is row {nearest.number}, with a change in AP of {change(loss)}.")
        return nearest
    raise Shortfall(f"Row {row.number}, {row.name}, has no exported form. {' '.join(causes)}")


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

    A file that cannot be read is named, and costs only itself.

    Args:
        model: A bundle, or anything else that `load_detector` takes.
        *sources: Images, videos, and folders of them.
        out: An empty or new folder.
        threshold: The lowest score to keep. Default: the bundle's, or else 0.25.
        device: `cpu`, `cuda` or `cuda:N`.
        precision: Default: the model's own.
        plugin: `.py` files to load.

    Example:
        >>> detbench.predict("shipped", "street.mp4", "photos", out="seen").boxes
    """
    folder, bundle = Path(out).expanduser(), bundle_in(Path(model).expanduser())
    require_no_files(folder)
    if not sources:
        raise DetbenchError("Name an image, a video or a folder")
    files = named_files([Path(source).expanduser() for source in sources])
    cut = Threshold(score=DEPLOY_FLOOR if threshold is None else threshold, goal="")
    cut = bundle.threshold if bundle and bundle.threshold and threshold is None else cut
    detector = load_detector(model, device=device, precision=precision, plugins=plugin)
    names = list(detector.class_names)
    floors = [cut.by_class.get(name, cut.score) if name else float("inf") for name in names]
    if isinstance(detector, StagedDetector):  # which then decodes far fewer boxes
        lowest = max(detector.recipe.score_floor, min(floors))
        detector.recipe = replace(detector.recipe, score_floor=lowest)

    def find(image: Pixels) -> Detections:
        [found] = detector.predict([image])
        if fault := found.fault(len(names)):
            raise DetbenchError(f"{model}: {fault}")
        return found[found.scores >= [floors[label] for label in found.labels]]

    with progress_bars() as show_progress:
        return predict_files(find, names, files, folder, partial(show_progress, "predict"), log)
