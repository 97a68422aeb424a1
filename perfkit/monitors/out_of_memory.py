"""An allocation that fails and ends the run: where, and what held the memory."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch

from perfkit.core import cgroup, locations, memory_errors
from perfkit.core.context import RunContext
from perfkit.core.monitor import Monitor
from perfkit.devices.memory import free_bytes
from perfkit.monitors import tracebacks
from perfkit.monitors.host_memory import HostMemoryReader
from perfkit.recording import batches
from perfkit.recording.timeline import IN_VALIDATION, OTHER
from perfkit.runs.out_of_memory_line import OutOfMemoryLine

# Memory is read between steps that lie ever further apart, by this share of the steps so far.
_SHARE_APART = 0.5


class OutOfMemory(Monitor):
    """A leak may fill the memory in a few steps, before the gauges have a sample of it."""

    name = "the account of a lack of memory"

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._reader = HostMemoryReader()
        self._optimizers = [weakref.ref(each) for each in context.job.optimizers if each]
        frames = () if context.job.user_owns_loop else locations.frames(sys._getframe())
        self._callers = locations.users_among(frames)
        self._between_steps: dict[str, list[tuple[int, int]]] = {"host": [], "device": []}
        self._first_step = self._due_step = context.step

    def begin(self, step: int) -> None:
        self.between_steps(step)

    def between_steps(self, step: int) -> int:
        if step >= self._due_step:
            self._due_step = step + 1 + int(_SHARE_APART * (step - self._first_step))
            for place, readings in self._between_steps.items():
                if (size_bytes := self._in_use_bytes(place)) is not None:
                    readings.append((step, size_bytes))
        return self._due_step

    def _in_use_bytes(self, place: str) -> int | None:
        if place == "host":
            return self._reader.read().size_bytes
        device = self._context.device
        return None if device.is_capturing() else device.memory_bytes().get("device_allocated")

    def on_error(self, error: BaseException) -> None:
        if (cause := memory_errors.first_in_chain(error)) is None:
            return
        on_host = memory_errors.place_of(cause) == "host"
        place, said = "host" if on_host else "device", memory_errors.sizes_in(cause)
        said = self._readings(on_host) | said
        phase = self._phase(cause)
        shape, usual_shape = self._shapes(cause, phase)
        parameters = [each for model in self._context.models for each in model.parameters()]
        line = OutOfMemoryLine(
            kind="out_of_memory",
            place="host" if on_host else "device",
            step=self._context.step,
            phase=phase,
            where=tracebacks.line_of(cause, self._callers),
            asked_bytes=said.get("asked"),
            shape=list(shape) or None,
            usual_shape=list(usual_shape) or None,
            in_use_bytes=said.get("allocated"),
            free_bytes=said.get("free"),
            unused_bytes=said.get("unused"),
            parameter_bytes=_bytes_of(parameters, on_host),
            gradient_bytes=_bytes_of((each.grad for each in parameters if each.is_leaf), on_host),
            optimizer_bytes=_bytes_of(self._optimizer_state(), on_host),
            between_steps=self._between_steps[place],
        )
        self._context.write(line)

    def _readings(self, on_host: bool) -> dict[str, int]:
        """The traceback still holds nearly all that the step had made."""
        if on_host:
            return {"allocated": self._reader.read().size_bytes, "free": _free_host_bytes()}
        device = self._context.device
        sizes = device.memory_bytes()
        allocated, reserved = sizes.get("device_allocated"), sizes.get("device_reserved")
        unused = None if allocated is None or reserved is None else max(reserved - allocated, 0)
        found = {"allocated": allocated, "unused": unused, "free": free_bytes(device)}
        return {name: size for name, size in found.items() if size is not None}

    def _phase(self, error: BaseException) -> str:
        """Only the ledger knows that a loop of the user's was validating."""
        ledger, phase = self._context.recorder.ledger, tracebacks.phase_of(error)
        last = next((label for label in reversed(ledger.timeline.labels) if label != OTHER), OTHER)
        return "validation" if last & IN_VALIDATION and phase in ("forward", "data") else phase

    def _shapes(self, error: BaseException, phase: str) -> tuple[batches.Shape, batches.Shape]:
        recorder = self._context.recorder
        timeline, workload = recorder.ledger.timeline, recorder.workload
        before = [shape for step, _, shape in workload.shapes if step < timeline.step]
        steps = timeline.step - self._first_step
        usual = workload.first_shape if steps else None
        since = workload.shapes[0][0] if workload.shapes else timeline.step
        if before and 2 * len(before) >= timeline.step - since:
            usual = sorted(before, key=math.prod)[len(before) // 2]
        if phase in ("data", "checkpoint", "callbacks"):
            return (), usual or ()
        if variables := self._context.job.batch_variables:
            return batches.first_shape(tracebacks.batch_in(error, variables)), usual or ()
        if not (timeline.batches or phase == "validation"):
            return (), usual or ()
        step, number, shape = workload.shapes[-1] if workload.shapes else (None, 0, ())
        is_last = step == timeline.step and (number == timeline.batches or phase == "validation")
        return shape if is_last else workload.first_shape or (), usual or ()

    def _optimizer_state(self) -> Iterator[Any]:
        for optimizer in filter(None, (reference() for reference in self._optimizers)):
            for state in getattr(optimizer, "state", {}).values():
                yield from state.values() if isinstance(state, dict) else ()


def _bytes_of(tensors: Iterable[Any], on_host: bool) -> int:
    """Of a sharded tensor, this rank's part."""
    unique = {id(each): each for each in tensors if isinstance(each, torch.Tensor)}
    local = (getattr(each, "_local_tensor", each) for each in unique.values())
    here = (each for each in local if each.is_cpu == on_host and not each.is_meta)
    return sum(batches.count_bytes(each) for each in here if not torch.nn.parameter.is_lazy(each))


def _free_host_bytes() -> int:
    """Under the nearest of the machine's, the cgroup's and the process's own limits."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if group := cgroup.memory():
        free.append(group.limit_bytes - group.used_bytes)
    if sys.platform == "linux":
        memory = process.memory_info()
        for limit, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (most := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
                free.append(most - used)
    return max(min(free), 0)
