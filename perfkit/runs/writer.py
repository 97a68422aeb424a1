"""Appending lines to a rank's record."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False)


def encode_line(kind: str, fields: dict[str, Any]) -> bytes:
    return _ENCODER.encode({"kind": kind, **fields}).encode() + b"\n"


def append(path: Path | str, data: bytes) -> None:
    """Add to a file that exists.

    It is opened anew each time: a deleted folder is noticed, readers on a network file system see
    the data at once, and forked loader workers inherit no descriptor.
    """
    descriptor = os.open(path, _APPEND)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
