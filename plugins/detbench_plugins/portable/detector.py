"""Run, save and load a detector that a model card describes.

The card says how to resize an image, which graphs to run in which order, and how to read their
outputs. Bundles, other tools' exports and the torch adapters are all such detectors.
"""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

import detbench
from detbench.models.card import FILE, FORMAT, Graph, ModelCard
from detbench_plugins.portable import decoding, pixels
from detbench_plugins.portable.scrubbing import scrubbed


class Feed(NamedTuple):
    """The input tensors of one call of the graphs, and the height and width of its images."""

    tensors: dict[str, Any]
    canvas: tuple[int, int]


class CardDetector(detbench.StagedDetector):
    """A detector whose every stage follows from its card.

    `networks` has an entry for each graph. At first that is the graph's file, and a runtime then
    replaces it with a function.
    """

    cannot_export = ""

    def __init__(self, card: ModelCard, files: Mapping[str, Path]) -> None:
        """`files` gives the path of each file that the graphs need, by its name in a bundle."""
        self.card = card
        self.files = dict(files)
        self.networks = {graph.name: files[graph.file] for graph in card.graphs if graph.file}
        self.class_names = card.class_names
        self.recipe = card.recipe
        self.notes = card.notes
        self.parameters = card.parameters
        self.input_size = card.resize.size
        self.networks_ignore_size = card.resize.size_step > 0
        self.merged_labels = None if card.nms_groups is None else np.array(card.nms_groups)
        places = decoding.places_of(card.layout).values()
        self.outputs = list(dict.fromkeys(decoding.parse_place(place)[0] for place in places))

    def _images_per_call(self, image_count: int) -> int:
        return self.card.batch or self.card.max_batch or image_count

    def preprocess(self, images: Sequence[detbench.Pixels]) -> detbench.Batch:
        """Split the images into calls that the graphs accept, and make a `Feed` for each.

        A graph with a fixed batch size has its last call filled with copies of the last image.
        """
        step = self._images_per_call(len(images))
        feeds = []
        transforms = []
        for start in range(0, len(images), step):
            call_images = list(images[start : start + step])
            filler = call_images[-1:] * (step - len(call_images)) if self.card.batch else []
            feed, call_transforms = self.feed(call_images + filler)
            feeds.append(feed)
            transforms += call_transforms[: len(call_images)]
        return detbench.Batch(tuple(feeds), transforms)

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        """Make one call's inputs. Also return how each image was scaled and placed in them."""
        card = self.card
        placed = pixels.place(card.resize, images, card.layout.clip)
        canvas = pixels.draw(card.resize, images, placed)
        image = pixels.as_input(card.image, canvas)
        extras = {port.name: pixels.extra_input(port, placed, canvas) for port in card.extra_inputs}
        return Feed({card.image.name: image, **extras}, placed.canvas), placed.transforms

    def forward(self, batch: detbench.Batch) -> list[dict[str, Any]]:
        """Run the graphs on each feed, and return the tensors that decoding needs for each."""
        calls = []
        for feed in batch.inputs:
            tensors = dict(feed.tensors)
            for graph in self.card.graphs:
                given = self.run_graph(graph, [tensors[name] for name in graph.takes])
                tensors.update(zip(graph.gives, given, strict=True))
            kept = {name: tensors[name] for name in self.outputs}
            if feed is not batch.inputs[-1]:  # the runtime may reuse their memory in its next call
                kept = {name: decoding.on_host(tensor).copy() for name, tensor in kept.items()}
            calls.append(kept)
        return calls

    def run_graph(self, graph: Graph, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run one graph. On the CPU, a graph that only sums rows is replaced by a faster loop."""
        if graph.sums_rows and isinstance(inputs[0], np.ndarray):
            return [_sum_rows(*inputs)]
        outputs: Sequence[Any] = self.networks[graph.name](*inputs)
        return outputs

    def decode(
        self, outputs: Any, batch: detbench.Batch, score_floor: float
    ) -> list[detbench.Detections]:
        """Return each image's candidates before NMS, in the pixels of the network's input."""
        layout = self.card.layout
        found = []
        for position, transform in enumerate(batch.transforms):
            call, index = divmod(position, self._images_per_call(len(batch.transforms)))
            parts = decoding.parts_of(layout, outputs[call], index)
            canvas = batch.inputs[call].canvas
            found.append(decoding.decode(layout, parts, canvas, transform, score_floor))
        return found

    def save(self, folder: Path) -> None:
        """Write the card, with the recipe and classes as they now are, and its files.

        The graphs are written without their annotations, which may hold the user's paths.
        """
        for name, file in self.files.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if content := scrubbed(file):
                detbench.write_file(target, content)
            elif all(place.is_relative_to(detbench.cache_folder()) for place in (file, folder)):
                with suppress(OSError):  # every size of a model may have the same graphs
                    os.link(file, target)
            if not target.exists():
                shutil.copyfile(file, target)
        card = replace(
            self.card,
            class_names=list(self.class_names),
            nms_groups=None if self.merged_labels is None else self.merged_labels.tolist(),
            recipe=replace(self.recipe, score_floor=max(self.recipe.score_floor, 0)),
            sha256={name: sha256_of(folder / name) for name in self.files},
        )
        detbench.write_file(folder / FILE, msgspec.json.format(msgspec.json.encode(card)) + b"\n")


def _sum_rows(table: Any, rows: Any, weights: Any) -> Any:
    """Return the sum over k of `weights[..., k] * table[rows[..., k]]`, as in RoIAlign."""
    from detbench_plugins.portable import kernels

    taps = rows.shape[-1]
    if taps % 4 or rows.shape != weights.shape or not 0 <= rows.min() <= rows.max() < len(table):
        raise detbench.DetbenchError("A graph gave rows that its table does not have")
    sums = np.empty((*rows.shape[:-1], table.shape[1]), np.float32)
    flat = rows.reshape(-1, taps), weights.reshape(-1, taps), sums.reshape(-1, table.shape[1])
    kernels.sum_rows(table, *flat)
    return sums


class _Versioned(msgspec.Struct):
    """Reads only a card's format, since the rest of a newer card may not decode."""

    format: int


def load(options: detbench.LoadOptions) -> CardDetector:
    """Open a folder that `save` wrote, after checking that every file is there and unchanged."""
    if options.weights is None:
        raise detbench.Unsupported("A bundle has no untrained form")
    folder = options.weights
    if (version := detbench.read_record(folder / FILE, _Versioned).format) > FORMAT:
        raise detbench.DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade it."
        )
    card = detbench.read_record(folder / FILE, ModelCard)
    files = {name: folder / name for name in (*card.sha256, *(g.file for g in card.graphs))}
    for name, file in files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise detbench.DetbenchError(f"{folder / FILE}: {name} lies outside its folder")
        if not file.is_file() or sha256_of(file) != card.sha256.get(name):
            raise detbench.DetbenchError(f"{file}: is missing or damaged. Copy it again.")
    detector = CardDetector(with_options(card, options), files)
    _require_every_tensor(detector, folder / FILE)
    return detector


def _require_every_tensor(detector: CardDetector, file: Path) -> None:
    """Refuse a card in which a graph, or decoding, needs a tensor that nothing before it gives."""
    card = detector.card
    given = {card.image.name, *(port.name for port in card.extra_inputs)}
    for takes, gives in (*((g.takes, g.gives) for g in card.graphs), (detector.outputs, ())):
        if missing := sorted(set(takes) - given):
            raise detbench.DetbenchError(f"{file}: nothing gives the tensor {missing[0]!r}")
        given.update(gives)


def with_options(card: ModelCard, options: detbench.LoadOptions) -> ModelCard:
    """Apply the requested input size to a card, and raise its limit on candidates if need be."""
    limit = card.layout.limit and max(card.layout.limit, options.max_detections or 0)
    layout = replace(card.layout, limit=limit)
    return replace(card, resize=card.resize.at_size(options.size), layout=layout)


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
