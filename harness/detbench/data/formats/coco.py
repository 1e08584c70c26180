"""Read and write COCO annotation files.

COCO files can be very large, so they are decoded straight into arrays instead of going through
`Labels`. `coco_dialects.py` handles the tools that depart from the standard.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Category, Dataset, Id, Objects
from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_JSON_BYTES, read_bytes, write_file
from detbench.data import records
from detbench.data.formats import coco_dialects
from detbench.data.ids import UNKNOWN, find_ids
from detbench.data.image_search import PROBED_IMAGES, image_folder
from detbench.data.labels import LabelFormat, LabelSource
from detbench.data.records import NO_MASK, Box, Codes, RawId, column, integer_or_text_id
from detbench.data.shapes import box_of_mask
from detbench.data.sniffing import has_keys, has_scores, peek
from detbench.data.split_names import split_of


class Image(msgspec.Struct, gc=False):
    """An entry of a COCO file's `images`, without any extra metadata."""

    id: RawId
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no file_name
    width: float | None = None
    height: float | None = None


class Annotation(msgspec.Struct, gc=False, omit_defaults=True):
    """An entry of `annotations`. The keys after `iscrowd`, bar `segmentation`, are not standard."""

    image_id: RawId
    category_id: RawId
    bbox: Box | None = None
    id: RawId | None = None
    area: float | None = None
    iscrowd: bool | int | None = None
    difficult: bool | int | None = None
    segmentation: msgspec.Raw = NO_MASK
    attributes: msgspec.Raw = NO_MASK
    rotation: float | None = None
    angle: float | None = None
    score: msgspec.Raw = NO_MASK


class CategoryRecord(msgspec.Struct, omit_defaults=True):
    """An entry of a COCO file's `categories`."""

    id: RawId
    name: str | int | None = None
    supercategory: Any = None


class CocoFile(msgspec.Struct, omit_defaults=True):
    """A whole COCO file. Its images stay dicts, so that their extra keys are kept as metadata."""

    images: list[dict[str, Any]]
    categories: list[CategoryRecord]
    annotations: list[Annotation]
    info: Any = None


# `write_coco` marks its files with this `info`.
OUR_INFO = {"description": "The labels of a detbench run"}


def read_coco(path: Path, image_root: Path) -> Dataset:
    """Read a standard COCO file, such as a run's own, with no dialect fixes or image search."""
    return _dataset(*_decode(path), path, image_root)


def _read(source: LabelSource) -> Dataset:
    """Read a user's COCO file, correct the dialect of the tool that wrote it, and find images."""
    path = source.path
    content, images = _decode(path)
    dataset = _dataset(content, images, path, Path())
    # The dataset.json beside a manifest.json is a run's own. Labels that detbench wrote have been
    # corrected already, and must not be corrected twice.
    is_in_run_folder = path.name == "dataset.json" and path.with_name("manifest.json").exists()
    if content.info != OUR_INFO and not is_in_run_folder:
        dataset = coco_dialects.correct_dialect(dataset, content, path)
    names = [(file,) for file in dataset.files]
    folder = image_folder(source, dataset.split, names[:PROBED_IMAGES])
    # Checking every file would add a tenth to the time of reading. So check the first few, and
    # those with accents, which file systems spell in different ways.
    probed = dataset.files[:PROBED_IMAGES]
    accented = [file for file in dataset.files if not file.isascii()]
    if not all(map(folder.has, [*probed, *accented])) and folder.files:
        found = zip(folder.find_all(names), dataset.files, strict=True)
        dataset = replace(dataset, files=[file or written for file, written in found])
    return replace(dataset, image_root=folder.path)


def _dataset(content: CocoFile, unsorted: list[Image], path: Path, image_root: Path) -> Dataset:
    """Build the dataset as standard COCO defines it, with images sorted by id, numbers first.

    `unsorted` is `content.images` as typed records. `content.images` is put in the same sorted
    order as the dataset, which `correct_dialect` relies on.
    """
    order = sorted(
        range(len(unsorted)), key=lambda i: (type(unsorted[i].id) is str, unsorted[i].id)
    )
    images = [unsorted[i] for i in order]
    content.images = [content.images[i] for i in order]
    image_ids = _distinct_ids(images, "images", path)
    category_ids = _distinct_ids(content.categories, "categories", path)
    names = [str(c.id if c.name is None else c.name) for c in content.categories]
    return Dataset(
        name="",
        split=split_of(path),
        image_ids=image_ids,
        files=[
            image.file_name.replace("\\", "/") or (image.coco_url or "").rpartition("/")[2]
            for image in images
        ],
        image_root=image_root,
        sizes=np.array(
            [(image.width or 0, image.height or 0) for image in images], np.int64
        ).reshape(-1, 2),
        class_names=tuple(names),
        categories=tuple(map(Category, category_ids, names, range(len(names)))),
        objects=_objects(content.annotations, image_ids, category_ids, path),
        fields=records.field_columns(content.images),
        federated=bool(images) and "neg_category_ids" in content.images[0],  # as in LVIS
    )


def _decode(path: Path) -> tuple[CocoFile, list[Image]]:
    """Decode a COCO file and its image records. If that fails, say which entry is at fault."""
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        decoded = msgspec.json.decode(content, type=CocoFile, strict=False)
        return decoded, msgspec.convert(decoded.images, list[Image], strict=False)
    except (ValueError, RecursionError) as error:
        parsed = records.parse_with_stdlib(content, path)
        if isinstance(parsed, list):
            raise DetbenchError(
                f"{path}: holds a list, as predictions do. The dataset comes first, and is an "
                "object with images, annotations and categories."
            ) from None
        if isinstance(parsed, dict):
            records.raise_for_bad_row(parsed.get("images"), Image, "image", path)
            records.raise_for_bad_row(parsed.get("annotations"), Annotation, "annotation", path)
        records.raise_for_bad_file(path, "a COCO annotation file", error)


def _distinct_ids(rows: Sequence[Any], section: str, path: Path) -> list[Id]:
    """Return the rows' ids, which must be unique. `section` is "images" or "categories"."""
    ids = [row.id if type(row.id) is int else integer_or_text_id(row.id, path) for row in rows]
    if len(set(ids)) < len(ids):
        seen: dict[Id, Any] = {}
        for row_id, row in zip(ids, rows, strict=True):
            if (earlier := seen.setdefault(row_id, row)) is not row:
                field = "file_name" if section == "images" else "name"
                both = " and ".join(repr(getattr(record, field)) for record in (earlier, row))
                raise DetbenchError(f"{path}: two {section} have the id {row_id!r}: {both}")
    return ids


def _objects(
    rows: list[Annotation], image_ids: list[Id], category_ids: list[Id], path: Path
) -> Objects:
    """Check the annotations and gather them into arrays, in the file's order.

    A missing `bbox` is taken from the segmentation, and a missing `area` is width times height.
    """

    def error_at(row: int, cause: str) -> DetbenchError:
        own_id = "" if rows[row].id is None else f"id {rows[row].id!r}, "
        where = f"annotation {row + 1} ({own_id}image_id {rows[row].image_id!r})"
        return DetbenchError(f"{path}: {where}: {cause}")

    def indices_of(field: str, known: list[Id], section: str) -> Ints:
        """Return the index in `known` of each row's `field`, looking up each distinct id once."""
        codes = Codes()
        coded = codes.of(map(attrgetter(field), rows), len(rows))
        found = find_ids([integer_or_text_id(row_id, path) for row_id in codes.values], known)[
            coded
        ]
        if UNKNOWN in found:
            row = int(np.argmax(found == UNKNOWN))
            raise error_at(row, f"{field} {getattr(rows[row], field)!r} is not among the {section}")
        return found

    for row, annotation in enumerate(rows):
        if annotation.bbox is None:
            try:
                annotation.bbox = box_of_mask(annotation.segmentation)
            except ValueError as error:
                raise error_at(row, str(error)) from None
    xywh = records.box_column(rows)
    if problem := records.first_bad_box(xywh):
        raise error_at(*problem)
    area = np.array([math.nan if row.area is None else row.area for row in rows], np.float64)
    if (area < 0).any():
        raise error_at(int(np.argmax(area < 0)), "the area is negative")
    return Objects(
        image=indices_of("image_id", image_ids, "images"),
        label=indices_of("category_id", category_ids, "categories"),
        xywh=xywh,
        area=np.where(np.isnan(area), xywh[:, 2] * xywh[:, 3], area),
        crowd=column(rows, "iscrowd", bool),
        difficult=column(rows, "difficult", bool),
        masks=records.mask_column(rows),
    )


def write_coco(dataset: Dataset, path: Path) -> None:
    """Write a dataset's labels as a COCO file, whose category ids are the class indices."""
    images = zip(dataset.image_ids, dataset.files, dataset.sizes.tolist(), strict=True)
    objects = dataset.objects
    null = msgspec.Raw(b"null")
    arrays = (
        objects.image,
        objects.label,
        objects.xywh,
        objects.area,
        objects.crowd,
        objects.difficult,
    )
    rows = zip(*(array.tolist() for array in arrays), strict=True)
    annotations = [
        Annotation(dataset.image_ids[image], label, box, number, area, crowd, difficult, null)
        for number, (image, label, box, area, crowd, difficult) in enumerate(rows, 1)
    ]
    if objects.masks is not None:
        for annotation, mask in zip(annotations, objects.masks, strict=True):
            annotation.segmentation = mask or null
    # LVIS's key marks the dataset as federated. The checked classes are stored as crowd regions.
    federated: dict[str, Any] = {"neg_category_ids": []} if dataset.federated else {}
    content = CocoFile(
        [
            {name: values[index] for name, values in dataset.fields.items()}
            | federated
            | {"id": image_id, "file_name": file, "width": width, "height": height}
            for index, (image_id, file, (width, height)) in enumerate(images)
        ],
        [CategoryRecord(label, name) for label, name in enumerate(dataset.class_names)],
        annotations,
        OUR_INFO,
    )
    write_file(path, msgspec.json.encode(content))


def _opens(path: Path) -> bool:
    content = peek(path, ".json")
    # A JSON list, after any byte order mark, is a file of predictions or another format.
    is_list = content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return not is_list and (has_keys(content, "images") or has_keys(content, "category_id"))


FORMAT = LabelFormat(name="COCO", opens=_opens, read=_read, is_scored=has_scores)
