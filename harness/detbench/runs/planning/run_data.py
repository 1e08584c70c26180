"""A run's data: the images that it scores, and those that int8 calibrates on."""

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
from detbench.data.loading import BUILT_IN, Source, other_split, splits_learnt_from
from detbench.data.predictions.sources import load_predictions
from detbench.data.similarity.copies import find_copies
from detbench.data.similarity.groups import find_groups
from detbench.data.similarity.leaks import find_leaks, without
from detbench.data.slicing import sliced
from detbench.metrics.evaluation import usual_cap
from detbench.metrics.misreading import require_right_reading
from detbench.metrics.protocols import COCO_CAP, cap_for
from detbench.models.registry import Registry
from detbench.models.resolving import CALIBRATION_IMAGES, calibration_images
from detbench.models.setting import Setting, Task
from detbench.runs.store.config import RunConfig
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.manifest import DataRecord, ImageRelations

GROUPED_AMONG = 10  # times a sample's own images
SPARE_CALIBRATION = 8  # times as many training images as are needed, in case some are copies
EXAMPLES = 12
TIMING_IMAGES = 700  # enough to prove a p99, even if one of them is slow
DEFAULT_DATA, DEFAULT_IMAGES = "coco-val2017", 50


def with_default_data(config: RunConfig, log: Callable[[str], None]) -> RunConfig:
    """Name the data, if the config does not: some of COCO, or else the smoke test."""
    if config.data is not None:
        return config
    try:
        Source(DEFAULT_DATA).load(limit=config.limit or DEFAULT_IMAGES)
    except Unavailable as error:
        log(f"{error}\nWithout COCO, this run uses `sample`, a built-in smoke test.")
        return replace(config, data="sample")
    return replace(config, data=DEFAULT_DATA, limit=config.limit or DEFAULT_IMAGES)


def source_of(config: RunConfig) -> Source:
    return Source(config.data or "", lambda: Registry(config.plugin).label_formats())


def read_data(config: RunConfig, limit: int | None = None) -> Dataset:
    """All the labels. A built-in set's images are downloaded only for a sample of `limit`."""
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
    whole: Dataset
    """What `dataset` is a sample of, if it is one."""
    record: DataRecord
    relations: ImageRelations

    @classmethod
    def new(cls, config: RunConfig, needs_images: bool, log: Callable[[str], None]) -> "RunData":
        whole = read_data(config)
        dataset = whole.sample(config.limit)
        if not dataset.objects.required.any():
            raise DetbenchError(
                f"The {len(dataset)} images of {dataset.name} have no objects to score"
            )
        boxes = config.max_detections or cap_for(int(np.bincount(dataset.objects.image).max()))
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
            max_detections=config.max_detections or usual_cap(dataset),
            boxes_per_image=boxes if boxes > COCO_CAP else None,
            format=dataset.format,
            notes=dataset.notes,
        )
        dataset, record = _with_slices(dataset, record, config)
        return cls._related(config, dataset, whole, record, log)

    @classmethod
    def of_run(
        cls, folder: RunFolder, config: RunConfig, needs_images: bool, log: Callable[[str], None]
    ) -> "RunData":
        """A run's own data, read again from where it now is. Raises `Changed` if it is not that."""
        stored, record = folder.manifest.config, folder.manifest.data
        for name in ("limit", "map", "group", "max_detections"):
            if getattr(config, name) != getattr(stored, name):
                raise Changed(f"the setting {name}")
        dataset = whole = folder.dataset
        if config.data in BUILT_IN or os.path.exists(config.data or ""):
            dataset = whole = read_data(config)
            if config.limit:
                dataset = whole.select(_positions(folder.dataset, whole))
        if dataset.labels_digest() != record.labels_sha256:
            raise Changed("the labels")
        record = replace(record, image_root=str(dataset.image_root.absolute()))
        if needs_images:
            digest = _images_digest(config, dataset)
            if record.images_sha256 not in ("", digest):
                raise Changed("the images")
            record = replace(record, images_sha256=digest)
        dataset = dataclasses.replace(dataset, slices=folder.dataset.slices)
        if (config.by, config.metadata) != (stored.by, stored.metadata):
            dataset, record = _with_slices(dataset, record, config)
        elif _metadata_digest(config) not in ("", record.metadata_sha256):
            others = {name: s for name, s in dataset.slices.items() if name not in record.slices}
            dataset = dataclasses.replace(dataset, slices=others)
            dataset, record = _with_slices(dataset, record, config)
        if folder.relations is None:
            return cls._related(config, dataset, whole, record, log)
        dataset = dataclasses.replace(dataset, grouping=folder.dataset.grouping)
        # The scored images are as they were, but the training split may have changed since.
        leaks = folder.relations.leaks
        if os.path.isfile(dataset.path_of(0)) and splits_learnt_from(source_of(config), whole):
            leaks = find_leaks(source_of(config), dataset, log, whole)
        record = replace(record, leaks=dict(Counter(leak.split for leak in leaks.values())))
        return cls(config, dataset, whole, record, replace(folder.relations, leaks=leaks))

    @classmethod
    def _related(
        cls,
        config: RunConfig,
        dataset: Dataset,
        whole: Dataset,
        record: DataRecord,
        log: Callable[[str], None],
    ) -> "RunData":
        # A small sample's frames lie too far apart to show their video, so look at more.
        more = whole.seeded_order()[: GROUPED_AMONG * len(dataset)]
        around = whole.select(np.concatenate([more, _positions(dataset, whole)]))
        grouping = find_groups(around, config.group).select(_positions(dataset, around))
        dataset = dataclasses.replace(dataset, grouping=grouping)
        leaks = find_leaks(source_of(config), dataset, log, whole)
        record = replace(
            record,
            groups=grouping.size,
            group_sources=grouping.sources,
            leaks=dict(Counter(leak.split for leak in leaks.values())),
        )
        return cls(config, dataset, whole, record, ImageRelations(grouping.groups.tolist(), leaks))

    @property
    def task(self) -> Task:
        return Task(self.dataset.class_names, self.config.map, self.record.boxes_per_image)

    def predictions_in(self, setting: Setting) -> Predictions:
        """Read a file of predictions, which may cover images that `--limit` leaves out."""
        read_as, subset = setting.options.get("read-as", ""), "subset" in setting.options
        found = load_predictions(setting.weights_path, self.whole, read_as=read_as, subset=subset)
        require_right_reading(found)
        notes = f"Read as {found.reading}.", *found.notes
        return dataclasses.replace(found.within(self.dataset), notes=notes)

    @cached_property
    def _training_split(self) -> Dataset | None:
        return other_split(source_of(self.config), self.whole, "train")

    @cached_property
    def _unscored(self) -> Dataset:
        """The images that `--limit` leaves out."""
        return without(self.whole, set(_positions(self.dataset, self.whole).tolist()))

    @cached_property
    def spare_images(self) -> list[str]:
        """The paths of more images to time a small set on, since timing needs no labels."""
        wanted = TIMING_IMAGES - len(self.dataset)
        has_images = self.record.images_sha256 and self.config.data not in BUILT_IN
        if wanted <= 0 or not has_images or not self.config.timing:
            return []
        paths = self._unscored.sample(wanted).paths()
        if len(paths) < wanted and self._training_split:
            paths += self._training_split.sample(wanted - len(paths)).paths()
        paths = [*self.dataset.paths(), *paths]
        first_with_content: dict[str, int] = {}
        for position, summary in enumerate(summarise(paths)):
            if isinstance(summary, Summary):
                first_with_content.setdefault(summary.sha256, position)
        return [paths[at] for at in first_with_content.values() if at >= len(self.dataset)]

    @cached_property
    def examples(self) -> Dataset:
        """A few images with objects to try a model on: of the training split, if there is one."""
        config = self.config
        if train := self._training_split:
            spare = train.sample(10 * EXAMPLES)
            train = without(spare, find_copies(spare, self.dataset))
            with suppress(DetbenchError):  # the map may name classes that this split lacks
                if len(train.objects):
                    return _with_objects(merge_classes(train, config.map) if config.map else train)
        unscored = self._unscored
        is_at_hand = len(unscored.objects) and config.data not in BUILT_IN
        return _with_objects(unscored if is_at_hand and len(unscored) >= EXAMPLES else self.dataset)

    @cached_property
    def examples_digest(self) -> str:
        """A hash of the labels and the pixels of `examples`."""
        summaries = summarise(self.examples.paths())
        images = [found.sha256 for found in summaries if isinstance(found, Summary)]
        return value_digest([self.examples.labels_digest(), images])

    @cached_property
    def calibration(self) -> tuple[str, ...]:
        """The user's images for int8, or else the training split's. None is a scored one's copy."""
        if self.config.calibration:
            images = calibration_images(self.config.calibration)
            if copies := find_copies(images, self.dataset):
                first = images[next(iter(copies))]
                raise DetbenchError(f"{first} is also scored. Calibrate on other images.")
        elif train := self._training_split:
            spare = train.sample(SPARE_CALIBRATION * CALIBRATION_IMAGES)
            unseen = without(spare, find_copies(spare, self.dataset)).paths()
            images = calibration_images(unseen) if unseen else ()
        else:
            return ()
        for summary in summarise(images):
            if isinstance(summary, DetbenchError):
                raise summary
        return images


class Changed(DetbenchError):
    """A run's data is not what it was. The message says which part."""


def _with_slices(
    dataset: Dataset, record: DataRecord, config: RunConfig
) -> tuple[Dataset, DataRecord]:
    """Add the slices that a config asks for, and record what they were made from."""
    found = sliced(dataset, config.by, config.metadata)
    made = [name for name in found.slices if found.slices[name] is not dataset.slices.get(name)]
    return found, replace(record, slices=made, metadata_sha256=_metadata_digest(config))


def _metadata_digest(config: RunConfig) -> str:
    """Hash the metadata file. Without one there is nothing to read again."""
    return (
        file_digest(config.metadata) if config.metadata and os.path.isfile(config.metadata) else ""
    )


def _with_objects(dataset: Dataset) -> Dataset:
    return dataset.select(np.unique(dataset.objects.image)).sample(EXAMPLES)


def _positions(part: Dataset, whole: Dataset) -> Ints:
    """Where the images of `part` are in `whole`, of those that are."""
    found = find_ids(part.image_ids, whole.image_ids)
    return np.compress(found != UNKNOWN, found)


def _images_digest(config: RunConfig, dataset: Dataset) -> str:
    """One hash of the images, once all have been fetched and found whole."""
    if config.data in BUILT_IN and not all(map(os.path.isfile, dataset.paths())):
        read_data(config, len(dataset))
    require_images(dataset)
    summaries = [found for found in summarise(dataset.paths()) if isinstance(found, Summary)]
    return hashlib.sha256("".join(found.sha256 for found in summaries).encode()).hexdigest()
