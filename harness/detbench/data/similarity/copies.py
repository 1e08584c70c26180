"""Find the images of one set that are also in another, perhaps resized, re-saved or flipped.

Equal files are copies at once. For the rest, a nearest-neighbour search offers a few look-alikes,
and each is confirmed on its thumbnail and then on the image itself.

An image's "appearance" and "layout" are the descriptors of its pixels and of its boxes, from
`views`. Distances between them run from 0, for equal ones, to about 1.4 for unrelated ones. A
"turn" numbers one of the eight flips and quarter turns, as in `views.turned`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset
from detbench.core.images import read_small
from detbench.core.threads import in_blocks
from detbench.data.image_summaries import LUMA, Summary, summarise
from detbench.data.similarity.neighbours import nearest_pairs
from detbench.data.similarity.views import (
    appearances_of,
    layouts_of,
    thumbnails_of,
    turned_distances,
)

# These were tuned on images that were resized and saved again at JPEG quality 50 and up.
NEIGHBOUR_COUNT = 6
COPY_DISTANCE = 0.1  # between appearances; a pair that is further apart is no copy
DETAIL_CHECK_SIDE = 512  # along the longer side, at most
NOISE_LEVELS = 9.0  # of 255: what saving again may change in a patch of 2 by 2 pixels
COLOUR_NOISE_LEVELS = 4.0  # of 255, in a channel's mean
EDGE_NOISE_SHARE = 0.3  # at an edge, this share of its contrast comes on top
OWN_DETAIL_SHARE = 0.68  # between a look-alike, which has 0.5, and an exact copy


def find_copies(images: Dataset | Sequence[str], others: Dataset) -> dict[int, int]:
    """Map each of `images` that has a copy among the others to that copy's position."""
    paths = [*(images.paths() if isinstance(images, Dataset) else images), *others.paths()]
    count = len(images)
    summaries = summarise(paths)
    digests = [summary.sha256 if isinstance(summary, Summary) else "" for summary in summaries]
    position = {digest: other for other, digest in enumerate(digests[count:]) if digest}
    thumbnails, sizes = thumbnails_of(summaries)
    appearances = appearances_of(thumbnails)

    lookalikes: dict[int, dict[int, int]] = defaultdict(dict)  # image: {other: turn}, nearest first

    def search(spectra: Floats) -> None:
        """Add the neighbours under these descriptors that are near enough in appearance."""
        pairs = nearest_pairs(spectra, count, NEIGHBOUR_COUNT)
        gaps, turns = turned_distances(appearances, pairs)
        for image, other, turn in np.vstack([pairs, turns]).T[gaps < COPY_DISTANCE].tolist():
            lookalikes[image][other] = turn

    search(appearances)
    if isinstance(images, Dataset) and NEIGHBOUR_COUNT in map(len, lookalikes.values()):
        # Among look-alikes whose objects are too small for a thumbnail, the boxes find the copy.
        layouts = layouts_of(images, sizes[:count])[0], layouts_of(others, sizes[count:])[0]
        search(np.concatenate(layouts))

    def copy_of(image: int) -> int | None:
        """Return the position among `others` of an image's copy, if it has one."""
        if digests[image] in position:
            return position[digests[image]]
        candidates = list(lookalikes[image].items())
        for other, turn in candidates:
            grey = _turned(thumbnails[image], turn)
            if _differ_only_by_noise(grey, thumbnails[other]):
                rivals = [paths[rival] for rival, _ in candidates if rival != other]
                # With this many look-alikes the set may share a template, so ask for more evidence.
                rival = rivals[-1] if len(candidates) >= NEIGHBOUR_COUNT else None
                if is_same_picture(paths[image], paths[other], turn, rival):
                    return other - count
        return None

    copies = in_blocks(copy_of, range(count), 8)
    return {image: other for image, other in enumerate(copies) if other is not None}


def is_same_picture(path: str, other_path: str, turn: int, rival_path: str | None = None) -> bool:
    """Read two images again, and return whether they differ only as saving again makes them.

    Given a rival that looks like both, the first must also have the detail that sets the second
    apart from that rival.
    """
    size, other_size = thumbnails_of(summarise([path, other_path]))[1]
    if not size.all() or not other_size.all():
        return False
    # At this size, the smaller of the two has lost no detail yet.
    sides = np.minimum(size[::-1] if turn & 4 else size, other_size) * 0.6
    sides *= min(1, DETAIL_CHECK_SIDE / sides.max())
    width, height = np.maximum(8, sides).astype(int).tolist()
    pixels = _turned(read_small(path, (height, width) if turn & 4 else (width, height))[0], turn)
    target = read_small(other_path, (width, height))[0]
    if np.abs(pixels.mean((0, 1)) - target.mean((0, 1))).max() > COLOUR_NOISE_LEVELS:
        return False
    if not _differ_only_by_noise(pixels @ LUMA, target @ LUMA):
        return False
    if rival_path is None:
        return True
    rival = read_small(rival_path, (width, height))[0].astype(np.float32)
    detail = target - rival
    return bool(np.vdot(pixels - rival, detail) >= OWN_DETAIL_SHARE * np.vdot(detail, detail))


def _turned(pixels: NDArray[np.uint8], turn: int) -> NDArray[np.uint8]:
    """Flip or turn pixels, just as `views.turned` does a spectrum."""
    pixels = pixels.swapaxes(0, 1) if turn & 4 else pixels
    return pixels[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]


def _differ_only_by_noise(grey: NDArray[Any], target: NDArray[Any]) -> bool:
    """Whether two grey images differ only as much as compression makes them."""
    from scipy import ndimage  # slow to import

    both = np.array([grey, target], np.float32)
    gaps = np.abs(ndimage.uniform_filter(both[0] - both[1], 2))
    edges = ndimage.morphological_gradient(both, (1, 4, 4)).min(0)
    return bool(np.all(gaps <= NOISE_LEVELS + EDGE_NOISE_SHARE * edges))
