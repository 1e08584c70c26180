"""A process that prints, as JSON, the accelerators that the runtimes find.

Its arguments are plugin files. It is a separate process because asking imports a framework.
"""

import json
import sys

from detbench.core.errors import Unsupported
from detbench.core.gpus import installed_gpu
from detbench.models.registry import Registry


def probe(plugins: list[str]) -> dict[str, object]:
    """Return the fields of `process.Accelerators`. Device `cuda:0` is also listed as `cuda`."""
    models: dict[str, str] = {}
    obstacles: list[str] = []
    for spec in Registry(plugins).runtimes.values():
        if spec.devices and not spec.missing():
            try:
                models |= spec.devices()
            except Unsupported as error:
                obstacles.append(str(error))
    models |= {name.removesuffix(":0"): model for name, model in models.items()}
    return {
        "models": models,
        "obstacles": list(dict.fromkeys(obstacles)),
        "unused": installed_gpu() if obstacles else "",
    }


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1:])))
