"""What a label format is, and the one record that its reader gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from detbench.core.dataset import Dataset


class LabelledBox(NamedTuple):
    """One object."""

    label: str | int | None
    """Its class's name or number. `None` marks a region where no class is scored."""
    xywh: Sequence[float]
    """Left, top, width and height."""
    crowd: bool = False
    difficult: bool = False


class LabelledImage(NamedTuple):
    """One image and its objects."""

    file: str
    """As the labels write it. It is looked for, so a stale folder or a bare stem will do."""
    boxes: Sequence[LabelledBox]
    size: tuple[int, int] = (0, 0)
    """Width and height, if the labels give them."""
    fields: Mapping[str, Any] = MappingProxyType({})
    """What else they say of it, such as its camera."""
    label_file: str = ""
    """Where each image has a file of labels: that file, whose stem then names the image."""


@dataclass(frozen=True)
class Labels:
    """What a reader found. detbench checks it, matches its classes and finds its images.

    Example:
        >>> box = detbench.LabelledBox("cat", (10, 20, 30, 40))
        >>> detbench.Labels([detbench.LabelledImage("a.jpg", [box])])
    """

    images: Sequence[LabelledImage]
    classes: Mapping[int, str] | Sequence[str] | None = None
    """The declared classes, by number if they have one. With none, names count as free-typed."""
    in_fractions: bool = False
    """Whether boxes are fractions of the image's size, not pixels."""
    split: str | None = None
    """Set by a reader that chose among several."""
    image_root: Path | None = None
    """Set by a reader that found the images itself: each `file` is then a path under it."""
    unlisted: Literal["unlabelled", "backgrounds", "other splits"] = "unlabelled"
    """What the images are that lie among these but are not listed."""
    notes: Sequence[str] = ()


class LabelSource(NamedTuple):
    """What to read, as the user asked."""

    path: Path
    split: str | None = None
    images: Path | None = None


@dataclass(frozen=True, kw_only=True)
class LabelFormat:
    """A way to store labels. A plugin brings one through the hook `detbench_label_formats`."""

    name: str
    opens: Callable[[Path], bool]
    """Whether a file has this format; or, with a file per image, whether a folder's own do."""
    read: Callable[[LabelSource], Labels | Dataset]
    is_scored: Callable[[Path], bool] | None = None
    """Whether what it opens holds a model's output, which is never chosen from a folder."""
    holds_splits: bool = False
    """Whether `read` heeds `split`. Otherwise a path is one split, which its name tells."""
