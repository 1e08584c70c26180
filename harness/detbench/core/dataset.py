"""A labelled set of images, and predictions on it, stored as flat NumPy columns.

A position is an index into `Dataset.image_ids` or `Dataset.class_names`, as opposed to an id from a
label file. A label is a class's position.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.errors import DetbenchError

Id: TypeAlias = int | str
LEFT_OUT = -1  # in place of a position, for an image or a class that is not scored


class Category(NamedTuple):
    """A category id and name that predictions may use, and the scored class that it maps to."""

    id: Id | None
    name: str
    label: int
    """A position in `Dataset.class_names`, or `LEFT_OUT`."""
    seen: bool = False
    """Whether the class had objects before some of the images were selected."""
    is_parent: bool = False
    """Whether it is only the supercategory of the others, like the first in a Roboflow export."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Boxes:
    """Boxes on many images, one per array row, in the order of the file that they came from."""

    image: Ints
    """int32 positions in `Dataset.image_ids`."""
    label: Ints
    """int32 positions in `Dataset.class_names`."""
    xywh: Floats
    """(n, 4) float64 pixels. Stored as xywh, because in floats (x + w) - x is not always w."""
    masks: Any = None
    """An object array of COCO segmentations, each still as JSON."""

    def __len__(self) -> int:
        return len(self.image)

    def take(self, rows: Any) -> Self:
        """Return the boxes that an index array or a boolean mask selects."""
        columns: dict[str, Any] = {
            name: column[rows] for name, column in vars(self).items() if type(column) is np.ndarray
        }
        return replace(self, **columns)

    def renumbered(self, images: Ints | None = None, labels: Ints | None = None) -> Self:
        """Map image and label positions through lookup tables.

        A box is dropped if its image or its label maps to `LEFT_OUT`.
        """
        image = self.image if images is None else images[self.image].astype(np.int32)
        label = self.label if labels is None else labels[self.label].astype(np.int32)
        translated = replace(self, image=image, label=label)
        keep = (image != LEFT_OUT) & (label != LEFT_OUT)
        return translated if keep.all() else translated.take(keep)


@dataclass(frozen=True, eq=False, kw_only=True)
class Objects(Boxes):
    """The ground-truth boxes of a dataset."""

    area: Floats
    """In square pixels. A COCO file gives its own, which is usually that of the mask."""
    crowd: Bools
    """COCO's `iscrowd`: a region of many objects, in which detections are ignored."""
    difficult: Bools
    """Whether an object counts neither as found nor as missed."""
    difficult_in_voc: Bools | None = None
    """A COCO file's `difficult` key, which only the VOC protocols use.

    pycocotools ignores that key, so it is kept apart. Under a VOC protocol, `evaluate` copies it
    into `difficult`.
    """

    @classmethod
    def plain(cls, image: Any, label: Any, xywh: Any, difficult: Any = None) -> Objects:
        """Build objects from a label format that has neither crowds nor areas."""
        xywh = np.asarray(xywh, np.float64).reshape(-1, 4)
        all_false = np.zeros(len(xywh), bool)
        return cls(
            image=np.asarray(image, np.int32),
            label=np.asarray(label, np.int32),
            xywh=xywh,
            area=xywh[:, 2] * xywh[:, 3],
            crowd=all_false,
            difficult=all_false if difficult is None else np.asarray(difficult, bool),
        )

    def followed_by(self, more: Objects) -> Objects:
        """Return these objects and then `more`. A column that either lacks becomes `None`."""
        columns = {
            name: None if column is None or other is None else np.concatenate([column, other])
            for (name, column), other in zip(vars(self).items(), vars(more).values(), strict=True)
        }
        return replace(self, **columns)  # type: ignore[arg-type]

    @property
    def required(self) -> Bools:
        """Whether a detector must find each object, which is so unless it is crowd or difficult."""
        return ~(self.crowd | self.difficult)


class Grouping(NamedTuple):
    """Groups of images that are not independent of each other, such as the frames of one video."""

    groups: Ints
    """Each image's group number."""
    sources: tuple[str, ...] = ()
    """What formed the groups: a field, `similar frames`, `near-duplicates` or `blocks of time`."""

    @classmethod
    def independent(cls, images: int) -> Grouping:
        """Return the grouping in which each image is its own group."""
        return cls(np.arange(images))

    @property
    def size(self) -> int:
        """The number of groups."""
        return len(np.unique(self.groups))

    def select(self, images: Ints) -> Grouping:
        return Grouping(self.groups[images], self.sources)


class Slicing(NamedTuple):
    """A partition of the images by the value of one field, such as day and night."""

    values: tuple[str, ...]
    codes: Ints
    """Each image's position in `values`."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dataset:
    """Images and their ground-truth objects.

    The images are in ascending order of id, which is also the order that ranks equal scores.
    """

    name: str
    split: str = ""
    image_ids: Sequence[Id]
    files: Sequence[str]
    """Each image's path under `image_root`."""
    image_root: Path
    sizes: Ints
    """(images, 2) width and height from the label file, or 0 where it gives none."""
    class_names: tuple[str, ...]
    categories: tuple[Category, ...]
    objects: Objects
    fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Metadata columns with a value per image, such as its video. A missing value is `None`."""
    slices: Mapping[str, Slicing] = field(default_factory=dict)
    """The slicing by each field that the user asked to slice on."""
    grouping: Grouping | None = None
    """`None` until the images have been grouped."""
    federated: bool = False
    """LVIS's rule: a class is scored only in the images that have an object or a crowd of it."""
    format: str = ""
    notes: tuple[str, ...] = ()
    """Messages about what was repaired or skipped while the labels were read."""

    def __len__(self) -> int:
        return len(self.image_ids)

    def __repr__(self) -> str:
        counts = f"{len(self)} images, {len(self.objects)} objects, {len(self.class_names)} classes"
        return f"<Dataset {self.name!r}: {counts}>"

    def path_of(self, image: int) -> Path:
        """Return the path of the image at this position. The file may not exist."""
        return self.image_root / self.files[image]

    def paths(self) -> list[str]:
        """Return the absolute path of every image. The files may not exist."""
        root = os.path.abspath(self.image_root)
        return [os.path.join(root, file) for file in self.files]

    def objects_per_class(self) -> Ints:
        """Count each class's objects, leaving out crowds and difficult objects."""
        labels = self.objects.label[self.objects.required]
        return np.bincount(labels, minlength=len(self.class_names))

    def class_counts(self) -> tuple[Ints, Ints, Ints]:
        """Count the objects of each (image, class) pair that has any.

        Return three equally long arrays: the image positions, the labels and the counts.

        Unlike `objects_per_class`, which counts what a detector must find, this counts every
        annotation, including crowds and difficult objects.
        """
        classes = max(1, len(self.class_names))
        pair = self.objects.image.astype(np.int64) * classes + self.objects.label
        pairs, counts = np.unique(pair, return_counts=True)
        return pairs // classes, pairs % classes, counts

    def checks(self, boxes: Boxes) -> Bools:
        """Return, for each box, whether its image has an object or a crowd of its class.

        In a `federated` dataset, this means that the annotators checked the image for that class,
        and only such boxes are scored. A class that they found absent is stored as an empty crowd.
        """
        classes = np.int64(len(self.class_names))
        labelled_pairs = self.objects.image * classes + self.objects.label
        return np.isin(boxes.image * classes + boxes.label, labelled_pairs)

    def labelled_classes(self) -> set[int]:
        """Return the labels that have objects, here or in the dataset this was selected from."""
        seen = {category.label for category in self.categories if category.seen}
        return seen.union(np.unique(self.objects.label).tolist())

    def select(self, images: Any) -> Dataset:
        """Return the images at these positions with their objects, in the dataset's own order."""
        images = np.unique(np.asarray(images, np.int64))
        lookup = np.full(len(self), LEFT_OUT)
        lookup[images] = np.arange(len(images))
        labelled = self.labelled_classes()
        return replace(
            self,
            image_ids=[self.image_ids[image] for image in images],
            files=[self.files[image] for image in images],
            sizes=self.sizes[images],
            fields={name: [column[i] for i in images] for name, column in self.fields.items()},
            slices={
                name: slicing._replace(codes=slicing.codes[images])
                for name, slicing in self.slices.items()
            },
            grouping=self.grouping and self.grouping.select(images),
            categories=tuple(
                category._replace(seen=category.label in labelled) for category in self.categories
            ),
            objects=self.objects.renumbered(images=lookup),
        )

    def sample(self, limit: int | None) -> Dataset:
        """Return a repeatable sample of `limit` images, or all of them for `None`.

        A larger sample contains every smaller one.
        """
        if limit is None or limit >= len(self):
            return self
        return self.select(self.seeded_order()[:limit])

    def unsampled_classes(self) -> list[str]:
        """Return the names of the classes that have objects only in unselected images."""
        present = np.unique(self.objects.label).tolist()
        return [self.class_names[label] for label in sorted(self.labelled_classes() - {*present})]

    def seeded_order(self) -> Ints:
        """Return image positions shuffled by a hash of their ids. Any prefix is a fair sample."""
        hashes = b"".join(
            hashlib.blake2b(str(image_id).encode(), digest_size=8).digest()
            for image_id in self.image_ids
        )
        return np.frombuffer(hashes, ">u8").argsort(kind="stable")

    def labels_digest(self) -> str:
        """Return a SHA-256 of the image ids, class names and the objects' columns listed below.

        Runs use it to tell whether their labels are the same. It leaves out `masks`,
        `difficult_in_voc` and `federated`, so equal digests do not prove that those are equal.
        """
        digest = hashlib.sha256(repr((list(self.image_ids), self.class_names)).encode())
        for name in ("image", "label", "xywh", "area", "crowd", "difficult"):
            digest.update(getattr(self.objects, name).tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions(Boxes):
    """Scored boxes whose image and label positions refer to `dataset`."""

    scores: Floats
    dataset: Dataset
    notes: tuple[str, ...] = ()
    reading: str = ""
    """A description of the file's format, and of how its numbers were interpreted."""
    other_interpretations: Callable[[Dataset], Iterable[tuple[str, Predictions]]] | None = None
    """Given a subset of the images, yields the predictions under other interpretations of the file.

    An interpretation is, for example, a box format or a numbering of the classes. Each comes with
    the advice to give the user if it turns out to be the right one. A subset keeps the trials fast.
    """

    def within(self, subset: Dataset) -> Predictions:
        """Keep the predictions on the images of `subset`, a selection from their own dataset."""
        if subset is self.dataset:
            return self
        position = {image_id: image for image, image_id in enumerate(subset.image_ids)}
        lookup = np.array(
            [position.get(image_id, LEFT_OUT) for image_id in self.dataset.image_ids], int
        )
        same_classes = subset.class_names == self.dataset.class_names
        if not same_classes or (lookup != LEFT_OUT).sum() != len(subset):
            raise DetbenchError(
                f"These predictions were loaded for other images or classes than {subset!r}. "
                "Load them again with that dataset."
            )
        return replace(self.renumbered(images=lookup), dataset=subset)


def numbered_categories(names: Sequence[str]) -> tuple[Category, ...]:
    """Return a category for each class name, with its position as its id."""
    return tuple(Category(label, name, label) for label, name in enumerate(names))
