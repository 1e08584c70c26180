"""Run a detector over images and videos, and write its boxes and drawn copies as it goes."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec

from detbench.core.arrays import Pixels
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.core.files import replacing
from detbench.core.images import IMAGE_SUFFIXES, read_image
from detbench.datasets.image_files import list_files
from detbench.shipping import video
from detbench.shipping.drawing import drawn

RESULTS = "predictions.json"
Find = Callable[[Pixels], Detections]


@dataclass
class Predicted:
    """The outcome of `predict`.

    Example:
        >>> detbench.predict("shipped", "street.mp4", out="seen").path
    """

    path: Path
    """Of the COCO file."""
    images: int = 0
    """Frames count too."""
    boxes: int = 0
    failures: list[str] = field(default_factory=list)
    """What could not be read, and why."""


def named_files(sources: Sequence[Path]) -> dict[str, Path]:
    """Every file, by a name that no other has and that its drawn copy takes."""
    named: dict[str, Path] = {}
    for source in sources:
        if not source.exists():
            raise DetbenchError(f"{source}: no such file or folder")
        files = [source]
        if source.is_dir():
            files = list(map(Path, list_files(source, IMAGE_SUFFIXES + video.SUFFIXES)))
        for file in files:
            name = file.relative_to(source).as_posix() if source.is_dir() else file.name
            while name in named:
                name = f"again/{name}"
            named[name] = file
    if not named:
        raise DetbenchError(f"{sources[0]}: holds no images or videos")
    if any(name.lower().endswith(video.SUFFIXES) for name in named):
        video.require_pyav()
    return named


def predict_files(
    find: Find,
    class_names: Sequence[str],
    files: dict[str, Path],
    out: Path,
    show_progress: Callable[[float, str], None],
    log: Callable[[str], None],
) -> Predicted:
    outcome = Predicted(out / RESULTS)
    with _coco_file(outcome, class_names) as add:
        for done, (name, file) in enumerate(files.items()):
            try:
                for share in _predict_file(find, class_names, name, file, out, add):
                    show_progress(min((done + share) / len(files), 0.999), name)
            except _Unreadable as error:
                outcome.failures.append(str(error))
                log(f"Passed over {error}")
    show_progress(1, "done")
    return outcome


class _Unreadable(DetbenchError):
    pass


def _predict_file(
    find: Find, names: Sequence[str], name: str, file: Path, out: Path, add: Callable[..., None]
) -> Iterator[float]:
    """Yields the share of the file that is done."""
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    if not name.lower().endswith(video.SUFFIXES):
        try:
            image = read_image(file)
        except DetbenchError as error:
            raise _Unreadable(error) from None
        add({"file_name": name}, image, found := find(image))
        copy = name if name.lower().endswith((".jpg", ".jpeg")) else f"{name}.jpg"
        drawn(image, found, names).save(out / copy, "JPEG", quality=90)
        yield 1
        return
    copy = name if name.lower().endswith(".mp4") else f"{name}.mp4"
    with video.redrawn(file, out / copy, _Unreadable) as frames:
        for frame in frames:
            entry = {"video": name, "frame": frame.number, "seconds": frame.seconds}
            found = find(frame.pixels)
            add({"file_name": f"{name}#{frame.number}", **entry}, frame.pixels, found)
            frames.write(drawn(frame.pixels, found, names))
            yield frame.share


@contextmanager
def _coco_file(outcome: Predicted, class_names: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yields a function that adds an image. What was added is kept even after Ctrl-C."""
    ids = {name: number for number, name in enumerate(dict.fromkeys(filter(None, class_names)), 1)}

    def put(file: IO[bytes], count: int, record: dict[str, Any]) -> None:
        file.write((b",\n" if count else b"\n") + msgspec.json.encode({"id": count + 1, **record}))

    def add(entry: dict[str, Any], image: Pixels, found: Detections) -> None:
        entry = {key: _as_text(value) for key, value in entry.items()}
        put(images, outcome.images, entry | {"width": image.shape[1], "height": image.shape[0]})
        outcome.images += 1
        boxes = xyxy_to_xywh(found.xyxy.astype(float)).round(2).tolist()
        for box, score, label in zip(boxes, found.scores.tolist(), found.labels, strict=True):
            row = {"image_id": outcome.images, "category_id": ids[class_names[label]]}
            put(annotations, outcome.boxes, row | {"bbox": box, "score": round(score, 5)})
            outcome.boxes += 1

    folder = outcome.path.parent
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryFile(dir=folder) as images,
        tempfile.TemporaryFile(dir=folder) as annotations,
    ):
        try:
            yield add
        finally:
            categories = [{"id": number, "name": name} for name, number in ids.items()]
            with replacing(outcome.path) as scratch, open(scratch, "wb") as whole:
                whole.write(b'{"categories": ' + msgspec.json.encode(categories))
                for key, part in (b"images", images), (b"annotations", annotations):
                    whole.write(b',\n"%b": [' % key)
                    part.seek(0)
                    shutil.copyfileobj(part, whole)
                    whole.write(b"]")
                whole.write(b"}\n")


def _as_text(value: object) -> object:
    """A file's name may hold bytes that are no text."""
    return os.fsencode(value).decode(errors="replace") if isinstance(value, str) else value
