"""COCO results lists."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.core.arrays import Ints
from detbench.core.errors import DetbenchError
from detbench.datasets import records
from detbench.datasets.prediction_table import Coded, Table
from detbench.datasets.records import NO_MASK, Box, Codes, RawId

PIECE_BYTES = 1 << 17  # parsed rows of this much JSON stay in the processor's cache
_NO_BOX = (0.0, 0.0, 0.0, 0.0)


class Result(msgspec.Struct, gc=False):
    """One entry of a COCO results list."""

    image_id: RawId
    score: float
    bbox: Box = _NO_BOX
    category_id: RawId | None = None
    category_name: str | int | None = None
    segmentation: msgspec.Raw = NO_MASK


def parse_results(content: bytes, path: Path) -> Table:
    try:
        return _results_table(content, path)
    except (ValueError, RecursionError) as error:
        parsed = records.parse_slowly(content, path)
        records.blame_row(parsed, Result, "prediction", path)
        records.blame_file(path, "a COCO results list of image_id, category_id, bbox, score", error)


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


def _results_table(content: bytes, path: Path) -> Table:
    coders = {field: Codes() for field in ("image_id", "category_id", "category_name")}
    coded: dict[str, list[Ints]] = {field: [] for field in coders}
    boxes, scores, masks, done = [], [], [], 0
    # The four usual fields hold no "n", unlike both others. One search saves two looks per row.
    plain = b"n" not in content and b"\\" not in content
    for rows in _in_pieces(content):
        for field, coder in coders.items():
            if field == "category_name" and plain:
                coded[field].append(coder.of([None], 1).repeat(len(rows)))
            else:
                coded[field].append(coder.of(map(attrgetter(field), rows), len(rows)))
        boxes.append(records.box_column(rows))
        scores.append(records.column(rows, "score", np.float64))
        masks.append(None if plain else records.mask_column(rows))
        for row in np.flatnonzero(boxes[-1][:, 2] == 0):
            if rows[row].bbox is _NO_BOX:
                where = f"{path}: prediction {done + row + 1} (image_id {rows[row].image_id!r})"
                boxes[-1][row] = _box_of_mask(rows[row].segmentation, where)
        done += len(rows)
    all_masks = None
    if any(piece is not None for piece in masks):
        filled = zip(masks, scores, strict=True)
        all_masks = np.concatenate(
            [np.full(len(s), b"", object) if m is None else m for m, s in filled]
        )
    image, category, name = [
        Coded(np.concatenate(coded[field]), coders[field].values) for field in coders
    ]
    return Table(image, category, name, np.concatenate(boxes), np.concatenate(scores), all_masks)


def _box_of_mask(segmentation: msgspec.Raw, where: str) -> Any:
    from pycocotools.mask import toBbox

    code = msgspec.json.decode(segmentation) if segmentation else None
    if not (isinstance(code, dict) and isinstance(code.get("counts"), str) and "size" in code):
        raise DetbenchError(f"{where}: has no bbox, nor a run-length mask to take one from")
    return toBbox(code)
