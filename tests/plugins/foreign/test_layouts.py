import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import detbench
from detbench_plugins.foreign.description import conventions
from detbench_plugins.foreign.inference import examine
from detbench_plugins.portable import pixels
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


@pytest.mark.parametrize("layout", conventions().layouts)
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
def test_trials_change_the_usual_preprocessing_only_where_it_is_wrong(painted, takes, wanted):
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


def test_a_model_that_finds_nothing_under_any_guess_is_refused(painted):
    write_graph("model.onnx")
    Path("classes.txt").write_text("green\nred\ngreen")
    with pytest.raises(detbench.DetbenchError, match="no known preprocessing and layout finds the"):
        settled(painted)


DESCRIPTION = """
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
def test_a_complete_description_is_taken_at_its_word(painted, layout):
    write_graph("model.onnx", layout)
    description = DESCRIPTION.format(layout, "false" if "yolo" in layout else "true")
    Path("model.toml").write_text(description)
    card, ap50 = settled(painted)
    assert ("inferred_from" in card, ap50) == (False, pytest.approx(1))
    Path("model.toml").write_text(description.replace('"red", ', ""))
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


IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
MMDEPLOY_RCNN = [
    {"type": "Resize", "keep_ratio": True, "size": [800, 1333]},
    {"type": "Normalize", "to_rgb": True, **IMAGENET},
    {"type": "Pad", "size_divisor": 32},
]
MMDEPLOY_RTMDET = [
    {"type": "Resize", "keep_ratio": True, "size": [320, 320]},
    {"type": "Pad", "size": [320, 320], "pad_val": {"img": [100, 100, 100]}},
    {"type": "Normalize", "to_rgb": False, **IMAGENET},
    {"type": "Pad", "size_divisor": 1},
]
MMDEPLOY_STRETCH = [{"type": "Resize", "keep_ratio": False, "size": [512, 256]}, MMDEPLOY_RCNN[1]]
PADDLE_RCNN = [
    {"type": "Resize", "keep_ratio": True, "target_size": [800, 1333]},
    {"type": "NormalizeImage", "is_scale": False, **IMAGENET},
    {"type": "PadStride", "stride": 32},
]
PADDLE_YOLOX = [
    {"type": "Resize", "keep_ratio": True, "target_size": 416},
    {"type": "Pad", "size": [416, 416], "fill_value": [114.0, 114.0, 114.0]},
]
MEAN_COLOUR = (124, 116, 104)


@pytest.mark.parametrize(
    ("layout", "steps", "shape", "resized", "canvas", "padding"),
    [
        ("mmdeploy", MMDEPLOY_RCNN, (480, 640), (800, 1067), (800, 1088), MEAN_COLOUR),
        ("mmdeploy", MMDEPLOY_RCNN, (900, 300), (1333, 444), (1344, 448), MEAN_COLOUR),
        ("mmdeploy", MMDEPLOY_RTMDET, (480, 640), (240, 320), (320, 320), (100, 100, 100)),
        ("mmdeploy", MMDEPLOY_STRETCH, (480, 640), (256, 512), (256, 512), None),
        ("paddle", PADDLE_RCNN, (640, 480), (1067, 800), (1088, 800), MEAN_COLOUR),
        ("paddle", PADDLE_YOLOX, (480, 640), (312, 416), (416, 416), (114, 114, 114)),
    ],
)
def test_a_graph_of_any_size_runs_at_the_size_that_its_files_state(
    layout, steps, shape, resized, canvas, padding
):
    write_graph("model.onnx", "mmdeploy", "any size")
    name_classes()
    pipeline = {"pipeline": {"tasks": [{"transforms": steps}]}}
    config = {"label_list": COLOURS, "Preprocess": steps}
    Path(BESIDE[layout][0]).write_text(json.dumps(pipeline if layout == "mmdeploy" else config))
    detector = detbench.load_detector("model.onnx")
    placed = pixels.place(detector.card.resize, [np.zeros((*shape, 3), np.uint8)], clip=False)
    assert (placed.spans[0][2:], placed.canvas) == (resized, canvas)
    assert padding in (None, detector.card.resize.padding)
    assert "guess" not in " ".join(detector.notes)


def test_the_notes_say_what_is_a_guess(painted):
    write_graph("model.onnx", takes="any size")
    name_classes()
    notes = " ".join(detbench.load_detector("model.onnx").notes)
    assert "Its card is a guess" in notes
    assert "640 px is a guess" in notes
    settled(painted)
    tried = detbench.load_detector("model.onnx", card="card.toml", size=160)
    assert "guess" not in " ".join(tried.notes)


@pytest.mark.parametrize("layout", ["yolox", "rf-detr", "torchvision-rcnn", "boxes-scores"])
def test_the_template_suggests_what_is_usual_for_its_own_output(painted, layout):
    write_graph("model.onnx", layout, TAKES.get(layout, "rgb"))
    with pytest.raises(detbench.DetbenchError, match="does not name its classes"):
        settled(painted)
    template = Path("model.toml").read_text().replace("[]", json.dumps(COLOURS))
    template = template.replace('[""]', json.dumps(["", *COLOURS]))
    Path("model.toml").write_text(re.sub(r"^# (?=\w+ = )", "", template, flags=re.MULTILINE))
    card, ap50 = settled(painted)
    assert (card["output"], ap50) == (layout, pytest.approx(1))


def test_outputs_that_no_card_can_describe_are_pointed_to_plugins():
    write_model("float[1,3,8,8] image", "heat = Sigmoid(image)", "float[1,3,8,8] heat")
    with pytest.raises(detbench.DetbenchError, match=r"heat \[1, 3, 8, 8\].*docs/plugins.md"):
        detbench.load_detector("model.onnx")
    assert not Path("model.toml").exists()


def write_model(inputs, body, outputs="float[B,K,6] output"):
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    text = f"{header} model ({inputs}) => ({outputs}) {{{body}}}"
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


ROWS_CARD = DESCRIPTION.replace("cxcywh", "xyxy").format("detections", "false")
# One row for each image, whose score is the image's brightest value.
BRIGHTEST = """
    flat = Flatten(image)
    last = Constant<value_ints=[-1]>()
    peak = ReduceMax(flat, last)
    score = Unsqueeze(peak, last)
    place = Constant<value_floats=[0.0, 0.0, 0.0, 0.0, 1.0, 0.0]>()
    box = Constant<value_floats=[8.0, 8.0, 80.0, 80.0, 0.0, 0.0]>()
    placed = Mul(score, place)
    output = Add(placed, box)
"""


@pytest.mark.parametrize("shape", ["1,1,160,160", "1,160,160,1"])
def test_a_graph_of_one_channel_is_given_luma(shape):
    write_model(f"float[{shape}] image", BRIGHTEST)
    Path("model.toml").write_text(ROWS_CARD)
    image = np.full((160, 160, 3), (250, 100, 10), np.uint8)
    [found] = detbench.load_detector("model.onnx").predict([image])
    assert found.scores == pytest.approx([round(0.299 * 250 + 0.587 * 100 + 0.114 * 10) / 255])


@pytest.mark.parametrize(
    ("resize", "clip", "right_edge"),
    [
        ("stretch", "", 200),
        ("stretch", "clip = true", 160),
        ("letterbox", "", 160),
        ("letterbox", "clip = false", 200),
    ],
)
def test_the_clip_key_decides_whether_boxes_may_leave_the_image(resize, clip, right_edge):
    write_model("float[1,3,160,160] image", BRIGHTEST.replace("80.0, 80.0", "200.0, 80.0"))
    Path("model.toml").write_text(ROWS_CARD.replace("letterbox", resize) + clip)
    [found] = detbench.load_detector("model.onnx").predict([np.full((160, 160, 3), 200, np.uint8)])
    assert found.xyxy.tolist() == [[8, 8, right_edge, 80]]
