"""The built-in detectors' specs. Importing them imports no framework."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import detbench
from detbench_plugins.detectors.catalogue import Entry, catalogue, name_on
from detbench_plugins.detectors.identify import (
    architectures,
    backbone_in,
    is_a_checkpoint,
    model_type,
)
from detbench_plugins.hub import HubModel, hub_model
from detbench_plugins.lazy import lazy

SAVED_MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin")
EXPORTED = ("onnx", "openvino", "bundle")


@detbench.hookimpl
def detbench_detectors() -> Iterator[detbench.DetectorSpec]:
    specs = [*map(_spec_of, catalogue().values()), *_exported()]
    by_name = {name: spec for spec in specs for name in (spec.name, *spec.aliases)}
    held_by = cache(partial(architectures, known=by_name.keys()))
    for spec in specs:
        entry = catalogue().get(spec.name)
        own = by_name.get(entry.key, spec) if entry else spec  # fcos-r18 opens as fcos-r50
        yield replace(
            spec,
            opens=partial(_opens, {spec.name, *spec.aliases}, held_by),
            identify=partial(_identify_with_backbone, own, by_name, held_by),
        )


def _opens(names: set[str], held_by: Callable[[Path], Sequence[str]], path: Path) -> bool:
    return not names.isdisjoint(held_by(path))


def _identify_with_backbone(
    asked: detbench.DetectorSpec,
    by_name: Mapping[str, detbench.DetectorSpec],
    held_by: Callable[[Path], Sequence[str]],
    path: Path,
) -> str:
    spec = by_name[_identify(asked, by_name, held_by, path)]
    backbone = backbone_in(path) if spec.on_backbone else ""
    return spec.on_backbone(backbone) if spec.on_backbone and backbone else spec.name


def _identify(
    asked: detbench.DetectorSpec,
    by_name: Mapping[str, detbench.DetectorSpec],
    held_by: Callable[[Path], Sequence[str]],
    path: Path,
) -> str:
    """ultralytics and transformers load any model of their own, so a row takes its file's name."""
    held = [by_name[name] for name in held_by(path) if name in by_name]
    is_exported = any(spec.name in EXPORTED for spec in held)
    if asked.extra == "transformers" and not is_exported and (kind := model_type(path)):
        return asked.name if catalogue()[asked.name].model == kind else "transformers"
    opens_checkpoints = asked.extra != "transformers" and asked.name not in EXPORTED
    if asked in held or (not held and opens_checkpoints and is_a_checkpoint(path)):
        return asked.name
    if held and asked.extra == held[0].extra == "ultralytics":
        return asked.name if asked.named_by_weights else held[0].name
    if held:
        kind = held[0].family.removeprefix("any ") if held[0].named_by_weights else held[0].name
        raise detbench.DetbenchError(
            f"{path}: its kind is {kind}, not {asked.name}. Give the path alone, without a name."
        )
    wanted = "a folder from save_pretrained" if asked.extra == "transformers" else "a whole file"
    raise detbench.DetbenchError(f"{path}: is not {wanted} of weights for {asked.name}")


def _spec_of(entry: Entry) -> detbench.DetectorSpec:
    has_alias = entry.key != entry.name and (entry.weights or entry.library == "detbench")
    is_from_hub = entry.library == "transformers"
    assets = partial(_ultralytics_asset, entry.host) if entry.name == "ultralytics" else None
    return detbench.DetectorSpec(
        name=entry.name,
        aliases=(entry.key,) if has_alias else (),
        family=entry.family,
        licence=entry.licence,
        weights_licence=entry.weights_licence if entry.weights else "",
        published_ap=entry.ap,
        published_by=entry.source if entry.ap else "",
        requires=entry.requires,
        extra=entry.extra or entry.library,
        weights=_weights_of(entry) if entry.weights else None,
        find_weights=hub_model if is_from_hub else assets,
        weight_files=_saved_model_files if is_from_hub else None,
        needs_weights=not entry.weights,
        named_by_weights=entry.is_generic,
        options=entry.options,
        alternatives=entry.alternatives,
        default=entry.default,
        load=lazy(f"detectors.{entry.adapter}:load", entry.key),
        train=lazy(f"{entry.trainer}:train", entry.key) if entry.trainer else None,
        backbone=entry.backbone,
        on_backbone=partial(name_on, entry) if entry.stem else None,
    )


def _weights_of(entry: Entry) -> detbench.WeightSource:
    if not entry.host:
        return HubModel(entry.weights)
    checksum = re.search(r"-([0-9a-f]{8})\.pth", entry.weights)  # as torchvision names its files
    return detbench.Download(f"{entry.host}/{entry.weights}", checksum[1] if checksum else "")


def _ultralytics_asset(host: str, written: str) -> detbench.Download | None:
    is_asset = written.startswith(("yolo", "rtdetr")) and "/" not in written
    return detbench.Download(f"{host}/{written.removesuffix('.pt')}.pt") if is_asset else None


def _saved_model_files(weights: Path) -> list[Path]:
    """transformers reads the whole folder that a given file lies in."""
    return [file for file in weights.parent.iterdir() if file.suffix in SAVED_MODEL_SUFFIXES]


def _exported() -> Iterator[detbench.DetectorSpec]:
    of_a_file = partial(
        detbench.DetectorSpec, needs_weights=True, named_by_weights=True, options=()
    )
    for name, family, extra in (
        ("onnx", "ONNX file", "onnxruntime"),
        ("openvino", "OpenVINO file", "openvino"),
    ):
        yield of_a_file(
            name=name,
            family=family,
            requires=(name,),
            extra=extra,
            weight_files=lazy("foreign.graph_files:files_of"),
            examine=lazy("foreign.inference:examine"),
            load=lazy("foreign.inference:load"),
        )
    yield of_a_file(name="bundle", family="bundle", load=lazy("portable.detector:load"))
