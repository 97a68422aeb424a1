"""The `bandwidth` setting: the probes, once, before training."""

from __future__ import annotations

from perfkit.recording.part import Host, Part
from perfkit.transfer.bandwidth import measure_bandwidth


class BandwidthProbes(Part):
    """Calls collectives, so every rank must have this part, or none."""

    name = "bandwidth probes"

    def __init__(self, host: Host) -> None:
        self._host = host

    def prepare(self) -> None:
        self._host.write("bandwidth", **measure_bandwidth(device=self._host.device.torch_device))
