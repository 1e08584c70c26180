"""Write the starter package of `detbench plugin new`."""

import re
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import write_file
from detbench.models.registry import Registry

TEMPLATE = Path(__file__).with_name("template")


def write_package(name: str, folder: Path, torch: bool = False) -> Path:
    """Write a plugin package into `folder`, and return the file that holds its detector.

    With `torch`, the detector is a small trainable PyTorch network. Otherwise it needs no weights.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise DetbenchError(f"{name!r}: a name is letters, digits and hyphens, such as my-detector")
    if name in Registry().detectors or name == "predictions":
        raise DetbenchError(f"There is a detector {name!r} already")
    if folder.exists() and any(folder.iterdir()):
        raise DetbenchError(f"{folder}: is not empty. Give another --out.")
    module = f"detbench_{name.lower().replace('-', '_')}"
    template = TEMPLATE / "torch" if torch else TEMPLATE
    for source in template.glob("*.in"):
        text = source.read_text().replace("my_detector", module).replace("my-detector", name)
        write_file(folder / source.stem.replace("my_detector", module), text)
    return folder / f"{module}.py"
