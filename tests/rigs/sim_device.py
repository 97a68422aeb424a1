"""The simulated device's time: streams, events and `torch.npu`. See sim_npu.py for the manual."""

import contextlib
import functools
import inspect
import math
import os
import threading
import time
import types
import weakref
from collections import Counter, deque

import torch

TOTAL_MEMORY_BYTES = 32 * 2**30
NAME = "Simulated NPU"
# A wait sleeps in slices, so that fail() from another thread ends even an endless one.
_SLICE_S = 0.05
_RIG_FILES = os.path.join(os.path.dirname(__file__), "sim_")
NATIVE_FILE = "<string of the simulated device>"


class Simulator:
    def __init__(self):
        self.streams = weakref.WeakSet()
        self.thread = threading.local()
        self.index = 0
        self.device_count = 1
        self.allocated_bytes = self.peak_bytes = 0
        self.syncs = []
        self.calls = Counter()
        self.reset()

    def reset(self):
        self.clock, self.sleep = time.perf_counter, time.sleep
        self.op_s = self.launch_s = 0.0
        self.queue_depth = 1024
        self.pageable_copies_wait = False
        self.allocator_retries = 0
        #: When each kernel starts and ends.
        self.kernels = deque(maxlen=200_000)
        self.memory_bytes = TOTAL_MEMORY_BYTES
        self.link_bytes_per_s = self.copy_bytes_per_s = self.collective_bytes_per_s = math.inf
        self.backward_on_thread = self.capturing = self.failed = False
        self.fails_once_in = None
        self.syncs.clear()
        self.calls.clear()
        for stream in self.streams:
            stream.busy_until = -math.inf
            stream.queued.clear()

    @functools.cached_property
    def default_stream(self):
        return Stream()

    @property
    def stream(self):
        return getattr(self.thread, "stream", None) or self.default_stream

    def kernel(self, seconds, stream=None):
        stream = stream or self.stream
        if self.launch_s:
            launched_at = self.clock() + self.launch_s
            while self.clock() < launched_at:
                pass
        if seconds <= 0:
            return
        if len(stream.queued) >= self.queue_depth:
            self._sleep_until(stream.queued[-self.queue_depth])
        start = stream.ends_at()
        stream.busy_until = start + seconds
        stream.queued.append(stream.busy_until)
        self.kernels.append((start, stream.busy_until))

    def busy_s(self, start, end):
        """Between two moments of `clock`, for kernels on one stream."""
        return sum(max(min(b, end) - max(a, start), 0) for a, b in list(self.kernels))

    def _sleep_until(self, moment):
        while not self.failed and (left_s := moment - self.clock()) > 0:
            self.sleep(min(left_s, _SLICE_S))

    def collective(self, seconds, stream=None):
        self.calls["collective"] += 1
        self.kernel(seconds, stream)

    def fail(self):
        self.failed = True

    def check(self, call):
        """Count a call that a faulty or capturing device refuses."""
        self.calls[call] += 1
        if call == self.fails_once_in:
            self.fails_once_in = None
            raise RuntimeError("The Inner error is reported as above. [ERROR] ERR00100 PTA")
        if self.failed:
            raise RuntimeError(f"NPU error in {call}: the simulated device has failed")
        if self.capturing:
            raise RuntimeError(f"NPU error: {call} is not permitted while a stream is capturing")

    def block_until(self, moment):
        """A host sync."""
        files, frame = [], inspect.currentframe()
        while frame := frame.f_back:
            if not frame.f_code.co_filename.startswith((_RIG_FILES, NATIVE_FILE)):
                files.append(frame.f_code.co_filename)
        self.syncs.append(files[::-1])
        self._sleep_until(moment)
        self.check("synchronize")


sim = Simulator()


class Stream:
    def __init__(self, device=None, priority=0):
        sim.calls["stream_create"] += 1
        self.busy_until = -math.inf
        #: When each of the latest kernels ends.
        self.queued = deque(maxlen=4096)
        sim.streams.add(self)

    @property
    def device(self):
        return torch.device("npu", sim.index)

    def ends_at(self):
        return max(self.busy_until, sim.clock())

    def query(self):
        sim.check("stream_query")
        return self.busy_until <= sim.clock()

    def synchronize(self):
        sim.block_until(self.busy_until)

    def wait_event(self, event):
        sim.calls["wait_event"] += 1
        self.busy_until = max(self.busy_until, event.completes_at)

    def wait_stream(self, stream):
        sim.calls["wait_stream"] += 1
        self.busy_until = max(self.busy_until, stream.busy_until)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        sim.calls["event_create"] += 1
        self.enable_timing = enable_timing
        self.completes_at = -math.inf

    def record(self, stream=None):
        sim.check("record")
        self.completes_at = (stream or sim.stream).ends_at()

    def query(self):
        sim.check("query")
        return self.completes_at <= sim.clock()

    def wait(self, stream=None):
        sim.calls["event_wait"] += 1
        (stream or sim.stream).wait_event(self)

    def synchronize(self):
        sim.block_until(self.completes_at)

    def elapsed_time(self, end_event):
        sim.check("elapsed_time")
        for event in (self, end_event):
            if not event.enable_timing:
                raise RuntimeError("Both events must be created with enable_timing=True")
            if event.completes_at == -math.inf:
                raise RuntimeError("Both events must be recorded before calculating elapsed time")
            if event.completes_at > sim.clock():
                raise RuntimeError("Both events must be completed before calculating elapsed time")
        return (end_event.completes_at - self.completes_at) * 1e3


def current_stream(device=None):
    sim.calls["current_stream"] += 1
    return sim.stream


def set_stream(stream):
    sim.thread.stream = stream


@contextlib.contextmanager
def stream(stream):
    before = sim.stream
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device=None):
    sim.block_until(max((each.busy_until for each in sim.streams), default=-math.inf))


def set_device(device):
    sim.index = device if isinstance(device, int) else torch.device(device).index or 0


def memory_stats(device=None):
    sim.calls["memory_stats"] += 1
    return {
        "allocated_bytes.all.current": sim.allocated_bytes,
        "allocated_bytes.all.peak": sim.peak_bytes,
        "reserved_bytes.all.current": sim.peak_bytes,
        "num_alloc_retries": sim.allocator_retries,
    }


def reset_peak_memory_stats(device=None):
    sim.peak_bytes = sim.allocated_bytes


def mem_get_info(device=None):
    return sim.memory_bytes - sim.allocated_bytes, sim.memory_bytes


def get_device_properties(device=None):
    return types.SimpleNamespace(name=NAME, total_memory=sim.memory_bytes)


def device_module():
    """What torch_npu registers as `torch.npu`."""
    module = types.ModuleType("torch.npu")
    vars(module).update(
        Event=Event,
        Stream=Stream,
        current_stream=current_stream,
        default_stream=lambda device=None: sim.default_stream,
        set_stream=set_stream,
        stream=stream,
        synchronize=synchronize,
        is_current_stream_capturing=lambda: sim.capturing,
        is_available=lambda: sim.device_count > 0,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: sim.device_count,
        current_device=lambda: sim.index,
        set_device=set_device,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: NAME,
        get_device_properties=get_device_properties,
        memory_stats=memory_stats,
        memory_allocated=lambda device=None: sim.allocated_bytes,
        max_memory_allocated=lambda device=None: sim.peak_bytes,
        memory_reserved=lambda device=None: sim.peak_bytes,
        reset_peak_memory_stats=reset_peak_memory_stats,
        mem_get_info=mem_get_info,
        empty_cache=lambda: None,
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        set_rng_state_all=lambda states: torch.set_rng_state(states[0]),
        is_bf16_supported=lambda: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        amp=types.SimpleNamespace(GradScaler=functools.partial(torch.amp.GradScaler, "npu")),
    )
    module.random = module
    return module
