"""Parse predictions in COCO's JSON: a results list, or a whole COCO file with scores."""

import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.errors import DetbenchError
from detbench.data import records
from detbench.data.formats.coco import CategoryRecord, Image
from detbench.data.predictions.raw_table import CodedColumn, RawTable
from detbench.data.records import NO_BOX, NO_MASK, Box, Codes, RawId
from detbench.data.shapes import box_around, box_of_mask

# Set by judgement: the rows parsed from this much JSON stay in the processor's cache.
PIECE_BYTES = 1 << 17


class Result(msgspec.Struct, gc=False):
    """One entry of a COCO results list."""

    image_id: RawId
    score: float
    bbox: Box = NO_BOX
    category_id: RawId | None = None
    category_name: str | int | None = None
    file_name: str | None = None
    segmentation: msgspec.Raw = NO_MASK
    poly: list[float] | None = None
    """The corners of a rotated box, as ultralytics writes them."""


class WholeFile(msgspec.Struct):
    """A COCO file whose annotations are results, with its own lists of images and categories."""

    annotations: list[Result]
    images: list[Image] = []
    categories: list[CategoryRecord] = []


def parse_results(content: bytes, path: Path) -> RawTable:
    """Parse either kind of COCO JSON. `path` names the content in errors."""
    try:
        if re.match(rb"\s*\{", content):
            return _parse_whole_file(content, path)
        # The keys category_name, file_name and segmentation all hold an "n", and the four usual
        # keys do not. So one search of the bytes can spare a look at those fields in every row. A
        # backslash could hide an escaped "n".
        has_rare_fields = b"n" in content or b"\\" in content
        return _to_table(_parse_in_pieces(content), path, has_rare_fields)
    except (ValueError, RecursionError) as error:
        # Parse again with a slower parser, to tell the user which row is at fault.
        parsed = records.parse_with_stdlib(content, path)
        rows = parsed.get("annotations") if isinstance(parsed, dict) else parsed
        records.raise_for_bad_row(rows, Result, "prediction", path)
        records.raise_for_bad_file(
            path, "a COCO results list of image_id, category_id, bbox, score", error
        )


def _parse_whole_file(content: bytes, path: Path) -> RawTable:
    """Give each row its file name and class name, since the file's ids may not be the dataset's."""
    whole = msgspec.json.decode(content, type=WholeFile, strict=False)
    files = {str(image.id): image.file_name for image in whole.images}
    names = {str(category.id): category.name for category in whole.categories}
    for row in whole.annotations:
        row.file_name = files.get(str(row.image_id), row.file_name)
        row.category_name = names.get(str(row.category_id), row.category_name)
    table = _to_table([whole.annotations], path, has_rare_fields=True)
    return table._replace(listed_files=list(files.values()))


def _parse_in_pieces(content: bytes) -> Iterator[list[Result]]:
    """Parse a long JSON list a piece at a time, which is faster and needs far less memory.

    A piece is cut at a `},` and closed with a bracket. If that cut is inside a row, the piece is
    not valid JSON, and a later cut is tried.
    """
    decode = msgspec.json.Decoder(list[Result], strict=False).decode
    view = memoryview(content)
    start = 0
    opening = b""  # the first piece has the list's own bracket
    least_bytes = PIECE_BYTES
    while (cut := content.find(b"},", start + least_bytes)) >= 0:
        try:
            rows = decode(b"".join([opening, view[start : cut + 1], b"]"]))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Try the very next cut at first. Then double, so that a broken file fails quickly.
            length = cut - start
            least_bytes = length + 1 if length < 2 * PIECE_BYTES else 2 * length
            continue
        yield rows
        start = cut + 2
        opening = b"["
        least_bytes = PIECE_BYTES
    yield decode(b"".join([opening, view[start:]]))


def _to_table(pieces: Iterable[list[Result]], path: Path, has_rare_fields: bool) -> RawTable:
    """Turn each piece's rows into columns, and join the pieces."""
    fields = ["image_id", "category_id"]
    if has_rare_fields:
        fields += ["category_name", "file_name"]
    coders = {field: Codes() for field in fields}
    codes: dict[str, list[Ints]] = {field: [] for field in fields}
    boxes = []
    scores = []
    masks = []
    row_count = 0
    for rows in pieces:
        for field, coder in coders.items():
            codes[field].append(coder.of(map(attrgetter(field), rows), len(rows)))
        boxes.append(_boxes(rows, path, row_count))
        scores.append(records.column(rows, "score", np.float64))
        masks.append(records.mask_column(rows) if has_rare_fields else None)
        row_count += len(rows)

    all_masks = None
    if any(piece is not None for piece in masks):
        all_masks = np.concatenate(
            [
                np.full(len(piece_scores), b"", object) if piece is None else piece
                for piece, piece_scores in zip(masks, scores, strict=True)
            ]
        )
    columns = {
        field: CodedColumn(np.concatenate(codes[field]), coders[field].values) for field in fields
    }
    files = columns.get("file_name")
    return RawTable(
        image_id=columns["image_id"],
        category_id=columns["category_id"],
        category_name=columns.get("category_name", CodedColumn.empty(row_count)),
        boxes=np.concatenate(boxes),
        scores=np.concatenate(scores),
        masks=all_masks,
        file_name=files if files and any(files.values) else None,
    )


def _boxes(rows: list[Result], path: Path, rows_before: int) -> Floats:
    """Return the rows' boxes. A row without a `bbox` gets the box around its polygon or mask."""
    boxes = records.box_column(rows)
    for index in np.flatnonzero(boxes[:, 2] == 0):  # `NO_BOX` has a width of 0
        row = rows[index]
        if row.bbox is NO_BOX:
            try:
                boxes[index] = box_around(row.poly) if row.poly else box_of_mask(row.segmentation)
            except ValueError as error:
                where = f"prediction {rows_before + index + 1} (image_id {row.image_id!r})"
                raise DetbenchError(f"{path}: {where}: {error}") from None
    return boxes
