"""From a cell's stored chunks to its lines of results.csv."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detbench.analysis import latency
from detbench.analysis.bootstrap import Resampled, ap_interval, resample
from detbench.analysis.replay import Packed
from detbench.core.dataset import Predictions
from detbench.core.files import replacing
from detbench.datasets.classes import require_common_class, unpredictable_note
from detbench.datasets.frames import to_frame
from detbench.metrics.cross_check import SAMPLE_PHOTOS, cross_check
from detbench.metrics.evaluation import evaluate
from detbench.metrics.masks import has_masks
from detbench.run.chunks import STAGES, TIMINGS
from detbench.run.columns import write_table
from detbench.run.folder import Run
from detbench.run.records import Cell, Facts

BUSY_CORES, THROTTLED = 0.25, 0.02  # on average over a row's photos
Line = dict[str, Any]


def planned_line(run: Run, cell: Cell, index: int) -> Line:
    """What is known before anything runs."""
    fields = "detector family licence device runtime precision threads batch size note"
    data, nms = run.manifest.data, cell.nms[index]
    return {name: getattr(cell, name) for name in fields.split()} | {
        "row": cell.first_row + index,
        "weights": cell.weights.removeprefix(f"{Path.cwd()}{os.sep}"),  # tables get shared
        "nms": Path(nms).name if nms.endswith(".toml") else nms,
        "dataset": data.name,
        "split": data.split,
        "images": data.images,
        "status": cell.verdict,
    }


def stored_predictions(run: Run, cell: Cell, index: int, facts: Facts) -> Predictions:
    lookup = require_common_class(facts.class_names, run.dataset, cell.detector)
    found = Packed.join([chunk.found(index) for chunk in run.chunks(cell)])
    masks = [mask for chunk in run.chunks(cell) for mask in chunk.masks(index)]
    column = np.array(masks, object) if masks and len(masks) == len(found.scores) else None
    note = unpredictable_note(facts.class_names, lookup, run.dataset)
    return replace(found.predictions(run.dataset, lookup, column), notes=(note,) if note else ())


def score(run: Run, number: int, predictions: Predictions) -> tuple[Line, Resampled, pd.DataFrame]:
    """Store a row's predictions, score them, and check the scores against pycocotools."""
    with replacing(run.row_folder(number) / "predictions.parquet") as scratch:
        to_frame(predictions).to_parquet(scratch, index=False)
    dataset = predictions.dataset
    evaluations = [evaluate(dataset, predictions)]
    if predictions.masks is not None and has_masks(dataset):
        evaluations.append(evaluate(dataset, predictions, masks=True))
    sample = None if run.manifest.config.cross_check_all else SAMPLE_PHOTOS
    check = max(cross_check(each, sample) for each in evaluations)
    notes = list(predictions.notes)
    densest, cap = dataset.objects_per_cell()[2].max(), evaluations[0].protocol.max_detections
    if densest > cap:
        notes.append(
            f"A photo has {densest} objects of one class, and COCO's AP counts {cap} boxes. "
            "Score the row's predictions with `detbench evaluate --max-detections`."
        )
    if check.photos < len(dataset):
        notes.append(f"Cross-checked on a seeded sample of {check.photos} photos.")
    if not check.agrees:
        notes.insert(0, f"Differs from pycocotools by {check.gap:.1e}.")
    resampled = resample(evaluations[0])
    _, low, high = ap_interval(resampled)
    line = evaluations[0].metrics | {
        "status": "ok" if check.agrees else "failed",
        "note": " ".join(notes),
        "AP_low": low,
        "AP_high": high,
        "mask_AP": evaluations[1].metrics["AP"] if evaluations[1:] else None,
        "cross_check_gap": check.gap,
        "cross_check_images": check.photos,
    }
    return line, resampled, evaluations[0].per_class


def measured(run: Run, cell: Cell, index: int, number: int, repeats: int) -> Line:
    """How a row ran: the workers' facts, and the statistics of its timed calls."""
    pieces = [
        (r, chunk.facts(), chunk.timings(index))
        for r in range(repeats)
        for chunk in run.chunks(cell, r)
    ]
    machines = Counter(facts.hardware for _, facts, _ in pieces)
    [(hardware, _)] = machines.most_common(1)
    own = [facts for _, facts, _ in pieces if facts.hardware == hardware]
    line: Line = {
        name: getattr(own[0], name) for name in ("hardware", "provider", "threads", "parameters")
    }
    line["gflops"] = next((facts.gflops for _, facts, _ in pieces if facts.gflops), None)
    if own[0].recipes:
        recipe = own[0].recipe(index)
        line |= {"nms_method": recipe.method, "nms_iou": recipe.iou}
        line |= {"score_floor": recipe.score_floor, "max_detections": recipe.max_detections}
    if not own[0].provider:
        line["runtime"] = "own"
    if not run.manifest.config.timing:
        return line

    calls = pd.DataFrame(np.concatenate([timings for *_, timings in pieces]), columns=TIMINGS)
    counts = [len(timings) for *_, timings in pieces]
    calls.insert(0, "repeat", np.repeat([repeat + 1 for repeat, *_ in pieces], counts))
    calls["hardware"] = np.repeat([facts.hardware for _, facts, _ in pieces], counts)
    calls = calls.astype({"image": int, "photos": int})
    write_table(run.row_folder(number) / "timings.csv", calls)
    calls = calls[calls["hardware"] == hardware]
    line |= _latency(calls) | {
        "allocator": own[0].allocator,
        "load_s": np.median([facts.load_s for facts in own]),
        "first_call_ms": np.median([facts.first_call_ms for facts in own]),
        "peak_mb": max(facts.peak_mb for facts in own),
        "gpu_peak_mb": max(facts.gpu_peak_mb or 0 for facts in own) or None,
        "flags": " ".join(_flags(own, calls)),
    }
    if len(machines) > 1:
        line["note"] = f"Ran on {len(machines)} kinds of hardware; times are from {hardware} alone."
    elif line["p50_ms"] != line["p50_ms"] and not cell.untrained:
        line["note"] = (
            f"p50 needs {latency.FEWEST_SAMPLES[50]} timed calls; there were {len(calls)}."
        )
    return line


def _latency(calls: pd.DataFrame) -> Line:
    whole = calls.dropna(subset="total_ms")
    repeats = [own.to_numpy() for _, own in whole.groupby("repeat")["total_ms"]]
    line: Line = {"samples": len(calls), "repeats": calls["repeat"].nunique()}
    line |= {
        f"{stage}_ms": calls[f"{stage}_ms"].median()
        for stage in STAGES
        if calls[f"{stage}_ms"].notna().any()
    }
    for percent in latency.FEWEST_SAMPLES:
        names = (f"p{percent}{bound}_ms" for bound in ("", "_low", "_high"))
        line |= dict(zip(names, latency.percentile(repeats, percent), strict=True))
    if len(whole):
        line["images_per_s"] = 1000 * whole["photos"].sum() / whole["total_ms"].sum()
    return line


def _flags(facts: list[Facts], calls: pd.DataFrame) -> list[str]:
    # The system counts processor time in ticks, so a short row is judged as if it took a second.
    seconds = max(1.0, sum(each.load.seconds for each in facts))
    spare_cores = max(0, facts[0].cores - facts[0].threads)
    raised = {
        "busy": sum(each.load.others_s for each in facts) / seconds > BUSY_CORES + spare_cores / 2,
        "throttled": sum(each.load.throttled_s for each in facts) / seconds > THROTTLED,
        "drifting": any(
            latency.drifts(own.dropna().to_numpy())
            for _, own in calls.groupby("repeat")["total_ms"]
        ),
    }
    return [flag for flag, is_raised in raised.items() if is_raised]
