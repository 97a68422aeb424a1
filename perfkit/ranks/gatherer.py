"""Rank 0's side of the exchange."""

from __future__ import annotations

import json
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from perfkit.guard import Guard
from perfkit.ranks import protocol
from perfkit.ranks.arrivals import MOST_WINDOWS, Arrivals
from perfkit.ranks.packets import Packet, Packets, index_of
from perfkit.ranks.protocol import Board, Keys
from perfkit.recording.part import Part
from perfkit.recording.placement import Placement
from perfkit.runs import writer

# How long after rank 0's own a window waits for the others, beyond the exchange's own delay.
# It covers the few seconds between two readings of an NPU's events.
_GRACE_S = 6.0
# Each file that is written takes the GIL from training three times.
_MOST_COPIES_A_TICK = 32
_FIRST_PERIOD_S = 0.02
# At the end of a good run the others are a moment behind, and the report needs their last lines.
_LAST_WAIT_S = 2.0


class Gatherer(Part):
    name = "the exchange between ranks"
    close_within_s = _LAST_WAIT_S + 1.0

    def __init__(
        self,
        store: Any,
        keys: Keys,
        *,
        world_size: int,
        every_n: int,
        board: Board,
        placement: Placement,
        guard: Guard,
        deliver: Callable[[list[int], Packets], None],
    ) -> None:
        self._shared_store = store
        self._store: Any = None
        self._keys = keys
        self._peers = range(1, world_size)
        self._message_keys = [keys.message(rank) for rank in self._peers]
        self._board = board
        self._placement = placement
        self._copy_record = guard.wrap("rank 0's copy of the others' records", self._append_copy)
        self._deliver = deliver
        self._usual_period_s = protocol.period_s(world_size)
        self.period_s = _FIRST_PERIOD_S
        self.grace_s = _GRACE_S + board.delay_s
        #: Cleared when the run has failed, so that it ends as fast as it would without perfkit.
        self.waits_at_end = True
        self._posted: dict[str, Any] | None = None
        self._own: deque[tuple[float, Packet]] = deque(maxlen=MOST_WINDOWS)
        self._overflowed = 0
        self._arrivals = Arrivals(world_size, every_n)
        self._uncopied: dict[int, list[bytes]] = {}
        self._copies: dict[int, Path] = {}
        self._receipts = b""
        self._record_bytes = [0] * world_size
        self._ended: set[int] = set()

    def add(self, packet: Packet) -> None:
        self._overflowed += len(self._own) == MOST_WINDOWS
        self._own.append((time.monotonic(), packet))

    @property
    def undelivered(self) -> int:
        """Rank 0's windows that have not been merged. Once it has closed, they never will be."""
        return self._overflowed + len(self._own)

    def tick(self) -> None:
        self._exchange()
        self._write_copies(_MOST_COPIES_A_TICK)
        self._deliver_windows(last=False)
        self.period_s = min(self.period_s * 1.5, self._usual_period_s)

    def close(self) -> None:
        deadline_s = time.monotonic() + _LAST_WAIT_S * self.waits_at_end
        self._exchange()
        while len(self._ended) < len(self._peers) and time.monotonic() < deadline_s:
            time.sleep(_FIRST_PERIOD_S)
            self._exchange()
        self._write_copies(None)
        self._board.post("closed", True)
        self._post_board()
        self._deliver_windows(last=True)
        self._store = self._shared_store = None

    def _exchange(self) -> None:
        if self._store is None:
            self._store = protocol.own_connection(self._shared_store)
            # One key that is missing would block a `multi_get` for the store's whole timeout.
            empty = protocol.MESSAGE_HEAD.pack(0, 0, False)
            self._store.multi_set(self._message_keys, [empty] * len(self._peers))
            self._post_receipts()
        if self._placement.word and not self._board.read("run"):
            self._board.post("run", self._placement.word)
        self._post_board()
        self._take(self._store.multi_get(self._message_keys))
        self._post_receipts()

    def _post_receipts(self) -> None:
        last_windows = self._arrivals.last.tolist()
        receipts = b"".join(map(protocol.RECEIPT.pack, last_windows, self._record_bytes))
        if receipts != self._receipts:
            self._store.set(self._keys.receipts, receipts)
            self._receipts = receipts

    def _post_board(self) -> None:
        if (values := self._board.values) is not self._posted:
            self._store.set(self._keys.board, json.dumps(values))
            self._posted = values

    def _take(self, messages: list[bytes]) -> None:
        """Take what is new in each rank's message."""
        ranks, starts, sizes, offset = [], [], [], 0
        head = protocol.MESSAGE_HEAD
        for rank, message in enumerate(messages, 1):
            start, length, ended = head.unpack_from(message)
            if ended:
                self._ended.add(rank)
            record_at = len(message) - length - -length % 4
            if (new_bytes := start + length - self._record_bytes[rank]) > 0:
                self._record_bytes[rank] += new_bytes
                news = message[record_at + length - new_bytes : record_at + length]
                self._uncopied.setdefault(rank, []).append(news)
            if record_at > head.size:
                ranks.append(rank)
                starts.append(offset + head.size)
                sizes.append(record_at - head.size)
            offset += len(message)
        if ranks:
            self._arrivals.add(b"".join(messages), ranks, starts, sizes)

    def _write_copies(self, most: int | None) -> None:
        """Those that have waited longest come first."""
        for rank in list(islice(self._uncopied, most)):
            self._copy_record(rank, b"".join(self._uncopied.pop(rank)))

    def _append_copy(self, rank: int, data: bytes) -> None:
        if folder := self._placement.folder():
            if rank not in self._copies:
                self._copies[rank] = folder.record(rank, relayed=True)
                self._copies[rank].touch()
            writer.append(self._copies[rank], data)

    def _deliver_windows(self, *, last: bool) -> None:
        if not self._own:
            return
        reached = self._arrivals.last.tolist()
        all_reached = min(
            (reached[rank] for rank in self._peers if rank not in self._ended), default=math.inf
        )
        while self._own:
            since_s, own = self._own[0]
            overdue = last or time.monotonic() > since_s + self.grace_s
            if not overdue and all_reached < index_of(own):
                break
            self._own.popleft()
            self._deliver(*self._arrivals.take(own))
