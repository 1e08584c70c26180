"""A labelled set of images, and predictions on it, as flat columns."""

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
LEFT_OUT = -1


class Category(NamedTuple):
    """A name that predictions may use, and the scored class that it stands for."""

    id: Id | None
    name: str
    label: int
    """A position in `Dataset.class_names`, or `LEFT_OUT`."""
    seen: bool = False
    """Whether the class had objects before some of the images were selected."""
    is_parent: bool = False
    """Whether it only heads the other categories, as Roboflow's first does."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Boxes:
    """Rows of boxes over many images, in the order of the file that they came from."""

    image: Ints
    """int32 positions in `Dataset.image_ids`."""
    label: Ints
    """int32 positions in `Dataset.class_names`."""
    xywh: Floats
    """float64, with the file's own width and height: (x + w) - x is not always w."""
    masks: Any = None
    """An object array of COCO segmentations, each still as JSON."""

    def __len__(self) -> int:
        return len(self.image)

    def take(self, rows: Any) -> Self:
        """The same columns for some rows."""
        columns: dict[str, Any] = {
            name: column[rows] for name, column in vars(self).items() if type(column) is np.ndarray
        }
        return replace(self, **columns)

    def renumbered(self, images: Ints | None = None, labels: Ints | None = None) -> Self:
        """Translate positions through lookup tables, dropping rows that become `LEFT_OUT`."""
        image = self.image if images is None else images[self.image].astype(np.int32)
        label = self.label if labels is None else labels[self.label].astype(np.int32)
        moved = replace(self, image=image, label=label)
        stays = (image != LEFT_OUT) & (label != LEFT_OUT)
        return moved if stays.all() else moved.take(stays)


@dataclass(frozen=True, eq=False, kw_only=True)
class Objects(Boxes):
    """The ground truth."""

    area: Floats
    crowd: Bools
    difficult: Bools
    difficult_in_voc: Bools | None = None
    """From a COCO file's `difficult` key, which only the VOC protocols heed."""

    @classmethod
    def plain(cls, image: Any, label: Any, xywh: Any, difficult: Any = None) -> Objects:
        """Objects from a format that has neither crowds nor areas."""
        xywh = np.asarray(xywh, np.float64).reshape(-1, 4)
        never = np.zeros(len(xywh), bool)
        return cls(
            image=np.asarray(image, np.int32),
            label=np.asarray(label, np.int32),
            xywh=xywh,
            area=xywh[:, 2] * xywh[:, 3],
            crowd=never,
            difficult=never if difficult is None else np.asarray(difficult, bool),
        )

    def followed_by(self, more: Objects) -> Objects:
        """These objects and then some more, in the columns that both have."""
        columns = {
            name: None if column is None or other is None else np.concatenate([column, other])
            for (name, column), other in zip(vars(self).items(), vars(more).values(), strict=True)
        }
        return replace(self, **columns)  # type: ignore[arg-type]

    @property
    def required(self) -> Bools:
        """Which objects a detector must find."""
        return ~(self.crowd | self.difficult)


class Grouping(NamedTuple):
    """Which images are not independent of each other, such as the frames of one video."""

    groups: Ints
    """A number per image."""
    sources: tuple[str, ...] = ()
    """What formed them: a field's name, `similar frames`, `near-duplicates`, `blocks of time`."""

    @classmethod
    def independent(cls, images: int) -> Grouping:
        return cls(np.arange(images))

    @property
    def size(self) -> int:
        """How many groups there are."""
        return len(np.unique(self.groups))

    def select(self, images: Ints) -> Grouping:
        return Grouping(self.groups[images], self.sources)


class Slicing(NamedTuple):
    """One way to cut the images into slices."""

    values: tuple[str, ...]
    codes: Ints
    """Each image's position in `values`."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dataset:
    """Images in ascending order of id, which is how equal scores are ranked, and their objects."""

    name: str
    split: str = ""
    image_ids: Sequence[Id]
    files: Sequence[str]
    """Each image's path under `image_root`."""
    image_root: Path
    sizes: Ints
    """(images, 2) width and height as the labels give them; 0 where they do not."""
    class_names: tuple[str, ...]
    categories: tuple[Category, ...]
    objects: Objects
    fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """What else the labels say of each image, such as its video; `None` where they do not."""
    slices: Mapping[str, Slicing] = field(default_factory=dict)
    """By field, for those that were asked for."""
    grouping: Grouping | None = None
    """`None` until the groups have been looked for."""
    federated: bool = False
    """LVIS's rule: a class is scored only in the images that have an object or a crowd of it."""
    format: str = ""
    notes: tuple[str, ...] = ()
    """What the reader mended or passed over."""

    def __len__(self) -> int:
        return len(self.image_ids)

    def __repr__(self) -> str:
        counts = f"{len(self)} images, {len(self.objects)} objects, {len(self.class_names)} classes"
        return f"<Dataset {self.name!r}: {counts}>"

    def path_of(self, image: int) -> Path:
        """Where the image at this position should be."""
        return self.image_root / self.files[image]

    def paths(self) -> list[str]:
        """Where every image should be."""
        root = os.path.abspath(self.image_root)
        return [os.path.join(root, file) for file in self.files]

    def objects_per_class(self) -> Ints:
        """How many required objects each class has."""
        labels = self.objects.label[self.objects.required]
        return np.bincount(labels, minlength=len(self.class_names))

    def class_counts(self) -> tuple[Ints, Ints, Ints]:
        """Image, label and number of objects, for each pair of image and class that has any."""
        classes = max(1, len(self.class_names))
        pair = self.objects.image.astype(np.int64) * classes + self.objects.label
        pairs, counts = np.unique(pair, return_counts=True)
        return pairs // classes, pairs % classes, counts

    def checks(self, boxes: Boxes) -> Bools:
        """For each box, whether its image has an object or a crowd of its class."""
        classes = np.int64(len(self.class_names))
        pairs, known = (rows.image * classes + rows.label for rows in (boxes, self.objects))
        return np.isin(pairs, known)

    def labelled_classes(self) -> set[int]:
        """The classes that have objects, here or in the set that these images were taken from."""
        seen = {category.label for category in self.categories if category.seen}
        return seen.union(np.unique(self.objects.label).tolist())

    def select(self, images: Any) -> Dataset:
        """The images at these positions, with their objects."""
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
            slices={name: s._replace(codes=s.codes[images]) for name, s in self.slices.items()},
            grouping=self.grouping and self.grouping.select(images),
            categories=tuple(c._replace(seen=c.label in labelled) for c in self.categories),
            objects=self.objects.renumbered(images=lookup),
        )

    def sample(self, limit: int | None) -> Dataset:
        """A seeded sample, which holds every smaller one; all the images for `None`."""
        if limit is None or limit >= len(self):
            return self
        return self.select(self.seeded_order()[:limit])

    def unsampled_classes(self) -> list[str]:
        """The classes that have objects only in images that were not selected."""
        present = np.unique(self.objects.label).tolist()
        return [self.class_names[label] for label in sorted(self.labelled_classes() - {*present})]

    def seeded_order(self) -> Ints:
        """Image positions, shuffled by a hash of their ids, so any prefix is a fair sample."""
        keys = [hashlib.blake2b(str(name).encode(), digest_size=8) for name in self.image_ids]
        return np.frombuffer(b"".join(key.digest() for key in keys), ">u8").argsort(kind="stable")

    def labels_digest(self) -> str:
        """A hash of everything that decides the metrics."""
        digest = hashlib.sha256(repr((list(self.image_ids), self.class_names)).encode())
        found = self.objects
        for column in (found.image, found.label, found.xywh, found.area, found.crowd):
            digest.update(column.tobytes())
        digest.update(found.difficult.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions(Boxes):
    """Scored boxes whose positions refer to `dataset`."""

    scores: Floats
    dataset: Dataset
    notes: tuple[str, ...] = ()
    reading: str = ""
    """The format of their file, and how its numbers were taken."""
    other_readings: Callable[[Dataset], Iterable[tuple[str, Predictions]]] | None = None
    """On some of the images: what else the numbers could mean, each with what to do if they do."""

    def within(self, subset: Dataset) -> Predictions:
        """Keep the predictions on the images of `subset`, a selection from their own dataset."""
        if subset is self.dataset:
            return self
        position = {image_id: image for image, image_id in enumerate(subset.image_ids)}
        lookup = np.array([position.get(known, LEFT_OUT) for known in self.dataset.image_ids], int)
        same_classes = subset.class_names == self.dataset.class_names
        if not same_classes or (lookup != LEFT_OUT).sum() != len(subset):
            raise DetbenchError(
                f"These predictions were loaded for other images or classes than {subset!r}. "
                "Load them again with that dataset."
            )
        return replace(self.renumbered(images=lookup), dataset=subset)


def numbered_categories(names: Sequence[str]) -> tuple[Category, ...]:
    """Categories whose ids are their positions."""
    return tuple(Category(label, name, label) for label, name in enumerate(names))
