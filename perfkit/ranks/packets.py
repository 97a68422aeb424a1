"""One rank's live window, as a packed array.

Packed arrays need no parsing, so that a thousand ranks do not take the GIL from rank 0's training.
"""

from __future__ import annotations

import math
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from perfkit.phases import PHASES, SYNC_POINTS, phase_of
from perfkit.runs.block import Block

#: An array of float32: the `FIELDS`, then the microseconds of each step at each sync point.
Packet = bytes
#: Several, one after the other.
Packets = bytes | NDArray[np.float32]

MEMORY = ("host", "device_allocated", "device_peak", "device_reserved")
_COUNTERS = ("tokens", "flops")
#: Phases are in mean milliseconds a step, and memory is in bytes. Fetches are on the host clock.
#: What a rank did not measure is NaN.
FIELDS = (
    *("index", "steps_reached", "steps", "on_device", "step_ms", "fetch_mean_ms", "fetch_max_ms"),
    *(f"{name}_per_s" for name in ("samples", *_COUNTERS)),
    *MEMORY,
    *PHASES,
)
_HEAD = struct.Struct(f"{len(FIELDS)}f")
_UNKNOWN = dict.fromkeys(FIELDS, math.nan) | dict.fromkeys(PHASES, 0.0)
# After this long without the device's figures, a window goes out on the host clock.
_DEVICE_PATIENCE_S = 20.0

_Columns = dict[str, list[int]]


def packet_size_bytes(every_n: int) -> int:
    return _HEAD.size + 4 * len(SYNC_POINTS) * every_n


def index_of(packet: Packet) -> int:
    """The window's number."""
    return int(struct.unpack_from("f", packet)[0])


def fields_of(packet: Packets) -> dict[str, float]:
    return dict(zip(FIELDS, _HEAD.unpack_from(packet), strict=True))  # type: ignore[arg-type]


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
        kept = _kept(pending.blocks["host"], start, n)
        host, host_facts = timed, facts = _gather(pending.blocks["host"], start, kept)
        if on_device:
            timed, facts = _gather(pending.blocks["device"], start, kept)
        steps = sum(kept)
        fields = _UNKNOWN | memory_bytes | _fetches(host, host_facts)
        step_us = -sum(facts.get("validating_us", ()))
        for slot, column in timed.items():
            step_us += (us := sum(column))
            fields[phase_of(slot)] += us / steps / 1e3
        per_s = 1e6 / max(step_us, 1)
        # Batches that are used again go uncounted.
        if all(host_facts.get("batches", (0,))) and (samples := sum(host_facts.get("samples", ()))):
            fields["samples_per_s"] = samples * per_s
        for name in {name for name, _, _ in pending.counts}:
            total = sum(v for k, s, v in pending.counts if k == name and kept[s - start])
            fields[f"{name}_per_s"] = total * per_s
        fields["index"], fields["steps_reached"] = index, pending.end("host") - start
        fields["steps"], fields["on_device"] = steps, on_device
        fields["step_ms"] = step_us / steps / 1e3
        packet = _HEAD.pack(*map(fields.get, FIELDS))
        for point in SYNC_POINTS:
            if point in timed:
                waits = iter(timed[point])
                packet += struct.pack(f"{n}f", *[next(waits) if k else math.nan for k in kept])
            else:
                packet += bytes(4 * n)
        return packet


def _kept(blocks: list[Block], start: int, n: int) -> list[bool]:
    """Which of the window's steps count: those not left out, or failing that all that there are."""
    taken, kept = [False] * n, [False] * n
    for block in blocks:
        span = slice(block.first_step - start, block.first_step - start + block.n)
        taken[span] = kept[span] = [True] * block.n
        if "left_out" in block.facts:
            kept[span] = [not left_out for left_out in block.facts["left_out"]]
    return kept if any(kept) else taken


def _gather(blocks: list[Block], start: int, kept: list[bool]) -> tuple[_Columns, _Columns]:
    """The slots and the facts, each with a value for every kept step."""
    if blocks[0].n == len(kept) and all(kept):
        return blocks[0].us, blocks[0].facts
    us: _Columns = defaultdict(([0] * len(kept)).copy)
    facts = us.copy()
    for block in blocks:
        span = slice(block.first_step - start, block.first_step - start + block.n)
        for columns, pieces in ((us, block.us), (facts, _with_longest_fetch(block))):
            for name, piece in pieces.items():
                columns[name][span] = piece
    us, facts = ({k: list(compress(v, kept)) for k, v in each.items()} for each in (us, facts))
    return us, facts


def _with_longest_fetch(block: Block) -> _Columns:
    """A block has that column only if one of its steps has several batches."""
    return {"longest_fetch_us": block.us.get("data", [0] * block.n), **block.facts}


def _fetches(us: _Columns, facts: _Columns) -> dict[str, float]:
    if "data" not in us or not (batches := sum(facts.get("batches", ()))):
        return {}
    longest_us = max(facts.get("longest_fetch_us", us["data"]))
    return {"fetch_mean_ms": sum(us["data"]) / batches / 1e3, "fetch_max_ms": longest_us / 1e3}
