import numpy as np
import pytest
import torch
from torchvision.ops import nms as torchvision_nms

import detbench
from detbench import Detections, boxes
from detbench.suppression.recipe import Recipe
from detbench.suppression.suppressor import Suppressor
from helpers.scenes import clustered_boxes

METHODS = [method.name for method in detbench.BUILT_IN_METHODS]


@pytest.mark.parametrize("seed", range(30))
def test_greedy_keeps_what_torchvision_keeps(seed):
    found = clustered_boxes(seed, 30 * seed + 1, dtype=(np.float32, np.float64)[seed % 2])
    iou, cap, kept = (0.3, 0.5, 0.7)[seed % 3], (None, 25)[seed % 4 == 0], []
    for label in range(3):  # class by class: batched_nms mixes classes at negative coordinates
        rows = np.flatnonzero(found.labels == label)
        kept += rows[
            torchvision_nms(
                torch.tensor(found.xyxy[rows]), torch.tensor(found.scores[rows]), iou
            ).numpy()
        ].tolist()
    expected = found[sorted(kept, key=lambda row: -found.scores[row])[:cap]]
    np.testing.assert_array_equal(
        detbench.nms(found, iou=iou, max_detections=cap).xyxy, expected.xyxy
    )


def reference(found, method, threshold=0.5, sigma=0.5):
    """Each method as its paper states it, with no shortcuts. Gives (box, score), best first."""
    found = found[np.argsort(-found.scores)]
    xyxy, scores = found.xyxy, found.scores.copy()
    overlap = (boxes.diou if method == "diou" else boxes.iou)(xyxy[:, None], xyxy)
    overlap *= (found.labels[:, None] == found.labels) | (method == "agnostic")
    if method == "matrix":
        above = np.triu(overlap, 1)
        scores *= np.exp(-(above**2 - above.max(0)[:, None] ** 2) / sigma).min(0)
    left, kept = list(range(len(found))), []
    while left:
        best = max(left, key=scores.__getitem__)
        left.remove(best)
        close = [other for other in left if overlap[best, other] > threshold]
        box = xyxy[best]
        if method == "merge":
            box = np.average(xyxy[[best, *close]], 0, scores[[best, *close]])
        if method == "soft-gaussian":
            scores[left] *= np.exp(-(overlap[best, left] ** 2) / sigma)
        elif method == "soft-linear":
            scores[close] *= 1 - overlap[best, close]
        elif method not in ("matrix", "none"):
            left = [other for other in left if other not in close]
        kept.append([*box, scores[best]])
    return np.array([row for row in kept if row[4] >= 0.001])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_each_method_matches_its_definition_at_any_cap(method, seed):
    found = clustered_boxes(seed, 300, classes=1 + seed, dtype=np.float64)
    expected = reference(found, method)
    for cap in (None, 7):
        kept = detbench.nms(found, method, max_detections=cap)
        np.testing.assert_allclose(np.column_stack([kept.xyxy, kept.scores]), expected[:cap])


@pytest.mark.parametrize("method", METHODS)
def test_ties_empty_input_odd_labels_and_masks(method):
    assert len(detbench.nms(Detections.empty(), method)) == 0
    apart = [[20 * at, -5, 20 * at + 10 * (at % 2), 5] for at in range(50)]
    masks = np.eye(50, dtype=bool)[:, None]
    kept = detbench.nms(Detections(apart, [0.5] * 50, [-3, 10**9] * 25, masks), method)
    assert kept.xyxy.tolist() == apart
    np.testing.assert_array_equal(kept.masks, masks)
    with pytest.raises(detbench.DetbenchError, match="NaN"):
        detbench.nms(Detections([[0, 0, 1, 1]], [np.nan], [0]), method)


def built_in(name):
    return next(method for method in detbench.BUILT_IN_METHODS if method.name == name)


@pytest.mark.parametrize("name", METHODS)
def test_indices_lead_back_to_the_candidates(name):
    candidates = clustered_boxes(3, 60)
    candidates.masks = np.eye(60, dtype=bool)[:, None]  # each mask names its box
    recipe = Recipe(name, score_floor=float(np.median(candidates.scores)), max_detections=9)
    plain = built_in(name)(candidates, recipe)
    kept, indices = built_in(name).with_indices(candidates, recipe)
    assert type(kept) is Detections
    assert len(indices) > 1
    assert indices.tolist() == plain.masks.argmax(2).ravel().tolist()
    for column in ("xyxy", "scores", "labels", "masks"):
        np.testing.assert_array_equal(getattr(kept, column), getattr(plain, column))
    assert len(built_in(name).with_indices(Detections.empty(), recipe)[1]) == 0


def select_and_move(candidates, recipe):
    kept = candidates[np.argsort(-candidates.scores)]
    kept.xyxy = kept.xyxy[::-1]
    return kept


def rebuild_and_decay(candidates, recipe):
    order = np.argsort(-candidates.scores)
    return Detections(
        candidates.xyxy[order] + 0.25, candidates.scores[order] / 9, candidates.labels[order]
    )


@pytest.mark.parametrize("apply", [select_and_move, rebuild_and_decay])
def test_a_plugins_method_gives_indices_and_keeps_merged_labels(apply):
    near = [0, 0, 9, 9]
    far = [50, 50, 60, 60]
    candidates = Detections(
        [far, near, near, near, far], [0.1, 0.6, 0.7, 0.9, 0.8], [0, 0, 1, 0, 1]
    )
    method = detbench.NmsMethod("own", apply)
    recipe = Recipe("own", score_floor=0.5)
    assert method.with_indices(candidates, recipe)[1].tolist() == [3, 4, 2, 1]
    assert method.with_indices(candidates, Recipe(max_detections=2))[1].tolist() == [3, 4]
    assert len(method.with_indices(Detections.empty(), recipe)[1]) == 0
    suppress = Suppressor(recipe, ["car", "truck"], {"own": method}, merged=np.array([0, 0]))
    assert suppress(candidates).labels.tolist() == [0, 1, 1, 0]
