"""Threads and memory."""

import numpy as np
import pytest

from tests.analysis.findings.synthetic import causes, load, on, only

STEPS = np.arange(100)


def crowd(report, threads, lines, extra=None, ranks=4, **environment):
    environment = {"threads": threads, "cores": 8, "host_cores": 8, **environment}
    return report(extra, ranks=ranks, environment=environment, lines=lines)


def test_threads_are_a_finding_where_they_outnumber_cores_and_training_queues(report):
    finding = only(crowd(report, 8, [load(queued=0.11)]))
    assert finding["message"] == "4 ranks with 8 threads each compete for 8 cores."
    assert "OMP_NUM_THREADS=2" in finding["advice"] and finding["speedup"] is None
    assert causes(crowd(report, 8, [load(queued=0.09)])) == []
    assert causes(crowd(report, 2, [load(queued=0.5)])) == []
    assert causes(crowd(report, 1, [load(queued=0.5)], cores=2, host_cores=2)) == []
    assert causes(crowd(report, 8, [load(queued=0.5)], host_cores=32)) == []


def test_where_queueing_is_not_recorded_only_training_on_the_cpu_is_judged(report):
    assert causes(crowd(report, 8, [])) == [("threads", [])]
    assert causes(crowd(report, 8, [], device="cuda:0")) == []


def test_only_the_crowded_hosts_ranks_are_named(report):
    run = crowd(report, 8, lambda rank: [load(queued=0.5 * (rank >= 8))], ranks=10)
    assert causes(run) == [("threads", [8, 9])]


def test_its_symptoms_are_not_reported_beside_it(report):
    extra = {"forward": on(90_000, [1]), "data": 90_000}
    assert causes(crowd(report, 8, [load(queued=0.5)], extra)) == [("data", []), ("threads", [])]


def memory(megabytes, name="host", steps=STEPS, base_mb=500):
    sizes = ((base_mb + megabytes) * 10**6).astype(int).tolist()
    return {"kind": "memory", "steps": steps.tolist(), "bytes": {name: sizes}}


def test_growth_has_its_rate_and_the_time_left(report):
    finding = only(report(lines=[memory(2 * STEPS), load()]))
    assert finding["message"] == (
        "Host memory grows by 2.00 MB a step, and at that rate runs out in 8.33 min (5,000 steps)."
    )
    assert "2,500 steps" in only(report(ranks=2, lines=[memory(2 * STEPS), load()]))["message"]


def test_on_one_ranks_device(report):
    finding = only(
        report(
            ranks=2,
            lines=lambda rank: [memory(rank * 10 * STEPS, "device_allocated")],
            environment={"device_memory_bytes": 2_490_000_000},
        )
    )
    assert finding["ranks"] == [1] and "10.0 s (100 steps)" in finding["message"]


@pytest.mark.parametrize(
    ("line", "grows"),
    [
        (memory(0.5 * STEPS), False),
        (memory(0.6 * STEPS), True),
        (memory(0.8 * STEPS, base_mb=1_000), False),
        (memory(0.9 * STEPS, base_mb=1_000), True),
        (memory(2 * STEPS[::15], steps=STEPS[::15]), False),
        (memory(3 * STEPS[::15], steps=STEPS[::15]), True),
        (memory(STEPS[::5], steps=STEPS[::5]), False),
        (memory(STEPS[::4], steps=STEPS[::4]), True),
        (memory(9 * STEPS[::30], steps=STEPS[::30]), False),
        (memory(900 * (STEPS > 50)), False),
        (memory(40 * (STEPS % 10)), False),
        (memory(20 * np.minimum(STEPS, 45)), False),
        (memory(300 * np.log1p(STEPS)), False),
        (memory(3 * STEPS + 200 * (STEPS % 3)), True),
    ],
)
def test_drift_jumps_and_caches_that_fill_are_no_growth(report, line, grows):
    assert causes(report(lines=[line])) == [("memory_growth", [])] * grows


def test_nor_is_the_allocator_settling_in_a_run_of_seconds(report):
    # Sampled from a healthy LSTM.
    steps = np.array([0, 9, 16, 24, 32, 42, 48, 57, 62, 71, 79, 89, 98, 99])
    sizes_mb = np.array([366, 398, 434, 482, 509, 514, 499, 506, 508, 529, 509, 530, 530, 532])
    assert causes(report(lines=[memory(sizes_mb, steps=steps, base_mb=0)])) == []
    leaking = memory(sizes_mb + 2 * steps, steps=steps, base_mb=0)
    assert causes(report(lines=[leaking])) == [("memory_growth", [])]


@pytest.mark.parametrize(
    ("megabytes", "grows"),
    [
        (4 * np.maximum(STEPS - 50, 0), True),
        (2 * np.maximum(STEPS - 50, 0), False),
        (20 * np.clip(STEPS - 50, 0, 20), False),
        (900 * (STEPS > 80), False),
        (9 * (STEPS % 50), False),  # Filled and freed in each of two epochs.
    ],
)
def test_a_leak_that_first_fills_freed_memory_shows_in_the_second_half(report, megabytes, grows):
    run = report(lines=[memory(megabytes)])
    assert causes(run) == [("memory_growth", [])] * grows
    if grows:
        assert only(run)["evidence"]["bytes_a_step"] == 4e6


def test_samples_that_crowd_around_a_pause_do_not_hide_a_leak(report):
    steps = np.array([0, 25, 38, 50, 53, 55, 70, 84, 97])
    line = memory(5 * steps, steps=steps)
    assert causes(report(lines=[line])) == [("memory_growth", [])]


def test_a_leak_comes_before_the_phase_that_it_slows_but_not_before_other_causes(report):
    extra = {"forward": lambda r, s: 1_000 * s, "data": 200_000}
    found = causes(report(extra, lines=[memory(2 * STEPS)]))
    assert found == [("data", []), ("memory_growth", []), ("forward", [])]


def test_what_compiling_takes_is_no_growth(report):
    assert causes(report(lines=[memory(9 * STEPS), {"kind": "compile", "step": 98}])) == []
