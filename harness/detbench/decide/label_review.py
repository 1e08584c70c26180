"""Use a run's stored predictions to find labels that are likely wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detbench.core.dataset import LEFT_OUT, Dataset
from detbench.core.errors import DetbenchError, some_of
from detbench.data.classes import match_classes, merge_classes
from detbench.data.ids import UNKNOWN, find_files, find_ids
from detbench.decide.ranking import best_of_each_model
from detbench.metrics.evaluation import evaluate
from detbench.metrics.suspect_labels import Suspect, find_suspects
from detbench.runs.row import Row

MOST_DETECTORS = 6  # set by judgement
LEAST_AP50_SHARE = 0.5  # of the best AP50; set by judgement: a weaker detector would only add noise


def voting_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the best row of each model that is good enough to judge labels."""
    best = best_of_each_model([row for row in rows if row.can_ship])
    least = LEAST_AP50_SHARE * max((row.accuracy.metrics["AP50"] for row in best), default=0)
    return [row for row in best if row.accuracy.metrics["AP50"] >= least][:MOST_DETECTORS]


def suspects_in(dataset: Dataset, rows: Sequence[Row], most: int | None = None) -> list[Suspect]:
    """Return at most `most` suspect labels of a dataset, the likeliest first.

    The dataset may have been edited or exported again since the run, so its images and classes are
    matched to the run's by name. Only the images that the run scored are judged.
    """
    if not (chosen := voting_rows(rows)):
        raise DetbenchError(f"{rows[0].run_folder}: no row has boxes to judge labels by")
    scored = chosen[0].dataset
    class_map = chosen[0].manifest.config.map
    if class_map and dataset.class_names != scored.class_names:
        dataset = merge_classes(dataset, class_map)
    images = find_ids(scored.image_ids, dataset.image_ids)
    if scored is not dataset and all(scored.files) and all(dataset.files):
        images = find_files(scored.files, dataset.files)  # exporters number images anew
    if (images == UNKNOWN).all():
        raise DetbenchError(
            f"{rows[0].run_folder} has none of these images: it scored {some_of(scored.files, 2)}, "
            f"while these are {some_of(dataset.files, 2)}. Give its --split."
        )
    shared = np.unique(images[images != UNKNOWN])
    subset = dataset.select(shared)
    positions = np.where(images == UNKNOWN, LEFT_OUT, np.searchsorted(shared, images))
    labels = match_classes(scored.class_names, subset)
    evaluations = [
        evaluate(
            subset, replace(row.stored.predictions().renumbered(positions, labels), dataset=subset)
        )
        for row in chosen
    ]
    return find_suspects(evaluations, most)
