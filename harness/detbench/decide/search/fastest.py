"""Find the fastest candidate that meets a budget's accuracy terms, by best-first search."""

from collections.abc import Callable

from detbench.decide.judging import PROCESS_NOISE
from detbench.decide.search.measurer import Candidate, Reason
from detbench.decide.search.pool import CandidatePool


def find_fastest(pool: CandidatePool, confirm: Callable[[Candidate], bool]) -> list[Candidate]:
    """Return a list of the one fastest candidate that fits, or an empty list if none does.

    Each step takes the candidate with the lowest measured or estimated latency. The most precise
    variant of its network (the same model and size) is scored first, because a clear miss there
    rules out every variant. `confirm` measures a likely winner in full, and returns whether it may
    win.
    """
    waiting = pool.candidates
    while waiting := pool.remaining(waiting):
        candidate = min(waiting, key=pool.cost)
        most_precise = next(other for other in waiting if other.network == candidate.network)
        was_timed = candidate in pool.median_ms
        if not _seems_accurate_enough(pool, most_precise):
            pool.rule_out_variants(most_precise)
            waiting.remove(most_precise)
        elif not was_timed:
            # Time it and choose again, because it may turn out not to be the fastest.
            if not pool.admit([candidate], {}):
                waiting.remove(candidate)
        elif not (_seems_accurate_enough(pool, candidate) and confirm(candidate)):
            waiting.remove(candidate)
        elif pool.cost(candidate) <= PROCESS_NOISE * min(map(pool.cost, waiting)):
            # It is still the fastest, now that it has been timed afresh.
            pool.beaten |= dict.fromkeys(waiting, Reason("slower", candidate))
            return [candidate]
    return []


def _seems_accurate_enough(pool: CandidatePool, candidate: Candidate) -> bool:
    """Score a candidate on ever more images, until it meets the accuracy terms or is ruled out."""
    for images in pool.accuracy.stage_sizes:
        if not pool.extend([candidate], images):
            return False
        if pool.accuracy.margin(candidate, images) >= 0:
            leaders = pool.remaining(filter(None, [pool.leader, candidate]))
            pool.set_leader(min(leaders, key=pool.cost))
            return True
    return False
