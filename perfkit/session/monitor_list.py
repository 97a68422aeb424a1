"""Every monitor. They are made, called and closed in this order."""

from __future__ import annotations

from perfkit.core.monitor import Monitor
from perfkit.monitors.bandwidth import BandwidthProbes
from perfkit.monitors.collectives.monitor import Collectives
from perfkit.monitors.deepspeed import DeepSpeedUpdate
from perfkit.monitors.device_sensors import DeviceSensors
from perfkit.monitors.discarded_gradients import DiscardedGradientWatch
from perfkit.monitors.fetches import FetchClock
from perfkit.monitors.frozen_models import FrozenModels
from perfkit.monitors.generation import Generation
from perfkit.monitors.gradients import GradientWatch
from perfkit.monitors.host_peak import HostPeak
from perfkit.monitors.inspection import Inspection
from perfkit.monitors.leaks import Leaks
from perfkit.monitors.load import LoadMonitor
from perfkit.monitors.lost_peer import LostPeer
from perfkit.monitors.memory import DeviceMemoryMonitor, HostMemoryMonitor
from perfkit.monitors.memory_limit import MemoryLimit
from perfkit.monitors.modules import ModuleTimers
from perfkit.monitors.out_of_memory import OutOfMemory
from perfkit.monitors.pauses import Pauses
from perfkit.monitors.setup import SetupMonitor
from perfkit.monitors.syncs.monitor import HiddenSyncs
from perfkit.monitors.unused_gradients import UnusedGradientWatch
from perfkit.monitors.watchdog import Watchdog
from perfkit.monitors.workers.monitor import Workers
from perfkit.publish.publisher import Publisher
from perfkit.publish.upload import Upload
from perfkit.tracing.tracer import Tracer

#: These close before the record ends, so they can write to it until then.
MONITORS: tuple[type[Monitor], ...] = (
    Pauses,
    Watchdog,
    Collectives,  # Its waits in backward are booked before the one that ends it.
    GradientWatch,
    DeepSpeedUpdate,
    Generation,
    FrozenModels,
    UnusedGradientWatch,
    DiscardedGradientWatch,
    SetupMonitor,
    HostMemoryMonitor,
    DeviceMemoryMonitor,
    Leaks,  # It reads the gauges of those two.
    DeviceSensors,
    HostPeak,
    LoadMonitor,
    Workers,
    FetchClock,
    Tracer,
    Inspection,
    HiddenSyncs,
    BandwidthProbes,
    ModuleTimers,
    MemoryLimit,
    OutOfMemory,
    LostPeer,
)
#: These pass results on, so they close after the record has ended and the report is made.
PUBLISHERS: tuple[type[Monitor], ...] = (Upload, Publisher)
