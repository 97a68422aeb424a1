"""Synthetic run folders in the real format, fast enough for 1,024 ranks or a million steps.

write_run(tmp_path, ranks=4, steps=200, us={
    "forward": 10_000,                                    # the same everywhere
    "backward": noisy(20_000),                            # 2% of seeded jitter
    "data": lambda rank, step: 500 + 9_000 * (rank == 1), # a column and a row, broadcast
})
"""

import zlib

import numpy as np

from perfkit.core.phases import GRADIENTS
from perfkit.runs.block import Block
from perfkit.runs.layout import FORMAT, RunFolder, latest_attempt
from perfkit.runs.writer import encode_line

SETTINGS = {
    "enabled": True,
    "dir": None,
    "every_n": 50,
    "hang_after_s": 300.0,
    "upload": None,
    "modules": [],
    "peak_tflops": None,
    "ranges": False,
    "bandwidth": False,
    "trace": [],
}
ENVIRONMENT = {
    "framework": "accelerate",
    "ranks_per_replica": 1,
    "host": "node0",
    "pid": 100,
    "device": "cpu",
    "device_name": "x86_64",
    "device_memory_bytes": None,
    "host_memory_bytes": 64_000_000_000,
    "cores": 16,
    "host_cores": 16,
    "threads": 1,
    "interop_threads": 1,
    "versions": {"python": "3.11.7", "perfkit": "0.1.0", "torch": "2.13.0"},
    "parallelism": None,
    "parameters": 1_000_000,
}
_RANKS_A_HOST = 8


def noisy(mean_us, spread=0.02, seed=0):
    """`mean_us` (a number, array or function) with normal jitter, the same on every call."""

    def values(rank, step):
        mean = mean_us(rank, step) if callable(mean_us) else mean_us
        random = np.random.default_rng([seed, zlib.crc32(np.asarray(mean).tobytes()[:64])])
        return np.maximum(mean * (1 + spread * random.standard_normal((rank.size, step.size))), 0)

    return values


HEALTHY_US = {
    "data": noisy(200),
    "h2d": noisy(50),
    "forward": noisy(10_000),
    "backward": noisy(20_000),
    "optimizer": noisy(1_500),
    "other": noisy(100),
}


def write_run(
    path,
    *,
    ranks=1,
    steps=100,
    us=HEALTHY_US,
    device_us=None,
    facts=None,
    device_facts=None,
    comm_us=500,
    tail_us=None,
    lines=(),
    status="finished",
    steps_taken=None,
    first_step=0,
    attempt=None,
    settings=None,
    environment=None,
    header=None,
):
    """Write one attempt (the next free one by default) into `path`, and give `path` back.

    `us`, `device_us`, `facts` and `device_facts` map a column's name to a number, an array that
    broadcasts to rank by step, or a function of `(rank, step)`, given as a column and a row.

    With several ranks, `comm/gradients` is `comm_us` plus the wait for the step's slowest rank,
    so that each step is equally long on all of them. `comm_us=None` leaves that out.

    `lines` (dicts with a `kind`), `tail_us`, `status` (None: no end line), `steps_taken`,
    `environment` and `header` may each be a function of the rank.
    """
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path, attempt or latest_attempt(path) + 1)
    grid = np.arange(ranks)[:, None], np.arange(first_step, first_step + steps)[None, :]
    settings = {**SETTINGS, **(settings or {})}
    clocks = {"host": us} if device_us is None else {"host": us, "device": device_us}
    tables = {clock: _table(slots, grid, comm_us) for clock, slots in clocks.items()}
    shared_facts = _columns({"batches": 1, "samples": 8, **(facts or {})}, grid)

    for rank in range(ranks):
        described = {
            **ENVIRONMENT,
            "host": f"node{rank // _RANKS_A_HOST}",
            "device": "cpu" if device_us is None else f"cuda:{rank % _RANKS_A_HOST}",
            "parallelism": "DDP" if ranks > 1 else None,
            **(_on(rank, environment) or {}),
        }
        first_line = {
            "kind": "header",
            "format": FORMAT,
            "id": "0" * 32,
            "rank": rank,
            "world_size": ranks,
            "started": "2026-01-01T00:00:00+0000",
            "first_step": first_step,
            "settings": settings,
            "environment": described,
            **(_on(rank, header) or {}),
        }
        out = [encode_line(first_line), encode_line({"kind": "start", "startup_s": 2.5})]
        taken = steps if steps_taken is None else _on(rank, steps_taken)
        for window in _windows(first_step, taken, settings["every_n"]):
            for clock, table in tables.items():
                known = {"validating_us": table["validation"]} if "validation" in table else {}
                known.update(
                    shared_facts if clock == "host" else _columns(device_facts or {}, grid)
                )
                groups = (
                    {k: v[rank, window].tolist() for k, v in g.items()} for g in (table, known)
                )
                n = window.stop - window.start
                block = Block(clock, first_step + window.start, n, *groups)
                out.append(encode_line(block.as_line()))
        out += [encode_line(line) for line in _on(rank, lines)]
        if tail := _on(rank, tail_us):
            out += [encode_line({"kind": "tail", "clock": clock, "us": tail}) for clock in tables]
        if ending := _on(rank, status):
            error = "RuntimeError" if ending == "failed" else None
            out.append(encode_line({"kind": "end", "status": ending, "error": error}))
        folder.record(rank).write_bytes(b"".join(out))
    return path


def _on(rank, value):
    return value(rank) if callable(value) else value


def _columns(given, grid):
    shape = grid[0].size, grid[1].size
    values = {name: value(*grid) if callable(value) else value for name, value in given.items()}
    return {k: np.broadcast_to(np.rint(v).astype(np.int64), shape) for k, v in values.items()}


def _table(slots, grid, comm_us):
    table = _columns(slots, grid)
    if grid[0].size > 1 and comm_us is not None and GRADIENTS not in table:
        busy_us = sum(table.values())
        least_us = _columns({GRADIENTS: comm_us}, grid)[GRADIENTS]
        table[GRADIENTS] = busy_us.max(0, initial=0) - busy_us + least_us
    return table


def _windows(first_step, steps, every_n):
    start = 0
    while start < steps:
        end = min(start + every_n - (first_step + start) % every_n, steps)
        yield slice(start, end)
        start = end
