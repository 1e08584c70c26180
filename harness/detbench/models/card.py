"""A model card: how to feed graphs and read their outputs. docs/bundles.md has the rules."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from detbench.core.errors import Unsupported
from detbench.suppression.recipe import Recipe

FORMAT = 2
FILE = "card.json"
Triple: TypeAlias = tuple[float, float, float]
Side: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=8192)]
Role: TypeAlias = Literal["canvas_wh", "canvas_hw", "resized_wh", "ones", "mask", "proposals"]
BoxFormat: TypeAlias = Literal["xyxy", "cxcywh", "xywh", "yolox", "distances"]
Stored: TypeAlias = Literal["fp32", "fp16", "int8"]


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Of a card."""


class Resize(Part, frozen=True, kw_only=True):
    """How an image is scaled, and placed on the canvas that the first graph takes."""

    mode: Literal["stretch", "fit", "none"]
    width: Side
    height: Side
    shorter: Side | None = None
    """With `fit`: the most that the shorter side may be."""
    rounding: Literal["nearest", "down", "up", "detr"] = "nearest"
    interpolation: Literal["opencv", "float", "antialias", "bicubic"] = "opencv"
    multiple: int = 0
    """The canvas is the largest resized image plus `spare`, rounded up to this. 0: it is fixed."""
    spare: int = 0
    centred: bool = False
    padding: Triple = (0, 0, 0)
    size_step: int = 0
    """The graphs take any size that is a multiple of this. 0: they take only this one."""

    @property
    def size(self) -> int | None:
        """The longer side, if every image gets the same."""
        longer = max(self.width, self.height)
        return longer if self.mode != "none" and self.shorter in (None, longer) else None

    def at_size(self, size: int | None) -> "Resize":
        if size is None or size == self.size:
            return self
        if not self.size_step:
            own = f"size {self.size}" if self.size else "its own size"
            raise Unsupported(f"It is made for {own} alone")
        side = -(-size // self.size_step) * self.size_step
        return replace(self, width=side, height=side, shorter=self.shorter and side)


class ImageInput(Part, frozen=True, kw_only=True):
    name: str = "image"
    dtype: Literal["uint8", "float16", "float32"] = "uint8"
    axes: Literal["NHWC", "NCHW", "CHW"] = "NHWC"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    """`grey` is one channel of luma, which uses the first value of `mean` and of `std`."""
    mean: Triple = (0, 0, 0)
    std: Triple = (1, 1, 1)
    """The graph is given (pixel - mean) / std, with pixels from 0 to 255."""


class ExtraInput(Part, frozen=True, kw_only=True):
    name: str
    role: Role
    dtype: Literal["uint8", "int32", "int64", "float16", "float32"] = "float32"
    rows: Side | None = None
    """For `proposals`: how many an image has."""


class Graph(Part, frozen=True, kw_only=True):
    """One file. It takes tensors by name from those given so far, and adds its own."""

    name: str
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    file: str = ""
    exact: bool = False
    """Whether it must run in fp32, as arithmetic on coordinates must."""
    sums_rows: bool = False
    """Whether it only sums weighted rows of a table, which a reader can do faster itself."""


class Layout(Part, frozen=True, kw_only=True):
    """Where the outputs hold what. Each place is a tensor's name, perhaps with `[4]` or `[0:4]`."""

    boxes: str
    scores: str
    labels: str | None = None
    """Without it, `scores` has a column per class."""
    objectness: str | None = None
    count: str | None = None
    image: str | None = None
    flat: bool = False
    """Whether the tensors lack a batch axis. `image` then says whose each row is."""
    transposed: bool = False
    box_format: BoxFormat = "xyxy"
    units: Literal["pixels", "canvas", "image"] = "pixels"
    """Pixels of the canvas; or fractions of the canvas, or of the resized image."""
    strides: tuple[Side, ...] = ()
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    one_class_per_box: bool = False
    limit: int | None = None
    """The most candidates in an image, the best."""
    class_limit: int | None = None
    clip: bool = False


class ModelCard(Part, frozen=True, kw_only=True):
    format: int = FORMAT
    class_names: list[str]
    """By label. An empty name stands for nothing."""
    nms_groups: list[int] | None = None
    """By label: those with one number are one class in NMS."""
    resize: Resize
    image: ImageInput = ImageInput()
    extra_inputs: tuple[ExtraInput, ...] = ()
    batch: Side | None = None
    """How many images a call of the graphs takes, if that is fixed."""
    max_batch: Side | None = None
    """The most images that a call may have, if `batch` is not fixed."""
    graphs: tuple[Graph, ...]
    layout: Layout
    recipe: Recipe
    stored_as: Stored = "fp32"
    parameters: int | None = None
    notes: tuple[str, ...] = ()
    sha256: dict[str, str] = {}
    """Of every file that the graphs need."""
