"""A folder of YOLO txt predictions: class, centre and size as fractions, then a score."""

from pathlib import Path

import numpy as np

from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.core.images import photo_size
from detbench.datasets.classes import require_common_class
from detbench.datasets.ids import UNKNOWN, find_images
from detbench.datasets.image_files import by_name, list_files
from detbench.datasets.yolo import read_rows, rows_to_columns

NAMES_FILE = "classes.txt"


def read_yolo_predictions(folder: Path, dataset: Dataset) -> Predictions:
    """Class numbers mean the lines of `classes.txt` if it is there, else the dataset's ids."""
    if (folder / "labels").is_dir() and not next(folder.glob("*.txt"), None):
        folder = folder / "labels"
    files = by_name(path for path in list_files(folder, (".txt",)) if Path(path).name != NAMES_FILE)
    if not files:
        raise DetbenchError(f"{folder}: holds no YOLO .txt predictions")
    positions = find_images(list(files), dataset.image_ids, dataset.files, folder)
    if UNKNOWN in positions:
        stray = list(files.values())[int(np.argmax(positions == UNKNOWN))]
        raise DetbenchError(f"{stray}: no single image of {dataset.name} has this stem")

    if (folder / NAMES_FILE).is_file():
        names = [line.strip() for line in read_text(folder / NAMES_FILE).rstrip().splitlines()]
        labels = require_common_class(names, dataset, str(folder / NAMES_FILE))
    else:
        numbered = {c.id: c.label for c in dataset.categories if c.id is not None}
        if not numbered or set(numbered) != set(range(len(numbered))):
            raise DetbenchError(
                f"{folder}: {dataset.name} does not number its classes from 0, so add "
                f"{NAMES_FILE} with the model's class names, one a line"
            )
        labels = np.array([numbered[number] for number in range(len(numbered))])

    sizes = [
        dataset.sizes[at] if dataset.sizes[at].all() else photo_size(dataset.path_of(at))
        for at in positions
    ]
    rows = [read_rows(file, len(labels), scored=True) for file in files.values()]
    image, label, xywh, scores = rows_to_columns(rows, np.array(sizes))
    found = Predictions(image=image, label=label, xywh=xywh, scores=scores, dataset=dataset)
    return found.renumbered(images=positions, labels=labels)
