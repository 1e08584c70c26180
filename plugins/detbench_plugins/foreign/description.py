"""Define the `Description` of an exported model, and build a `ModelCard` from it.

A description is partial. It is what a user writes in the TOML file beside the model, and what we
infer where that file is silent. The `ModelCard` is complete: it combines the description with the
inputs and outputs of the graph (the ONNX or OpenVINO file), and is all that the detector needs.
Messages and the manual call the TOML file the model's card.

A layout is an exporter's convention for which output holds what. layouts.toml lists those we know.
"""

import re
import tomllib
from collections.abc import Sequence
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

# These seven defaults are those of ultralytics' validator.
MAX_CANDIDATES = 30_000
MAX_DETECTIONS = 300
SCORE_THRESHOLD = 0.001
NMS_IOU = 0.7
PADDING_GREY_LEVEL = 114
DEFAULT_SIDE_PX = 640
DEFAULT_STRIDE_PX = 32

PREPROCESSING_FIELDS = ("resize", "channels", "mean", "std")
# This is the `inferred_from` of a description that is only a guess. Run folders store it.
UNTRIED = "its names and shapes, and not tried on labelled images"
PLUGIN_HINT = "A plugin can run a model that no card describes: see docs/plugins.md."
BoxFormat = Literal["xyxy", "cxcywh", "xywh"]


class Description(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """The keys of the TOML file beside an exported model. None means that a value is not known."""

    class_names: list[str] | None = None
    width: Side | None = None
    height: Side | None = None
    resize: Literal["letterbox", "corner", "stretch", "none"] | None = None
    """`letterbox` and `corner` keep the aspect ratio, with the image centred or at top left."""
    shorter: Side | None = None
    """The most that the resized image's shorter side may be."""
    rounding: Literal["nearest", "detr"] | None = None
    """How resized sides are rounded. With `shorter`, the default is `detr`, as in transformers."""
    stride: Side | None = None
    """If the graph takes any size, pad to a multiple of this, not to the whole width and height."""
    padding: int | None = None
    """The padding's grey level, from 0 to 255."""
    interpolation: Literal["opencv", "antialias", "bicubic"] | None = None
    channels: Literal["rgb", "bgr", "grey"] | None = None
    mean: Triple | None = None
    std: Triple | None = None
    """The network sees (pixel / 255 - mean) / std."""
    output: str | None = None
    """The name of a layout in layouts.toml."""
    boxes: BoxFormat | None = None
    normalised: bool | None = None
    """Whether box coordinates are fractions of the input, and not pixels."""
    clip: bool | None = None
    """Whether to clip boxes to the image. The default is true for `letterbox` and `corner`, unless
    `shorter` is given."""
    recipe: detbench.Recipe | None = None
    """The NMS method and its thresholds."""
    licence: str | None = None
    inferred_from: str | None = None
    """The evidence that we inferred the description from. It is None if the user wrote it all."""

    def completed_by(self, defaults: "Description") -> "Description":
        """Return a copy that takes each unknown value from `defaults`."""
        known = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(defaults, **known)

    def as_toml(self) -> str:
        """Return TOML with one line for each known value, and a table for the recipe."""
        fields = msgspec.to_builtins(self)
        recipe = fields.pop("recipe", None)
        lines = [
            f"{name} = {msgspec.json.encode(value).decode()}" for name, value in fields.items()
        ]
        if recipe and self.recipe:
            lines += ["[recipe]", self.recipe.as_toml().replace("[class_", "[recipe.class_")]
        return "\n".join(lines).rstrip() + "\n"


class KnownLayout(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """One exporter's convention for a graph's outputs, as listed in layouts.toml."""

    shapes: list[list[str]]
    """A pattern for each output's shape, such as ["B", "4+C", "A"]."""
    places: dict[str, Any]
    """The fields of the card's `Layout`, in which `{0}` stands for the first output's name."""
    usual: str
    """The name of the preprocessing that such models usually need."""
    names: list[str] = []
    """The names that the exporter gives the outputs, if they are fixed."""
    needs_nms: bool = False
    has_more_outputs: bool = False
    """Whether the graph may have further outputs, which we ignore."""
    has_any_box_format: bool = False
    """Whether exporters differ in the format and the unit of the boxes."""
    has_batched_nms: bool = False
    """Whether the exporter gives a whole batch to one NMS operation."""
    first_label: int = 0
    """This is 1 if label 0 is the background."""

    def outputs_of(self, graph: GraphFile) -> Sequence[str]:
        """Return the names of the graph's outputs, in the order of `shapes`."""
        return self.names if self.is_named_in(graph) else graph.outputs[: len(self.shapes)]

    def is_named_in(self, graph: GraphFile) -> bool:
        return bool(self.names) and set(self.names).issubset(graph.outputs)

    def match(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """Return the length that each letter of the patterns stands for, or None on a mismatch."""
        lengths: dict[str, int] = {}
        if [len(shape) for shape in shapes] != [len(pattern) for pattern in self.shapes]:
            return None
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for term, length in zip(pattern, shape, strict=True):
                # A term is a number, a letter, or their sum, as in `4+C`.
                number, letter = re.findall(r"(\d*)\+?(\D?)", term)[0]
                remainder = length - int(number or 0)
                if remainder != (lengths.setdefault(letter, remainder) if letter else 0):
                    return None
        return lengths if lengths.get("C", 1) > 0 else None


class Conventions(msgspec.Struct):
    """The contents of layouts.toml."""

    extra_inputs: dict[str, Any]
    preprocessing: dict[str, Description]
    layouts: dict[str, KnownLayout]


@cache
def conventions() -> Conventions:
    text = Path(__file__).with_name("layouts.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(text), Conventions)


class ImagePort(NamedTuple):
    """The graph's image input. A length is None if the graph takes any."""

    port: Port
    axes: Any
    height: int | None
    width: int | None
    batch: int | None
    is_grey: bool


def image_port(graph: GraphFile) -> ImagePort:
    """Find the graph's one image input, and tell the order of its axes from its shape."""
    ports = [port for port in graph.inputs if port.name not in conventions().extra_inputs]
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
        f"that only {', '.join(conventions().extra_inputs)}. {PLUGIN_HINT}"
    )


def build_card(
    description: Description, graph: GraphFile, class_count: int | None = None
) -> ModelCard:
    """Build the complete card for a graph, or raise if the description cannot be of that graph.

    `class_count` is the number of class scores that the outputs have, if their shapes show it.
    Classes beyond the described names get empty names.
    """
    layouts = conventions().layouts
    image = image_port(graph)
    if description.output not in layouts:
        raise detbench.DetbenchError(
            f"{graph.path}: output = {description.output!r} is none of {', '.join(layouts)}. "
            + PLUGIN_HINT
        )
    if description.channels == "grey" and not image.is_grey:
        raise detbench.DetbenchError(f"{graph.path}: takes three channels, but its card says grey")
    known = layouts[description.output]
    extra_inputs = [
        {"name": port.name, "role": role, "dtype": port.dtype}
        for port in graph.inputs
        if (role := conventions().extra_inputs.get(port.name))
    ]
    has_mask = any(port["role"] == "mask" for port in extra_inputs)
    layout = _layout(description, known, graph, has_mask)
    # Outputs that say nothing of which image a box is in can hold only one image.
    batch = 1 if layout.flat and not layout.image else image.batch
    # Tracing unrolls a loop over the images into one NMS for each image of the example batch.
    # The graph still accepts a larger batch, but gives no boxes for the images after those.
    max_batch = None if batch or known.has_batched_nms else graph.nms_count or None
    names = description.class_names or []
    method = "greedy" if known.needs_nms else "none"
    default_recipe = detbench.Recipe(method, NMS_IOU, SCORE_THRESHOLD, MAX_DETECTIONS)
    inputs = tuple(port.name for port in graph.inputs)
    file = next(iter(graph.files))
    try:
        return ModelCard(
            class_names=names + [""] * ((class_count or 0) - len(names)),
            resize=_resize(description, image),
            image=_image_input(description, image),
            extra_inputs=msgspec.convert(extra_inputs, tuple[ExtraInput, ...]),
            batch=batch,
            max_batch=max_batch,
            graphs=(Graph(name="model", file=file, takes=inputs, gives=tuple(graph.outputs)),),
            layout=layout,
            recipe=description.recipe or default_recipe,
            stored_as=graph.precision,
            notes=tuple(_notes(description, graph, max_batch)),
        )
    except msgspec.ValidationError as error:
        raise detbench.DetbenchError(
            f"{graph.path}: its inputs cannot be fed: {error}. {PLUGIN_HINT}"
        ) from None


def _image_input(description: Description, image: ImagePort) -> ImageInput:
    """Describe the image tensor. A card's mean and std are in grey levels, from 0 to 255."""
    fields = {"name": image.port.name, "dtype": image.port.dtype, "axes": image.axes}
    fields["channels"] = "grey" if image.is_grey else description.channels or "rgb"
    if image.port.dtype != "uint8":  # a graph that takes bytes scales them itself
        fields["mean"] = [255 * value for value in description.mean or (0, 0, 0)]
        fields["std"] = [255 * value for value in description.std or (1, 1, 1)]
    return msgspec.convert(fields, ImageInput)


def _layout(
    description: Description, known: KnownLayout, graph: GraphFile, has_mask: bool
) -> Layout:
    """Fill in a known layout with the graph's output names and what is described of its boxes."""
    outputs = known.outputs_of(graph)
    if len(outputs) < len(known.shapes):
        raise detbench.DetbenchError(
            f"{graph.path}: output = {description.output!r} needs {len(known.shapes)} outputs. "
            + PLUGIN_HINT
        )
    fields = {k: v.format(*outputs) if isinstance(v, str) else v for k, v in known.places.items()}
    if description.boxes:
        fields["box_format"] = description.boxes
    if description.normalised is not None:
        fields["units"] = "canvas" if description.normalised else "pixels"
    if has_mask and fields.get("units") == "canvas":
        fields["units"] = "image"  # a model that is told where the padding is leaves it out
    clip = description.clip
    if clip is None:
        clip = description.resize in ("letterbox", "corner") and not description.shorter
    return msgspec.convert({"limit": MAX_CANDIDATES, "clip": clip} | fields, Layout)


def _resize(description: Description, image: ImagePort) -> Resize:
    """Describe the resizing and padding. A size that is fixed in the graph overrides any other."""
    is_fixed = bool(image.width and image.height)
    method = description.resize
    if method == "none" and not is_fixed:
        return Resize(mode="none", width=1, height=1, multiple=description.stride or 1)
    padding: Any = (PADDING_GREY_LEVEL if description.padding is None else description.padding,) * 3
    if description.padding is None and method == "corner" and any(description.mean or ()):
        # Pad with the mean colour, which is 0 once it is normalised.
        padding = tuple(round(255 * mean) for mean in description.mean or ())
        if description.channels == "bgr":  # images are padded while they are still RGB
            padding = padding[::-1]
    shorter = None if is_fixed else description.shorter
    return Resize(
        mode="fit" if method in ("letterbox", "corner") else "stretch",
        width=image.width or description.width or DEFAULT_SIDE_PX,
        height=image.height or description.height or DEFAULT_SIDE_PX,
        shorter=shorter,
        rounding=(description.rounding or "detr") if shorter else "nearest",
        interpolation=description.interpolation or "opencv",
        multiple=0 if is_fixed else description.stride or 0,
        centred=method == "letterbox",
        padding=padding,
        size_step=0 if is_fixed else description.stride or DEFAULT_STRIDE_PX,
    )


def _notes(description: Description, graph: GraphFile, max_batch: int | None) -> list[str]:
    """Return what the user should know about this model when reading its results."""
    notes = []
    if description.inferred_from == UNTRIED:
        notes.append(
            "Its card is a guess from its names and shapes, and was not tried on labelled images, "
            "so its boxes may be wrong. `detbench run` with labels of its classes settles the card."
        )
    elif description.inferred_from:
        notes.append(f"Its card was inferred from {description.inferred_from}.")
    if max_batch:
        notes.append(f"Its file's NMS is for a batch of {max_batch}, so larger batches are split.")
    if graph.score_threshold > SCORE_THRESHOLD:
        notes.append(f"Its file drops scores below {graph.score_threshold:.3g}, which lowers AP.")
    return notes
