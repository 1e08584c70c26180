"""Tensors from what `torch.save` wrote, without running any code that the file names."""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import detbench

DEEPEST = 4  # dictionaries within dictionaries
WHICH = "weights"  # the option
_AVERAGED = ("ema", "averag", "swa")


class Inert:
    """Stands in for a class or function, such as a path or a NumPy scalar, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class InertMapping:
    """torch fills only true dictionaries."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> dict[str, Any]:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # the format before torch 1.6 cannot be listed
        names = ["argparse.Namespace"]
    kinds = [InertMapping if name.lower().endswith("dict") else Inert for name in names]
    stand_ins = [
        (type("Inert", (kind,), {}), name) for kind, name in zip(kinds, names, strict=True)
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
            saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    if not isinstance(saved, dict) or not any(flat_tensors(saved)):
        raise detbench.DetbenchError(
            f"{path}: holds objects that only its own code can open. Save model.state_dict()."
        )
    return saved


def flat_tensors(saved: dict[Any, Any], depth: int = DEEPEST) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, under the dotted names of the dictionaries that it lies in."""
    for key, value in saved.items():
        name = str(key).replace("_orig_mod.", "")  # which torch.compile adds, at any level
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, dict) and depth:
            yield from ((f"{name}.{inner}", t) for inner, t in flat_tensors(value, depth - 1))


def choose_copy(names: list[str], wanted: str | None, path: Path) -> tuple[str, list[str]]:
    """Which of a file's copies of the model to take, by default the averaged; and a note."""
    averaged = [name for name in names if any(word in name.lower() for word in _AVERAGED)]
    plain = [name for name in names if name not in averaged]
    shown = " and ".join(name.rstrip(".") or "model" for name in names)
    if wanted is None:
        fitting = averaged or plain
    else:
        fitting = {"ema": averaged, "model": plain}.get(wanted) or [n for n in names if wanted in n]
    if len(fitting) != 1:
        raise detbench.DetbenchError(
            f"{path}: holds the weights {shown}. Name one with --option {WHICH}=NAME."
        )
    if wanted or not (averaged and plain):
        return fitting[0], []
    note = f"The averaged weights were taken. For the others, give --option {WHICH}=model."
    return fitting[0], [note]
