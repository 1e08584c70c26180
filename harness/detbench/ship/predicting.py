"""Run a detector over images and videos, and write its boxes and drawn copies as it goes."""

import io
import os
import shutil
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from detbench.core import video
from detbench.core.arrays import Pixels
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import naming, replacing, write_file
from detbench.core.images import IMAGE_SUFFIXES, read_image
from detbench.data.image_files import list_files
from detbench.ship.drawing import drawn

RESULTS = "predictions.json"
PASSED_OVER = "passed-over.log"
# Pictures and footage that detbench cannot decode. Leaving one out is a failure, unlike a label.
UNSUPPORTED_MEDIA = tuple(
    """.heic .heif .hif .jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .pfm .exr .dcm .braw .r3d .insv
    .mjpeg .mjpg""".split()
)
MAX_NAMES_SHOWN = 6  # chosen, for each suffix
MAX_STEM_BYTES = 240  # file systems allow 255, and a copy's name gains a number and a suffix
Find = Callable[[Pixels], Detections]


@dataclass
class Predicted:
    """The outcome of `predict`.

    Example:
        >>> detbench.predict("shipped", "street.mp4", out="seen").path
    """

    path: Path
    """The COCO file."""
    images: int = 0
    """The number of images and frames."""
    boxes: int = 0
    failures: list[str] = field(default_factory=list)
    """Each image or video that could not be read in full, and why."""
    passed_over: list[Path] = field(default_factory=list)
    """The files in the folders that were not opened, because of their suffix."""


class Sources(NamedTuple):
    files: dict[str, Path]
    """The images and videos, each by a name that no other has."""
    passed_over: list[Path]


class _UnreadableImage(DetbenchError):
    pass


def find_sources(places: Sequence[Path]) -> Sources:
    """List the files that were named, and those in the folders that were named."""
    found = Sources({}, [])
    for place in places:
        if not place.exists():
            raise DetbenchError(f"{place}: no such file or folder")
        is_folder = place.is_dir()
        for file in map(Path, list_files(place, suffixes=("",))) if is_folder else [place]:
            if is_folder and file.suffix.lower() not in IMAGE_SUFFIXES + video.SUFFIXES:
                found.passed_over.append(file)
                continue
            name = file.relative_to(place).as_posix() if is_folder else file.name
            while name in found.files:
                name = f"again/{name}"
            found.files[name] = file
    if not found.files:
        others = f", only {some_of(found.passed_over)}" if found.passed_over else ""
        raise DetbenchError(f"{places[0]}: holds no images or videos that can be read{others}")
    if any(map(_is_video, found.files)):
        video.require_pyav()
    return found


def _is_video(name: str) -> bool:
    return name.lower().endswith(video.SUFFIXES)


def readable_images(sources: Sources) -> Iterator[Pixels]:
    """Yield each image and frame, and leave out those that cannot be read."""
    for name, file in sources.files.items():
        with suppress(DetbenchError):
            if _is_video(name):
                with video.reading(file) as frames:
                    yield from (frame.pixels for frame in frames)
            else:
                yield read_image(file)


def copy_paths(names: Iterable[str]) -> dict[str, Path]:
    """Give each source's drawn copy a path of its own, even where the file system ignores case."""
    wanted = {}
    for name in names:
        suffixes = (".mp4",) if _is_video(name) else (".jpg", ".jpeg")
        wanted[name] = name if name.lower().endswith(suffixes) else name + suffixes[0]
    taken = {RESULTS, PASSED_OVER}
    folders = {Path(): Path()}

    def claim(path: Path) -> Path:
        if path.parent not in folders:
            folders[path.parent] = claim(path.parent)
        stem = os.fsdecode(os.fsencode(path.stem)[:MAX_STEM_BYTES])
        for number in count(1):
            free = folders[path.parent] / f"{stem}{f'-{number}' * (number > 1)}{path.suffix}"
            if (key := unicodedata.normalize("NFC", str(free)).casefold()) not in taken:
                break
        taken.add(key)
        return free

    # A source whose name needs no new suffix has the first claim to that name.
    order = sorted(wanted, key=lambda name: wanted[name] != name)
    return {name: claim(Path(wanted[name])) for name in order}


def predict_files(
    find: Find,
    class_names: Sequence[str],
    sources: Sources,
    out: Path,
    show_progress: Callable[[float, str], None],
    log: Callable[[str], None],
) -> Predicted:
    """Write the COCO file and the drawn copies into `out`."""
    outcome = Predicted(out / RESULTS, passed_over=sources.passed_over)
    _report_passed_over(outcome, log)
    copies = copy_paths(sources.files)
    with _coco_file(outcome, class_names) as add:
        for done, (name, file) in enumerate(sources.files.items()):
            try:
                for share in _predict_file(find, class_names, name, file, out / copies[name], add):
                    show_progress(min((done + share) / len(copies), 0.999), name)
            except (_UnreadableImage, video.UnreadableVideo) as error:
                outcome.failures.append(str(error))
                log(str(error))
    show_progress(1, "done")
    return outcome


def _report_passed_over(outcome: Predicted, log: Callable[[str], None]) -> None:
    """Print a line for each suffix, and write the whole list to a file if that leaves names out."""
    by_kind = defaultdict(list)
    for file in outcome.passed_over:
        by_kind[file.suffix.lower()].append(file)
    rare = [suffix for suffix in by_kind if suffix not in UNSUPPORTED_MEDIA]
    # Numbered files, such as log.1 and log.2, would otherwise take a line each.
    for suffix in sorted(rare, key=lambda suffix: -len(by_kind[suffix]))[MAX_NAMES_SHOWN:]:
        by_kind["other"] += by_kind.pop(suffix)
    for suffix, files in by_kind.items():
        cause = "not a known kind of image or video"
        if suffix in UNSUPPORTED_MEDIA:
            cause = f"convert {suffix} to JPEG or MP4 first"
            outcome.failures += [f"{file}: {cause}" for file in files]
        amount = counted(len(files), f"{suffix} file".strip())
        log(f"Passed over {amount} ({cause}): {some_of(files, MAX_NAMES_SHOWN)}")
    if any(len(files) > MAX_NAMES_SHOWN for files in by_kind.values()):
        listing = outcome.path.with_name(PASSED_OVER)
        write_file(listing, b"".join(os.fsencode(file) + b"\n" for file in outcome.passed_over))
        log(f"{listing} names them all.")


def _predict_file(
    find: Find, names: Sequence[str], name: str, file: Path, copy: Path, add: Callable[..., None]
) -> Iterator[float]:
    """Yield the share of the file that is done."""
    if not _is_video(name):
        try:
            image = read_image(file)
        except DetbenchError as error:
            raise _UnreadableImage(error) from None
        add({"file_name": name}, image, found := find(image))
        # Pillow does not notice a short write to a file, and would leave half a JPEG.
        drawn(image, found, names).save(encoded := io.BytesIO(), "JPEG", quality=90)
        write_file(copy, encoded.getvalue(), durable=False)
        yield 1
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    with video.reading(file) as frames, closing(video.Writer(copy, frames)) as writer:
        for frame in frames:
            entry = {"video": name, "frame": frame.number, "seconds": frame.seconds}
            found = find(frame.pixels)
            add({"file_name": f"{name}#{frame.number}", **entry}, frame.pixels, found)
            writer.write(drawn(frame.pixels, found, names), frame)
            yield frame.share


@contextmanager
def _coco_file(outcome: Predicted, class_names: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that adds an image. Whole images are kept even after an interruption."""
    ids = {name: number for number, name in enumerate(dict.fromkeys(filter(None, class_names)), 1)}
    whole_sizes = [0, 0]

    def encoded(earlier: int, record: dict[str, Any]) -> bytes:
        return (b",\n" if earlier else b"\n") + msgspec.json.encode({"id": earlier + 1, **record})

    def add(entry: dict[str, Any], image: Pixels, found: Detections) -> None:
        entry = {key: _as_text(value) for key, value in entry.items()}
        entry |= {"width": image.shape[1], "height": image.shape[0]}
        boxes = xyxy_to_xywh(found.xyxy.astype(float)).round(2).tolist()
        with naming(outcome.path):
            images.write(encoded(outcome.images, entry))
            outcome.images += 1
            for box, score, label in zip(boxes, found.scores.tolist(), found.labels, strict=True):
                row = {"image_id": outcome.images, "category_id": ids[class_names[label]]}
                row_with_box = row | {"bbox": box, "score": round(score, 5)}
                annotations.write(encoded(outcome.boxes, row_with_box))
                outcome.boxes += 1
        whole_sizes[:] = images.tell(), annotations.tell()

    # Both lists grow at once, so they wait on disk until they can be joined.
    images = tempfile.TemporaryFile(dir=outcome.path.parent)  # noqa: SIM115
    annotations = tempfile.TemporaryFile(dir=outcome.path.parent)  # noqa: SIM115
    try:
        yield add
    finally:
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        parts = zip((b"images", b"annotations"), (images, annotations), whole_sizes, strict=True)
        with replacing(outcome.path) as scratch, images, annotations, open(scratch, "wb") as whole:
            whole.write(b'{"categories": ' + msgspec.json.encode(categories))
            for key, part, size in parts:
                whole.write(b',\n"%b": [' % key)
                part.truncate(size)
                part.seek(0)
                shutil.copyfileobj(part, whole)
                whole.write(b"]")
            whole.write(b"}\n")


def _as_text(value: object) -> object:
    """A file's name may hold bytes that are no text."""
    return os.fsencode(value).decode(errors="replace") if isinstance(value, str) else value
