"""A checkpoint loaded by us gives the boxes that it gives when loaded and run the vendor's way."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

import detbench
from detbench import Detections
from detbench.models.registry import Registry
from detbench_plugins.detectors.catalogue import catalogue
from detbench_plugins.hub import HubModel
from helpers import vendors
from helpers.vendors import IMAGES, NAMES, SIZE, assert_matches


def published(name):
    return HubModel(catalogue()[name].weights).cached() or pytest.skip(
        f"run `detbench fetch {name}`"
    )


@pytest.mark.parametrize(
    "name", [n for n, e in catalogue().items() if e.library == "torchvision" and e.weights]
)
@pytest.mark.usefixtures("small_torchvision")
def test_torchvision(name):
    from torchvision import models

    builder = catalogue()[name].model
    vendor = vendors.save_torchvision(builder, "model.pth")
    detector = detbench.load_detector(builder, "model.pth", size=None if "ssd" in name else SIZE)
    assert detector.class_names == ["", *NAMES]
    assert_matches(detector, vendors.torchvision_predict(vendor))

    spec, listed = Registry().detector(name), models.get_model_weights(builder).COCO_V1
    assert spec.weights.address == listed.url
    if "faster-rcnn-mobilenet" in name:  # the two differ only in their input size
        with pytest.raises(detbench.DetbenchError, match="could be for faster-rcnn-mobilenet or"):
            Registry().read_entry("model.pth")
    else:
        assert Registry().read_entry("model.pth")[0] == name
    assert spec.published_ap == listed.meta["_metrics"]["COCO-val2017"]["box_map"]


@pytest.mark.parametrize(
    "name",
    ["yolov8n", "yolov8s", "yolov3-tiny", "yolov5n", "yolov9t", "yolov10n", "yolo11n", "yolo26n"],
)
def test_ultralytics_under_its_validation_recipe(name):
    vendors.save_ultralytics(name, "model.pt")
    assert Registry().read_entry("model.pt")[0] == name
    detector = detbench.load_detector("model.pt")
    nms_free = name in ("yolov10n", "yolo26n")
    assert (detector.recipe.method == "none") == nms_free
    expected = list(vendors.ultralytics_validate("model.pt", **{"nms": False} if nms_free else {}))
    for found in expected:  # YOLO26's random weights give negative sizes, which we make 0
        found.xyxy[:, 2:] = np.maximum(found.xyxy[:, :2], found.xyxy[:, 2:])
    assert_matches(detector, expected)


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "yolov10n"])
def test_a_detectors_own_caps_rise_for_dense_scenes(name):
    save = vendors.save_ultralytics if name == "yolov10n" else vendors.save_torchvision
    save(name, "model.pt")
    usual, raised = (
        detbench.load_detector(name, "model.pt", size=SIZE, nms="none", max_detections=most)
        for most in (None, 1000)
    )
    assert len(usual.predict(IMAGES[:1])[0]) <= 300 < len(raised.predict(IMAGES[:1])[0])


def test_ultralytics_rt_detr():
    vendors.save_ultralytics("rtdetr-l", "model.pt")
    detector = detbench.load_detector("ultralytics=model.pt")
    from ultralytics import RTDETR

    results = [
        RTDETR("model.pt").predict(each[..., ::-1].copy(), conf=0.001)[0].boxes for each in IMAGES
    ]
    assert_matches(
        detector, [Detections(each.xyxy, each.conf, each.cls) for each in results], share=0.9
    )


@pytest.mark.parametrize("name", ["yolov1", "yolov2", "yolov4", "yolov7", "yolox-s"])
def test_libreyolo(name):
    wrapper, side = vendors.save_libreyolo(name, "model.pt"), 448 if name == "yolov1" else SIZE
    assert Registry().read_entry("model.pt")[0] == name
    detector = detbench.load_detector("model.pt", size=side)
    images = [np.array(Image.fromarray(each).resize((side, side * 3 // 4))) for each in IMAGES]
    settings = {"conf": 0.001, "iou": 0.6, "max_det": 300, "imgsz": side}
    results = [wrapper.predict(Image.fromarray(each), **settings).boxes for each in images]
    expected = [Detections(each.xyxy, each.conf, each.cls) for each in results]
    assert_matches(detector, expected, images)


@pytest.mark.parametrize(
    ("name", "millions"), [("d-fine-n", 3.8), ("rf-detr-n", 30.5), ("fcos-r18", 19.3)]
)
def test_an_untrained_model_is_as_large_as_its_name_says(name, millions):
    detector = detbench.load_detector(name, "untrained")
    assert detector.parameters / 1e6 == pytest.approx(millions, abs=0.1)


@pytest.mark.parametrize(
    "kind", ["detr", "rt_detr", "rt_detr_v2", "d_fine", "deimv2", "lw_detr", "rf_detr"]
)
def test_transformers(kind):
    vendors.save_transformers(kind, "model")
    detector = detbench.load_detector("model")
    assert detector.class_names == NAMES
    assert_matches(detector, vendors.transformers_predict("model"))
    assert not detector.cannot_export


def test_a_card_that_antialiases_unlike_its_processor_is_noticed():
    vendors.save_transformers("rf_detr", "model")
    detector = detbench.load_detector("model")
    antialiased = replace(detector.card.resize, interpolation="antialias")
    detector.card = replace(detector.card, resize=antialiased)
    assert "RfDetrImageProcessor resizes" in detector.cannot_export


@pytest.mark.parametrize(
    ("kind", "eval_size"),
    [("rt_detr", SIZE), ("rt_detr_v2", SIZE), ("d_fine", SIZE), ("deimv2", [SIZE, SIZE])],
)
def test_a_fixed_evaluation_size_keeps_the_position_embedding_at_any_size(kind, eval_size):
    vendors.save_transformers(kind, "model")
    expected = detbench.load_detector("model", size=192).predict(IMAGES[:1])[0]
    config = Path("model/config.json")
    fixed = {"eval_size": eval_size, "anchor_image_size": [SIZE, SIZE]}
    config.write_text(json.dumps(json.loads(config.read_text()) | fixed))
    [found] = detbench.load_detector("model", size=192).predict(IMAGES[:1])
    np.testing.assert_array_equal(found.scores, expected.scores)
    np.testing.assert_array_equal(found.xyxy, expected.xyxy)


def test_published_detr_gives_the_stored_predictions(test_data):
    published("detr-r50")
    dataset = detbench.load_dataset(test_data / "coco-val-150")
    stored = detbench.load_predictions(
        test_data / "coco-val-150/detr-resnet-50.predictions.json", dataset
    )
    detector = detbench.load_detector("detr-r50")
    slots = np.array([detector.class_names.index(name) for name in dataset.class_names])
    rows = [stored.take(stored.image == image) for image in range(2)]
    expected = [
        Detections(detbench.boxes.xywh_to_xyxy(r.xywh), r.scores, slots[r.label]) for r in rows
    ]
    assert_matches(
        detector, expected, [detbench.read_image(dataset.path_of(image)) for image in range(2)]
    )


def test_published_owl_vit_encodes_its_prompts_once():
    import transformers as hf

    folder, names = published("owlvit-b32"), ["coffee_cup", "spoon", "table"]
    model, processor = (
        kind.from_pretrained(folder) for kind in (hf.OwlViTForObjectDetection, hf.OwlViTProcessor)
    )
    prompts = [[f"a photo of a {name.replace('_', ' ')}" for name in names]]
    with torch.no_grad():
        outputs = model(
            **processor(text=prompts, images=Image.fromarray(IMAGES[0]), return_tensors="pt")
        )
    [found] = processor.post_process_grounded_object_detection(outputs, 0, [IMAGES[0].shape[:2]])
    everything = Detections(found["boxes"], found["scores"], found["labels"])
    detector = detbench.load_detector("owlvit-b32", class_names=names)
    detector.model.owlvit.text_model = None
    assert_matches(detector, [detbench.nms(everything, "none", max_detections=300)], IMAGES[:1])


def test_grounding_dino():
    import transformers as hf

    torch.manual_seed(0)
    words = ["[PAD]", *(f"w{n}" for n in range(1, 1030))]
    for at, word in {
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }.items():
        words[at] = word  # the model knows BERT's numbers for these
    words[200:205] = NAMES
    tokenizer = hf.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]
        ),
        text_config=hf.BertConfig(
            vocab_size=1030,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
        ),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=32,
        num_queries=40,
        max_text_len=16,
    )
    model = hf.GroundingDinoForObjectDetection(config).eval()
    model.model.decoder.layer_norm.weight.data *= 0.2  # keeps scores short of 1
    processor = hf.GroundingDinoProcessor(
        hf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 200}), tokenizer
    )
    model.save_pretrained("model")
    processor.save_pretrained("model")
    names, spans = ["cat_dog", "fox", "owl elk"], [slice(1, 3), slice(4, 5), slice(6, 8)]
    expected = []
    for image in IMAGES:
        with torch.no_grad():
            outputs = model(
                **processor(
                    images=Image.fromarray(image),
                    text="cat dog. fox. owl elk.",
                    return_tensors="pt",
                )
            )
        chances = outputs.logits[0].sigmoid()
        by_class = torch.stack([chances[:, span].mean(1) for span in spans], 1)
        xyxy = detbench.boxes.cxcywh_to_xyxy(outputs.pred_boxes[0].numpy()) * (
            image.shape[1::-1] * 2
        )
        expected.append(Detections(xyxy.repeat(3, 0), by_class.flatten(), np.tile(range(3), 40)))
    assert_matches(
        detbench.load_detector("grounding-dino-tiny", "model", class_names=names), expected
    )

    many = [f"w{n}" for n in range(1, 15)]  # two captions
    [found] = detbench.load_detector("grounding-dino-tiny", "model", class_names=many).predict(
        IMAGES[:1]
    )
    assert (len(found), {label // 7 for label in found.labels}) == (300, {0, 1})


def test_owlv2_whose_boxes_are_of_a_padded_square():
    import transformers as hf

    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    config = hf.Owlv2Config(
        text_config=tower,
        vision_config=tower | {"image_size": 96, "patch_size": 16},
        projection_dim=32,
    )
    model = hf.Owlv2ForObjectDetection(config).eval()
    for head in model.class_head, model.box_head:
        for parameter in head.parameters():
            parameter.data.normal_(0, 0.1)
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    words = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({word: at for at, word in enumerate(words)}, [], pad_token="!")
    tokenizer.model_max_length = 16
    images = hf.Owlv2ImageProcessor(size={"height": 96, "width": 96})
    processor = hf.Owlv2Processor(images, tokenizer)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    prompts, expected = [[f"a photo of a {name}" for name in NAMES]], []
    for image in IMAGES:
        with torch.no_grad():
            outputs = model(**processor(Image.fromarray(image), prompts, return_tensors="pt"))
        [found] = processor.post_process_grounded_object_detection(outputs, 0, [image.shape[:2]])
        expected.append(Detections(found["boxes"], found["scores"], found["labels"]))
    assert_matches(detbench.load_detector("owlv2-b16", "model", class_names=NAMES), expected)


WATCHED = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("contact", arguments)
        raise OSError("no network in this test")
sys.addaudithook(refuse)
import detbench, numpy, torch, PIL.Image
before = PIL.Image.open, torch.save
for name in ("yolov8n", "ssdlite320", "detr-r50", "yolox-s"):
    detector = detbench.load_detector(name, "untrained", threads=2, size=320)
    detector.predict([numpy.zeros((40, 60, 3), "u1")])
import detbench_plugins.runtimes.openvino, detbench_plugins.runtimes.onnxruntime, nncf
print(torch.get_num_threads(), before == (PIL.Image.open, torch.save))
"""


def test_with_default_settings_no_library_phones_home_or_changes_the_process():
    from detbench.core.telemetry import OPT_OUTS

    unset = {*OPT_OUTS, "DETBENCH_OFFLINE", "HF_HUB_OFFLINE", "PYTEST_CURRENT_TEST", "CI"}
    plain = {name: value for name, value in os.environ.items() if name not in unset}
    assert (
        subprocess.check_output([sys.executable, "-c", WATCHED], env=plain, text=True) == "2 True\n"
    )
