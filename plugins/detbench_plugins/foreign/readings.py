"""The ways in which a graph could be meant, as far as its names, shapes and values allow."""

import importlib.util
import os
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

import detbench
from detbench_plugins.foreign.declared import (
    PLUGIN_HINT,
    PREPARATION,
    BoxFormat,
    Declared,
    Known,
    full_card,
    image_port,
    knowledge,
)
from detbench_plugins.foreign.graph_files import GraphFile
from detbench_plugins.lazy import lazy
from detbench_plugins.portable import decoding
from detbench_plugins.portable.detector import CardDetector

FRACTIONS_REACH, YOLOX_CODES_REACH = 3, 25


def usual_runtime(graph: GraphFile) -> str:
    is_onnx = graph.path.suffix.lower() == ".onnx"
    return "onnxruntime" if is_onnx and importlib.util.find_spec("onnxruntime") else "openvino"


class Probe:
    """A graph, opened on the CPU, and what it gives for a made-up image."""

    def __init__(self, graph: GraphFile) -> None:
        self.graph = graph
        options = detbench.RuntimeOptions(
            device="cpu", precision="fp32", threads=os.cpu_count() or 1, batch=1, cache=Path()
        )
        if usual_runtime(graph) == "onnxruntime":
            engine = lazy("runtimes.onnxruntime:OnnxRuntime", False)(options)
        else:
            engine = lazy("runtimes.openvino:OpenVino")(options)
        blotches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
        try:
            self._runner = engine.open(graph.path, True)
            batch, [outputs] = self.run(Declared(), blotches.repeat(40, 0).repeat(40, 1))
        except detbench.DetbenchError:
            raise
        except Exception as error:  # each runtime has its own kinds
            cause = " ".join(str(error).split()[:50])
            raise detbench.DetbenchError(f"{graph.path}: does not run: {cause}") from None
        self.outputs, self.canvas = outputs, batch.inputs[0].canvas

    def run(self, declared: Declared, image: detbench.Pixels) -> tuple[detbench.Batch, Any]:
        """All the outputs, under a reading's preparation."""
        detector = CardDetector(
            full_card(replace(declared, output="yolov8"), self.graph), {**self.graph.files}
        )
        detector.networks, detector.outputs = {"model": self._runner}, list(self.graph.outputs)
        batch = detector.preprocess([image])
        [outputs] = detector.forward(batch)
        return batch, [{name: decoding.on_host(values).copy() for name, values in outputs.items()}]

    def lengths(self, known: Known) -> dict[str, int] | None:
        return known.lengths_in([self.outputs[name].shape for name in known.outputs_of(self.graph)])

    def slots(self, declared: Declared) -> int | None:
        """How many classes the outputs have, if their shapes show it. Refuses a misfit."""
        known, names = knowledge().layouts.get(declared.output or ""), declared.class_names or []
        lengths = self.lengths(known) if known else {}
        if lengths is None or not _has_room(lengths, names, declared.output):
            shapes = [list(values.shape) for values in self.outputs.values()]
            raise detbench.DetbenchError(
                f"{self.graph.path}: output = {declared.output!r} with {len(names)} class names "
                f"needs other values per box: {known and known.shapes}. The model gives {shapes}. "
                + PLUGIN_HINT
            )
        return lengths.get("C")

    def layouts(self) -> list[str]:
        """Those that fit the outputs; only those that name them, if any does."""
        fitting = {name: k for name, k in knowledge().layouts.items() if self._fits(name, k)}
        named = [name for name, known in fitting.items() if known.is_named_in(self.graph)]
        return named or list(fitting)

    def has_normalised_boxes(self, name: str) -> bool:
        """Whether the boxes of a layout are small enough to be fractions of the input."""
        layout = full_card(Declared(output=name), self.graph).layout
        boxes = decoding.parts_of(layout, self.outputs, 0)["boxes"]
        return bool(0 < np.abs(boxes).max(initial=0) <= FRACTIONS_REACH)

    def _fits(self, name: str, known: Known) -> bool:
        lengths = self.lengths(known)
        spare = len(self.graph.outputs) - len(known.shapes)
        if lengths is None or (spare and not known.has_more_outputs):
            return False
        if lengths.get("A", np.inf) < lengths.get("C", 0) + 16:
            return False
        layout = full_card(Declared(output=name), self.graph).layout
        parts = decoding.parts_of(layout, self.outputs, 0)
        scores, labels = parts["scores"], parts.get("labels", np.zeros(0))
        if scores.dtype.kind != "f" or (labels % 1 != 0).any():
            return False
        are_chances = scores.min(initial=0) >= 0 and scores.max(initial=0) <= 1.001
        if "labels" in parts:  # of which some may only pad
            are_chances, is_real = scores.max(initial=0) <= 1.001, (scores > 0) & (labels >= 0)
            reach = np.abs(parts["boxes"][is_real]).max(initial=0)
        else:
            reach = np.abs(parts["boxes"]).max(initial=0)
        if layout.box_format == "yolox":
            cells = len(decoding.grid_cells(self.canvas, layout.strides)[0])
            return bool(are_chances and lengths["A"] == cells and reach < YOLOX_CODES_REACH)
        if known.has_any_box_format:
            return bool(are_chances)
        least = YOLOX_CODES_REACH if "objectness" in parts else FRACTIONS_REACH
        is_in_its_unit = reach == 0 or (reach > least) == (layout.units == "pixels")
        return bool(are_chances == (layout.activation == "none") and is_in_its_unit)


def _has_room(lengths: Mapping[str, int], names: list[str], layout: str | None) -> bool:
    """RF-DETR has one more logit than it has classes."""
    spare = lengths.get("C", len(names)) - len(names)
    return not names or spare == 0 or (spare == 1 and layout == "rf-detr")


def output_readings(given: Declared, probe: Probe) -> Iterator[Declared]:
    """Each layout that fits, with each list of classes that it could have; the usual one first."""
    for name in [given.output] if given.output else probe.layouts():
        known = knowledge().layouts[name]
        if (lengths := probe.lengths(known)) is None:
            continue
        lists = [list(detbench.COCO_CLASSES), list(detbench.COCO_SLOTS)]
        if names := given.class_names:
            is_shifted = known.first_label and names[0] and "background" not in names[0].lower()
            lists = [["", *names], names] if is_shifted else [names]
        elif known.first_label:
            lists.reverse()
        box_formats = [Declared()]
        if known.has_any_box_format:
            normalised = probe.has_normalised_boxes(name)
            formats = [given.boxes] if given.boxes else get_args(BoxFormat)
            box_formats = [Declared(boxes=boxes, normalised=normalised) for boxes in formats]
        for names, box_format in product(lists, box_formats):
            if _has_room(lengths, names, name):
                yield replace(given, output=name, class_names=names).completed_by(box_format)


def preparations(reading: Declared, graph: GraphFile) -> list[Declared]:
    """Its layout's usual one first. What the reading declares stays."""
    known, image = knowledge(), image_port(graph)
    usual = known.layouts[reading.output or ""].usual
    ways = [known.preparations[name] for name in (usual, *known.preparations)]
    if image.width or usual != "as-it-is":
        ways = [way for way in ways if way.resize != "none"]
    return _distinct([reading.completed_by(way) for way in ways], image.port.dtype)


def variations(given: Declared, reading: Declared, graph: GraphFile) -> list[Declared]:
    """A reading with one part of its preparation changed, among those that are not given."""
    ways = [way for way in knowledge().preparations.values() if way.resize != "none"]
    changed = [
        replace(reading, **{field: getattr(way, field) for field in fields})
        for fields in (["resize"], ["channels"], ["mean", "std"])
        for way in ways
        if getattr(given, fields[0]) is None and getattr(reading, fields[0]) != "none"
    ]
    return _distinct([reading, *changed], image_port(graph).port.dtype)


def _distinct(readings: list[Declared], dtype: str) -> list[Declared]:
    counted = PREPARATION[:2] if dtype == "uint8" else PREPARATION  # bytes are never scaled
    first: dict[object, Declared] = {}
    for reading in readings:
        first.setdefault(tuple(getattr(reading, field) for field in counted), reading)
    return list(first.values())
