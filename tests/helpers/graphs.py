"""Small ONNX graphs that find the painted rectangles, in the layouts of vendors' exports."""

import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

SIDE = 160
CELLS = sum((SIDE // stride) ** 2 for stride in (8, 16, 32))

# From `planes`, in RGB from 0 to 1: for each colour its `xyxy`, `cxcywh`, `score` and `label`.
FINDER = """
    bright = Greater(planes, threshold)
    mask = Cast<to=1>(bright)
    columns = ReduceMax<keepdims=0>(mask, two)
    rows = ReduceMax<keepdims=0>(mask, three)
    left = ArgMax<axis=2>(columns)
    top = ArgMax<axis=2>(rows)
    right = ArgMax<axis=2, select_last_index=1>(columns)
    bottom = ArgMax<axis=2, select_last_index=1>(rows)
    whole = Concat<axis=2>(left, top, right, bottom)
    corners = Cast<to=1>(whole)
    xyxy = Add(corners, past_the_end)
    cxcywh = MatMul(xyxy, to_centres)
    fractions = Div(cxcywh, side)
    present = ReduceMax(columns, two)
    score = Mul(present, sure)
    chances = Mul(score, identity)
    twenty = Mul(chances, ten)
    logits_ = Sub(twenty, five)
    zero = Mul(score, nought)
    label = Add(zero, numbers)
    flat_score = Squeeze(score, two)
    flat_label = Squeeze(label, two)
    whole_label = Cast<to=7>(flat_label)
"""
CONSTANTS = {
    **{name: np.array([n]) for n, name in enumerate(["first", "one", "two", "three"])},
    "threshold": 0.53,
    "sure": 0.9,
    "side": SIDE,
    "nought": 0,
    "five": 5,
    "ten": 10,
    "eight": 8,
    "byte": 255,
    "past_the_end": [0, 0, 1, 1],
    "to_centres": [[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]],
    "identity": np.eye(3).tolist(),
    "numbers": [[0], [1], [2]],
    "cells": [[0, 0], [1, 0], [2, 0]],
    "mean": np.reshape([0.485, 0.456, 0.406], (3, 1, 1)).tolist(),
    "std": np.reshape([0.229, 0.224, 0.225], (3, 1, 1)).tolist(),
    "to_anchors": np.array([0, 0, 0, 0, CELLS - 3, 0]),
    "reversed": np.array([2, 1, 0]),
    "counts": np.array([[3]]),
}
SHAPE = f"[1,3,{SIDE},{SIDE}]"
INPUTS = {
    "rgb": (f"float{SHAPE} images", "planes = Identity(images)"),
    "bgr": (f"float{SHAPE} images", "planes = Gather<axis=1>(images, reversed)"),
    "yolox": (f"float{SHAPE} images", "s = Div(images, byte) planes = Gather<axis=1>(s, reversed)"),
    "imagenet": (f"float{SHAPE} images", "s = Mul(images, std) planes = Add(s, mean)"),
    "uint8": (f"uint8{SHAPE} images", "s = Cast<to=1>(images) planes = Div(s, byte)"),
    "fp16": (f"float16{SHAPE} images", "planes = Cast<to=1>(images)"),
    "paddle": (f"float{SHAPE} image, float[1,2] scale_factor", "planes = Identity(image)"),
    "sizes": (f"float{SHAPE} images, int64[1,2] orig_target_sizes", "planes = Identity(images)"),
    "any size": ("float[1,3,H,W] images", "planes = Identity(images)"),
    "no batch": (f"float[3,{SIDE},{SIDE}] images", "planes = Unsqueeze(images, first)"),
}


def table(columns, then="output = Identity(t)"):
    return "output", f"t = Concat<axis=2>({columns}) {then}"


ANCHORS, FLAT = "output = Pad(t, to_anchors)", "output = Squeeze(t, first)"
YOLOV8 = table("cxcywh, chances", "p = Pad(t, to_anchors) output = Transpose<perm=[0,2,1]>(p)")
LISTS = "b = Squeeze(xyxy, first) s_ = Squeeze(flat_score, first) l0 = Squeeze(whole_label, first)"
OUTPUTS = {
    "yolov8": YOLOV8,
    "yolov9-dual": ("other, output", f"{YOLOV8[1]} other = Mul(output, nought)"),
    "yolov5": table("cxcywh, present, chances", ANCHORS),
    "yolox": (
        "output",
        "u = Div(cxcywh, eight) xy, wh = Split<axis=2, num_outputs=2>(u) c = Sub(xy, cells)"
        f" e = Log(wh) {table('c, e, present, chances', ANCHORS)[1]}",
    ),
    "detections": table("xyxy, score, label"),
    "ultralytics-rt-detr": table("fractions, score, label"),
    "rt-detr": (
        "labels, boxes, scores",
        "labels = Identity(whole_label) scores = Identity(flat_score) f = Div(xyxy, side)"
        " z = Cast<to=1>(orig_target_sizes) zz = Concat<axis=1>(z, z) boxes = Mul(f, zz)",
    ),
    "rf-detr": (
        "dets, labels",
        "dets = Identity(fractions) n = Sub(zero, ten) labels = Concat<axis=2>(logits_, n)",
    ),
    "sigmoid": (
        "logits, pred_boxes",
        "logits = Identity(logits_) pred_boxes = Identity(fractions)",
    ),
    "softmax": (
        "logits, pred_boxes",
        "logits = Concat<axis=2>(logits_, zero) pred_boxes = Identity(fractions)",
    ),
    "scores-boxes": ("boxes, scores", "boxes = Identity(xyxy) scores = Identity(chances)"),
    "boxes-scores": ("where, what", "where = Identity(fractions) what = Identity(chances)"),
    "yolov7-end2end": table("zero, xyxy, label, score", FLAT),
    "yolo-nas": table("zero, xyxy, score, label", FLAT),
    "counted": (
        "num_dets, det_boxes, det_scores, det_classes",
        "num_dets = Identity(counts) det_boxes = Identity(xyxy) det_scores = Identity(flat_score)"
        " det_classes = Identity(whole_label)",
    ),
    "mmdeploy": (
        "dets, labels",
        "dets = Concat<axis=2>(xyxy, score) labels = Identity(whole_label)",
    ),
    "paddle": (
        "output, count",
        "f = Concat<axis=1>(scale_factor, scale_factor) b = Div(xyxy, f) count = Identity(three) "
        + table("label, score, b", FLAT)[1],
    ),
    "torchvision": ("b, s_, l", f"{LISTS} l = Add(l0, one)"),
    "torchvision-rcnn": ("b, l, s_", f"{LISTS} l = Add(l0, one)"),
}


def write_graph(path, layout="yolov8", takes="rgb", external=None, **constants):
    (inputs, start), (outputs, end) = INPUTS[takes], OUTPUTS[layout]
    body = f"{start} {FINDER} {end}"
    if "gain" in constants:  # the score is then the rectangle's brightness, times that
        graded = "p2 = ReduceMax<keepdims=0>(planes, two) p1 = ReduceMax(p2, two) g = Mul(p1, gain)"
        body = body.replace("score = Mul(present, sure)", f"{graded} score = Mul(present, g)")
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    model = parser.parse_model(f"{header} finder ({inputs}) => ({outputs}) {{{body}}}")
    for name, value in (CONSTANTS | constants).items():
        if re.search(rf"\b{name}\b", body):
            array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
            if name == external:
                onnx.external_data_helper.set_external_data(model.graph.initializer[-1], "weights")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return Path(path)
