"""The side of the exchange that runs on every rank but 0."""

from __future__ import annotations

import json
import time
from collections import Counter, deque
from typing import Any

import torch.distributed as dist

from perfkit.ranks import protocol
from perfkit.ranks.packets import Packet, index_of
from perfkit.ranks.protocol import Board, Keys
from perfkit.recording.part import Part
from perfkit.recording.placement import Placement

_MOST_WINDOWS = 256
_MOST_RECORD_BYTES = 16 << 20
# Well under the 8 MiB that a TCP store takes as one value.
_MESSAGE_BYTES = 1 << 20
_FIRST_PERIOD_S = 0.02
_LAST_WAIT_S = 1.0


class Sender(Part):
    name = "the exchange between ranks"
    close_within_s = 2.0

    def __init__(
        self,
        store: Any,
        keys: Keys,
        *,
        rank: int,
        world_size: int,
        board: Board,
        placement: Placement,
        dropped: Counter[str],
    ) -> None:
        self._shared_store = store
        self._store: Any = None
        self._keys = keys
        self._rank = rank
        self._board = board
        self._placement = placement
        self._dropped = dropped
        self._usual_period_s = protocol.period_s(world_size)
        self.period_s = _FIRST_PERIOD_S
        self._joined = self._gone = False
        self._windows: deque[Packet] = deque()
        self._new_record: deque[bytes] = deque()
        self._record = bytearray()
        self._record_start = self._relayed_bytes = 0
        self._sent = b""

    def add(self, packet: Packet) -> None:
        # A window that rank 0 does not get is shown as missing there, and is still in the record.
        if len(self._windows) < _MOST_WINDOWS and not self._gone:
            self._windows.append(packet)

    def relay(self, data: bytes) -> None:
        if self._gone:
            return
        if self._relayed_bytes - self._record_start + len(data) > _MOST_RECORD_BYTES:
            self._dropped["bytes for rank 0's copy of the record"] += len(data)
        else:
            self._relayed_bytes += len(data)
            self._new_record.append(data)

    def tick(self) -> None:
        self._exchange(ended=False)
        self.period_s = min(self.period_s * 1.5, self._usual_period_s)

    def close(self) -> None:
        deadline_s = time.monotonic() + _LAST_WAIT_S
        while not self._exchange(ended=True) and self._joined and time.monotonic() < deadline_s:
            time.sleep(_FIRST_PERIOD_S)
        self._store = self._shared_store = None

    def _exchange(self, *, ended: bool) -> bool:
        """True once everything has been handed to the store, or there is nobody to hand it to."""
        try:
            return self._gone or (self._receive() and self._send(ended))
        except dist.DistError:
            # The store often lives in rank 0's process, which is free to end first.
            self._gone = True
            return True

    def _receive(self) -> bool:
        if self._store is None:
            self._store = protocol.own_connection(self._shared_store)
        # Rank 0 makes every other key before the board, so none of them can block after this.
        self._joined = self._joined or self._store.check([self._keys.board])
        if not self._joined:
            return False
        board, receipts = self._store.multi_get([self._keys.board, self._keys.receipts])
        self._board.values = json.loads(board)
        self._placement.word = self._board.read("run")
        self._gone = bool(self._board.read("closed"))
        offset = self._rank * protocol.RECEIPT.size
        last_window, record_bytes = protocol.RECEIPT.unpack_from(receipts, offset)
        while self._windows and index_of(self._windows[0]) <= last_window:
            self._windows.popleft()
        del self._record[: record_bytes - self._record_start]
        self._record_start = record_bytes
        return not self._gone

    def _send(self, ended: bool) -> bool:
        while self._new_record:
            self._record += self._new_record.popleft()
        record = bytes(self._record[:_MESSAGE_BYTES])
        waiting = list(self._windows)
        windows = waiting[: max(_MESSAGE_BYTES // len(waiting[0]), 1)] if waiting else []
        whole = len(record) == len(self._record) and len(windows) == len(waiting)
        head = protocol.MESSAGE_HEAD.pack(self._record_start, len(record), ended and whole)
        message = b"".join([head, *windows, record, bytes(-len(record) % 4)])
        if message != self._sent:
            self._store.set(self._keys.message(self._rank), message)
            self._sent = message
        return whole
