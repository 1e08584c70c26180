"""Seeded datasets: labels alone, or images of coloured rectangles."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import detbench

COLOUR_PLUGIN = Path(__file__).with_name("colour_plugin.py")
DETBENCH = str(Path(sys.executable).with_name("detbench"))
# The same, without the extra calls and second tries that tests have no use for.
BRIEF_DETBENCH = [
    sys.executable,
    "-c",
    "from detbench.runs import runner; runner.CALL_TARGETS, runner.RETIMINGS = (), 0\n"
    "from detbench.commands.entry import main; main()",
]
COLOURS = ("red", "green", "blue")


def paint_dataset(folder, count, names=COLOURS, seed=0, file="labels.json"):
    """Images of two shapes, each with up to three rectangles of different colours."""
    rng = np.random.default_rng(seed)
    images, annotations = [], []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        height, width = (96, 150) if number % 3 else (144, 90)
        pixels = np.full((height, width, 3), 40, np.uint8)
        for band, label in enumerate(rng.permutation(3)[: rng.integers(1, 4)].tolist()):
            w, h = int(rng.integers(20, 50)), int(rng.integers(16, height // 3 - 4))
            x, y = int(rng.integers(0, width - w)), band * height // 3 + 2
            pixels[y : y + h, x : x + w, label] = rng.integers(150, 256)
            annotations.append({"image_id": number, "category_id": label, "bbox": [x, y, w, h]})
        name = f"{seed}-{number}.png"
        Image.fromarray(pixels).save(folder / name)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    categories = [{"id": label, "name": name} for label, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / file).write_text(json.dumps(content))
    return folder


def awkward_scene(seed):
    """COCO labels and results full of ties, crowds, border areas and empty images, shuffled."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(50)[: rng.integers(1, 8)].tolist()

    def box():
        return [
            *(8 * rng.integers(0, 6, 2)).tolist(),
            *rng.choice([0, 16, 32, 40, 96, 100], 2).tolist(),
        ]

    annotations, results = [], []
    for number in range(rng.integers(0, 40)):
        own = box()
        annotations.append(
            {
                "id": number + 1,
                "image_id": int(rng.choice(ids)),
                "category_id": int(rng.integers(1, 4)),
                "bbox": own,
                "area": own[2] * own[3] * float(rng.choice([1, 1, 0.6])),
                "iscrowd": int(rng.random() < 0.15),
            }
        )
    for _ in range(rng.integers(1, 300)):
        like = {
            "image_id": int(rng.choice(ids)),
            "category_id": int(rng.integers(1, 5)),
            "bbox": box(),
        }
        like = (
            annotations[rng.integers(len(annotations))]
            if annotations and rng.random() < 0.6
            else like
        )
        moved = np.add(like["bbox"], rng.choice([0, 0, 2, 5.3], 4)).tolist()
        ids_of = {key: like[key] for key in ("image_id", "category_id")}
        results.append({**ids_of, "bbox": moved, "score": round(float(rng.normal()), 1)})
    truth = {
        "info": {},
        "images": [
            {"id": each, "file_name": f"{each}.jpg", "width": 160, "height": 160} for each in ids
        ],
        "categories": [{"id": each, "name": f"class {each}"} for each in range(1, 5)],
        "annotations": annotations,
    }
    return truth, results


def loaded(truth, results):
    """As a dataset and its predictions, through a file in the working folder."""
    Path("truth.json").write_text(json.dumps(truth))
    dataset = detbench.load_dataset("truth.json")
    return dataset, detbench.load_predictions(results, dataset)


def one_image(objects, predictions, names=("cat", "dog")):
    """From (class, xywh) objects and (class, xywh, score) predictions."""
    truth = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "categories": [{"id": name, "name": name} for name in names],
        "annotations": [{"image_id": 1, "category_id": name, "bbox": box} for name, box in objects],
    }
    results = [{"image_id": 1, "category_id": n, "bbox": b, "score": s} for n, b, s in predictions]
    return loaded(truth, results)


def clustered_boxes(seed, count, classes=3, dtype=np.float32):
    rng = np.random.default_rng(seed)
    seeds = np.hstack([rng.uniform(-50, 300, (12, 2)), rng.uniform(20, 120, (12, 2))])
    xywh = seeds[rng.integers(0, 12, count)] + rng.normal(0, 8, (count, 4))
    xywh[:, 2:] = xywh[:, 2:].clip(0) * (rng.random((count, 1)) > 0.03)
    xyxy, scores = detbench.boxes.xywh_to_xyxy(xywh), (rng.permutation(count) + 1) / (count + 1)
    return detbench.Detections(
        xyxy.astype(dtype), scores.astype(dtype), rng.integers(0, classes, count)
    )
