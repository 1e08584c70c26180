"""The right label files are chosen from a folder that holds several."""

import json
import shutil
from pathlib import Path

import pytest

import detbench
from helpers.label_writers import WRITERS, put, put_json, random_pictures

ROOT = Path("set")


def test_a_models_output_is_the_truth_only_when_it_is_named():
    WRITERS["coco"](ROOT, random_pictures(0))
    content = json.loads((ROOT / "labels.json").read_text("utf-8"))
    content["annotations"] = [content["annotations"][0] | {"score": 0.9}]
    put_json(ROOT / "instances_val.json", content)
    dataset = detbench.load_dataset(ROOT)
    assert len(dataset.objects) > 1
    assert dataset.notes == ("Passed over instances_val.json (it has scores).",)
    (ROOT / "labels.json").unlink()
    with pytest.raises(detbench.DetbenchError, match="has scores"):
        detbench.load_dataset(ROOT)
    assert len(detbench.load_dataset(ROOT / "instances_val.json").objects) == 1


def test_scored_tables_and_text_files_are_passed_over_too():
    WRITERS["labelimg"](ROOT, pictures := random_pictures(0))
    put(ROOT / "val.csv", "filename,class,x,y,w,h,confidence\n000.jpg,kettle,1,1,5,5,0.4")
    put(ROOT / "val/000.txt", "0 0.5 0.5 0.2 0.2 0.4")
    assert len(detbench.load_dataset(ROOT).objects) == sum(len(p.objects) for p in pictures)


@pytest.mark.parametrize("name", ["coco", "labelme", "cvat", "labelimg", "makesense_csv", "voc"])
def test_a_folder_for_each_split(name):
    for split, count in ("train", 4), ("valid", 3), ("test", 2):
        WRITERS[name](ROOT / split, random_pictures(0, count + 1))
        shutil.rmtree(ROOT / split / "ImageSets", ignore_errors=True)
    sizes = [len(detbench.load_dataset(ROOT, split=split)) for split in (None, "train", "test")]
    assert sizes == [4, 5, 3]
    with pytest.raises(detbench.DetbenchError, match="no split 'holdout'"):
        detbench.load_dataset(ROOT, split="holdout")


def test_a_second_format_is_noted_and_a_second_file_is_refused():
    for name in ("coco", "cvat"):
        WRITERS[name](ROOT, random_pictures(0))
    assert detbench.load_dataset(ROOT).notes == ("Passed over annotations.xml (CVAT XML).",)
    shutil.copy(ROOT / "labels.json", ROOT / "OTHER.JSON")
    with pytest.raises(detbench.DetbenchError, match=r"Name one of OTHER.JSON, labels.json"):
        detbench.load_dataset(ROOT)


def test_images_in_another_splits_table_are_not_backgrounds():
    WRITERS["makesense_csv"](ROOT, random_pictures(0))
    header, *rows = (ROOT / "labels_my-project.csv").read_text("utf-8").splitlines()
    (ROOT / "labels_my-project.csv").unlink()
    for split, is_wanted in ("train", True), ("test", False):
        lines = [row for row in rows if ("000.jpg" in row) == is_wanted]
        put(ROOT / f"{split}_labels.csv", "\n".join([header, *lines]))
    assert len(detbench.load_dataset(ROOT)) == 4
