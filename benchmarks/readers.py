"""Loading YOLO and VOC labels at two sizes, and a detector's work on a 12-megapixel image.

python benchmarks/readers.py
"""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import detbench
from common import median_seconds, scratch, show

CORNERS = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
VOC_OBJECT = f"<object><name>cat</name><bndbox>{CORNERS}</bndbox></object>"
VOC_SIZE = "<size><width>64</width><height>48</height></size>"


def write_sets(folder, images):
    """Eight objects an image, in both formats."""
    for name in ("yolo/images", "yolo/labels", "voc/Annotations"):
        (folder / name).mkdir(parents=True)
    (folder / "voc/JPEGImages").symlink_to(folder / "yolo/images")
    (folder / "yolo/data.yaml").write_text("val: images\nnames: [cat]")
    Image.new("RGB", (64, 48)).save(folder / "photo.jpg")
    image, xml = (folder / "photo.jpg").read_bytes(), VOC_SIZE + VOC_OBJECT * 8
    for number in range(images):
        (folder / f"yolo/images/{number}.jpg").write_bytes(image)
        (folder / f"yolo/labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2\n" * 8)
        (folder / f"voc/Annotations/{number}.xml").write_text(f"<annotation>{xml}</annotation>")


def main():
    for images in (5000, 50_000):
        with scratch() as folder:
            write_sets(Path(folder), images)
            work = {
                kind: partial(detbench.load_dataset, Path(folder, kind)) for kind in ("yolo", "voc")
            }
            show([{"images": images, **median_seconds(work, 1)}])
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
