"""Run a detector over images and videos, as `detbench predict` does.

The output is one COCO JSON file with all the boxes, and a copy of each image or video with its
boxes drawn. Both are written as the work goes on, so that a long video does not fill the memory.
"""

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
from detbench.core.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, read_image
from detbench.data.image_files import list_files
from detbench.ship.drawing import draw_boxes

PREDICTIONS_FILE = "predictions.json"
PASSED_OVER_FILE = "passed-over.log"
# Media that detbench cannot decode. Skipping such a file is a failure, unlike skipping a text file.
UNDECODABLE_SUFFIXES = (*UNSUPPORTED_IMAGE_SUFFIXES, ".braw", ".r3d", ".insv", ".mjpeg", ".mjpg")
MAX_NAMES_SHOWN = 6  # Set by judgement: the log names this many skipped files for each suffix.
MAX_SUFFIXES_SHOWN = 6  # Set by judgement: further unknown suffixes share one line of the log.
MAX_STEM_BYTES = 240  # file systems allow 255, and a copy's name gains a number and a suffix
Detect = Callable[[Pixels], Detections]


@dataclass
class Predicted:
    """The outcome of `predict`.

    Example:
        >>> detbench.predict("shipped", "street.mp4", out="annotated").path
    """

    path: Path
    """The COCO JSON file that holds the boxes."""
    images: int = 0
    """The number of images and frames."""
    boxes: int = 0
    failures: list[str] = field(default_factory=list)
    """Each image or video that could not be read in full, and why."""
    passed_over: list[Path] = field(default_factory=list)
    """The files in the folders that were not opened, because of their suffix."""


class Sources(NamedTuple):
    """The input files that `find_sources` found."""

    files: dict[str, Path]
    """The images and videos, each under a unique name that the output uses."""
    passed_over: list[Path]
    """The files in the folders whose suffix is not that of a readable image or video."""


class _UnreadableImage(DetbenchError):
    """An input image cannot be decoded. Unlike a detector's error, this does not end the work."""


def find_sources(places: Sequence[Path]) -> Sources:
    """List the given files, and the images and videos anywhere below the given folders.

    A file is named by its path within its folder. If that name is taken, it gets the prefix
    `again/`.
    """
    sources = Sources({}, [])
    for place in places:
        if not place.exists():
            raise DetbenchError(f"{place}: no such file or folder")
        is_folder = place.is_dir()
        files = list_files(place, suffixes=("",)) if is_folder else [place]  # "" matches any name
        for file in map(Path, files):
            if is_folder and file.suffix.lower() not in IMAGE_SUFFIXES + video.SUFFIXES:
                sources.passed_over.append(file)
                continue
            name = file.relative_to(place).as_posix() if is_folder else file.name
            while name in sources.files:
                name = f"again/{name}"
            sources.files[name] = file
    if not sources.files:
        others = f", only {some_of(sources.passed_over)}" if sources.passed_over else ""
        raise DetbenchError(f"{places[0]}: holds no images or videos that can be read{others}")
    if any(map(_is_video, sources.files)):
        video.require_pyav()
    return sources


def _is_video(name: str) -> bool:
    return name.lower().endswith(video.SUFFIXES)


def readable_images(sources: Sources) -> Iterator[Pixels]:
    """Yield each image and video frame, skipping any that cannot be read.

    `predict` uses these to see the range of a detector's scores. Unreadable files are left for
    `predict_files` to report.
    """
    for name, file in sources.files.items():
        with suppress(DetbenchError):
            if _is_video(name):
                with video.open_video(file) as frames:
                    yield from (frame.pixels for frame in frames)
            else:
                yield read_image(file)


def copy_paths(names: Iterable[str]) -> dict[str, Path]:
    """Return the relative output path of each source's annotated copy, by the source's name.

    The paths are distinct even on a file system that ignores case or Unicode normalisation.
    """
    wanted = {}
    for name in names:
        suffixes = (".mp4",) if _is_video(name) else (".jpg", ".jpeg")
        wanted[name] = name if name.lower().endswith(suffixes) else name + suffixes[0]
    taken = {PREDICTIONS_FILE, PASSED_OVER_FILE}
    folders = {Path(): Path()}

    def claim(path: Path) -> Path:
        """Reserve a path, adding `-2`, `-3` and so on to any part of it that is taken."""
        if path.parent not in folders:
            folders[path.parent] = claim(path.parent)
        stem = os.fsdecode(os.fsencode(path.stem)[:MAX_STEM_BYTES])
        for number in count(1):
            numbered = stem if number == 1 else f"{stem}-{number}"
            free = folders[path.parent] / (numbered + path.suffix)
            key = unicodedata.normalize("NFC", str(free)).casefold()
            if key not in taken:
                break
        taken.add(key)
        return free

    # A source whose name needs no new suffix has the first claim to that name.
    order = sorted(wanted, key=lambda name: wanted[name] != name)
    return {name: claim(Path(wanted[name])) for name in order}


def predict_files(
    detect: Detect,
    class_names: Sequence[str],
    sources: Sources,
    out: Path,
    show_progress: Callable[[float, str], None],
    log: Callable[[str], None],
) -> Predicted:
    """Run `detect` on every source, and write the COCO file and annotated copies into `out`.

    A file that cannot be read is logged and listed in the result's `failures`, and the rest are
    still processed. `show_progress` gets the share that is done and the current file's name.
    """
    outcome = Predicted(out / PREDICTIONS_FILE, passed_over=sources.passed_over)
    _report_passed_over(outcome, log)
    copies = copy_paths(sources.files)
    with _coco_file(outcome, class_names) as add_image:
        for done, (name, file) in enumerate(sources.files.items()):
            try:
                for share in _predict_file(
                    detect, class_names, name, file, out / copies[name], add_image
                ):
                    # A share of 1 means finished, so it is held back until the very end.
                    show_progress(min((done + share) / len(copies), 0.999), name)
            except (_UnreadableImage, video.UnreadableVideo) as error:
                outcome.failures.append(str(error))
                log(str(error))
    show_progress(1, "done")
    return outcome


def _report_passed_over(outcome: Predicted, log: Callable[[str], None]) -> None:
    """Log a line for each suffix that was skipped, and count undecodable media as failures.

    If those lines leave out any names, the whole list is written to a file.
    """
    by_suffix = defaultdict(list)
    for file in outcome.passed_over:
        by_suffix[file.suffix.lower()].append(file)
    unknown_suffixes = [suffix for suffix in by_suffix if suffix not in UNDECODABLE_SUFFIXES]
    # Numbered files, such as log.1 and log.2, would otherwise take a line each.
    unknown_suffixes.sort(key=lambda suffix: -len(by_suffix[suffix]))
    for suffix in unknown_suffixes[MAX_SUFFIXES_SHOWN:]:
        by_suffix["other"] += by_suffix.pop(suffix)
    for suffix, files in by_suffix.items():
        cause = "not a known kind of image or video"
        if suffix in UNDECODABLE_SUFFIXES:
            cause = f"convert {suffix} to JPEG or MP4 first"
            outcome.failures += [f"{file}: {cause}" for file in files]
        amount = counted(len(files), f"{suffix} file".strip())
        log(f"Passed over {amount} ({cause}): {some_of(files, MAX_NAMES_SHOWN)}")
    if any(len(files) > MAX_NAMES_SHOWN for files in by_suffix.values()):
        listing = outcome.path.with_name(PASSED_OVER_FILE)
        write_file(listing, b"".join(os.fsencode(file) + b"\n" for file in outcome.passed_over))
        log(f"{listing} names them all.")


def _predict_file(
    detect: Detect,
    class_names: Sequence[str],
    name: str,
    file: Path,
    copy_path: Path,
    add_image: Callable[..., None],
) -> Iterator[float]:
    """Detect objects in one image or video, record them, and write the annotated copy.

    After each frame, yield the share of the file that is done.
    """
    if not _is_video(name):
        try:
            image = read_image(file)
        except DetbenchError as error:
            raise _UnreadableImage(error) from None
        detections = detect(image)
        add_image({"file_name": name}, image, detections)
        # Pillow does not notice a short write to a file, and would leave half a JPEG.
        encoded = io.BytesIO()
        draw_boxes(image, detections, class_names).save(encoded, "JPEG", quality=90)
        # `write_file` creates the folder. `durable=False` does not wait for the disk.
        write_file(copy_path, encoded.getvalue(), durable=False)
        yield 1
        return
    copy_path.parent.mkdir(parents=True, exist_ok=True)
    with video.open_video(file) as frames, closing(video.Writer(copy_path, frames)) as writer:
        for frame in frames:
            entry = {
                "file_name": f"{name}#{frame.number}",
                "video": name,
                "frame": frame.number,
                "seconds": frame.seconds,
            }
            detections = detect(frame.pixels)
            add_image(entry, frame.pixels, detections)
            writer.write(draw_boxes(frame.pixels, detections, class_names), frame)
            yield frame.share


@contextmanager
def _coco_file(outcome: Predicted, class_names: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that adds an image and its boxes, and write the COCO file on exit.

    The function also updates the counts in `outcome`. After an error or an interruption, the file
    is still valid and holds every image that was added in full.
    """
    # An empty name marks an unused label. Labels that share a name become one category.
    distinct_names = dict.fromkeys(filter(None, class_names))
    category_ids = {name: number for number, name in enumerate(distinct_names, 1)}
    complete_bytes = [0, 0]  # the bytes in the two temporary files after the last complete image

    def encode_item(written_count: int, record: dict[str, Any]) -> bytes:
        """Encode the next item of a JSON list with its id, after a comma if it is not the first."""
        separator = b",\n" if written_count else b"\n"
        return separator + msgspec.json.encode({"id": written_count + 1, **record})

    def add_image(entry: dict[str, Any], image: Pixels, detections: Detections) -> None:
        """Append an image's entry, and an annotation with an xywh box for each detection."""
        entry = {key: _as_text(value) for key, value in entry.items()}
        entry |= {"width": image.shape[1], "height": image.shape[0]}
        boxes = xyxy_to_xywh(detections.xyxy.astype(float)).round(2).tolist()
        # The temporary files have no name, so a full disk is reported with the COCO file's path.
        with naming(outcome.path):
            images.write(encode_item(outcome.images, entry))
            outcome.images += 1
            for box, score, label in zip(
                boxes, detections.scores.tolist(), detections.labels, strict=True
            ):
                annotation = {
                    "image_id": outcome.images,
                    "category_id": category_ids[class_names[label]],
                    "bbox": box,
                    "score": round(score, 5),
                }
                annotations.write(encode_item(outcome.boxes, annotation))
                outcome.boxes += 1
        complete_bytes[:] = images.tell(), annotations.tell()

    # Both lists grow at once, so they wait on disk until they can be joined.
    images = tempfile.TemporaryFile(dir=outcome.path.parent)  # noqa: SIM115
    annotations = tempfile.TemporaryFile(dir=outcome.path.parent)  # noqa: SIM115
    try:
        yield add_image
    finally:
        categories = [{"id": number, "name": name} for name, number in category_ids.items()]
        parts = zip((b"images", b"annotations"), (images, annotations), complete_bytes, strict=True)
        with replacing(outcome.path) as scratch, images, annotations, open(scratch, "wb") as joined:
            joined.write(b'{"categories": ' + msgspec.json.encode(categories))
            for key, part, size in parts:
                joined.write(b',\n"%b": [' % key)
                part.truncate(size)
                part.seek(0)
                shutil.copyfileobj(part, joined)
                joined.write(b"]")
            joined.write(b"}\n")


def _as_text(value: object) -> object:
    """Replace the bytes of a file name that are not valid UTF-8. Other values are unchanged."""
    return os.fsencode(value).decode(errors="replace") if isinstance(value, str) else value
