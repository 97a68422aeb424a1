"""Kinds of work to plant. Real work is a fixed number of calls, so a busy core slows it down."""

import functools
import io
import json
import re
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

_TRIAL_S = 0.1
_TEXT = Path(json.decoder.__file__).read_text()[:4000]
_NUMBERS = np.random.default_rng(0).random(20_000)
_MATRIX = torch.rand(192, 192)

REAL = {
    "matmul": lambda: _MATRIX @ _MATRIX,
    "tokenizing": lambda: Counter(word.lower() for word in re.findall(r"\w+", _TEXT)),
    "zlib": lambda: zlib.compress(_NUMBERS[:2000].tobytes()),
    "sorting": lambda: np.sort(_NUMBERS),
    "JSON": lambda: json.dumps(_NUMBERS[:500].tolist()),
    "casting": lambda: _MATRIX.double().half().float(),
    "torch.save": lambda: torch.save([_MATRIX.clone() for _ in range(8)], io.BytesIO()),
}


@functools.cache
def call_ms():
    """The CPU time of one call of each kind. Every rank must ask, and all get rank 0's answer."""
    lengths_ms = [{}]
    for kind, call in REAL.items():
        call()
        start_s, calls = time.thread_time(), 0
        while (spent_s := time.thread_time() - start_s) < _TRIAL_S:
            call()
            calls += 1
        lengths_ms[0][kind] = spent_s / calls * 1e3
    if dist.is_initialized():
        dist.broadcast_object_list(lengths_ms)
    return lengths_ms[0]


def do(kind, ms):
    """About that long on an idle core."""
    if kind == "sleep":
        time.sleep(ms / 1e3)
        return
    if kind == "matmul by the clock":
        # It holds a core, but its length does not drift with the core's speed between two runs.
        end_s = time.perf_counter() + ms / 1e3
        while time.perf_counter() < end_s:
            REAL["matmul"]()
        return
    for _ in range(round(ms / call_ms()[kind])):
        REAL[kind]()
