"""Fine-tuning beside an earlier release of detbench, and beside ultralytics' own trainer.

    python benchmarks/training.py DATA EARLIER [--size 320]

EARLIER is that release's `detbench` command. It trains for its published epochs. This one gets half
of that wall time, and three quarters with bf16 turned off. ultralytics gets as long as our YOLOv8n
took. Wall time is from the process's start, with validation. AP is the best checkpoint's, on `val`.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import detbench
from common import DETBENCH, run_command, scratch, show

EPOCHS = {"yolov8n=scratch": 40, "fcos-r50=timm:resnet18.a1_in1k": 8}
IN_STEPS = 0.8  # of the wall time; starting and validating take the rest
WITHOUT_BF16 = """
from detbench.commands.entry import main
from detbench_plugins.pytorch import training_loop
training_loop.has_bf16 = lambda: False
main()
"""
ULTRALYTICS = """
import os, sys, detbench
from unittest import mock
detbench.opt_out()
import torch, ultralytics
data, size, hours, out = sys.argv[1:]
model = ultralytics.YOLO("yolov8n.yaml")
# It would leave a core idle, validate after every epoch, and download a font.
model.add_callback("on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
with mock.patch("ultralytics.data.utils.check_font"):
    model.train(data=data, imgsz=int(size), time=float(hours), project=out, val=False, plots=False)
"""


def trained(command, detector, data, size, *budget):
    with scratch() as out:
        flags = "--detector", detector, "--data", data, "--size", size, *budget, "--out", out
        seconds, _ = run_command([*command, "train", *map(str, flags)])
        record = json.loads(next(Path(out).glob("*/training.json")).read_text())
    return {"seconds": seconds, "AP": 100 * record["val_ap"], "reached": record["status"][:10]}


def write_as_yolo(data, folder):
    for split in "train", "val":
        dataset = detbench.load_dataset(data, split=split)
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
        for image in range(len(dataset)):
            path, own = dataset.path_of(image), dataset.objects.take(dataset.objects.image == image)
            (folder / "images" / split / path.name).symlink_to(path.absolute())
            cxcywh = detbench.boxes.xyxy_to_cxcywh(detbench.boxes.xywh_to_xyxy(own.xywh))
            rows = np.column_stack([own.label, cxcywh / (detbench.photo_size(path) * 2)])
            np.savetxt(folder / "labels" / split / f"{path.stem}.txt", rows, "%g")
    described = {"path": str(folder), "train": "images/train", "val": "images/val"}
    (folder / "data.yaml").write_text(json.dumps(described | {"names": list(dataset.class_names)}))
    return folder / "data.yaml"


def by_ultralytics(data, size, seconds):
    with scratch() as name:
        labels, hours = write_as_yolo(data, Path(name, "set")), seconds / 3600
        took, _ = run_command(
            [sys.executable, "-c", ULTRALYTICS, labels, str(size), str(hours), name]
        )
        weights = str(Path(name, "train/weights/best.pt"))
        run = detbench.run(detector=weights, data=data, no_timing=True, out=Path(name, "run"))
        return {"seconds": took, "AP": 100 * run.rows[0].accuracy.ap.value}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("earlier")
    parser.add_argument("--size", type=int, default=320)
    data, earlier, size = vars(parser.parse_args()).values()
    for detector, epochs in EPOCHS.items():
        rows = {"earlier": trained([earlier], detector, data, size, "--epochs", epochs)}
        for name, command, share in (
            ("bf16", [DETBENCH], 0.5),
            ("fp32", [sys.executable, "-c", WITHOUT_BF16], 0.75),
        ):
            minutes = IN_STEPS * share * rows["earlier"]["seconds"] / 60
            rows[name] = trained(command, detector, data, size, "--minutes", minutes)
        show({"detector": detector, "trainer": name, **row} for name, row in rows.items())
        if detector.startswith("yolo"):
            show(
                [{"trainer": "ultralytics", **by_ultralytics(data, size, rows["bf16"]["seconds"])}]
            )


if __name__ == "__main__":
    main()
