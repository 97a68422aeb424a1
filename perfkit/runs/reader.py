"""Reading a run folder, local or remote, whole or damaged."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from perfkit.errors import PerfKitError
from perfkit.runs.layout import FORMAT, RecordName
from perfkit.runs.record import RankRecord, Run, Table, Values
from perfkit.runs.schema import is_whole
from perfkit.runs.source import Source, open_source


def read_run(
    path: str | os.PathLike[str],
    attempt: int | None = None,
    *,
    ranks: Collection[int] | None = None,
    progress: Callable[[float, float], None] | None = None,
) -> Run:
    """Read one attempt, the latest by default, of a folder or an fsspec URL.

    A folder of run folders, such as `perfkit_runs`, stands for the newest of them.
    """
    source = open_source(os.fspath(path))
    attempts = sorted({name.attempt for name in source.records})
    if attempt is None:
        attempt = attempts[-1]
    elif attempt not in attempts:
        known = ", ".join(map(str, attempts))
        raise PerfKitError(f"{source.path} has no attempt {attempt}; it has {known}")

    names = _fullest_records(source, attempt, ranks)
    run = Run(source.path, attempt, attempts, [])
    for done, name in enumerate(names, 1):
        with source.open(name) as file:
            record = _read_record(file, name, run.notes)
        if record:
            run.ranks.append(record)
        if progress:
            progress(done, len(names))
    if not run.ranks:
        raise PerfKitError(
            f"attempt {attempt} in {source.path} has no readable record: each is empty, or its "
            "first line is damaged"
        )
    return run


def _fullest_records(
    source: Source, attempt: int, ranks: Collection[int] | None
) -> list[RecordName]:
    """One file a rank: its own or rank 0's copy, whichever got further."""
    chosen = {
        name.rank: name
        for name in sorted(source.records, key=source.records.__getitem__)
        if name.attempt == attempt and (ranks is None or name.rank in ranks)
    }
    return [chosen[rank] for rank in sorted(chosen)]


def _read_record(file: Iterable[bytes], name: RecordName, notes: list[str]) -> RankRecord | None:
    texts = iter(file)
    header = _parse(next(texts, b""))
    version = header.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise PerfKitError(
            f"{name} is in format {version}, and this perfkit reads up to {FORMAT}: upgrade perfkit"
        )
    if header.get("kind") != "header" or not is_whole(header):
        notes.append(f"{name} was left out: it does not start with a perfkit header.")
        return None

    tables: dict[str, _TableBuilder] = defaultdict(_TableBuilder)
    lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
    damaged = 0
    for text in texts:
        line = _parse(text)
        if not is_whole(line):
            damaged += text.endswith(b"\n")  # A torn last line is normal in a running job.
        elif line["kind"] == "steps":
            damaged += not tables[line["clock"]].add(line)
        elif line["kind"] == "tail":
            tables[line["clock"]].tail_us = line["us"]
        else:
            lines[line["kind"]].append(line)
    if damaged:
        notes.append(f"{name}: {damaged} damaged line(s) were skipped.")
    device = tables["device"].build() if "device" in tables else None
    return RankRecord(name.rank, header, tables["host"].build(), device, dict(lines))


def _parse(text: bytes) -> dict[str, Any]:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return line if isinstance(line, dict) else {}


class _TableBuilder:
    def __init__(self) -> None:
        self.tail_us: dict[str, float] = {}
        self._steps: list[int] = []
        self._columns: dict[tuple[str, str], list[tuple[int, Values]]] = defaultdict(list)

    def add(self, line: dict[str, Any]) -> bool:
        """Take in one line of steps. False if it is malformed, or repeats steps."""
        first, n = line["first_step"], line["n"]
        if self._steps and first <= self._steps[-1]:
            return False
        columns = {(group, k): v for group in ("us", "facts") for k, v in line[group].items()}
        values = np.empty((len(columns), n), np.float32)
        try:
            for row, column in enumerate(columns.values()):
                values[row] = column
        except (ValueError, TypeError, OverflowError):
            return False
        if not np.isfinite(values).all():
            return False
        for key, row_values in zip(columns, values, strict=True):
            self._columns[key].append((len(self._steps), row_values))
        self._steps.extend(range(first, first + n))
        return True

    def build(self) -> Table:
        groups: dict[str, dict[str, Values]] = {"us": {}, "facts": {}}
        for (group, name), pieces in self._columns.items():
            column = groups[group][name] = np.zeros(len(self._steps), np.float32)
            for start, values in pieces:
                column[start : start + len(values)] = values
        return Table(np.array(self._steps, np.int64), groups["us"], groups["facts"], self.tail_us)
