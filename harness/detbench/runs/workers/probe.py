"""A process that prints the accelerators which the runtimes find, given the plugin files."""

import json
import sys

from detbench.core.errors import Unsupported
from detbench.core.gpus import installed_gpu
from detbench.models.registry import Registry


def probe(plugins: list[str]) -> dict[str, object]:
    models: dict[str, str] = {}
    obstacles: list[str] = []
    for spec in Registry(plugins).runtimes.values():
        if spec.devices and not spec.missing():
            try:
                models |= spec.devices()
            except Unsupported as error:
                obstacles += [] if str(error) in obstacles else [str(error)]
    models |= {name.removesuffix(":0"): model for name, model in models.items()}
    return {
        "models": models,
        "obstacles": obstacles,
        "unused": installed_gpu() if obstacles else "",
    }


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1:])))
