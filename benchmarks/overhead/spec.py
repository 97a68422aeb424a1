"""What the benchmark tells an arm's process, and what it hears back."""

from __future__ import annotations

from dataclasses import dataclass

FRAMEWORKS = ("lightning", "accelerate")
COMMON_ARMS = ("baseline", "second-baseline", "perfkit", "traceml")
ARMS = {
    "lightning": (*COMMON_ARMS, "empty-callback", "simple-profiler", "throughput-monitor"),
    "accelerate": COMMON_ARMS,
}
SIMULATED = "npu"
SPEC_VARIABLE = "OVERHEAD_SPEC"
WORLD_SIZE = 1_024


@dataclass(frozen=True)
class Spec:
    framework: str
    arm: str
    blocks: int
    block_steps: int = 100
    #: Turns start in the middle of perfkit's 50-step window, so that the work which follows a
    #: window's end falls inside a turn.
    warm_up_steps: int = 225
    closing_steps: int = 25
    device: str = "cpu"
    tensors: int = 2
    #: Tensors trained inside forward, unknown to DDP and to any tool: work without parameters.
    ballast: int = 0
    ranks: int = 1
    #: Time planted in each step, on the host and on the simulated device.
    step_s: float = 0.0
    profile: str | None = None

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.blocks * self.block_steps + self.closing_steps


@dataclass(frozen=True)
class Turn:
    """One block, as the arm's process measured it."""

    wall_ns: int
    thread_cpu_ns: int
