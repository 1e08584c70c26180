"""Labels that are likely missing, misnamed or badly placed, from what detectors agree on."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from detbench.core.arrays import Floats, Ints, run_starts
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.compiled import kernel
from detbench.core.dataset import Boxes, Id
from detbench.metrics.evaluation import IGNORED, Evaluation

LEAST_CHANCE, LEAST_SCORE = 0.02, 0.05
SAME_BOX, NEAR = 0.5, 0.15  # IoU
FITS = (0.4, 0.8)  # the IoUs between which a label goes from misplaced to right
ONE_SIGN = 0.8  # a missing label shows as a stray box alone; the others as a stray label too
Kind = Literal["missing", "misnamed", "misplaced"]
KINDS: tuple[Kind, ...] = ("missing", "misnamed", "misplaced")


class Suspect(msgspec.Struct, frozen=True, kw_only=True):
    """One label to look at again."""

    image_id: Id
    image: str
    bbox: list[float]
    """x, y, width and height: of the label, or of the object that seems to lack one."""
    kind: Kind
    score: float
    """From 0 to 1. It ranks, and is no probability."""
    label: str | None
    seen_as: str
    seen_bbox: list[float]
    detectors: int
    """How many saw that."""


class _Pairs(NamedTuple):
    first: Ints
    second: Ints
    iou: Floats
    inside: Floats
    """The share of the first box that lies in the second."""

    def where(self, rows: object) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))  # type: ignore[call-overload]


def find_suspects(evaluations: Sequence[Evaluation], most: int | None = None) -> list[Suspect]:
    """The likeliest first. The evaluations are of different detectors, on one dataset."""
    dataset, objects = evaluations[0].dataset, evaluations[0].dataset.objects
    seen, belief, voters = _consensus(evaluations)
    pairs = _overlapping(seen, objects, len(dataset))
    is_same = seen.label[pairs.first] == objects.label[pairs.second]
    fit = is_same * np.interp(pairs.iou, FITS, (0, 1))
    support = _largest(pairs.second, fit * belief[pairs.first], len(objects))
    is_covered = is_same & ~objects.required[pairs.second]
    explained = _largest(pairs.first, np.where(is_covered, pairs.inside, fit), len(seen))

    # A box that no label explains points at the nearest label that nothing supports, if any.
    doubt = 1 - np.minimum(1, support[pairs.second] / belief[pairs.first])
    is_candidate = objects.required[pairs.second] & (pairs.iou >= np.where(is_same, NEAR, SAME_BOX))
    blame = is_candidate * doubt * np.where(is_same, 1, np.interp(pairs.iou, FITS, (0, 1)))
    blamed = _largest(pairs.first, blame, len(seen))
    # One that lies on a label which is fine is likelier a part, a double or a confusion.
    excuse = np.maximum(pairs.iou, is_same * pairs.inside) * (1 - doubt)
    alone = 1 - _largest(pairs.first, np.maximum(excuse, is_candidate * pairs.iou), len(seen))
    scores = belief * (1 - explained) * np.maximum(blamed, ONE_SIGN * alone)

    partner = np.full(len(seen), -1)
    chosen = pairs.where(
        (blame == blamed[pairs.first]) & (blame >= alone[pairs.first]) & (blame > 0)
    )
    partner[chosen.first] = chosen.second
    suspects, named = list[Suspect](), set()
    for row in np.argsort(-scores, kind="stable").tolist():
        if scores[row] < LEAST_SCORE or len(suspects) == most:
            break
        if (at := int(partner[row])) in named:
            continue
        named.add(at if at >= 0 else None)
        names, image = dataset.class_names, int(seen.image[row])
        kind = 0 if at < 0 else 1 + (seen.label[row] == objects.label[at])
        suspects.append(
            Suspect(
                image_id=dataset.image_ids[image],
                image=dataset.files[image],
                bbox=(seen.xywh[row] if at < 0 else objects.xywh[at]).round(2).tolist(),
                kind=KINDS[kind],
                score=round(float(scores[row]), 4),
                label=None if at < 0 else names[objects.label[at]],
                seen_as=names[seen.label[row]],
                seen_bbox=seen.xywh[row].round(2).tolist(),
                detectors=int(voters[row]),
            )
        )
    return suspects


def _chances(evaluation: Evaluation) -> Floats:
    """How often a box with each one's score is right. Detectors' own scores are not alike."""
    from scipy.optimize import isotonic_regression

    scores, partners = evaluation.predictions.scores, evaluation.partners
    rows = np.flatnonzero(partners != IGNORED)
    rows = rows[np.argsort(scores[rows], kind="stable")]
    if not len(rows):
        return np.zeros(len(scores))
    steps = isotonic_regression((partners[rows] >= 0).astype(float))
    # The steps are joined up, so that scores still rank.
    middles = (steps.blocks[:-1] + steps.blocks[1:] - 1) // 2
    chances: Floats = np.interp(scores, scores[rows[middles]], steps.x[middles])
    return chances


def _consensus(evaluations: Sequence[Evaluation]) -> tuple[Boxes, Floats, Ints]:
    """A box for each thing seen; the detectors' mean belief in it; and how many saw it."""
    dataset, parts = evaluations[0].dataset, []
    for number, evaluation in enumerate(evaluations):
        found, chance = evaluation.predictions, _chances(evaluation)
        columns = found.image, found.label, found.xywh, chance, np.full(len(found), number)
        parts.append([column[chance >= LEAST_CHANCE] for column in columns])
    image, label, xywh, chance, detector = map(np.concatenate, zip(*parts, strict=True))
    pool, count = Boxes(image=image, label=label, xywh=xywh), len(evaluations)
    pairs = _overlapping(pool, pool, len(dataset))
    pairs = pairs.where((label[pairs.first] == label[pairs.second]) & (pairs.iou >= SAME_BOX))
    rank = np.argsort(np.argsort(chance, kind="stable"))
    is_best = _largest(pairs.first, rank[pairs.second], len(pool)) == rank

    slot, weight = pairs.first * count + detector[pairs.second], chance[pairs.second]
    votes = _largest(slot, weight, len(pool) * count)
    weight = weight * (weight == votes[slot])
    sums = [np.bincount(pairs.first, weight * side[pairs.second], len(pool)) for side in xywh.T]
    total = np.bincount(pairs.first, weight, len(pool))
    is_best &= total > 0
    fused = np.stack(sums, 1)[is_best] / total[is_best, None]
    knows = np.zeros((len(dataset.class_names), count), bool)
    knows[label, detector] = True
    votes = votes.reshape(-1, count)[is_best]
    belief = votes.sum(1) / knows[label[is_best]].sum(1)
    return Boxes(image=image[is_best], label=label[is_best], xywh=fused), belief, (votes > 0).sum(1)


def _largest(rows: Ints, values: Floats | Ints, count: int) -> Floats:
    largest = np.zeros(count)
    np.maximum.at(largest, rows, values.astype(float))
    return largest


def _overlapping(first: Boxes, second: Boxes, images: int) -> _Pairs:
    order = np.argsort(second.image, kind="stable")
    starts = run_starts(np.bincount(second.image, minlength=images))
    corners = xywh_to_xyxy(first.xywh), xywh_to_xyxy(second.xywh[order])
    one, other, shared = _intersections(*corners, first.image, starts)
    area, other_area = first.xywh[one, 2:].prod(1), second.xywh[order[other], 2:].prod(1)
    return _Pairs(one, order[other], shared / (area + other_area - shared), shared / area)


@kernel
def _intersections(
    first: Floats, second: Floats, image: Ints, starts: Ints
) -> tuple[Ints, Ints, Floats]:
    ones, others, areas = [0][:0], [0][:0], [0.0][:0]
    for one in range(len(first)):
        left, top, right, bottom = first[one]
        for other in range(starts[image[one]], starts[image[one] + 1]):
            width = min(right, second[other, 2]) - max(left, second[other, 0])
            height = min(bottom, second[other, 3]) - max(top, second[other, 1])
            if width > 0 and width * height > NEAR * (right - left) * (bottom - top):
                ones.append(one)
                others.append(other)
                areas.append(width * height)
    return np.array(ones), np.array(others), np.array(areas)
