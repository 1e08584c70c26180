"""Everything that a PyTorch detector needs to be run, exported, bundled and trained by detbench.

This is the one public module of `detbench_plugins`, and docs/plugins.md describes it. It imports
torch, so import it inside your plugin's `load` and `train` functions.
"""

from detbench_plugins.pytorch.batch_norm import freeze_batch_norms, settle_batch_norms
from detbench_plugins.pytorch.checkpoints import (
    Checkpoint,
    CheckpointInfo,
    load_network,
    load_state,
    read_checkpoint,
    require_names,
    save_checkpoint,
    timm_backbone,
)
from detbench_plugins.pytorch.detector import (
    Network,
    Normalise,
    TorchDetector,
    as_planes,
    best_pairs,
    letterboxed,
    on_device,
    round_up,
    rows_of,
    seeded,
)
from detbench_plugins.pytorch.examples import Example, TrainingBatch, collate
from detbench_plugins.pytorch.roi_align import region_taps, sum_rows
from detbench_plugins.pytorch.training_loop import Trainee, fit, start_network, take_what_fits

__all__ = [
    "Checkpoint",
    "CheckpointInfo",
    "Example",
    "Network",
    "Normalise",
    "TorchDetector",
    "Trainee",
    "TrainingBatch",
    "as_planes",
    "best_pairs",
    "collate",
    "fit",
    "freeze_batch_norms",
    "letterboxed",
    "load_network",
    "load_state",
    "on_device",
    "read_checkpoint",
    "region_taps",
    "require_names",
    "round_up",
    "rows_of",
    "save_checkpoint",
    "seeded",
    "settle_batch_norms",
    "start_network",
    "sum_rows",
    "take_what_fits",
    "timm_backbone",
]
