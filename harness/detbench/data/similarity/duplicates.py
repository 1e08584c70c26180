"""Find near-duplicates and shuffled frames: clusters that stand apart from the rest of their set.

The clusters are those of single linkage. Images that merely look alike, such as forms or X-rays,
are all about as far from each other, so no cluster stands apart among them.

An image's "appearance" and "layout" are the descriptors of its pixels and of its boxes, from
`views`. Distances between them run from 0, for equal ones, to about 1.4 for unrelated ones.
A "link" is an edge of the set's minimum spanning tree, and its length is such a distance.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.data.similarity.copies import is_same_picture
from detbench.data.similarity.neighbours import spanning_pairs
from detbench.data.similarity.videos import CUT_RATIO
from detbench.data.similarity.views import distances, turned_distances

# These were tuned on generated sets such as those of tests/similarity.
LINK_RATIO = 0.25  # a cluster stands apart if its links are this share of its distance to the rest,
GAP_SHARE = 0.2  # or shorter than that distance by this share of the set's typical distance
FEW_IMAGES = 12  # a set of this size needs twice that gap
MOST_LINKS_SHARE = 0.75  # what counts as most of a cluster's links
FAINT_DISTANCE = 0.02  # thumbnails are no evidence about appearances that differ by less
DISTINCT_DISTANCE = 0.5  # appearances that differ by more are different pictures
SAME_LAYOUT_DISTANCE = 0.75  # the boxes of two images agree up to here; unrelated ones are at 1.4
FIXED_LAYOUT_DISTANCE = 0.25  # boxes that move less than this may be a form's fields
TEMPLATE_SHARE = 0.12  # an appearance that more of the set has may be a template,
TEMPLATE_IMAGES = 8  # if more than this many images have it
# A video's spanning tree has at most this many side branches per image. Independent images give
# 0.2 to 0.5.
BRANCH_SHARE = 0.14
PROBED_PAIRS = 5  # this many pairs of a cluster's images are read again and compared


def duplicate_pairs(
    appearances: Floats, layouts: Floats, paths: Sequence[str], groups: Ints
) -> Ints:
    """Return (2, pairs) images that show the same objects, beyond the `groups` found so far.

    `groups` has a group number per image, from earlier evidence such as consecutive video frames
    (see `groups.find_groups`). `paths` is empty if the image files are not available.
    """
    pairs = spanning_pairs(appearances)
    lengths = turned_distances(appearances, pairs)[0]
    agree = turned_distances(layouts, pairs)[0] < SAME_LAYOUT_DISTANCE
    is_known = np.equal(*groups[pairs])
    strangers = np.random.default_rng(0).integers(len(appearances), size=(2, 1000))
    gap = GAP_SHARE * float(np.median(turned_distances(appearances, strangers)[0]))
    # Wide gaps open by chance among few images, and among boxes that no pixels confirm.
    gap *= (1 + FEW_IMAGES / len(appearances)) * (1 if paths else 2)
    links = np.zeros(len(lengths), bool)
    for tree, isolation in _clusters_apart(pairs, lengths, gap):
        is_whole_set = isolation == 0
        if is_whole_set and is_known[tree].mean() > MOST_LINKS_SHARE:
            continue  # The videos are grouped already, and this would only join them together.
        if is_known[tree].all() or agree[tree].mean() <= MOST_LINKS_SHARE:
            continue
        if _is_one_scene(pairs[:, tree], isolation, appearances, layouts, paths):
            # Drop links far longer than most, as `videos` does for a cut between two clips.
            links[tree] |= lengths[tree] <= CUT_RATIO * np.quantile(lengths[tree], MOST_LINKS_SHARE)
    return pairs[:, links & agree]


def _clusters_apart(pairs: Ints, lengths: Floats, gap: float) -> Iterator[tuple[Ints, float]]:
    """Yield each such cluster's spanning tree, shortest link first, and its distance to the rest.

    The last cluster is the whole set, whose distance is 0.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    order = np.argsort(lengths, kind="stable")
    clusters = DisjointSet(np.unique(pairs).tolist())
    trees: dict[int, list[int]] = {}  # by root, as positions in `order`; the longest link is last
    for rank, (one, other) in enumerate(pairs[:, order].T.tolist()):
        if clusters.connected(one, other):
            continue
        length = float(lengths[order[rank]])
        small, large = sorted((trees.pop(clusters[end], []) for end in (one, other)), key=len)
        for tree in small, large:
            limit = max(LINK_RATIO * length, length - gap)
            if tree and lengths[order[tree[-1]]] < limit:
                yield order[sorted(tree)], length
        large += [*small, rank]
        clusters.merge(one, other)
        trees[clusters[one]] = large
    yield from ((order[sorted(tree)], 0.0) for tree in trees.values())


def _is_one_scene(
    tree: Ints, isolation: float, appearances: Floats, layouts: Floats, paths: Sequence[str]
) -> bool:
    """Whether a cluster is one scene, and not a template that independent images share.

    `tree` has the cluster's links as (2, links) images, and `isolation` is its distance to the
    rest. A small cluster is a scene if it is isolated at all. A large one is a scene if its boxes
    move and its links form a chain, as a video's do. If its boxes move, but it is far from the rest
    and at most half of the set, it is a scene when its boxes still roughly agree. In the remaining
    cases, a few of its images are read again and compared in detail.
    """
    members, degrees = np.unique(tree, return_counts=True)
    any_pairs = np.array([members, np.roll(members, len(members) // 2)])
    if len(members) <= max(TEMPLATE_IMAGES, TEMPLATE_SHARE * len(appearances)):
        if isolation > (FAINT_DISTANCE if paths else DISTINCT_DISTANCE):
            return True
    elif paths and distances(*layouts[any_pairs]).mean() > FIXED_LAYOUT_DISTANCE:
        side_branches = np.sum(degrees == 1) - 2  # A chain has two leaves, which are its ends.
        if side_branches <= BRANCH_SHARE * len(members):
            return True  # shuffled frames line up in a chain
        if isolation > DISTINCT_DISTANCE and 2 * len(members) <= len(appearances):
            return bool(np.median(turned_distances(layouts, any_pairs)[0]) < SAME_LAYOUT_DISTANCE)
    # What remains is a still scene or a template, which only the images' detail can tell apart.
    # A cluster that is most of the set gets the strictest test: arbitrary members must match. For a
    # smaller one, linked neighbours must match, from the link of median length upwards.
    probed = any_pairs if 2 * len(members) > len(appearances) else tree[:, tree.shape[1] // 2 :]
    probed = probed[:, :PROBED_PAIRS]
    rows = np.vstack([probed, turned_distances(appearances, probed)[1]]).T.tolist()
    same = [is_same_picture(paths[a], paths[b], turn) for a, b, turn in rows if paths]
    return sum(same) > len(rows) / 2
