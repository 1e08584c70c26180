"""Frameworks are imported only when a detector or runtime is used, and never phone home."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import detbench

# Each library reads its switch while it is being imported.
OPT_OUTS = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "ULTRALYTICS_SAFE_LOAD": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}


def opt_out() -> None:
    """Turn off telemetry, automatic installs and unsafe unpickling."""
    os.environ.update(OPT_OUTS)
    settings = detbench.cache_folder() / "ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("YOLO_CONFIG_DIR", str(settings))
    os.environ.setdefault("YOLO_VERBOSE", "0")


def lazy(target: str, *first: Any) -> Callable[..., Any]:
    """Stand in for `module:function` of this package, with its first arguments."""

    def call(*rest: Any) -> Any:
        opt_out()
        module, _, function = target.partition(":")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*first, *rest)

    return call
