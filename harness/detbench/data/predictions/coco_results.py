"""COCO results: a list, or the scored annotations of a whole COCO file."""

import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from detbench.core.arrays import Ints
from detbench.core.errors import DetbenchError
from detbench.data import records
from detbench.data.formats.coco import CategoryRecord, Image
from detbench.data.predictions.raw_table import Coded, Table
from detbench.data.records import NO_BOX, NO_MASK, Box, Codes, RawId
from detbench.data.shapes import box_around, box_of_mask

PIECE_BYTES = 1 << 17  # parsed rows of this much JSON stay in the processor's cache
RARE_FIELDS = ("category_name", "file_name")


class Result(msgspec.Struct, gc=False):
    """One entry of a COCO results list."""

    image_id: RawId
    score: float
    bbox: Box = NO_BOX
    category_id: RawId | None = None
    category_name: str | int | None = None
    file_name: str | None = None
    segmentation: msgspec.Raw = NO_MASK
    poly: list[float] | None = None  # ultralytics' rotated box


class WholeFile(msgspec.Struct):
    """Results among images and categories of their own."""

    annotations: list[Result]
    images: list[Image] = []
    categories: list[CategoryRecord] = []


def parse_results(content: bytes, path: Path) -> Table:
    try:
        if re.match(rb"\s*\{", content):
            return _whole_file_table(content, path)
        # The four usual fields hold no "n", unlike the rare ones. One search saves looks per row.
        is_plain = b"n" not in content and b"\\" not in content
        return _results_table(_in_pieces(content), path, is_plain)
    except (ValueError, RecursionError) as error:
        parsed = records.parse_slowly(content, path)
        rows = parsed.get("annotations") if isinstance(parsed, dict) else parsed
        records.blame_row(rows, Result, "prediction", path)
        records.blame_file(path, "a COCO results list of image_id, category_id, bbox, score", error)


def _whole_file_table(content: bytes, path: Path) -> Table:
    """Go through the file's own tables, since its ids need not be the dataset's."""
    whole = msgspec.json.decode(content, type=WholeFile, strict=False)
    files = {str(image.id): image.file_name for image in whole.images}
    names = {str(category.id): category.name for category in whole.categories}
    for row in whole.annotations:
        row.file_name = files.get(str(row.image_id), row.file_name)
        row.category_name = names.get(str(row.category_id), row.category_name)
    table = _results_table([whole.annotations], path, is_plain=False)
    return table._replace(listed_files=list(files.values()))


def _in_pieces(content: bytes) -> Iterator[list[Result]]:
    """Parse a long list a piece at a time, which is faster and needs far less memory."""
    decode = msgspec.json.Decoder(list[Result], strict=False).decode
    view, start, opening, reach = memoryview(content), 0, b"", PIECE_BYTES
    while (cut := content.find(b"},", start + reach)) >= 0:
        try:
            rows = decode(b"".join([opening, view[start : cut + 1], b"]"]))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # the cut fell inside a row: only a true end parses
            reach = cut + 1 - start if cut - start < 2 * PIECE_BYTES else 2 * (cut - start)
            continue
        yield rows
        start, opening, reach = cut + 2, b"[", PIECE_BYTES
    yield decode(b"".join([opening, view[start:]]))


def _results_table(pieces: Iterable[list[Result]], path: Path, is_plain: bool) -> Table:
    fields = ("image_id", "category_id", *(() if is_plain else RARE_FIELDS))
    coders = {field: Codes() for field in fields}
    coded: dict[str, list[Ints]] = {field: [] for field in fields}
    boxes, scores, masks, done = [], [], [], 0
    for rows in pieces:
        for field, coder in coders.items():
            coded[field].append(coder.of(map(attrgetter(field), rows), len(rows)))
        boxes.append(records.box_column(rows))
        scores.append(records.column(rows, "score", np.float64))
        masks.append(None if is_plain else records.mask_column(rows))
        for at in np.flatnonzero(boxes[-1][:, 2] == 0):
            if (row := rows[at]).bbox is NO_BOX:
                try:
                    boxes[-1][at] = (
                        box_around(row.poly) if row.poly else box_of_mask(row.segmentation)
                    )
                except ValueError as error:
                    where = f"prediction {done + at + 1} (image_id {row.image_id!r})"
                    raise DetbenchError(f"{path}: {where}: {error}") from None
        done += len(rows)
    all_masks = None
    if any(piece is not None for piece in masks):
        filled = zip(masks, scores, strict=True)
        all_masks = np.concatenate(
            [np.full(len(s), b"", object) if m is None else m for m, s in filled]
        )
    columns = {field: Coded(np.concatenate(coded[field]), coders[field].values) for field in fields}
    files = columns.get("file_name")
    return Table(
        image_id=columns["image_id"],
        category_id=columns["category_id"],
        category_name=columns.get("category_name", Coded.empty(done)),
        boxes=np.concatenate(boxes),
        scores=np.concatenate(scores),
        masks=all_masks,
        file_name=files if files and any(files.values) else None,
    )
