"""What is called proven is true, in short runs of the simulations in benchmarks/promises.py."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import promises
from detbench.decide.budget import Budget
from detbench.decide.operating_point import Goal, ThresholdFitter
from detbench.metrics.proportions import GroupSums, lower_bound

WORLDS = {world.name: world for world in promises.WORLDS}


def means(simulate, *arguments):
    lines = simulate(*arguments, np.random.default_rng(7))
    return pd.DataFrame(lines).mean(numeric_only=True)


@pytest.mark.parametrize(("hits", "objects"), [(1, 9), (27, 30), (30, 30), (270, 300)])
def test_with_independent_objects_the_bound_is_clopper_pearsons(hits, objects):
    sums = GroupSums.of(1.0 * (np.arange(objects) < hits), np.ones(objects))
    exact = stats.binomtest(hits, objects, alternative="greater").proportion_ci(0.95).low
    assert lower_bound(sums, 0.95).item() == pytest.approx(exact)


@pytest.mark.parametrize("name", ["25 dense images", "very uneven images"])
def test_a_proven_recall_or_precision_holds_in_the_population(name):
    found = means(promises.threshold_trials, WORLDS[name], 30)
    assert found["proven"] > 0.8
    assert found["true"] >= 0.9


def test_a_term_with_ten_points_to_spare_is_proven():
    assert means(promises.power_trials, WORLDS["100 images"], 20)["proven"] >= 0.8


def test_an_ap_that_sparse_classes_flatter_is_not_proven():
    found = means(promises.ap_trials, promises.SPARSE_WORLD, 20)
    assert (found["seems met"] > 0.5, found["proven"]) == (True, 0)


@pytest.mark.parametrize("case", [{"slow_images": 0.06}, {"slow_time": 0.06, "burst_calls": 12}])
def test_a_false_tail_is_rarely_proven(case):
    rng = np.random.default_rng(0)
    assert sum(promises.tail_is_proven(rng, 96, **case) for _ in range(100)) <= 2
    assert promises.tail_is_proven(rng, 96)


def test_the_gate_passes_an_equal_model_and_not_one_that_is_sometimes_blind():
    found = means(promises.gate_trials, WORLDS["100 images"], 30)
    assert found["equal model fails"] <= 0.07
    assert found["blind model passes"] == 0


def test_a_promise_on_half_of_some_real_images_holds_on_the_other_half(test_data):
    assert means(promises.halves_trials, test_data / "coco-val-150", 30)["holds"] >= 0.85


@pytest.mark.parametrize("seed", range(6))
def test_terms_that_one_threshold_meets_are_met_when_a_class_has_its_own(seed):
    fitter = ThresholdFitter(WORLDS["100 images"].evaluation(np.random.default_rng(seed)))
    terms = Budget.parse(["recall[class=0]>=0.1", "recall>=0.8", "precision[class=1]>=0.6"])
    point = fitter.operating_point(Goal(terms))
    assert point.is_usable
    assert promises.holds(point, fitter)


def test_too_few_objects_give_the_best_estimate_and_no_proof():
    evaluation = WORLDS["100 images"].evaluation(np.random.default_rng(0), images=4)
    [result] = promises.fit(evaluation, "recall>=0.5").results
    assert (result.status, np.isnan(result.bound)) == ("unproven", True)
    assert 0.5 <= result.figure.value < 1


def test_the_gate_fails_a_class_that_is_lost_though_the_mean_is_within_its_limit():
    _, (found, _), _ = promises.SPARSE_WORLD.sample(np.random.default_rng(0), 600, models=2)
    worse = found.take((found.label != 0) | (found.image % 4 > 0))
    gate = promises.Gate(max_ap_drop=2)
    rows = [promises.as_row(found)], [promises.as_row(worse)]
    [pair] = promises.compare.compare(*rows, gate, lambda dataset: dataset).pairs
    assert (pair.findings[0].verdict, pair.verdict) == ("pass", "regression")
    assert "class=0" in [finding.slice for finding in pair.findings]
