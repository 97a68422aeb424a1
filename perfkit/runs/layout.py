"""The names in a run folder, and how a rank gets a file of its own there."""

from __future__ import annotations

import itertools
import re
import time
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1
DEFAULT_PARENT = "perfkit_runs"

_RECORD_NAME = re.compile(r"attempt(\d+)-rank(\d+)(\.relayed)?\.jsonl")


@dataclass(frozen=True)
class RecordName:
    attempt: int
    rank: int
    #: Rank 0's copy of the record of a rank that shares no disk with it.
    relayed: bool = False

    def __str__(self) -> str:
        suffix = ".relayed" if self.relayed else ""
        return f"attempt{self.attempt:03d}-rank{self.rank:05d}{suffix}.jsonl"

    @classmethod
    def parse(cls, name: str) -> RecordName | None:
        match = _RECORD_NAME.fullmatch(name)
        return cls(int(match[1]), int(match[2]), bool(match[3])) if match else None


@dataclass(frozen=True)
class RunFolder:
    """One attempt in a local run folder."""

    path: Path
    attempt: int

    def record(self, rank: int, *, relayed: bool = False) -> Path:
        return self.path / str(RecordName(self.attempt, rank, relayed))


def latest_attempt(path: Path) -> int:
    """The highest attempt that has a record in `path`, or 0."""
    names = (RecordName.parse(child.name) for child in path.glob("*.jsonl"))
    return max((name.attempt for name in names if name), default=0)


def new_default_path(base: Path) -> Path:
    """Make `perfkit_runs/<date-time>` under `base`; runs of the same second get a suffix."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    path = base / DEFAULT_PARENT / stamp
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(2):
        try:
            path.mkdir()
            break
        except FileExistsError:
            path = path.with_name(f"{stamp}_{number}")
    return path


def claim(path: Path, attempt: int, rank: int) -> RunFolder:
    """Create the rank's empty record in `attempt`, or in the first later one that is free."""
    path.mkdir(parents=True, exist_ok=True)
    while True:
        folder = RunFolder(path, attempt)
        try:
            folder.record(rank).touch(exist_ok=False)
            return folder
        except FileExistsError:
            attempt += 1
