"""Settle a graph's card: from its metadata, then its names and shapes, then labelled images."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

import detbench
from detbench_plugins.foreign import readings
from detbench_plugins.foreign.declared import (
    PLUGIN_HINT,
    PREPARATION,
    UNTRIED,
    Declared,
    full_card,
    image_port,
    knowledge,
)
from detbench_plugins.foreign.graph_files import GraphFile, read_graph
from detbench_plugins.foreign.metadata import from_metadata, sidecar_of
from detbench_plugins.foreign.readings import Probe
from detbench_plugins.portable.detector import CardDetector, with_options

PLAUSIBLE_AP50, LEAST_GAIN = 0.05, 0.02
Examples = Callable[[], detbench.Dataset | None]


def examine(path: Path, card: str, examples: Examples) -> detbench.ModelFile:
    graph = read_graph(path)
    declared = _parsed(card, path) if card else _settled(graph, examples)
    return detbench.ModelFile(
        card=declared.as_toml(),
        is_inferred=bool(declared.inferred_from),
        runtime=readings.usual_runtime(graph),
        precision=graph.stored,
        licence=declared.licence or "",
    )


def load(options: detbench.LoadOptions) -> CardDetector:
    if options.weights is None:
        raise detbench.Unsupported("A graph has no untrained form")
    graph, declared = read_graph(options.weights), _parsed(options.card, options.weights)
    card = full_card(declared, graph, Probe(graph).slots(declared))
    is_size_stated = options.size or declared.width or declared.height
    if card.resize.size_step and not is_size_stated:
        note = f"Its file takes any size and states none, so {card.resize.size} px is a guess."
        card = replace(card, notes=(note, *card.notes))
    return CardDetector(with_options(card, options), graph.files)


def _parsed(card: str, path: Path) -> Declared:
    try:
        return msgspec.toml.decode(card, type=Declared)
    except msgspec.DecodeError as error:
        raise detbench.DetbenchError(f"The card for {path}: {error}") from None


def _settled(graph: GraphFile, examples: Examples) -> Declared:
    sidecar, probe = sidecar_of(graph), Probe(graph)
    given = detbench.read_record(sidecar, Declared) if sidecar.is_file() else Declared()
    if not any(given.class_names or ()):  # a template that has not been filled in
        given = replace(given, class_names=None)
    if image_port(graph).is_grey:
        given = replace(given, channels="grey")
    if not _is_whole(given):
        given = given.completed_by(replace(from_metadata(graph), inferred_from="its metadata"))
    if given.output:
        full_card(given, graph, probe.slots(given))
    meanings = list(readings.output_readings(given, probe))
    if not meanings:
        shapes = ", ".join(f"{name} {list(v.shape)}" for name, v in probe.outputs.items())
        if not any(probe.lengths(known) is not None for known in knowledge().layouts.values()):
            raise detbench.DetbenchError(
                f"{graph.path}: its outputs, {shapes}, fit no known layout. {PLUGIN_HINT}"
            )
        fitting = [replace(given, output=name) for name in probe.layouts()]
        if fitting and not given.class_names:
            _refuse(graph, fitting[0], "it does not name its classes")
        names = f" with {len(given.class_names)} classes" if given.class_names else ""
        _refuse(graph, given, f"its outputs, {shapes}, fit no known layout{names}", PLUGIN_HINT)
    if _is_whole(given) and not given.inferred_from:
        return given
    if given.class_names and len(meanings) == 1 and _is_whole(meanings[0]):
        return meanings[0]
    usual = readings.preparations(meanings[0], graph)[0]
    dataset = examples()
    if dataset is not None and (best := _Trials(probe, dataset).best(given, meanings)):
        return best
    if not given.class_names and probe.slots(usual) is None:
        _refuse(graph, replace(usual, class_names=None), "it does not name its classes")
    return replace(usual, inferred_from=UNTRIED)


def _is_whole(declared: Declared) -> bool:
    fields = ["class_names", "output", *PREPARATION]
    known = knowledge().layouts.get(declared.output or "")
    if known and known.has_any_box_format:
        fields += ["boxes", "normalised"]
    return all(getattr(declared, field) is not None for field in fields)


class _Trials:
    """Scores readings on labelled images. Those that prepare them alike share the graph's work."""

    def __init__(self, probe: Probe, dataset: detbench.Dataset) -> None:
        self._probe, self._dataset = probe, dataset
        self._images = [detbench.read_image(path) for path in dataset.paths()]
        self._calls: dict[object, list[Any]] = {}

    def best(self, given: Declared, meanings: Sequence[Declared]) -> Declared | None:
        """`None` if its classes are given and none of them has objects here."""
        graph = self._probe.graph
        ways = [way for meaning in meanings for way in readings.preparations(meaning, graph)]
        if given.class_names and all(self._score(way) is None for way in ways):
            return None
        chosen = self._winner(readings.variations(given, self._winner(ways), graph))
        scored = self._score(chosen)
        if scored is None or _ap50_on_its_classes(scored) < PLAUSIBLE_AP50:
            if not given.class_names:
                _refuse(graph, replace(ways[0], class_names=None), "it does not name its classes")
            cause = f"no reading finds the objects in {len(self._images)} images"
            _refuse(graph, ways[0], cause, PLUGIN_HINT)
        where = f"{len(self._images)} images of {self._dataset.name} {self._dataset.split}".rstrip()
        return replace(chosen, inferred_from=f"its shapes and trials on {where}")

    def _winner(self, ways: Sequence[Declared]) -> Declared:
        """The first, unless another beats it beyond noise."""
        scored = [(way, result) for way in ways if (result := self._score(way))]
        if not scored:
            return ways[0]
        (usual, first), (other, best) = scored[0], max(scored, key=lambda pair: _ap(pair[1]))
        gain = (best.resampled() - first.resampled()).interval()
        is_clear = gain.low > 0 or _ap(best) > 3 * _ap(first)
        return other if is_clear and gain.value > LEAST_GAIN else usual

    def _score(self, reading: Declared) -> detbench.Evaluation | None:
        """`None` if it shares no class with the images, or gives no valid boxes."""
        probe, key = self._probe, tuple(getattr(reading, field) for field in PREPARATION)
        detector = CardDetector(
            full_card(reading, probe.graph, probe.slots(reading)), probe.graph.files
        )
        suppress = detector.suppressor(detector.recipe)
        try:
            collector = detbench.Collector(self._dataset, detector.class_names)
            if key not in self._calls:
                self._calls[key] = [probe.run(reading, image) for image in self._images]
            for name, (batch, outputs) in zip(
                self._dataset.image_ids, self._calls[key], strict=True
            ):
                [found] = detector.decode(outputs, batch, detector.recipe.score_floor)
                collector.add([name], [detector.finish(suppress(found), outputs, batch, 0)])
        except detbench.DetbenchError:
            return None
        return detbench.evaluate(self._dataset, collector.predictions(), group="none")


def _ap(evaluation: detbench.Evaluation) -> float:
    return evaluation.metrics["AP"] or 0.0


def _ap50_on_its_classes(evaluation: detbench.Evaluation) -> float:
    ap50 = evaluation.by_class["AP50"][np.unique(evaluation.predictions.label)]
    return float(np.nanmean(ap50)) if np.isfinite(ap50).any() else 0.0


def _refuse(graph: GraphFile, guess: Declared, cause: str, hint: str = "") -> NoReturn:
    """Leave a card to fill in. Its guesses are comments, so that none counts as declared."""
    sidecar = sidecar_of(graph)
    if not sidecar.exists():
        names = msgspec.json.encode(guess.class_names or []).decode()
        known = knowledge().layouts.get(guess.output or "")
        if known and known.first_label and not guess.class_names:
            names = '[""]  # label 0 is the background, so its empty name stays first'
        if guess.output:  # without a layout, no preparation is more usual than another
            guess = readings.preparations(guess, graph)[0]
        guesses = replace(guess, class_names=None, inferred_from=None).as_toml().strip()
        lines = [
            "# Name the classes in label order. Uncomment and correct whatever else you know.",
            f"class_names = {names}",
            *(f"# {line}" for line in guesses.splitlines()),
            f"# Outputs that are known: {', '.join(knowledge().layouts)}",
        ]
        try:
            detbench.write_file(sidecar, "\n".join(lines) + "\n")
        except OSError:
            cause += ", and its folder cannot be written"
    raise detbench.DetbenchError(f"{graph.path}: {cause}. Fill in {sidecar}. {hint}".rstrip())
