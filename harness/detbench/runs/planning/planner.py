"""Turn requested settings into planned rows, making every check that needs no measurement.

A row is one detector under one setting, or one file of predictions. Its fingerprint holds hashes of
the setting, the weights and the code. A model card says how to feed a model and decode its output.
"""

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
    """Fills in the defaults of settings, fetches their weights and computes their fingerprints."""

    def __init__(self, data: RunData, registry: Registry, log: Callable[[str], None]) -> None:
        self._data = data
        self._config = data.config
        self._registry = registry
        self._log = log
        self._fingerprint = Fingerprinter(registry, data.task)
        # Many rows share their weights, so each of these slow steps runs once per file.
        self._weights = cache(self._find_weights)
        self._weight_files = cache(self._list_weight_files)
        self._model_file = cache(self._examine)

    def plan(self, requests: Sequence[Setting], are_defaults: bool = False) -> list[PlannedRow]:
        """Return an unnumbered row for each request.

        `are_defaults` means that the user named no detectors. A detector whose weights cannot be
        downloaded is then timed with random weights instead of failing.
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
        """Raise if none of the requested detectors accepts one of these `--option` keys."""
        names = {request.detector for request in requests if not request.is_file}
        require_takers(keys, [self._registry.detector(name) for name in sorted(names)])

    def _resolved(self, request: Setting) -> Setting:
        """Check a request and fill in its defaults, including the calibration images for int8."""
        if request.is_file:
            if not request.weights or not os.path.exists(request.weights):
                entry = f"{request.detector}={request.weights}".removesuffix("=")
                raise DetbenchError(f"{entry}: write predictions=FILE, with a file that exists")
            return Setting(
                detector=request.detector,
                weights=request.weights,
                weights_path=request.weights,
                options=request.options
                if request.weights_path
                else self._prediction_file_options(),
            )
        if request.tile:
            require_sane_tile(request.tile, *self._largest_image_size)
        # A stored request may come from someone else's folder, so its plugin files are ignored.
        file = self._model_file(request.detector, request.weights, request.card)
        setting = resolve(
            replace(request, plugins=tuple(self._config.plugin)), self._registry, file
        )
        if not setting.is_int8 or file.precision.startswith("int8"):
            return replace(setting, calibration=())
        return replace(setting, calibration=setting.calibration or self._data.calibration)

    @cached_property
    def _largest_image_size(self) -> list[int]:
        """The size in pixels of the scored image that has the longest side."""
        sizes = image_sizes(self._data.dataset, np.arange(len(self._data.dataset)))
        return list(sizes[sizes.max(1).argmax()].tolist())

    def _examine(self, detector: str, weights: str, card: str) -> ModelFile:
        """Identify a weights file. Inferring its card takes trial runs, so the card is cached."""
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
            heading = f"The inferred card of {_without_working_folder(weights)}:"
            self._log("\n  ".join([heading, *shown]))
        return file

    def _prediction_file_options(self) -> dict[str, str]:
        """Return `--read-as` and `--subset` as the options of a file of predictions."""
        config = self._config
        options = {"read-as": ",".join(config.read_as), "subset": "true" if config.subset else ""}
        return {key: value for key, value in options.items() if value}

    def _file_row(self, request: Setting, setting: Setting) -> PlannedRow:
        """Plan a row that scores a file of predictions."""
        return PlannedRow(
            request=request,
            setting=setting,
            fingerprint=self._fingerprint(setting),
            shown_weights=_without_working_folder(setting.weights),
            named_by_weights=True,
        )

    def _detector_row(self, request: Setting, setting: Setting, is_default: bool) -> PlannedRow:
        """Plan a row that runs a detector. It is marked if it lacks a package or its weights."""
        spec = self._registry.detector(setting.detector)
        config = self._config
        model_file = self._model_file(request.detector, request.weights, request.card)
        repeats = 1 if setting.corruption else config.repeats
        row = PlannedRow(
            request=request,
            setting=setting,
            fingerprint=self._fingerprint(replace(setting, weights_path="")),
            repeats=repeats if config.timing else 0,
            keeps_candidates=config.candidates and not setting.corruption,
            family=spec.family,
            licence=model_file.licence or spec.licence,
            shown_weights=_without_working_folder(setting.weights),
            named_by_weights=spec.named_by_weights,
            is_baseline=setting.precision == "fp32"
            and self._registry.runtime(setting.runtime).default,
        )
        if (asked := self._registry.detector(request.detector)) is not spec:
            text = f"The weights were given as {asked.name}, but the file holds {spec.name}."
            row = replace(row, caveats=[Caveat("weights", text)])
        if missing := spec.missing():
            return replace(row, refusal="skipped", caveats=[Caveat("status", missing)])
        found = self._weights(spec.name, setting.weights)
        if isinstance(found, Unavailable):
            row = replace(row, caveats=[Caveat("download", str(found))])
            if not is_default:
                return replace(row, refusal="failed")
            setting = replace(setting, weights=UNTRAINED)
            row = replace(row, request=replace(request, weights=UNTRAINED))
        elif found:
            setting = replace(setting, weights_path=str(found))
            if bundle := bundle_in(found):
                row = replace(row, bundle_threshold=bundle.threshold, bundle_model=bundle.model_id)
            row = replace(row, weight_files=self._weight_files(spec.name, found))
        return replace(row, setting=setting, fingerprint=self._fingerprint(setting))

    def _find_weights(self, detector: str, written: str) -> Path | Unavailable | None:
        """Find or download weights. A failed download is returned, so that it is cached too."""
        try:
            return find_weights(self._registry.detector(detector), written)
        except Unavailable as error:
            return error

    def _list_weight_files(self, detector: str, weights: Path) -> list[str]:
        return [str(file) for file in weight_files(weights, self._registry.detector(detector))]


def _without_working_folder(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")
