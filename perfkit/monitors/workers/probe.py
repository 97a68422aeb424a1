"""What runs inside a loader worker. A spawned one imports this, so it must stay light."""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from multiprocessing.queues import Queue
from operator import attrgetter
from typing import Any, NamedTuple

from perfkit.core import address_space, locations, thread_clocks
from perfkit.core.locations import Frame, Position, fetches_batches
from perfkit.core.patches import Patches
from perfkit.core.phases import WORKER_PARTS
from perfkit.monitors import switch_interval
from perfkit.monitors.call_tree import FrameNames
from perfkit.monitors.workers.batch_clock import Batch, BatchClock

# A sample costs the worker about 0.3 ms. They thin out with the run's age and the number of
# workers, so that any run rests on about as many.
_SHORTEST_PERIOD_S, _SHARE_OF_AGE, _LONGEST_PERIOD_S = 0.09, 0.02, 0.5
_WORKERS_AT_FULL_RATE = 4
# Uneven, so that samples do not keep landing on the same part of a batch.
_JITTER = 0.5
# A worker may be killed at any moment, and a persistent one always is.
_SEND_EVERY_S = 0.7
# With these, a message always fits the socket.
_MOST_SAMPLES, _DEEPEST = 50, 60
_STOP_WITHIN_S = 0.1
# Their places among the arguments of torch's worker loop, and of torchdata's.
_INDEX_QUEUE, _NUM_WORKERS = 2, 11
_FETCHER_FILE = os.path.join("_utils", "fetch.py")
_FEEDER = "QueueFeederThread"
_READING, _COLLATING, _HANDING_OVER = WORKER_PARTS


class Sample(NamedTuple):
    #: Outermost first.
    stack: tuple[Frame, ...]
    part: str
    stands_for_s: float
    #: The length of the batch that it was taken in, or 0 for the first.
    batch_s: float


class Totals(NamedTuple):
    """Since the worker began, so that a lost message loses none of it."""

    batches: int = 0
    #: In those batches: the wall time, the CPU time of the process and of the worker's own thread,
    #: and that thread's wait for a core.
    busy_s: float = 0.0
    cpu_s: float = 0.0
    own_cpu_s: float = 0.0
    queued_s: float = 0.0
    #: The CPU time of the thread that pickles batches and moves them to shared memory.
    handing_over_s: float = 0.0
    alive_s: float = 0.0


class Message(NamedTuple):
    pid: int
    totals: Totals
    #: The lengths of those since the last message.
    batches_s: list[float]
    samples: list[Sample]
    #: Why the probe has turned itself off.
    fault: str | None = None


@fetches_batches
def run_worker(
    loop: Callable[..., None], sender: socket.socket, began_s: float, *args: Any, **kwargs: Any
) -> None:
    """Run `loop` as it would run without us, whatever goes wrong here."""
    probe = None
    try:
        probe = Probe(sender, began_s, int(args[_NUM_WORKERS]))
        probe.start()
        queue = _TimedQueue(args[_INDEX_QUEUE], probe)
        args = (*args[:_INDEX_QUEUE], queue, *args[_INDEX_QUEUE + 1 :])
    except Exception as error:  # noqa: BLE001
        _send_fault(sender, error)
    try:
        loop(*args, **kwargs)
    finally:
        if probe:
            probe.stop()


class _TimedQueue:
    """A worker is busy from getting a batch's indices until it asks for the next."""

    def __init__(self, queue: Any, probe: Probe) -> None:
        self._queue, self._note = queue, probe.note

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._note(BatchClock.end_batch)
        task = self._queue.get(*args, **kwargs)
        if type(task) is tuple:  # Anything else says to stop, or to begin another epoch.
            self._note(BatchClock.start_batch)
        return task


class Probe:
    def __init__(self, sender: socket.socket, began_s: float, workers: int) -> None:
        """`began_s` is when the run began, by `time.time`."""
        self._sender, self._began_s = sender, began_s
        self._slower = max(workers / _WORKERS_AT_FULL_RATE, 1)
        self._worker = threading.get_ident()
        self._clock = BatchClock()
        self._started_s = time.perf_counter()
        self._is_on = True
        self._samples: deque[tuple[Batch, list[Position], float]] = deque(maxlen=_MOST_SAMPLES)
        self._sent, self._handing_over_s = self._clock.sums, 0.0
        self._names, self._patches = FrameNames(), Patches()
        #: Released to end the sampler.
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._run, name="perfkit probe", daemon=True)

    def start(self) -> None:
        switch_interval.hide_from_the_job(self._patches)
        address_space.spare()
        self._thread.start()

    def stop(self) -> None:
        self.note(BatchClock.finish)
        self._running.release()
        if self._thread.is_alive():
            self._thread.join(_STOP_WITHIN_S)

    def note(self, event: Callable[[BatchClock], None]) -> None:
        """On the worker's own thread."""
        if self._is_on:
            try:
                event(self._clock)
            except Exception as error:  # noqa: BLE001
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._is_on = False
        _send_fault(self._sender, error)

    def _run(self) -> None:
        try:
            self._sample_and_send()
        except ConnectionError:  # The run has ended, and a persistent worker goes on.
            self._is_on = False
        except Exception as error:  # noqa: BLE001
            self._fail(error)

    def _sample_and_send(self) -> None:
        sleep, uneven = switch_interval.PunctualSleep(_is_handing_over), random.Random()
        sampled_s = sent_s = time.perf_counter()
        while self._is_on:
            period_s = self._period_s() * uneven.uniform(1 - _JITTER, 1 + _JITTER)
            due_s = time.perf_counter() + period_s
            sleep.rest()
            if self._running.acquire(True, period_s - switch_interval.LEAD_S):
                self._send()
                return
            batch, taken = self._clock.batch, []
            if batch:
                batches = map(attrgetter("batch"), [self._clock])
                moment: Iterator[Any] = chain(batches, locations.snapshot(self._worker))
                sleep_s = sleep.seconds_for(due_s - time.perf_counter())
                batch, *taken = sleep(sleep_s, self._worker, moment) if sleep_s else moment
            now_s = time.perf_counter()
            if batch:
                stack = list(locations.within(taken, frozenset()))
                self._samples.append((batch, stack[:_DEEPEST], now_s - sampled_s))
            sampled_s = now_s
            if now_s > sent_s + _SEND_EVERY_S:
                sent_s = now_s
                self._send()

    def _period_s(self) -> float:
        by_age_s = max((time.time() - self._began_s) * _SHARE_OF_AGE, _SHORTEST_PERIOD_S)
        return min(by_age_s * self._slower, _LONGEST_PERIOD_S)

    def _send(self) -> None:
        if (sums := self._clock.sums) is self._sent:
            return
        self._sent = sums
        samples = []
        while self._samples and (length_s := self._samples[0][0].length_s) is not None:
            _, stack, stands_for_s = self._samples.popleft()
            if frames := self._names.of(stack):
                samples.append(Sample(frames, _part(stack), stands_for_s, length_s))
        samples += self._handing_over()
        totals = Totals(*sums, self._handing_over_s, time.perf_counter() - self._started_s)
        _send(self._sender, Message(os.getpid(), totals, self._clock.take_lengths_s(), samples))

    def _handing_over(self) -> list[Sample]:
        """That thread runs in bursts that samples would miss, so its clock is read instead."""
        feeders = (each.native_id for each in threading.enumerate() if each.name == _FEEDER)
        before_s = self._handing_over_s
        self._handing_over_s = max(thread_clocks.cpu_s(next(feeders, None)) or 0, before_s)
        code = Queue._feed.__code__  # type: ignore[attr-defined]
        stack = self._names.of([(code, 0, code.co_firstlineno)])
        return [Sample(stack, _HANDING_OVER, self._handing_over_s - before_s, 0.0)]


def _is_handing_over(thread: threading.Thread) -> bool:
    """multiprocessing's own threads move with every batch, but are no work of the job's."""
    return thread.name == _FEEDER or thread.name.endswith("(_serve)")


def _part(stack: list[Position]) -> str:
    """The last line of each of torch's fetchers calls `collate_fn`."""
    is_collating = any(
        line == max(number or 0 for _, _, number in code.co_lines())
        for code, _, line in stack
        if code.co_name == "fetch" and code.co_filename.endswith(_FETCHER_FILE)
    )
    return _COLLATING if is_collating else _READING


def _send(sender: socket.socket, message: Message) -> None:
    """It never waits. While the socket is full, messages are dropped."""
    try:
        sender.send(pickle.dumps(message), socket.MSG_DONTWAIT)
    except ConnectionError:
        raise
    except OSError:
        pass


def _send_fault(sender: socket.socket, error: Exception) -> None:
    with contextlib.suppress(Exception):
        _send(sender, Message(os.getpid(), Totals(), [], [], f"{type(error).__name__}: {error}"))
