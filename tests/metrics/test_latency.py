from functools import partial

import numpy as np
import pytest
from scipy import special

from detbench.metrics import latency
from detbench.metrics.tail_proof import tail_evidence

median_change = partial(latency.percentile_change, percent=50)


def test_a_repeat_is_rarely_called_slower_even_with_no_allowance():
    rng = np.random.default_rng(0)

    def run():
        return [50 * rng.lognormal(0, 0.05) * rng.lognormal(0, 0.1, 30) for _ in range(3)]

    assert np.mean([median_change(run(), run()).low > 0 for _ in range(600)]) < 0.05
    assert median_change(run(), [2 * each for each in run()]).low > 0.5
    assert np.isnan(median_change(run()[:2], run()).low)


def test_percentiles_need_enough_calls():
    def known(count, percent):
        return (~np.isnan(latency.percentile([np.arange(1.0, count + 1)], percent))).sum()

    assert [known(9, 50), known(10, 50), known(71, 95), known(72, 95)] == [0, 3, 0, 3]
    assert [known(367, 99), known(368, 99)] == [0, 3]
    assert latency.percentile([np.arange(1.0, 11)], 50) == pytest.approx((5.5, 2, 9))
    assert latency.drifts(np.linspace(10, 20, 60))
    assert not latency.drifts(np.random.default_rng(0).uniform(10, 20, 60))


@pytest.mark.parametrize("repeats", [1, 3, 5])
@pytest.mark.parametrize("percent", [50, 95])
@pytest.mark.parametrize(("by_image", "by_process"), [(0.3, 0), (0.3, 0.05), (0.01, 0.05)])
def test_intervals_cover_the_truth_however_many_repeats(repeats, percent, by_image, by_process):
    rng, by_call = np.random.default_rng(repeats), 0.03
    by_process = by_process if repeats > 1 else 0  # one process cannot show how others differ
    spread = np.sqrt(by_image**2 + by_process**2 + by_call**2)
    truth, covered = np.exp(spread * special.ndtri(percent / 100)), []
    for _ in range(400):
        images = rng.lognormal(0, by_image, 50 if percent == 50 else 100)
        noise = rng.lognormal(0, by_call, (repeats, len(images)))
        calls = images * noise * rng.lognormal(0, by_process, (repeats, 1))
        interval = latency.percentile(list(calls), percent)
        covered.append(interval.low <= truth <= interval.high)
    assert np.mean(covered) >= 0.9


def test_a_tail_is_proven_by_mlperfs_rule():
    def needed(fast, slow, percent):
        calls = np.array([0.1] * fast + [3] * slow)
        return tail_evidence(calls, np.arange(len(calls)), percent, limit_ms=2).images_needed

    assert [needed(50, 0, 95), needed(129, 1, 95), needed(128, 1, 95)] == [90, 130, 131]
    assert [needed(459, 0, 99), needed(458, 0, 99)] == [459, 460]
    assert [needed(661, 1, 99), needed(95, 5, 95)] == [662, None]


def test_timing_the_same_images_again_proves_no_more_of_a_tail():
    again = tail_evidence(np.full(4000, 0.1), np.arange(4000) % 40, 95, limit_ms=2)
    assert (again.is_proof, again.images, again.images_needed) == (False, 40, 90)
