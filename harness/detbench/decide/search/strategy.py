"""Which candidates to measure next, until one is proved the best."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from detbench.core.interval import Interval
from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.judging import PROCESS_NOISE, judge_timing
from detbench.decide.ranking import TIE
from detbench.decide.search.measurer import Candidate, Measurer, Reason
from detbench.decide.search.pool import CandidatePool
from detbench.metrics.tail_proof import fewest_images

# By a variant's rounding: how much AP another variant of its network may gain over it.
MOST_GAIN = (0.01, 0.015, 0.03, 0.03)
SLIGHTLY_LARGER = 1.5  # times the budget
EXPORT_IS_WORTH = 1.1  # times the latency
MOST_FAILED_PROOFS = 3  # chosen: the hunt for a proven alternative ends after so many


class Alternative(NamedTuple):
    """Another candidate, against the winner."""

    candidate: Candidate
    change: Interval
    images: int
    speedup: float


@dataclass
class Findings:
    proved: list[Candidate]
    """The winner, or with no budget the frontier, the most accurate first. Empty if none fits."""
    nearest: Candidate | None = None
    selection_bias: dict[Candidate, tuple[float, int]] = field(default_factory=dict)
    """How far being chosen flatters each one's AP, and from how many it was chosen."""
    rivals: list[Alternative] = field(default_factory=list)
    beyond: Alternative | None = None
    """The most promising of those that are a little over the budget."""
    reasons: dict[Candidate, Reason] = field(default_factory=dict)
    is_complete: bool = True


def find(candidates: Sequence[Candidate], budget: Budget, measurer: Measurer) -> Findings:
    """Measure what it takes to find the best setting and, if that is unproven, a proven one."""
    return _Search(candidates, budget, measurer).run()


class _TooManyFailedProofs(Exception):
    pass


class _Search:
    """Networks race in their most exact variant that fits. Only finalists try their others.

    If a winner fails its proof, everything is decided again from what has been measured.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        budget: Budget,
        measurer: Measurer,
        to_prove: Budget | None = None,
    ) -> None:
        """With `to_prove`, a setting wins only if every term of that budget is proven for it."""
        self._field = CandidatePool(candidates, budget, measurer)
        self._budget = budget
        self._measurer = measurer
        self._to_prove = to_prove
        self._accuracy = self._field.accuracy
        self._beaten: dict[Candidate, Reason] = {}

    def run(self) -> Findings:
        by_speed = self._budget.rule == "fastest"
        proved = self._winners()
        if self._budget and not by_speed:
            proved = [self._with_best_recipe(winner) for winner in proved]
        found = Findings(proved, proved[0] if proved else self._nearest())
        if proved and self._budget and not by_speed:
            found.beyond = self._beyond(proved[0])
        for winner in proved:
            contenders = self._contenders(winner, no_slower=by_speed or not self._budget)
            if not self._budget.ranks_by_tradeoff:
                bias = self._accuracy.selection_bias(winner, contenders)
                found.selection_bias[winner] = (bias, len(contenders) + 1)
            if self._budget and not by_speed:
                others = (self._against(winner, other) for other in contenders)
                close = [other for other in others if not other.change.excludes_zero]
                found.rivals = sorted(close, key=lambda rival: -rival.change.value)
        untried = Reason("untried")
        found.reasons = {
            candidate: self._field.out.get(candidate) or self._beaten.get(candidate, untried)
            for candidate in self._field.candidates
            if candidate not in proved
        }
        found.is_complete = not self._field.is_out_of_time
        if proved and self._budget and found.is_complete:
            self._find_proven_alternative(
                proved[0], found.selection_bias.get(proved[0], (0.0, 1))[0]
            )
        return found

    def _winners(self) -> list[Candidate]:
        if self._budget.rule == "fastest":
            return self._fastest()
        return self._most_accurate(is_frontier=not self._budget)

    def _find_proven_alternative(self, winner: Candidate, selection_bias: float) -> None:
        """If the winner is unproven, search again under limits that leave room for a proof."""
        results = self._field.speed_results[winner]
        results = results + self._accuracy.final_results(winner, self._budget, selection_bias)
        unproven = {result.term: result for result in results if result.status == "unproven"}
        stricter = [
            _stricter(unproven[term]) if term in unproven else term for term in self._budget
        ]
        if unproven and None not in stricter:
            others = [candidate for candidate in self._field.candidates if candidate is not winner]
            budget = Budget(term for term in stricter if term)
            with suppress(_TooManyFailedProofs):
                _Search(others, budget, self._measurer, to_prove=self._budget)._winners()

    def _confirm(self, candidate: Candidate) -> bool:
        """Measure a likely winner in full, and say whether it may win."""
        field = self._field
        if not field.confirm(candidate):
            return False
        if self._to_prove is None:
            return True
        timing = self._measurer.time_afresh(candidate, 1)
        results = [judge_timing(term, timing) for term in self._to_prove.of_kind("speed")]
        results += self._accuracy.final_results(candidate, self._to_prove)
        if all(result.status == "proven" for result in results):
            return True
        field.out[candidate] = Reason("unproven")
        if sum(reason.kind == "unproven" for reason in field.out.values()) >= MOST_FAILED_PROOFS:
            raise _TooManyFailedProofs
        return False

    def _most_accurate(self, is_frontier: bool) -> list[Candidate]:
        while True:
            self._beaten = {}
            first = self._representatives()
            if is_frontier:  # variants gain unlike speed in unlike models
                models = dict.fromkeys(candidate.model for candidate in first)
                heats = ([candidate for candidate in first if candidate.model == m] for m in models)
                finalists = [candidate for heat in heats for candidate in self._race(heat, True)]
            else:
                finalists = self._race(first)
            if self._has_lost_a_leader():
                continue
            best = self._race([*finalists, *self._variants_of(first)], is_frontier)
            if self._has_lost_a_leader():
                continue
            if not first or (best and all(map(self._confirm, best))):
                return best

    def _has_lost_a_leader(self) -> bool:
        """Whether any was dropped for one that has since proved not to fit."""
        return any(reason.other in self._field.out for reason in self._beaten.values())

    def _representatives(self) -> list[Candidate]:
        """Of each network, the first variant that may fit. Small sizes rule out larger ones."""
        field, chosen = self._field, list[Candidate]()
        networks = sorted(field.networks.values(), key=lambda variants: variants[0].order)
        for _, of_size in groupby(networks, lambda variants: variants[0].setting.size):
            waiting = [field.still_in(variants) for variants in of_size]
            while waiting := [variants for variants in map(field.still_in, waiting) if variants]:
                admitted = field.admit([variants[0] for variants in waiting], {})
                waiting = [variants[1:] for variants in waiting if variants[0] not in admitted]
                if chosen := chosen + admitted:
                    self._show(self._best(chosen, self._accuracy.looks[0]))
        return chosen

    def _variants_of(self, representatives: Sequence[Candidate]) -> list[Candidate]:
        """The others of each network that was near enough for rounding to matter."""
        field, admitted, waiting = self._field, list[Candidate](), []
        for first in representatives:
            self._rule_out_variants(first)
            others = [e for e in field.still_in(field.networks[first.network]) if e is not first]
            reason = self._beaten.get(first)
            if reason and reason.figure.value < -MOST_GAIN[first.rounding]:
                self._beaten |= dict.fromkeys(others, Reason("variant", first))
            else:
                waiting.append(others)
        while waiting := [variants for variants in waiting if variants]:
            heads, entered = (
                [variants.pop(0) for variants in waiting],
                [*representatives, *admitted],
            )
            twins = {head: twin for head in heads if (twin := self._twin(head, entered))}
            passed = field.admit(heads, twins)
            admitted += passed
            if not field.is_out_of_time:
                slow = twins.keys() - set(passed)
                self._beaten |= {head: Reason("no faster", twins[head]) for head in slow}
        return admitted

    def _twin(self, candidate: Candidate, entered: Iterable[Candidate]) -> Candidate | None:
        """The fastest variant that this one can beat only by being faster."""
        twins = [
            other
            for other in self._field.still_in(entered)
            if other.network == candidate.network
            and not other.setting.is_int8
            and other.rounding <= candidate.rounding
            and other.exports >= candidate.exports
        ]
        return min(twins, key=self._field.per_image, default=None)

    def _race(self, candidates: Sequence[Candidate], is_frontier: bool = False) -> list[Candidate]:
        """The most accurate; or each that nothing faster matches, the most accurate first."""
        field, alive = self._field, self._field.still_in(candidates)
        for images in self._accuracy.looks:
            if len(alive) < 2:
                break
            measured = field.extend(alive, images)
            if len(measured) < len(alive := field.still_in(alive)):  # the time is up
                deepest = self._accuracy.deepest(*alive)
                return self._without_losers(alive, deepest, is_frontier, must_decide=True)
            alive = self._without_losers(alive, images, is_frontier)
        return alive

    def _without_losers(
        self, alive: list[Candidate], images: int, is_frontier: bool, must_decide: bool = False
    ) -> list[Candidate]:
        if not alive:
            return []
        best = self._best(alive, images)
        kept = [] if is_frontier else [best]
        for candidate in sorted(set(alive) - set(kept), key=self._cost):
            if kept:
                leader = self._best(kept, images) if is_frontier else best
                change = self._accuracy.change(leader, candidate, images)
                is_clear = self._accuracy.is_behind(change, images, len(alive) - 1)
                if is_clear or (must_decide and (change.value <= TIE or not is_frontier)):
                    self._beaten[candidate] = Reason(
                        "behind", leader, self._budget.merit, change, images
                    )
                    continue
            kept.append(candidate)
        self._show(best)
        return kept[::-1] if is_frontier else kept

    def _best(self, candidates: Sequence[Candidate], images: int) -> Candidate:
        """Among those within `TIE` of the best AP, one that exports, and then the fastest."""
        ap = {candidate: self._accuracy.ap(candidate, images) for candidate in candidates}
        tied = [candidate for candidate in candidates if ap[candidate] >= max(ap.values()) - TIE]
        return min(tied, key=lambda candidate: (not candidate.exports, self._cost(candidate)))

    def _cost(self, candidate: Candidate) -> float:
        return self._field.soonest(candidate) * (1 if candidate.exports else EXPORT_IS_WORTH)

    def _with_best_recipe(self, winner: Candidate) -> Candidate:
        field = self._field
        other = None if field.is_out_of_time else self._measurer.better_recipe(winner)
        if other is None:
            return winner
        field.candidates.append(other)
        pair = field.extend([winner, other], self._measurer.images)
        is_better = self._without_losers(pair, self._measurer.images, False) == [other]
        return other if is_better and field.confirm(other) else winner

    def _fastest(self) -> list[Candidate]:
        """Take whichever may be the fastest, until one meets the floors."""
        field, waiting = self._field, list(self._field.candidates)
        while waiting := field.still_in(waiting):
            candidate = min(waiting, key=self._cost)
            first = next(other for other in waiting if other.network == candidate.network)
            is_timed = candidate in field.median_ms
            if not self._is_promising(first):
                self._rule_out_variants(first)
                waiting.remove(first)
            elif not is_timed:  # after which it may no longer be the fastest
                if not field.admit([candidate], {}):
                    waiting.remove(candidate)
            elif not (self._is_promising(candidate) and self._confirm(candidate)):
                waiting.remove(candidate)
            elif self._cost(candidate) <= PROCESS_NOISE * min(map(self._cost, waiting)):
                # It is still the fastest, now that it has been timed afresh.
                self._beaten |= dict.fromkeys(waiting, Reason("slower", candidate))
                return [candidate]
        return []

    def _is_promising(self, candidate: Candidate) -> bool:
        """Look further for as long as it seems short, but not clearly so."""
        field = self._field
        for images in self._accuracy.looks:
            if not field.extend([candidate], images):
                return False
            if self._accuracy.margin(candidate, images) >= 0:
                leader = field.leader if field.leader not in field.out else None
                self._show(min(filter(None, [leader, candidate]), key=self._cost))
                return True
        return False

    def _rule_out_variants(self, first: Candidate) -> None:
        field, reason = self._field, self._field.out.get(first)
        if reason and reason.kind == "short":
            is_far = self._accuracy.margin(first, reason.images) < -MOST_GAIN[first.rounding]
            for other in field.still_in(field.networks[first.network]):
                if is_far or other.rounding == first.rounding == 0:
                    field.out[other] = Reason("variant", first)

    def _nearest(self) -> Candidate | None:
        """If nothing fits: the one that misses by least, measured in full for the record."""
        field, measurer = self._field, self._measurer

        def miss(candidate: Candidate) -> tuple[float, float]:
            over = max(1.0, field.speed.ratio(measurer.timing(candidate)))
            images = self._accuracy.deepest(candidate)
            return over, -self._accuracy.margin(candidate, images) if images else math.inf

        timed = [candidate for candidate in field.median_ms if not measurer.refusal(candidate)]
        if not timed or field.is_out_of_time:
            return None
        nearest = min(timed, key=miss)
        measurer.measure({nearest: math.inf}, measurer.images, math.inf)
        if not measurer.refusal(nearest):
            field.speed.time_until_settled(nearest)
        return None if measurer.refusal(nearest) else nearest

    def _beyond(self, winner: Candidate) -> Alternative | None:
        """Of the networks that just miss the budget, try one: of the model that came nearest."""
        field, measurer = self._field, self._measurer
        ratios = {
            candidate: field.speed.ratio(measurer.timing(candidate))
            for candidate, reason in field.out.items()
            if reason.kind == "over" and not field.still_in(field.networks[candidate.network])
        }
        gaps = {winner.model: 0.0}
        for candidate, reason in self._beaten.items():
            if reason.kind == "behind":
                gaps[candidate.model] = min(gaps.get(candidate.model, 1), -reason.figure.value)
        close = [candidate for candidate, ratio in ratios.items() if ratio <= SLIGHTLY_LARGER]
        if not close or field.is_out_of_time:
            return None
        candidate = min(close, key=lambda other: (gaps.get(other.model, 1), ratios[other]))
        looks = self._accuracy.looks
        images = max(look for look in looks if look <= max(measurer.images / 8, 2 * looks[0]))
        measurer.measure({candidate: math.inf}, images, measurer.seconds_left())
        return self._against(winner, candidate) if self._accuracy.deepest(candidate) else None

    def _contenders(self, winner: Candidate, no_slower: bool) -> list[Candidate]:
        """Those that it was chosen over for its accuracy."""
        field = self._field
        return [
            candidate
            for candidate in field.median_ms
            if candidate is not winner
            and self._accuracy.deepest(candidate)
            and (candidate not in field.out or (no_slower and field.out[candidate].kind == "short"))
            and not (no_slower and field.per_image(candidate) > field.per_image(winner))
        ]

    def _against(self, winner: Candidate, other: Candidate) -> Alternative:
        images = self._accuracy.deepest(winner, other)
        speedup = self._field.per_image(winner) / self._field.per_image(other)
        return Alternative(other, self._accuracy.change(winner, other, images), images, speedup)

    def _show(self, leader: Candidate) -> None:
        self._field.leader = leader
        left = set(self._field.still_in(self._field.candidates)) - self._beaten.keys()
        self._measurer.show(leader, len(left))


def _stricter(result: TermResult) -> Term | None:
    """Tighten an unproven term so far that a setting which meets it can likely prove the original.

    Return `None` if the images are too few for any setting to prove it.
    """
    term = result.term
    if term.metric.kind != "speed":
        limit = term.limit + result.figure.value - result.bound
        return term._replace(limit=limit) if limit <= 1 else None
    if result.tail and result.tail.images < fewest_images(term.metric.percentile or 50):
        return None
    factor = PROCESS_NOISE if term.metric.is_minimum else 1 / PROCESS_NOISE
    return term._replace(limit=factor * result.figure.value)
