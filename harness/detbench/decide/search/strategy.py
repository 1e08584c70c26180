"""Direct a search: find the winner, and then measure what the verdict on it needs.

`race.py` or `fastest.py` finds the winner. This file adds its selection bias, its close rivals,
what a larger budget would buy, and a proven alternative. A budget's term is *proven* when its
confidence bound, and not only the measured value, is within the limit.

With an empty budget, the winners are the frontier of AP against latency. Otherwise `Budget.rule`
asks for the fastest candidate that fits, or for the most accurate. Accuracy is AP unless the budget
`ranks_by_tradeoff`, when it is the precision at a required recall, or the reverse.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from detbench.core.interval import Interval
from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.judging import PROCESS_NOISE, judge_timing
from detbench.decide.search.fastest import find_fastest
from detbench.decide.search.measurer import Candidate, Measurer, Reason
from detbench.decide.search.pool import CandidatePool
from detbench.decide.search.race import Race
from detbench.metrics.tail_proof import fewest_images

# Set by judgement: up to this many times a limit counts as a slightly larger budget.
NEAR_MISS_RATIO = 1.5
# Set by judgement: the search for a proven alternative ends after this many failed proofs.
MAX_FAILED_PROOFS = 3
NEVER_GIVE_UP_MS = math.inf  # `Measurer.measure` then scores a candidate however slow it is.


class Alternative(NamedTuple):
    """Another candidate, compared with the winner."""

    candidate: Candidate
    change: Interval
    """Its AP minus the winner's, as a fraction, on the first `images` images."""
    images: int
    speedup: float
    """The winner's time per image divided by its own."""


@dataclass
class Findings:
    """What a search found, in terms of its candidates."""

    winners: list[Candidate]
    """The winner, or with no budget the frontier, the most accurate first. Empty if none fits."""
    nearest: Candidate | None
    """The first winner or, if none fits, the candidate that misses by least."""
    selection_bias: dict[Candidate, tuple[float, int]] = field(default_factory=dict)
    """Each winner's selection bias in AP, and how many candidates it was chosen from."""
    rivals: list[Alternative] = field(default_factory=list)
    """The candidates that are not significantly different from the winner, the best first."""
    beyond: Alternative | None = None
    """The most promising candidate that is a little over the budget."""
    reasons: dict[Candidate, Reason] = field(default_factory=dict)
    """Why each of the other candidates did not win."""
    is_complete: bool = True
    """Whether the search ended before its deadline."""


def find(candidates: Sequence[Candidate], budget: Budget, measurer: Measurer) -> Findings:
    """Measure what it takes to find the best candidate and, if that is unproven, a proven one."""
    pool = CandidatePool(candidates, budget, measurer)
    wants_most_accurate = bool(budget) and budget.rule != "fastest"
    winners = _winners(pool, pool.confirm)
    if wants_most_accurate:
        winners = [_with_best_recipe(pool, winner) for winner in winners]
    findings = Findings(winners, winners[0] if winners else _nearest_miss(pool))

    bias = 0.0
    for winner in winners:
        contenders = _contenders(pool, winner, only_as_fast=not wants_most_accurate)
        # The selection bias is in AP, so it applies only if AP is the measure of accuracy.
        if not budget.ranks_by_tradeoff:
            bias = pool.accuracy.selection_bias(winner, contenders)
            findings.selection_bias[winner] = (bias, len(contenders) + 1)
        if wants_most_accurate:
            findings.beyond = _best_beyond_budget(pool, winner)
            others = (_compare(pool, winner, other) for other in contenders)
            rivals = [other for other in others if not other.change.excludes_zero]
            findings.rivals = sorted(rivals, key=lambda rival: -rival.change.value)

    reasons = pool.beaten | pool.ruled_out
    findings.reasons = {
        candidate: reasons.get(candidate, Reason("untried"))
        for candidate in pool.candidates
        if candidate not in winners
    }
    findings.is_complete = not pool.is_out_of_time
    if winners and budget and findings.is_complete:
        _measure_proven_alternative(pool, winners[0], bias)
    return findings


def _winners(pool: CandidatePool, confirm: Callable[[Candidate], bool]) -> list[Candidate]:
    if pool.budget.rule == "fastest":
        return find_fastest(pool, confirm)
    return Race(pool).winners(confirm)


def _with_best_recipe(pool: CandidatePool, winner: Candidate) -> Candidate:
    """Return the winner with tuned NMS if that is more accurate and fits, and else the winner."""
    tuned = None if pool.is_out_of_time else pool.measurer.better_recipe(winner)
    if tuned is None:
        return winner
    pool.candidates.append(tuned)
    images = pool.measurer.image_count
    is_better = Race(pool).drop_losers(pool.extend([winner, tuned], images), images) == [tuned]
    return tuned if is_better and pool.confirm(tuned) else winner


def _nearest_miss(pool: CandidatePool) -> Candidate | None:
    """Measure in full the candidate that misses the budget by least, and return it.

    Candidates are ranked by how far they miss on speed or memory, and then on accuracy.
    """
    measurer = pool.measurer

    def size_of_miss(candidate: Candidate) -> tuple[float, float]:
        images = pool.accuracy.last_stage(candidate)
        shortfall = -pool.accuracy.margin(candidate, images) if images else math.inf
        return max(1.0, pool.speed.worst_ratio(candidate)), shortfall

    timed = [candidate for candidate in pool.median_ms if not measurer.refusal(candidate)]
    if not timed or pool.is_out_of_time:
        return None
    nearest = min(timed, key=size_of_miss)
    # The seconds are unlimited, so this measurement may run past the deadline.
    measurer.measure({nearest: NEVER_GIVE_UP_MS}, measurer.image_count, math.inf)
    if not measurer.refusal(nearest):
        pool.speed.time_until_settled(nearest)
    return None if measurer.refusal(nearest) else nearest


def _best_beyond_budget(pool: CandidatePool, winner: Candidate) -> Alternative | None:
    """Score one candidate that is a little over the budget, and compare it with the winner.

    Only networks of which no variant fits are considered. The candidate is taken from the model
    that came closest to the winner's accuracy, and is scored on up to an eighth of the images, or
    on two stages if that is more.
    """
    measurer = pool.measurer
    ratios = {
        candidate: pool.speed.worst_ratio(candidate)
        for candidate, reason in pool.ruled_out.items()
        if reason.kind == "over" and not pool.remaining_variants(candidate)
    }
    near_misses = [candidate for candidate, ratio in ratios.items() if ratio <= NEAR_MISS_RATIO]
    if not near_misses or pool.is_out_of_time:
        return None
    # A gap is how far a model was behind the leader that beat it, as `reason.figure` is its
    # accuracy minus that leader's. A model with no such result gets 1, the largest gap.
    ap_gaps = {winner.model: 0.0}
    for candidate, reason in pool.beaten.items():
        if reason.kind == "behind":
            ap_gaps[candidate.model] = min(ap_gaps.get(candidate.model, 1), -reason.figure.value)
    chosen = min(near_misses, key=lambda other: (ap_gaps.get(other.model, 1), ratios[other]))
    stage_sizes = pool.accuracy.stage_sizes
    max_images = max(measurer.image_count / 8, 2 * stage_sizes[0])
    images = max(size for size in stage_sizes if size <= max_images)
    measurer.measure({chosen: NEVER_GIVE_UP_MS}, images, measurer.seconds_left())
    return _compare(pool, winner, chosen) if pool.accuracy.last_stage(chosen) else None


def _contenders(pool: CandidatePool, winner: Candidate, only_as_fast: bool) -> list[Candidate]:
    """Return the scored candidates over which the winner was chosen for its accuracy.

    Set `only_as_fast` if speed took part in the choice. Slower candidates then do not count, but
    those that were ruled out for their accuracy do.
    """

    def is_contender(candidate: Candidate) -> bool:
        reason = pool.ruled_out.get(candidate)
        if not only_as_fast:
            return reason is None
        is_as_fast = pool.ms_per_image(candidate) <= pool.ms_per_image(winner)
        return is_as_fast and (reason is None or reason.kind == "short")

    return [
        other
        for other in pool.median_ms
        if other is not winner and pool.accuracy.last_stage(other) and is_contender(other)
    ]


def _compare(pool: CandidatePool, winner: Candidate, other: Candidate) -> Alternative:
    images = pool.accuracy.last_stage(winner, other)
    speedup = pool.ms_per_image(winner) / pool.ms_per_image(other)
    return Alternative(other, pool.accuracy.change(winner, other, images), images, speedup)


class _TooManyFailedProofs(Exception):
    """Ends the search for a proven alternative."""


def _measure_proven_alternative(pool: CandidatePool, winner: Candidate, bias: float) -> None:
    """If the winner is unproven, search again under limits that leave room for a proof.

    Nothing is returned, because the decision on the finished run finds the alternative among the
    rows that this measures.
    """
    budget = pool.budget
    results = pool.speed_results[winner] + pool.accuracy.final_results(winner, budget, bias)
    tightened = {
        result.term: _tightened(result) for result in results if result.status == "unproven"
    }
    if not tightened or None in tightened.values():
        return
    others = [candidate for candidate in pool.candidates if candidate is not winner]
    strict_budget = Budget(tightened.get(term) or term for term in budget)
    strict_pool = CandidatePool(others, strict_budget, pool.measurer)

    def proves_budget(candidate: Candidate) -> bool:
        """Confirm a candidate, and rule it out unless it proves all of the original budget."""
        if not strict_pool.confirm(candidate):
            return False
        # Asking for at least one call returns all those that `confirm` has just timed.
        timing = pool.measurer.time_afresh(candidate, 1)
        results = [judge_timing(term, timing) for term in budget.of_kind("speed")]
        # No selection bias is subtracted here, since it was estimated only for the winner.
        results += pool.accuracy.final_results(candidate, budget)
        if all(result.status == "proven" for result in results):
            return True
        strict_pool.ruled_out[candidate] = Reason("unproven")
        failures = sum(reason.kind == "unproven" for reason in strict_pool.ruled_out.values())
        if failures >= MAX_FAILED_PROOFS:
            raise _TooManyFailedProofs
        return False

    with suppress(_TooManyFailedProofs):
        _winners(strict_pool, proves_budget)


def _tightened(result: TermResult) -> Term | None:
    """Tighten an unproven term so far that a setting which meets it can likely prove the original.

    Return `None` if the images are too few for any setting to prove it.
    """
    term = result.term
    # Memory and licence terms are never unproven, so any other term is a minimum on accuracy.
    if term.metric.kind != "speed":
        limit = term.limit + result.figure.value - result.bound
        return term._replace(limit=limit) if limit <= 1 else None
    # Only p95 and p99 have a `tail`, so the `or 50` never applies.
    if result.tail and result.tail.images < fewest_images(term.metric.percentile or 50):
        return None
    # The new limit is better than the measured speed by `PROCESS_NOISE`, a ratio just above 1.
    factor = PROCESS_NOISE if term.metric.is_minimum else 1 / PROCESS_NOISE
    return term._replace(limit=factor * result.figure.value)
