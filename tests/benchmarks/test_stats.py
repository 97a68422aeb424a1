import numpy as np
import pytest

from benchmarks.overhead.stats import differences, estimate, ratio, time_lost
from benchmarks.overhead.tables import under


def test_pairing_finds_a_small_cost_under_drift_and_stalls():
    rng = np.random.default_rng(1)
    drift = np.linspace(300, 900, 300)
    baseline, arm = drift + rng.normal(0, 5, (2, 300))
    arm += 10
    arm[::30] += 5_000
    added = estimate(np.median, differences(arm, baseline))
    assert 8 < added.low < added.value < added.high < 12


def test_the_mean_counts_rare_work_that_the_median_hides():
    added = [0, 0, 0, 40] * 25
    assert (estimate(np.median, added).value, estimate(np.mean, added).value) == (0, 10)


def test_a_ratio_keeps_its_rounds_together():
    theirs = np.linspace(100, 900, 50)
    share = ratio(np.mean, theirs / 5, theirs)
    assert (share.low, share.value, share.high) == pytest.approx((0.2, 0.2, 0.2))


def test_a_rival_that_seems_free_never_meets_the_target():
    assert not under("share", ratio(np.median, [5, 5, 5], [-20, -20, -20]), 0.25).met


@pytest.mark.parametrize(("arm", "baseline"), [([1, 2], [1]), ([], [])])
def test_samples_without_a_partner_are_refused(arm, baseline):
    with pytest.raises(ValueError, match="cannot pair"):
        differences(arm, baseline)


def test_a_disturbance_costs_only_the_time_by_which_it_stretched_the_work():
    ends_s = np.cumsum([1.0] * 100 + [1.5] * 10 + [1.0] * 100)
    assert time_lost(ends_s, 100.2, 114.9) == 5
    assert time_lost(ends_s, 60.2, 80.7) == 0
    with pytest.raises(ValueError, match="too few slices"):
        time_lost(ends_s, 5, 50)
