"""Live windows: one rank's as a packed array, and all ranks' merged."""

from __future__ import annotations

import math
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from operator import gt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfkit.analysis.sync import waiting
from perfkit.phases import PHASES, SYNC_POINTS, phase_of
from perfkit.runs.block import Block

#: One rank's window: an array of float32.
Packet = bytes

_MEMORY = ("host", "device_allocated", "device_peak", "device_reserved")
_COUNTERS = ("tokens", "flops")
# A packet is these fields, then the microseconds of each step at each sync point. Packed arrays
# need no parsing, so that a thousand ranks do not take the GIL from rank 0's training.
_FIELDS = (
    *("index", "steps_reached", "steps", "on_device", "step_us", "samples"),
    *("fetch_mean_us", "fetch_max_us", *_COUNTERS, *_MEMORY, *PHASES),
)
_UNKNOWN: dict[str, Any] = dict.fromkeys(_FIELDS, math.nan) | dict.fromkeys(PHASES, 0.0)
# After this long without the device's figures, a window goes out on the host clock.
_DEVICE_PATIENCE_S = 20.0
_read_float = struct.Struct("f").unpack_from


@dataclass(frozen=True)
class Window:
    """Up to `every_n` steps of every rank that delivered them. Arrays follow `ranks`.

    A figure that a rank does not have is NaN in an array, and None elsewhere.
    """

    #: The number of steps finished at the window's end: 100 for steps 50 to 99.
    step: int
    clock: str
    ranks: list[int]
    missing_ranks: list[int]
    #: Mean milliseconds a step, by phase, with `comm` and `wait` told apart.
    phase_ms: dict[str, NDArray[np.float32]]
    step_ms: NDArray[np.float32]
    #: On the host clock.
    fetch_mean_ms: NDArray[np.float32]
    fetch_max_ms: NDArray[np.float32]
    #: By "host", "device_allocated", "device_peak" and "device_reserved", as far as measured.
    memory_bytes: dict[str, NDArray[np.float32]]
    #: Of the whole job; None too while a rank is missing.
    samples_per_s: float | None
    tokens_per_s: float | None
    mfu: float | None


def packet_size_bytes(every_n: int) -> int:
    return 4 * (len(_FIELDS) + len(SYNC_POINTS) * every_n)


def index_of(data: bytes, offset: int = 0) -> int:
    """The window's number in the packet that starts there."""
    return int(_read_float(data, offset)[0])


@dataclass
class _Pending:
    blocks: dict[str, list[Block]] = field(default_factory=lambda: {"host": [], "device": []})
    counts: list[tuple[str, int, float]] = field(default_factory=list)
    touched_s: float = 0.0

    def end(self, clock: str) -> int:
        blocks = self.blocks[clock]
        return blocks[-1].first_step + blocks[-1].n if blocks else -1


class WindowPacker:
    """Collects a rank's blocks, none of which spans two windows, and sends each window once."""

    def __init__(
        self, every_n: int, expects_device: Callable[[], bool], send: Callable[[Packet], None]
    ) -> None:
        self._every_n = every_n
        self._expects_device = expects_device
        self._send = send
        self._pending: dict[int, _Pending] = defaultdict(_Pending)
        self._sent = -1

    def add_block(self, block: Block) -> None:
        index = block.first_step // self._every_n
        if index > self._sent:
            self._pending[index].blocks[block.clock].append(block)
            self._pending[index].touched_s = time.monotonic()

    def add_count(self, name: str, step: int, value: float) -> None:
        if name in _COUNTERS and step // self._every_n > self._sent:
            self._pending[step // self._every_n].counts.append((name, step, value))

    def send_complete(self, memory_bytes: dict[str, int], last: bool) -> None:
        for index in sorted(self._pending):
            pending = self._pending[index]
            whole = pending.end("host") == (index + 1) * self._every_n or len(self._pending) > 2
            on_device = pending.end("device") == pending.end("host")
            patient = time.monotonic() < pending.touched_s + _DEVICE_PATIENCE_S
            if not last and (not whole or (self._expects_device() and not on_device and patient)):
                return
            del self._pending[index]
            self._sent = index
            if pending.blocks["host"]:
                self._send(self._pack(index, pending, on_device, memory_bytes))

    def _pack(
        self, index: int, pending: _Pending, on_device: bool, memory_bytes: dict[str, int]
    ) -> Packet:
        n, start = self._every_n, index * self._every_n
        host = _spread(pending.blocks["host"], start, n)
        timed = _spread(pending.blocks["device"], start, n) if on_device else host
        kept = list(map(gt, host["taken"], host["left_out"]))
        if not any(kept):
            kept = list(map(bool, host["taken"]))

        def total(column: list[int]) -> int:
            return sum(compress(column, kept))

        fields = _UNKNOWN | memory_bytes
        for name, column in timed.items():
            if (phase := phase_of(name)) in PHASES:
                fields[phase] += total(column)
        fields.update(
            index=index,
            steps_reached=pending.end("host") - start,
            steps=sum(kept),
            on_device=on_device,
            step_us=sum(fields[phase] for phase in PHASES) - total(timed["validating_us"]),
            samples=total(host["samples"]) or math.nan,
        )
        if not all(compress(host["batches"], kept)):  # Batches that are used again go uncounted.
            fields["samples"] = math.nan
        if (batches := total(host["batches"])) and "data" in host:
            steps = zip(host["batches"], host["longest_fetch_us"], host["data"], strict=True)
            longest_us = [longest if count > 1 else us for count, longest, us in steps]
            fields["fetch_mean_us"] = total(host["data"]) / batches
            fields["fetch_max_us"] = max(compress(longest_us, kept))
        for name in {name for name, _, _ in pending.counts}:
            fields[name] = sum(v for k, s, v in pending.counts if k == name and kept[s - start])
        packet = struct.pack(f"{len(_FIELDS)}f", *map(fields.get, _FIELDS))
        for point in SYNC_POINTS:
            if point in timed:
                us = [us if keep else math.nan for us, keep in zip(timed[point], kept, strict=True)]
                packet += struct.pack(f"{n}f", *us)
            else:
                packet += bytes(4 * n)
        return packet


def _spread(blocks: list[Block], start: int, n: int) -> dict[str, list[int]]:
    """The blocks' slots and facts, each over the whole window."""
    columns: dict[str, list[int]] = defaultdict(lambda: [0] * n)
    for block in blocks:
        span = slice(block.first_step - start, block.first_step - start + block.n)
        for name, column in (("taken", [1] * block.n), *block.us.items(), *block.facts.items()):
            columns[name][span] = column
    return columns


def merge(
    packets: dict[int, Packet],
    *,
    world_size: int,
    ranks_per_replica: int,
    peak_tflops: float | None,
) -> Window:
    ranks = sorted(packets)
    table = np.frombuffer(b"".join([packets[rank] for rank in ranks]), np.float32)
    table = table.reshape(len(ranks), -1)
    figures, sync_us = table[:, : len(_FIELDS)].T.copy(), table[:, len(_FIELDS) :]
    column = dict(zip(_FIELDS, figures, strict=True))
    if len(ranks) > 1:
        wait_us = np.minimum(waiting(sync_us).sum(1), column["comm"])
        column["comm"] -= wait_us
        column["wait"] += wait_us
    a_step_ms = dict(zip(_FIELDS, figures / (column["steps"] * 1000), strict=True))
    highest = dict(zip(_FIELDS, np.fmax.reduce(figures, 1).tolist(), strict=True))

    def rate(name: str, divisor: float | None) -> float | None:
        if len(ranks) < world_size or not divisor or math.isnan(highest[name]):
            return None
        total = float((column[name] / np.maximum(column["step_us"], 1)).sum()) * 1e6
        return None if math.isnan(total) else total / divisor

    every_n = sync_us.shape[1] // len(SYNC_POINTS)
    whole = len(ranks) == world_size
    return Window(
        step=int(highest["index"]) * every_n + int(highest["steps_reached"]),
        clock="device" if highest["on_device"] and column["on_device"].all() else "host",
        ranks=ranks,
        missing_ranks=[] if whole else [rank for rank in range(world_size) if rank not in packets],
        phase_ms={phase: a_step_ms[phase] for phase in PHASES},
        step_ms=a_step_ms["step_us"],
        fetch_mean_ms=column["fetch_mean_us"] / np.float32(1e3),
        fetch_max_ms=column["fetch_max_us"] / np.float32(1e3),
        memory_bytes={name: column[name] for name in _MEMORY if not math.isnan(highest[name])},
        samples_per_s=rate("samples", ranks_per_replica),
        tokens_per_s=rate("tokens", ranks_per_replica),
        mfu=rate("flops", peak_tflops and peak_tflops * 1e12 * world_size),
    )
