import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import detbench
from detbench.core import files, images
from detbench.datasets import coco_results
from detbench.datasets.classes import match_classes
from detbench.datasets.frames import to_frame
from helpers.scenes import awkward_scene, loaded, one_image

BOXES = [[20, 10, 40, 30], [100, 50, 60, 20]]
VOC_OBJECT = (
    "<object><name>{}</name><difficult>0</difficult>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write(path, text, spoil=str.encode):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(spoil(text))


def image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100)).save(path)


def as_coco(spoil):
    image("set/images/a.jpg")
    rows = [{"image_id": "a", "category_id": at, "bbox": box} for at, box in enumerate(BOXES)]
    names = [{"id": 0, "name": "cat"}, {"id": 1, "name": "café"}]
    content = {
        "images": [{"id": "a", "file_name": "a.jpg"}],
        "categories": names,
        "annotations": rows,
    }
    write("set/val.json", json.dumps(content, indent=1, ensure_ascii=False), spoil)


def as_yolo(spoil):
    image("set/valid/images/a.jpg")
    write("set/data.yaml", "val: ../valid/images\nnames: [cat, café]\n", spoil)
    write("set/valid/labels/a.txt", "0 0.2 0.25 0.2 0.3\n1 0.5 0.5 0.8 0.5 0.8 0.7\n", spoil)


def as_voc(spoil):
    image("set/JPEGImages/a.jpg")
    objects = [
        VOC_OBJECT.format(n, x, y, x + w, y + h)
        for n, (x, y, w, h) in zip(["cat", "café"], BOXES, strict=True)
    ]
    write(
        "set/Annotations/a.xml",
        "<annotation>\n{}\n</annotation>\n".format("\n".join(objects)),
        spoil,
    )
    write("set/ImageSets/Main/val.txt", "a\n", spoil)


SAVED_AS = {
    "clean": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "loose": lambda text: (text.replace("\n", " \n") + "\n\n").encode(),
}


@pytest.mark.parametrize("spoil", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("save", [as_coco, as_yolo, as_voc])
def test_every_format_gives_the_same_objects(save, spoil):
    save(spoil)
    dataset = detbench.load_dataset("set")
    assert [dataset.class_names[label] for label in dataset.objects.label] == ["cat", "café"]
    np.testing.assert_allclose(dataset.objects.xywh, BOXES)
    assert dataset.path_of(0).is_file()


@pytest.mark.parametrize(
    ("save", "file", "old", "new", "words"),
    [
        (as_coco, "set/val.json", b"40,", b"-40,", ["val.json", "annotation 1", "negative"]),
        (as_coco, "set/val.json", b"40,", b"NaN,", ["val.json", "annotation 1", "NaN"]),
        (as_coco, "set/val.json", b"40,", b"40", ["val.json", "line", "not valid JSON"]),
        (as_coco, "set/val.json", "é".encode(), b"\xe9", ["val.json", "UTF-8"]),
        (as_coco, "set/val.json", b'"category_id": 1', b'"category_id": 7', ["annotation 2", "7"]),
        (as_yolo, "set/valid/labels/a.txt", b"0 0.2", b"5 0.2", ["a.txt", "line 1", "5"]),
        (as_yolo, "set/valid/labels/a.txt", b"0.25 0.2", b"25 40", ["a.txt", "line 1"]),
        (as_voc, "set/Annotations/a.xml", b"<xmin>20", b"<xmin>left", ["a.xml", "xmin"]),
        (as_voc, "set/Annotations/a.xml", b"</annotation>", b"", ["a.xml", "line"]),
    ],
)
def test_a_broken_file_is_named_with_its_place_and_cause(cli, save, file, old, new, words):
    save(str.encode)
    Path(file).write_bytes(Path(file).read_bytes().replace(old, new))
    outcome = cli("inspect", "set")
    assert outcome.code == 2
    assert [word for word in words if word not in outcome.err] == []


def test_limits_on_size_nesting_and_pixels(cli, monkeypatch):
    write("deep.json", "[" * 100_000)
    assert "nested too deeply" in cli("inspect", "deep.json").err
    with open("huge.json", "wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    assert "larger than the limit" in cli("inspect", "huge.json").err
    image("wide.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(detbench.DetbenchError, match=r"wide.jpg.*megapixels"):
        detbench.read_image("wide.jpg")


def test_every_kind_of_image_becomes_the_same_upright_rgb():
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[274] = 6
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    upright.convert("RGBA").save("alpha.png")
    upright.convert("RGB").convert("CMYK").save("print.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for name in ("turned.png", "alpha.png", "print.tif", "deep.png"):
        np.testing.assert_array_equal(detbench.read_image(name), np.dstack([grey] * 3))
        assert detbench.photo_size(name) == (6, 4)


@pytest.mark.parametrize("seed", range(4))
def test_every_source_of_predictions_scores_the_same(seed, monkeypatch):
    truth, results = awkward_scene(seed)
    dataset, predictions = loaded(truth, results)
    expected = detbench.evaluate(dataset, predictions).metrics
    monkeypatch.setattr(coco_results, "PIECE_BYTES", 200)
    write("found.json", json.dumps([each | {"extra": {"text": "},{"}} for each in results]))
    to_frame(predictions).to_csv("found.csv", index=False)
    to_frame(predictions).to_parquet("found.parquet")
    by_name = [
        each | {"category_id": None, "category_name": f"CLASS_{each['category_id']}"}
        for each in results
    ]
    for source in ("found.json", "found.csv", "found.parquet", pd.DataFrame(results), by_name):
        assert (
            detbench.evaluate(dataset, detbench.load_predictions(source, dataset)).metrics
            == expected
        )


def test_spreadsheet_forms_of_csv_and_json():
    truth, results = awkward_scene(2)
    for annotation in truth["annotations"]:
        annotation["iscrowd"] = float(annotation["iscrowd"])
    dataset, predictions = loaded(truth, results)
    assert dataset.objects.crowd.tolist() == [each["iscrowd"] == 1 for each in truth["annotations"]]
    for separator in ";\t":
        to_frame(predictions).to_csv("found.csv", sep=separator, encoding="utf-8-sig")
        np.testing.assert_array_equal(
            detbench.load_predictions("found.csv", dataset).xywh, predictions.xywh
        )
    write("found.csv", "image_id,category_id,x,y,width,height,score\n1,1,1,030,2,3,4,0.5")
    with pytest.raises(detbench.DetbenchError, match="more cells than the header"):
        detbench.load_predictions("found.csv", dataset)


def test_yolo_predictions_and_the_collector():
    as_yolo(str.encode)
    dataset = detbench.load_dataset("set")
    write("found/a.txt", "0 0.2 0.25 0.2 0.3 0.9\n")
    collector = detbench.Collector(dataset, ["dog", "Cat"])
    collector.add(["a.jpg"], [detbench.Detections([[20, 10, 60, 40]] * 2, [0.9, 1], [1, 0])])
    for predictions in (detbench.load_predictions("found", dataset), collector.predictions()):
        assert detbench.evaluate(dataset, predictions).metrics["AP"] == pytest.approx(0.5)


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


def test_inspect_reads_bccd_as_it_is(cli, test_data):
    found = json.loads(cli("inspect", test_data / "bccd", "--split", "trainval", "--json").out)
    assert {each["name"] for each in found["classes"]} == {"RBC", "WBC", "Platelets"}
    assert [len(cases) for kind, cases in found["findings"].items() if "zero" in kind] == [2]
    assert len(found["anchors"]) == 9


@pytest.mark.parametrize("limit", [1, None])
def test_classes_that_differ_in_case_match_the_same_under_a_limit(limit):
    rows = [{"image_id": n, "category_id": n, "bbox": BOXES[0]} for n in (1, 2)]
    names = [{"id": 1, "name": "a"}, {"id": 2, "name": "A"}]
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in (1, 2)]
    write("set.json", json.dumps({"images": images, "categories": names, "annotations": rows}))
    dataset = detbench.load_dataset("set.json", limit=limit)
    assert [match_classes([name], dataset).tolist() for name in "aA"] == [[0], [1]]


def test_an_empty_class_gives_way_to_its_namesake_unless_the_detector_has_both():
    dataset, _ = one_image([("cat", BOXES[0])], [])
    parent = dataset.categories[1]._replace(name="Cat")
    dataset = replace(dataset, categories=(dataset.categories[0], parent))
    assert match_classes(["Cat"], dataset).tolist() == [0]
    assert match_classes(["Cat", "cat"], dataset).tolist() == [1, 0]
