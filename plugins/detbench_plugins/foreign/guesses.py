"""List the descriptions that could be true of an exported graph, given what it outputs.

A `Description` says how to preprocess a graph's input and which layout its outputs have. A layout
is an exporter's convention for which output holds what. Every list of guesses starts with the most
usual one, which inference.py keeps unless labelled images show that another is better.
"""

import importlib.util
import os
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

import detbench
from detbench_plugins.foreign.description import (
    PLUGIN_HINT,
    PREPROCESSING_FIELDS,
    BoxFormat,
    Description,
    KnownLayout,
    build_card,
    conventions,
    image_port,
)
from detbench_plugins.foreign.graph_files import GraphFile
from detbench_plugins.lazy import lazy
from detbench_plugins.portable import decoding
from detbench_plugins.portable.detector import CardDetector

# Set by judgement: boxes with larger values are taken to be in pixels.
MAX_NORMALISED_COORDINATE = 3
# Set by judgement: YOLOX's undecoded offsets and log sizes stay below this.
MAX_YOLOX_RAW_VALUE = 25
MAX_PROBABILITY = 1.001  # Set by judgement: 1, with room for rounding.
# Set by judgement: with fewer, the two axes are probably the other way round.
MIN_ANCHORS_BEYOND_CLASSES = 16


def default_runtime(graph: GraphFile) -> str:
    """Return ONNX Runtime for an ONNX file if it is installed, and otherwise OpenVINO."""
    is_onnx = graph.path.suffix.lower() == ".onnx"
    return "onnxruntime" if is_onnx and importlib.util.find_spec("onnxruntime") else "openvino"


class Probe:
    """A graph opened on the CPU, with its `outputs` for one image of random coloured squares."""

    def __init__(self, graph: GraphFile) -> None:
        """Open the graph and run it once, or raise `DetbenchError` if it does not run."""
        self.graph = graph
        options = detbench.RuntimeOptions(
            device="cpu", precision="fp32", threads=os.cpu_count() or 1, batch=1, cache=Path()
        )
        if default_runtime(graph) == "onnxruntime":
            runtime = lazy("runtimes.onnxruntime:OnnxRuntime", False)(options)
        else:
            runtime = lazy("runtimes.openvino:OpenVino")(options)
        colours = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
        try:
            self._network = runtime.open(graph.path, True)
            batch, [self.outputs] = self.run(Description(), colours.repeat(40, 0).repeat(40, 1))
        except detbench.DetbenchError:
            raise
        except Exception as error:  # each runtime has its own kinds
            cause = " ".join(str(error).split()[:50])
            raise detbench.DetbenchError(f"{graph.path}: does not run: {cause}") from None
        self._input_shape = batch.inputs[0].canvas

    def run(self, description: Description, image: detbench.Pixels) -> tuple[detbench.Batch, Any]:
        """Preprocess an image as described, and return that batch and all the graph's outputs."""
        # Nothing is decoded here, so any layout that needs only one output will do.
        card = build_card(replace(description, output="yolov8"), self.graph)
        detector = CardDetector(card, self.graph.files)
        detector.networks = {"model": self._network}
        detector.outputs = list(self.graph.outputs)
        batch = detector.preprocess([image])
        [outputs] = detector.forward(batch)
        # The runtime may overwrite its outputs in the next call.
        return batch, [{name: decoding.on_host(values).copy() for name, values in outputs.items()}]

    def match(self, known: KnownLayout) -> dict[str, int] | None:
        """Return the lengths of a layout's axes by letter, or None if the shapes do not fit it."""
        return known.match([self.outputs[name].shape for name in known.outputs_of(self.graph)])

    def class_count(self, description: Description) -> int | None:
        """Return how many class scores the outputs have, or None if they hold labels instead.

        Raise `DetbenchError` if the shapes contradict the described layout or classes.
        """
        known = conventions().layouts.get(description.output or "")
        names = description.class_names or []
        lengths = self.match(known) if known else {}
        if lengths is None or not _fits_classes(lengths, names, description.output):
            shapes = [list(values.shape) for values in self.outputs.values()]
            raise detbench.DetbenchError(
                f"{self.graph.path}: output = {description.output!r} with {len(names)} class names "
                f"needs other values per box: {known and known.shapes}. The model gives {shapes}. "
                + PLUGIN_HINT
            )
        return lengths.get("C")

    def layouts(self) -> list[str]:
        """List the layouts that fit the outputs. If some also have their names, list only those."""
        layouts = conventions().layouts
        fitting = [name for name in layouts if self._fits(name, layouts[name])]
        return [name for name in fitting if layouts[name].is_named_in(self.graph)] or fitting

    def has_normalised_boxes(self, layout_name: str) -> bool:
        """Return whether the boxes in a layout are small enough to be fractions of the input."""
        layout = build_card(Description(output=layout_name), self.graph).layout
        boxes = decoding.parts_of(layout, self.outputs, 0)["boxes"]
        return bool(0 < np.abs(boxes).max(initial=0) <= MAX_NORMALISED_COORDINATE)

    def _fits(self, name: str, known: KnownLayout) -> bool:
        """Return whether the outputs have a layout's shapes, and values that are plausible for it.

        Labels must be whole numbers, scores must be probabilities unless the layout has logits, and
        box values must be of the size that the layout's unit implies.
        """
        lengths = self.match(known)
        extra_outputs = len(self.graph.outputs) - len(known.shapes)
        if lengths is None or (extra_outputs and not known.has_more_outputs):
            return False
        if lengths.get("A", np.inf) < lengths.get("C", 0) + MIN_ANCHORS_BEYOND_CLASSES:
            return False
        layout = build_card(Description(output=name), self.graph).layout
        parts = decoding.parts_of(layout, self.outputs, 0)
        boxes = parts["boxes"]
        scores = parts["scores"]
        if scores.dtype.kind != "f":
            return False
        are_probabilities = scores.max(initial=0) <= MAX_PROBABILITY
        if "labels" in parts:
            if (parts["labels"] % 1 != 0).any():
                return False
            boxes = boxes[(scores > 0) & (parts["labels"] >= 0)]  # the other rows are padding
        else:
            are_probabilities &= scores.min(initial=0) >= 0
        largest = np.abs(boxes).max(initial=0)
        if layout.box_format == "yolox":
            cells = len(decoding.grid_cells(self._input_shape, layout.strides)[0])
            is_undecoded = lengths["A"] == cells and largest < MAX_YOLOX_RAW_VALUE
            return bool(are_probabilities and is_undecoded)
        if known.has_any_box_format:
            return bool(are_probabilities)
        # YOLOv5's layout has the same shape as YOLOX's, so its pixels must exceed those raw values.
        min_pixels = MAX_YOLOX_RAW_VALUE if "objectness" in parts else MAX_NORMALISED_COORDINATE
        unit_fits = largest == 0 or (largest > min_pixels) == (layout.units == "pixels")
        return bool(are_probabilities == (layout.activation == "none") and unit_fits)


def _fits_classes(lengths: Mapping[str, int], names: list[str], layout: str | None) -> bool:
    """Return whether the outputs have one score per name. RF-DETR may have one more."""
    extra_scores = lengths.get("C", len(names)) - len(names)
    return not names or extra_scores == 0 or (extra_scores == 1 and layout == "rf-detr")


def output_guesses(given: Description, probe: Probe) -> Iterator[Description]:
    """Complete `given` with each layout, list of classes and box format that the outputs allow.

    A model that names no classes is guessed to have COCO's, with or without their unused ids.
    """
    for name in [given.output] if given.output else probe.layouts():
        known = conventions().layouts[name]
        if (lengths := probe.match(known)) is None:
            continue
        class_lists = [list(detbench.COCO_CLASSES), list(detbench.COCO_SLOTS)]
        if names := given.class_names:
            # Where label 0 is the background, the user may or may not have listed it.
            may_be_shifted = known.first_label and names[0] and "background" not in names[0].lower()
            class_lists = [["", *names], names] if may_be_shifted else [names]
        elif known.first_label:
            class_lists.reverse()
        box_guesses = [Description()]
        if known.has_any_box_format:
            normalised = probe.has_normalised_boxes(name)
            formats = [given.boxes] if given.boxes else get_args(BoxFormat)
            box_guesses = [Description(boxes=boxes, normalised=normalised) for boxes in formats]
        for names, box_guess in product(class_lists, box_guesses):
            if _fits_classes(lengths, names, name):
                yield replace(given, output=name, class_names=names).completed_by(box_guess)


def preprocessing_guesses(description: Description, graph: GraphFile) -> list[Description]:
    """Complete a description with each known preprocessing, its layout's usual one first."""
    presets = conventions().preprocessing
    usual = conventions().layouts[description.output or ""].usual
    options = [presets[usual], *presets.values()]
    # Only torchvision's graphs, when they take any size, resize an image themselves.
    if image_port(graph).width or usual != "as-it-is":
        options = [option for option in options if option.resize != "none"]
    return _distinct([description.completed_by(option) for option in options], graph)


def variations(given: Description, guess: Description, graph: GraphFile) -> list[Description]:
    """Return a guess, and copies of it that change its resizing, channel order or normalisation.

    Each copy changes only one of the three, and never one that is in `given`.
    """
    presets = [preset for preset in conventions().preprocessing.values() if preset.resize != "none"]
    changed = [
        replace(guess, **{field: getattr(preset, field) for field in fields})
        for fields in (["resize"], ["channels"], ["mean", "std"])
        for preset in presets
        if getattr(given, fields[0]) is None and getattr(guess, fields[0]) != "none"
    ]
    return _distinct([guess, *changed], graph)


def _distinct(guesses: list[Description], graph: GraphFile) -> list[Description]:
    """Keep the first of each set of guesses that would give the graph the same input."""
    takes_bytes = image_port(graph).port.dtype == "uint8"  # which are never normalised
    fields = ("resize", "channels") if takes_bytes else PREPROCESSING_FIELDS
    first: dict[object, Description] = {}
    for guess in guesses:
        first.setdefault(tuple(getattr(guess, field) for field in fields), guess)
    return list(first.values())
