"""Which optional parts a run gets. Those that a setting asks for are imported only then."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module

from perfkit.job import Job
from perfkit.recording.part import Host, Part
from perfkit.settings import Settings
from perfkit.tracing.tracer import Tracer

Maker = Callable[[Host], Sequence[Part]]


def optional_parts(settings: Settings, job: Job) -> Iterator[tuple[str, Maker]]:
    """Yield what to call each in a warning, should making it fail, and what makes it."""
    yield Tracer.name, lambda host: [Tracer(host)]  # Always, since one may be asked for later.
    if settings.bandwidth:
        yield "bandwidth probes", _maker("transfer.part", "BandwidthProbes")
    if settings.modules:
        yield "module timers", _maker("recording.modules", "ModuleTimers")
    if settings.upload:
        yield "the upload", _maker("output.upload", "Upload")
    yield "publishing", job.parts


def _maker(module: str, name: str) -> Maker:
    return lambda host: [getattr(import_module(f"perfkit.{module}"), name)(host)]
