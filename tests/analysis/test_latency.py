import numpy as np

from detbench.analysis import latency


def test_a_repeat_is_rarely_called_slower_even_with_no_allowance():
    rng = np.random.default_rng(0)

    def run():
        return [50 * rng.lognormal(0, 0.05) * rng.lognormal(0, 0.1, 30) for _ in range(3)]

    assert np.mean([latency.median_change(run(), run()).low > 0 for _ in range(600)]) < 0.05
    assert latency.median_change(run(), [2 * each for each in run()]).low > 0.5
    assert np.isnan(latency.median_change(run()[:2], run()).low)


def test_percentiles_need_enough_calls():
    def known(count, percent):
        return (~np.isnan(latency.percentile([np.arange(1.0, count + 1)], percent))).sum()

    assert [known(9, 50), known(10, 50), known(19, 95), known(20, 95), known(100, 95)] == [
        0,
        3,
        0,
        1,
        3,
    ]
    assert latency.percentile([np.arange(1.0, 11)], 50) == (5.5, 2, 9)
    assert latency.drifts(np.linspace(10, 20, 60))
    assert not latency.drifts(np.random.default_rng(0).uniform(10, 20, 60))
