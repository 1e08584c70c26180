"""Ask a run's detectors about some labels, which may have been edited since the run."""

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

MOST_DETECTORS = 6
WORTH_A_VOTE = 0.5  # of the best AP50


def witnesses(rows: Sequence[Row]) -> list[Row]:
    """The best row of each model that is good enough to judge labels."""
    best = best_of_each_model([row for row in rows if row.can_ship])
    least = WORTH_A_VOTE * max((row.accuracy.metrics["AP50"] for row in best), default=0)
    return [row for row in best if row.accuracy.metrics["AP50"] >= least][:MOST_DETECTORS]


def suspects_in(dataset: Dataset, rows: Sequence[Row], most: int | None = None) -> list[Suspect]:
    """On those of its images that the rows were scored on."""
    if not (chosen := witnesses(rows)):
        raise DetbenchError(f"{rows[0].run_folder}: no row has boxes to judge labels by")
    scored, class_map = chosen[0].dataset, chosen[0].manifest.config.map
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
    places = np.where(images == UNKNOWN, LEFT_OUT, np.searchsorted(shared, images))
    labels = match_classes(scored.class_names, subset)
    evaluations = [
        evaluate(
            subset, replace(row.stored.predictions().renumbered(places, labels), dataset=subset)
        )
        for row in chosen
    ]
    return find_suspects(evaluations, most)
