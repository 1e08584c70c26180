"""Load predictions from any supported source, and decide what their numbers mean.

`read_as.py` explains an `Interpretation`. The likeliest one is used. The others are attached to the
result, so that `metrics/misreading.py` can refuse the source if another one scores far better.
"""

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
from detbench.data.predictions.coco_results import parse_results
from detbench.data.predictions.raw_table import RawTable, Resolver
from detbench.data.predictions.read_as import (
    WORDS,
    Interpretation,
    describe,
    fitting_numberings,
    parse_words,
    ultralytics_numbering,
    yolo_numbering,
)
from detbench.data.records import garbage_collection_paused

# The formats, as the user is told of them.
COCO_RESULTS = "COCO results"
TEXT_FILES = "text files"
TABLE = "a table"


def load_predictions(
    source: Any, dataset: Dataset, *, read_as: str | Sequence[str] = (), subset: bool = False
) -> Predictions:
    """Read predictions for a dataset.

    Args:
        source: A COCO results file or list, a whole COCO file with scores, a folder of text files,
            a DataFrame, or a CSV or Parquet file.
        dataset: The images and classes that the predictions refer to.
        read_as: Words that say what the numbers mean, such as `from-1` or `corners,fractions`.
        subset: Leave out the predictions on images that the dataset lacks, in place of an error.

    Example:
        >>> detbench.load_predictions("found.json", detbench.load_dataset("labels.json"))
    """
    words = read_as.split(",") if isinstance(read_as, str) else read_as
    asked = parse_words(word.strip().lower() for word in words if word.strip())
    with garbage_collection_paused():
        name, source_format, tables = _parse(source, dataset, asked)
    resolvers = {word: Resolver(table, dataset, name, subset) for word, table in tables.items()}
    row_format, resolver = next(iter(resolvers.items()))
    used = _likeliest_interpretation(resolver, dataset, asked, name, source_format)
    if row_format:
        used["rows"] = row_format
    return replace(
        resolver.predictions(used),
        reading=f"{source_format}, with {describe(used)}",
        other_interpretations=partial(
            _other_interpretations, resolvers, dataset, used, asked, name
        ),
    )


def _parse(
    source: Any, dataset: Dataset, asked: Interpretation
) -> tuple[object, str, dict[str, RawTable]]:
    """Return the source's name for messages, its format, and its tables.

    Text files have a table for each row format that they may have, the likeliest first. Any other
    source has one table, under the key "".
    """
    if isinstance(source, list):
        content = msgspec.json.encode(source, enc_hook=lambda value: value.tolist())
        return "results", COCO_RESULTS, {"": parse_results(content, Path("results"))}
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        refuse_archive(source)
        if source.is_dir():
            from detbench.data.predictions.text_files import read_text_files

            return source, TEXT_FILES, read_text_files(source, dataset, asked.get("rows"))
        if source.suffix.lower() not in (".csv", ".tsv", ".parquet"):
            table = parse_results(read_bytes(source, MAX_JSON_BYTES), source)
            return source, COCO_RESULTS, {"": table}
    from detbench.data.predictions.data_frames import frame_table, sheet_of  # imports pandas

    sheet = sheet_of(source)
    return sheet.source, TABLE, {"": frame_table(sheet)}


def _likeliest_interpretation(
    resolver: Resolver, dataset: Dataset, asked: Interpretation, name: object, source_format: str
) -> Interpretation:
    """Complete the user's words with the likeliest layout, unit and class numbering."""
    table = resolver.table
    is_small = len(table.boxes) and max(table.boxes.max(), -table.boxes.min()) <= FRACTION_LIMIT
    # If the labels are just as small, then both sides are already in the same unit.
    in_fractions = is_small and (
        source_format == TEXT_FILES or dataset.objects.xywh.max(initial=0) > FRACTION_LIMIT
    )
    likeliest = {"layout": table.layout, "unit": "fractions" if in_fractions else "pixels"} | asked
    likeliest.pop("rows", None)
    if all(resolver.names) or not len(table.scores):
        likeliest.pop("classes", None)  # no row depends on its class number
    elif "classes" not in asked:
        likeliest["classes"] = "ids"
        if source_format == TEXT_FILES:
            likeliest["classes"] = yolo_numbering(dataset, name)
        elif source_format == COCO_RESULTS and table.file_name and 0 not in resolver.numbers:
            likeliest["classes"] = ultralytics_numbering(resolver.numbers, dataset, name)
    return likeliest


def _other_interpretations(
    resolvers: Mapping[str, Resolver],
    dataset: Dataset,
    used: Interpretation,
    asked: Interpretation,
    name: object,
    sample: Dataset,
) -> Iterator[tuple[str, Predictions]]:
    """Yield the predictions on a sample of the images under every other interpretation.

    Each comes with a message that tells the user how to ask for it. Only the aspects that the user
    left open are varied, and the interpretations that differ least from `used` come first.
    """
    choices = {
        aspect: [word] if aspect in asked else list(WORDS[aspect]) for aspect, word in used.items()
    }
    choices["rows"] = list(resolvers)
    if "classes" in used and "classes" not in asked:
        fitting = fitting_numberings(next(iter(resolvers.values())).numbers, dataset)
        # Of the numberings that give the same labels, keep one. Being last, the used one wins.
        numberings = sorted(fitting, key=lambda word: word == used["classes"])
        choices["classes"] = list({fitting[word].tobytes(): word for word in numberings}.values())
    images = find_ids(sample.image_ids, dataset.image_ids)
    rows = {word: np.flatnonzero(np.isin(each.image, images)) for word, each in resolvers.items()}

    def changes(other: Interpretation) -> Interpretation:
        return {aspect: word for aspect, word in other.items() if word != used.get(aspect, "")}

    others = [dict(zip(choices, words, strict=True)) for words in product(*choices.values())]
    for other in sorted(filter(changes, others), key=lambda other: len(changes(other))):
        changed = changes(other)
        new_words = ",".join([*asked.values(), *changed.values()])
        old_words = ",".join([*asked.values(), *(used[aspect] for aspect in changed)])
        message = (
            f"{name}: it seems to have {describe(changed)}. Give --read-as {new_words} to "
            f"read it so, or --read-as {old_words} to score it as it stands."
        )
        with suppress(DetbenchError):  # such as corners that make a negative width
            yield message, resolvers[other["rows"]].predictions(other, rows[other["rows"]])
