"""Predictions from files and data frames, tied to a dataset."""

import os
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.dataset import LEFT_OUT, Dataset, Predictions
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.files import MAX_JSON_BYTES, read_bytes
from detbench.datasets import records
from detbench.datasets.classes import match_classes, require_common_class
from detbench.datasets.ids import UNKNOWN, find_ids, find_photos
from detbench.datasets.records import NO_MASK, Box, Codes, RawId, whole_id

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


class Coded(NamedTuple):
    """A column as its distinct values, and each row's position among them."""

    codes: Ints
    values: Sequence[Any]


class Table(NamedTuple):
    """Predictions as they were written, before any id is looked up."""

    image_id: Coded
    category_id: Coded
    category_name: Coded
    xywh: Floats
    scores: Floats
    masks: Any = None


def load_predictions(source: Any, dataset: Dataset) -> Predictions:
    """Read predictions for a dataset.

    `source` is a COCO results file or list, a folder of YOLO txt files with scores, a DataFrame, or
    a CSV or Parquet file of one.
    """
    if isinstance(source, list):
        content = msgspec.json.encode(source, enc_hook=lambda value: value.tolist())
        return tie(_parse_results(content, Path("results")), dataset, "results")
    if not isinstance(source, str | os.PathLike):
        from detbench.datasets.frames import frame_table

        return tie(frame_table(source, "DataFrame"), dataset, "DataFrame")
    path = Path(source).expanduser()
    if path.is_dir():
        from detbench.datasets.yolo_predictions import read_yolo_predictions

        return read_yolo_predictions(path, dataset)
    if path.suffix.lower() in (".csv", ".parquet"):
        from detbench.datasets.frames import frame_table, read_frame

        return tie(frame_table(read_frame(path), path), dataset, path)
    return tie(_parse_results(read_bytes(path, MAX_JSON_BYTES), path), dataset, path)


def _parse_results(content: bytes, path: Path) -> Table:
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
    photo, category, name = [
        Coded(np.concatenate(coded[field]), coders[field].values) for field in coders
    ]
    return Table(photo, category, name, np.concatenate(boxes), np.concatenate(scores), all_masks)


def _box_of_mask(segmentation: msgspec.Raw, where: str) -> Any:
    from pycocotools.mask import toBbox

    code = msgspec.json.decode(segmentation) if segmentation else None
    if not (isinstance(code, dict) and isinstance(code.get("counts"), str) and "size" in code):
        raise DetbenchError(f"{where}: has no bbox, nor a run-length mask to take one from")
    return toBbox(code)


def tie(table: Table, dataset: Dataset, source: object) -> Predictions:
    """Check a table, and look up its photos and classes in the dataset."""
    wanted = [whole_id(each, source) for each in table.image_id.values]

    def refuse(row: int, cause: str) -> DetbenchError:
        where = f"prediction {row + 1} (image_id {wanted[table.image_id.codes[row]]!r})"
        return DetbenchError(f"{source}: {where}: {cause}")

    if bad := records.first_bad_box(table.xywh):
        raise refuse(*bad)
    if not np.isfinite(table.scores).all():
        raise refuse(int(np.argmin(np.isfinite(table.scores))), "the score is NaN or infinite")
    photos = find_photos(wanted, dataset.image_ids, dataset.files, source)
    image = photos[table.image_id.codes]
    if UNKNOWN in photos:
        split = f" ({dataset.split})" if dataset.split else ""
        raise refuse(
            int(np.argmax(image == UNKNOWN)),
            f"no single photo of {dataset.name}{split} has this id or file name. "
            f"Its ids are {some_of(dataset.image_ids, 3)}.",
        )
    label, notes = _labels(table, dataset, source)
    if UNKNOWN in label:
        row = int(np.argmax(label == UNKNOWN))
        raise refuse(row, _unknown_category(table.category_id, row, label, dataset))
    found = Predictions(
        image=image,
        label=label,
        xywh=table.xywh,
        scores=table.scores,
        masks=table.masks,
        dataset=dataset,
        notes=notes,
    )
    return found.renumbered()


def _labels(table: Table, dataset: Dataset, source: object) -> tuple[Ints, tuple[str, ...]]:
    """By name where there is one, since a name means the same everywhere; otherwise by id."""
    numbered = [category for category in dataset.categories if category.id is not None]
    ids = ["" if each is None else whole_id(each, source) for each in table.category_id.values]
    positions = find_ids(ids, [category.id for category in numbered if category.id is not None])
    by_id = [UNKNOWN if at == UNKNOWN else numbered[at].label for at in positions]
    label = np.array(by_id, np.int32)[table.category_id.codes]
    names = ["" if name is None else str(name) for name in table.category_name.values]
    if not any(names):
        return label, ()

    by_name = match_classes(names, dataset)
    listed = {category.name for category in dataset.categories}
    strays = [name for name, at in zip(names, by_name, strict=True) if name and at == LEFT_OUT]
    strays = [name for name in strays if name not in listed]
    if len(strays) == len(names):
        require_common_class(names, dataset, str(source))
    codes = table.category_name.codes
    label = np.where(np.array([bool(name) for name in names])[codes], by_name[codes], label)
    if not strays:
        return label, ()
    unpredicted = [name for at, name in enumerate(dataset.class_names) if at not in by_name]
    hint = next(filter(None, (suggestion(name, unpredicted) for name in strays[:100])), "")
    return label, (f"Not classes of {dataset.name}, so not scored: {some_of(strays)}.{hint}",)


def _unknown_category(ids: Coded, row: int, label: Ints, dataset: Dataset) -> str:
    if ids.values[ids.codes[row]] is None:
        return "has neither category_id nor category_name"
    unknown = [ids.values[code] for code in np.unique(ids.codes[label == UNKNOWN])]
    known = [category.id for category in dataset.categories if category.id is not None]
    if not known:
        return f"{dataset.name} has no class numbers; write category_name in place of category_id"
    return (
        f"category_id {ids.values[ids.codes[row]]!r} is not in {dataset.name}, whose ids are "
        f"{some_of(known)}. Unknown ids: {some_of(unknown, 12)}. If these are a model's class "
        "positions (0 to 79 for COCO), convert them or write category_name."
    )
