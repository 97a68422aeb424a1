import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit.analysis import offload_plan
from perfkit.analysis.offload_plan import ModuleCost, plan

GB = 10**9


def replay_s(modules, streamed, budget_bytes, load_before=None):
    """The stall and peak of a pass at 1 GB/s, played out module by module; None if it cannot run.

    Copies start where `load_before` says, or else as soon as they fit.
    """
    used = peak = sum(m.weight_bytes for m in modules if m not in streamed)
    waiting, ready_s, now_s, link_s = list(streamed), {}, 0.0, 0.0
    for module in modules:
        while waiting and (
            load_before[waiting[0].name] == module.name
            if load_before
            else used + waiting[0].weight_bytes <= budget_bytes
        ):
            loading = waiting.pop(0)
            used += loading.weight_bytes
            link_s = ready_s[loading] = max(link_s, now_s) + loading.weight_bytes / GB
        peak = max(peak, used)
        if peak > budget_bytes or module in waiting:
            return None
        now_s = max(now_s, ready_s.get(module, 0)) + module.forward_s
        used -= module.weight_bytes if module in streamed else 0
    return now_s - sum(m.forward_s for m in modules), peak


def least_stall_s(modules, budget_bytes):
    choices = (c for n in range(len(modules) + 1) for c in itertools.combinations(modules, n))
    return min(filter(None, (replay_s(modules, choice, budget_bytes) for choice in choices)))[0]


def check(modules, budget_bytes):
    result = plan(modules, budget_bytes, 1.0)
    load_before = {entry["name"]: entry["load_before"] for entry in result["modules"]}
    streamed = [module for module in modules if load_before[module.name]]
    stall_s, peak_bytes = replay_s(modules, streamed, budget_bytes, load_before)
    assert result["stall_s"] == pytest.approx(stall_s, abs=1e-9)
    assert result["peak_bytes"] == peak_bytes
    return result


@settings(deadline=None, derandomize=True, database=None, max_examples=150)
@given(
    costs=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8),
    spare=st.integers(0, 30),
)
def test_small_plans_are_optimal_and_run_as_predicted(costs, spare):
    modules = [ModuleCost(f"m{i}", w * GB, t / 2) for i, (w, t) in enumerate(costs)]
    budget_bytes = offload_plan.least_budget_bytes(modules) + spare * GB
    result = check(modules, budget_bytes)
    assert result["stall_s"] == pytest.approx(least_stall_s(modules, budget_bytes), abs=1e-9)
    assert check(modules, result["stall_free_budget_bytes"])["stall_s"] == pytest.approx(0)


@pytest.mark.parametrize("seed", range(8))
def test_the_search_for_large_models_is_within_5_percent_of_exhaustive(seed, monkeypatch):
    monkeypatch.setattr(offload_plan, "_MOST_FOR_EXHAUSTIVE", 0)
    rng = random.Random(seed)
    modules = [ModuleCost(f"m{i}", rng.randint(1, 99) * GB, rng.uniform(1, 50)) for i in range(12)]
    budget_bytes = rng.randint(100, 350) * GB
    best_s = least_stall_s(modules, budget_bytes)
    assert check(modules, budget_bytes)["stall_s"] <= best_s * 1.05 + 1e-9


def test_a_deep_model_streams_what_its_compute_can_hide_and_always_the_same(monkeypatch):
    monkeypatch.setattr(offload_plan, "_SEARCH_EFFORT", 100_000)
    modules = [ModuleCost(f"m{i}", GB, 0.25) for i in range(80)]
    result = check(modules, 63 * GB)
    # 19 copies of 1 s fit behind 79 modules, and need room for two at a time: 80 - 19 + 2.
    assert (result["stall_s"], result["streamed_bytes"]) == (0, 19 * GB)
    assert result["stall_free_budget_bytes"] == 63 * GB
    assert plan(modules, 63 * GB, 1.0) == result


def test_nothing_streams_when_all_fits():
    result = plan([ModuleCost("a", GB, 1.0), ModuleCost("b", GB, 1.0)], 5 * GB, 1.0, 3 * GB)
    assert (result["streamed_bytes"], result["peak_bytes"]) == (0, 5 * GB)
