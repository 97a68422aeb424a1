"""The script that torchrun starts to train several arms in one process, a thread each, by turns."""

from __future__ import annotations

import json
import os
import random
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.overhead.gate import Gate
from benchmarks.overhead.spec import Spec


class Baton(Gate):
    """An arm's thread runs only inside `give_turn`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._passes_left = spec.warm_up_steps + 1
        self._go, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._clocks_ns = (0, 0)
        #: For each turn, a step's time and the thread's CPU time in it, without its first step.
        self.us: list[list[float]] = []
        threading.Thread(target=self._train).start()

    def give_turn(self) -> None:
        self._go.release()
        self._done.acquire()

    def _train(self) -> None:
        self._go.acquire()
        try:
            import_module(f"benchmarks.overhead.in_{self._spec.framework}").train(self._spec, self)
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)  # The other threads would wait for good.
        self._done.release()

    def step(self) -> None:
        if self._spec.device == "cuda":
            torch.cuda.synchronize()
        self._passes_left -= 1
        timed_steps = self._spec.block_steps - 1
        clocks_ns = time.perf_counter_ns(), time.thread_time_ns()
        if self._passes_left == timed_steps:
            self._clocks_ns = clocks_ns
        elif not self._passes_left:
            spans = zip(self._clocks_ns, clocks_ns, strict=True)
            self.us.append([(end - start) / timed_steps / 1e3 for start, end in spans])
            self._done.release()
            self._go.acquire()
            if len(self.us) <= self._spec.blocks:
                self._passes_left = self._spec.block_steps


def main() -> None:
    specs = [Spec(**fields) for fields in json.loads(Path("specs").read_text())]
    arms, shuffler = list(map(Baton, specs)), random.Random(0)
    # Accelerate would end the process group with the first arm that finishes.
    with patch("torch.distributed.destroy_process_group"):
        for _ in range(specs[0].blocks + 2):  # The first turn warms up, and the last ends the run.
            for arm in shuffler.sample(arms, len(arms)):
                arm.give_turn()
    if os.environ["RANK"] == "0":
        Path("figures").write_text(json.dumps([arm.us[1:] for arm in arms]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
