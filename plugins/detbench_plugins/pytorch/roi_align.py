"""Multi-scale RoIAlign (He et al. 2017), computed as weighted sums of rows of a feature table.

The table has one row per cell of the feature pyramid and one column per channel. A tap is one row
that an output bin reads, with its bilinear weight. On a CPU, summing taps is many times faster than
torchvision's RoIAlign kernel or a runtime's.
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
    """Return the table rows that each bin reads and their weights, each (boxes, side, side, taps).

    The table holds image after image; in each image, level after level; in each level, the cells
    in row-major order.

    Args:
        boxes: (boxes, 4) xyxy, in input pixels.
        owner: The index of each box's image.
        grids: The height and width of each level.
        octaves: The base-2 logarithm of each level's stride.
        pooler: The `MultiScaleRoIAlign` whose settings are to be matched.
    """
    side = pooler.output_size[0]
    samples = pooler.sampling_ratio

    # Assign each box to a level by its size (Lin et al. 2017, equation 1).
    box_size = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).clamp(min=1e-6).sqrt()
    octave = pooler.canonical_level + (box_size / pooler.canonical_scale).log2() + 1e-6
    octave = octave.floor().clamp(octaves[0], octaves[-1])
    *starts, cells_per_image = accumulate((height * width for height, width in grids), initial=0)
    levels = [[width, height, start] for (height, width), start in zip(grids, starts, strict=True)]
    box_level = torch.tensor(levels, device=boxes.device)[(octave - octaves[0]).long()]
    grid_size = box_level[:, :2, None].float()  # (boxes, x and y, 1)

    # Place the sample points along x and along y, in the cells of that level.
    scaled = boxes * (2**-octave)[:, None]
    length = (scaled[:, 2:] - scaled[:, :2]).clamp(min=1)
    steps = (torch.arange(side * samples, device=boxes.device) + 0.5) / (side * samples)
    points = scaled[:, :2, None] + length[:, :, None] * steps
    sample_weight = (points <= grid_size).float() / samples  # 0 for a point beyond the map
    points = torch.minimum(points, grid_size - 1)
    below = points.floor()
    fraction = points - below

    # Along each axis, a bin reads the two neighbours of each of its samples.
    shape = (-1, 2, side, 2 * samples)
    cell = torch.stack([below, torch.minimum(below + 1, grid_size - 1)], -1).view(shape)
    weight = torch.stack([(1 - fraction) * sample_weight, fraction * sample_weight], -1).view(shape)

    # A bin's taps are every pairing of its y neighbours with its x neighbours.
    level_start = (box_level[:, 2] + owner * cells_per_image).int()[:, None, None]
    line_start = (cell[:, 1] * grid_size[:, :1]).int() + level_start
    rows = line_start[:, :, None, :, None] + cell[:, 0, None, :, None, :].int()
    weights = weight[:, 1, :, None, :, None] * weight[:, 0, None, :, None, :]
    return rows.flatten(3), weights.flatten(3)


def sum_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Sum the taps from `region_taps` into pooled features (boxes, side, side, channels)."""
    taps = rows.shape[-1]
    if torch.compiler.is_compiling():  # `embedding_bag` would be exported as a loop over every sum
        terms = (table[rows[..., tap].long()] * weights[..., tap, None] for tap in range(taps))
        return sum(terms, next(terms))
    sums = nn.functional.embedding_bag(
        rows.reshape(-1, taps), table, mode="sum", per_sample_weights=weights.reshape(-1, taps)
    )
    return sums.view(*rows.shape[:-1], -1)
