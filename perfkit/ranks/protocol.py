"""What the ranks put in the store.

Each rank has a key for its message, and rank 0 one for all receipts. A message repeats all that has
no receipt yet, so nothing is lost when one overwrites another, and no key is ever waited for.
"""

from __future__ import annotations

import itertools
import os
import struct
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

# Where the record's bytes start in the file, how many there are, and whether the rank has ended.
# The packets follow, and then those bytes, padded to a multiple of four.
MESSAGE_HEAD = struct.Struct("<qq?7x")
# For each rank in turn: the last window's index, and the record's bytes, that rank 0 has.
RECEIPT = struct.Struct("<qq")

_SHORTEST_PERIOD_S = 0.25
# Rank 0's work grows with the number of ranks; this gives 5 s at 1,024.
_PERIOD_PER_RANK_S = 0.005

_runs_in_this_process = itertools.count()


def period_s(world_size: int) -> float:
    return max(_SHORTEST_PERIOD_S, world_size * _PERIOD_PER_RANK_S)


@dataclass(frozen=True)
class Keys:
    prefix: str

    @classmethod
    def for_next_run(cls) -> Keys:
        """The store outlives a `fit`, and under torchrun a restart too."""
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(f"perfkit/{restart}/{next(_runs_in_this_process)}")

    @property
    def board(self) -> str:
        return f"{self.prefix}/board"

    def message(self, rank: int) -> str:
        return f"{self.prefix}/message/{rank}"

    @property
    def receipts(self) -> str:
        return f"{self.prefix}/receipts"


def default_store() -> Any:
    """The job's store, or None where torch.distributed is not in use."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.distributed_c10d._get_default_store()


def own_connection(store: Any) -> Any:
    """Calls on a shared connection would hold up the training thread's own. Needs torch 2.8."""
    return store.clone() if hasattr(store, "clone") else store


class Board:
    """Values from rank 0, kept on every rank and brought up to date in the background."""

    def __init__(self, world_size: int) -> None:
        self.delay_s = 0.0 if world_size == 1 else 2 * period_s(world_size) + 0.5
        self.values: dict[str, Any] = {}

    def post(self, key: str, value: Any) -> None:
        self.values = {**self.values, key: value}

    def read(self, key: str) -> Any:
        return self.values.get(key)
