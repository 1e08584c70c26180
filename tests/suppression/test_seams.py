import numpy as np
import pytest

import detbench
from detbench.models.wrappers import TiledDetector, views_of
from detbench.suppression.tiles import merge_views


def seen_in(view, xyxy, labels, shortest):
    """What a perfect detector gives: the part of each object that is in view, if it is not tiny."""
    inside = np.clip(xyxy, np.tile(view[:2], 2), np.tile(view[2:], 2)) - np.tile(view[:2], 2)
    shows = (inside[:, 2:] - inside[:, :2]).min(1) > shortest
    return detbench.Detections(inside[shows], np.full(shows.sum(), 0.9), labels[shows])


@pytest.mark.parametrize("seed", range(20))
def test_objects_that_seams_cut_come_out_whole_and_once(seed):
    rng = np.random.default_rng(seed)
    cells = np.indices((4, 3)).reshape(2, -1).T * 250.0
    corners = cells + rng.uniform(5, 60, cells.shape)
    xyxy, labels = (
        np.hstack([corners, corners + rng.uniform(20, 180, cells.shape)]),
        rng.integers(0, 2, 12),
    )
    views = views_of(1000, 750, int(rng.integers(150, 500)))
    found = [detbench.Detections.empty(), *(seen_in(view, xyxy, labels, 0) for view in views[1:])]
    merged = merge_views(found, views, np.arange(2))
    assert len(merged) == len(xyxy)
    overlap = detbench.boxes.iou(xyxy[:, None], merged.xyxy) * (labels[:, None] == merged.labels)
    assert overlap.max(1).min() > 0.999


def test_an_object_inside_another_of_its_class_is_kept():
    xyxy, views = np.array([[50.0, 50, 900, 700], [300, 300, 360, 380]]), views_of(1000, 750, 400)
    found = [seen_in(view, xyxy, np.zeros(2, int), 0) for view in views]
    np.testing.assert_allclose(
        np.sort(merge_views(found, views, np.arange(1)).xyxy, 0), np.sort(xyxy, 0)
    )


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_and_overlap(seed):
    width, height, tile = np.random.default_rng(seed).integers(64, 900, 3).tolist()
    whole, *tiles = views_of(width, height, tile).astype(int)
    covered = np.zeros((height, width), int)
    for left, top, right, bottom in tiles or [whole]:
        covered[top:bottom, left:right] += 1
    assert covered.min() >= 1
    starts = np.unique([corners[0] for corners in tiles])
    assert np.diff(starts).max(initial=0) <= 0.8 * tile + 1


def test_a_huge_image_reaches_the_detector_in_batches_and_shrunk():
    shapes = []

    class Middle(detbench.Detector):
        class_names = ("thing",)

        def predict(self, images):
            shapes.append([image.shape[:2] for image in images])
            is_whole = len(shapes) == 1
            found = detbench.Detections([[100, 10, 2000, 90]], [0.9], [0])
            return [found if is_whole else detbench.Detections.empty() for _ in images]

    [found] = TiledDetector(Middle(), 1000, 4).predict([np.zeros((300, 9000, 3), np.uint8)])
    assert shapes == [[(100, 3000)], [(300, 1000)] * 4, [(300, 1000)] * 4, [(300, 1000)] * 3]
    assert found.xyxy.tolist() == [[300, 30, 6000, 270]]
