"""Format the result of an NMS sweep.

A *recipe* is an NMS method with its IoU threshold, score threshold (`floor`) and maximum detections
(`cap`). A sweep ranks recipes on some of the images, and checks the best on the rest.
"""

from detbench.decide.assessment import Assessment
from detbench.decide.decision import stored_budget
from detbench.decide.nms_sweep import Sweep
from detbench.reports.blocks import Block, Table
from detbench.reports.figures import EMPTY, change, figure, is_missing, points
from detbench.reports.terms import score_text, term_sentences, threshold_sentence
from detbench.runs.store.sweep_record import ClassPoint, SweepRecord, Trial

MAX_RECIPES_SHOWN = 10  # set by judgement; the row's own recipe is shown too, wherever it ranks
MAX_CLASSES_SHOWN = 15  # set by judgement


def sweep_blocks(record: SweepRecord) -> list[Block]:
    """Lay out the best recipes, and whether one of them replaces the row's own."""
    trials = record.trials
    tuning, held_out = record.images
    shown = [
        trial for rank, trial in enumerate(trials) if rank < MAX_RECIPES_SHOWN or trial.is_measured
    ]
    headers = ["method", "IoU", "floor", "cap", "tuning AP", "AP", "AP50", "recall", "NMS ms"]
    opening = (
        f"The best of {len(trials)} recipes on {tuning} tuning images. The other columns are from "
        f"the {held_out} images that were held out."
    )
    table = Table(headers, [_trial_line(trial) for trial in shown])
    return [opening, table, _conclusion(record)]


def _trial_line(trial: Trial) -> list[str]:
    """Return one recipe's cells. The recipe that the row was measured with is marked `(own)`."""
    recipe = trial.iou, trial.score_floor, trial.max_detections
    return [
        f"{trial.method} (own)" if trial.is_measured else trial.method,
        *(EMPTY if is_missing(value) else f"{value:g}" for value in recipe),
        *map(points, (trial.tuning_ap, trial.ap, trial.ap50, trial.recall)),
        f"{trial.nms_ms:.3f}",
    ]


def _conclusion(record: SweepRecord) -> str:
    """Say whether the best recipe's gain on the held-out images is significant."""
    best = record.trials[0]
    if best.is_measured:
        return "No recipe beats the row's own."
    name = best.method if is_missing(best.iou) else f"{best.method} at IoU {best.iou:g}"
    gain = f"Against the row's own recipe, {name} changes held-out AP by {change(record.gain)}"
    if record.clear:
        return f"{gain}, which is clear, so it is chosen."
    upper_bound = record.gain[2]
    verdict = "a loss" if upper_bound is not None and upper_bound < 0 else "within noise"
    return f"{gain}. That is {verdict}, so the row's own stays."


def threshold_blocks(sweep: Sweep) -> list[Block]:
    """State the thresholds that the swept row now ships with, and what they give in each class."""
    record = sweep.record
    own_terms = stored_budget([sweep.row]).of_kind("threshold")
    assessment = Assessment(sweep.row, own_terms)
    assessment.point = sweep.threshold
    notes = term_sentences(assessment)
    if own_terms:
        notes.append(
            "The run's budget chooses the threshold, so --goal is not used. To change that, give "
            "other terms to `export --budget`."
        )
    if not sweep.threshold.is_usable:
        return [f"No threshold gives {record.goal}, so the recipe keeps its floor.", notes]
    overall, *classes = record.points
    classes.sort(key=lambda point: -point.objects)
    closing = (
        f"The calibration error (ECE) of scores from 0.1 up is {figure(record.calibration_error)}."
    )
    if len(classes) > MAX_CLASSES_SHOWN:
        closing += f" sweep.json has all {len(classes)} classes."
    lines = [_point_line(point) for point in (overall, *classes[:MAX_CLASSES_SHOWN])]
    return [
        threshold_sentence(sweep.threshold.as_record()),
        notes,
        Table(["class", "objects", "threshold", "precision", "recall"], lines),
        closing,
    ]


def _point_line(point: ClassPoint) -> list[object]:
    threshold = EMPTY if point.threshold is None else score_text(point.threshold)
    return [point.name, point.objects, threshold, points(point.precision), points(point.recall)]
