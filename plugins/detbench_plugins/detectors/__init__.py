"""This plugin registers the built-in detectors, without importing any framework.

A spec (`DetectorSpec`) tells the harness what a detector is called, where its weights are, and how
to load and train it. There is one for each entry of catalogue.toml, and one for each kind of
exported model. A generic spec, such as `transformers`, stands for any model of its library.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import detbench
from detbench_plugins.detectors.catalogue import Entry, catalogue, name_with_backbone
from detbench_plugins.detectors.identify import backbone_in, detectors_for, is_checkpoint
from detbench_plugins.hub import HubModel, hub_model, model_type
from detbench_plugins.lazy import lazy

SAVED_MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin")  # as save_pretrained writes
EXPORTED_KINDS = ("onnx", "openvino", "bundle")
# A function that returns the names of the detectors whose weights a file could hold.
Inspector = Callable[[Path], Sequence[str]]


@detbench.hookimpl
def detbench_detectors() -> Iterator[detbench.DetectorSpec]:
    """Yield every built-in spec, with the functions that recognise its weights files."""
    specs = [*map(_spec_of, catalogue().values()), *_exported_specs()]
    by_name = {name: spec for spec in specs for name in (spec.name, *spec.aliases)}
    # Every spec is asked about the same file, so the file is read only once.
    inspect = cache(partial(detectors_for, known_names=by_name.keys()))
    for spec in specs:
        entry = catalogue().get(spec.name)
        # A detector on another backbone is recognised by its architecture: fcos-r18 as fcos-r50.
        base_spec = by_name.get(entry.key, spec) if entry else spec
        yield replace(
            spec,
            opens=partial(_opens, {spec.name, *spec.aliases}, inspect),
            identify=partial(_identify, base_spec, by_name, inspect),
        )


def _opens(names: set[str], inspect: Inspector, path: Path) -> bool:
    return not names.isdisjoint(inspect(path))


def _identify(
    requested: detbench.DetectorSpec,
    by_name: Mapping[str, detbench.DetectorSpec],
    inspect: Inspector,
    path: Path,
) -> str:
    """Return the name to report for `requested=path`, going by the file's model and backbone."""
    matches = [by_name[name] for name in inspect(path) if name in by_name]
    spec = by_name[_architecture_name(requested, matches, path)]
    if spec.on_backbone and (backbone := backbone_in(path)):
        return spec.on_backbone(backbone)
    return spec.name


def _architecture_name(
    requested: detbench.DetectorSpec, matches: Sequence[detbench.DetectorSpec], path: Path
) -> str:
    """Return the name of the spec that loads a file, or raise if it is not what was requested.

    `matches` are the specs that the file's contents fit. ultralytics and transformers can load any
    model of their own, so there the file's real name replaces the requested one.
    """
    wants_transformers = requested.extra == "transformers"
    is_exported = any(spec.name in EXPORTED_KINDS for spec in matches)
    if wants_transformers and not is_exported and (kind := model_type(path)):
        return requested.name if catalogue()[requested.name].model == kind else "transformers"
    if requested in matches:
        return requested.name
    if matches:
        match = matches[0]
        if requested.extra == match.extra == "ultralytics":
            return requested.name if requested.named_by_weights else match.name
        kind = match.family.removeprefix("any ") if match.named_by_weights else match.name
        raise detbench.DetbenchError(
            f"{path}: its kind is {kind}, not {requested.name}. "
            "Give the path alone, without a name."
        )
    # The adapter checks the tensors of a checkpoint that was not recognised.
    if not wants_transformers and requested.name not in EXPORTED_KINDS and is_checkpoint(path):
        return requested.name
    expected = "a folder from save_pretrained" if wants_transformers else "a whole file"
    raise detbench.DetbenchError(f"{path}: is not {expected} of weights for {requested.name}")


def _spec_of(entry: Entry) -> detbench.DetectorSpec:
    """Turn a catalogue entry into a spec whose `load` and `train` import the adapter lazily."""
    has_alias = entry.key != entry.name and (entry.weights or entry.library == "detbench")
    is_on_hub = entry.library == "transformers"
    find_asset = partial(_ultralytics_asset, entry.host) if entry.name == "ultralytics" else None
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
        weights=_published_weights(entry) if entry.weights else None,
        find_weights=hub_model if is_on_hub else find_asset,
        weight_files=_saved_model_files if is_on_hub else None,
        needs_weights=not entry.weights,
        named_by_weights=entry.is_generic,
        options=entry.options,
        alternatives=entry.alternatives,
        default=entry.default,
        load=lazy(f"detectors.{entry.adapter}:load", entry.key),
        train=lazy(f"detectors.{entry.trainer}:train", entry.key) if entry.trainer else None,
        backbone=entry.backbone,
        on_backbone=partial(name_with_backbone, entry) if entry.stem else None,
    )


def _published_weights(entry: Entry) -> detbench.WeightSource:
    if not entry.host:
        return HubModel(entry.weights)
    # torchvision ends each file's name with the start of its SHA-256.
    checksum = re.search(r"-([0-9a-f]{8})\.pth", entry.weights)
    return detbench.Download(f"{entry.host}/{entry.weights}", checksum[1] if checksum else "")


def _ultralytics_asset(host: str, weights: str) -> detbench.Download | None:
    """Return the download for a bare name of ultralytics' weights, such as `yolo12n.pt`."""
    is_asset = weights.startswith(("yolo", "rtdetr")) and "/" not in weights
    return detbench.Download(f"{host}/{weights.removesuffix('.pt')}.pt") if is_asset else None


def _saved_model_files(weights: Path) -> list[Path]:
    """List the model files beside `weights`, because transformers reads that whole folder."""
    return [file for file in weights.parent.iterdir() if file.suffix in SAVED_MODEL_SUFFIXES]


def _exported_specs() -> Iterator[detbench.DetectorSpec]:
    """Yield the specs for other tools' ONNX and OpenVINO files, and for our own bundles."""
    file_spec = partial(
        detbench.DetectorSpec, needs_weights=True, named_by_weights=True, options=()
    )
    for name, family, extra in (
        ("onnx", "ONNX file", "onnxruntime"),
        ("openvino", "OpenVINO file", "openvino"),
    ):
        yield file_spec(
            name=name,
            family=family,
            requires=(name,),
            extra=extra,
            weight_files=lazy("foreign.graph_files:files_of"),
            examine=lazy("foreign.inference:examine"),
            load=lazy("foreign.inference:load"),
        )
    yield file_spec(name="bundle", family="bundle", load=lazy("portable.detector:load"))
