"""A checkpoint loaded by us gives the boxes that it gives when loaded and run the vendor's way."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import detbench
from detbench import Detections
from detbench.plugin.registry import Registry
from detbench_plugins.detectors import TORCHVISION, TRANSFORMERS
from detbench_plugins.hub import HubModel
from helpers import vendors
from helpers.vendors import IMAGES, NAMES, SIZE, assert_matches


def published(name):
    return HubModel(TRANSFORMERS[name][1]).cached() or pytest.skip(f"run `detbench fetch {name}`")


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    from torchvision import models

    builder = TORCHVISION[name][1]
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
    "name", ["yolov8n", "yolov8s", "yolov3-tiny", "yolov5n", "yolov10n", "yolo11n"]
)
def test_ultralytics_under_its_validation_recipe(name):
    vendors.save_ultralytics(name, "model.pt")
    assert Registry().read_entry("model.pt")[0] == name
    detector = detbench.load_detector("model.pt")
    nms_free = name == "yolov10n"
    assert (detector.recipe.method == "none") == nms_free
    assert_matches(
        detector, vendors.ultralytics_validate("model.pt", **({"nms": False} if nms_free else {}))
    )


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


@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_transformers(kind):
    vendors.save_transformers(kind, "model")
    detector = detbench.load_detector("model")
    assert detector.class_names == NAMES
    assert_matches(detector, vendors.transformers_predict("model"))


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
    expected = []
    for image in IMAGES:
        with torch.no_grad():
            outputs = model(
                **processor(
                    images=Image.fromarray(image),
                    text="cat. dog. fox. owl. elk.",
                    return_tensors="pt",
                )
            )
        outputs.logits[..., ::2] = outputs.logits[..., 11:] = -torch.inf  # marks are no class
        [found] = processor.post_process_grounded_object_detection(
            outputs, threshold=0, target_sizes=[image.shape[:2]]
        )
        expected.append(
            Detections(found["boxes"], found["scores"], outputs.logits[0].argmax(1) // 2)
        )
    assert_matches(
        detbench.load_detector("grounding-dino-tiny", "model", class_names=NAMES), expected
    )

    many = [f"w{n}" for n in range(1, 15)]  # two captions
    [found] = detbench.load_detector("grounding-dino-tiny", "model", class_names=many).predict(
        IMAGES[:1]
    )
    assert (len(found), int((found.labels < 7).sum())) == (80, 40)


WATCHED = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("contact", arguments)
        raise OSError("no network in this test")
sys.addaudithook(refuse)
import detbench, numpy, torch, PIL.Image
before = PIL.Image.open, torch.save
for name in ("yolov8n", "ssdlite320", "detr-r50"):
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
