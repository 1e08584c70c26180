"""Find a detector's weights, and every file that belongs to them."""

from collections.abc import Iterable
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import file_digest, files_below, value_digest
from detbench.models.setting import UNTRAINED
from detbench.models.specs import DetectorSpec

CONFIG_SUFFIXES = (".toml", ".json", ".yaml", ".yml", ".cfg", ".txt", ".names", ".prototxt")
TENSOR_SUFFIXES = (".bin", ".data", ".weights")


def find_weights(spec: DetectorSpec, written: str) -> Path | None:
    """Turn `=WEIGHTS` into something on disk, downloading if need be. Raises `Unavailable`."""
    if not written and spec.needs_weights:
        raise DetbenchError(f"{spec.name} has no weights of its own: write {spec.name}=WEIGHTS")
    if not written:
        return spec.weights.fetch() if spec.weights else None
    if written == UNTRAINED:
        return None
    if (path := Path(written).expanduser()).exists():
        return path.absolute()
    if source := spec.find_weights and spec.find_weights(written):
        return source.fetch()
    raise DetbenchError(f"{written}: no such file or folder of weights for {spec.name}")


def weight_files(path: Path, spec: DetectorSpec | None = None) -> list[Path]:
    """All of a folder; or a file, with the tensors and configs that lie beside it."""
    if path.is_dir():
        return files_below(path)
    if spec is None:
        return [path]
    beside = [file for file in path.parent.iterdir() if _belongs_to(path, file.name)]
    named = spec.weight_files(path) if spec.weight_files else ()
    return [path, *sorted(file for file in {*beside, *named} - {path} if file.is_file())]


def _belongs_to(weights: Path, name: str) -> bool:
    if name.startswith((f"{weights.name}.", f"{weights.name}_")):  # such as model.onnx_data
        return True
    if name.startswith(f"{weights.stem}."):
        return name.endswith(CONFIG_SUFFIXES + TENSOR_SUFFIXES)
    stem, suffix = Path(name).stem, Path(name).suffix
    return suffix in CONFIG_SUFFIXES and stem.endswith(("config", "metadata", "classes"))


def weights_digest(path: Path, files: Iterable[Path]) -> str:
    """One hash of `weight_files`, which moving or renaming the weights does not change."""
    if path.is_dir():
        roles = {file: file.relative_to(path).as_posix() for file in files}
    else:
        roles = {file: file.name.removeprefix(path.stem) for file in files}
    return value_digest([(role, file_digest(file)) for file, role in roles.items()])
