"""The records in manifest.json: a run's data, its planned rows and the commands that made them.

A row is one detector under one setting. Its fingerprint holds hashes of the setting, the weights
and the code, and decides whether stored results still apply.
"""

import msgspec

from detbench.core.dataset import Category
from detbench.core.files import value_digest
from detbench.core.machine import Machine
from detbench.data.similarity.leaks import Leak
from detbench.metrics.protocols import COCO_CAP
from detbench.models.bundle_record import Threshold
from detbench.models.fingerprint import Fingerprint
from detbench.models.setting import MODEL_AXES, Setting
from detbench.runs.store.config import RunConfig
from detbench.runs.store.outcome import Caveat, Outcome, Status

FORMAT = 3  # the version of the run folder's layout that this release writes
BUILT_IN_PLUGINS = "detbench_plugins"


class DataRecord(msgspec.Struct):
    """Which labels and images were scored. The labels themselves are in dataset.json."""

    name: str
    split: str
    images: int
    image_root: str
    categories: list[Category]
    labels_sha256: str
    images_sha256: str = msgspec.field(name="photos_sha256")
    """One hash of all the image files. It is empty if no row needed the images."""
    sampled_from: int | None = None
    """How many images there were, if these are a seeded sample."""
    unsampled_classes: list[str] = []
    """The classes that have objects in the whole dataset but none in the sample."""
    max_detections: int = COCO_CAP
    """The most detections that AP counts, per image and class."""
    boxes_per_image: int | None = None
    """The value that detectors' limits on boxes were raised to, for crowded images."""
    groups: int | None = None
    """How many groups the images form. `None` if none were looked for, as in format 1."""
    group_sources: tuple[str, ...] = ()
    leaks: dict[str, int] = {}
    """For each other split, the number of scored images that have a copy in it."""
    format: str = ""
    notes: tuple[str, ...] = ()
    """What the label reader repaired or ignored."""
    metadata_sha256: str = ""
    slices: list[str] = []
    """The fields that the run's own `--by` and `--metadata` gave slices for."""
    spare_images: int = 0
    """The number of unscored images that were available for timing."""


class ImageRelations(msgspec.Struct):
    """The content of relations.json: which images are related, and which are in another split."""

    groups: list[int]
    """Each image's group, such as its video. Confidence intervals resample whole groups."""
    leaks: dict[int, Leak]
    """For each image with a copy in another split, by dataset position, where that copy is."""


class PlannedRow(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Everything that is known about a row before it runs."""

    number: int = 0
    network_pass: int = 0
    """Rows that differ only in NMS share this number, one worker, and the folder `cells/N`."""
    request: Setting
    """The setting as it was asked for, with defaults unfilled. `--add-to` builds on this."""
    setting: Setting
    """The setting that runs, with every default filled in."""
    fingerprint: Fingerprint
    repeats: int = 0
    """The number of processes that time the row. It is 0 if only accuracy is measured."""
    timed_calls: int = 0
    """The number of calls that each repeat times, or 0 to time all the images."""
    is_searched: bool = False
    """Whether a search planned the row. A search may drop a row without finishing it."""
    keeps_candidates: bool = False
    """Whether the boxes from before NMS are stored, so that other NMS settings can be tried."""
    family: str = ""
    licence: str = ""
    shown_weights: str = ""
    """The weights' path without the working folder, since tables get shared."""
    weight_files: list[str] = []
    named_by_weights: bool = False
    """Whether the row is named after its weights, because its detector is a generic loader."""
    bundle_threshold: Threshold | None = None
    """The score threshold that came with the weights, if they are an exported bundle."""
    bundle_model: str = ""
    """For a bundle, the `model_id` of the row that it was written from."""
    is_baseline: bool = False
    """Whether the row runs in fp32 on the default runtime. Changes in AP are measured from it."""
    refusal: Status | None = None
    """The row's final status, if planning already showed that it cannot run."""
    caveats: list[Caveat] = []
    format_1_index: int | None = None
    """For a row of format 1, its index among the rows of its network pass."""
    format_1_outcome: Outcome | None = None

    @property
    def model(self) -> tuple[object, ...]:
        """A key that is equal for rows which differ only in how the same network is run."""
        hashes = self.fingerprint.weights, self.fingerprint.options
        axis_values = self.setting.values_on(MODEL_AXES).values()
        return self.setting.detector, self.setting.weights, *axis_values, *hashes

    @property
    def model_id(self) -> str:
        """A hash of the weights, options and code. Moving or upgrading does not change it."""
        fingerprint = self.fingerprint
        code = {
            name: digest for name, digest in fingerprint.code.items() if name != BUILT_IN_PLUGINS
        }
        parts = [
            self.setting.detector,
            self.setting.card,
            fingerprint.weights,
            fingerprint.options,
            code,
        ]
        return self.bundle_model or value_digest(parts)


class Invocation(msgspec.Struct, kw_only=True):
    """One command that planned rows, and where it ran."""

    command: str
    created: str
    machine: Machine
    versions: dict[str, str]
    requested: list[int]
    """The numbers of the rows that the command asked for."""
    budget: list[str] | None = None
    """The budget's terms if the command was a search, and otherwise `None`."""


class Manifest(Invocation, kw_only=True):
    """A run's current plan. The inherited fields describe the command that began the run."""

    format: int = FORMAT
    config: RunConfig
    """The latest command's configuration, including what it inherited from earlier commands."""
    data: DataRecord
    rows: list[PlannedRow]
    additions: list[Invocation] = []

    @property
    def invocations(self) -> list[Invocation]:
        """Every command that planned rows, oldest first."""
        return [self, *self.additions]
