"""Stop the libraries that detectors use from sending telemetry or installing packages."""

import os

from detbench.core.downloads import cache_folder, is_offline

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
    """Turn off telemetry, automatic installs and unsafe unpickling.

    Call this before importing a detector's library. It also moves ultralytics' settings into
    detbench's cache, unless the user has chosen a folder for them.
    """
    os.environ.update(OPT_OUTS | ({"HF_HUB_OFFLINE": "1"} if is_offline() else {}))
    settings = cache_folder() / "ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("YOLO_CONFIG_DIR", str(settings))
    os.environ.setdefault("YOLO_VERBOSE", "0")
