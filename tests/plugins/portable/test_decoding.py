import numpy as np
import pytest

import detbench
from detbench.models.card import Layout
from detbench_plugins.portable.decoding import decode


@pytest.mark.parametrize(("score", "right"), [(0.01, 30), (0.9, 20)])
def test_a_negative_size_collapses_unless_it_shows_a_misread_layout(score, right):
    layout = Layout(boxes="boxes", scores="scores", labels="labels")
    parts = {
        "boxes": np.array([[30, 10, 20, 40]], np.float32),
        "scores": np.array([score]),
        "labels": np.array([0]),
    }
    found = decode(layout, parts, (64, 64), detbench.Transform(64, 64, 1, 1), 0.001)
    assert found.xyxy.tolist() == [[30, 10, right, 40]]
