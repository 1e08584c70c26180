"""One random dataset, and a writer for every format of labels."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

NAMES = ["café", "fire & ice", "kettle"]


class Picture(NamedTuple):
    stem: str
    width: int
    height: int
    objects: list  # of (label, x, y, width, height)

    @property
    def file(self):
        return f"{self.stem}.jpg"


def random_pictures(seed, count=6, objects=None):
    """The last has no objects."""
    rng, pictures = np.random.default_rng(seed), []
    for number in range(count):
        size = rng.choice([[64, 48], [48, 80], [100, 100]])
        found = (objects or rng.integers(3, 7)) if number < count - 1 else 0
        sides = rng.uniform(0.1, 0.5, (found, 2)) * size
        xywh = np.hstack([rng.uniform(0, 1, (found, 2)) * (size - sides), sides]).round(2)
        rows = [(at % len(NAMES), *box) for at, box in enumerate(xywh.tolist())]
        pictures.append(
            Picture(f"été {number}.v2" if number % 2 else f"{number:03}", *size.tolist(), rows)
        )
    return pictures


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def put_json(path, content):
    put(path, json.dumps(content, indent=1, ensure_ascii=False))


def put_csv(path, header, rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(), *rows])
    put(path, text.getvalue())


def put_images(folder, pictures):
    encoded = {}
    for picture in pictures:
        if (size := (picture.width, picture.height)) not in encoded:
            Image.new("RGB", size).save(packed := io.BytesIO(), "JPEG")
            encoded[size] = packed.getvalue()
        put(Path(folder, picture.file), encoded[size])


def coco(root, pictures):
    put_images(root / "images", pictures)
    images = [
        {"id": n, "file_name": p.file, "width": p.width, "height": p.height}
        for n, p in enumerate(pictures)
    ]
    rows = [
        {"image_id": n, "category_id": label + 1, "bbox": box}
        for n, p in enumerate(pictures)
        for label, *box in p.objects
    ]
    names = [{"id": label + 1, "name": name} for label, name in enumerate(NAMES)]
    put_json(root / "labels.json", {"images": images, "categories": names, "annotations": rows})


def yolo_rows(p):
    return "".join(
        f"{label} {(x + w / 2) / p.width} {(y + h / 2) / p.height} {w / p.width} {h / p.height}\n"
        for label, x, y, w, h in p.objects
    )


def yolo_files(root, pictures, images, labels):
    put_images(root / images, pictures)
    for picture in pictures:
        put(root / labels / f"{picture.stem}.txt", yolo_rows(picture))


def yolo(root, pictures):
    yolo_files(root, pictures, "valid/images", "valid/labels")
    put(root / "data.yaml", f"val: ../valid/images\nnames: [{', '.join(NAMES)}]\n")


def yolo_without_config(root, pictures):
    yolo_files(root, pictures, "images/val", "labels/val")
    yolo_files(root, pictures[:1], "images/train", "labels/train")
    put(root / "classes.txt", "\n".join(NAMES))


def labelimg(root, pictures):
    yolo_files(root, pictures, "", "")
    put(root / "classes.txt", "\n".join(NAMES))


def darknet(root, pictures):
    yolo_files(root, pictures, "obj_train_data", "obj_train_data")
    put(root / "obj.names", "\n".join(NAMES))
    put(root / "obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n")
    put(root / "train.txt", "".join(f"data/obj_train_data/{p.file}\n" for p in pictures))


def voc(root, pictures):
    put_images(root / "JPEGImages", pictures)
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    for p in pictures:
        objects = "".join(
            f"<object><name>{escape(NAMES[label])}</name>"
            f"<bndbox>{box.format(x, y, x + w, y + h)}</bndbox></object>\n"
            for label, x, y, w, h in p.objects
        )
        text = f"<annotation>\n<filename>stale.jpg</filename>\n{objects}</annotation>\n"
        put(root / "Annotations" / f"{p.stem}.xml", text)
    put(root / "ImageSets/Main/val.txt", "".join(f"{p.stem}\n" for p in pictures))


def cvat(root, pictures):
    put_images(root / "images", pictures)
    names = "".join(f"<label><name>{escape(name)}</name></label>" for name in NAMES)
    lines = [f"<annotations><meta><task><labels>{names}</labels></task></meta>"]
    for p in pictures:
        lines.append(f'<image name="{p.file}" width="{p.width}" height="{p.height}">')
        lines += [
            f'<box label={quoteattr(NAMES[n])} xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
            for n, x, y, w, h in p.objects
        ]
        lines.append("</image>")
    put(root / "annotations.xml", "\n".join([*lines, "</annotations>\n"]))


def label_studio(root, pictures):
    put_images(root / "images", pictures)

    def result(p, label, *box):
        shares = np.divide(box, [p.width, p.height] * 2) * 100
        value = dict(zip(("x", "y", "width", "height"), shares.tolist(), strict=True))
        value["rectanglelabels"] = [NAMES[label]]
        size = {"original_width": p.width, "original_height": p.height}
        return {"type": "rectanglelabels", "value": value, **size}

    tasks = [
        {
            "annotations": [{"result": [result(p, *row) for row in p.objects]}],
            "data": {"image": f"/data/upload/4/0a1b2c3d-{p.file.replace(' ', '%20')}"},
        }
        for p in pictures
    ]
    put_json(root / "project-4.json", tasks)


def labelme(root, pictures):
    put_images(root, pictures)
    for p in pictures:
        shapes = [
            {"label": NAMES[n], "shape_type": "rectangle", "points": [[x + w, y], [x, y + h]]}
            for n, x, y, w, h in p.objects
        ]
        put_json(root / f"{p.stem}.json", {"shapes": shapes, "imagePath": f"..\\old\\{p.file}"})


def createml_entry(p):
    boxes = [
        {
            "label": NAMES[n],
            "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h},
        }
        for n, x, y, w, h in p.objects
    ]
    return {"image": p.file, "annotations": boxes}


def createml(root, pictures):
    put_images(root, pictures)
    put_json(root / "annotations.json", [createml_entry(p) for p in pictures])


def createml_per_image(root, pictures):
    put_images(root, pictures)
    for picture in pictures:
        put_json(root / f"{picture.stem}.json", [createml_entry(picture)])


def kitti(root, pictures):
    put_images(root / "training/image_2", pictures)
    for p in pictures:
        rows = (
            f"{NAMES[n]} 0.00 0 -1.5 {x} {y} {x + w} {y + h} 1 1 1 0 0 0 0.1\n"
            for n, x, y, w, h in p.objects
        )
        put(root / "training/label_2" / f"{p.stem}.txt", "".join(rows))


def imagefolder(root, pictures):
    put_images(root / "test", pictures)
    put(root / "classes.txt", "\n".join(NAMES))
    entries = [
        {
            "file_name": p.file,
            "objects": {"bbox": [o[1:] for o in p.objects], "category": [o[0] for o in p.objects]},
        }
        for p in pictures
    ]
    put(root / "test/metadata.jsonl", "".join(f"{json.dumps(entry)}\n" for entry in entries))


def tensorflow_csv(root, pictures):
    put_images(root / "valid", pictures)
    rows = [
        (p.file, p.width, p.height, NAMES[n], x, y, round(x + w, 2), round(y + h, 2))
        for p in pictures
        for n, x, y, w, h in p.objects
    ]
    put_csv(
        root / "valid/_annotations.csv", "filename width height class xmin ymin xmax ymax", rows
    )


def makesense_csv(root, pictures):
    put_images(root / "images", pictures)
    rows = [(NAMES[n], *box, p.file, p.width, p.height) for p in pictures for n, *box in p.objects]
    header = "label_name bbox_x bbox_y bbox_width bbox_height image_name image_width image_height"
    put_csv(root / "labels_my-project.csv", header, rows)


def open_images(root, pictures):
    put_images(root / "validation", pictures)
    put(root / "classes.csv", "".join(f"/m/0{n},{name}\n" for n, name in enumerate(NAMES)))
    rows = [
        (p.stem, f"/m/0{n}", 1, x / p.width, (x + w) / p.width, y / p.height, (y + h) / p.height, 0)
        for p in pictures
        for n, x, y, w, h in p.objects
    ]
    header = "ImageID LabelName Confidence XMin XMax YMin YMax IsGroupOf"
    put_csv(root / "validation-annotations-bbox.csv", header, rows)


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(coco, yolo, yolo_without_config, labelimg, darknet, voc, cvat, label_studio, labelme),
        *(createml, createml_per_image, kitti, imagefolder),
        *(tensorflow_csv, makesense_csv, open_images),
    )
}
