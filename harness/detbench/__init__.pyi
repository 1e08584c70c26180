from .commands.compare import compare
from .commands.evaluate import evaluate
from .commands.export import export
from .commands.functions.load_dataset import load_dataset
from .commands.functions.load_detector import load_detector
from .commands.functions.results import read_results, slices
from .commands.functions.standalone_nms import nms
from .commands.inspect import inspect
from .commands.list_and_fetch import fetch, list_plugins
from .commands.pick import pick
from .commands.plugin import check_plugin, new_plugin
from .commands.predict import predict
from .commands.report import report
from .commands.run import run
from .commands.search import search
from .commands.sweep import sweep
from .commands.train import train
from .core import boxes, grid
from .core.arrays import Pixels
from .core.dataset import Dataset, Predictions
from .core.detections import Detections, Transform
from .core.downloads import Download, cache_folder, is_offline
from .core.errors import DetbenchError, Shortfall, Unavailable, Unsupported
from .core.files import read_record, replacing, write_file
from .core.gpus import cuda_devices
from .core.images import photo_size, read_image
from .core.interval import Interval
from .core.machine import keep_freed_memory
from .core.telemetry import opt_out
from .data.classes import COCO_CLASSES, COCO_SLOTS
from .data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from .data.predictions.collector import Collector
from .data.predictions.sources import load_predictions
from .decide.comparison import Comparison
from .decide.decision import Decision, Pick
from .decide.nms_sweep import Sweep
from .decide.operating_point import OperatingPoint
from .decide.search.findings import Search
from .decide.slice_ranking import Slices
from .metrics.cross_check import cross_check
from .metrics.evaluation import Evaluation
from .models.card import ModelCard
from .models.detector import Batch, Detector, StagedDetector
from .models.hooks import hookimpl
from .models.setting import Setting
from .models.specs import (
    DetectorSpec,
    LoadOptions,
    ModelFile,
    Prepared,
    RuntimeOptions,
    RuntimeSpec,
    TrainingJob,
    WeightSource,
)
from .runs.row import Row
from .runs.run import Run, open_run
from .ship.predicting import Predicted
from .suppression.methods import BUILT_IN_METHODS
from .suppression.recipe import NmsMethod, Recipe

__all__ = [
    "BUILT_IN_METHODS",
    "COCO_CLASSES",
    "COCO_SLOTS",
    "Batch",
    "Collector",
    "Comparison",
    "Dataset",
    "Decision",
    "DetbenchError",
    "Detections",
    "Detector",
    "DetectorSpec",
    "Download",
    "Evaluation",
    "Interval",
    "LabelFormat",
    "LabelSource",
    "LabelledBox",
    "LabelledImage",
    "Labels",
    "LoadOptions",
    "ModelCard",
    "ModelFile",
    "NmsMethod",
    "OperatingPoint",
    "Pick",
    "Pixels",
    "Predicted",
    "Predictions",
    "Prepared",
    "Recipe",
    "Row",
    "Run",
    "RuntimeOptions",
    "RuntimeSpec",
    "Search",
    "Setting",
    "Shortfall",
    "Slices",
    "StagedDetector",
    "Sweep",
    "TrainingJob",
    "Transform",
    "Unavailable",
    "Unsupported",
    "WeightSource",
    "boxes",
    "cache_folder",
    "check_plugin",
    "compare",
    "cross_check",
    "cuda_devices",
    "evaluate",
    "export",
    "fetch",
    "grid",
    "hookimpl",
    "inspect",
    "is_offline",
    "keep_freed_memory",
    "list_plugins",
    "load_dataset",
    "load_detector",
    "load_predictions",
    "new_plugin",
    "nms",
    "open_run",
    "opt_out",
    "photo_size",
    "pick",
    "predict",
    "read_image",
    "read_record",
    "read_results",
    "replacing",
    "report",
    "run",
    "search",
    "slices",
    "sweep",
    "train",
    "write_file",
]
