"""The callback that a `transformers.Trainer` script adds. Only this module imports transformers."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from accelerate_perfkit._trainer_hooks import TrainerAttachment, calling_trainer
from perfkit.integration import (
    RunResult,
    expect_training,
    warn,
)
from perfkit.settings.sources import Config, read_sources


class PerfKitTrainerCallback(TrainerCallback):  # type: ignore[misc]
    """Records where the time of each `Trainer.train` goes. See docs/reference/settings.md.

    `settings` win over `config`, a YAML file's path or a mapping.
    """

    def __init__(self, config: Config = None, **settings: Any) -> None:
        self._perfkit_sources = read_sources(config, settings)
        self._perfkit_result = RunResult()
        if (resolved := self._perfkit_sources.settings).enabled:
            expect_training(self, resolved.hang_after_s)

    @property
    def report(self) -> dict[str, Any] | None:
        """The latest `train`'s, as `perfkit.read_report` gives it. None until that has ended."""
        return self._perfkit_result.report

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self._follow_caller()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._follow_caller()  # `add_callback` and unpickling skip `on_init_end`.

    def _follow_caller(self) -> None:
        """A Trainer hands its callbacks neither itself nor its accelerator."""
        if self._perfkit_sources.settings.enabled:
            if (trainer := calling_trainer()) is not None:
                TrainerAttachment.for_callbacks(trainer)
            else:
                warn("PerfKitTrainerCallback was not called by a Trainer, and records nothing")
