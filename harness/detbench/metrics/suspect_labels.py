"""Find labels that are likely missing, misnamed or misplaced, from what detectors agree on.

The detectors' scores are calibrated to probabilities, and their boxes are fused into one consensus
box for each thing that they saw. A consensus box that no label explains is evidence of an error. If
it overlaps a label that no box supports, that label is suspected of being misnamed (another class)
or misplaced (the same class). Otherwise a label is suspected of being missing.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from detbench.core.arrays import Floats, Ints, run_starts
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.compiled import kernel
from detbench.core.dataset import Boxes, Id, Objects
from detbench.metrics.evaluation import IGNORED, Evaluation

# Set by judgement: a detection that is less likely to be right is left out.
LEAST_PROBABILITY = 0.02
# Set by judgement: a suspect with a lower score is not listed.
LEAST_SCORE = 0.05
SAME_OBJECT_IOU = 0.5  # the usual threshold for a match
# Set by judgement: boxes that overlap less are unrelated.
LEAST_OVERLAP = 0.15
# Set by judgement: between these IoUs, a label's fit rises from 0 (misplaced) to 1.
FIT_IOUS = (0.4, 0.8)
# Set by judgement: a missing label ranks a little lower, because its only evidence is an
# unexplained box. The other kinds also have an unsupported label.
MISSING_WEIGHT = 0.8
NO_OBJECT = -1

Kind = Literal["missing", "misnamed", "misplaced"]


class Suspect(msgspec.Struct, frozen=True, kw_only=True):
    """A label that a person should check."""

    image_id: Id
    image: str
    bbox: list[float]
    """The x, y, width and height of the label, or of the object that seems to lack one."""
    kind: Kind
    score: float
    """A number from 0 to 1 that ranks the suspects. It is not a probability."""
    label: str | None
    """The class in the labels, or `None` if the label is missing."""
    seen_as: str
    """The class that the detectors saw."""
    seen_bbox: list[float]
    detectors: int
    """How many detectors saw it."""


def find_suspects(evaluations: Sequence[Evaluation], most: int | None = None) -> list[Suspect]:
    """Return up to `most` suspect labels, the likeliest first.

    The evaluations are of different detectors on the same dataset.
    """
    dataset = evaluations[0].dataset
    objects = dataset.objects
    boxes, probability, detector_counts = _consensus(evaluations)
    scores, blamed_objects = _score_disagreements(boxes, probability, objects, len(dataset))

    suspects: list[Suspect] = []
    listed_objects = set()
    for box in np.argsort(-scores, kind="stable").tolist():
        if scores[box] < LEAST_SCORE or len(suspects) == most:
            break
        blamed = blamed_objects[box]
        if blamed in listed_objects:
            continue
        kind: Kind = "missing"
        xywh = boxes.xywh[box]
        label = None
        if blamed != NO_OBJECT:
            listed_objects.add(blamed)
            kind = "misplaced" if boxes.label[box] == objects.label[blamed] else "misnamed"
            xywh = objects.xywh[blamed]
            label = dataset.class_names[objects.label[blamed]]
        image = int(boxes.image[box])
        suspects.append(
            Suspect(
                image_id=dataset.image_ids[image],
                image=dataset.files[image],
                bbox=xywh.round(2).tolist(),
                kind=kind,
                score=round(float(scores[box]), 4),
                label=label,
                seen_as=dataset.class_names[boxes.label[box]],
                seen_bbox=boxes.xywh[box].round(2).tolist(),
                detectors=int(detector_counts[box]),
            )
        )
    return suspects


def _score_disagreements(
    boxes: Boxes, probability: Floats, objects: Objects, images: int
) -> tuple[Floats, Ints]:
    """Return how strongly each consensus box suggests an error, and the object that it blames.

    A box blames `NO_OBJECT` if a missing label is the likelier error. Every quantity below is a
    degree of truth from 0 to 1, so a product means "and" and a maximum means "or".
    """
    box, target, iou, inside = _overlapping(boxes, objects, images)

    def best_per_box(values: Floats) -> Floats:
        return _max_by(box, values, len(boxes))

    is_same_class = boxes.label[box] == objects.label[target]
    is_required = objects.required[target]
    closeness = np.interp(iou, FIT_IOUS, (0, 1))
    fit = is_same_class * closeness
    # A crowd or a difficult object explains any box of its class that lies inside it.
    explained = best_per_box(np.where(is_same_class & ~is_required, inside, fit))

    # A label is doubtful as far as its best support falls short of this box's probability.
    support = _max_by(target, fit * probability[box], len(objects))
    doubt = 1 - np.minimum(1, support[target] / probability[box])
    can_blame = is_required & (iou >= np.where(is_same_class, LEAST_OVERLAP, SAME_OBJECT_IOU))
    blame = can_blame * doubt * np.where(is_same_class, 1, closeness)
    wrong_label = best_per_box(blame)

    # A box on a sound label is likelier a part, a duplicate or a confusion than a new object.
    on_sound_label = np.maximum(iou, is_same_class * inside) * (1 - doubt)
    missing_label = 1 - best_per_box(np.maximum(on_sound_label, can_blame * iou))
    scores = probability * (1 - explained) * np.maximum(wrong_label, MISSING_WEIGHT * missing_label)

    is_blamed = (blame == wrong_label[box]) & (blame >= missing_label[box]) & (blame > 0)
    blamed_objects = np.full(len(boxes), NO_OBJECT)
    blamed_objects[box[is_blamed]] = target[is_blamed]
    return scores, blamed_objects


def _calibrated_scores(evaluation: Evaluation) -> Floats:
    """Return each prediction's probability of being a hit, by isotonic regression on its score.

    Raw scores are not comparable between detectors.
    """
    from scipy.optimize import isotonic_regression

    scores = evaluation.predictions.scores
    rows = np.flatnonzero(evaluation.partners != IGNORED)
    rows = rows[np.argsort(scores[rows], kind="stable")]
    if not len(rows):
        return np.zeros(len(scores))
    steps = isotonic_regression((evaluation.partners[rows] >= 0).astype(float))
    # Interpolating between the middles of the steps keeps different scores in their order.
    middles = (steps.blocks[:-1] + steps.blocks[1:] - 1) // 2
    probabilities: Floats = np.interp(scores, scores[rows[middles]], steps.x[middles])
    return probabilities


def _consensus(evaluations: Sequence[Evaluation]) -> tuple[Boxes, Floats, Ints]:
    """Fuse the detectors' boxes into one box for each thing that they saw.

    This resembles weighted boxes fusion. A cluster is a detection that is likelier than all its
    neighbours of the same class, together with those neighbours.

    Returns:
        The fused boxes; their mean probability over the detectors that ever predict the class; and
        how many detectors saw each.
    """
    dataset = evaluations[0].dataset
    detectors = len(evaluations)
    parts = []
    for index, evaluation in enumerate(evaluations):
        own = evaluation.predictions
        probability = _calibrated_scores(evaluation)
        columns = own.image, own.label, own.xywh, probability, np.full(len(own), index)
        parts.append([column[probability >= LEAST_PROBABILITY] for column in columns])
    image, label, xywh, probability, detector = map(np.concatenate, zip(*parts, strict=True))
    pool = Boxes(image=image, label=label, xywh=xywh)

    # Every detection is also its own neighbour.
    first, second, iou, _ = _overlapping(pool, pool, len(dataset))
    is_neighbour = (label[first] == label[second]) & (iou >= SAME_OBJECT_IOU)
    box = first[is_neighbour]
    neighbour = second[is_neighbour]
    rank = np.argsort(np.argsort(probability, kind="stable"))
    leads_cluster = _max_by(box, rank[neighbour], len(pool)) == rank

    # Each detector votes in a cluster with its likeliest box alone.
    box_and_detector = box * detectors + detector[neighbour]
    weight = probability[neighbour]
    votes = _max_by(box_and_detector, weight, len(pool) * detectors)
    weight = weight * (weight == votes[box_and_detector])
    weighted_sums = [np.bincount(box, weight * column[neighbour], len(pool)) for column in xywh.T]
    total_weight = np.bincount(box, weight, len(pool))
    leads_cluster &= total_weight > 0
    fused = Boxes(
        image=image[leads_cluster],
        label=label[leads_cluster],
        xywh=np.stack(weighted_sums, 1)[leads_cluster] / total_weight[leads_cluster, None],
    )

    predicts_class = np.zeros((len(dataset.class_names), detectors), bool)
    predicts_class[label, detector] = True
    votes = votes.reshape(-1, detectors)[leads_cluster]
    return fused, votes.sum(1) / predicts_class[fused.label].sum(1), (votes > 0).sum(1)


def _max_by(keys: Ints, values: Floats | Ints, key_count: int) -> Floats:
    """Return the largest value for each key, or 0 for a key that has none."""
    largest = np.zeros(key_count)
    np.maximum.at(largest, keys, values.astype(float))
    return largest


def _overlapping(first: Boxes, second: Boxes, images: int) -> tuple[Ints, Ints, Floats, Floats]:
    """Find the pairs in one image where over `LEAST_OVERLAP` of the first box is in the second.

    Returns:
        For each pair, its row in `first`, its row in `second`, its IoU, and the share of the first
        box that lies in the second.
    """
    by_image = np.argsort(second.image, kind="stable")
    image_start = run_starts(np.bincount(second.image, minlength=images))
    first_rows, positions, shared = _intersections(
        xywh_to_xyxy(first.xywh), xywh_to_xyxy(second.xywh[by_image]), first.image, image_start
    )
    second_rows = by_image[positions]
    first_area = first.xywh[first_rows, 2:].prod(1)
    union = first_area + second.xywh[second_rows, 2:].prod(1) - shared
    return first_rows, second_rows, shared / union, shared / first_area


@kernel
def _intersections(
    first: Floats, second: Floats, first_image: Ints, image_start: Ints
) -> tuple[Ints, Ints, Floats]:
    """Return both positions and the shared area of each pair that `_overlapping` wants.

    The boxes are xyxy. `second` is sorted by image, and `image_start` says where each image begins.
    """
    # Slicing a list of one item gives numba an empty list whose type it knows.
    first_rows = [0][:0]
    second_rows = [0][:0]
    areas = [0.0][:0]
    for i in range(len(first)):
        left, top, right, bottom = first[i]
        for j in range(image_start[first_image[i]], image_start[first_image[i] + 1]):
            width = min(right, second[j, 2]) - max(left, second[j, 0])
            height = min(bottom, second[j, 3]) - max(top, second[j, 1])
            if width > 0 and width * height > LEAST_OVERLAP * (right - left) * (bottom - top):
                first_rows.append(i)
                second_rows.append(j)
                areas.append(width * height)
    return np.array(first_rows), np.array(second_rows), np.array(areas)
