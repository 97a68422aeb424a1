"""What an adapter tells the backend about the training that is about to start."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from perfkit.publish.loggers import Loggers
    from perfkit.runs.lines import Environment

TOPICS = frozenset({"steps", "dataloader", "traces", "bandwidth"})


@dataclass(frozen=True, kw_only=True)
class Job:
    framework: str
    device: torch.device
    rank: int = 0
    world_size: int = 1
    first_step: int = 0
    #: The number of steps after which the trainer will stop, if it knows.
    last_step: int | None = None
    #: How many batches a resumed run fetches and throws away before its first step.
    skipped_batches: int = 0
    #: By a function of the framework's, its variable that holds the batch. For a traceback.
    batch_variables: Mapping[str, str] = field(default_factory=dict)
    #: The outermost modules, still in any DDP or torch.compile wrapper.
    models: Sequence[torch.nn.Module] = ()
    optimizers: Sequence[Any] = ()
    #: How many ranks work on the same samples: more than 1 under tensor parallelism.
    ranks_per_replica: int = 1
    #: Whether the user's own code calls the phases, and does not merely wait in `fit`.
    user_owns_loop: bool = False
    #: Where nobody says when the loop is over, wall time ends with the last phase.
    ends_at_last_boundary: bool = False
    #: The name of a profiler that the framework itself runs.
    other_profiler: str | None = None
    #: What is printed and published. Everything is recorded either way.
    topics: frozenset[str] = TOPICS
    #: For the record's header: the strategy, precision, accumulation and the like.
    details: Environment | None = None
    #: What the framework calls a setting of PyTorch's, such as `num_workers`, where that differs.
    #: None says that it has no such setting.
    setting_names: Mapping[str, str | None] = field(default_factory=dict)
    #: By a phase that recurs, or its slot: the setting that says how often, and its value.
    intervals: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    #: Where rank 0 publishes its windows. With None, not even an active wandb run gets them.
    loggers: Loggers | None = None
