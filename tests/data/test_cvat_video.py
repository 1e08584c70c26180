"""CVAT's video frames are numbered correctly, and can be scored against `detbench predict`."""

import pytest

import detbench
from helpers.label_writers import put, put_json


def task(number, subset, width=64, start=0, step=1, tag="task"):
    """Return the `<meta>` entry of a video task, or job, with three labelled frames."""
    source = f"<source>clip{number}.mp4</source>" if tag == "task" else ""
    return (
        f"<{tag}><id>{number}</id><size>3</size><mode>interpolation</mode><subset>{subset}</subset>"
        f"<start_frame>{start}</start_frame><frame_filter>step={step}</frame_filter>{source}"
        f"<original_size><width>{width}</width><height>48</height></original_size></{tag}>"
    )


def box(left, frame=0):
    return f'<box label="car" frame="{frame}" xtl="{left}" ytl="0" xbr="{left + 9}" ybr="9"/>'


def track(number, frame):
    """Return a track of task `number`, with one box whose left edge is at 10 times that number."""
    return f'<track label="car" task_id="{number}">{box(10 * number, frame)}</track>'


def load(meta, body):
    put("annotations.xml", f"<annotations><meta>{meta}</meta>{body}</annotations>")
    return detbench.load_dataset("annotations.xml")


# CVAT numbers the frames of task 2 as 0, 1, 2, and the frames 4, 6, 8 of task 3 as 7, 9, 11.
TASKS = task(1, "Train", 32) + task(2, "Validation") + task(3, "Validation", 96, start=4, step=2)
PROJECT = f"<project><tasks>{TASKS}</tasks></project>"
TRACKS = track(1, 0) + track(2, 1) + track(3, 9)


def predictions(videos, hits, every=1):
    """Write the file as `detbench predict` does. `hits` gives a box's left edge by frame name."""
    names = [f"{video}#{frame}" for video, count in videos for frame in range(0, count, every)]
    images = [{"id": number, "file_name": name} for number, name in enumerate(names, 1)]
    rows = [
        {"image_id": names.index(name) + 1, "category_id": 1, "bbox": [x, 0, 9, 9], "score": 0.9}
        for name, x in hits.items()
    ]
    categories = [{"id": 1, "name": "car"}]
    put_json("found.json", {"images": images, "annotations": rows, "categories": categories})
    return "found.json"


@pytest.mark.parametrize("first", [0, 3], ids=["as CVAT numbers", "numbered across subsets"])
def test_a_projects_subset_has_only_its_own_tasks(first):
    dataset = load(PROJECT, track(1, 0) + track(2, first + 1) + track(3, first + 9))
    assert dataset.files == [f"frame_{first + n:06}.PNG" for n in (0, 1, 2, 7, 9, 11)]
    assert dataset.sizes[:, 0].tolist() == [64] * 3 + [96] * 3
    assert dataset.fields["video"] == ["clip2.mp4"] * 3 + ["clip3.mp4"] * 3
    assert dataset.fields["frame"] == [0, 1, 2, 4, 6, 8]
    assert dataset.objects.image.tolist() == [1, 4]
    train = detbench.load_dataset("annotations.xml", split="train")
    assert (train.sizes[:, 0].tolist(), train.objects.xywh[:, 0].tolist()) == ([32] * 3, [10])


def test_a_box_outside_its_task_is_refused_and_a_task_without_tracks_is_noted():
    with pytest.raises(detbench.DetbenchError, match="task 3 has a box on frame 8"):
        load(PROJECT, track(2, 1) + track(3, 8))
    assert "Task 3 has no tracks" in load(PROJECT, track(2, 1)).notes[0]


IMAGES = "".join(
    f'<image name="frame_{frame:06}" subset="Validation" task_id="{number}">'
    f"{box(10 * number) if frame in (1, 9) else ''}</image>"
    for number, frames in {2: (0, 1, 2), 3: (7, 9, 11)}.items()
    for frame in frames
)


@pytest.mark.parametrize("body", [TRACKS, IMAGES], ids=["for video", "for images"])
def test_predictions_on_a_projects_videos_are_scored(body):
    dataset = load(PROJECT, body)
    videos = [("clip1.mp4", 3), ("clip2.mp4", 3), ("day/clip3.mp4", 9)]
    hits = {"clip2.mp4#1": 20, "day/clip3.mp4#6": 30}
    assert detbench.evaluate(dataset, predictions(videos, hits)).metrics["AP"] == pytest.approx(1)
    found = predictions(videos, hits | {"clip1.mp4#0": 10, "day/clip3.mp4#5": 30})
    with pytest.raises(detbench.DetbenchError, match="--subset"):
        detbench.load_predictions(found, dataset)
    assert detbench.load_predictions(found, dataset, subset=True).image.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("videos", "every", "cause"),
    [
        (["clip2.mp4"], 1, "lacks 3 labelled frames: clip3.mp4#4"),
        (["clip2.mp4", "clip3.mp4"], 2, "lacks 1 labelled frame: clip2.mp4#1"),
        (["clip2.mp4", "clip3.mp4", "old/clip3.mp4"], 1, "several videos share"),
    ],
)
def test_predictions_must_cover_each_labelled_frame_once(videos, every, cause):
    found = predictions([(video, 9) for video in videos], {"clip2.mp4#0": 20}, every)
    with pytest.raises(detbench.DetbenchError, match=cause):
        detbench.load_predictions(found, load(PROJECT, TRACKS))


def test_a_job_names_no_video_so_it_takes_the_only_one():
    dataset = load(task(1, "Train", start=5, tag="job"), track(1, 6))
    result = detbench.evaluate(dataset, predictions([("a.mp4", 9)], {"a.mp4#6": 10}))
    assert result.metrics["AP"] == pytest.approx(1)
    assert "assumed to be those of a.mp4" in str(result.notes)
    with pytest.raises(detbench.DetbenchError, match="do not name theirs"):
        detbench.evaluate(dataset, predictions([("a.mp4", 9), ("b.mp4", 9)], {"a.mp4#6": 10}))
