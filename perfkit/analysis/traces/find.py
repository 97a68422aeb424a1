"""Finds the traces at a path, and reads each with the reader for its format."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from perfkit.analysis.traces import ascend, kineto
from perfkit.analysis.traces.model import OnRead, Trace

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d+)", re.IGNORECASE)


def find_traces(path: Path) -> Iterator[Path]:
    """One path for each trace: a file, or an Ascend folder that holds no kernels."""
    if not path.is_dir():
        yield path
        return
    for parent, folders, files in os.walk(path):
        folder = Path(parent)
        folders.sort()
        export = ascend.export_in(folder) or ascend.export_in(folder / ascend.OUTPUT_FOLDER)
        if folder.name.endswith("_ascend_pt") or ascend.OUTPUT_FOLDER in (folder.name, *folders):
            folders.clear()
            yield export or (folder.parent if folder.name == ascend.OUTPUT_FOLDER else folder)
            continue
        if export:
            yield export
        for name in sorted(files):
            if name.endswith((".json", ".json.gz")) and kineto.looks_like_trace(folder / name):
                yield folder / name


def read_trace(path: Path, on_read: OnRead) -> Trace:
    by_suffix = {".csv": ascend.read_text, ".db": ascend.read_database}
    read = by_suffix.get(path.suffix.lower(), kineto.read_kineto)
    trace = (ascend.read_without_export if path.is_dir() else read)(path, on_read)
    if trace.rank is None:
        owner = path.parent.parent if path.parent.name == ascend.OUTPUT_FOLDER else path
        if named := _RANK_IN_NAME.search(owner.name):
            trace.rank = int(named[1])
    return trace
