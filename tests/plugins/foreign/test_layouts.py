import json
import tomllib
from pathlib import Path

import pytest

import detbench
from detbench_plugins.foreign.declared import knowledge
from detbench_plugins.foreign.inference import examine
from helpers.graphs import write_graph
from helpers.scenes import COLOURS, paint_dataset

TAKES = {
    "yolox": "yolox",
    "rt-detr": "sizes",
    "rf-detr": "imagenet",
    "softmax": "imagenet",
    "yolo-nas": "uint8",
    "mmdeploy": "imagenet",
    "paddle": "paddle",
    "torchvision": "no batch",
    "torchvision-rcnn": "no batch",
}


def name_classes():
    Path("classes.txt").write_text("\n".join(COLOURS))


def settled(painted, path="model.onnx"):
    """The card that trials give, and its AP50 on all the images."""
    dataset = detbench.load_dataset(painted)
    Path("card.toml").write_text(examine(Path(path), "", lambda: dataset.sample(12)).card)
    detector = detbench.load_detector(path, card="card.toml")
    collector = detbench.Collector(dataset, detector.class_names)
    collector.add(
        dataset.image_ids, detector.predict(list(map(detbench.read_image, dataset.paths())))
    )
    ap50 = detbench.evaluate(dataset, collector.predictions()).metrics["AP50"]
    return tomllib.loads(Path("card.toml").read_text()), ap50


@pytest.mark.parametrize("layout", knowledge().layouts)
def test_every_layout_is_told_from_its_outputs(painted, layout):
    write_graph("model.onnx", layout, TAKES.get(layout, "rgb"))
    name_classes()
    card, ap50 = settled(painted)
    assert (card["output"], ap50) == (layout, pytest.approx(1))


@pytest.mark.parametrize(
    ("takes", "wanted"),
    [
        ("rgb", {"resize": "letterbox", "channels": "rgb", "mean": [0, 0, 0]}),
        ("bgr", {"channels": "bgr", "std": [1, 1, 1]}),
        ("yolox", {"channels": "bgr"}),
    ],
)
def test_trials_change_the_usual_preparation_only_where_it_is_wrong(painted, takes, wanted):
    write_graph("model.onnx", "yolov5", takes)
    name_classes()
    card, ap50 = settled(painted)
    assert ({key: card[key] for key in wanted}, ap50) == (wanted, pytest.approx(1))


def test_a_run_shows_the_card_tries_it_on_unscored_images_and_has_the_files_precision(cli):
    for seed, split in enumerate(["train", "val"]):
        paint_dataset(Path("set"), 14, seed=seed, file=f"{split}.json")
    write_graph("model.onnx", takes="fp16", external="to_centres")
    name_classes()
    outcome = cli("run", "--detector", "model.onnx", "--data", "set", "--out", "run")
    assert outcome.code == 0, outcome.text
    [line] = detbench.read_results("run").to_dict("records")
    assert (line["runtime"], line["precision"], line["AP50"]) == ("onnxruntime", "fp16", 1)
    assert 'The inferred card of model.onnx: class_names = ["red"' in outcome.text
    assert "trials on 12 images of set train" in line["note"]
    assert 'output = "yolov8"' in Path("run/rows/1/card.toml").read_text()


def test_without_class_names_it_leaves_a_card_to_fill_in(cli, painted):
    write_graph("model.onnx")
    command = "run", "--detector", "model.onnx", "--data", painted, "--no-timing", "--out", "run"
    for _ in range(2):
        outcome = cli(*command)
        assert (outcome.code, "does not name its classes" in outcome.text) == (2, True)
    card = Path("model.toml").read_text()
    assert '# output = "yolov8"' in card
    Path("model.toml").write_text(card.replace("[]", json.dumps(COLOURS)))
    assert cli(*command).code == 0


def test_a_model_that_finds_nothing_under_any_reading_is_refused(painted):
    write_graph("model.onnx")
    Path("classes.txt").write_text("green\nred\ngreen")
    with pytest.raises(detbench.DetbenchError, match="no reading finds the objects"):
        settled(painted)


DECLARED = """
    class_names = ["red", "green", "blue"]
    width = 160
    height = 160
    resize = "letterbox"
    channels = "rgb"
    mean = [0, 0, 0]
    std = [1, 1, 1]
    output = "{}"
    boxes = "cxcywh"
    normalised = {}
"""


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "sigmoid", "softmax"])
def test_a_declared_card_is_taken_at_its_word(painted, layout):
    write_graph("model.onnx", layout)
    declared = DECLARED.format(layout, "false" if "yolo" in layout else "true")
    Path("model.toml").write_text(declared)
    card, ap50 = settled(painted)
    assert ("inferred_from" in card, ap50) == (False, pytest.approx(1))
    Path("model.toml").write_text(declared.replace('"red", ', ""))
    with pytest.raises(detbench.DetbenchError, match="values per box"):
        detbench.load_detector("onnx=model.onnx", runtime="openvino")


BESIDE = {
    "paddle": (
        "infer_cfg.yml",
        "label_list: [red, green, blue]\nPreprocess:\n"
        "- {type: Resize, keep_ratio: false, target_size: [160, 160]}\n"
        "- {type: NormalizeImage, norm_type: none, is_scale: true}",
    ),
    "mmdeploy": (
        "pipeline.json",
        '{"pipeline": {"tasks": [{"transforms": [{"type": "Resize", "keep_ratio": true}, {"type": '
        '"Normalize", "mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4], '
        '"to_rgb": true}]}]}}',
    ),
}


@pytest.mark.parametrize("layout", BESIDE)
def test_files_beside_the_graph_need_no_trials(painted, layout):
    write_graph("model.onnx", layout, TAKES[layout])
    Path(BESIDE[layout][0]).write_text(BESIDE[layout][1])
    if layout == "mmdeploy":
        name_classes()
    card, ap50 = settled(painted)
    assert ("trials" in card["inferred_from"], ap50) == (False, pytest.approx(1))
