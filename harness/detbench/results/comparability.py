"""Whether two rows' figures may be set beside each other."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from detbench.core.errors import DetbenchError
from detbench.results.row import Row


class Obstacle(Enum):
    """Why a figure cannot be compared."""

    OTHER_IMAGES = auto()
    OTHER_LABELS = auto()
    OTHER_HARDWARE = auto()
    NOT_TIMED = auto()
    FEW_IMAGES = auto()
    FEW_REPEATS = auto()


def data_obstacle(first: Row, second: Row) -> Obstacle | None:
    """What keeps two rows' accuracy from being compared, if anything."""
    one, other = first.manifest.data, second.manifest.data
    if one.labels_sha256 != other.labels_sha256:
        same_ids = list(first.dataset.image_ids) == list(second.dataset.image_ids)
        return Obstacle.OTHER_LABELS if same_ids else Obstacle.OTHER_IMAGES
    if len({one.images_sha256, other.images_sha256} - {""}) > 1:
        return Obstacle.OTHER_IMAGES
    return None


def require_same_data(rows: Sequence[Row], purpose: str) -> None:
    """Refuse rows that were not all scored on the same images and labels."""
    # A run of predictions alone has no hash of its images, so it cannot stand for the rest.
    reference = max(rows, key=lambda row: bool(row.manifest.data.images_sha256))
    for row in rows:
        if obstacle := data_obstacle(reference, row):
            what = "images" if obstacle is Obstacle.OTHER_IMAGES else "labels or classes"
            raise DetbenchError(
                f"{reference.run_folder} and {row.run_folder} cannot {purpose}: the {what} differ"
            )


def rival_hardware(rows: Iterable[Row]) -> tuple[Row, Row] | None:
    """Two timed rows from different machines, if any are. One machine's CPU and GPUs agree."""
    first_on: dict[str, Row] = {}
    for row in rows:
        if not row.latency.samples:
            continue
        host = first_on.setdefault("", row)
        if _processor(host) != _processor(row):
            return host, row
        same_device = first_on.setdefault(row.setting.device, row)
        if same_device.execution.hardware != row.execution.hardware:
            return same_device, row
    return None


def _processor(row: Row) -> str:
    return row.execution.hardware.partition(" + ")[0]
