"""A fake accelerator that finds accesses which no wait puts in order.

Inside `with RaceChecker() as checker`, `checker.device` is a device with streams. Its tensors are
CPU tensors in disguise, and every operation takes effect at once, so values always look right.
What is checked is order: the host and each stream keep a vector clock, and an access that is not
known to come after an earlier, conflicting one is added to `checker.races`.

The model is CUDA's:
- A non-blocking copy between the device and dense, pinned host memory runs on the current stream.
  With other host memory, the host itself touches it, at once.
- Freeing device memory is a write on the stream that allocated it (the next owner's), except for
  streams named to `record_stream`. Freeing host memory is a write by the host.
- Work never ends by itself: only a host wait, or `checker.drain()`, completes an event.
"""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_KIND = "xpu"  # Any kind with streams would do; nothing else in a CPU build looks at this one.
_TOUCH_DATA = {"clone", "add_", "fill_", "zero_", "tolist", "item"}
_MAY_COPY = {"contiguous", "reshape", "resolve_conj", "resolve_neg"}


class Timeline:
    """The host, or a stream."""

    def __init__(self, checker, name):
        self.checker, self.name, self.clock = checker, name, {}

    def join(self, clock):
        for timeline, time in clock.items():
            self.clock[timeline] = max(self.clock.get(timeline, 0), time)

    def tick(self):
        self.join(self.checker.host.clock)  # Work is queued by the host, so it comes after it.
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def wait_event(self, event):
        self.join(event.clock)

    def wait_stream(self, stream):
        self.join(stream.clock)


class Event:
    def __init__(self, checker):
        self.checker, self.clock = checker, {}

    def record(self, stream=None):
        self.clock = dict((stream or self.checker.current).clock)

    def query(self):
        known = self.checker.host.clock
        return all(known.get(timeline, 0) >= time for timeline, time in self.clock.items())

    def synchronize(self):
        self.checker.host_waits += 1
        self.checker.host.join(self.clock)


@dataclass
class Block:
    owner: Timeline
    pinned: bool = False
    recorded: set = field(default_factory=set)
    accesses: list = field(default_factory=list)


class RaceChecker(TorchFunctionMode):
    """Both the stand-in for the device's module and the mode that watches tensors."""

    def __init__(self):
        super().__init__()
        self.device = torch.device(_KIND, 0)
        self.races = []
        self.host_waits = 0
        self.host = Timeline(self, "host")
        self._streams = []
        self.current = self.Stream()
        self._blocks = {}
        self._patches = ExitStack()

    def __enter__(self):
        def record_stream(tensor, stream):
            self._block(tensor).recorded.add(stream)

        # The real method refuses a stream of ours before the mode sees the call.
        self._patches.enter_context(mock.patch.object(torch.Tensor, "record_stream", record_stream))
        self._patches.enter_context(mock.patch.object(torch, _KIND, self))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def drain(self):
        """Let all queued work end."""
        for stream in self._streams:
            self.host.join(stream.clock)

    def is_available(self):
        return True

    def current_device(self):
        return 0

    def current_stream(self, device=None):
        return self.current

    def Event(self, enable_timing=False):
        return Event(self)

    def Stream(self, device=None):
        self._streams.append(Timeline(self, f"stream {len(self._streams)}"))
        return self._streams[-1]

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if func is torch.empty:
            return self._empty(*args, **kwargs)
        if func == torch.Tensor.device.__get__ and self._on_device(args[0]):
            return self.device
        if name == "is_pinned":
            return self._block(args[0]).pinned
        if name == "copy_":
            self._copy(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in _TOUCH_DATA or (name in _MAY_COPY and result.data_ptr() != args[0].data_ptr()):
            self._compute(name, args[0], result)
        return result

    def _empty(self, *args, device=None, pin_memory=False, **kwargs):
        tensor = torch.empty(*args, **kwargs)
        on_device = device is not None and torch.device(device).type == _KIND
        block = self._block(tensor, self.current if on_device else self.host)
        block.pinned = pin_memory
        if on_device:  # The block's previous owner may still be at work on this stream.
            self._access(tensor, self.current, write=True)
        return tensor

    def _compute(self, name, tensor, result):
        timeline = self.current if self._on_device(tensor) else self.host
        self._access(tensor, timeline, write=name.endswith("_"))
        if isinstance(result, torch.Tensor):
            self._block(result, timeline)
            self._access(result, timeline, write=True)
        else:
            self.host.join(timeline.clock)

    def _copy(self, dst, src, non_blocking=False):
        if not dst.numel():
            return
        for tensor, other, write in ((src, dst, False), (dst, src, True)):
            if self._on_device(tensor):
                self._access(tensor, self.current, write)
            elif not self._on_device(other):
                self._access(tensor, self.host, write)
            elif non_blocking and self._is_direct(tensor, other):
                self._access(tensor, self.current, write)
            else:
                if write:
                    self.host_waits += 1
                    self.host.join(self.current.clock)
                self._access(tensor, self.host, write)

    def _is_direct(self, host, other):
        same_bits = (host.is_conj(), host.is_neg()) == (other.is_conj(), other.is_neg())
        dense = len(_bytes_of(host)) == host.numel() * host.element_size()
        return self._block(host).pinned and dense and same_bits

    def _on_device(self, tensor):
        return self._block(tensor).owner is not self.host

    def _block(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if id(storage) not in self._blocks:
            self._blocks[id(storage)] = Block(owner or self.host)
            weakref.finalize(storage, self._free, id(storage))
        return self._blocks[id(storage)]

    def _access(self, tensor, timeline, write):
        if not tensor.numel():
            return
        block, span, time = self._block(tensor), _bytes_of(tensor), timeline.tick()
        for other, other_time, other_span, other_wrote in block.accesses:
            overlap = max(span.start, other_span.start) < min(span.stop, other_span.stop)
            if overlap and (write or other_wrote):
                self._require("write" if write else "read", timeline, other, other_time)
        block.accesses.append((timeline, time, span, write))

    def _free(self, key):
        block = self._blocks.pop(key)
        block.owner.join(self.host.clock)
        for other, time, _, _ in block.accesses:
            if other not in block.recorded:
                self._require("free", block.owner, other, time)

    def _require(self, action, timeline, other, time):
        if timeline.clock.get(other, 0) < time:
            self.races.append(f"a {action} on {timeline.name} races with {other.name}")


def _bytes_of(tensor):
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first, size = tensor.storage_offset(), tensor.element_size()
    return range(first * size, (first + last + 1) * size)
