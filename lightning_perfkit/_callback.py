"""The callback that a Lightning script adds."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any, ClassVar

from lightning_perfkit._base import Callback
from lightning_perfkit._hooks import IDLE_HOOKS, Fit
from perfkit.integration import TOPICS, EarlyWorkers, RunResult, expect_training, stand_down
from perfkit.settings.sources import read_sources, share_one_run


class RecordingCallback(Callback):
    """What all of perfkit's callbacks do.

    None of them derives from another: Lightning drops a Trainer's callback when the module's
    `configure_callbacks` returns one of a subclass.
    """

    _topics: ClassVar[frozenset[str]] = TOPICS

    # LightningCLI reads this signature, so each setting is spelt out.
    def __init__(
        self,
        config: Any = None,
        *,
        enabled: bool | None = None,
        dir: str | os.PathLike[str] | None = None,
        every_n: int | None = None,
        hang_after_s: float | None = None,
        upload: str | None = None,
        modules: Any = None,
        inspect: bool | None = None,
        peak_tflops: float | None = None,
        ranges: bool | None = None,
        bandwidth: bool | None = None,
        trace: Any = None,
        **unknown: Any,
    ) -> None:
        arguments = {
            "enabled": enabled,
            "dir": dir,
            "every_n": every_n,
            "hang_after_s": hang_after_s,
            "upload": upload,
            "modules": modules,
            "inspect": inspect,
            "peak_tflops": peak_tflops,
            "ranges": ranges,
            "bandwidth": bandwidth,
            "trace": trace,
        }
        self._sources = read_sources(config, arguments | unknown)
        self._fit: Fit | None = None
        self._early_workers: EarlyWorkers | None = None
        self._result: RunResult | None = None
        if (settings := self._sources.settings).enabled:
            expect_training(self, settings.hang_after_s)

    @property
    def report(self) -> dict[str, Any] | None:
        """The latest `fit`'s, as `perfkit.read_report` gives it. None until that has ended."""
        return self._result.report if self._result else None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_fit": None, "_result": None, "_early_workers": None}
        for name in ("state_key", *IDLE_HOOKS):  # A copy needs a key of its own, and all its hooks.
            state.pop(name, None)
        return state

    @cached_property
    def state_key(self) -> str:
        # With two base classes, Lightning takes this callback for one with state, and would refuse
        # a second of the same key. It has none, so the key reaches no checkpoint.
        return f"{type(self).__name__}-{id(self)}"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not (enabled := _enabled_among(ours := _ours(trainer))):
            stand_down()
        elif stage == "fit" and ours[0] is self:
            expect_training(self, share_one_run([each._sources for each in enabled]).hang_after_s)
            self._early_workers = EarlyWorkers()  # Lightning starts them before training.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ours = _ours(trainer)
        if ours[0] is self and (enabled := _enabled_among(ours)):
            settings = share_one_run([each._sources for each in enabled])
            topics = frozenset().union(*(each._topics for each in enabled))
            self._fit = Fit.begin(trainer, settings, topics, ours)
            for callback in enabled:
                callback._result = self._fit.training.result if self._fit else None
        self._let_go_of_workers()

    def _let_go_of_workers(self) -> None:
        early, self._early_workers = self._early_workers, None
        if early:
            early.release()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.batch_started()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit and self._fit.coarse:
            self._fit.coarse.switch_to("backward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and self._fit.coarse:
            self._fit.coarse.switch_to("optimizer")

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.batch_ended(batch)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.validating(True)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.training.saw_validation_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.validating(False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.training.stop()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # The loggers are still open here, as they would not be after `teardown`.
        self._finish(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        self._let_go_of_workers()
        fit, self._fit = self._fit, None
        if fit:
            fit.finish(error)


class PerfKitCallback(RecordingCallback):
    """Records where the time of `Trainer.fit` goes. docs/reference/settings.md has the arguments.

    Arguments win over `config`, a YAML file's path or a mapping. Several of perfkit's callbacks in
    one Trainer record one run, with the settings of them all.
    """


class PerfKitFromEnvironment(RecordingCallback):
    """The callback that PERFKIT adds."""


def _ours(trainer: Any) -> list[RecordingCallback]:
    return [each for each in trainer.callbacks if isinstance(each, RecordingCallback)]


def _enabled_among(ours: list[RecordingCallback]) -> list[RecordingCallback]:
    """A callback that is off adds nothing. A script whose own are all off overrules PERFKIT."""
    own = [each for each in ours if not isinstance(each, PerfKitFromEnvironment)]
    enabled = [each for each in ours if each._sources.settings.enabled]
    return enabled if not own or any(each in own for each in enabled) else []
