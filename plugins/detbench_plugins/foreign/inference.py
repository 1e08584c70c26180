"""Work out how to run an exported graph (an ONNX or OpenVINO file), and load it as a detector.

The result is a `Description`: the graph's classes, its preprocessing and the layout of its outputs.
Each value comes from the first of these that gives it:

1. The TOML file that the user wrote beside the graph.
2. The exporter's metadata (metadata.py).
3. The outputs' names, shapes and values (guesses.py).
4. Trials of the remaining guesses on labelled images.

`examine` does this once, and the harness passes the description to `load` as TOML text.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

import detbench
from detbench_plugins.foreign.description import (
    PLUGIN_HINT,
    PREPROCESSING_FIELDS,
    UNTRIED,
    Description,
    build_card,
    conventions,
    image_port,
)
from detbench_plugins.foreign.graph_files import GraphFile, read_graph
from detbench_plugins.foreign.guesses import (
    Probe,
    default_runtime,
    output_guesses,
    preprocessing_guesses,
    variations,
)
from detbench_plugins.foreign.metadata import from_metadata
from detbench_plugins.portable.detector import CardDetector, with_options

MIN_PLAUSIBLE_AP50 = 0.05  # Set by judgement: if the best guess scores less, none of them is right.
MIN_AP_GAIN = 0.02  # Set by judgement: a smaller gain never displaces the usual guess.
# Set by judgement: a guess that is this many times better needs no significance test.
DECISIVE_AP_RATIO = 3
# This returns labelled images to try guesses on. It is called only if they are needed.
LoadExamples = Callable[[], detbench.Dataset | None]


def examine(path: Path, card: str, examples: LoadExamples) -> detbench.ModelFile:
    """Describe the graph at `path`. If `card` is not empty, it is the description, as TOML."""
    graph = read_graph(path)
    description = _parse(card, path) if card else _infer(graph, examples)
    return detbench.ModelFile(
        card=description.as_toml(),
        is_inferred=bool(description.inferred_from),
        runtime=default_runtime(graph),
        precision=graph.precision,
        licence=description.licence or "",
    )


def load(options: detbench.LoadOptions) -> CardDetector:
    """Load the graph in `options.weights`, under the description that `examine` gave."""
    if options.weights is None:
        raise detbench.Unsupported("A graph has no untrained form")
    graph = read_graph(options.weights)
    description = _parse(options.card, options.weights)
    card = build_card(description, graph, Probe(graph).class_count(description))
    is_size_stated = options.size or description.width or description.height
    if card.resize.size_step and not is_size_stated:
        note = f"Its file takes any size and states none, so {card.resize.size} px is a guess."
        card = replace(card, notes=(note, *card.notes))
    return CardDetector(with_options(card, options), graph.files)


def _parse(toml: str, path: Path) -> Description:
    try:
        return msgspec.toml.decode(toml, type=Description)
    except msgspec.DecodeError as error:
        raise detbench.DetbenchError(f"The card for {path}: {error}") from None


def _infer(graph: GraphFile, examples: LoadExamples) -> Description:
    """Return a complete description, by the four steps in this module's docstring."""
    probe = Probe(graph)
    given = _given_description(graph)
    if given.output:  # raise now if the graph contradicts the stated layout
        build_card(given, graph, probe.class_count(given))
    guesses = list(output_guesses(given, probe))
    if not guesses:
        _refuse_outputs(given, probe)
    if _is_complete(given) and not given.inferred_from:
        return given
    if given.class_names and len(guesses) == 1 and _is_complete(guesses[0]):
        return guesses[0]
    dataset = examples()
    if dataset is not None and (best := _Trials(probe, dataset).best(given, guesses)):
        return best
    usual = preprocessing_guesses(guesses[0], graph)[0]
    # Without trials, only the number of class scores can support a guess of COCO's classes.
    if not given.class_names and probe.class_count(usual) is None:
        _refuse_unnamed(graph, usual)
    return replace(usual, inferred_from=UNTRIED)


def _given_description(graph: GraphFile) -> Description:
    """Return what the user's TOML file says, completed by the exporter's metadata."""
    file = graph.description_file
    given = detbench.read_record(file, Description) if file.is_file() else Description()
    if not any(given.class_names or ()):  # as in a template that has not been filled in
        given = replace(given, class_names=None)
    if image_port(graph).is_grey:
        given = replace(given, channels="grey")
    if _is_complete(given):
        return given
    return given.completed_by(replace(from_metadata(graph), inferred_from="its metadata"))


def _is_complete(description: Description) -> bool:
    """Return whether a description leaves nothing to guess."""
    fields = ["class_names", "output", *PREPROCESSING_FIELDS]
    known = conventions().layouts.get(description.output or "")
    if known and known.has_any_box_format:
        fields += ["boxes", "normalised"]
    return all(getattr(description, field) is not None for field in fields)


class _Trials:
    """This scores guesses on labelled images. The graph runs once for each preprocessing."""

    def __init__(self, probe: Probe, dataset: detbench.Dataset) -> None:
        self._probe = probe
        self._dataset = dataset
        self._images = [detbench.read_image(path) for path in dataset.paths()]
        self._outputs_by_preprocessing: dict[object, list[Any]] = {}

    def best(self, given: Description, output_guesses: Sequence[Description]) -> Description | None:
        """Return the best guess, or raise `DetbenchError` if even that one finds too little.

        Every guess is tried with each known preprocessing, and the winner then with one part of its
        preprocessing changed. Return None if the images have no objects of the given classes.
        """
        graph = self._probe.graph
        guesses = [
            guess for outputs in output_guesses for guess in preprocessing_guesses(outputs, graph)
        ]
        if given.class_names and all(self._evaluate(guess) is None for guess in guesses):
            return None
        winner = self._winner(variations(given, self._winner(guesses), graph))
        evaluation = self._evaluate(winner)
        images = f"{len(self._images)} images"
        if evaluation is None or _ap50_of_predicted_classes(evaluation) < MIN_PLAUSIBLE_AP50:
            if not given.class_names:
                _refuse_unnamed(graph, guesses[0])
            cause = f"no known preprocessing and layout finds the objects in {images}"
            _refuse(graph, guesses[0], cause, PLUGIN_HINT)
        source = f"{self._dataset.name} {self._dataset.split}".rstrip()
        return replace(winner, inferred_from=f"its shapes and trials on {images} of {source}")

    def _winner(self, guesses: Sequence[Description]) -> Description:
        """Return the first guess that can be scored, unless another's AP is clearly higher.

        The test of a gain is its paired bootstrap interval.
        """
        scored = [(guess, result) for guess in guesses if (result := self._evaluate(guess))]
        if not scored:
            return guesses[0]
        usual, usual_result = scored[0]
        best, best_result = max(scored, key=lambda pair: _ap(pair[1]))
        gain = (best_result.resampled() - usual_result.resampled()).interval()
        is_clear = gain.low > 0 or _ap(best_result) > DECISIVE_AP_RATIO * _ap(usual_result)
        return best if is_clear and gain.value > MIN_AP_GAIN else usual

    def _evaluate(self, guess: Description) -> detbench.Evaluation | None:
        """Score a guess. Return None if it has none of the images' classes, or invalid boxes."""
        probe = self._probe
        card = build_card(guess, probe.graph, probe.class_count(guess))
        detector = CardDetector(card, probe.graph.files)
        suppress = detector.suppressor(detector.recipe)
        key = tuple(getattr(guess, field) for field in PREPROCESSING_FIELDS)
        cached = self._outputs_by_preprocessing
        try:
            collector = detbench.Collector(self._dataset, detector.class_names)
            if key not in cached:
                cached[key] = [probe.run(guess, image) for image in self._images]
            for image, (batch, outputs) in zip(self._dataset.image_ids, cached[key], strict=True):
                [candidates] = detector.decode(outputs, batch, detector.recipe.score_floor)
                collector.add([image], [detector.finish(suppress(candidates), outputs, batch, 0)])
        except detbench.DetbenchError:
            return None
        return detbench.evaluate(self._dataset, collector.predictions(), group="none")


def _ap(evaluation: detbench.Evaluation) -> float:
    return evaluation.metrics["AP"] or 0.0


def _ap50_of_predicted_classes(evaluation: detbench.Evaluation) -> float:
    """Average AP50 over the predicted classes, as a model may know few of the dataset's."""
    ap50 = evaluation.by_class["AP50"][np.unique(evaluation.predictions.label)]
    return float(np.nanmean(ap50)) if np.isfinite(ap50).any() else 0.0


def _refuse_outputs(given: Description, probe: Probe) -> NoReturn:
    """Raise the error that says why no guess fits the graph's outputs."""
    graph = probe.graph
    shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in probe.outputs.items())
    cause = f"its outputs, {shapes}, fit no known layout"
    if all(probe.match(known) is None for known in conventions().layouts.values()):
        # No description could help, so no template is written.
        raise detbench.DetbenchError(f"{graph.path}: {cause}. {PLUGIN_HINT}")
    if given.class_names:
        cause += f" with {len(given.class_names)} classes"
    elif layouts := probe.layouts():
        _refuse_unnamed(graph, replace(given, output=layouts[0]))
    _refuse(graph, given, cause, PLUGIN_HINT)


def _refuse_unnamed(graph: GraphFile, guess: Description) -> NoReturn:
    _refuse(graph, replace(guess, class_names=None), "it does not name its classes")


def _refuse(graph: GraphFile, guess: Description, cause: str, hint: str = "") -> NoReturn:
    """Raise `DetbenchError`, and leave a template beside the graph unless a TOML file is there."""
    file = graph.description_file
    if not file.exists():
        try:
            detbench.write_file(file, _template(graph, guess))
        except OSError:
            cause += ", and its folder cannot be written"
    raise detbench.DetbenchError(f"{graph.path}: {cause}. Fill in {file}. {hint}".rstrip())


def _template(graph: GraphFile, guess: Description) -> str:
    """Return TOML for the user to fill in. Guesses are comments, so that none counts as given."""
    names = msgspec.json.encode(guess.class_names or []).decode()
    if guess.output:  # without a layout, no preprocessing is more usual than another
        if conventions().layouts[guess.output].first_label and not guess.class_names:
            names = '[""]  # label 0 is the background, so its empty name stays first'
        guess = preprocessing_guesses(guess, graph)[0]
    guessed = replace(guess, class_names=None, inferred_from=None).as_toml().strip()
    lines = [
        "# Name the classes in label order. Uncomment and correct whatever else you know.",
        f"class_names = {names}",
        *(f"# {line}" for line in guessed.splitlines()),
        f"# Outputs that are known: {', '.join(conventions().layouts)}",
    ]
    return "\n".join(lines) + "\n"
