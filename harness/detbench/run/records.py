"""The records of a run: what was planned, and what a worker says about how it ran."""

import msgspec

from detbench.core.dataset import Category
from detbench.run.config import RunConfig
from detbench.run.machine import Load, Machine
from detbench.suppression.recipe import Recipe

FORMAT = 1
PREDICTIONS = "predictions"  # the detector that is only a file
CHUNK_PHOTOS = 16
UNTRAINED_CALLS = 10


class Cell(msgspec.Struct, kw_only=True):
    """One detector under one setting: a process's worth of work, and a row per NMS recipe."""

    number: int = 0
    detector: str
    family: str = ""
    licence: str = ""
    weights: str = ""
    """As the user wrote them; empty for the published ones."""
    weights_path: str | None = None
    weights_sha256: str = ""
    published: bool = False
    untrained: bool = False
    device: str = ""
    runtime: str = ""
    precision: str = ""
    threads: int | None = None
    batch: int | None = None
    size: int | None = None
    nms: list[str] = []
    first_row: int = 0
    verdict: str = ""
    """`skipped` or `failed`, if the plan already shows that it cannot run."""
    note: str = ""

    @property
    def model(self) -> tuple[object, ...]:
        """Equal for cells that differ only in how the same network is run."""
        return self.detector, self.weights, self.size

    @property
    def needs_worker(self) -> bool:
        return not self.verdict and self.detector != PREDICTIONS

    def chunks(self, photos: int) -> list[range]:
        """The photos of each stored piece. Every piece is a whole number of batches."""
        batch = self.batch or 1
        photos = min(photos, UNTRAINED_CALLS * batch) if self.untrained else photos
        step = -(-CHUNK_PHOTOS // batch) * batch
        return [range(start, min(start + step, photos)) for start in range(0, photos, step)]


class DataFacts(msgspec.Struct):
    name: str
    split: str
    images: int
    image_root: str
    categories: list[Category]
    labels_sha256: str
    photos_sha256: str


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    command: str
    created: str
    config: RunConfig
    machine: Machine
    versions: dict[str, str]
    data: DataFacts
    file_sha256: dict[str, str]
    """Of plugin files, recipe files and calibration photos."""
    calibration: list[str]
    cells: list[Cell]


class Facts(msgspec.Struct, kw_only=True):
    """Stored with every chunk, so that a chunk stands alone wherever it was made."""

    class_names: list[str]
    recipes: list[str]
    """Each row's recipe as TOML, which unlike JSON has infinity. Empty for a plain detector."""
    hardware: str
    cores: int
    allocator: str
    provider: str
    threads: int
    parameters: int | None
    load_s: float
    first_call_ms: float
    peak_mb: float = 0.0
    gpu_peak_mb: float | None = None
    gflops: float | None = None
    load: Load = msgspec.field(default_factory=Load)

    def recipe(self, index: int) -> Recipe:
        return msgspec.toml.decode(self.recipes[index], type=Recipe)


class Job(msgspec.Struct, kw_only=True):
    """All that crosses into a worker process."""

    cell: Cell
    repeat: int
    chunks: dict[int, list[str]]
    """Photo paths by the position of the chunk's first photo."""
    folder: str
    config: RunConfig
    class_names: list[str]
    known_names: list[str]
    """Every name that a prediction may have and be scored."""
    calibration: list[str]
    count_flops_on: str | None = None
    gpu: str = ""


class Message(msgspec.Struct):
    """A line from a worker. It waits for an answer, so nothing else runs while it times."""

    kind: str
    """`progress`, or its last word: `done`, `restart`, `skipped`, `failed` or `disk`."""
    text: str = ""
    photos: int = 0
