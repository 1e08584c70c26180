"""Find runs of video frames in a set's order, and cut a long video into blocks of time.

An image's "appearance" and "layout" are the descriptors of its pixels and of its boxes, from
`views`. Distances between them run from 0, for equal ones, to about 1.4 for unrelated ones.
A "step" is the distance from one image to the next, and a "rival" the distance to one further on.
"""

import re
from collections.abc import Sequence

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.data.similarity.views import distances

# These were tuned on generated sets such as those of tests/similarity.
RIVAL_LAGS = (4, 6, 9, 12, 16)  # in images; a step is compared with pairs this far apart
WINDOW_STEPS = 9  # most steps of such a window must be short for it to be a video
CUT_RATIO = 2.5  # a step this many times those around it may be a cut between clips,
SAME_SHOT_RATIO = 0.6  # unless it is under this share of the distance to its typical rival
CHANGED_DISTANCE = 1.0  # frames this far apart correlate by less than a half
BLOCK_COUNTS = (24, 12)  # the first whose blocks are long enough is taken,
FEWEST_BLOCKS = 8  # and otherwise this
BLOCK_MEMORIES = 3  # a block lasts this many times as long as the scene takes to change


def time_order(appearances: Floats, files: Sequence[str]) -> Ints:
    """Order the images by id, or by the numbers in their names, whichever flows better."""
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), file) for file in files]
    orders = [np.arange(len(appearances))]
    if keys:
        orders.append(np.array(sorted(range(len(keys)), key=keys.__getitem__)))
    return min(
        orders, key=lambda order: distances(appearances[order[:-1]], appearances[order[1:]]).sum()
    )


def continues(appearances: Floats, layouts: Floats) -> Bools:
    """Return, for each image after the first, whether it is the next frame of a video.

    A frame is nearer to the next than to those a little further on. Independent images are not,
    however alike they look, because their order means nothing.
    """
    from scipy import ndimage  # slow to import

    frames = np.concatenate([appearances, layouts], axis=1)
    steps = distances(frames[:-1], frames[1:])
    rivals = []
    for lag in RIVAL_LAGS:
        ahead = distances(frames, np.roll(frames, -lag, axis=0))
        rivals += [ahead[:-1], np.roll(ahead, lag)[1:]]
    is_short = steps < np.min(rivals, axis=0)
    is_video = ndimage.median_filter(is_short, WINDOW_STEPS, mode="constant")
    is_smooth = steps < CUT_RATIO * ndimage.rank_filter(steps, rank=1, size=5)
    is_near = steps < SAME_SHOT_RATIO * np.median(rivals, axis=0)
    linked: Bools = is_video & (is_near | (is_smooth & (steps < CHANGED_DISTANCE)))
    return linked


def blocks_of_time(appearances: Floats, layouts: Floats, always: bool) -> Ints:
    """Return a block number for each frame of one video.

    Blocks are several times as long as the scene takes to change, where the video allows. A video
    whose scene never changes stays whole, unless it is `always` to be cut.
    """

    def has_changed(lag: int) -> bool:
        moves = [np.median(distances(each[:-lag], each[lag:])) for each in (appearances, layouts)]
        return bool(max(moves) > CHANGED_DISTANCE)

    frame_count = len(appearances)
    is_long = frame_count >= FEWEST_BLOCKS * BLOCK_MEMORIES
    if not always and not (is_long and has_changed(frame_count // 2)):
        return np.zeros(frame_count, np.int64)
    lags = {count: frame_count // (count * BLOCK_MEMORIES) for count in BLOCK_COUNTS}
    count = next((count for count, lag in lags.items() if lag and has_changed(lag)), FEWEST_BLOCKS)
    return np.arange(frame_count) * count // frame_count
