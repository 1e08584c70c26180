"""COCO annotation files."""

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
from detbench.data.image_search import PROBED, ImageFolder, image_folder
from detbench.data.labels import LabelFormat, LabelSource
from detbench.data.records import NO_MASK, Box, Codes, RawId, column, whole_id
from detbench.data.shapes import box_of_mask
from detbench.data.sniffing import ends_of, has_keys, has_scores
from detbench.data.splits import split_of


class Image(msgspec.Struct, gc=False):
    id: RawId
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no file_name
    width: float | None = None
    height: float | None = None


class Annotation(msgspec.Struct, gc=False, omit_defaults=True):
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
    id: RawId
    name: str | int | None = None
    supercategory: Any = None


class CocoFile(msgspec.Struct, omit_defaults=True):
    images: list[dict[str, Any]]
    categories: list[CategoryRecord]
    annotations: list[Annotation]
    info: Any = None


OUR_INFO = {"description": "The labels of a detbench run"}


def read_coco(path: Path, image_root: Path) -> Dataset:
    """Read a file that is known to be right as it stands, such as a run's own."""
    return _dataset(*_decode(path), path, image_root)


def _read(source: LabelSource) -> Dataset:
    path = source.path
    content, images = _decode(path)
    dataset = _dataset(content, images, path, Path())
    is_of_format_1 = path.name == "dataset.json" and path.with_name("manifest.json").exists()
    if content.info != OUR_INFO and not is_of_format_1:
        dataset = coco_dialects.mended(dataset, content, path)
    names = [(file,) for file in dataset.files]
    folder = ImageFolder(source.images) if source.images else None
    folder = folder or image_folder(path, split_of(path), names[:PROBED])
    # A look at every file would cost a tenth of the whole reading.
    doubtful = [*dataset.files[:PROBED], *(file for file in dataset.files if not file.isascii())]
    if not all(map(folder.has, doubtful)) and folder.files:
        found = zip(folder.find_all(names), dataset.files, strict=True)
        dataset = replace(dataset, files=[file or written for file, written in found])
    return replace(dataset, image_root=folder.path)


def _dataset(content: CocoFile, unsorted: list[Image], path: Path, image_root: Path) -> Dataset:
    order = sorted(
        range(len(unsorted)), key=lambda i: (type(unsorted[i].id) is str, unsorted[i].id)
    )
    listed, entries = [unsorted[i] for i in order], [content.images[i] for i in order]
    image_ids = _distinct_ids(listed, "images", path)
    category_ids = _distinct_ids(content.categories, "categories", path)
    names = [str(c.id if c.name is None else c.name) for c in content.categories]
    content.images = entries
    return Dataset(
        name="",
        split=split_of(path),
        image_ids=image_ids,
        files=[
            image.file_name.replace("\\", "/") or (image.coco_url or "").rpartition("/")[2]
            for image in listed
        ],
        image_root=image_root,
        sizes=np.array([(p.width or 0, p.height or 0) for p in listed], np.int64).reshape(-1, 2),
        class_names=tuple(names),
        categories=tuple(map(Category, category_ids, names, range(len(names)))),
        objects=_objects(content.annotations, image_ids, category_ids, path),
        fields=records.field_columns(entries, records.NOT_FIELDS),
        federated=bool(entries) and "neg_category_ids" in entries[0],
    )


def _decode(path: Path) -> tuple[CocoFile, list[Image]]:
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        decoded = msgspec.json.decode(content, type=CocoFile, strict=False)
        return decoded, msgspec.convert(decoded.images, list[Image], strict=False)
    except (ValueError, RecursionError) as error:
        parsed = records.parse_slowly(content, path)
        if isinstance(parsed, list):
            raise DetbenchError(
                f"{path}: holds a list, as predictions do. The dataset comes first, and is an "
                "object with images, annotations and categories."
            ) from None
        if isinstance(parsed, dict):
            records.blame_row(parsed.get("images"), Image, "image", path)
            records.blame_row(parsed.get("annotations"), Annotation, "annotation", path)
        records.blame_file(path, "a COCO annotation file", error)


def _distinct_ids(rows: Sequence[Any], plural: str, path: Path) -> list[Id]:
    ids = [row.id if type(row.id) is int else whole_id(row.id, path) for row in rows]
    if len(set(ids)) < len(ids):
        seen: dict[Id, Any] = {}
        for given, row in zip(ids, rows, strict=True):
            if (twin := seen.setdefault(given, row)) is not row:
                field = "file_name" if plural == "images" else "name"
                both = " and ".join(repr(getattr(one, field)) for one in (twin, row))
                raise DetbenchError(f"{path}: two {plural} have the id {given!r}: {both}")
    return ids


def _objects(
    rows: list[Annotation], image_ids: list[Id], category_ids: list[Id], path: Path
) -> Objects:
    def refuse(row: int, cause: str) -> DetbenchError:
        known = "" if rows[row].id is None else f"id {rows[row].id!r}, "
        where = f"annotation {row + 1} ({known}image_id {rows[row].image_id!r})"
        return DetbenchError(f"{path}: {where}: {cause}")

    def positions(field: str, known: list[Id], plural: str) -> Ints:
        codes = Codes()
        coded = codes.of(map(attrgetter(field), rows), len(rows))
        found = find_ids([whole_id(given, path) for given in codes.values], known)[coded]
        if UNKNOWN in found:
            row = int(np.argmax(found == UNKNOWN))
            raise refuse(row, f"{field} {getattr(rows[row], field)!r} is not among the {plural}")
        return found

    for row, annotation in enumerate(rows):
        if annotation.bbox is None:
            try:
                annotation.bbox = box_of_mask(annotation.segmentation)
            except ValueError as error:
                raise refuse(row, str(error)) from None
    xywh = records.box_column(rows)
    if bad := records.first_bad_box(xywh):
        raise refuse(*bad)
    area = np.array([math.nan if row.area is None else row.area for row in rows], np.float64)
    if (area < 0).any():
        raise refuse(int(np.argmax(area < 0)), "the area is negative")
    return Objects(
        image=positions("image_id", image_ids, "images"),
        label=positions("category_id", category_ids, "categories"),
        xywh=xywh,
        area=np.where(np.isnan(area), xywh[:, 2] * xywh[:, 3], area),
        crowd=column(rows, "iscrowd", bool),
        difficult=column(rows, "difficult", bool),
        masks=records.mask_column(rows),
    )


def write_coco(dataset: Dataset, path: Path) -> None:
    """Write a dataset's labels. Its category ids are the positions of its classes."""
    images = zip(dataset.image_ids, dataset.files, dataset.sizes.tolist(), strict=True)
    found, null = dataset.objects, msgspec.Raw(b"null")
    columns = (found.image, found.label, found.xywh, found.area, found.crowd, found.difficult)
    annotations = [
        Annotation(dataset.image_ids[image], label, box, row + 1, area, crowd, hard, null)
        for row, (image, label, box, area, crowd, hard) in enumerate(
            zip(*(c.tolist() for c in columns), strict=True)
        )
    ]
    for annotation, mask in zip(
        annotations, () if found.masks is None else found.masks, strict=False
    ):
        annotation.segmentation = mask or null
    federated: dict[str, Any] = {"neg_category_ids": []} if dataset.federated else {}
    content = CocoFile(
        [
            {name: column[index] for name, column in dataset.fields.items()}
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
    ends = ends_of(path, ".json")
    is_list = ends.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return not is_list and (has_keys(ends, "images") or has_keys(ends, "category_id"))


FORMAT = LabelFormat(name="COCO", opens=_opens, read=_read, is_scored=has_scores)
