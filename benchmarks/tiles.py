"""Tiles beside SAHI, with the same detector on the same tiles.

    python benchmarks/tiles.py DATA DETECTOR [--tile 640] [--skip 54] [--precision bf16]

AP is on mosaics of nine of DATA's images. The first `--skip` are left out: the merging was tuned on
those of coco-val-150. Time is on a dense image, with a detector that only hands back its boxes.
"""

import argparse
import sys
import zlib
from functools import partial

import numpy as np
from PIL import Image

import detbench
from common import clustered_boxes, median_seconds, run_command, show
from detbench.core.dataset import Objects
from detbench.models.wrappers import OVERLAP, TiledDetector, views_of
from grids import as_dataset

ACROSS, CELL = 3, (640, 480)
SAHI_MERGES = [("GREEDYNMM", "IOS"), ("NMM", "IOS"), ("NMS", "IOS"), ("NMS", "IOU")]
HUGE = """
import numpy as np, detbench
from detbench.models.wrappers import TiledDetector
image = np.ones(({}, 10_000, 3), np.uint8)
detector = detbench.load_detector({!r}, runtime={!r}, precision={!r}, size=256)
TiledDetector(detector, 1024, 1).predict([image])
"""


def mosaics(dataset, images):
    """Pictures, and their labels."""
    pictures, columns = [], []
    for start in range(0, len(images) - ACROSS**2 + 1, ACROSS**2):
        sheet = Image.new("RGB", (ACROSS * CELL[0], ACROSS * CELL[1]), "grey")
        for place, image in enumerate(images[start : start + ACROSS**2]):
            picture = Image.fromarray(detbench.read_image(dataset.path_of(image)))
            zoom = min(np.divide(CELL, picture.size))
            corner = np.multiply(divmod(place, ACROSS), CELL)
            sheet.paste(picture.resize(np.int64(zoom * np.array(picture.size))), corner.tolist())
            own = dataset.objects.take(dataset.objects.image == image)
            xywh = own.xywh * zoom + [*corner, 0, 0]
            columns.append((np.full(len(own), len(pictures)), own.label, xywh, own.crowd))
        pictures.append(np.array(sheet))
    image, label, xywh, crowd = map(np.concatenate, zip(*columns, strict=True))
    objects = Objects.plain(image, label, xywh)
    objects.crowd[:] = crowd
    return pictures, as_dataset(len(pictures), dataset.class_names, objects)


class Remembering(detbench.Detector):
    """Runs each distinct image once, so that both sides get the very same boxes."""

    def __init__(self, detector):
        self.detector, self.class_names, self.known = detector, detector.class_names, {}

    def predict(self, images):
        keys = [zlib.crc32(image.tobytes()) for image in images]
        for key, image in zip(keys, images, strict=True):
            if key not in self.known:
                [self.known[key]] = self.detector.predict([np.ascontiguousarray(image)])
        return [self.known[key] for key in keys]


class Dense(detbench.Detector):
    class_names = tuple(map(str, range(10)))

    def __init__(self):
        self.found = clustered_boxes(100, classes=10, objects=36)
        self.found.xyxy = self.found.xyxy.clip(0, 640)

    def predict(self, images):
        return [self.found for _ in images]


def with_sahi(detector, tile, image, merge=SAHI_MERGES[0], floor=0.0):
    from unittest import mock

    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):
        def load_model(self):
            self.model = detector

        def perform_inference(self, image):
            self._original_predictions = detector.predict([image])[0]

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list, full_shape_list
        ):
            found = self._original_predictions
            found = found[
                (found.scores >= floor) & (found.xyxy[:, 2:] > found.xyxy[:, :2].clip(0)).all(1)
            ]
            rows = zip(
                found.xyxy.clip(0).tolist(),
                found.scores.tolist(),
                found.labels.tolist(),
                strict=True,
            )
            shift, shape = (
                np.ravel(pair).tolist() for pair in (shift_amount_list, full_shape_list)
            )
            place = {"shift_amount": shift, "full_shape": shape}
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box, label, str(label), score=score, **place)
                    for box, score, label in rows
                ]
            ]

    same_tiles = views_of(image.shape[1], image.shape[0], tile)[1:].astype(int).tolist()
    with mock.patch("sahi.slicing.get_slice_bboxes", return_value=same_tiles):
        result = get_sliced_prediction(
            image,
            Model(confidence_threshold=0.3),  # or it changes the merge itself
            tile,
            tile,
            OVERLAP,
            OVERLAP,
            postprocess_type=merge[0],
            postprocess_match_metric=merge[1],
            verbose=0,
        )
    rows = [(p.bbox.to_xyxy(), p.score.value, p.category.id) for p in result.object_prediction_list]
    return detbench.Detections(*zip(*rows, strict=True))


def scored(dataset, class_names, found):
    collector = detbench.Collector(dataset, class_names)
    collector.add(list(dataset.image_ids), found)
    return detbench.evaluate(dataset, collector.predictions()).resampled()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("detector")
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--skip", type=int, default=54)
    parser.add_argument("--runtime", default="openvino")
    parser.add_argument("--precision", default="bf16")
    arguments = parser.parse_args()
    source, tile = detbench.load_dataset(arguments.data), arguments.tile
    pictures, dataset = mosaics(source, source.seeded_order()[arguments.skip :])
    how = {"runtime": arguments.runtime, "precision": arguments.precision}
    detector = Remembering(detbench.load_detector(arguments.detector, **how))
    found = {
        "detbench": TiledDetector(detector, tile, 1).predict(pictures),
        "no tiles": detector.predict(pictures),
    }
    for merge in SAHI_MERGES:
        for floor in 0, 0.3:
            name = "SAHI {} {}, ".format(*merge) + f"from score {floor}"
            found[name] = [with_sahi(detector, tile, image, merge, floor) for image in pictures]
    scores = {name: scored(dataset, detector.class_names, boxes) for name, boxes in found.items()}
    show(
        {"merge": name, "AP": 100 * own.interval().value}
        | {
            f"lead {end}": 100 * value
            for end, value in (scores["detbench"] - own).interval()._asdict().items()
        }
        for name, own in scores.items()
    )

    image, dense = np.zeros((3000, 4000, 3), np.uint8), Dense()
    contenders = {"detbench": partial(TiledDetector(dense, 640, 1).predict, [image])}
    for merge in SAHI_MERGES[0], SAHI_MERGES[-1]:
        contenders["SAHI {} {}".format(*merge)] = partial(with_sahi, dense, 640, image, merge)
    show([{name: 1000 * seconds for name, seconds in median_seconds(contenders, 5).items()}])
    for megapixels in 10, 100:
        script = HUGE.format(100 * megapixels, arguments.detector, *how.values())
        seconds, peak = run_command([sys.executable, "-c", script])
        show([{"megapixels": megapixels, "seconds": seconds, "peak_mb": peak}])


if __name__ == "__main__":
    main()
