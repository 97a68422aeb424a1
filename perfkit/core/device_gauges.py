"""The gauges of an accelerator."""

from perfkit.core.gauge import MEMORY_PREFIX, Gauge

UTILISATION = Gauge("utilisation/device", "Utilisation", "%")
#: Of the cores that the rank may run on, by any process.
HOST_CPU = Gauge("utilisation/host_cpu", "Utilisation", "%")
CLOCK = Gauge("clock_mhz/cores", "Device clocks", "MHz")
MEMORY_CLOCK = Gauge("clock_mhz/memory", "Device clocks", "MHz")
POWER = Gauge("power_watts", "Device power", "W")
#: Since the run began.
ENERGY = Gauge("energy_joules", "Device energy", "J")
#: By every process.
MEMORY_USED = Gauge(MEMORY_PREFIX + "device_used", "Memory", "bytes")
THROTTLED = {
    reason: Gauge(f"throttled/{reason}", "Time throttled", "%")
    for reason in ("power_cap", "heat", "hardware")
}
#: How often the allocator has freed its cache to try again, since the process began.
ALLOCATOR_RETRIES = Gauge("allocator_retries", "Allocator retries")

FROM_SENSORS = (
    *(UTILISATION, HOST_CPU, CLOCK, MEMORY_CLOCK, POWER, ENERGY, MEMORY_USED),
    *THROTTLED.values(),
)
