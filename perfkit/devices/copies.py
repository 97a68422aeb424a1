"""Copies between host and device on side streams, and the ordering that makes them safe."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from perfkit.devices.device import Device, Event, Stream


class Task:
    """A copy that may still be running. This base class is one that has ended."""

    def is_completed(self) -> bool:
        """Whether the copy has ended. Never blocks."""
        return True

    def wait(self) -> None:
        """Make the current stream wait for the copy. The host carries on."""

    def synchronize(self) -> None:
        """Make the host wait for the copy."""


@dataclass
class _Copy:
    """A copy in flight. It holds the buffers that nothing else keeps from being reused."""

    done: Event
    host: torch.Tensor
    host_addresses: range
    device_addresses: range
    destination: torch.Tensor | None = None


class _Lane:
    """One direction of the link: a stream, and its copies in flight, oldest first."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.copies: deque[_Copy] = deque()

    def last_touching(self, host: range, device: range = range(0)) -> _Copy | None:
        for copy in reversed(self.copies):
            if _overlap(copy.host_addresses, host) or _overlap(copy.device_addresses, device):
                return copy
        return None


class Link:
    """A device's two side streams, one for each direction so that they overlap.

    Get it from `link_to`: copies are ordered against each other only within one link.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._out = _Lane(device.module.Stream(device.torch_device))
        self._in = _Lane(device.module.Stream(device.torch_device))
        # Saved-tensor hooks offload on the training thread and reload on autograd's.
        self._lock = threading.RLock()

    def to_host(
        self, dst: torch.Tensor, src: torch.Tensor, select: Callable[[torch.Tensor], torch.Tensor]
    ) -> Task:
        """Start copying `select(src)` into `dst`. `select` runs on the side stream."""
        with self._lock:
            copy = self._start(self._out, self._in, dst, src, lambda: (dst, select(src)))
        # The allocator then frees the source when the copy ends, with no further call of ours.
        src.record_stream(self._out.stream)
        return _StreamTask(self, copy.done)

    def to_device(self, dst: torch.Tensor, src: torch.Tensor) -> Task:
        """Start copying `src` into `dst`, which was just allocated on the current stream."""
        with self._lock:
            copy = self._start(self._in, self._out, src, dst, lambda: (dst, src))
            # Held rather than given to `record_stream`: a host that runs ahead of the device could
            # reuse no such block, and streaming a model would take the memory of all of it.
            copy.destination = dst
        return _ReloadTask(self, copy, dst)

    def settle(self, host: torch.Tensor) -> None:
        """Block until no copy in flight touches `host`, so that the host may."""
        with self._lock:
            last = [lane.last_touching(_addresses(host)) for lane in (self._out, self._in)]
        for copy in filter(None, last):
            copy.done.synchronize()

    def forget_ended(self) -> None:
        with self._lock:
            for lane in (self._out, self._in):
                while lane.copies and lane.copies[0].done.query():
                    lane.copies.popleft()

    def _start(
        self,
        lane: _Lane,
        opposite: _Lane,
        host: torch.Tensor,
        on_device: torch.Tensor,
        operands: Callable[[], tuple[torch.Tensor, torch.Tensor]],
    ) -> _Copy:
        self.forget_ended()
        copy = _Copy(
            self.device.new_event(timing=False), host, _addresses(host), _addresses(on_device)
        )
        # Outbound, this waits for the producer; inbound, for the block's previous owner.
        lane.stream.wait_stream(self.device.current_stream())
        if earlier := opposite.last_touching(copy.host_addresses, copy.device_addresses):
            lane.stream.wait_event(earlier.done)
        with self.device.module.stream(lane.stream):
            dst, src = operands()
            dst.copy_(src, non_blocking=True)
        copy.done.record(lane.stream)
        lane.copies.append(copy)
        return copy


class _StreamTask(Task):
    def __init__(self, link: Link, done: Event) -> None:
        self._link = link
        self._done = done

    def is_completed(self) -> bool:
        completed = self._done.query()
        if completed:
            self._link.forget_ended()
        return completed

    def wait(self) -> None:
        self._link.device.current_stream().wait_event(self._done)

    def synchronize(self) -> None:
        self._done.synchronize()
        self._link.forget_ended()


class _ReloadTask(_StreamTask):
    def __init__(self, link: Link, copy: _Copy, destination: torch.Tensor) -> None:
        super().__init__(link, copy.done)
        # Weak, so that a task that is kept keeps no memory.
        self._copy = weakref.ref(copy)
        self._storage = weakref.ref(destination.untyped_storage())
        self._allocated_on = link.device.current_stream()

    def wait(self) -> None:
        super().wait()
        stream = self._link.device.current_stream()
        if stream == self._allocated_on:
            if copy := self._copy():
                copy.destination = None  # Whatever reuses the block now comes after the copy.
        elif (storage := self._storage()) is not None:
            alias = torch.empty(0, dtype=torch.uint8, device=self._link.device.torch_device)
            alias.set_(storage).record_stream(stream)


_links: dict[tuple[Any, torch.device], Link] = {}


def link_to(device: Device) -> Link:
    """The one link of a device with streams. It lives on, since copies outlive their callers."""
    key = (device.module, device.torch_device)
    return _links.get(key) or _links.setdefault(key, Link(device))


def _addresses(tensor: torch.Tensor) -> range:
    """From a non-empty tensor's first byte to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
