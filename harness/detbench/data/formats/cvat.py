"""Read CVAT's own XML exports, "CVAT for images" and "CVAT for video".

An export covers a job, a task, or a project of several tasks. A project's subsets are our splits.
The image form has an `<image>` for each image. The video form has a `<track>` for each object, with
one shape per frame.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from detbench.core.errors import DetbenchError, some_of
from detbench.data import shapes
from detbench.data.formats.xml_files import numbers, read_xml, whole_number
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box
from detbench.data.sniffing import peek
from detbench.data.split_names import choose_split, only_split

MAX_FRAMES = 5_000_000  # Set by judgement: it stops a wrong <size> from exhausting the memory.
SHAPES_WITH_AREA = ("box", "polygon", "ellipse", "mask")


class Task(NamedTuple):
    """A task or job in the export's `<meta>`."""

    id: str
    subset: str
    """Empty outside a project, where a subset does not divide the export."""
    video: str
    """The video's file name, which a job's export and a task of images lack."""
    is_video: bool
    size: tuple[int, int]
    frames: range
    """The labelled frames, numbered from 0 as in the video."""
    offset: int
    """What the export adds to the video's frame numbers, as a project numbers across its tasks."""

    def fields_of(self, number: int) -> dict[str, Any]:
        """Return the metadata of the export's frame `number`: its video, and its frame in that."""
        return {"frame": number - self.offset} | ({"video": self.video} if self.video else {})


def _read(source: LabelSource) -> Labels:
    """Read the images or the video frames of the requested subset."""
    root = read_xml(source.path, "annotations", "CVAT XML")
    declared = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
    tasks = _tasks(root)
    image_elements = root.findall("image")
    subset_names = {entry.get("subset", "") for entry in image_elements} or {
        task.subset for task in tasks
    }
    subsets = sorted(subset_names - {"", "default"})
    if subsets:
        split = choose_split(source.split, subsets, source.path)
    else:
        split = only_split(source.path, source.split)
    notes: list[str] = []
    try:
        # The parents are the <image> or <track> elements whose children are the shapes.
        if image_elements:
            parents = [
                entry for entry in image_elements if not subsets or entry.get("subset") == split
            ]
            images = [_image(entry, tasks) for entry in parents]
        else:
            chosen = [task for task in tasks if not subsets or task.subset == split]
            parents = [track for track in root.findall("track") if _task_of(track, tasks) in chosen]
            images = _frames(parents, chosen, tasks, notes)
    except ValueError as error:
        raise DetbenchError(f"{source.path}: {error}") from None

    shape_counts = Counter(shape.tag for parent in parents for shape in parent)
    ignored = [
        f"{n:,} <{tag}>" for tag, n in shape_counts.items() if tag not in (*SHAPES_WITH_AREA, "tag")
    ]
    if ignored:
        notes.append(f"Passed over shapes that have no area: {some_of(ignored)}.")
    return Labels(
        images,
        declared or None,
        split=split,
        unlisted="other splits" if subsets else "unlabelled",
        notes=notes,
    )


def _tasks(root: Element) -> list[Task]:
    """Read the tasks, with the frame numbers that CVAT gives them.

    In a project, the numbers run on from task to task and start again in each subset
    (`ProjectData._init_task_frame_offsets` in CVAT's `dataset_manager/bindings.py`).
    """
    project_tasks = root.findall("meta/project/tasks/task")
    single_task = root.findall("meta/task") or root.findall("meta/job") or [Element("task")]
    tasks = []
    offsets = Counter[str]()
    for element in project_tasks or single_task:
        subset = element.findtext("subset", "") if project_tasks else ""
        # Outside a project, some versions of CVAT write these beside the task.
        scope = element if project_tasks else next(root.iterfind("meta"), element)
        width = whole_number(scope.findtext(".//original_size/width"))
        height = whole_number(scope.findtext(".//original_size/height"))
        video = scope.findtext(".//source", "").strip()
        is_video = element.findtext("mode") == "interpolation"
        first = whole_number(element.findtext("start_frame"))
        step = whole_number(element.findtext("frame_filter", "").removeprefix("step=")) or 1
        frames = range(first, first + step * whole_number(element.findtext("size")), step)
        task_id = element.findtext("id", "")
        size = width, height
        tasks.append(Task(task_id, subset, video, is_video, size, frames, offsets[subset]))
        offsets[subset] += frames.stop
    return tasks


def _task_of(parent: Element, tasks: Sequence[Task]) -> Task:
    """Return the task of a `<track>` or an `<image>`."""
    for task in tasks:
        if len(tasks) == 1 or task.id == parent.get("task_id"):
            return task
    raise ValueError(f"<{parent.tag}> {parent.get('id')}: its task_id is not among those in <meta>")


def _image(entry: Element, tasks: Sequence[Task]) -> LabelledImage:
    """Read an `<image>`. Its other attributes and its tags become the image's metadata."""
    name = entry.get("name", "")
    size = whole_number(entry.get("width")), whole_number(entry.get("height"))
    fields = {key: value for key, value in entry.items() if key not in ("name", "subset")}
    if tags := sorted(tag.get("label", "") for tag in entry.findall("tag")):
        fields["tags"] = " ".join(tags)
    # "CVAT for images" can export a video too.
    frame = re.fullmatch(r"frame_(\d{6,9})(\.\w+)?", name)
    if frame and any(task.is_video for task in tasks):
        task = _task_of(entry, tasks)
        fields |= task.fields_of(int(frame[1])) if task.is_video else {}
    return LabelledImage(name, _boxes(entry, name), size, fields)


def _frames(
    tracks: Sequence[Element], chosen: Sequence[Task], tasks: Sequence[Task], notes: list[str]
) -> list[LabelledImage]:
    """Return every frame of the chosen tasks, with the boxes of their tracks."""
    if sum(len(task.frames) for task in chosen) > MAX_FRAMES:
        raise ValueError(f"more than the limit of {MAX_FRAMES:,} frames")
    boxes_by_task: dict[Task, dict[int, list[LabelledBox]]] = {task: {} for task in chosen}
    for track in tracks:
        boxes_by_frame = boxes_by_task[_task_of(track, tasks)]
        for shape in track:
            if shape.get("outside") != "1":  # "outside" means that the object is not in view
                number = whole_number(shape.get("frame"))
                found = _boxes([shape], f"frame {number}", track.get("label", ""))
                boxes_by_frame.setdefault(number, []).extend(found)
    if len(tasks) > 1:
        chosen = _renumbered(boxes_by_task, tasks)
    images = []
    for task, boxes_by_frame in zip(chosen, boxes_by_task.values(), strict=True):
        if not boxes_by_frame and len(chosen) > 1:
            notes.append(f"Task {task.id} has no tracks, so its frames are taken as backgrounds.")
        for number in sorted({frame + task.offset for frame in task.frames}.union(boxes_by_frame)):
            name = f"frame_{number:06}.PNG"
            fields = task.fields_of(number)
            images.append(LabelledImage(name, boxes_by_frame.get(number, []), task.size, fields))
    return images


def _renumbered(box_frames: Mapping[Task, Collection[int]], tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks of `box_frames`, with offsets that put every box on a frame of its task.

    `box_frames` gives the export's frame numbers on which each task has boxes. CVAT's own numbering
    is tried first, and then a numbering that runs on across subsets.
    """
    ends = accumulate((task.frames.stop for task in tasks), initial=0)
    for offsets in ({task: task.offset for task in tasks}, dict(zip(tasks, ends, strict=False))):
        if all(n - offsets[task] in task.frames for task in box_frames for n in box_frames[task]):
            return [task._replace(offset=offsets[task]) for task in box_frames]
    task, number = next(
        (task, n)
        for task in box_frames
        for n in box_frames[task]
        if n - task.offset not in task.frames
    )
    raise ValueError(f"task {task.id} has a box on frame {number}, which is not one of its frames")


def _boxes(elements: Iterable[Element], place: str, label: str = "") -> list[LabelledBox]:
    """Return a box for each shape that has an area. `label` is for shapes without their own."""
    found = []
    for shape in elements:
        if shape.tag in SHAPES_WITH_AREA:
            try:
                found.append(LabelledBox(shape.get("label", label).strip(), _box_of(shape)))
            except ValueError as error:
                raise ValueError(f"{place}: <{shape.tag}>: {error}") from None
    return found


def _box_of(shape: Element) -> Box:
    """Return the axis-aligned xywh box of a box, ellipse, mask or polygon."""
    [degrees] = numbers(shape.get, "rotation") if shape.get("rotation") else [0.0]
    if shape.tag == "box":
        corners = numbers(shape.get, "xtl", "ytl", "xbr", "ybr")
        return shapes.box_of_rotated(shapes.box_of_corners(*corners), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers(shape.get, "cx", "cy", "rx", "ry")
        return shapes.box_of_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        left, top, width, height = numbers(shape.get, "left", "top", "width", "height")
        return left, top, width, height
    coordinates = shape.get("points", "").replace(";", ",").split(",")  # written as x,y;x,y
    return shapes.box_around(list(map(float, coordinates)))


FORMAT = LabelFormat(
    name="CVAT XML",
    opens=lambda path: b"<annotations" in peek(path, ".xml"),
    read=_read,
    holds_splits=True,
)
