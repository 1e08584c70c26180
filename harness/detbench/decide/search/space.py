"""Fill in the axes that a search was not given."""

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

SIZES = (256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536)
MOST_ENLARGED, LEAST_REACH = 2, 640
PROBED_IMAGES = 32
USUAL_SIZE, SMALL_OBJECT = 640, 24  # pixels, once an image is shrunk to the former
TILE_STEP, TILE_SHARES = 64, (0.56, 0.3, 0.16)  # 2, 4 and 8 across, with their overlap


def filled_in(requests: Sequence[Setting], data: RunData, registry: Registry) -> list[Setting]:
    """Each request, and every way to fill what it leaves open."""
    sizes = image_sizes(data.dataset, data.dataset.seeded_order()[:PROBED_IMAGES])
    longer, settings = float(np.median(sizes.max(1))), []
    tiles = [] if data.config.axis("tile") else _tiles_for(data.dataset, longer)
    for request in requests:
        if request.is_file or request.is_untrained or request.corruption:
            settings.append(request)
            continue
        others = registry.detector(request.detector).alternatives
        options = [{}, *(other for other in others if other.keys().isdisjoint(request.options))]
        variants = [
            (runtime, precision)
            for runtime, precision in _variants(request, registry)
            if precision == request.precision
            or not precision.startswith("int8")
            or data.calibration
        ]
        settings += [
            replace(
                request,
                options=request.options | dict(more),
                size=size,
                tile=tile,
                runtime=runtime,
                precision=precision,
            )
            for tile in ([None, *tiles] if request.tile is None else [request.tile])
            for more, size, (runtime, precision) in product(
                options, [request.size] if request.size else _sizes_for(tile or longer), variants
            )
        ]
    return settings


def _sizes_for(longer: float) -> list[int | None]:
    return [*(size for size in SIZES if size <= max(LEAST_REACH, MOST_ENLARGED * longer)), None]


def _tiles_for(dataset: Dataset, longer: float) -> list[int]:
    """Ever smaller ones, for as long as the objects would be small in the last."""
    side, tiles = np.sqrt(np.median(dataset.objects.xywh[:, 2:].prod(1))), list[int]()
    for share in TILE_SHARES:
        view, tile = (
            tiles[-1] if tiles else longer,
            TILE_STEP * math.ceil(share * longer / TILE_STEP),
        )
        if (
            side * USUAL_SIZE / view < SMALL_OBJECT
            and tile >= USUAL_SIZE / 2
            and longer > USUAL_SIZE
        ):
            tiles.append(tile)
    return tiles


def _variants(request: Setting, registry: Registry) -> Iterator[tuple[str, str]]:
    """The request's own runtime and precision, and those that the runtimes offer."""
    yield request.runtime, request.precision
    named = request.runtime or registry.detector(request.detector).runtime
    for spec in [registry.runtime(named)] if named else registry.runtimes.values():
        if spec.precisions and not spec.missing(spec.requires_to_export):
            for precision in spec.precisions(request.device.partition(":")[0]):
                if request.precision in ("", precision):
                    yield spec.name, precision
