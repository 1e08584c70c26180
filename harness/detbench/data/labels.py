"""Define the interface of a label format, and the records that its reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from detbench.core.dataset import Dataset


class LabelledBox(NamedTuple):
    """One labelled object in an image."""

    label: str | int | None
    """The class's name or number. `None` marks a region where false alarms are ignored."""
    xywh: Sequence[float]
    """Left, top, width and height, in pixels unless `Labels.in_fractions` is set."""
    crowd: bool = False
    """COCO's `iscrowd`: the box covers a group, and detections inside it are not penalised."""
    difficult: bool = False
    """Pascal VOC's `difficult`: a detector need not find the object."""


class LabelledImage(NamedTuple):
    """One image and its objects."""

    file: str
    """The name in the labels. detbench searches for it, so a stale folder or a bare stem works."""
    boxes: Sequence[LabelledBox]
    size: tuple[int, int] = (0, 0)
    """Width and height, or (0, 0) if the labels do not give them."""
    fields: Mapping[str, Any] = MappingProxyType({})
    """Any other metadata about the image, such as its camera."""
    label_file: str = ""
    """The image's own label file, if the format has one per image. Its stem is the image's id."""


@dataclass(frozen=True)
class Labels:
    """The result of a format's reader. detbench then checks the boxes and finds the image files.

    Example:
        >>> box = detbench.LabelledBox("cat", (10, 20, 30, 40))
        >>> labels = detbench.Labels([detbench.LabelledImage("a.jpg", [box])])
    """

    images: Sequence[LabelledImage]
    classes: Mapping[int, str] | Sequence[str] | None = None
    """The classes that the labels declare: a list of names, or names by class number.

    With `None`, names are assumed to be typed by hand, so those that differ only in case or
    spaces become one class.
    """
    in_fractions: bool = False
    """Whether boxes are fractions of the image's size, not pixels."""
    split: str | None = None
    """The split that was read, if the reader chose among several."""
    image_root: Path | None = None
    """The folder of the images, if the reader found them itself. Each `file` is relative to it."""
    unlisted: Literal["unlabelled", "backgrounds", "other splits"] = "unlabelled"
    """How to treat images in the folder that `images` does not list.

    "unlabelled" skips them with a note, "backgrounds" adds them as images without objects, and
    "other splits" skips them silently.
    """
    notes: Sequence[str] = ()
    """Messages for the user, such as what was skipped."""


class LabelSource(NamedTuple):
    """The labels that the user asked for: their path, and any `--split` and `--images`."""

    path: Path
    split: str | None = None
    images: Path | None = None


@dataclass(frozen=True, kw_only=True)
class LabelFormat:
    """A file format for labels. A plugin adds one through the hook `detbench_label_formats`."""

    name: str
    opens: Callable[[Path], bool]
    """Return whether a file has this format.

    A format with one file per image instead accepts a folder that directly holds such files.
    """
    read: Callable[[LabelSource], Labels | Dataset]
    """Read a path that `opens` accepted."""
    is_scored: Callable[[Path], bool] | None = None
    """Return whether the path holds a model's output, which a search of a folder then skips."""
    holds_splits: bool = False
    """Whether `read` selects `LabelSource.split` itself. If not, the path's name is its split."""
