"""manifest.json: a run's data and its planned rows."""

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

FORMAT = 3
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
    """Empty if no row needed the images."""
    sampled_from: int | None = None
    """How many images there were, if these are a seeded sample."""
    unsampled_classes: list[str] = []
    max_detections: int = COCO_CAP
    """What AP counts, per image and class."""
    boxes_per_image: int | None = None
    """What detectors' own caps were raised to."""
    groups: int | None = None
    """How many groups the images form. `None` if none were looked for, as in format 1."""
    group_sources: tuple[str, ...] = ()
    leaks: dict[str, int] = {}
    """By other split: how many of the images have a copy in it."""
    format: str = ""
    notes: tuple[str, ...] = ()
    """What the reader mended or passed over."""
    metadata_sha256: str = ""
    slices: list[str] = []
    """The fields that the run's own `--by` and `--metadata` gave slices for."""
    spare_images: int = 0
    """How many images that are not scored were at hand for timing."""


class ImageRelations(msgspec.Struct):
    """relations.json: which images belong together, and which are also in another split."""

    groups: list[int]
    leaks: dict[int, Leak]


class PlannedRow(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that is known about a row before it runs."""

    number: int = 0
    network_pass: int = 0
    """Rows that differ only in NMS share this number, one worker, and the folder `cells/N`."""
    request: Setting
    """As it was asked for, with its defaults still open. `--add-to` builds on this."""
    setting: Setting
    fingerprint: Fingerprint
    repeats: int = 0
    """How many processes time it. 0 for accuracy alone."""
    timed_calls: int = 0
    """How many calls each of them times. 0 for all the images."""
    is_searched: bool = False
    """Whether a search planned it, which need not finish it."""
    keeps_candidates: bool = False
    family: str = ""
    licence: str = ""
    shown_weights: str = ""
    """Without the working folder, since tables get shared."""
    weight_files: list[str] = []
    named_by_weights: bool = False
    bundle_threshold: Threshold | None = None
    """The threshold that its weights came with, if they are a bundle."""
    bundle_model: str = ""
    """For a bundle, the `model_id` of the row that it was written from."""
    is_baseline: bool = False
    """Whether it is the plain way to run its model, from which changes in AP are given."""
    refusal: Status | None = None
    """Set if the plan already shows that it cannot run."""
    caveats: list[Caveat] = []
    format_1_index: int | None = None
    """Its place among the recipes of its network pass, if it was stored in format 1."""
    format_1_outcome: Outcome | None = None

    @property
    def model(self) -> tuple[object, ...]:
        """Equal for rows that differ only in how the same network is run."""
        contents = self.fingerprint.weights, self.fingerprint.options
        on_axes = self.setting.values_on(MODEL_AXES).values()
        return self.setting.detector, self.setting.weights, *on_axes, *contents

    @property
    def model_id(self) -> str:
        """A hash of its weights, options and code, which neither a move nor an upgrade changes."""
        known = self.fingerprint
        code = {name: digest for name, digest in known.code.items() if name != BUILT_IN_PLUGINS}
        parts = [self.setting.detector, self.setting.card, known.weights, known.options, code]
        return self.bundle_model or value_digest(parts)


class Invocation(msgspec.Struct, kw_only=True):
    """One command that planned rows, and where it ran."""

    command: str
    created: str
    machine: Machine
    versions: dict[str, str]
    requested: list[int]
    """The numbers of the rows that it asked for."""
    budget: list[str] | None = None
    """Set for a search."""


class Manifest(Invocation, kw_only=True):
    """The command that began a run, and the run as it now stands."""

    format: int = FORMAT
    config: RunConfig
    """Of the latest command, with what it inherited."""
    data: DataRecord
    rows: list[PlannedRow]
    additions: list[Invocation] = []

    @property
    def invocations(self) -> list[Invocation]:
        return [self, *self.additions]
