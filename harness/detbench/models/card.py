"""The model card: a description of how to feed a detector's graphs and read their outputs.

A card lets detbench run a model without the code that built it, so every bundle holds one. A graph
is one network, as a torch function or a file. The canvas is the resized and padded image that the
first graph takes. This module is public: see docs/plugins.md, and docs/bundles.md for the rules.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from detbench.core.errors import Unsupported
from detbench.suppression.recipe import Recipe

FORMAT = 2  # the version of the card's schema
FILE = "card.json"  # its name in a bundle
Triple: TypeAlias = tuple[float, float, float]
Side: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=8192)]
Role: TypeAlias = Literal["canvas_wh", "canvas_hw", "resized_wh", "ones", "mask", "proposals"]
BoxFormat: TypeAlias = Literal["xyxy", "cxcywh", "xywh", "yolox", "distances"]
Stored: TypeAlias = Literal["fp32", "fp16", "int8"]


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The base class of a card and its parts: immutable, and strict about unknown fields."""


class Resize(Part, frozen=True, kw_only=True):
    """How an image is scaled and placed on the canvas. All lengths are in pixels."""

    mode: Literal["stretch", "fit", "none"]
    """`stretch` scales to `width` x `height`; `fit` keeps the aspect ratio within them.

    `none` does not scale the image, so `width` and `height` can only set the size of the canvas.
    """
    width: Side
    height: Side
    shorter: Side | None = None
    """With `fit`, the upper limit on the shorter side."""
    rounding: Literal["nearest", "down", "up", "detr"] = "nearest"
    """How the scaled sides become whole numbers. `detr` repeats the steps of transformers."""
    interpolation: Literal["opencv", "float", "antialias", "bicubic"] = "opencv"
    """OpenCV's bilinear, bilinear without rounding to bytes, or Pillow's bilinear or bicubic."""
    multiple: int = 0
    """The canvas is the batch's largest resized image plus `spare`, rounded up to this multiple.

    With 0, the canvas is always `width` x `height`.
    """
    spare: int = 0
    """Extra padding on the height and width, such as the half stride that ultralytics can add."""
    centred: bool = False
    """Whether the image is centred on the canvas. Otherwise it is at the top left."""
    padding: Triple = (0, 0, 0)
    """The RGB colour of the rest of the canvas, from 0 to 255."""
    size_step: int = 0
    """The graphs accept any size that is a multiple of this. With 0, they accept only this size."""

    @property
    def size(self) -> int | None:
        """The longer side of the resized image, or `None` if that depends on the image."""
        longer = max(self.width, self.height)
        return longer if self.mode != "none" and self.shorter in (None, longer) else None

    def at_size(self, size: int | None) -> "Resize":
        """Return this rule for another longer side, rounded up to `size_step`. `None` keeps it.

        A changed rule is square, and `shorter` rises to the same side, so that the new size is the
        only limit on the image. For example, a rule of 1333 with `shorter` 800 loses the 800.
        """
        if size is None or size == self.size:
            return self
        if not self.size_step:
            own_size = f"size {self.size}" if self.size else "its own size"
            raise Unsupported(f"It is made for {own_size} alone")
        side = -(-size // self.size_step) * self.size_step
        return replace(self, width=side, height=side, shorter=self.shorter and side)


class ImageInput(Part, frozen=True, kw_only=True):
    """The form in which the first graph takes the canvas."""

    name: str = "image"
    dtype: Literal["uint8", "float16", "float32"] = "uint8"
    axes: Literal["NHWC", "NCHW", "CHW"] = "NHWC"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    """`grey` is one channel of luma, which uses the first value of `mean` and of `std`."""
    mean: Triple = (0, 0, 0)
    std: Triple = (1, 1, 1)
    """The graph is given (pixel - mean) / std, with pixels from 0 to 255."""


class ExtraInput(Part, frozen=True, kw_only=True):
    """An input besides the image, which detbench computes for each image."""

    name: str
    role: Role
    """What the input holds for each image.

    - `canvas_wh`, `canvas_hw`: the canvas's width and height, in the order of the name.
    - `resized_wh`: the width and height of the resized image, without padding.
    - `ones`: the two values 1 and 1.
    - `mask`: a mask of the canvas that is 0 on the padding.
    - `proposals`: region proposals from selective search.
    """
    dtype: Literal["uint8", "int32", "int64", "float16", "float32"] = "float32"
    rows: Side | None = None
    """For `proposals`, their number per image."""


class Graph(Part, frozen=True, kw_only=True):
    """One network. Graphs run in order, and pass tensors to each other by name."""

    name: str
    takes: tuple[str, ...]
    """The names of its inputs: the image, extra inputs, or outputs of earlier graphs."""
    gives: tuple[str, ...]
    """The names of its outputs."""
    file: str = ""
    """Its file in a bundle. It is empty until the graph has been exported."""
    exact: bool = False
    """Whether it must always run in fp32, as arithmetic on coordinates must."""
    sums_rows: bool = False
    """Whether it only sums weighted rows of a matrix, as the RoI pooling of an R-CNN does here.

    Its inputs are then `table`, `rows` and `weights`, and its output is the sum over k of
    `weights[..., k] * table[rows[..., k]]`. On a CPU, detbench runs its own faster loop instead.
    """


class Layout(Part, frozen=True, kw_only=True):
    """Which outputs hold the boxes, scores and labels, and how to decode them.

    The first six fields each name a tensor, perhaps with an index into its last axis, such as
    `output[4]` or `output[0:4]`. A tensor is (images, rows, values), with a row per candidate box.
    """

    boxes: str
    scores: str
    labels: str | None = None
    """Without it, `scores` has a column per class."""
    objectness: str | None = None
    """A probability per row, by which the class scores are multiplied."""
    count: str | None = None
    """The number of rows that are valid."""
    image: str | None = None
    """With `flat`, the index of each row's image."""
    flat: bool = False
    """Whether the tensors lack a batch axis."""
    transposed: bool = False
    """Whether the tensors are (images, values, rows)."""
    box_format: BoxFormat = "xyxy"
    """`yolox` is the centre's offset from the cell's corner and the log of the size. `distances`
    run from the cell's centre to the four sides. Both are in units of the cell's stride."""
    units: Literal["pixels", "canvas", "image"] = "pixels"
    """Pixels of the canvas, fractions of the canvas, or fractions of the resized image."""
    strides: tuple[Side, ...] = ()
    """For `yolox` and `distances`, each level's stride. Rows are the cells, level after level."""
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """What turns `scores` into probabilities. With `softmax`, the last column is "no object"."""
    one_class_per_box: bool = False
    """Whether a row is a candidate only for its best class."""
    limit: int | None = None
    """The maximum number of candidates per image. The highest scores are kept."""
    class_limit: int | None = None
    """The same maximum for each class."""
    clip: bool = False
    """Whether the final boxes are clipped to the image."""


class ModelCard(Part, frozen=True, kw_only=True):
    """All that is needed to run a detector's graphs, from an RGB image to its final boxes.

    Example:
        >>> from detbench.models.card import Graph, Layout, Resize
        >>> card = detbench.ModelCard(
        ...     class_names=["cat", "dog"],
        ...     resize=Resize(mode="fit", width=320, height=320),
        ...     graphs=(Graph(name="model", takes=("image",), gives=("boxes", "scores")),),
        ...     layout=Layout(boxes="boxes", scores="scores"),
        ...     recipe=detbench.Recipe("greedy", iou=0.5),
        ... )
    """

    format: int = FORMAT
    class_names: list[str]
    """The name of each label. An empty name marks a label that is not used."""
    nms_groups: list[int] | None = None
    """A number for each label. NMS treats the labels that share a number as one class."""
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
    """The model's own NMS method, IoU threshold, score threshold and maximum detections."""
    stored_as: Stored = "fp32"
    """The precision of the graphs' files."""
    parameters: int | None = None
    notes: tuple[str, ...] = ()
    """Remarks that are shown with the model's results."""
    sha256: dict[str, str] = {}
    """The checksum of every file that the graphs need, by file name."""
