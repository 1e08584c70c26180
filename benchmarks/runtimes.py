"""Each family's stock `predict` beside detbench's settings, on the same images and input size.

    python benchmarks/runtimes.py IMAGES CALIBRATION NAME[=WEIGHTS]... [--size N]

Every contender gets fresh processes, in turn. The stock one has the library's defaults and the
system's allocator. `=untrained` compares preprocessing and networks alone. A setting is
RUNTIME/PRECISION, and with /SIZE it alone runs at that size.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import detbench
from common import scratch, show
from detbench.core.machine import default_threads
from detbench.data.image_files import list_files
from detbench.models.registry import Registry
from detbench.models.weights import find_weights
from detbench_plugins.detectors.catalogue import catalogue

SETTINGS = [
    "torch/fp32",
    "torch/bf16",
    "onnxruntime/fp32",
    "onnxruntime/int8",
    "openvino/fp32",
    "openvino/bf16",
    "openvino/int8",
    "openvino/int8-bf16",
]


def stock_torchvision(spec, options, whole):
    from torchvision.transforms.functional import to_tensor

    from detbench_plugins.detectors.torchvision_models import restore, set_input_size

    model, card, _ = restore(catalogue()[spec.name].model, options)
    set_input_size(model.eval().to(options.device), options.size or card.size)
    if not whole:
        getattr(model, "roi_heads", model).postprocess_detections = lambda *_: (
            ([], [], []) if hasattr(model, "rpn") else []
        )
    return lambda image: model([to_tensor(image).to(options.device)])


def stock_ultralytics(spec, options, whole):
    import torch

    from detbench_plugins.detectors.ultralytics_models import restore

    from ultralytics import YOLO  # isort: skip

    model, card, _ = restore(spec.name, options)
    with scratch() as folder:
        torch.save({"model": model, "train_args": {"task": "detect"}}, Path(folder, "model.pt"))
        yolo = YOLO(Path(folder, "model.pt"))

    def call(image):
        # Our canvas is the validator's, with half a stride to spare; predict is given the same.
        canvas = [
            -(-int(side / max(image.shape) * size + 16) // 32) * 32 for side in image.shape[:2]
        ]
        [result] = yolo.predict(
            image,
            imgsz=canvas,
            rect=False,
            conf=0.001 if whole else 1.0,
            verbose=False,
            device=options.device,
        )
        torch.set_num_threads(default_threads())  # its first call takes one away
        return result

    size = options.size or card.size or 640
    return call


def stock_transformers(spec, options, whole):
    from PIL import Image

    from detbench_plugins.detectors.transformers_models import restore, set_input_size

    model, processor = restore(spec.name, options)
    set_input_size(model.eval().to(options.device), processor, options.size)

    def call(image):
        inputs = processor(images=Image.fromarray(image), return_tensors="pt")
        outputs = model(**inputs.to(options.device))
        return processor.post_process_object_detection(outputs, 0, [image.shape[:2]])

    return call


def median_ms(entry, setting, arguments):
    detbench.opt_out()
    name, _, written = entry.partition("=")
    whole = written != "untrained"
    if setting == "stock":
        spec = Registry().detector(name)
        weights, published = find_weights(spec, written), not written
        options = detbench.LoadOptions(
            weights=weights, published=published, size=arguments.size, device=arguments.device
        )
        call = globals()[f"stock_{spec.extra}"](spec, options, whole)
    else:
        detbench.keep_freed_memory()
        runtime, precision, *size = setting.split("/")
        settings = {
            "device": arguments.device,
            "runtime": runtime,
            "precision": precision,
            "size": int(size[0]) if size else arguments.size,
            "calibration": arguments.calibration,
        }
        try:
            detector = detbench.load_detector(entry, **settings)
        except detbench.Unsupported:
            return None

        def call(image):
            return (
                detector.predict([image])
                if whole
                else detector.forward(detector.preprocess([image]))
            )

    images, times = (
        [detbench.read_image(p) for p in list_files(arguments.images)[: arguments.limit]],
        [],
    )
    torch = sys.modules.get("torch")  # imported only if the contender needs it, as in a run
    with torch.no_grad() if torch else nullcontext():
        for image in images[:3] + images:
            start = time.perf_counter()
            call(image)
            if torch and arguments.device != "cpu":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(median_ms, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("detectors", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int)
    parser.add_argument("--limit", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    arguments = parser.parse_args()
    lines = []
    for entry in arguments.detectors:
        names = ["stock", *arguments.settings]
        rounds = [
            [in_fresh_process(entry, name, arguments) for name in names]
            for _ in range(arguments.rounds)
        ]
        times = {
            name: statistics.median(own)
            for name, *own in zip(names, *rounds, strict=True)
            if own[0]
        }
        lines.append(
            {
                "detector": entry.partition("=")[0],
                **times,
                "best_ratio": times["stock"] / min(times.values()),
            }
        )
    show(lines)


if __name__ == "__main__":
    main()
