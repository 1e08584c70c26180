"""Ranking planted label errors, beside cleanlab's ObjectLab on the same predictions.

    python benchmarks/suspects.py RUN... [--skip 50] [--trials 20]

Each RUN has two or more detectors. ObjectLab ranks images, so both are judged by the average
precision of a ranking of images. The labels' own errors count against both. `--skip` leaves out the
first images.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.object_detection.rank import get_label_quality_scores

import detbench
from common import show
from detbench.decide.label_review import voting_rows
from detbench.metrics.suspect_labels import find_suspects

SPOILT_SHARE = 0.25  # of the images, each with one error


def planted(rng, dataset):
    """The dataset with objects removed, renamed and moved; and which images have one."""
    objects = dataset.objects
    label, xywh, stays = objects.label.copy(), objects.xywh.copy(), np.ones(len(objects), bool)
    images = np.unique(objects.image[objects.required])
    images = rng.choice(images, round(SPOILT_SHARE * len(images)), replace=False)
    for number, image in enumerate(images):
        row = rng.choice(np.flatnonzero((objects.image == image) & objects.required))
        if number % 3 == 0:
            stays[row] = False
        elif number % 3 == 1:
            label[row] = rng.choice(objects.label[objects.label != label[row]])
        else:
            xywh[row, :2] += xywh[row, 2:] * rng.uniform(0.15, 0.35, 2) * rng.choice([-1, 1], 2)
    spoilt = replace(dataset, objects=replace(objects, label=label, xywh=xywh).take(stays))
    return spoilt, np.isin(np.arange(len(dataset)), images)


def ours(dataset, predictions):
    worst = dict.fromkeys(dataset.image_ids, 0.0)
    evaluations = [detbench.evaluate(dataset, replace(p, dataset=dataset)) for p in predictions]
    for suspect in reversed(find_suspects(evaluations)):
        worst[suspect.image_id] = suspect.score
    return np.array(list(worst.values()))


def objectlab(dataset, predictions):
    labels, found = [], []
    for image in range(len(dataset)):
        own, seen = (boxes.take(boxes.image == image) for boxes in (dataset.objects, predictions))
        labels.append({"bboxes": detbench.boxes.xywh_to_xyxy(own.xywh), "labels": own.label})
        rows = np.column_stack([detbench.boxes.xywh_to_xyxy(seen.xywh), seen.scores])
        found.append(np.empty(len(dataset.class_names), object))
        found[-1][:] = [None] * len(found[-1])
        for label in range(len(found[-1])):
            found[-1][label] = rows[seen.label == label]
    return -get_label_quality_scores(labels, found, verbose=False)


def average_precision(rng, suspicion, is_spoilt):
    hits = is_spoilt[np.lexsort([rng.random(len(suspicion)), -suspicion])]
    return 100 * (np.cumsum(hits) / np.arange(1, len(hits) + 1))[hits].mean()


def trials(rows, images, seeds, with_objectlab=True):
    clean = rows[0].dataset.select(images)
    predictions = [row.stored.predictions().within(clean) for row in rows]
    for seed in seeds:
        dataset, is_spoilt = planted(rng := np.random.default_rng(seed), clean)
        rankings = {
            ("detbench", f"first {count}"): ours(dataset, predictions[:count])
            for count in range(2, len(rows) + 1)
        }
        for row, found in zip(rows, predictions, strict=True):
            rankings["detbench", row.label.detector] = ours(dataset, [found])
            if with_objectlab:
                rankings["ObjectLab", row.label.detector] = objectlab(dataset, found)
        yield {
            name: average_precision(rng, ranking, is_spoilt) for name, ranking in rankings.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    for folder in arguments.runs:
        rows = voting_rows(detbench.open_run(folder).rows)
        images = rows[0].dataset.seeded_order()[arguments.skip :]
        table = pd.DataFrame(trials(rows, images, range(1000, 1000 + arguments.trials)))
        show(
            {Path(folder).name: tool, "detectors": name, "AP": own.mean(), "error": own.sem()}
            for (tool, name), own in sorted(table.items(), key=lambda item: item[0])
        )


if __name__ == "__main__":
    main()
