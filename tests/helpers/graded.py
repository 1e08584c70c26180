"""Models and labels on which the score threshold matters, and that export without torch."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from helpers.graphs import write_graph
from helpers.scenes import COLOURS, paint_dataset


def paint_graded(folder, count, seed=0):
    """Painted rectangles, of which the dimmer ones are less and less often labelled."""
    paint_dataset(folder, count, seed=seed)
    labels = json.loads((folder / "labels.json").read_text())
    rng = np.random.default_rng(seed)

    def stays(annotation):
        image = np.array(Image.open(folder / labels["images"][annotation["image_id"]]["file_name"]))
        return image[..., annotation["category_id"]].max() > rng.uniform(130, 215)

    labels["annotations"] = list(filter(stays, labels["annotations"]))
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder


def write_model(path, looseness=0, gain=1.0, **constants):
    """An ONNX detector whose score is a rectangle's brightness, and whose boxes are this loose."""
    write_graph(path, gain=gain, past_the_end=[0, 0, 1 + looseness, 1 + looseness], **constants)
    Path(path).with_name("classes.txt").write_text("\n".join(COLOURS))
    return str(path)
