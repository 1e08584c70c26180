"""Describe a run's dataset, and warn of anything in it that limits the results."""

from collections.abc import Sequence

from detbench.core.errors import counted, some_of
from detbench.data.built_in import SAMPLE_DATASET_NOTE
from detbench.metrics.protocols import COCO_CAP
from detbench.reports.figures import in_groups, too_few_groups
from detbench.runs.row import Row
from detbench.runs.store.manifest import Manifest


def data_line(manifest: Manifest) -> str:
    """Describe a run's data in a sentence or two: its name, split, format, size and grouping."""
    data = manifest.data
    images = counted(data.images, "image")
    if data.sampled_from:
        images = f"a seeded sample of {data.images:,} of {data.sampled_from:,} images"
    line = f"{data.name} {data.split}".rstrip()
    line += f" ({data.format}), {images}" if data.format else f", {images}"
    if data.groups is not None and data.groups < data.images:
        line += f" {in_groups(data.groups, data.group_sources)}"
    line += "."
    if data.max_detections != COCO_CAP:
        line += f" AP counts up to {data.max_detections:,} boxes per image and class."
    return f"{line} {SAMPLE_DATASET_NOTE}" if manifest.config.data == "sample" else line


def data_notes(rows: Sequence[Row]) -> list[str]:
    """Return the warnings that hold for all of these rows, which must share one dataset.

    They cover classes that a sample lacks, images that leak from a training split, and too few
    groups of related images for a confidence interval.
    """
    # The rows may come from several runs, so take the one that found the most leaked images.
    row = max(rows, key=lambda row: sum(row.manifest.data.leaks.values()))
    data = row.manifest.data
    notes = list(data.notes)
    if data.unsampled_classes:
        notes.append(f"The sample has no object of {some_of(data.unsampled_classes, 12)}.")
    if data.leaks:
        copies = sum(data.leaks.values())
        leak = f"{copies:,} of the images are also in {' or '.join(data.leaks)}"
        if len(row.judged_images) < data.images:
            consequence = f"Verdicts and clean AP are from the other {len(row.judged_images):,}"
        else:
            consequence = "Too few others are left, so AP flatters any model that learnt from them"
        notes.append(f"{leak}; `detbench inspect` lists them. {consequence}.")
    lacks_interval = any(row.is_scored and not row.accuracy.ap.has_bounds for row in rows)
    if lacks_interval and data.groups is not None and data.groups < data.images:
        notes.append(too_few_groups(data.groups))
    return notes
