"""The search's logic, on simulated grids."""

import numpy as np
import pytest

import detbench
import grids
import search
from detbench.decide.budget import Budget
from detbench.decide.judging import judge_ap
from detbench.decide.operating_point import ThresholdFitter
from detbench.decide.search.measurer import Refusal
from detbench.decide.search.speed import estimated_ms
from detbench.decide.search.strategy import find


def small(seed, kind="rising"):
    return grids.simulated(seed, kind, models=2, sizes=4, images=500)


def searched(grid, *terms, measurer=grids.ReplayMeasurer):
    measurer = measurer(grid, np.random.default_rng(0))
    return find(grid.candidates, Budget.parse(terms), measurer), measurer


@pytest.mark.parametrize("kind", search.KINDS)
def test_it_finds_the_best_that_fits_for_a_share_of_the_grid(kind, monkeypatch):
    monkeypatch.setattr(grids, "OTHER_SETS", 1)
    lines = [search.solve(small(seed, kind), seed) for seed in range(5)]
    assert [line["within 0.5"] for line in lines] == [True] * 5
    assert sum(line["proven but breaks"] for line in lines) <= 1
    assert np.median([line["grid / cost"] for line in lines]) > 4


@pytest.mark.parametrize("seed", range(4))
def test_a_minimum_ap_alone_asks_for_the_fastest(seed):
    grid = small(seed)
    ap = {candidate: grid.ap(candidate) for candidate in grid.candidates}
    minimum = np.median(list(ap.values()))
    [winner] = searched(grid, f"AP>={100 * minimum:f}")[0].winners
    fastest = min(grid.true_ms(candidate, 50) for candidate in ap if ap[candidate] >= minimum)
    assert ap[winner] >= minimum - 1e-8
    assert grid.true_ms(winner, 50) < 1.15 * fastest


@pytest.mark.parametrize("seed", range(3))
def test_no_budget_asks_for_the_frontier(seed):
    grid = small(seed, "peaked")
    frontier = [(grid.ap(each), grid.true_ms(each, 50)) for each in searched(grid)[0].winners]
    assert [ap for ap, _ in frontier] == sorted((ap for ap, _ in frontier), reverse=True)
    for candidate in grid.candidates:
        ap, ms = grid.ap(candidate), grid.true_ms(candidate, 50)
        assert any(best >= ap - 0.005 and time <= 1.15 * ms for best, time in frontier)


def test_if_nothing_fits_it_names_the_nearest():
    grid = small(0)
    found, _ = searched(grid, "p50<=0.01ms")
    assert (found.winners, found.nearest.setting.size) == ([], 320)
    found, _ = searched(grid, "p50<=1s", "AP>=99")
    assert found.winners == []
    assert grid.ap(found.nearest) > np.median([grid.ap(candidate) for candidate in grid.candidates])


def test_a_winner_that_fails_its_proof_gives_way_to_those_it_had_beaten():
    grid = small(1)
    [first] = searched(grid, "p50<=1s")[0].winners

    class Slows(grids.ReplayMeasurer):
        def time_afresh(self, candidate, calls):
            timing = super().time_afresh(candidate, calls)
            return timing._replace(call_ms=timing.call_ms + 2000 * (candidate.model == first.model))

    [second] = searched(grid, "p50<=1s", measurer=Slows)[0].winners
    best = max(
        grid.ap(candidate) for candidate in grid.candidates if candidate.model != first.model
    )
    assert second.model != first.model
    assert grid.ap(second) >= best - 0.005


def test_the_fastest_gives_way_if_it_is_slower_when_timed_again():
    grid = small(1)
    [first] = searched(grid, "AP>=1")[0].winners

    class Slows(grids.ReplayMeasurer):
        def time_afresh(self, candidate, calls):
            timing = super().time_afresh(candidate, calls)
            return timing._replace(call_ms=timing.call_ms * (3 if candidate is first else 1))

    [second] = searched(grid, "AP>=1", measurer=Slows)[0].winners
    assert grid.true_ms(second, 50) < 3 * grid.true_ms(first, 50)
    assert second is not first


def test_an_unproven_winner_is_kept_and_a_proven_alternative_is_measured():
    grid = small(0)
    [fastest] = searched(grid, "AP>=1")[0].winners
    minimum = 100 * grid.ap(fastest) - 0.2
    [term] = Budget.parse([f"AP>={minimum:f}"])
    found, measurer = searched(grid, term.text)
    whole = [
        candidate
        for candidate in grid.candidates
        if measurer.scored(candidate) == measurer.image_count
    ]
    statuses = {
        each: judge_ap(term, measurer.evaluation(each, measurer.image_count)).status
        for each in whole
    }
    assert statuses[found.winners[0]] == "unproven"
    assert "proven" in statuses.values()


def test_a_recall_term_alone_asks_for_the_best_precision_there():
    grid = small(2)
    terms = Budget.parse(["recall>=0.7"])

    def precision(candidate):
        fitter = ThresholdFitter(detbench.evaluate(grid.dataset, grid.predictions(candidate)))
        return fitter.tradeoff(terms, resamples=2).interval().value

    [winner] = searched(grid, *terms.texts)[0].winners
    assert precision(winner) >= max(map(precision, grid.candidates)) - 0.01


def test_int8_is_not_calibrated_for_a_network_that_is_far_behind():
    found, measurer = searched(grid := small(2), "p50<=10s")
    behind = [each for each in grid.candidates if each.setting.size == 320 and each.setting.is_int8]
    assert {found.reasons[candidate].kind for candidate in behind} == {"variant"}
    assert not any(len(measurer.timing(candidate).call_ms) for candidate in behind)


def test_a_runtime_that_refuses_is_asked_once_for_each_model():
    asked = []

    class Refuses(grids.ReplayMeasurer):
        def measure(self, give_up_ms, *others):
            asked.extend(candidate for candidate in give_up_ms if candidate.is_preferred)
            super().measure(
                {each: ms for each, ms in give_up_ms.items() if not each.is_preferred}, *others
            )

        def refusal(self, candidate):
            return Refusal("No", "runtime") if candidate in asked else None

    [winner] = searched(small(3), "p50<=10s", measurer=Refuses)[0].winners
    assert not winner.is_preferred
    assert len(asked) == len({(candidate.model, candidate.variant) for candidate in asked})


def test_when_time_is_up_it_proves_the_best_so_far():
    class Hurried(grids.ReplayMeasurer):
        def seconds_left(self):
            return 1000.0 if self.spent_ms < 500 else -1.0

    found, measurer = searched(small(0), "p50<=10s", measurer=Hurried)
    assert (found.is_complete, measurer.scored(found.winners[0])) == (False, 500)
    assert sum(reason.kind == "untried" for reason in found.reasons.values()) > 20


def test_a_choice_among_near_ties_has_more_selection_bias_than_a_clear_one():
    def selection_bias(kind):
        found = [searched(small(seed, kind), "p50<=10s")[0] for seed in range(3)]
        return np.mean([each.selection_bias[each.winners[0]][0] for each in found])

    assert selection_bias("near ties") > max(0.001, selection_bias("rising"))


def test_time_is_estimated_only_from_what_pins_it_down():
    by = {
        (each.setting.size, each.setting.precision): each
        for each in small(0).candidates[:20]
        if each.is_preferred
    }
    timed = {by[320, "fp32"]: 10.0}
    assert estimated_ms(by[1024, "fp32"], timed) == 0
    timed |= {by[471, "fp32"]: 10 * (471 / 320) ** 2, by[320, "bf16"]: 5.0}
    assert estimated_ms(by[1024, "bf16"], timed) == pytest.approx(5 * 3.2**2)
    assert estimated_ms(by[320, "int8"], timed) < 2
