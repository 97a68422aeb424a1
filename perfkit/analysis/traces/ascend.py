"""Reads what `torch_npu.profiler` exports: `kernel_details.csv`, or its database."""

from __future__ import annotations

import csv
import re
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TextIO

from perfkit.analysis.traces.model import (
    COMM,
    NO_STEP,
    OnRead,
    Trace,
    column,
    kernel_kind,
    to_ns,
)
from perfkit.errors import PerfKitError

OUTPUT_FOLDER = "ASCEND_PROFILER_OUTPUT"
KERNEL_TABLE = "kernel_details.csv"
DATABASES = "ascend_pytorch_profiler*.db"

# What the column `Accelerator Core` says of communication, in older and newer versions.
_COMM_CORES = ("HCCL", "COMMUNICATION")
# HCCL numbers each call, as in `hcom_allReduce__210_3_1`.
_CALL_NUMBER = re.compile(r"^(hcom_.+?)(?:_+\d+){3}$")
_COLUMNS = ("name", "start time(us)", "duration(us)")
_ROWS_PER_REPORT = 10_000
_RANKED_FILE = re.compile(r"(?:profiler_info|ascend_pytorch_profiler)_(\d+)\.(?:json|db)")


def export_in(folder: Path) -> Path | None:
    """The one file to read in an output folder. The database also says when steps began."""
    exports = [*sorted(folder.glob(DATABASES)), *folder.glob(KERNEL_TABLE)]
    return exports[0] if exports else None


def read_text(path: Path, on_read: OnRead) -> Trace:
    trace = Trace(path, _stated_rank(path))
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        delimiter = max(",;\t", key=file.readline().count)  # A spreadsheet may have saved it.
        file.seek(0)
        rows = csv.reader(_lines(file, on_read), delimiter=delimiter)
        try:
            header = [name.strip().lower() for name in next(rows, [])]
            if missing := [name for name in _COLUMNS if name not in header]:
                raise PerfKitError(f"{path} is not a table of kernels: no column '{missing[0]}'")
            for row in rows:
                if any(map(str.strip, row)):
                    _add_row(trace, dict(zip(header, row, strict=True)))
        except PerfKitError:
            raise
        except (ArithmeticError, ValueError, csv.Error) as error:
            raise PerfKitError(
                f"{path} is truncated or damaged: line {rows.line_num} lacks a cell, "
                "or its step, start or duration is not a number"
            ) from error
    return trace


def _lines(file: TextIO, on_read: OnRead) -> Iterator[str]:
    for number, line in enumerate(file):
        if number % _ROWS_PER_REPORT == 0:
            on_read(file.buffer.tell())
        yield line


def _add_row(trace: Trace, row: dict[str, str]) -> None:
    name, start_us, duration_us = (row[name].strip() for name in _COLUMNS)
    kind = COMM if row.get("accelerator core") in _COMM_CORES else kernel_kind(name)
    start_ns = to_ns(start_us)
    trace.add(_CALL_NUMBER.sub(r"\1", name), kind, start_ns, start_ns + to_ns(duration_us))
    step = row.get("step id", "").strip()
    trace.steps.append(NO_STEP if step in ("", "N/A") else int(step))


def read_database(path: Path, on_read: OnRead) -> Trace:
    trace = Trace(path, _stated_rank(path))
    try:
        # `immutable` keeps SQLite from writing lock or journal files beside the user's data.
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            _read_tables(database, trace)
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise PerfKitError(f"{path} is truncated or is not an Ascend database ({error})") from error
    return trace


_KERNEL_QUERIES = {
    "COMPUTE_TASK_INFO": """
        SELECT text.value, task.startNs, task.endNs, task.connectionId
        FROM COMPUTE_TASK_INFO AS info JOIN TASK AS task USING (globalTaskId)
        JOIN STRING_IDS AS text ON text.id = info.name""",
    "COMMUNICATION_OP": """
        SELECT text.value, op.startNs, op.endNs, op.connectionId
        FROM COMMUNICATION_OP AS op JOIN STRING_IDS AS text ON text.id = op.opName""",
}


def _read_tables(database: sqlite3.Connection, trace: Trace) -> None:
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if not tables & {"STRING_IDS", "STEP_TIME", "META_DATA"}:
        raise ValueError("none of the profiler's tables is there")
    if "STEP_TIME" in tables:
        for step, start, end in database.execute("SELECT id, startNs, endNs FROM STEP_TIME"):
            trace.host_steps[int(step)] = (int(start), int(end))
    launched_ns: dict[int, int] = {}
    if "CANN_API" in tables:
        query = "SELECT connectionId, MIN(startNs) FROM CANN_API GROUP BY connectionId"
        launched_ns.update(database.execute(query))
    launches_ns = array("q")
    for table, query in _KERNEL_QUERIES.items():
        if table in tables:
            for name, start, end, connection in database.execute(query):
                kind = COMM if table == "COMMUNICATION_OP" else kernel_kind(name)
                trace.add(_CALL_NUMBER.sub(r"\1", name), kind, int(start), int(end))
                launches_ns.append(int(launched_ns.get(connection, start)))
    trace.assign_steps(column(launches_ns))


def read_without_export(folder: Path, on_read: OnRead) -> Trace:
    """A `*_ascend_pt` folder that holds no table of kernels."""
    trace = Trace(folder, _stated_rank(folder / OUTPUT_FOLDER / KERNEL_TABLE))
    if not any((folder / OUTPUT_FOLDER).glob("*")):
        trace.notes.append(
            "raw data only: parse it first, with torch_npu.profiler.profiler.analyse(FOLDER)"
        )
    return trace


def _stated_rank(export: Path) -> int | None:
    folder = export.absolute().parent
    infos = folder.parent.glob("profiler_info_*.json") if folder.name == OUTPUT_FOLDER else ()
    matches = (_RANKED_FILE.fullmatch(path.name) for path in (export, *infos))
    return next((int(match[1]) for match in matches if match), None)
