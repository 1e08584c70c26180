"""`detbench.nms` beside torchvision's `batched_nms` and ensemble-boxes' Soft-NMS.

    python benchmarks/nms.py [RUN:ROW...]

Each row of a run adds its real candidates: one image's, or several images' laid over each other
until there are enough.
"""

import sys

import numpy as np
import torch
from ensemble_boxes import soft_nms
from torchvision.ops import batched_nms

import detbench
from common import clustered_boxes, median_seconds, show
from detbench.runs.run import select_rows

COUNTS = (300, 3000, 30_000)


def greedy(name, found, cap=300):
    tensors = [torch.from_numpy(column) for column in (found.xyxy, found.scores, found.labels)]
    contenders = {
        "ours": lambda: detbench.nms(found, iou=0.7, max_detections=cap),
        "peer": lambda: batched_nms(*tensors, 0.7)[:cap],
    }
    return line(name, found, cap, median_seconds(contenders, 7, calls=max(1, 6000 // len(found))))


def soft(found):
    unit = (found.xyxy / found.xyxy.max()).clip(0, 1)
    contenders = {
        "ours": lambda: detbench.nms(found, "soft-gaussian"),
        "peer": lambda: soft_nms(
            [unit], [found.scores], [found.labels], 2, sigma=0.5, thresh=0.001
        ),
    }
    return line("Soft-NMS, Gaussian", found, None, median_seconds(contenders, 3))


def line(name, found, cap, seconds):
    times = {f"{who}_us": 1e6 * own for who, own in seconds.items()}
    return {
        "case": name,
        "boxes": len(found),
        "cap": cap,
        **times,
        "ratio": seconds["peer"] / seconds["ours"],
    }


def real(row, count):
    images = sorted(
        row.stored.candidates(np.arange(len(row.dataset))).images, key=len, reverse=True
    )
    enough = np.searchsorted(np.cumsum([len(each) for each in images]), count) + 1
    found = detbench.Detections.concatenate(images[:enough])
    return found[np.sort(np.argsort(-found.scores)[:count])]


def main():
    lines = [greedy("clustered", clustered_boxes(count)) for count in COUNTS]
    for row in (row for written in sys.argv[1:] for row in select_rows(written)):
        lines += [greedy(row.label.detector, real(row, count)) for count in COUNTS]
    for count in COUNTS:
        lines.append(greedy("no cap", clustered_boxes(count), None))
        lines.append(greedy("one class, no cap", clustered_boxes(count, classes=1), None))
        lines.append(greedy("dense crowd, no cap", clustered_boxes(count, 1, count // 3), None))
    show(lines + [soft(clustered_boxes(count)) for count in COUNTS[:2]])


if __name__ == "__main__":
    main()
