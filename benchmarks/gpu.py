"""Each main family on a GPU, beside its vendor's stock code, as a table to publish.

    python benchmarks/gpu.py [--data DATA] [--detector NAME[=WEIGHTS]...] [--out results/gpu]

Nothing is downloaded. A family whose weights are not cached runs untrained, and then both sides
time preprocessing and networks alone. Images are stretched to one camera's 640 x 480, so that a
compiling runtime builds once. It exits 1 if a row fails, or its fp32 AP is not the CPU's.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import detbench
from common import scratch
from detbench.models.registry import Registry
from detbench.reports.blocks import Table, to_markdown
from detbench.reports.figures import figure, points
from runtimes import in_fresh_process

CAMERA, SAME_AP = (640, 480), 0.0005
PAIRS = [
    ("torch", ["fp32", "fp16"]),
    ("onnxruntime", ["fp32", "fp16"]),
    ("torch-compile", ["fp16"]),
    ("tensorrt", ["fp16"]),
]


def from_one_camera(dataset, folder):
    images, objects = [], dataset.objects
    zooms = np.divide(CAMERA, [detbench.photo_size(path) for path in dataset.paths()])
    for number, path in enumerate(dataset.paths()):
        Image.fromarray(detbench.read_image(path)).resize(CAMERA).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
    xywh = objects.xywh * np.tile(zooms[objects.image], 2)
    columns = {"image_id": objects.image, "category_id": objects.label, "bbox": xywh.tolist()}
    labels = {
        "images": images,
        "annotations": pd.DataFrame(columns | {"iscrowd": 1 * objects.crowd}).to_dict("records"),
        "categories": [{"id": at, "name": name} for at, name in enumerate(dataset.class_names)],
    }
    (folder.parent / "labels.json").write_text(json.dumps(labels))
    return {"data": folder.parent / "labels.json", "images": folder}


def main_families():
    specs = (spec for spec in Registry().detectors.values() if spec.default and not spec.missing())
    return [spec.name if spec.weights.cached() else f"{spec.name}=untrained" for spec in specs]


def milliseconds(row):
    stages = row.latency.stages
    is_whole = row.latency.p50.is_known
    return row.latency.p50.value if is_whole else stages["preprocess"] + stages["network"]


def lines_of(entry, data, out, arguments):
    """A line for each setting that ran, and the rows that are at fault."""
    common = {"detector": entry, "size": arguments.size}
    run = detbench.run(**common, **data, device="cpu", no_timing=True, out=out)
    on_cpu = run.rows[0].accuracy.ap.value
    for runtime, precisions in PAIRS:
        if runtime in arguments.runtime and not Registry().runtime(runtime).missing():
            how = {"device": arguments.device, "runtime": runtime, "precision": precisions}
            run = detbench.run(add_to=f"{out}:1", repeats=1, **how)
    stock, lines, faults = in_fresh_process(entry, "stock", arguments), [], []
    for row in run.rows:
        ap, setting = row.accuracy.ap.value, row.setting
        if row.status == "failed" or (setting.precision == "fp32" and abs(ap - on_cpu) > SAME_AP):
            faults.append(row)
        if row.latency.stages:
            ms, how = milliseconds(row), f"{setting.runtime} {setting.precision}"
            figures = map(figure, (ms, stock, stock / ms, row.memory.gpu_peak_mb))
            lines.append([Path(entry).name, how, points(ap), points(on_cpu), *figures])
    return lines, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="sample")
    parser.add_argument("--limit", type=int, default=50)
    parser.add_argument("--detector", nargs="+")
    parser.add_argument("--runtime", nargs="+", default=list(dict(PAIRS)))
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("results/gpu"))
    arguments, lines, faults = parser.parse_args(), [], []
    os.environ["DETBENCH_OFFLINE"] = "1"
    dataset = detbench.load_dataset(arguments.data, limit=arguments.limit)
    with scratch() as name:
        arguments.images = Path(name, "images")
        arguments.images.mkdir()
        data = from_one_camera(dataset, arguments.images)
        for number, entry in enumerate(arguments.detector or main_families()):
            more_lines, more_faults = lines_of(entry, data, Path(name, str(number)), arguments)
            lines += more_lines
            faults += [f"{row}: {[caveat.text for caveat in row.caveats]}" for row in more_faults]
    hardware = next(iter(detbench.cuda_devices().values()), arguments.device)
    about = f"{hardware}, batch 1, {arguments.size} px, on {len(dataset)} images of {dataset.name}."
    headers = ["detector", "setting", "AP", "AP on the CPU", "ms", "stock ms", "ratio", "GPU MB"]
    print(text := to_markdown([about, Table(headers, lines, left=2)]))
    detbench.write_file(arguments.out / "results.md", text)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
