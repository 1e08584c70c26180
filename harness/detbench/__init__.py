"""detbench: choose an object detector for your own data and hardware.

Names are imported on first use, so that the command line and plugin listings start quickly.
"""

from typing import TYPE_CHECKING, Any

_HOMES = {
    "core": "boxes grid",
    "api": "nms",
    "core.arrays": "Pixels",
    "core.dataset": "Dataset Predictions",
    "core.detections": "Detections Transform",
    "core.downloads": "Download cache_folder is_offline",
    "core.errors": "DetbenchError Unavailable Unsupported",
    "core.files": "read_record replacing write_file",
    "core.images": "photo_size read_image",
    "datasets.coco_classes": "COCO_CLASSES COCO_SLOTS",
    "datasets.collector": "Collector",
    "datasets.loading": "load_dataset",
    "datasets.predictions": "load_predictions",
    "metrics.cross_check": "cross_check",
    "metrics.evaluation": "Evaluation evaluate",
    "plugin.check": "check_plugin",
    "plugin.detector": "Batch Detector StagedDetector",
    "plugin.hooks": "hookimpl",
    "plugin.loading": "load_detector",
    "plugin.specs": (
        "DetectorSpec LoadOptions Prepared RuntimeOptions RuntimeSpec TrainingJob WeightSource"
    ),
    "run.folder": "read_results",
    "run.machine": "keep_freed_memory",
    "core.telemetry": "opt_out",
    "suppression.methods": "BUILT_IN_METHODS",
    "suppression.recipe": "NmsMethod Recipe",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from detbench.api import nms as nms
    from detbench.core import boxes as boxes, grid as grid
    from detbench.core.arrays import Pixels as Pixels
    from detbench.core.dataset import Dataset as Dataset, Predictions as Predictions
    from detbench.core.detections import Detections as Detections, Transform as Transform
    from detbench.core.downloads import (
        Download as Download,
        cache_folder as cache_folder,
        is_offline as is_offline,
    )
    from detbench.core.errors import (
        DetbenchError as DetbenchError,
        Unavailable as Unavailable,
        Unsupported as Unsupported,
    )
    from detbench.core.files import (
        read_record as read_record,
        replacing as replacing,
        write_file as write_file,
    )
    from detbench.core.images import photo_size as photo_size, read_image as read_image
    from detbench.core.telemetry import opt_out as opt_out
    from detbench.datasets.coco_classes import (
        COCO_CLASSES as COCO_CLASSES,
        COCO_SLOTS as COCO_SLOTS,
    )
    from detbench.datasets.collector import Collector as Collector
    from detbench.datasets.loading import load_dataset as load_dataset
    from detbench.datasets.predictions import load_predictions as load_predictions
    from detbench.metrics.cross_check import cross_check as cross_check
    from detbench.metrics.evaluation import Evaluation as Evaluation, evaluate as evaluate
    from detbench.plugin.check import check_plugin as check_plugin
    from detbench.plugin.detector import (
        Batch as Batch,
        Detector as Detector,
        StagedDetector as StagedDetector,
    )
    from detbench.plugin.hooks import hookimpl as hookimpl
    from detbench.plugin.loading import load_detector as load_detector
    from detbench.plugin.specs import (
        DetectorSpec as DetectorSpec,
        LoadOptions as LoadOptions,
        Prepared as Prepared,
        RuntimeOptions as RuntimeOptions,
        RuntimeSpec as RuntimeSpec,
        TrainingJob as TrainingJob,
        WeightSource as WeightSource,
    )
    from detbench.run.folder import read_results as read_results
    from detbench.run.machine import keep_freed_memory as keep_freed_memory
    from detbench.suppression.methods import BUILT_IN_METHODS as BUILT_IN_METHODS
    from detbench.suppression.recipe import NmsMethod as NmsMethod, Recipe as Recipe
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'detbench' has no attribute {name!r}")
        home = __import__(f"detbench.{_HOME_OF[name]}", fromlist=[name])
        globals()[name] = getattr(home, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted(_HOME_OF)
