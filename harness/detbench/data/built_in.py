"""The datasets that have a name: COCO val2017, downloaded once, and the offline `sample`."""

import importlib.util
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from detbench.core.dataset import Dataset
from detbench.core.downloads import Download, cache_folder
from detbench.core.errors import Unavailable
from detbench.core.files import write_file
from detbench.data.formats.coco import read_coco
from detbench.data.splits import choose_split

COCO_HOST = "https://s3.amazonaws.com/images.cocodataset.org"  # its own name has no certificate
COCO_LABELS_SHA256 = "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"
COCO_IMAGES_SHA256 = "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
COCO_FOLDER = "datasets/coco-val2017"
MEAN_IMAGE_MB = 0.163
WORTH_THE_ARCHIVE = 1500  # images
SMOKE_TEST = "sample is a smoke test: a few model-labelled images, too few to choose a detector by."


class _CocoFile(Download):
    """A file of COCO's own folder layout, in which its name identifies it."""

    @property
    def path(self) -> Path:
        return self._path_by_name


def load_built_in(name: str, split: str | None, limit: int | None, download: bool) -> Dataset:
    """A built-in dataset, or a sample of it."""
    choose_split(split, ["val"], Path(name))
    return _sample().sample(limit) if name == "sample" else _coco_val(limit, download)


def _coco_val(limit: int | None, download: bool) -> Dataset:
    folder = cache_folder() / COCO_FOLDER
    labels = "annotations/instances_val2017.json"
    if not (folder / labels).is_file():
        _unpack("annotations/annotations_trainval2017.zip", COCO_LABELS_SHA256, [labels])
    dataset = read_coco(folder / labels, folder / "val2017").sample(limit)
    missing = [file for file in dataset.files if not (dataset.image_root / file).is_file()]
    if download and len(missing) > WORTH_THE_ARCHIVE:
        _unpack("zips/val2017.zip", COCO_IMAGES_SHA256, [f"val2017/{file}" for file in missing])
    elif download and missing:
        size = f"about {len(missing) * MEAN_IMAGE_MB:.0f} MB"
        print(f"Downloading {len(missing)} COCO val2017 images ({size})", file=sys.stderr)
        into = f"{COCO_FOLDER}/val2017"
        images = [_CocoFile(f"{COCO_HOST}/val2017/{file}", "", into, False) for file in missing]
        images[0].fetch()  # an unreachable host should cost one timeout, not one per image
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(Download.fetch, images))
    return replace(dataset, name="coco-val2017", format="COCO")


def _unpack(address: str, sha256: str, members: list[str]) -> None:
    archive = _CocoFile(f"{COCO_HOST}/{address}", sha256, COCO_FOLDER).fetch()
    with zipfile.ZipFile(archive) as packed:
        for member in members:
            write_file(archive.parent / member, packed.read(member))
    archive.unlink(missing_ok=True)


def _sample() -> Dataset:
    """Images that installed packages ship. Each file name begins with its package."""
    dataset = read_coco(Path(__file__).with_name("sample.json"), Path("/"))
    files = []
    for file in dataset.files:
        package, _, inside = file.partition("/")
        spec = importlib.util.find_spec(package)  # finds it without importing it
        files.append(str(Path(spec.origin).parent / inside) if spec and spec.origin else "")
    present = [image for image, file in enumerate(files) if Path(file).is_file()]
    if not present:
        raise Unavailable("The sample's images come with scikit-image: pip install scikit-image")
    return replace(dataset, name="sample", split="", files=files, format="COCO").select(present)
