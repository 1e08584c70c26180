"""Find the most accurate candidate that fits the budget, or the accuracy-latency Pareto frontier.

The method is racing (Maron and Moore, 1993) with successive doubling. All candidates are scored on
a few images, any that are clearly behind are dropped, and the rest go on to twice as many images.

There are two rounds. First each network (a model at one input size) is represented by its most
precise variant (a runtime and precision) that fits. Then the finalists race against the other
variants of the networks that came close.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from detbench.decide.ranking import TIE
from detbench.decide.search.measurer import Candidate, Reason
from detbench.decide.search.pool import MAX_VARIANT_GAIN_AP, CandidatePool


class Race:
    """Races a pool's candidates by accuracy, and records the losers in the pool's `beaten`.

    With an empty budget, the race keeps the whole frontier instead of one winner.
    """

    def __init__(self, pool: CandidatePool) -> None:
        self._pool = pool
        self._keeps_frontier = not pool.budget

    def winners(self, confirm: Callable[[Candidate], bool]) -> list[Candidate]:
        """Return the winner or the frontier, the most accurate first. Return [] if none fits.

        `confirm` measures a likely winner in full, and returns whether it may win. If it may not,
        or if a candidate that beat others is ruled out, the race starts again. That is cheap,
        because measurements are kept.
        """
        while True:
            self._pool.beaten = {}
            representatives = self._admit_representatives()
            # Lower precision speeds up some models more than others, so a frontier races each
            # model separately in the first round.
            groups: dict[object, list[Candidate]] = {}
            for candidate in representatives:
                groups.setdefault(self._keeps_frontier and candidate.model, []).append(candidate)
            finalists = [finalist for group in groups.values() for finalist in self._race(group)]
            if self._has_lost_a_leader():
                continue
            best = self._race(finalists + self._admit_variants(representatives))
            if self._has_lost_a_leader():
                continue
            if not representatives or (best and all(map(confirm, best))):
                return best

    def drop_losers(
        self, candidates: list[Candidate], images: int, must_decide: bool = False
    ) -> list[Candidate]:
        """Return the candidates that are not clearly behind on the first `images` images.

        Each is compared with the best of all or, for a frontier, with the best of the faster ones.
        With `must_decide`, no more images will come, so a close call is settled by its estimate.
        """
        if not candidates:
            return []
        pool = self._pool
        best = self._best(candidates, images)
        kept = [] if self._keeps_frontier else [best]
        for candidate in sorted(set(candidates) - set(kept), key=pool.cost):
            if kept:
                leader = self._best(kept, images) if self._keeps_frontier else best
                change = pool.accuracy.change(leader, candidate, images)
                is_behind = pool.accuracy.is_behind(change, images, len(candidates) - 1)
                seems_behind = change.value <= TIE or not self._keeps_frontier
                if is_behind or (must_decide and seems_behind):
                    merit = pool.budget.merit
                    pool.beaten[candidate] = Reason("behind", leader, merit, change, images)
                    continue
            kept.append(candidate)
        pool.set_leader(best)
        # A frontier was built fastest first, and is returned with the most accurate first.
        return kept[::-1] if self._keeps_frontier else kept

    def _race(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Score candidates stage by stage, until one is left or the images or the time run out."""
        pool = self._pool
        racing = pool.remaining(candidates)
        for images in pool.accuracy.stage_sizes:
            if len(racing) < 2:
                break
            measured = pool.extend(racing, images)
            racing = pool.remaining(racing)
            if len(measured) < len(racing):  # The deadline cut this stage short.
                return self.drop_losers(racing, pool.accuracy.last_stage(*racing), must_decide=True)
            racing = self.drop_losers(racing, images)
        return racing

    def _best(self, candidates: Sequence[Candidate], images: int) -> Candidate:
        """Return the most accurate candidate. Within `TIE`, prefer exportable, and then fast."""
        ap = {candidate: self._pool.accuracy.ap(candidate, images) for candidate in candidates}
        tied = [candidate for candidate in candidates if ap[candidate] >= max(ap.values()) - TIE]
        return min(tied, key=lambda candidate: (not candidate.exports, self._pool.cost(candidate)))

    def _has_lost_a_leader(self) -> bool:
        """Return whether any candidate lost to another that has since been ruled out."""
        return any(reason.other in self._pool.ruled_out for reason in self._pool.beaten.values())

    def _admit_representatives(self) -> list[Candidate]:
        """Return the most precise variant of each network that passes the first stage.

        Small sizes go first, because a size that is too slow rules out all the larger ones.
        """
        pool = self._pool
        representatives: list[Candidate] = []
        networks = sorted(pool.networks.values(), key=lambda variants: variants[0].order)
        for _, same_size in groupby(networks, lambda variants: variants[0].setting.size):
            queues = list(same_size)  # Each queue holds the untried variants of one network.
            while queues := [queue for queue in map(pool.remaining, queues) if queue]:
                admitted = pool.admit([queue[0] for queue in queues], {})
                queues = [queue[1:] for queue in queues if queue[0] not in admitted]
                representatives += admitted
                if representatives:
                    pool.set_leader(self._best(representatives, pool.accuracy.stage_sizes[0]))
        return representatives

    def _admit_variants(self, representatives: list[Candidate]) -> list[Candidate]:
        """Return the other variants that pass the first stage, of the networks that came close.

        A network came close if it lost by no more than a change of precision could win back.
        """
        pool = self._pool
        queues = []
        for tried in representatives:
            pool.rule_out_variants(tried)
            others = [other for other in pool.remaining_variants(tried) if other is not tried]
            loss = pool.beaten.get(tried)
            if loss and loss.figure.value < -MAX_VARIANT_GAIN_AP[tried.rounding]:
                pool.beaten |= dict.fromkeys(others, Reason("variant", tried))
            else:
                queues.append(others)

        admitted: list[Candidate] = []
        while queues := [queue for queue in queues if queue]:
            batch = [queue.pop(0) for queue in queues]
            must_outrun = {
                candidate: rival
                for candidate in batch
                if (rival := self._variant_to_outrun(candidate, representatives + admitted))
            }
            passed = pool.admit(batch, must_outrun)
            admitted += passed
            if not pool.is_out_of_time:
                for slow in must_outrun.keys() - passed:
                    pool.beaten[slow] = Reason("no faster", must_outrun[slow])
        return admitted

    def _variant_to_outrun(
        self, candidate: Candidate, admitted: Iterable[Candidate]
    ) -> Candidate | None:
        """Return the fastest admitted variant that `candidate` could beat only by being faster.

        Such a variant is not int8, is at least as precise, and is exportable if `candidate` is.
        """
        rivals = [
            other
            for other in self._pool.remaining(admitted)
            if other.network == candidate.network
            and not other.setting.is_int8
            and other.rounding <= candidate.rounding
            and other.exports >= candidate.exports
        ]
        return min(rivals, key=self._pool.ms_per_image, default=None)
