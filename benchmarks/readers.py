"""Loading every format of labels at two sizes, and a detector's work on a 12-megapixel image.

python benchmarks/readers.py [FORMAT...]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import detbench
from common import median_seconds, scratch, show

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.label_writers import WRITERS, random_pictures

SIZES, OBJECTS = (5000, 50_000), 8


def main():
    pictures, lines = {size: random_pictures(0, size, OBJECTS) for size in SIZES}, []
    for name in sys.argv[1:] or WRITERS:
        with scratch() as folder:
            for size in SIZES:
                WRITERS[name](Path(folder, str(size)), pictures[size])
            work = {size: partial(detbench.load_dataset, Path(folder, str(size))) for size in SIZES}
            small, large = median_seconds(work, 3).values()
        lines.append({"format": name, "5,000": small, "50,000": large, "ratio": large / small})
    show(lines)
    detbench.keep_freed_memory()
    with scratch() as folder:
        small = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
        Image.fromarray(small).resize((4000, 3000)).save(path := Path(folder, "large.jpg"))
        work = {"read_image": partial(detbench.read_image, path)}
        for name in ("fcos-r50", "yolov8n", "detr-r50"):
            detector = detbench.load_detector(name, "untrained")
            work[f"{name} preprocess"] = partial(detector.preprocess, [detbench.read_image(path)])
        show([median_seconds(work, 5)])


if __name__ == "__main__":
    main()
