"""Every adapter on an accelerator: the simulated one everywhere, and CUDA where there is one."""

import contextlib
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import perfkit
from tests.conformance import drivers
from tests.conformance.scenario import Scenario, sleep
from tests.rigs.noise import measured_times, on_a_quiet_try
from tests.rigs.sim_checks import Checks

STEPS = 8
# Enough for the step in which syncs are looked for.
STEPS_WITH_A_SEARCH = 16


class Simulated:
    device = "npu"

    def __init__(self, sim):
        self.sim, self.kernel = sim, sim.kernel

    @contextlib.contextmanager
    def syncs(self):
        found, start = [], len(self.sim.syncs)
        yield found
        found += self.sim.syncs[start:]


@contextlib.contextmanager
def counting(module, found):
    """Appends each call of the device's, a stream's or an event's `synchronize`."""

    def counted(function):
        def call(*args, **kwargs):
            found.append(function)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for owner in (module, module.Stream, module.Event):
            stack.enter_context(patch.object(owner, "synchronize", counted(owner.synchronize)))
        yield


class Cuda:
    device = "cuda"

    def __init__(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2):
            start.record()
            torch.cuda._sleep(100_000_000)
            end.record()
            end.synchronize()
        self.cycles_per_s = 100_000_000 / (start.elapsed_time(end) / 1e3)

    def kernel(self, seconds):
        torch.cuda._sleep(int(seconds * self.cycles_per_s))

    @contextlib.contextmanager
    def syncs(self):
        """torch's debug mode does not see a `synchronize`, so those calls are counted too."""
        found = []
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught, counting(torch.cuda, found):
                warnings.simplefilter("always")
                yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
        found += [warning for warning in caught if "synchroniz" in str(warning.message)]


def run(rig, driver, folder, **options):
    scenario = Scenario(folder, device=rig.device, batches=STEPS, **options)
    driver.train(scenario)
    return scenario, scenario.report()


def device_phases_match_the_planted_kernels(rig, driver, tmp_path):
    lengths_s = {"forward": 0.03, "backward": 0.05, "optimizer": 0.04}
    plants = {place: lambda s=s: rig.kernel(s) for place, s in lengths_s.items()}
    _, report = run(rig, driver, tmp_path, plants=plants)
    rank = report["ranks"][0]
    assert (report["clock"], report["steps"]) == ("device", STEPS)
    assert sum(rank["phases_s"].values()) == pytest.approx(report["wall_s"], abs=1e-4)
    with measured_times():
        for phase, seconds in lengths_s.items():
            device_s, host_s = rank["phases_s"][phase], rank["host"]["phases_s"][phase]
            assert device_s == pytest.approx(STEPS * seconds, rel=0.1), (phase, device_s)
            assert host_s < device_s / 2, (phase, host_s, device_s)


def a_fetch_costs_only_what_the_device_waits_for(rig, driver, tmp_path):
    def kernel_then_item():
        rig.kernel(0.06)
        torch.ones(1, device=rig.device).item()

    shares = []
    for name, update in (("ahead", lambda: rig.kernel(0.06)), ("drained", kernel_then_item)):
        plants = {"data": sleep(0.02), "optimizer": update}
        _, report = run(rig, driver, tmp_path / name, plants=plants)
        phases_s, host_s = report["steady"]["phases_s"], report["host_steady"]["phases_s"]
        with measured_times():  # Noise can make warm-up longer, and the steady part shorter.
            assert host_s["data"] > 0.02 * (STEPS - 4), host_s["data"]
        shares.append(phases_s["data"] / host_s["data"])
    with measured_times():
        # The first fetch has no kernel to hide behind, and Accelerate's is two batches long.
        assert shares[0] < 0.3, shares
        assert shares[1] == pytest.approx(1, rel=0.1), shares


def perfkit_adds_no_host_sync(rig, driver, tmp_path):
    def work():
        with perfkit.timer("kernel"):
            rig.kernel(0.02)
        perfkit.count("tokens", torch.ones(3, device=rig.device))

    counts = []
    for settings in (None, {"every_n": 2}):
        options = {"plants": {"forward": work}, "validate_every": 4, "settings": settings}
        scenario = Scenario(tmp_path, device=rig.device, batches=STEPS_WITH_A_SEARCH, **options)
        with rig.syncs() as syncs:
            driver.train(scenario)
        counts.append(len(syncs))
    assert counts[1] == counts[0] > 0
    rank = scenario.report()["ranks"][0]
    assert rank["counters"] == {"tokens": 3 * STEPS_WITH_A_SEARCH}
    assert rank["timers"]["kernel"]["clock"] == "device"
    assert rank["peak_memory_bytes"]["device_peak"] > 0
    kernel_s = rank["timers"]["kernel"]["p50_s"]
    with measured_times():
        assert kernel_s == pytest.approx(0.02, rel=0.1), kernel_s


ON_ANY_DEVICE = [
    device_phases_match_the_planted_kernels,
    a_fetch_costs_only_what_the_device_waits_for,
    perfkit_adds_no_host_sync,
]


@pytest.mark.gpu
@pytest.mark.parametrize("check", ON_ANY_DEVICE)
def test_on_cuda(check, driver, tmp_path):
    on_a_quiet_try(check)(Cuda(), driver, tmp_path=tmp_path)


checks = Checks(__file__)


def _add(check, name):
    def on_the_simulated_device(sim):
        with tempfile.TemporaryDirectory() as folder:
            on_a_quiet_try(check)(Simulated(sim), drivers.load(name), tmp_path=Path(folder))

    on_the_simulated_device.__name__ = f"{check.__name__}-{name}"
    checks.add(on_the_simulated_device)


for _name in drivers.NAMES:
    for _check in ON_ANY_DEVICE if _name != "fabric" else ():  # Fabric cannot train on an NPU.
        _add(_check, _name)


@checks.add
def the_count_for_cuda_sees_every_kind_of_synchronize(sim):
    with counting(torch.npu, found := []):
        torch.npu.synchronize()
        torch.npu.current_stream().synchronize()
        torch.npu.current_stream().record_event().synchronize()
    assert len(found) == len(sim.syncs) == 3


def _run_alone(sim, plants, **options):
    with tempfile.TemporaryDirectory() as folder:
        driver = drivers.load("accelerate_loop")
        return run(Simulated(sim), driver, Path(folder), plants=plants, **options)[1]


@checks.add
def events_that_never_complete_cost_two_seconds_and_leave_the_host_clock(sim):
    def jam():
        visits.append(time.monotonic())
        if len(visits) == STEPS:
            sim.kernel(float("inf"))

    visits = []
    report = _run_alone(sim, {"optimizer": jam})
    assert time.monotonic() - visits[-1] < 15
    assert (report["status"], report["steps"]) == ("finished", STEPS)
    assert any("had not finished" in note for note in report["notes"])
    assert any("no device times" in note for note in report["notes"])


@checks.add
def no_event_is_touched_during_graph_capture(sim):
    def capture():
        sim.capturing = True
        with perfkit.phase("logging"), perfkit.timer("captured"):
            pass
        sim.capturing = False
        sim.kernel(0.02)

    report = _run_alone(sim, {"forward": capture})
    assert report["clock"] == "device"
    assert report["ranks"][0]["timers"]["captured"]["clock"] == "host"
    assert report["ranks"][0]["phases_s"]["forward"] >= 0.9 * STEPS * 0.02


test_on_the_simulated_device = checks.as_test()

if __name__ == "__main__":
    checks.main()
