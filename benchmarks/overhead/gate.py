"""The point in an arm's training loop at which it waits for its turn."""

from __future__ import annotations

import cProfile
import os
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.overhead.spec import Spec, Turn


class Gate:
    """Passed once a step, always at the same place, so that a turn is a whole number of steps."""

    def __init__(self, spec: Spec, connection: Connection[Any, Any]) -> None:
        self._spec = spec
        self._connection = connection
        self._passes_left = spec.warm_up_steps + 1
        self._turns = 0
        self._wall_ns = self._thread_ns = 0
        self._profile = cProfile.Profile() if spec.profile and os.environ["RANK"] == "0" else None

    def step(self) -> None:
        self._passes_left -= 1
        if not self._passes_left:
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        if self._spec.device == "cuda":
            torch.cuda.synchronize()
        wall_ns, thread_ns = time.perf_counter_ns(), time.thread_time_ns()
        if self._profile:
            self._profile.disable()
        turn = Turn(wall_ns - self._wall_ns, thread_ns - self._thread_ns)
        self._connection.send(turn)
        while self._connection.recv() == "clock":
            self._connection.send(time.process_time_ns())
        self._turns += 1
        if self._turns <= self._spec.blocks:
            self._passes_left = self._spec.block_steps
            if self._profile:
                self._profile.enable()
        elif self._profile and self._spec.profile:
            self._profile.dump_stats(self._spec.profile)
        self._thread_ns, self._wall_ns = time.thread_time_ns(), time.perf_counter_ns()
