"""A run's report, for Python."""

from __future__ import annotations

import json
import os
from typing import Any

from perfkit.analysis.summary import summarise
from perfkit.analysis.summary_types import Summary
from perfkit.core.errors import PerfKitError
from perfkit.runs.reader import read_run


def read_report(run: str | os.PathLike[str], attempt: int | None = None) -> dict[str, Any]:
    """What `perfkit report --json` prints for a run folder or an fsspec URL.

    The latest attempt is the default. A run that cannot be read raises `PerfKitError`.
    """
    if not isinstance(run, str | os.PathLike):
        raise PerfKitError(f"read_report takes a run's folder, not {type(run).__name__}")
    if attempt is not None and type(attempt) is not int:
        raise PerfKitError(f"attempt must be a whole number, not {attempt!r}")
    return as_json(summarise(read_run(run, attempt)))


def as_json(summary: Summary) -> dict[str, Any]:
    """A copy with nothing but JSON's own types."""
    copy: dict[str, Any] = json.loads(json.dumps(summary))
    return copy
