"""Load a run's data: the scored images, and unscored ones for int8, timing and trial runs.

Related images, such as the frames of a video, form a group. A leak is a scored image that has a
copy in a split that training uses. A slice is the images that share a value of some field.
"""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError, Unavailable
from detbench.core.files import file_digest, value_digest
from detbench.data.classes import merge_classes
from detbench.data.ids import UNKNOWN, find_ids
from detbench.data.image_files import require_images
from detbench.data.image_summaries import Summary, summarise
from detbench.data.loading import BUILT_IN, Source, other_split, splits_seen_in_training
from detbench.data.predictions.sources import load_predictions
from detbench.data.similarity.copies import find_copies
from detbench.data.similarity.groups import find_groups
from detbench.data.similarity.leaks import Leak, find_leaks, without
from detbench.data.slicing import sliced
from detbench.metrics.evaluation import default_max_detections
from detbench.metrics.misreading import require_right_reading
from detbench.metrics.protocols import COCO_CAP, cap_for
from detbench.models.registry import Registry
from detbench.models.resolving import CALIBRATION_IMAGES, calibration_images
from detbench.models.setting import Setting, Task
from detbench.runs.store.config import RunConfig
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.manifest import DataRecord, ImageRelations

# A sample's groups are found among this many times its own number of images. Set by judgement.
GROUPING_POOL_FACTOR = 10
# Calibration draws this many times the images needed, as some are copies. Set by judgement.
CALIBRATION_POOL_FACTOR = 8
# Examples are drawn from this many times the images needed, as some are copies or have no objects.
# Set by judgement.
EXAMPLE_POOL_FACTOR = 10
# This many images with objects are kept as examples. Set by judgement.
EXAMPLE_IMAGES = 12
TIMING_IMAGES = 700  # enough for an upper confidence bound on p99, even if one of them is slow
DEFAULT_DATA = "coco-val2017"
# The default sample is this small so that a first run is quick. Set by judgement.
DEFAULT_IMAGES = 50


class DataChanged(DetbenchError):
    """A run's data differs from what it was measured on. The message names the changed part."""


def with_default_data(config: RunConfig, log: Callable[[str], None]) -> RunConfig:
    """Fill in the data if none was given: a sample of COCO or, offline, the built-in `sample`."""
    if config.data is not None:
        return config
    try:
        Source(DEFAULT_DATA).load(limit=config.limit or DEFAULT_IMAGES)
    except Unavailable as error:
        log(f"{error}\nWithout COCO, this run uses `sample`, a built-in smoke test.")
        return replace(config, data="sample")
    return replace(config, data=DEFAULT_DATA, limit=config.limit or DEFAULT_IMAGES)


def source_of(config: RunConfig) -> Source:
    """Return the data source that a config names, with the label formats of its plugins."""
    return Source(config.data or "", lambda: Registry(config.plugin).label_formats())


def read_data(config: RunConfig, limit: int | None = None) -> Dataset:
    """Read a config's labels. A built-in set's images are downloaded only if `limit` is given."""
    return source_of(config).load(
        split=config.split,
        images=config.images,
        limit=limit,
        classes=config.classes,
        class_map=config.map,
        download=limit is not None,
    )


@dataclass
class RunData:
    """The data of a run that is about to be measured."""

    config: RunConfig
    dataset: Dataset
    """The images that are scored."""
    whole: Dataset
    """The whole split. It is `dataset` itself unless `--limit` took a sample."""
    record: DataRecord
    relations: ImageRelations

    @classmethod
    def new(cls, config: RunConfig, needs_images: bool, log: Callable[[str], None]) -> "RunData":
        """Read and check the data of a new run. The images are hashed only if `needs_images`."""
        whole = read_data(config)
        dataset = whole.sample(config.limit)
        if not dataset.objects.required.any():
            raise DetbenchError(
                f"The {len(dataset)} images of {dataset.name} have no objects to score"
            )
        most_objects = int(np.bincount(dataset.objects.image).max())
        box_limit = config.max_detections or cap_for(most_objects)
        record = DataRecord(
            name=dataset.name,
            split=dataset.split,
            images=len(dataset),
            image_root=str(dataset.image_root.absolute()),
            categories=list(dataset.categories),
            labels_sha256=dataset.labels_digest(),
            images_sha256=_images_digest(config, dataset) if needs_images else "",
            sampled_from=None if dataset is whole else len(whole),
            unsampled_classes=dataset.unsampled_classes(),
            max_detections=config.max_detections or default_max_detections(dataset),
            boxes_per_image=box_limit if box_limit > COCO_CAP else None,
            format=dataset.format,
            notes=dataset.notes,
        )
        dataset, record = _with_slices(dataset, record, config)
        return cls._with_relations(config, dataset, whole, record, log)

    @classmethod
    def of_run(
        cls, folder: RunFolder, config: RunConfig, needs_images: bool, log: Callable[[str], None]
    ) -> "RunData":
        """Read an existing run's data again, from wherever it now is.

        Raise `DataChanged` unless the labels, the images and the settings that select them are the
        same. The image groups stay as stored, while slices and leaks are brought up to date.
        """
        stored = folder.manifest.config
        record = folder.manifest.data
        for name in ("limit", "map", "group", "max_detections"):
            if getattr(config, name) != getattr(stored, name):
                raise DataChanged(f"the setting {name}")
        dataset = whole = folder.dataset
        if config.data in BUILT_IN or os.path.exists(config.data or ""):
            dataset = whole = read_data(config)
            if config.limit:
                dataset = whole.select(_positions(folder.dataset, whole))
        if dataset.labels_digest() != record.labels_sha256:
            raise DataChanged("the labels")
        record = replace(record, image_root=str(dataset.image_root.absolute()))
        if needs_images:
            digest = _images_digest(config, dataset)
            if record.images_sha256 not in ("", digest):
                raise DataChanged("the images")
            record = replace(record, images_sha256=digest)
        dataset = dataclasses.replace(dataset, slices=folder.dataset.slices)
        if (config.by, config.metadata) != (stored.by, stored.metadata):
            dataset, record = _with_slices(dataset, record, config)
        elif _metadata_digest(config) not in ("", record.metadata_sha256):
            # The metadata file was edited, so drop the slices that this run made and remake them.
            others = {
                name: slicing
                for name, slicing in dataset.slices.items()
                if name not in record.slices
            }
            dataset = dataclasses.replace(dataset, slices=others)
            dataset, record = _with_slices(dataset, record, config)
        if folder.relations is None:
            return cls._with_relations(config, dataset, whole, record, log)
        dataset = dataclasses.replace(dataset, grouping=folder.dataset.grouping)
        # The scored images are as they were, but the training split may have changed since.
        leaks = folder.relations.leaks
        if os.path.isfile(dataset.path_of(0)) and splits_seen_in_training(source_of(config), whole):
            leaks = find_leaks(source_of(config), dataset, log, whole)
        record = replace(record, leaks=_count_by_split(leaks))
        return cls(config, dataset, whole, record, replace(folder.relations, leaks=leaks))

    @classmethod
    def _with_relations(
        cls,
        config: RunConfig,
        dataset: Dataset,
        whole: Dataset,
        record: DataRecord,
        log: Callable[[str], None],
    ) -> "RunData":
        """Find the dataset's image groups and leaks, and return the run's data with them."""
        # A small sample's frames lie too far apart to show their video, so group more images.
        pool_positions = whole.seeded_order()[: GROUPING_POOL_FACTOR * len(dataset)]
        pool = whole.select(np.concatenate([pool_positions, _positions(dataset, whole)]))
        grouping = find_groups(pool, config.group).select(_positions(dataset, pool))
        dataset = dataclasses.replace(dataset, grouping=grouping)
        leaks = find_leaks(source_of(config), dataset, log, whole)
        record = replace(
            record,
            groups=grouping.size,
            group_sources=grouping.sources,
            leaks=_count_by_split(leaks),
        )
        return cls(config, dataset, whole, record, ImageRelations(grouping.groups.tolist(), leaks))

    @property
    def task(self) -> Task:
        """The class names and the box limit that detectors are loaded with."""
        return Task(self.dataset.class_names, self.config.map, self.record.boxes_per_image)

    def predictions_in(self, setting: Setting) -> Predictions:
        """Read a file of predictions, which may cover images that `--limit` leaves out."""
        read_as = setting.options.get("read-as", "")
        subset = "subset" in setting.options
        found = load_predictions(setting.weights_path, self.whole, read_as=read_as, subset=subset)
        require_right_reading(found)
        notes = f"Read as {found.reading}.", *found.notes
        return dataclasses.replace(found.within(self.dataset), notes=notes)

    @cached_property
    def _training_split(self) -> Dataset | None:
        return other_split(source_of(self.config), self.whole, "train")

    def _training_sample(self, train: Dataset, size: int) -> Dataset:
        """Draw `size` training images, and drop those that are copies of scored images."""
        sample = train.sample(size)
        return without(sample, find_copies(sample, self.dataset))

    @cached_property
    def _unscored(self) -> Dataset:
        """The images that `--limit` leaves out."""
        return without(self.whole, set(_positions(self.dataset, self.whole).tolist()))

    @cached_property
    def spare_images(self) -> list[str]:
        """The paths of distinct unscored images that add to a small set's timed calls."""
        wanted = TIMING_IMAGES - len(self.dataset)
        has_images = self.record.images_sha256 and self.config.data not in BUILT_IN
        if wanted <= 0 or not has_images or not self.config.timing:
            return []
        paths = self._unscored.sample(wanted).paths()
        if len(paths) < wanted and self._training_split:
            paths += self._training_split.sample(wanted - len(paths)).paths()
        # The scored images go first, so that an exact copy of any of them is dropped.
        paths = [*self.dataset.paths(), *paths]
        first_with_content: dict[str, int] = {}
        for position, summary in enumerate(summarise(paths)):
            if isinstance(summary, Summary):
                first_with_content.setdefault(summary.sha256, position)
        return [paths[index] for index in first_with_content.values() if index >= len(self.dataset)]

    @cached_property
    def examples(self) -> Dataset:
        """A few images with objects to try a model on.

        They come from the training split if possible, then from the unscored images, and only as a
        last resort from the scored images.
        """
        config = self.config
        if train := self._training_split:
            train = self._training_sample(train, EXAMPLE_POOL_FACTOR * EXAMPLE_IMAGES)
            with suppress(DetbenchError):  # the map may name classes that this split lacks
                if len(train.objects):
                    return _sample_with_objects(
                        merge_classes(train, config.map) if config.map else train
                    )
        unscored = self._unscored
        is_usable = len(unscored.objects) and config.data not in BUILT_IN
        return _sample_with_objects(
            unscored if is_usable and len(unscored) >= EXAMPLE_IMAGES else self.dataset
        )

    @cached_property
    def examples_digest(self) -> str:
        """A hash of the labels and the pixels of `examples`."""
        return value_digest([self.examples.labels_digest(), _image_hashes(self.examples)])

    @cached_property
    def calibration(self) -> tuple[str, ...]:
        """The paths of the images that int8 calibrates on: the user's, or else training images.

        None of them is a copy of a scored image. The result is empty if there are no such images.
        """
        if self.config.calibration:
            images = calibration_images(self.config.calibration)
            if copies := find_copies(images, self.dataset):
                first = images[next(iter(copies))]
                raise DetbenchError(f"{first} is also scored. Calibrate on other images.")
        elif train := self._training_split:
            pool_size = CALIBRATION_POOL_FACTOR * CALIBRATION_IMAGES
            unseen = self._training_sample(train, pool_size).paths()
            images = calibration_images(unseen) if unseen else ()
        else:
            return ()
        for summary in summarise(images):
            if isinstance(summary, DetbenchError):
                raise summary
        return images


def _count_by_split(leaks: dict[int, Leak]) -> dict[str, int]:
    return dict(Counter(leak.split for leak in leaks.values()))


def _with_slices(
    dataset: Dataset, record: DataRecord, config: RunConfig
) -> tuple[Dataset, DataRecord]:
    """Add the slices that a config asks for, and record what they were made from."""
    found = sliced(dataset, config.by, config.metadata)
    made = [name for name in found.slices if found.slices[name] is not dataset.slices.get(name)]
    return found, replace(record, slices=made, metadata_sha256=_metadata_digest(config))


def _metadata_digest(config: RunConfig) -> str:
    """Return the hash of the metadata file, or an empty string if there is no such file."""
    path = config.metadata
    return file_digest(path) if path and os.path.isfile(path) else ""


def _sample_with_objects(dataset: Dataset) -> Dataset:
    return dataset.select(np.unique(dataset.objects.image)).sample(EXAMPLE_IMAGES)


def _positions(part: Dataset, whole: Dataset) -> Ints:
    """Return the positions in `whole` of the images of `part`, skipping any that it lacks."""
    found = find_ids(part.image_ids, whole.image_ids)
    return np.compress(found != UNKNOWN, found)


def _images_digest(config: RunConfig, dataset: Dataset) -> str:
    """Return one hash of all the images, after fetching any built-in ones and checking them."""
    if config.data in BUILT_IN and not all(map(os.path.isfile, dataset.paths())):
        read_data(config, len(dataset))
    require_images(dataset)
    return hashlib.sha256("".join(_image_hashes(dataset)).encode()).hexdigest()


def _image_hashes(dataset: Dataset) -> list[str]:
    """Return the SHA-256 of each image that can be read."""
    summaries = summarise(dataset.paths())
    return [summary.sha256 for summary in summaries if isinstance(summary, Summary)]
