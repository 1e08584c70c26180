"""A YOLO bundle beside ultralytics' own exports of the same weights, at score 0.25.

    python benchmarks/bundles.py WEIGHTS.pt DATA [--size 640] [--precision bf16]

Every contender gets fresh processes, in turn. The first box is timed from the process's start. On
OpenVINO ultralytics leaves the precision to the runtime, so give bf16 if the CPU has it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from PIL import Image

import detbench
from common import scratch, show

OURS = """
import detbench
detector, read = detbench.load_detector(sys.argv[1]), detbench.read_image
call = lambda image: len(detector.predict([image])[0])
"""
THEIRS = """
from cv2 import imread as read
from ultralytics import YOLO
model = YOLO(sys.argv[1], task="detect")
call = lambda image: len(model.predict(image, conf=0.25, verbose=False)[0].boxes)
"""
METER = """
call(read(sys.argv[2]))
first = time.time()
times, boxes = [], 0
for path in sys.argv[2:]:
    image = read(path)
    start = time.perf_counter()
    boxes += call(image)
    times.append(time.perf_counter() - start)
peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print([first, 1000 * sorted(times)[len(times) // 2], int(peak) / 1024, boxes / len(times)])
"""


def measured(code, model, images):
    start = time.time()
    command = [sys.executable, "-c", f"import sys, time{code}{METER}", model, *images]
    first, call_ms, peak_mb, boxes = json.loads(subprocess.check_output(command).splitlines()[-1])
    return {"call_ms": call_ms, "first_box_s": first - start, "peak_mb": peak_mb, "boxes": boxes}


def their_export(arguments, folder, kind, shape):
    from ultralytics import YOLO

    folder.mkdir()
    return YOLO(shutil.copy(arguments.weights, folder)).export(format=kind, imgsz=shape)


def our_bundle(arguments, folder, runtime, precision, padding):
    run = detbench.run(
        detector=arguments.weights,
        data=arguments.data,
        limit=16,
        runtime=runtime,
        precision=precision,
        size=arguments.size,
        nms="deploy",
        option={"padding": padding},
        no_timing=True,
        out=folder / "run",
    )
    return detbench.export(run, out=folder / "bundle")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("data")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    detbench.opt_out()
    images = list(map(str, detbench.load_dataset(arguments.data).paths()))[:80]
    width, height = detbench.photo_size(images[0])
    fitted = [round(side * arguments.size / max(width, height)) for side in (height, width)]
    with scratch() as name:
        folder, models = Path(name), {}
        Image.open(images[0]).resize((4000, 3000)).save(large := folder / "large.jpg")
        engines = ("openvino", "openvino", arguments.precision), ("onnxruntime", "onnx", "fp32")
        for runtime, kind, precision in engines:
            for how, shape in ("default", arguments.size), ("fitted", fitted):
                made = their_export(arguments, folder / f"{kind}-{how}", kind, shape)
                models[runtime, f"ultralytics, {how} shape"] = THEIRS, made
            for padding in "val", "tight":
                place = folder / f"{runtime}-{padding}"
                made = our_bundle(arguments, place, runtime, precision, padding)
                models[runtime, f"bundle, padding={padding}"] = OURS, made
        for label, paths in ("the data's images", images), ("12 megapixels", [large] * 15):
            lines = [
                {"runtime": runtime, label: contender, **measured(*model, paths)}
                for _ in range(arguments.rounds)
                for (runtime, contender), model in models.items()
            ]
            show(pd.DataFrame(lines).groupby(["runtime", label], sort=False).median().reset_index())


if __name__ == "__main__":
    main()
