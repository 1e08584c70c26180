"""Vendors' models with random weights that find many things, and the vendors' own predictions."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from skimage import data
from torch import nn

import detbench
from detbench_plugins.detectors.catalogue import catalogue

SIZE = 160
NAMES = ["cat", "dog", "fox", "owl", "elk"]
IMAGES = [
    np.array(Image.fromarray(image).resize(size))
    for image, size in (
        (data.coffee(), (213, 131)),
        (data.astronaut(), (101, 150)),
        (data.chelsea(), (320, 111)),
    )
]


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def enliven(model, run, layers):
    """Settle batch norms on real images; give each layer in `layers` a (mean, spread) of output."""

    def rescale(layer, inputs, output):
        mean, spread = layers[layer]
        layer.bias.zero_()
        layer.weight.normal_()
        layer.weight -= layer.weight.mean(1, keepdim=True)
        layer.weight *= spread / layer.forward(*inputs).std()
        per_output = layer.forward(*inputs).movedim(1 if layer.weight.ndim == 4 else -1, 0)
        layer.bias += mean - per_output.flatten(1).mean(1)
        hooks.pop(layer).remove()
        return layer.forward(*inputs)

    norms = [each for each in model.eval().modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        # A deep random network is chaotic unless its activations are mostly switched on.
        norm.bias.data.fill_(1.5)
    hooks = {layer: layer.register_forward_hook(rescale) for layer in layers}
    with torch.no_grad():
        run()
    return model.eval()


def torchvision_model(builder, frozen=False):
    from torchvision import models

    from detbench_plugins.pytorch.batch_norm import freeze_batch_norms

    torch.manual_seed(0)
    sizes = {} if builder.startswith("ssd") else {"min_size": SIZE, "max_size": SIZE}
    slots = 91 if frozen else len(NAMES) + 1
    model = models.get_model(
        builder, weights=None, weights_backbone=None, num_classes=slots, **sizes
    )
    layers = {}
    for name, layer in model.named_modules():
        if name.endswith(("cls_score", "mask_fcn_logits", "rpn.head.cls_logits")):
            layers[layer] = 0, 2
        elif name.endswith("classification_head.cls_logits"):
            layers[layer] = -5, 1.5
        elif isinstance(layer, nn.Conv2d | nn.Linear) and (
            "bbox_pred" in name or "bbox_reg" in name
        ):
            layers[layer] = 1 if "fcos" in builder else 0, 0.3
    enliven(model, lambda: model([as_tensor(each) for each in IMAGES]), layers)
    if frozen:
        state = model.state_dict()
        freeze_batch_norms(model, 1e-5)
        model.load_state_dict(state)
    return model


def torchvision_predict(model):
    with torch.no_grad():
        outputs = [model([as_tensor(image)])[0] for image in IMAGES]
    masks = [each["masks"][:, 0] > 0.5 if "masks" in each else None for each in outputs]
    return [
        detbench.Detections(o["boxes"], o["scores"], o["labels"], m)
        for o, m in zip(outputs, masks, strict=True)
    ]


def save_torchvision(builder, path):
    model = torchvision_model(builder)
    torch.save({"model": model.state_dict(), "class_names": NAMES}, path)
    return model


def save_ultralytics(name, path):
    """Saved as ultralytics' trainer saves: the whole model, in half precision."""
    from detbench_plugins.detectors.ultralytics_models import tasks

    torch.manual_seed(0)
    kind = tasks.RTDETRDetectionModel if name.startswith("rtdetr") else tasks.DetectionModel
    model = kind(f"{name}.yaml", nc=len(NAMES), verbose=False)
    head, layers = model.model[-1], {}
    for branch, output in {
        "cv3": (-9, 2),
        "one2one_cv3": (-5, 2),
        "cv2": (0, 2),
        "one2one_cv2": (0, 2),
    }.items():
        layers |= {level[-1]: output for level in getattr(head, branch, [])}
    if name.startswith("rtdetr"):
        layers[head.dec_score_head[-1]] = -4, 1.5
    square = torch.stack(
        [as_tensor(np.array(Image.fromarray(each).resize((SIZE, SIZE)))) for each in IMAGES]
    )
    enliven(model, lambda: model(nn.functional.pad(square, [16] * 4, value=114 / 255)), layers)
    model.names = dict(enumerate(NAMES))
    torch.save({"model": model.half(), "train_args": {"imgsz": SIZE, "task": "detect"}}, path)


def ultralytics_validate(path, **settings):
    """What ultralytics' own validator predicts on the images."""
    import ultralytics

    for folder in ("images", "labels"):
        Path("set", folder).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"set/images/{number}.png")
        Path(f"set/labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("set/data.yaml").write_text(
        f"path: {Path('set').absolute()}\ntrain: images\nval: images\nnames: {NAMES}"
    )
    with mock.patch("ultralytics.data.utils.check_font"):  # it would download one
        done = ultralytics.YOLO(path).val(
            data="set/data.yaml",
            batch=1,
            plots=False,
            save_json=True,
            project=Path("val").absolute(),
            **settings,
        )
    rows = json.loads((done.save_dir / "predictions.json").read_text())
    for number in range(len(IMAGES)):
        own = [row for row in rows if row["image_id"] == number]
        xywh, scores, ids = (
            np.array([row[key] for row in own]) for key in ("bbox", "score", "category_id")
        )
        yield detbench.Detections(detbench.boxes.xywh_to_xyxy(xywh), scores, ids - 1)


def save_libreyolo(name, path):
    """Its smallest form. Gives the library's own wrapper."""
    from detbench_plugins.detectors.libreyolo import build, network_input

    torch.manual_seed(0)
    names = [f"thing {n}" for n in range(20)] if name == "yolov1" else NAMES
    wrapper = build(name, len(names), {"yolov7": "b", "yolox-s": "n"}.get(name, "t"))
    side = 448 if name == "yolov1" else SIZE
    images = [as_tensor(np.array(Image.fromarray(each).resize((side, side)))) for each in IMAGES]
    heads = (nn.Conv2d, nn.Linear)
    last = [m for m in wrapper.model.modules() if isinstance(m, heads) and m.bias is not None]
    layers = dict.fromkeys(last, (0.3, 0.15) if name == "yolov1" else (-0.5, 0.7))
    enliven(wrapper.model, lambda: wrapper.model(network_input(name, torch.stack(images))), layers)
    torch.save({"model": wrapper.model.state_dict(), "names": dict(enumerate(names))}, path)
    return wrapper


def _small_config(kind):
    """A config of this model type, and its processor."""
    import transformers as hf

    small = {"id2label": dict(enumerate(NAMES)), "d_model": 32, "num_queries": 40}
    small |= {"decoder_ffn_dim": 32, "decoder_layers": 2}
    square = {"size": {"height": SIZE, "width": SIZE}}
    resnet = {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "embedding_size": 16}
    resnet["layer_type"] = "basic"
    if kind == "detr":
        small |= {"encoder_layers": 1, "encoder_ffn_dim": 32, "init_std": 0.2}
        backbone = hf.ResNetConfig(**resnet, out_indices=[4])
        processor = hf.DetrImageProcessor(size={"shortest_edge": 128, "longest_edge": 200})
    elif kind in ("lw_detr", "rf_detr"):
        vit = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        vit |= {
            "image_size": SIZE,
            "patch_size": 8,
            "out_indices": [1, 2],
            "initializer_range": 0.1,
        }
        small |= {"group_detr": 2, "init_std": 0.15}
        if kind == "lw_detr":
            small["projector_scale_factors"] = [1.0]
            backbone = hf.LwDetrViTConfig(**vit, window_block_indices=[0], num_windows=4)
            processor = hf.DeformableDetrImageProcessor(**square)
        else:
            backbone, processor = hf.RfDetrDinov2Config(**vit), hf.RfDetrImageProcessor(**square)
    else:
        small |= {"encoder_in_channels": [16, 32, 32], "decoder_in_channels": [32] * 3}
        small |= {"encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "initializer_range": 0.15}
        backbone = hf.RTDetrResNetConfig(**resnet, out_indices=[2, 3, 4])
        processor = hf.RTDetrImageProcessor(**square)
    return hf.AutoConfig.for_model(kind, backbone_config=backbone, **small), processor


def save_transformers(kind, folder):
    import transformers as hf

    torch.manual_seed(0)
    config, processor = _small_config(kind)
    model = hf.AutoModelForObjectDetection.from_config(config).eval()
    if kind == "detr":
        model.model.query_position_embeddings.weight.data.normal_(0, 3)
        model.class_labels_classifier.weight.data.normal_(0, 1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def save_any(name):
    """Random weights for a detector of any library, in the working folder. Gives their path."""
    entry = catalogue()[name]
    if entry.library == "torchvision":
        save_torchvision(entry.model, path := "model.pth")
    elif entry.library == "ultralytics":
        save_ultralytics(name, path := "model.pt")
    elif entry.library == "libreyolo":
        save_libreyolo(name, path := "model.pt")
    else:
        save_transformers(entry.model, path := "model")
    return path


def transformers_predict(folder):
    import transformers as hf

    model = hf.AutoModelForObjectDetection.from_pretrained(folder)
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    for image in IMAGES:
        with torch.no_grad():
            outputs = model(**processor(images=Image.fromarray(image), return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, 0, [image.shape[:2]])
        yield detbench.Detections(found["boxes"], found["scores"], found["labels"])


def assert_matches(detector, expected, images=IMAGES, share=0.95, score=1e-3, pixels=0.1):
    """Nearly every box has a match on the other side; rounding may tip a few over a threshold."""
    expected = list(expected)
    whole = detbench.Detections.concatenate(expected)
    assert len(whole) >= 10 * len(expected)
    assert len(set(whole.labels)) > 1
    for image, theirs in zip(images, expected, strict=True):
        [ours] = detector.predict([image])
        matches = (
            (np.abs(ours.xyxy[:, None] - theirs.xyxy).max(2) < pixels)
            & (np.abs(ours.scores[:, None] - theirs.scores) < score)
            & (ours.labels[:, None] == theirs.labels)
        )
        assert min(matches.any(0).mean(), matches.any(1).mean()) >= share
        if theirs.masks is not None:
            own, their = (
                masks[rows]
                for masks, rows in zip((ours.masks, theirs.masks), matches.nonzero(), strict=True)
            )
            assert (own & their).sum() > 0.98 * (own | their).sum()
