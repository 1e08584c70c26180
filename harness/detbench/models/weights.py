"""Find a detector's weights, and every file that belongs to them."""

from collections.abc import Iterable
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import file_digest, files_below, value_digest
from detbench.models.setting import UNTRAINED
from detbench.models.specs import DetectorSpec

CONFIG_SUFFIXES = (".toml", ".json", ".yaml", ".yml", ".cfg", ".txt", ".names", ".prototxt")
TENSOR_SUFFIXES = (".bin", ".data", ".weights")


def find_weights(spec: DetectorSpec, requested: str) -> Path | None:
    """Return the path of a detector's weights, downloading them if need be.

    `requested` is the part after `=` in `NAME=WEIGHTS`, or empty for the published weights. Return
    `None` if there is nothing to load. Raise `Unavailable` if a download fails.
    """
    if not requested and spec.needs_weights:
        raise DetbenchError(f"{spec.name} has no weights of its own: write {spec.name}=WEIGHTS")
    if not requested:
        return spec.weights.fetch() if spec.weights else None
    if requested == UNTRAINED:
        return None
    if (path := Path(requested).expanduser()).exists():
        return path.absolute()
    if source := spec.find_weights and spec.find_weights(requested):
        return source.fetch()
    raise DetbenchError(f"{requested}: no such file or folder of weights for {spec.name}")


def weight_files(path: Path, spec: DetectorSpec | None = None) -> list[Path]:
    """List the files that make up a model: all of a folder, or a file and its companions.

    The companions are the tensor and config files beside it, and any that the detector's plugin
    names. Without `spec`, as for a file of predictions, a file stands alone.
    """
    if path.is_dir():
        return files_below(path)
    if spec is None:
        return [path]
    beside = [file for file in path.parent.iterdir() if _is_companion(path, file.name)]
    named = spec.weight_files(path) if spec.weight_files else ()
    return [path, *sorted(file for file in {*beside, *named} - {path} if file.is_file())]


def _is_companion(weights: Path, name: str) -> bool:
    """Guess from its name whether a file in the same folder belongs to these weights."""
    if name.startswith((f"{weights.name}.", f"{weights.name}_")):  # such as model.onnx_data
        return True
    if name.startswith(f"{weights.stem}."):
        return name.endswith(CONFIG_SUFFIXES + TENSOR_SUFFIXES)
    file = Path(name)
    return file.suffix in CONFIG_SUFFIXES and file.stem.endswith(("config", "metadata", "classes"))


def weights_digest(path: Path, files: Iterable[Path]) -> str:
    """Hash the files from `weight_files`. Moving or renaming the weights keeps the hash."""
    if path.is_dir():
        relative_names = {file: file.relative_to(path).as_posix() for file in files}
    else:
        relative_names = {file: file.name.removeprefix(path.stem) for file in files}
    return value_digest([(name, file_digest(file)) for file, name in relative_names.items()])
