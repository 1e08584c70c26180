"""Build a search's candidate settings, by filling in the axes that the user left open."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from detbench.core.dataset import Dataset
from detbench.data.image_files import image_sizes
from detbench.models.registry import Registry
from detbench.models.setting import Setting
from detbench.runs.planning.run_data import RunData

INPUT_SIZES_PX = (256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536)  # set by judgement
USUAL_INPUT_PX = 640  # the YOLO family's default; sizes up to this are always tried
# Set by judgement: larger sizes are tried up to this many times the images' longer side.
MAX_UPSCALE = 2
PROBED_IMAGES = 32  # set by judgement: the typical image size is the median of this many
# Set by judgement: tiles are tried if objects are smaller at the usual input size.
SMALL_OBJECT_PX = 24
TILE_STEP_PX = 64  # set by judgement: tile sizes are rounded up to a multiple of this
TILE_SHARES = (0.56, 0.3, 0.16)  # of the longer side: 2, 4 and 8 tiles across, with their overlap


def filled_in(requests: Sequence[Setting], data: RunData, registry: Registry) -> list[Setting]:
    """Expand each request into every combination of tile, options, size, runtime and precision.

    Values that a request gives are kept. Prediction files, untrained networks and corrupted
    settings are not expanded. int8 is added only if there are images to calibrate it on.
    """
    sizes = image_sizes(data.dataset, data.dataset.seeded_order()[:PROBED_IMAGES])
    longer_side = float(np.median(sizes.max(1)))
    tiles = [] if data.config.axis("tile") else _tile_sizes(data.dataset, longer_side)
    settings = []
    for request in requests:
        if request.is_file or request.is_untrained or request.corruption:
            settings.append(request)
            continue
        option_sets = [request.options] + [
            request.options | dict(alternative)
            for alternative in registry.detector(request.detector).alternatives
            if alternative.keys().isdisjoint(request.options)
        ]
        variants = [
            (runtime, precision)
            for runtime, precision in _variants(request, registry)
            if precision == request.precision
            or not precision.startswith("int8")
            or data.calibration
        ]
        for tile in [None, *tiles] if request.tile is None else [request.tile]:
            input_sizes = [request.size] if request.size else _input_sizes(tile or longer_side)
            settings += [
                replace(
                    request,
                    options=dict(options),
                    size=size,
                    tile=tile,
                    runtime=runtime,
                    precision=precision,
                )
                for options, size, (runtime, precision) in product(
                    option_sets, input_sizes, variants
                )
            ]
    return settings


def _input_sizes(longer_side: float) -> list[int | None]:
    """Return the input sizes to try, and then `None` for the detector's default size."""
    largest = max(USUAL_INPUT_PX, MAX_UPSCALE * longer_side)
    return [*(size for size in INPUT_SIZES_PX if size <= largest), None]


def _tile_sizes(dataset: Dataset, longer_side: float) -> list[int]:
    """Return ever smaller tile sizes, until the median object is no longer small in a tile."""
    object_side = np.sqrt(np.median(dataset.objects.xywh[:, 2:].prod(1)))
    tiles: list[int] = []
    for share in TILE_SHARES:
        view_side = tiles[-1] if tiles else longer_side
        objects_are_small = object_side * USUAL_INPUT_PX / view_side < SMALL_OBJECT_PX
        tile = TILE_STEP_PX * math.ceil(share * longer_side / TILE_STEP_PX)
        if objects_are_small and tile >= USUAL_INPUT_PX / 2 and longer_side > USUAL_INPUT_PX:
            tiles.append(tile)
    return tiles


def _variants(request: Setting, registry: Registry) -> Iterator[tuple[str, str]]:
    """Yield the request's runtime and precision, and then the installed pairs that it allows."""
    yield request.runtime, request.precision
    named = request.runtime or registry.detector(request.detector).runtime
    for runtime in [registry.runtime(named)] if named else registry.runtimes.values():
        if runtime.precisions and not runtime.missing(runtime.requires_to_export):
            for precision in runtime.precisions(request.device.partition(":")[0]):
                if request.precision in ("", precision):
                    yield runtime.name, precision
