import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import detbench
from detbench.data.predictions import coco_results
from detbench.data.predictions.data_frames import to_frame
from helpers.label_writers import NAMES, WRITERS, put, put_csv, put_json, random_pictures
from helpers.runs import write_plugin
from helpers.scenes import awkward_scene, loaded

PICTURES = random_pictures(1, 8)
ROWS = [
    (p, label, box, round(0.3 + 0.07 * at + 0.01 * n, 3))
    for n, p in enumerate(PICTURES)
    for at, (label, *box) in enumerate(p.objects)
]


@pytest.fixture
def yolo():
    WRITERS["yolo"](Path("set"), PICTURES)
    return detbench.load_dataset("set")


def ap(dataset, source, **settings):
    return round(detbench.evaluate(dataset, source, **settings).metrics["AP"], 6)


def results(number=lambda label: label, box=lambda p, xywh: xywh, **more):
    return [
        {"image_id": p.stem, "category_id": number(label), "bbox": box(p, xywh), "score": score}
        | {key: value(p) for key, value in more.items()}
        for p, label, xywh, score in ROWS
    ]


def fractions(p, box):
    return (np.divide(box, [p.width, p.height] * (len(box) // 2))).tolist()


def corners(p, box):
    return detbench.boxes.xywh_to_xyxy(box).tolist()


def centres(p, box):
    return detbench.boxes.xyxy_to_cxcywh(corners(p, box)).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_every_source_of_predictions_scores_the_same(seed, monkeypatch):
    truth, results = awkward_scene(seed)
    dataset, predictions = loaded(truth, results)
    expected = detbench.evaluate(dataset, predictions).metrics
    monkeypatch.setattr(coco_results, "PIECE_BYTES", 200)
    put("found.json", json.dumps([each | {"extra": {"text": "},{"}} for each in results]))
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


SPREADSHEETS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").replace(",v2", ".v2"),
    "tabs": lambda text: "\ufeff" + text.replace(",", "\t"),
    "a separator line": lambda text: f"sep=,\n{text}",
    "a title": lambda text: f"Run 7, Monday\n,,,\n\n{text}\n,,,,,,\n",
    "other headers": lambda text: text.replace("image_id,category_name", "Image ID, Class"),
    "two files joined": lambda text: text + text.partition("\n")[0],
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_csv_as_spreadsheets_save_it(yolo, form):
    rows = [(p.stem, NAMES[label], *box, score) for p, label, box, score in ROWS]
    put_csv("found.csv", "image_id category_name x y width height score", rows)
    put("found.csv", SPREADSHEETS[form](Path("found.csv").read_text("utf-8")))
    found = detbench.load_predictions("found.csv", yolo)
    assert np.column_stack([found.xywh, found.scores]).tolist() == [list(row[2:]) for row in rows]


@pytest.mark.parametrize(
    ("cells", "outcome"),
    [
        ("1.030;2,5;3;4;50%", [1030, 2.5, 3, 4]),
        ("1,030;2.5;3;4;0.5", [1030, 2.5, 3, 4]),
        ("1,030;2;3;4;1", "decimals or thousands"),
        ("1,5;2.5;3;4;1", "others have a decimal point"),
        ("1;030;2;3;4;1", "more cells than the header"),
        ("1;;3;4;1", "line 2: y is empty"),
    ],
)
def test_marks_in_numbers_are_never_guessed(yolo, cells, outcome):
    put("found.csv", f"image_id;category_id;x;y;width;height;score\n000;0;{cells}")
    if isinstance(outcome, str):
        with pytest.raises(detbench.DetbenchError, match=outcome):
            detbench.load_predictions("found.csv", yolo)
    else:
        assert detbench.load_predictions("found.csv", yolo).xywh.tolist() == [outcome]


def test_ultralytics_json_counts_from_1_and_names_its_files(yolo):
    named = {"file_name": lambda p: p.file, "image_id": lambda p: 7}
    assert ap(yolo, results(**named)) == ap(yolo, results(lambda n: n + 1, **named)) == 1
    unsure = [row for row in results(lambda n: n + 1, **named) if row["category_id"] < 3]
    with pytest.raises(detbench.DetbenchError, match="--read-as from-1"):
        ap(yolo, unsure)
    assert ap(yolo, unsure, read_as="from-1") == pytest.approx(2 / 3)
    with pytest.raises(detbench.DetbenchError, match=r"category_id 3 .* --read-as from-1"):
        ap(yolo, results(lambda n: n + 1))


def test_cocos_official_ids_for_its_80_names():
    WRITERS["yolo"](Path("set"), [PICTURES[0]._replace(objects=[(79, 5, 5, 20, 20)])])
    put("set/data.yaml", f"val: valid/images\nnames: {list(detbench.COCO_CLASSES)}")
    row = {"image_id": 0, "file_name": "000.jpg", "category_id": 90, "bbox": [5, 5, 20, 20]}
    assert ap("set", [row | {"score": 1}]) == 1


def test_a_whole_coco_file_goes_by_its_own_tables_and_padded_ids_are_numbers():
    WRITERS["coco"](Path("set"), PICTURES)
    WRITERS["coco"](Path("other"), PICTURES[::-1])
    content = json.loads(Path("other/labels.json").read_text("utf-8"))
    with pytest.raises(detbench.DetbenchError, match=r"prediction 1.*`score`"):
        ap("set", "other/labels.json")
    content["annotations"] = [row | {"score": 0.5} for row in content["annotations"]]
    put_json("found.json", content)
    padded = results(lambda n: n + 1, image_id=lambda p: f"{PICTURES.index(p):012}")
    assert ap("set", "found.json") == ap("set", padded) == 1


def test_predictions_on_more_images_need_the_users_word(cli, yolo):
    put_json("found.json", [*results(), results()[0] | {"image_id": "other"}])
    assert "give --subset" in cli("evaluate", "set", "found.json").text
    assert ap(yolo, "found.json", subset=True) == 1
    run = detbench.run(detector="predictions=found.json", data="set", subset=True)
    assert run.rows[0].accuracy.ap.value == pytest.approx(1)


def outline(p, box):
    left, top, right, bottom = corners(p, box)
    more = [right, bottom] * (int(left) % 3)
    return fractions(p, [left, top, right, top, *more, right, bottom, left, bottom])


def yolo_box(p, box):
    return fractions(p, centres(p, box))


TEXT_ROWS = {
    "plain": lambda p, n, box, score, at: [n, *yolo_box(p, box), score],
    "tracked": lambda p, n, box, score, at: [n, *yolo_box(p, box), score, *[at][: at % 4]],
    "outlines": lambda p, n, box, score, at: [n, *outline(p, box), score],
    "tracked outlines": lambda p, n, box, score, at: [n, *outline(p, box), score, at + 1],
    "4 keypoints": lambda p, n, box, score, at: [n, *yolo_box(p, box), *[0.4] * 8, score],
    "17 keypoints": lambda p, n, box, score, at: [n, *yolo_box(p, box), *[0.4] * 51, score],
    "score second": lambda p, n, box, score, at: [n, score, *yolo_box(p, box)],
    "names and corners": lambda p, n, box, score, at: [NAMES[n], score, *corners(p, box)],
    "pixel sizes": lambda p, n, box, score, at: [NAMES[n], score, *box],
}


def write_text_files(row_of):
    for picture in PICTURES:
        rows = [row_of(*row, at) for at, row in enumerate(ROWS) if row[0] is picture]
        put(f"found/{picture.stem}.txt", "\n".join(" ".join(map(str, row)) for row in rows))


@pytest.mark.parametrize("kind", TEXT_ROWS)
def test_rows_of_text_files(yolo, kind):
    write_text_files(TEXT_ROWS[kind])
    read_as = {"4 keypoints": "keypoints", "score second": "score-second"}.get(kind)
    if read_as:  # the numbers alone do not tell
        with pytest.raises(detbench.DetbenchError, match=f"--read-as {read_as}"):
            detbench.evaluate(yolo, "found")
    result = detbench.evaluate(yolo, "found", read_as=read_as)
    assert result.metrics["AP"] == pytest.approx(1)
    assert sorted(result.predictions.scores) == sorted(score for *_, score in ROWS)


@pytest.mark.parametrize("tail", [lambda at: [], lambda at: [at + 1], lambda at: [0.4] * 51])
def test_rows_without_a_score_are_refused(yolo, tail):
    write_text_files(lambda p, n, box, score, at: [n, *yolo_box(p, box), *tail(at)])
    with pytest.raises(detbench.DetbenchError, match="save_conf=True"):
        detbench.load_predictions("found", yolo)


def test_text_files_number_classes_by_their_list_or_past_roboflows_parent():
    write_text_files(TEXT_ROWS["plain"])
    WRITERS["coco"](Path("set"), PICTURES)
    with pytest.raises(detbench.DetbenchError, match=r"classes\.txt"):
        ap("set", "found")
    content = json.loads(Path("set/labels.json").read_text("utf-8"))
    classes = [category | {"supercategory": "things"} for category in content["categories"]]
    put_json("set/labels.json", content | {"categories": [{"id": 0, "name": "things"}, *classes]})
    assert ap("set", "found") == 1
    put("found/classes.txt", "\n".join(NAMES[::-1]))
    assert ap("set", "found") == pytest.approx(1 / 3, abs=0.02)


MISREAD = {
    "corners": lambda: results(box=corners),
    "centres": lambda: results(box=centres),
    "yxyx": lambda: results(box=lambda p, box: np.take(corners(p, box), [1, 0, 3, 2]).tolist()),
    "from-1": lambda: [row for row in results(lambda n: n + 1) if row["category_id"] < 3],
}


@pytest.mark.parametrize("word", MISREAD)
def test_a_far_better_reading_stops_the_scoring_until_the_user_settles_it(cli, yolo, word):
    put_json("found.json", MISREAD[word]())
    for command in (
        ["evaluate", "set", "found.json"],
        ["run", "--data", "set", "--detector", "predictions=found.json"],
    ):
        outcome = cli(*command)
        assert (outcome.code, f"--read-as {word} " in outcome.text) == (2, True)
        assert cli(*command, "--read-as", word).code == 0
    assert ap(yolo, "found.json", read_as=word) > 0.6
    assert ap(yolo, "found.json", read_as="ids,xywh") < 0.2


def test_fractions_are_scaled_and_the_reading_is_said(cli, yolo):
    put_json("found.json", results(box=fractions))
    assert ap(yolo, "found.json") == 1
    shown = cli("evaluate", "set", "found.json").text
    assert "labels as YOLO" in shown
    assert "in fractions of the image" in shown


@pytest.mark.parametrize("seed", range(30))
def test_a_detector_that_is_merely_poor_is_scored(yolo, seed):
    rng = np.random.default_rng(seed)
    blurred = lambda p, box: np.abs(box + rng.normal(0, 1 + seed % 6, 4)).tolist()  # noqa: E731
    assert ap(yolo, results(lambda label: int(rng.integers(1, 3)), blurred)) < 0.4


def test_a_plugin_whose_labels_are_off_by_one_fails_its_row(painted):
    plugin = write_plugin("""
        class Mine(detbench.Detector):
            class_names = ["background", *NAMES]

            def __init__(self, options):
                pass

            def predict(self, images):
                return [rectangles(image) for image in images]
    """)
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted, no_timing=True).rows
    assert (row.status, "off by one" in row.caveats[0].text) == ("failed", True)


def test_the_collector_matches_names_and_files(yolo):
    collector = detbench.Collector(yolo, ["dog", "Kettle"])
    for p in PICTURES:
        boxes = np.reshape([corners(p, box) for label, *box in p.objects if label == 2], (-1, 4))
        collector.add([p.file], [detbench.Detections(boxes, [1] * len(boxes), [1] * len(boxes))])
    assert ap(yolo, collector.predictions()) == pytest.approx(1 / 3)
