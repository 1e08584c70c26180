"""Runs of frames among a set's images, and the blocks of time that a long one falls into."""

import re
from collections.abc import Sequence

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.similarity.scenes import box_agreements, likenesses
from detbench.similarity.views import Views

SAME_SHOT = 0.5  # the coarse correlation of neighbouring frames
MOTION = 0.05  # of the image: boxes grow by this much, so that a moving one overlaps itself
FEWEST_FRAMES, COMMON = 6, 0.25
LASTING, SURE = 0.15, 3.0  # how much more neighbours' boxes must agree, and in standard errors
STEADY, REPLACED, UNLIKE = 0.6, 0.25, 0.35  # agreements of boxes
BLOCK_COUNTS, FEWEST_BLOCKS, BLOCK_MEMORIES = (24, 12), 8, 3


def time_order(views: Views, files: Sequence[str]) -> Ints:
    """The images by id, or by file name with numbers read as numbers: whichever flows better."""
    by_id = np.arange(len(views.has_pixels))
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), file) for file in files]
    by_name = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    if len(by_name) != len(by_id) or (by_name == by_id).all():
        return by_id
    return max((by_id, by_name), key=lambda order: likenesses(views, order[:-1], order[1:]).sum())


def continues(views: Views, order: Ints) -> Bools:
    """For each image after the first in this order: whether it is the next frame of a video.

    Neighbours that look alike form a shot. A shot is a video only if its objects last from frame
    to frame, which those before a fixed camera that takes a picture now and then do not.
    """
    nearby = box_agreements(views, order[:-1], order[1:], MOTION)
    looks_alike = likenesses(views, order[:-1], order[1:]) >= SAME_SHOT
    linked: Bools = looks_alike | (nearby >= STEADY)
    edges = np.flatnonzero(np.diff(linked, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        steps = nearby[start:stop]
        if not _objects_last(views, order[start : stop + 1], steps):
            linked[start:stop] = False
        elif np.nanmedian(steps) >= STEADY:  # every object at once: a cut between clips
            linked[start:stop] = ~(steps < REPLACED)
    # Shots too short to judge count if steady neighbours are common, and steady strangers are not.
    is_steady, strangers = looks_alike & (nearby >= STEADY), np.roll(order, len(order) // 2)
    by_chance = (likenesses(views, order, strangers) >= SAME_SHOT) & (
        box_agreements(views, order, strangers, MOTION) >= STEADY
    )
    if is_steady.sum() >= FEWEST_FRAMES and is_steady.mean() >= COMMON + 3 * by_chance.mean():
        linked |= is_steady
    return linked


def _objects_last(views: Views, frames: Ints, nearby: Floats) -> bool:
    if len(frames) < FEWEST_FRAMES:
        return False
    distant = box_agreements(views, frames, np.roll(frames, len(frames) // 2), MOTION)
    nearby, distant = nearby[~np.isnan(nearby)], distant[~np.isnan(distant)]
    if len(nearby) < FEWEST_FRAMES - 1:
        return False
    if not len(distant):  # its objects come and go together
        return bool(nearby.mean() >= STEADY)
    error = np.sqrt(nearby.var() / len(nearby) + 2 * distant.var() / len(distant))
    return bool(nearby.mean() - distant.mean() >= max(LASTING, SURE * error))


def blocks_of_time(views: Views, frames: Ints, always: bool) -> Ints:
    """A block's number for each of a video's frames, in order.

    Blocks are several times as long as the scene takes to change, where the video allows. One
    whose scene never changes stays whole, unless it is `always` to be cut.
    """

    def has_changed(lag: int) -> bool:
        earlier, later = frames[:-lag], frames[lag:]
        agreements = box_agreements(views, earlier, later, 0.0)
        has_moved = np.mean(~(agreements >= UNLIKE)) > 0.5
        return bool(has_moved or np.median(likenesses(views, earlier, later)) < SAME_SHOT)

    is_long = len(frames) >= FEWEST_BLOCKS * BLOCK_MEMORIES
    if not always and not (is_long and has_changed(len(frames) // 2)):
        return np.zeros(len(frames), np.int64)
    lags = {count: len(frames) // (count * BLOCK_MEMORIES) for count in BLOCK_COUNTS}
    count = next((count for count, lag in lags.items() if lag and has_changed(lag)), FEWEST_BLOCKS)
    return np.arange(len(frames)) * count // len(frames)
