"""Reading back what an offline wandb run would send to the server."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32 << 10
_CHUNK_HEAD = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@dataclass
class OfflineRun:
    rows: list = field(default_factory=list)
    #: Only what was set by hand: the server derives the rest from the rows.
    summary: dict = field(default_factory=dict)
    #: The x-axis of each metric that was defined by name.
    axes: dict = field(default_factory=dict)

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


def read_runs(folder):
    """Every run under `folder`. Each must have been finished, or its process have ended."""
    return [_read(path) for path in sorted(Path(folder).rglob("offline-run-*/*.wandb"))]


def _read(path):
    run = OfflineRun()
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        if kind == "history":
            run.rows.append(_values(record.history.item))
        elif kind == "summary":
            run.summary.update(_values(record.summary.update))
        elif kind == "metric" and record.metric.name:
            run.axes[record.metric.name] = record.metric.step_metric
    return run


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """The file is a log in LevelDB's format: records cut into chunks that cross no block's edge."""
    position, pending = _FILE_HEADER_BYTES, b""
    while position + _CHUNK_HEAD.size <= len(data):
        left_in_block = -position % _BLOCK_BYTES
        if 0 < left_in_block < _CHUNK_HEAD.size:
            position += left_in_block
            continue
        _, length, kind = _CHUNK_HEAD.unpack_from(data, position)
        position += _CHUNK_HEAD.size + length
        pending += data[position - length : position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pending)
            pending = b""
