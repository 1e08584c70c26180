"""Match the frames that `detbench predict` names `clip.mp4#3` to the frames of labelled videos."""

from collections.abc import Sequence

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.data.ids import UNKNOWN, find_ids
from detbench.data.image_search import name_key


def find_frames(
    wanted: Sequence[str], dataset: Dataset, source: object, notes: list[str]
) -> Ints | None:
    """Return each frame's position in the dataset, by the dataset's `video` and `frame` fields.

    Args:
        wanted: The name of every image that the detector saw, with or without detections.
        dataset: The labels.
        source: What to call the predictions in an error.
        notes: Gains a note if the labels do not name their video.

    Returns:
        The positions, with `UNKNOWN` for a frame without labels; or `None` unless both the
        predictions and the labels are of video frames.
    """
    seen = [name.rpartition("#") for name in wanted]
    videos = sorted({video for video, _, frame in seen if video and frame.isdecimal()})
    if not videos or "frame" not in dataset.fields:
        return None
    labelled_videos = dataset.fields.get("video")
    if labelled_videos is None:  # as in the export of a CVAT job
        if len(videos) > 1:
            raise DetbenchError(
                f"{source}: covers the videos {some_of(videos)}, and the labels do not name "
                "theirs. Predict on the labelled video alone."
            )
        notes.append(f"The labels name no video, so they are assumed to be those of {videos[0]}.")
        labelled_videos = videos * len(dataset)
    pairs = zip(labelled_videos, dataset.fields["frame"], strict=True)
    labelled = [f"{video}#{frame}" for video, frame in pairs]
    positions = find_ids(list(map(_frame_key, wanted)), list(map(_frame_key, labelled)))

    times_seen = np.bincount(positions[positions != UNKNOWN], minlength=len(dataset))
    if times_seen.max() > 1 or len(set(labelled)) < len(labelled):
        raise DetbenchError(
            f"{source}: frames are matched by their video's file name, and several videos share "
            "one. Score such videos one at a time."
        )
    # Frames that the detector never saw would count as misses, and silently lower AP.
    if unseen := [labelled[image] for image in np.flatnonzero(times_seen == 0)]:
        raise DetbenchError(
            f"{source}: lacks {counted(len(unseen), 'labelled frame')}: {some_of(unseen, 3)}. It "
            f"covers {some_of(videos, 3)}. Predict on every frame of each labelled video, under "
            "the file name that the labels give it."
        )
    return positions


def _frame_key(name: str) -> str:
    """Drop the folders, because CVAT records only a video's file name."""
    return name_key(name).replace("\\", "/").rpartition("/")[2]
