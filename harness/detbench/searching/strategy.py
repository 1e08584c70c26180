"""Which entrants to measure next, until one is proved the best."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from detbench.analysis.tail_proof import fewest_images
from detbench.core.interval import Interval
from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.ranking import TIE
from detbench.decide.terms import PROCESS_NOISE, judge_timing
from detbench.searching.field import Field
from detbench.searching.lab import Entrant, Lab, Reason

# By a variant's rounding: how much AP another variant of its network may gain over it.
MOST_GAIN = (0.01, 0.015, 0.03, 0.03)
SLIGHTLY_LARGER = 1.5  # times the budget
EXPORT_IS_WORTH = 1.1  # times the latency
MOST_FAILED_PROOFS = 3  # chosen: the hunt for a proven alternative ends after so many


class Alternative(NamedTuple):
    """Another entrant, against the winner."""

    entrant: Entrant
    change: Interval
    images: int
    speedup: float


@dataclass
class Findings:
    proved: list[Entrant]
    """The winner, or with no budget the frontier, the most accurate first. Empty if none fits."""
    nearest: Entrant | None = None
    optimism: dict[Entrant, tuple[float, int]] = field(default_factory=dict)
    """How far being chosen flatters each one's AP, and from how many it was chosen."""
    rivals: list[Alternative] = field(default_factory=list)
    beyond: Alternative | None = None
    """The most promising of those that are a little over the budget."""
    reasons: dict[Entrant, Reason] = field(default_factory=dict)
    is_complete: bool = True


def find(entrants: Sequence[Entrant], budget: Budget, lab: Lab) -> Findings:
    """Measure what it takes to find the best setting and, if that is unproven, a proven one."""
    return _Search(entrants, budget, lab).run()


class _TooManyFailedProofs(Exception):
    pass


class _Search:
    """Networks race in their most exact variant that fits. Only finalists try their others.

    If a winner fails its proof, everything is decided again from what has been measured.
    """

    def __init__(
        self, entrants: Sequence[Entrant], budget: Budget, lab: Lab, to_prove: Budget | None = None
    ) -> None:
        """With `to_prove`, a setting wins only if every term of that budget is proven for it."""
        self._field = Field(entrants, budget, lab)
        self._budget = budget
        self._lab = lab
        self._to_prove = to_prove
        self._accuracy = self._field.accuracy
        self._beaten: dict[Entrant, Reason] = {}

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
                bias = self._accuracy.optimism(winner, contenders)
                found.optimism[winner] = (bias, len(contenders) + 1)
            if self._budget and not by_speed:
                others = (self._against(winner, other) for other in contenders)
                close = [other for other in others if not other.change.excludes_zero]
                found.rivals = sorted(close, key=lambda rival: -rival.change.value)
        untried = Reason("untried")
        found.reasons = {
            entrant: self._field.out.get(entrant) or self._beaten.get(entrant, untried)
            for entrant in self._field.entrants
            if entrant not in proved
        }
        found.is_complete = not self._field.is_out_of_time
        if proved and self._budget and found.is_complete:
            self._find_proven_alternative(proved[0], found.optimism.get(proved[0], (0.0, 1))[0])
        return found

    def _winners(self) -> list[Entrant]:
        if self._budget.rule == "fastest":
            return self._fastest()
        return self._most_accurate(is_frontier=not self._budget)

    def _find_proven_alternative(self, winner: Entrant, selection_bias: float) -> None:
        """If the winner is unproven, search again under limits that leave room for a proof."""
        results = self._field.speed_results[winner]
        results = results + self._accuracy.final_results(winner, self._budget, selection_bias)
        unproven = {result.term: result for result in results if result.status == "unproven"}
        stricter = [
            _stricter(unproven[term]) if term in unproven else term for term in self._budget
        ]
        if unproven and None not in stricter:
            others = [entrant for entrant in self._field.entrants if entrant is not winner]
            budget = Budget(term for term in stricter if term)
            with suppress(_TooManyFailedProofs):
                _Search(others, budget, self._lab, to_prove=self._budget)._winners()

    def _confirm(self, entrant: Entrant) -> bool:
        """Measure a likely winner in full, and say whether it may win."""
        field = self._field
        if not field.confirm(entrant):
            return False
        if self._to_prove is None:
            return True
        timing = self._lab.time_afresh(entrant, 1)
        results = [judge_timing(term, timing) for term in self._to_prove.of_kind("speed")]
        results += self._accuracy.final_results(entrant, self._to_prove)
        if all(result.status == "proven" for result in results):
            return True
        field.out[entrant] = Reason("unproven")
        if sum(reason.kind == "unproven" for reason in field.out.values()) >= MOST_FAILED_PROOFS:
            raise _TooManyFailedProofs
        return False

    def _most_accurate(self, is_frontier: bool) -> list[Entrant]:
        while True:
            self._beaten = {}
            first = self._representatives()
            if is_frontier:  # variants gain unlike speed in unlike models
                models = dict.fromkeys(entrant.model for entrant in first)
                heats = ([entrant for entrant in first if entrant.model == m] for m in models)
                finalists = [entrant for heat in heats for entrant in self._race(heat, True)]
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

    def _representatives(self) -> list[Entrant]:
        """Of each network, the first variant that may fit. Small sizes rule out larger ones."""
        field, chosen = self._field, list[Entrant]()
        networks = sorted(field.networks.values(), key=lambda variants: variants[0].order)
        for _, of_size in groupby(networks, lambda variants: variants[0].setting.size):
            waiting = [field.still_in(variants) for variants in of_size]
            while waiting := [variants for variants in map(field.still_in, waiting) if variants]:
                admitted = field.admit([variants[0] for variants in waiting], {})
                waiting = [variants[1:] for variants in waiting if variants[0] not in admitted]
                if chosen := chosen + admitted:
                    self._show(self._best(chosen, self._accuracy.looks[0]))
        return chosen

    def _variants_of(self, representatives: Sequence[Entrant]) -> list[Entrant]:
        """The others of each network that was near enough for rounding to matter."""
        field, admitted, waiting = self._field, list[Entrant](), []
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

    def _twin(self, entrant: Entrant, entered: Iterable[Entrant]) -> Entrant | None:
        """The fastest variant that this one can beat only by being faster."""
        twins = [
            other
            for other in self._field.still_in(entered)
            if other.network == entrant.network
            and not other.setting.is_int8
            and other.rounding <= entrant.rounding
            and other.exports >= entrant.exports
        ]
        return min(twins, key=self._field.per_image, default=None)

    def _race(self, entrants: Sequence[Entrant], is_frontier: bool = False) -> list[Entrant]:
        """The most accurate; or each that nothing faster matches, the most accurate first."""
        field, alive = self._field, self._field.still_in(entrants)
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
        self, alive: list[Entrant], images: int, is_frontier: bool, must_decide: bool = False
    ) -> list[Entrant]:
        if not alive:
            return []
        best = self._best(alive, images)
        kept = [] if is_frontier else [best]
        for entrant in sorted(set(alive) - set(kept), key=self._cost):
            if kept:
                leader = self._best(kept, images) if is_frontier else best
                change = self._accuracy.change(leader, entrant, images)
                is_clear = self._accuracy.is_behind(change, images, len(alive) - 1)
                if is_clear or (must_decide and (change.value <= TIE or not is_frontier)):
                    self._beaten[entrant] = Reason(
                        "behind", leader, self._budget.merit, change, images
                    )
                    continue
            kept.append(entrant)
        self._show(best)
        return kept[::-1] if is_frontier else kept

    def _best(self, entrants: Sequence[Entrant], images: int) -> Entrant:
        """Among those within `TIE` of the best AP, one that exports, and then the fastest."""
        ap = {entrant: self._accuracy.ap(entrant, images) for entrant in entrants}
        tied = [entrant for entrant in entrants if ap[entrant] >= max(ap.values()) - TIE]
        return min(tied, key=lambda entrant: (not entrant.exports, self._cost(entrant)))

    def _cost(self, entrant: Entrant) -> float:
        return self._field.soonest(entrant) * (1 if entrant.exports else EXPORT_IS_WORTH)

    def _with_best_recipe(self, winner: Entrant) -> Entrant:
        field = self._field
        other = None if field.is_out_of_time else self._lab.better_recipe(winner)
        if other is None:
            return winner
        field.entrants.append(other)
        pair = field.extend([winner, other], self._lab.images)
        is_better = self._without_losers(pair, self._lab.images, False) == [other]
        return other if is_better and field.confirm(other) else winner

    def _fastest(self) -> list[Entrant]:
        """Take whichever may be the fastest, until one meets the floors."""
        field, waiting = self._field, list(self._field.entrants)
        while waiting := field.still_in(waiting):
            entrant = min(waiting, key=self._cost)
            first = next(other for other in waiting if other.network == entrant.network)
            is_timed = entrant in field.median_ms
            if not self._is_promising(first):
                self._rule_out_variants(first)
                waiting.remove(first)
            elif not is_timed:  # after which it may no longer be the fastest
                if not field.admit([entrant], {}):
                    waiting.remove(entrant)
            elif not (self._is_promising(entrant) and self._confirm(entrant)):
                waiting.remove(entrant)
            elif self._cost(entrant) <= PROCESS_NOISE * min(map(self._cost, waiting)):
                # It is still the fastest, now that it has been timed afresh.
                self._beaten |= dict.fromkeys(waiting, Reason("slower", entrant))
                return [entrant]
        return []

    def _is_promising(self, entrant: Entrant) -> bool:
        """Look further for as long as it seems short, but not clearly so."""
        field = self._field
        for images in self._accuracy.looks:
            if not field.extend([entrant], images):
                return False
            if self._accuracy.margin(entrant, images) >= 0:
                leader = field.leader if field.leader not in field.out else None
                self._show(min(filter(None, [leader, entrant]), key=self._cost))
                return True
        return False

    def _rule_out_variants(self, first: Entrant) -> None:
        field, reason = self._field, self._field.out.get(first)
        if reason and reason.kind == "short":
            is_far = self._accuracy.margin(first, reason.images) < -MOST_GAIN[first.rounding]
            for other in field.still_in(field.networks[first.network]):
                if is_far or other.rounding == first.rounding == 0:
                    field.out[other] = Reason("variant", first)

    def _nearest(self) -> Entrant | None:
        """If nothing fits: the one that misses by least, measured in full for the record."""
        field, lab = self._field, self._lab

        def miss(entrant: Entrant) -> tuple[float, float]:
            over = max(1.0, field.speed.ratio(lab.timing(entrant)))
            images = self._accuracy.deepest(entrant)
            return over, -self._accuracy.margin(entrant, images) if images else math.inf

        timed = [entrant for entrant in field.median_ms if not lab.refusal(entrant)]
        if not timed or field.is_out_of_time:
            return None
        nearest = min(timed, key=miss)
        lab.measure({nearest: math.inf}, lab.images, math.inf)
        if not lab.refusal(nearest):
            field.speed.time_until_settled(nearest)
        return None if lab.refusal(nearest) else nearest

    def _beyond(self, winner: Entrant) -> Alternative | None:
        """Of the networks that just miss the budget, try one: of the model that came nearest."""
        field, lab = self._field, self._lab
        ratios = {
            entrant: field.speed.ratio(lab.timing(entrant))
            for entrant, reason in field.out.items()
            if reason.kind == "over" and not field.still_in(field.networks[entrant.network])
        }
        gaps = {winner.model: 0.0}
        for entrant, reason in self._beaten.items():
            if reason.kind == "behind":
                gaps[entrant.model] = min(gaps.get(entrant.model, 1), -reason.figure.value)
        close = [entrant for entrant, ratio in ratios.items() if ratio <= SLIGHTLY_LARGER]
        if not close or field.is_out_of_time:
            return None
        entrant = min(close, key=lambda other: (gaps.get(other.model, 1), ratios[other]))
        looks = self._accuracy.looks
        images = max(look for look in looks if look <= max(lab.images / 8, 2 * looks[0]))
        lab.measure({entrant: math.inf}, images, lab.seconds_left())
        return self._against(winner, entrant) if self._accuracy.deepest(entrant) else None

    def _contenders(self, winner: Entrant, no_slower: bool) -> list[Entrant]:
        """Those that it was chosen over for its accuracy."""
        field = self._field
        return [
            entrant
            for entrant in field.median_ms
            if entrant is not winner
            and self._accuracy.deepest(entrant)
            and (entrant not in field.out or (no_slower and field.out[entrant].kind == "short"))
            and not (no_slower and field.per_image(entrant) > field.per_image(winner))
        ]

    def _against(self, winner: Entrant, other: Entrant) -> Alternative:
        images = self._accuracy.deepest(winner, other)
        speedup = self._field.per_image(winner) / self._field.per_image(other)
        return Alternative(other, self._accuracy.change(winner, other, images), images, speedup)

    def _show(self, leader: Entrant) -> None:
        self._field.leader = leader
        left = set(self._field.still_in(self._field.entrants)) - self._beaten.keys()
        self._lab.show(leader, len(left))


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
