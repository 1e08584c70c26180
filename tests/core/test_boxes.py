import numpy as np
import pytest
import torch
from torchvision import ops

from detbench import boxes, grid
from helpers.scenes import clustered_boxes

ANCHORS = np.array([(30, 60), (75, 170), (200, 380)])


def test_known_values():
    box = np.array([[120, 80, 240, 220.0]])
    assert grid.shape_iou([[120, 140]], ANCHORS)[0] == pytest.approx(
        [0.107, 0.551, 0.221], abs=5e-4
    )
    anchor = ANCHORS[grid.assign_anchors(box, ANCHORS)]
    cell, code = grid.encode(box, anchor, 32)
    assert cell.tolist() == [[5, 4]]
    assert code[0] == pytest.approx([0.5108, 0.7885, 0.4700, -0.1942], abs=5e-5)
    assert grid.decode(code, cell, anchor, 32) == pytest.approx(box)
    assert boxes.iou([50, 50, 150, 150], [60, 60, 160, 160]) == pytest.approx(0.6807, abs=5e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (boxes.iou, ops.box_iou),
        (boxes.giou, ops.generalized_box_iou),
        (boxes.diou, ops.distance_box_iou),
        (boxes.ciou, ops.complete_box_iou),
    ],
)
def test_overlaps_equal_torchvisions(ours, theirs):
    xyxy = clustered_boxes(0, 50, dtype=np.float64).xyxy + np.array([0, 0, 1, 1])
    expected = theirs(torch.tensor(xyxy), torch.tensor(xyxy)).numpy()
    for own in (xyxy, torch.tensor(xyxy)):
        np.testing.assert_allclose(ours(own[:, None], own), expected, atol=1e-6)


def test_clustering_finds_the_shapes_that_the_boxes_came_from():
    sizes = ANCHORS.repeat(200, 0) * np.random.default_rng(0).uniform(0.9, 1.1, (600, 2))
    np.testing.assert_allclose(grid.cluster_anchors(sizes, 3), ANCHORS, rtol=0.03)
