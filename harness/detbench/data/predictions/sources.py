"""Tell which kind of predictions a source holds, and how to read its numbers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_JSON_BYTES, read_bytes
from detbench.data.archives import refuse_archive
from detbench.data.formats.yolo import FRACTION_LIMIT
from detbench.data.ids import find_ids
from detbench.data.predictions import readings
from detbench.data.predictions.coco_results import parse_results
from detbench.data.predictions.raw_table import Lookup, Table
from detbench.data.predictions.readings import WORDS, Reading
from detbench.data.records import collection_paused

TEXT_FILES = "text files"


def load_predictions(
    source: Any, dataset: Dataset, *, read_as: str | Sequence[str] = (), subset: bool = False
) -> Predictions:
    """Read predictions for a dataset.

    Args:
        source: A COCO results file or list, a whole COCO file with scores, a folder of text files,
            a DataFrame, or a CSV or Parquet file of one.
        dataset: Gives the images and classes that they refer to.
        read_as: Words that settle what the numbers mean, such as `from-1` or `corners,fractions`.
        subset: Leave out the predictions on images that the dataset lacks, in place of an error.

    Example:
        >>> detbench.load_predictions("found.json", detbench.load_dataset("data.yaml"))
    """
    words = read_as.split(",") if isinstance(read_as, str) else read_as
    asked = readings.parse_reading(word.strip().lower() for word in words if word.strip())
    with collection_paused():
        name, kind, tables = _tables(source, dataset, asked)
    lookups = {word: Lookup(table, dataset, name, subset) for word, table in tables.items()}
    rows, lookup = next(iter(lookups.items()))
    reading = _likeliest(lookup, dataset, asked, name, kind) | ({"rows": rows} if rows else {})
    return replace(
        lookup.predictions(reading),
        reading=f"{kind}, with {readings.in_words(reading)}",
        other_readings=partial(_other_readings, lookups, dataset, reading, asked, name),
    )


def _tables(source: Any, dataset: Dataset, asked: Reading) -> tuple[object, str, dict[str, Table]]:
    """A name for messages, the format, and its table under each meaning that a row may have."""
    if isinstance(source, list):
        content = msgspec.json.encode(source, enc_hook=lambda value: value.tolist())
        return "results", "COCO results", {"": parse_results(content, Path("results"))}
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        refuse_archive(source)
        if source.is_dir():
            from detbench.data.predictions.text_files import read_text_files

            return source, TEXT_FILES, read_text_files(source, dataset, asked.get("rows"))
        if source.suffix.lower() not in (".csv", ".tsv", ".parquet"):
            table = parse_results(read_bytes(source, MAX_JSON_BYTES), source)
            return source, "COCO results", {"": table}
    from detbench.data.predictions.frames import frame_table, sheet_of

    sheet = sheet_of(source)
    return sheet.source, "a table", {"": frame_table(sheet)}


def _likeliest(
    lookup: Lookup, dataset: Dataset, asked: Reading, name: object, kind: str
) -> Reading:
    table, truth = lookup.table, dataset.objects.xywh
    are_small = len(table.boxes) and table.boxes.min() >= -FRACTION_LIMIT
    are_small = are_small and table.boxes.max() <= FRACTION_LIMIT
    is_fraction = are_small and (kind == TEXT_FILES or truth.max(initial=0) > FRACTION_LIMIT)
    reading = {"layout": table.layout, "unit": "fractions" if is_fraction else "pixels"} | asked
    reading.pop("rows", None)
    if all(lookup.names) or not len(table.scores):
        reading.pop("classes", None)
    elif "classes" in asked:
        pass
    elif kind == TEXT_FILES:
        reading["classes"] = readings.position_numbering(dataset, name)
    elif kind == "COCO results" and table.file_name and 0 not in lookup.numbers:
        reading["classes"] = readings.ultralytics_numbering(lookup.numbers, dataset, name)
    else:
        reading["classes"] = "ids"
    return reading


def _other_readings(
    lookups: Mapping[str, Lookup],
    dataset: Dataset,
    used: Reading,
    asked: Reading,
    name: object,
    sample: Dataset,
) -> Iterator[tuple[str, Predictions]]:
    """Every reading that the user has left open and the numbers allow, the nearest first."""
    choices = {axis: [used[axis]] if axis in asked else list(WORDS[axis]) for axis in used}
    choices["rows"] = list(lookups)
    if "classes" in used and "classes" not in asked:
        numbers = next(iter(lookups.values())).numbers
        fitting = readings.fitting_numberings(numbers, dataset)
        order = sorted(fitting, key=lambda word: word == used["classes"])
        choices["classes"] = list({fitting[word].tobytes(): word for word in order}.values())
    images = find_ids(sample.image_ids, dataset.image_ids)
    rows = {word: np.flatnonzero(np.isin(lookup.image, images)) for word, lookup in lookups.items()}
    others = [dict(zip(choices, words, strict=True)) for words in product(*choices.values())]

    def changes(reading: Reading) -> Reading:
        return {axis: word for axis, word in reading.items() if word != used.get(axis, "")}

    for other in sorted(filter(changes, others), key=lambda reading: len(changes(reading))):
        changed = changes(other)
        words, same = (
            ",".join([*asked.values(), *map(r.__getitem__, changed)]) for r in (other, used)
        )
        text = (
            f"{name}: it seems to have {readings.in_words(changed)}. Give --read-as {words} to "
            f"read it so, or --read-as {same} to score it as it stands."
        )
        with suppress(DetbenchError):  # such as corners that make a negative width
            yield text, lookups[other["rows"]].predictions(other, rows[other["rows"]])
