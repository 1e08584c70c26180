"""Class names are matched between labels and predictions, and can be merged or selected."""

import json
from dataclasses import replace

import pytest

import detbench
from detbench.data.classes import match_classes
from helpers.label_writers import put
from helpers.scenes import one_image

BOXES = [[20, 10, 40, 30], [100, 50, 60, 20]]


def test_classes_match_by_name_and_can_be_merged_or_narrowed():
    one_image([("cat", BOXES[0]), ("dog", BOXES[1])], [])
    found = [{"image_id": 1, "category_name": "Tabby-Cat", "bbox": BOXES[0], "score": 1}]

    def ap(**settings):
        dataset = detbench.load_dataset("truth.json", **settings)
        return detbench.evaluate(dataset, detbench.load_predictions(found, dataset)).metrics["AP"]

    with pytest.raises(detbench.DetbenchError, match="No class in common"):
        ap()
    assert ap(class_map={"cat": ["tabby cat"]}) == pytest.approx(0.5)
    assert ap(class_map={"cat": ["tabby cat"]}, classes=["cat"]) == pytest.approx(1)
    assert ap(class_map={"pet": ["tabby cat", "cat", "dog"]}) == pytest.approx(51 / 101)


@pytest.mark.parametrize("limit", [1, None])
def test_classes_that_differ_in_case_match_the_same_under_a_limit(limit):
    rows = [{"image_id": n, "category_id": n, "bbox": BOXES[0]} for n in (1, 2)]
    names = [{"id": 1, "name": "a"}, {"id": 2, "name": "A"}]
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in (1, 2)]
    put("set.json", json.dumps({"images": images, "categories": names, "annotations": rows}))
    dataset = detbench.load_dataset("set.json", limit=limit)
    assert [match_classes([name], dataset).tolist() for name in "aA"] == [[0], [1]]


def test_a_class_with_objects_beats_an_empty_one_unless_the_detector_has_both_names():
    dataset, _ = one_image([("cat", BOXES[0])], [])
    parent = dataset.categories[1]._replace(name="Cat")
    dataset = replace(dataset, categories=(dataset.categories[0], parent))
    assert match_classes(["Cat"], dataset).tolist() == [0]
    assert match_classes(["Cat", "cat"], dataset).tolist() == [1, 0]
