"""What finding groups and leaks costs.

    python benchmarks/similarity.py IMAGES [COUNT...]

Each count makes a test and a training split of that size: distinct 640 by 480 mosaics of random
crops from the folder IMAGES. A fifth of the test images are frames of videos, and 1% are copies.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
from PIL import Image

import detbench
from common import DETBENCH, run_command, scratch, show
from detbench.core.threads import in_blocks
from detbench.data.image_files import list_files
from detbench.data.image_summaries import summarise
from detbench.data.loading import Source
from detbench.data.similarity.groups import find_groups
from detbench.data.similarity.leaks import find_leaks

PLUGIN = Path(__file__).with_name("stand_ins.py")
FRAMES, OBJECTS, MOST_RUN = 20, 7, 5000


def scene(sources, seed, frame=0):
    """A mosaic and its boxes, both moved by two pixels a frame."""
    rng, canvas = np.random.default_rng(seed), Image.new("RGB", (700, 480))
    for corner in ((0, 0), (350, 0), (0, 240), (350, 240)):
        left, top = rng.integers(0, 350, 2).tolist()
        source = sources[rng.integers(len(sources))]
        canvas.paste(source.crop((left, top, left + 350, top + 240)), corner)
    xywh = np.hstack([rng.uniform(40, 340, (OBJECTS, 2)), rng.uniform(20, 140, (OBJECTS, 2))])
    xywh[:, 0] -= 2 * frame
    return canvas.crop((2 * frame, 0, 2 * frame + 640, 480)), xywh, rng.integers(0, 10, OBJECTS)


def write_split(folder, split, sources, scenes):
    (folder / split).mkdir(parents=True)

    def write(number):
        image, xywh, labels = scene(sources, *scenes[number])
        image.save(folder / split / f"{number}.jpg", quality=75 + len(split))
        rows = zip(xywh.tolist(), labels.tolist(), strict=True)
        return [{"image_id": number, "bbox": box, "category_id": label} for box, label in rows]

    numbers = range(len(scenes))
    size = {"width": 640, "height": 480}
    labels = {
        "annotations": [row for rows in in_blocks(write, numbers, 64) for row in rows],
        "images": [{"id": n, "file_name": f"{split}/{n}.jpg", **size} for n in numbers],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(10)],
    }
    (folder / f"{split}.json").write_text(json.dumps(labels))
    return folder / f"{split}.json"


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def measure(folder, sources, count):
    os.environ["DETBENCH_CACHE"] = str(folder / "cache")
    videos, copies = count // 5 // FRAMES, count // 100
    frames = [(2 * count + video, frame) for video in range(videos) for frame in range(FRAMES)]
    stills = [(count - copies + number, 0) for number in range(count - len(frames))]
    train = write_split(folder, "train", sources, [(number, 0) for number in range(count)])
    test = write_split(folder, "test", sources, frames + stills)

    dataset = detbench.load_dataset(test)
    line = {"images": count}
    _, line["read_train_once_s"] = timed(summarise, detbench.load_dataset(train).paths())
    _, line["read_test_s"] = timed(summarise, dataset.paths())
    grouping, line["groups_s"] = timed(find_groups, dataset)
    leaks, line["leaks_s"] = timed(find_leaks, Source(test), dataset, lambda text: None)
    line["groups"] = f"{grouping.size} of {videos + len(stills)}"
    line["leaks"] = f"{len(leaks)} of {copies}"
    if count <= MOST_RUN:
        command = DETBENCH, "run", "--plugin", PLUGIN, "--detector", "sleeps-20ms", "--data", test
        line["run_s"], _ = run_command([*command, "--out", folder / "run"])
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("counts", nargs="*", type=int, default=[500, 5000, 50_000])
    arguments = parser.parse_args()
    pixels = map(detbench.read_image, list_files(arguments.images))
    sources = [Image.fromarray(image).resize((700, 600)) for image in pixels]
    lines = []
    for count in (200, *arguments.counts):  # the first loads the compiled kernels
        with scratch() as folder:
            lines.append(measure(Path(folder), sources, count))
    show(lines[1:])


if __name__ == "__main__":
    main()
