"""A run's data: the images that it scores, and those that int8 calibrates on."""

import hashlib
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from detbench.core.dataset import Dataset, Predictions
from detbench.core.digests import file_digests
from detbench.core.errors import DetbenchError, Unavailable
from detbench.core.images import verified_size
from detbench.datasets.image_files import require_images
from detbench.datasets.loading import BUILT_IN, load_dataset
from detbench.datasets.predictions import load_predictions
from detbench.datasets.splits import NoSuchSplit
from detbench.plugin.calibration import calibration_images
from detbench.store.config import RunConfig
from detbench.store.manifest import DataRecord

DEFAULT_DATA, DEFAULT_IMAGES = "coco-val2017", 50


def with_default_data(config: RunConfig, log: Callable[[str], None]) -> RunConfig:
    """Name the data, if the config does not: some of COCO, or else the smoke test."""
    if config.data is not None:
        return config
    try:
        load_dataset(DEFAULT_DATA, limit=config.limit or DEFAULT_IMAGES)
    except Unavailable:
        log("COCO's host cannot be reached, so this run uses `sample`, a built-in smoke test.")
        return replace(config, data="sample")
    return replace(config, data=DEFAULT_DATA, limit=config.limit or DEFAULT_IMAGES)


def read_data(config: RunConfig, limit: int | None, download: bool) -> Dataset:
    return load_dataset(
        config.data or "",
        split=config.split,
        images=config.images,
        limit=limit,
        classes=config.classes,
        class_map=config.map,
        photos=download,
    )


class RunData:
    """A dataset that is about to be measured. Its images are read only if a row needs them."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        if not dataset.objects.required.any():
            raise DetbenchError(
                f"The {len(dataset)} images of {dataset.name} have no objects to score"
            )
        self.config, self.dataset = config, dataset

    @cached_property
    def image_digests(self) -> list[str]:
        """The hash of each image, once all have been found whole."""
        require_images(self.dataset)
        return file_digests([self.dataset.path_of(image) for image in range(len(self.dataset))])

    def record(self, with_images: bool) -> DataRecord:
        dataset, images_sha256 = self.dataset, ""
        if with_images:
            images_sha256 = hashlib.sha256("".join(self.image_digests).encode()).hexdigest()
        return DataRecord(
            name=dataset.name,
            split=dataset.split,
            images=len(dataset),
            image_root=str(dataset.image_root.absolute()),
            categories=list(dataset.categories),
            labels_sha256=dataset.labels_digest(),
            images_sha256=images_sha256,
        )

    def predictions_in(self, file: str) -> Predictions:
        """Read a file of predictions, which may cover images that `--limit` leaves out."""
        whole = read_data(self.config, None, download=False) if self.config.limit else self.dataset
        return load_predictions(file, whole).within(self.dataset)

    @cached_property
    def calibration(self) -> tuple[str, ...]:
        """The user's images for int8, or else the training split's. None of them is scored."""
        config = self.config
        if config.calibration:
            images = calibration_images(config.calibration)
        elif config.data in BUILT_IN:
            return ()
        else:
            try:
                train = load_dataset(config.data or "", split="train", images=config.images)
            except NoSuchSplit:
                return ()
            images = calibration_images([str(train.path_of(at)) for at in range(len(train))])
        for image in images:
            verified_size(image)
        scored = set(self.image_digests)
        hashed = zip(images, file_digests(images), strict=True)
        copies = [image for image, digest in hashed if digest in scored]
        if config.calibration and copies:
            raise DetbenchError(f"{copies[0]} is also scored. Calibrate on other images.")
        return tuple(image for image in images if image not in copies)
