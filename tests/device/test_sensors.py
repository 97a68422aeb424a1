"""The real nvidia-ml-py, over a driver that is made up."""

import itertools
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from perfkit.analysis.step_times import StepTimes
from perfkit.devices import sensors
from perfkit.monitors.device_sensors import DeviceSensors
from perfkit.render.page import render_page
from perfkit.runs.reader import read_run
from tests.rigs.noise import measured_times, on_a_quiet_try
from tests.rigs.nvml import UUID, Driver
from tests.rigs.sim_checks import Checks


def device_of(kind, uuid=UUID, **functions):
    properties = SimpleNamespace(uuid=uuid)
    module = SimpleNamespace(get_device_properties=lambda _: properties, **functions)
    return SimpleNamespace(kind=kind, module=module, torch_device=SimpleNamespace(index=1))


def watch(device, ticks=5):
    """Gives the gauges, the notes and the lines."""
    gauges, notes, lines = {}, [], []
    context = SimpleNamespace(device=device, note=notes.append, write=lines.append)
    context.set_gauge = lambda gauge, value: gauges.update({gauge.name: value})
    monitor = DeviceSensors(context)
    for _ in range(ticks):
        monitor.tick()
    monitor.sample()
    monitor.close()
    return gauges, notes, lines


def test_readings_are_the_means_since_the_last_sample(monkeypatch):
    driver = Driver(
        UtilizationRates=itertools.cycle([20, 80]).__next__,
        CurrentClocksEventReasons=iter([0x1, 0x4, 0x4 | 0x40, 0x4]).__next__,
        TotalEnergyConsumption=itertools.count(7_000_000, 450_000).__next__,
    ).install(monkeypatch)
    gauges, notes, (line,) = watch(device_of("cuda"))
    assert 0 <= gauges.pop("utilisation/host_cpu") <= 100
    assert gauges == {
        "utilisation/device": 50,
        "memory_bytes/device_used": 30 * 10**9,
        "clock_mhz/cores": 1700,
        "clock_mhz/memory": 1700,
        "power_watts": 450,
        "energy_joules": 1800,
        "throttled/power_cap": 75,
        "throttled/heat": 25,
        "throttled/hardware": 0,
    }
    assert (line["max_clock_mhz"], line["power_limit_watts"]) == (1980, 700)
    assert (notes, driver.users) == ([], 0)


def test_a_refused_call_is_a_note_and_an_old_driver_has_its_own_name_for_throttling(monkeypatch):
    driver = Driver(CurrentClocksThrottleReasons=0x20).install(monkeypatch)
    driver.errors["TotalEnergyConsumption"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    driver.errors["CurrentClocksEventReasons"] = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    gauges, notes, _ = watch(device_of("cuda"))
    assert notes == ["The device does not give its energy: Not Supported."]
    assert ("energy_joules" in gauges, gauges["throttled/heat"]) == (False, 100)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("package", "nvidia-ml-py is not installed"), ("driver", "did not start"), ("slice", "slice")],
)
def test_without_nvml_there_is_a_note_and_the_hosts_cpu(monkeypatch, trouble, reason):
    driver = Driver().install(monkeypatch)
    if trouble == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    if trouble == "driver":
        driver.errors["InitWithFlags"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    gauges, (note,), lines = watch(device_of("cuda", "other" if trouble == "slice" else UUID))
    assert reason in note
    assert (list(gauges), lines, driver.users) == (["utilisation/host_cpu"], [], 0)


@pytest.mark.parametrize("kind", ["xpu", "npu", "cuda"])
def test_other_devices_give_what_torch_offers(monkeypatch, kind):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    device = device_of(kind, utilization=lambda index: 40 + index, power_draw=lambda _: 300)
    gauges, notes, (line,) = watch(device)
    assert (gauges["utilisation/device"], gauges["power_watts"], notes) == (41, 300, [])
    assert not line["counts_kernel_time"]


checks = Checks(__file__)


@checks.add
def utilisation_narrows_the_bounds_and_prices_launches(sim):
    from tests.device.test_simulated import causes, launch_bound, leading, record, true_idle_share

    readers = set()

    def utilisation():
        readers.add(threading.current_thread())
        now_s = sim.clock()
        return round(100 * sim.busy_s(now_s - 0.5, now_s) / 0.5)

    @on_a_quiet_try
    def once(tmp_path):
        job = launch_bound(sim)
        job.steps = 170
        with pytest.MonkeyPatch.context() as patch:
            Driver(UtilizationRates=utilisation).install(patch)
            patch.setattr(sensors, "open_sensors", lambda _: sensors.open_nvml(UUID))
            report = record(sim, job, "accelerate", tmp_path)
        assert threading.current_thread() not in readers
        page = render_page(report, StepTimes(read_run(tmp_path))).decode()
        assert all(words in page for words in ("The device", "Device power", "host cpu"))
        bounds, idle = report["device"]["idle_share"], true_idle_share(sim, job)
        with measured_times():
            assert bounds["low"] <= idle <= bounds["high"] <= bounds["low"] + 0.11, (bounds, idle)
            assert causes(report) == ["host_bound", "small_batch"]
            assert leading(report)["speedup"] > 2

    with tempfile.TemporaryDirectory() as folder:
        once(tmp_path=Path(folder))


test_on_the_device = checks.as_test()

if __name__ == "__main__":
    checks.main()
