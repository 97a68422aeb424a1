"""The accelerator's utilisation, clocks, power and throttling, with the host's CPU use."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean

import psutil

from perfkit.core import device_gauges as gauges
from perfkit.core.context import RunContext
from perfkit.core.cores import usable_cores
from perfkit.core.gauge import Gauge
from perfkit.core.monitor import Monitor
from perfkit.devices import sensors
from perfkit.runs.lines import SensorsLine

_GAUGES = {
    "utilisation": gauges.UTILISATION,
    "memory_bytes": gauges.MEMORY_USED,
    "clock_mhz": gauges.CLOCK,
    "memory_clock_mhz": gauges.MEMORY_CLOCK,
    "power_watts": gauges.POWER,
}
_READ_ONCE = ("max_clock_mhz", "power_limit_watts", "usual_power_limit_watts")
# A call that has been refused this often in a row is not made again.
_MOST_REFUSALS = 3


class DeviceSensors(Monitor):
    name = "the device's sensors"
    gauges = gauges.FROM_SENSORS
    # Some of NVML's calls hold a lock of the driver's.
    period_s = 1.0

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return context.device.has_streams

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._sensors: sensors.Sensors | None = None
        self._cores = usable_cores()
        self._refusals: dict[str, int] = defaultdict(int)
        self._first_joules: float | None = None
        self._unsampled: dict[Gauge, list[float]] = {}

    def tick(self) -> None:
        is_first = self._sensors is None
        self._sensors = self._sensors or self._open()
        percents = psutil.cpu_percent(percpu=True)  # Since this thread's last call.
        joules = self._read("energy_joules")
        if joules is not None:
            self._first_joules = joules if self._first_joules is None else self._first_joules
            self._context.set_gauge(gauges.ENERGY, round(joules - self._first_joules))
        if is_first:  # The readings would be of the time before the run.
            return
        readings = {gauge: self._read(name) for name, gauge in _GAUGES.items()}
        ours = [percents[core] for core in self._cores if core < len(percents)]
        readings[gauges.HOST_CPU] = fmean(ours) if ours else None
        if (reasons := self._read("throttle_reasons")) is not None:
            for reason, bits in sensors.THROTTLE_REASONS.items():
                readings[gauges.THROTTLED[reason]] = 100 * bool(int(reasons) & bits)
        unsampled = self._unsampled
        for gauge, value in readings.items():
            if value is not None:
                unsampled.setdefault(gauge, []).append(value)

    def sample(self) -> None:
        """A gauge is sampled once a step at the most, so it gets the mean since the last time."""
        unsampled, self._unsampled = self._unsampled, {}
        for gauge, values in list(unsampled.items()):
            if values:
                self._context.set_gauge(gauge, round(fmean(values)))

    def _open(self) -> sensors.Sensors:
        try:
            self._sensors = opened = sensors.open_sensors(self._context.device)
        except sensors.NoSensors as error:
            self._context.note(f"The device's utilisation, clocks and power are unknown: {error}.")
            return sensors.Sensors({})
        max_clock_mhz, power_limit_watts, usual_power_limit_watts = map(self._read, _READ_ONCE)
        self._context.write(
            SensorsLine(
                kind="sensors",
                counts_kernel_time=opened.counts_kernel_time,
                max_clock_mhz=max_clock_mhz,
                power_limit_watts=power_limit_watts,
                usual_power_limit_watts=usual_power_limit_watts,
            )
        )
        return opened

    def _read(self, name: str) -> float | None:
        reader = self._sensors.readers.get(name) if self._sensors else None
        if reader is None or self._refusals[name] >= _MOST_REFUSALS:
            return None
        try:
            value = float(reader())
        except Exception as error:  # noqa: BLE001, as each driver has exception classes of its own.
            self._refusals[name] += 1
            if self._refusals[name] == _MOST_REFUSALS:
                what = name.removesuffix("_mhz").removesuffix("_watts").removesuffix("_joules")
                what = what.removesuffix("_bytes").replace("_", " ")
                self._context.note(f"The device does not give its {what}: {error}.")
                if name in _GAUGES:
                    self._context.set_gauge(_GAUGES[name], float("nan"))
            return None
        self._refusals[name] = 0
        return value

    def close(self) -> None:
        if self._sensors:
            self._sensors.close()
