"""CVAT's own XML, for images or for video."""

from collections import Counter
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from detbench.core.errors import DetbenchError, some_of
from detbench.datasets import shapes
from detbench.datasets.formats.xml_files import numbers, read_xml, whole_number
from detbench.datasets.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.datasets.records import Box
from detbench.datasets.sniffing import ends_of
from detbench.datasets.splits import choose_split, only_split

MOST_FRAMES = 5_000_000
WITH_EXTENT = ("box", "polygon", "ellipse", "mask")


def _read(source: LabelSource) -> Labels:
    root = read_xml(source.path, "annotations", "CVAT XML")
    declared = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
    entries = root.findall("image")
    subsets = sorted({entry.get("subset", "") for entry in entries} - {"", "default"})
    if subsets:
        split = choose_split(source.split, subsets, source.path)
        entries = [entry for entry in entries if entry.get("subset") == split]
    else:
        split = only_split(source.path, source.split)
    try:
        images = [_image(entry) for entry in entries] if entries else _frames(root)
    except ValueError as error:
        raise DetbenchError(f"{source.path}: {error}") from None

    kinds = Counter(shape.tag for owner in entries or root.findall("track") for shape in owner)
    others = [f"{n:,} <{tag}>" for tag, n in kinds.items() if tag not in (*WITH_EXTENT, "tag")]
    return Labels(
        images,
        declared or None,
        split=split,
        unlisted="other splits" if subsets else "unlabelled",
        notes=[f"Passed over shapes that have no area: {some_of(others)}."] if others else [],
    )


def _image(entry: Element) -> LabelledImage:
    name = entry.get("name", "")
    size = whole_number(entry.get("width")), whole_number(entry.get("height"))
    fields = {key: value for key, value in entry.items() if key not in ("name", "subset")}
    if tags := sorted(tag.get("label", "") for tag in entry.findall("tag")):
        fields["tags"] = " ".join(tags)
    return LabelledImage(name, _boxes(entry, name), size, fields)


def _frames(root: Element) -> list[LabelledImage]:
    count = whole_number(root.findtext("meta/*/size"))
    if count > MOST_FRAMES:
        raise ValueError(f"more than the limit of {MOST_FRAMES:,} frames")
    first = whole_number(root.findtext("meta/*/start_frame"))
    step = whole_number((root.findtext("meta/*/frame_filter") or "").removeprefix("step=")) or 1
    boxes: dict[int, list[LabelledBox]] = {first + step * index: [] for index in range(count)}
    for track in root.findall("track"):
        for shape in track:
            if shape.get("outside") != "1":
                frame = whole_number(shape.get("frame"))
                found = _boxes([shape], f"frame {frame}", track.get("label", ""))
                boxes.setdefault(frame, []).extend(found)
    sides = (root.findtext(f"meta//original_size/{side}") for side in ("width", "height"))
    width, height = map(whole_number, sides)
    return [LabelledImage(f"frame_{n:06}.PNG", boxes[n], (width, height)) for n in boxes]


def _boxes(elements: Iterable[Element], place: str, label: str = "") -> list[LabelledBox]:
    found = []
    for shape in elements:
        if shape.tag in WITH_EXTENT:
            try:
                found.append(LabelledBox(shape.get("label", label).strip(), _box_of(shape)))
            except ValueError as error:
                raise ValueError(f"{place}: <{shape.tag}>: {error}") from None
    return found


def _box_of(shape: Element) -> Box:
    [degrees] = numbers(shape.get, "rotation") if shape.get("rotation") else [0.0]
    if shape.tag == "box":
        corners = numbers(shape.get, "xtl", "ytl", "xbr", "ybr")
        return shapes.turned_box(shapes.box_of_corners(*corners), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers(shape.get, "cx", "cy", "rx", "ry")
        return shapes.turned_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        left, top, width, height = numbers(shape.get, "left", "top", "width", "height")
        return left, top, width, height
    return shapes.box_around(list(map(float, shape.get("points", "").replace(";", ",").split(","))))


FORMAT = LabelFormat(
    name="CVAT XML",
    opens=lambda path: b"<annotations" in ends_of(path, ".xml"),
    read=_read,
    holds_splits=True,
)
