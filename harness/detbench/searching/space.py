"""Fill in the axes that a search was not given."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from detbench.datasets.image_files import image_sizes
from detbench.measure.data import RunData
from detbench.plugin.registry import Registry
from detbench.plugin.setting import Setting

SIZES = (256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536)
MOST_ENLARGED, LEAST_REACH = 2, 640
PROBED_IMAGES = 32


def filled_in(requests: Sequence[Setting], data: RunData, registry: Registry) -> list[Setting]:
    """Each request, and every way to fill what it leaves open."""
    sizes, settings = _sizes_for(data), []
    for request in requests:
        if request.is_file or request.is_untrained:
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
                runtime=runtime,
                precision=precision,
            )
            for more, size, (runtime, precision) in product(
                options, [request.size] if request.size else [*sizes, None], variants
            )
        ]
    return settings


def _sizes_for(data: RunData) -> list[int]:
    probed = data.dataset.seeded_order()[:PROBED_IMAGES]
    longer = np.median(image_sizes(data.dataset, probed).max(1))
    return [size for size in SIZES if size <= max(LEAST_REACH, MOST_ENLARGED * longer)]


def _variants(request: Setting, registry: Registry) -> Iterator[tuple[str, str]]:
    """The request's own runtime and precision, and those that the runtimes offer."""
    yield request.runtime, request.precision
    named = request.runtime or registry.detector(request.detector).runtime
    for spec in [registry.runtime(named)] if named else registry.runtimes.values():
        if spec.precisions and not spec.missing(spec.requires_to_export):
            for precision in spec.precisions(request.device.partition(":")[0]):
                if request.precision in ("", precision):
                    yield spec.name, precision
