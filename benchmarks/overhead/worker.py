"""The script that torchrun starts for each arm."""

from __future__ import annotations

import json
import os
from importlib import import_module
from multiprocessing.connection import Client

from benchmarks.overhead.gate import Gate
from benchmarks.overhead.spec import SIMULATED, SPEC_VARIABLE, Spec


def main() -> None:
    spec = Spec(**json.loads(os.environ[SPEC_VARIABLE]))
    sim = import_module("tests.rigs.sim_npu").install() if spec.device == SIMULATED else None
    with Client("turns") as connection:
        connection.send((int(os.environ["RANK"]), os.getpid()))
        framework = import_module(f"benchmarks.overhead.in_{spec.framework}")
        steps_seen = framework.train(spec, Gate(spec, connection))
        device_calls = {**sim.calls, "host sync": len(sim.syncs)} if sim else {}
        connection.send((steps_seen, device_calls))


if __name__ == "__main__":
    main()
