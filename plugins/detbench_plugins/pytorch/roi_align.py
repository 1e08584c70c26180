"""Multi-scale RoIAlign (He et al. 2017) as weighted sums of the rows of a table of features.

On a CPU that is many times faster than torchvision's kernel, or a runtime's.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn


def region_taps(
    boxes: Tensor,
    owner: Tensor,
    grids: Sequence[Sequence[int]],
    octaves: Sequence[int],
    pooler: Any,
) -> tuple[Tensor, Tensor]:
    """Rows and their weights, each (boxes, side, side, taps).

    The table holds image after image, and in each the levels' cells. `owner` is each box's image,
    `grids` each level's height and width, and `octaves` the logarithms of their strides.
    """
    side, samples = pooler.output_size[0], pooler.sampling_ratio
    extent = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).clamp(min=1e-6).sqrt()
    octave = pooler.canonical_level + (extent / pooler.canonical_scale).log2() + 1e-6
    octave = octave.floor().clamp(octaves[0], octaves[-1])
    *starts, places = accumulate((height * width for height, width in grids), initial=0)
    levels = [[width, height, start] for (height, width), start in zip(grids, starts, strict=True)]
    of_box = torch.tensor(levels, device=boxes.device)[(octave - octaves[0]).long()]
    limit = of_box[:, :2, None].float()  # (boxes, x and y, 1)

    scaled = boxes * (2**-octave)[:, None]
    length = (scaled[:, 2:] - scaled[:, :2]).clamp(min=1)
    steps = (torch.arange(side * samples, device=boxes.device) + 0.5) / (side * samples)
    points = scaled[:, :2, None] + length[:, :, None] * steps
    inside = (points <= limit).float() / samples
    points = torch.minimum(points, limit - 1)
    below = points.floor()
    share = points - below
    # Along each axis, a bin reads the two neighbours of each of its samples.
    taps = (-1, 2, side, 2 * samples)
    place = torch.stack([below, torch.minimum(below + 1, limit - 1)], -1).view(taps)
    weight = torch.stack([(1 - share) * inside, share * inside], -1).view(taps)

    first = (of_box[:, 2] + owner * places).int()[:, None, None]
    first_of_row = (place[:, 1] * limit[:, :1]).int() + first
    rows = first_of_row[:, :, None, :, None] + place[:, 0, None, :, None, :].int()
    weights = weight[:, 1, :, None, :, None] * weight[:, 0, None, :, None, :]
    return rows.flatten(3), weights.flatten(3)


def sum_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """(boxes, side, side, channels)."""
    taps = rows.shape[-1]
    if torch.compiler.is_compiling():  # a bag would be exported as a loop over every sum
        terms = (table[rows[..., tap].long()] * weights[..., tap, None] for tap in range(taps))
        return sum(terms, next(terms))
    sums = nn.functional.embedding_bag(
        rows.reshape(-1, taps), table, mode="sum", per_sample_weights=weights.reshape(-1, taps)
    )
    return sums.view(*rows.shape[:-1], -1)
