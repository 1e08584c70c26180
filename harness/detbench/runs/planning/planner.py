"""From requested settings to planned rows, with every check that can come before the work."""

import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from detbench.core.errors import DetbenchError, Unavailable, shorten
from detbench.core.files import value_digest
from detbench.data.image_files import image_sizes
from detbench.models.bundle_record import bundle_in
from detbench.models.fingerprint import Fingerprinter
from detbench.models.imports import versions_of
from detbench.models.registry import Registry
from detbench.models.resolving import (
    SettledCards,
    examined,
    identified,
    require_takers,
    resolve,
    with_recipe_file,
)
from detbench.models.setting import UNTRAINED, Setting
from detbench.models.specs import ModelFile
from detbench.models.weights import find_weights, weight_files
from detbench.models.wrappers import require_sane_tile
from detbench.runs.planning.run_data import RunData
from detbench.runs.store.manifest import PlannedRow
from detbench.runs.store.outcome import Caveat


class Planner:
    """Resolves settings, fetches their weights and takes their fingerprints."""

    def __init__(self, data: RunData, registry: Registry, log: Callable[[str], None]) -> None:
        self._data, self._config, self._registry = data, data.config, registry
        self._fingerprint = Fingerprinter(registry, data.task)
        self._weights, self._weight_files = cache(self._find_weights), cache(self._list_files)
        self._file, self._log = cache(self._examine), log

    def plan(self, requests: Sequence[Setting], are_defaults: bool = False) -> list[PlannedRow]:
        """A row for each request, not yet numbered.

        If the detectors `are_defaults`, one whose weights cannot be had is timed untrained.
        """
        requests = [with_recipe_file(request) for request in requests]
        settings = [self._resolved(request) for request in requests]  # before any download
        return [
            self._file_row(request, setting)
            if setting.is_file
            else self._detector_row(request, setting, are_defaults)
            for request, setting in zip(requests, settings, strict=True)
        ]

    def require_options_taken(self, requests: Sequence[Setting], keys: Sequence[str]) -> None:
        names = {request.detector for request in requests if not request.is_file}
        require_takers(keys, [self._registry.detector(name) for name in sorted(names)])

    def _resolved(self, request: Setting) -> Setting:
        if request.is_file:
            if not request.weights or not os.path.exists(request.weights):
                entry = f"{request.detector}={request.weights}".removesuffix("=")
                raise DetbenchError(f"{entry}: write predictions=FILE, with a file that exists")
            return Setting(
                detector=request.detector,
                weights=request.weights,
                weights_path=request.weights,
                options=request.options if request.weights_path else self._reading_options(),
            )
        if request.tile:
            require_sane_tile(request.tile, *self._largest_image)
        # The run folder's own word on plugin files is not taken: it may be someone else's.
        file = self._file(request.detector, request.weights, request.card)
        setting = resolve(
            replace(request, plugins=tuple(self._config.plugin)), self._registry, file
        )
        if not setting.is_int8 or file.precision.startswith("int8"):
            return replace(setting, calibration=())
        return replace(setting, calibration=setting.calibration or self._data.calibration)

    @cached_property
    def _largest_image(self) -> list[int]:
        sizes = image_sizes(self._data.dataset, np.arange(len(self._data.dataset)))
        return list(sizes[sizes.max(1).argmax()].tolist())

    def _examine(self, detector: str, weights: str, card: str) -> ModelFile:
        """Say what some weights are. Trials take a while, so the card they settle is cached."""
        request = Setting(detector=detector, weights=weights, card=card)
        spec = identified(request, self._registry)
        if card or not spec.examine or not os.path.exists(weights) or spec.missing():
            return examined(request, self._registry)
        cards = SettledCards(spec, Path(weights))
        trial_key = value_digest([versions_of(["detbench"]), self._data.examples_digest])
        request = replace(request, card=cards.read(trial_key))
        file = examined(request, self._registry, lambda: self._data.examples)
        cards.write(trial_key, file.card)
        if file.is_inferred:
            shown = (shorten(line) for line in file.card.splitlines())
            self._log(
                "\n  ".join([f"The inferred card of {_without_working_folder(weights)}:", *shown])
            )
        return file

    def _reading_options(self) -> dict[str, str]:
        config = self._config
        options = {"read-as": ",".join(config.read_as), "subset": "true" if config.subset else ""}
        return {key: value for key, value in options.items() if value}

    def _file_row(self, request: Setting, setting: Setting) -> PlannedRow:
        return PlannedRow(
            request=request,
            setting=setting,
            fingerprint=self._fingerprint(setting),
            shown_weights=_without_working_folder(setting.weights),
            named_by_weights=True,
        )

    def _detector_row(self, request: Setting, setting: Setting, is_default: bool) -> PlannedRow:
        spec, config = self._registry.detector(setting.detector), self._config
        row = PlannedRow(
            request=request,
            setting=setting,
            fingerprint=self._fingerprint(replace(setting, weights_path="")),
            repeats=(1 if setting.corruption else config.repeats) if config.timing else 0,
            keeps_candidates=config.candidates and not setting.corruption,
            family=spec.family,
            licence=self._file(request.detector, request.weights, request.card).licence
            or spec.licence,
            shown_weights=_without_working_folder(setting.weights),
            named_by_weights=spec.named_by_weights,
            is_baseline=setting.precision == "fp32"
            and self._registry.runtime(setting.runtime).default,
        )
        if (asked := self._registry.detector(request.detector)) is not spec:
            text = f"It was given as {asked.name}, which is not what its file holds."
            row = replace(row, caveats=[Caveat("weights", text)])
        if missing := spec.missing():
            return replace(row, refusal="skipped", caveats=[Caveat("status", missing)])
        found = self._weights(spec.name, setting.weights)
        if isinstance(found, Unavailable):
            row = replace(row, caveats=[Caveat("download", str(found))])
            if not is_default:
                return replace(row, refusal="failed")
            request, setting = (replace(s, weights=UNTRAINED) for s in (request, setting))
            row = replace(row, request=request)
        elif found:
            setting = replace(setting, weights_path=str(found))
            if bundle := bundle_in(found):
                row = replace(row, bundle_threshold=bundle.threshold, bundle_model=bundle.model_id)
            row = replace(row, weight_files=self._weight_files(spec.name, found))
        return replace(row, setting=setting, fingerprint=self._fingerprint(setting))

    def _find_weights(self, detector: str, written: str) -> Path | Unavailable | None:
        try:
            return find_weights(self._registry.detector(detector), written)
        except Unavailable as error:
            return error

    def _list_files(self, detector: str, weights: Path) -> list[str]:
        return [str(file) for file in weight_files(weights, self._registry.detector(detector))]


def _without_working_folder(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")
