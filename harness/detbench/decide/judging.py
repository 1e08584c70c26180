"""Judge a budget's terms on licence, speed, memory and AP. Searches and verdicts both use this.

Recall and precision terms are judged at the threshold that they choose; see `operating_point`.
"""

import math
from contextlib import suppress

import numpy as np

from detbench.core.arrays import Bools
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.interval import Interval
from detbench.data.classes import class_key
from detbench.data.slicing import slicing_by
from detbench.decide.budget import Budget, Term, TermResult
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.latency import Timing
from detbench.metrics.slice_scores import Slice, on_slices
from detbench.metrics.tail_proof import tail_evidence

PROCESS_NOISE = 1.03  # measured: one process may be this much slower than the next


def judge_licence(term: Term, licence: str) -> TermResult:
    """Judge a licence term. A licence that is not stated does not fit."""
    is_barred = not licence or term.value in licence.lower()
    return TermResult(term, "missed" if is_barred else "proven")


def judge_timing(term: Term, timing: Timing) -> TermResult:
    """Judge a term on speed or memory. A speed is proven only with `PROCESS_NOISE` to spare."""
    if term.metric.kind == "memory":
        peak_mb = timing.peak_mb if term.metric.name == "memory" else timing.gpu_peak_mb
        return TermResult.of(term, Interval(peak_mb), peak_mb)
    percent = term.metric.percentile
    if percent is None:
        rate = timing.throughput()
        return TermResult.of(term, rate, float(np.minimum(rate.low, rate.value / PROCESS_NOISE)))
    latency = timing.percentile(percent)
    slower = PROCESS_NOISE * latency.value
    if percent == 50 or not latency.is_known:
        return TermResult.of(term, latency, float(np.maximum(latency.high, slower)))
    tail = tail_evidence(timing.call_ms, timing.images, percent, term.limit)
    if slower > term.limit:
        tail = tail._replace(calls_needed=None)
    return TermResult.of(term, latency, slower if tail.is_proof else math.nan)._replace(tail=tail)


def judge_ap(term: Term, evaluation: Evaluation, selection_bias: float = 0.0) -> TermResult:
    """Judge a term on AP. It is proven if the lower end of its 95% interval meets it.

    That end is first lowered by the bias that sparse classes cause, and by `selection_bias`, which
    is for a row that a search chose from many.
    """
    if term.field and not term.is_of_class:
        images = np.flatnonzero(images_of(term, evaluation.dataset))
        if not len(images):
            return TermResult(term, "missed")
        [evaluation] = on_slices(evaluation, [Slice(term.field, term.value, images)])
    resampled = evaluation.resampled(term.metric.name)
    if term.is_of_class:
        resampled = resampled.of_class(label_of(term, evaluation.dataset))
    ap = resampled.ap_interval()
    return TermResult.of(term, ap, ap.low - resampled.small_sample_bias() - selection_bias)


def terms_known_to(dataset: Dataset, terms: Budget) -> Budget:
    """Leave out the terms on a class or a slice that this dataset does not have."""
    known = []
    for term in terms:
        with suppress(DetbenchError):
            if term.field:
                (label_of if term.is_of_class else images_of)(term, dataset)
            known.append(term)
    return Budget(known)


def label_of(term: Term, dataset: Dataset) -> int:
    """Return the label of the class that a term is about."""
    names = dataset.class_names
    if term.value in names:
        return names.index(term.value)
    for label, name in enumerate(names):
        if class_key(name) == class_key(term.value):
            return label
    hint = suggestion(term.value, names)
    raise DetbenchError(f"{term.text}: there is no class {term.value!r}.{hint}")


def images_of(term: Term, dataset: Dataset) -> Bools:
    """Return, for each image, whether it is in the slice that a term is about."""
    field, slicing = slicing_by(dataset, term.field)
    values = [value.casefold() for value in slicing.values]
    if term.value.casefold() not in values:
        known = some_of(slicing.values, 12)
        raise DetbenchError(f"{term.text}: {field} is never {term.value!r}. It is {known}.")
    return np.asarray(slicing.codes == values.index(term.value.casefold()))
