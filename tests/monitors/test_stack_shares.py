"""The sampler against a stopwatch, and what its way of waking leaves of the job's own state."""

import os
import sys
import time
from collections import Counter

import pytest
import torch

from perfkit.monitors import switch_interval
from tests.conformance import drivers
from tests.conformance.scenario import Scenario
from tests.rigs.noise import measured_times, on_a_quiet_try

MATRIX = torch.ones(160, 160)


def in_python():
    total = 0
    for number in range(8_000):
        total += number


def in_torch():
    MATRIX @ MATRIX
    MATRIX @ MATRIX


def in_the_system():
    for _ in range(20):
        os.stat(".")


@on_a_quiet_try
def test_each_functions_share_is_that_of_its_stopwatch(tmp_path):
    stopwatch_s = Counter()

    def mixed():
        for function in (in_python, in_torch, in_the_system) * 50:
            start = time.perf_counter()
            function()
            stopwatch_s[function.__name__] += time.perf_counter() - start

    scenario = Scenario(
        tmp_path, batches=120, plants={"forward": mixed}, settings={"inspect": False}
    )
    drivers.load("accelerate_loop").train(scenario)
    report, sampled_s = scenario.report(), Counter()
    for row in report["hot_lines"]:
        sampled_s[row["where"].rpartition(" ")[2]] += row["seconds"]
    forward_s = report["steady"]["phases_s"]["forward"]
    with measured_times():
        for name, seconds in stopwatch_s.items():
            share = seconds / stopwatch_s.total()
            assert sampled_s[name] / forward_s == pytest.approx(share, abs=0.1), name


@pytest.fixture
def own_interval():
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(0.003)
    yield sys.getswitchinterval()
    sys.setswitchinterval(usual_s)


def test_the_job_only_ever_reads_its_own_switch_interval(tmp_path, own_interval):
    read, real = set(), set()

    def look():
        for _ in range(40):
            time.sleep(0.001)
            read.add(sys.getswitchinterval())
            real.add(switch_interval.getswitchinterval())

    drivers.load("accelerate_loop").train(Scenario(tmp_path, plants={"forward": look}))
    assert read == {own_interval} and min(real) < own_interval
    assert sys.getswitchinterval is switch_interval.getswitchinterval
    assert sys.getswitchinterval() == own_interval


def test_an_interval_that_the_job_sets_meanwhile_stays(monkeypatch, own_interval):
    monkeypatch.setattr(time, "sleep", lambda _: sys.setswitchinterval(0.25))
    switch_interval.PunctualSleep()(0.001, None, ())
    assert sys.getswitchinterval() == 0.25


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_that_is_forked_meanwhile_gets_the_jobs_interval(monkeypatch, own_interval):
    codes = []

    def fork(_):
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != own_interval)
        codes.append((sys.getswitchinterval() < own_interval, os.waitpid(child, 0)[1]))

    sleep = switch_interval.PunctualSleep()
    monkeypatch.setattr(sleep, "_another_thread_is_busy", lambda _: False)
    monkeypatch.setattr(switch_interval, "time", type("time", (), {"sleep": fork}))
    sleep(0.001, None, ())
    assert codes == [(True, 0)]


def test_a_job_whose_interval_is_shorter_than_ours_keeps_it(monkeypatch, own_interval):
    sys.setswitchinterval(5e-6)
    during, before = [], sys.getswitchinterval()
    monkeypatch.setattr(time, "sleep", lambda _: during.append(sys.getswitchinterval()))
    sleep = switch_interval.PunctualSleep()
    monkeypatch.setattr(sleep, "_another_thread_is_busy", lambda _: False)
    sleep(0.001, None, ())
    assert during == [before] == [sys.getswitchinterval()]
