"""Load the built-in datasets: COCO val2017, which is downloaded once, and the offline `sample`."""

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
from detbench.data.split_names import choose_split

# COCO's own host name has no valid certificate, so its bucket is addressed through S3.
COCO_HOST = "https://s3.amazonaws.com/images.cocodataset.org"
COCO_LABELS_SHA256 = "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"
COCO_IMAGES_SHA256 = "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
COCO_FOLDER = "datasets/coco-val2017"  # inside the download cache
MEAN_IMAGE_MB = 0.163  # val2017's size divided by its 5,000 images
# Set by judgement: beyond this, one archive is downloaded instead.
MAX_SINGLE_IMAGE_DOWNLOADS = 1500
DOWNLOAD_THREADS = 8  # chosen
SAMPLE_DATASET_NOTE = (
    "sample is a smoke test: a few model-labelled images, too few to choose a detector by."
)


class _CocoFile(Download):
    """A download that is stored under its plain name, so that the cache has COCO's usual layout."""

    @property
    def path(self) -> Path:
        return self._path_by_name


def load_built_in(name: str, split: str | None, limit: int | None, download: bool) -> Dataset:
    """Load a built-in dataset, or a sample of `limit` of its images."""
    choose_split(split, ["val"], Path(name))  # raises an error for any other split
    return _load_sample().sample(limit) if name == "sample" else _load_coco_val(limit, download)


def _load_coco_val(limit: int | None, download: bool) -> Dataset:
    """Load COCO val2017. Missing labels are always fetched, and missing images if `download`."""
    folder = cache_folder() / COCO_FOLDER
    labels = "annotations/instances_val2017.json"
    if not (folder / labels).is_file():
        _download_and_extract(
            "annotations/annotations_trainval2017.zip", COCO_LABELS_SHA256, [labels]
        )
    dataset = read_coco(folder / labels, folder / "val2017").sample(limit)
    missing = [file for file in dataset.files if not (dataset.image_root / file).is_file()]
    if download and len(missing) > MAX_SINGLE_IMAGE_DOWNLOADS:
        _download_and_extract(
            "zips/val2017.zip", COCO_IMAGES_SHA256, [f"val2017/{file}" for file in missing]
        )
    elif download and missing:
        size = f"about {len(missing) * MEAN_IMAGE_MB:.0f} MB"
        print(f"Downloading {len(missing)} COCO val2017 images ({size})", file=sys.stderr)
        into = f"{COCO_FOLDER}/val2017"
        images = [_CocoFile(f"{COCO_HOST}/val2017/{file}", "", into, False) for file in missing]
        images[0].fetch()  # an unreachable host should cost one timeout, not one per image
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            list(pool.map(Download.fetch, images))
    return replace(dataset, name="coco-val2017", format="COCO")


def _download_and_extract(address: str, sha256: str, members: list[str]) -> None:
    """Download one of COCO's zip files, extract `members` into the cache, and delete the zip."""
    archive = _CocoFile(f"{COCO_HOST}/{address}", sha256, COCO_FOLDER).fetch()
    with zipfile.ZipFile(archive) as packed:
        for member in members:
            write_file(archive.parent / member, packed.read(member))
    archive.unlink(missing_ok=True)


def _load_sample() -> Dataset:
    """Load the offline sample, whose images ship with installed packages such as scikit-image.

    Each file name in `sample.json` begins with its package. Images that are absent are left out.
    """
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
