"""Read the tensors that `torch.save` wrote, without running any code that the file names."""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import detbench

MAX_NESTING_DEPTH = 4  # Set by judgement: how many levels of dictionaries are searched for tensors.
WEIGHTS_OPTION = "weights"  # the `--option` that chooses among a file's copies of a model
AVERAGED_WORDS = ("ema", "averag", "swa")  # what training scripts call their averaged weights


class Inert:
    """Stands in for a pickled class or function, such as a path, and only keeps its state."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class InertMapping:
    """Stands in for a pickled dictionary class. torch's safe loader fills only real dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> dict[str, Any]:
    """Load a saved dictionary with torch's safe loader, with stand-ins for unknown classes."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # the format before torch 1.6 cannot be listed
        names = ["argparse.Namespace"]
    stand_ins: list[Any] = []
    for name in names:
        base = InertMapping if name.lower().endswith("dict") else Inert
        stand_ins.append((type("Inert", (base,), {}), name))
    try:
        with torch.serialization.safe_globals(stand_ins):
            saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    if not isinstance(saved, dict) or not any(flat_tensors(saved)):
        raise detbench.DetbenchError(
            f"{path}: holds objects that only its own code can open. Save model.state_dict()."
        )
    return saved


def flat_tensors(
    saved: dict[Any, Any], depth: int = MAX_NESTING_DEPTH
) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in nested dictionaries, with its keys joined by dots."""
    for key, value in saved.items():
        name = str(key).replace("_orig_mod.", "")  # torch.compile adds this, at any level
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, dict) and depth:
            for inner_name, tensor in flat_tensors(value, depth - 1):
                yield f"{name}.{inner_name}", tensor


def choose_copy(names: list[str], wanted: str | None, path: Path) -> tuple[str, list[str]]:
    """Choose among the copies of a model in one file, and return its name and notes for the user.

    `wanted` is `ema`, `model`, or part of a name. By default the averaged weights are preferred.
    """
    averaged = [name for name in names if any(word in name.lower() for word in AVERAGED_WORDS)]
    plain = [name for name in names if name not in averaged]
    if wanted is None:
        matches = averaged or plain
    else:
        by_kind = {"ema": averaged, "model": plain}
        matches = by_kind.get(wanted) or [name for name in names if wanted in name]
    if len(matches) != 1:
        listed = " and ".join(name.rstrip(".") or "model" for name in names)
        raise detbench.DetbenchError(
            f"{path}: holds the weights {listed}. Name one with --option {WEIGHTS_OPTION}=NAME."
        )
    note = f"The averaged weights were taken. For the others, give --option {WEIGHTS_OPTION}=model."
    return matches[0], [note] if averaged and plain and not wanted else []
