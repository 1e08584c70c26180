"""The short card that is written in TOML or inferred, and the full card that it stands for."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

import detbench
from detbench.models.card import (
    ExtraInput,
    Graph,
    ImageInput,
    Layout,
    ModelCard,
    Resize,
    Side,
    Triple,
)
from detbench_plugins.foreign.graph_files import GraphFile, Port

CANDIDATES, KEPT, SCORE_FLOOR, NMS_IOU, GREY = 30_000, 300, 0.001, 0.7, 114
USUAL_SIDE, USUAL_STEP = 640, 32
PREPARATION = ("resize", "channels", "mean", "std")
UNTRIED = "its names and shapes, and not tried on labelled images"
PLUGIN_HINT = "A plugin can run a model that no card describes: see docs/plugins.md."
BoxFormat = Literal["xyxy", "cxcywh", "xywh"]


class Declared(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """What is left out is inferred."""

    class_names: list[str] | None = None
    width: Side | None = None
    height: Side | None = None
    resize: Literal["letterbox", "corner", "stretch", "none"] | None = None
    shorter: Side | None = None
    rounding: Literal["nearest", "detr"] | None = None
    """Of the resized sides. With `shorter` the default is `detr`, as transformers rounds."""
    stride: Side | None = None
    """For a graph of any shape: pad to a multiple of this, not to the whole width and height."""
    padding: int | None = None
    interpolation: Literal["opencv", "antialias", "bicubic"] | None = None
    channels: Literal["rgb", "bgr", "grey"] | None = None
    mean: Triple | None = None
    std: Triple | None = None
    """The network sees (pixel / 255 - mean) / std."""
    output: str | None = None
    boxes: BoxFormat | None = None
    normalised: bool | None = None
    recipe: detbench.Recipe | None = None
    licence: str | None = None
    inferred_from: str | None = None

    def completed_by(self, other: "Declared") -> "Declared":
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(other, **given)

    def as_toml(self) -> str:
        """A line for each field."""
        fields = msgspec.to_builtins(self)
        recipe = fields.pop("recipe", None)
        lines = [
            f"{name} = {msgspec.json.encode(value).decode()}" for name, value in fields.items()
        ]
        if recipe and self.recipe:
            lines += ["[recipe]", self.recipe.as_toml().replace("[class_", "[recipe.class_")]
        return "\n".join(lines).rstrip() + "\n"


class Known(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """An entry of layouts.toml."""

    shapes: list[list[str]]
    places: dict[str, Any]
    usual: str
    names: list[str] = []
    needs_nms: bool = False
    has_more_outputs: bool = False
    has_any_box_format: bool = False
    """Whether exporters differ in the format and the unit of its boxes."""
    has_batched_nms: bool = False
    """Whether its exporter gives a whole batch to one NMS operation."""
    first_label: int = 0

    def outputs_of(self, graph: GraphFile) -> Sequence[str]:
        """The graph's outputs in the order of `shapes`."""
        return self.names if self.is_named_in(graph) else graph.outputs[: len(self.shapes)]

    def is_named_in(self, graph: GraphFile) -> bool:
        return bool(self.names) and set(self.names).issubset(graph.outputs)

    def lengths_in(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """What each letter stands for, if outputs of these shapes fit."""
        lengths: dict[str, int] = {}
        if [len(shape) for shape in shapes] != [len(pattern) for pattern in self.shapes]:
            return None
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for term, length in zip(pattern, shape, strict=True):
                number, letter = re.match(r"(\d*)\+?(\D?)", term).groups()  # type: ignore[union-attr]
                rest = length - int(number or 0)
                if rest != (lengths.setdefault(letter, rest) if letter else 0):
                    return None
        return lengths if lengths.get("C", 1) > 0 else None


class Knowledge(msgspec.Struct):
    extra_inputs: dict[str, Any]
    preparations: dict[str, Declared]
    layouts: dict[str, Known]


@cache
def knowledge() -> Knowledge:
    text = Path(__file__).with_name("layouts.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(text), Knowledge)


class ImagePort(NamedTuple):
    port: Port
    axes: Any
    height: int | None
    width: int | None
    batch: int | None
    is_grey: bool


def image_port(graph: GraphFile) -> ImagePort:
    ports = [port for port in graph.inputs if port.name not in knowledge().extra_inputs]
    shape = list(ports[0].shape) if len(ports) == 1 else []
    if len(shape) == 3 and shape[0] in (1, 3, None):
        return ImagePort(ports[0], "CHW", shape[1], shape[2], 1, shape[0] == 1)
    if len(shape) == 4 and shape[3] in (1, 3):
        return ImagePort(ports[0], "NHWC", shape[1], shape[2], shape[0], shape[3] == 1)
    if len(shape) == 4 and shape[1] in (1, 3, None):
        return ImagePort(ports[0], "NCHW", shape[2], shape[3], shape[0], shape[1] == 1)
    inputs = ", ".join(f"{port.name} {list(port.shape)}" for port in graph.inputs)
    raise detbench.DetbenchError(
        f"{graph.path}: takes {inputs}. Expected one image of one or three channels, and besides "
        f"that only {', '.join(knowledge().extra_inputs)}. {PLUGIN_HINT}"
    )


def full_card(declared: Declared, graph: GraphFile, slots: int | None = None) -> ModelCard:
    """`slots` is the number of classes that the outputs have room for, where they show it."""
    layouts, image = knowledge().layouts, image_port(graph)
    if declared.output not in layouts:
        raise detbench.DetbenchError(
            f"{graph.path}: output = {declared.output!r} is none of {', '.join(layouts)}. "
            + PLUGIN_HINT
        )
    if declared.channels == "grey" and not image.is_grey:
        raise detbench.DetbenchError(f"{graph.path}: takes three channels, but its card says grey")
    known, names = layouts[declared.output], declared.class_names or []
    extras = [
        {"name": port.name, "role": role, "dtype": port.dtype}
        for port in graph.inputs
        if (role := knowledge().extra_inputs.get(port.name))
    ]
    layout = _layout(declared, known, graph, any(extra["role"] == "mask" for extra in extras))
    mean, std = (_in_pixels(values) for values in (declared.mean or (0, 0, 0), declared.std))
    port = {"name": image.port.name, "dtype": image.port.dtype, "axes": image.axes}
    port["channels"] = "grey" if image.is_grey else declared.channels or "rgb"
    if image.port.dtype != "uint8":
        port |= {"mean": mean, "std": std}
    method = "greedy" if known.needs_nms else "none"
    batch = 1 if layout.flat and not layout.image else image.batch
    # Tracing unrolls a loop over the images into one NMS for each image of the example batch.
    # The graph still accepts a larger batch, but gives no boxes for the images after those.
    max_batch = None if batch or known.has_batched_nms else graph.nms_count or None
    try:
        return ModelCard(
            class_names=names + [""] * ((slots or 0) - len(names)),
            resize=_resize(declared, image),
            image=msgspec.convert(port, ImageInput),
            extra_inputs=msgspec.convert(extras, tuple[ExtraInput, ...]),
            batch=batch,
            max_batch=max_batch,
            graphs=(_graph(graph),),
            layout=layout,
            recipe=declared.recipe or detbench.Recipe(method, NMS_IOU, SCORE_FLOOR, KEPT),
            stored_as=graph.stored,
            notes=tuple(_notes(declared, graph, max_batch)),
        )
    except msgspec.ValidationError as error:
        raise detbench.DetbenchError(
            f"{graph.path}: its inputs cannot be fed: {error}. {PLUGIN_HINT}"
        ) from None


def _in_pixels(fractions: Triple | None) -> list[float]:
    return [255 * value for value in fractions or (1, 1, 1)]


def _graph(graph: GraphFile) -> Graph:
    takes = tuple(port.name for port in graph.inputs)
    return Graph(
        name="model", file=next(iter(graph.files)), takes=takes, gives=tuple(graph.outputs)
    )


def _layout(declared: Declared, known: Known, graph: GraphFile, has_mask: bool) -> Layout:
    outputs = known.outputs_of(graph)
    if len(outputs) < len(known.shapes):
        raise detbench.DetbenchError(
            f"{graph.path}: output = {declared.output!r} needs {len(known.shapes)} outputs. "
            + PLUGIN_HINT
        )
    places = {k: v.format(*outputs) if isinstance(v, str) else v for k, v in known.places.items()}
    if declared.boxes:
        places["box_format"] = declared.boxes
    if declared.normalised is not None:
        places["units"] = "canvas" if declared.normalised else "pixels"
    if has_mask and places.get("units") == "canvas":
        places["units"] = "image"
    clips = declared.resize in ("letterbox", "corner") and not declared.shorter
    return msgspec.convert({"limit": CANDIDATES, "clip": clips} | places, Layout)


def _resize(declared: Declared, image: ImagePort) -> Resize:
    is_fixed, kind = bool(image.width and image.height), declared.resize or "stretch"
    fill: Any = (GREY if declared.padding is None else declared.padding,) * 3
    if declared.padding is None and kind == "corner" and any(declared.mean or ()):
        fill = tuple(round(255 * mean) for mean in declared.mean or ())  # 0 once it is normalised
        fill = fill[::-1] if declared.channels == "bgr" else fill  # the canvas is always RGB
    modes: Mapping[str, Any] = {"letterbox": "fit", "corner": "fit"}
    if kind == "none" and not is_fixed:
        return Resize(mode="none", width=1, height=1, multiple=declared.stride or 1)
    return Resize(
        mode=modes.get(kind, "stretch"),
        width=image.width or declared.width or USUAL_SIDE,
        height=image.height or declared.height or USUAL_SIDE,
        shorter=None if is_fixed else declared.shorter,
        rounding=(declared.rounding or "detr") if declared.shorter and not is_fixed else "nearest",
        interpolation=declared.interpolation or "opencv",
        multiple=0 if is_fixed else declared.stride or 0,
        centred=kind == "letterbox",
        padding=fill,
        size_step=0 if is_fixed else declared.stride or USUAL_STEP,
    )


def _notes(declared: Declared, graph: GraphFile, max_batch: int | None) -> list[str]:
    notes = []
    if declared.inferred_from == UNTRIED:
        notes.append(
            "Its card is a guess from its names and shapes, and was not tried on labelled images, "
            "so its boxes may be wrong. `detbench run` with labels of its classes settles the card."
        )
    elif declared.inferred_from:
        notes.append(f"Its card was inferred from {declared.inferred_from}.")
    if max_batch:
        notes.append(f"Its file's NMS is for a batch of {max_batch}, so larger batches are split.")
    if graph.threshold > SCORE_FLOOR:
        notes.append(f"Its file drops scores below {graph.threshold:.3g}, which lowers AP.")
    return notes
