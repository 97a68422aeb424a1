"""One rank's side of every chosen case of its world size: `rank FOLDER SEED REPEATS NAME...`."""

import json
import os
import statistics
import sys
from pathlib import Path

import torch.distributed as dist

from benchmarks.accuracy import work
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.healthy import HEALTHY

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _meet():
    if WORLD_SIZE > 1:
        dist.barrier()


def measure(fault, folder, seed, repeats):
    """Each pair is a run with the fault and then one without. The median pair is judged."""
    pairs = []
    for repeat in range(repeats):
        runs = []
        for faulty in (True, False):
            runs.append(fault.train(folder / f"{repeat}-{faulty}", RANK, seed, faulty))
            _meet()
        pairs.append((runs[0].stopwatch_s / runs[1].stopwatch_s, runs[0].settings["dir"]))
    measured, run = statistics.median_low(pairs)
    return {"run": run, "measured": measured}


def main(folder, seed, repeats, *names):
    if WORLD_SIZE > 1:
        dist.init_process_group("gloo")
    else:  # Accelerate would take these for a launcher's, and wrap the model in DDP.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    work.call_ms()
    results = {}
    # Healthy runs come first, so that they meet a fresh process as a user's would.
    for number, case in enumerate([*HEALTHY, *FAULTS]):
        if case.name not in names:
            continue
        own = Path(folder, f"case{number}")
        if case in HEALTHY:
            case.train(own, int(seed))
            _meet()
            results[case.name] = {"run": str(own / "run")}
        else:
            results[case.name] = measure(case, own, int(seed), int(repeats))
        if RANK == 0:
            Path(folder, "results.json").write_text(json.dumps(results))
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
