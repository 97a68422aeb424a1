"""One `Trainer.fit`, told to the backend. Every private attribute of Lightning's is used here."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import Any

from lightning_perfkit._actions import Actions
from lightning_perfkit._loggers import book_loggers, find_loggers
from perfkit.integration import (
    COLLECTIVES,
    CONTROL,
    Job,
    Training,
)
from perfkit.settings import Settings

# Not `reduce`: `self.log` keeps that function, and refuses a metric whose function has changed.
# What `reduce` calls is wrapped instead.
_COLLECTIVES = ("barrier", "broadcast", "all_gather", "reduce_boolean_decision")
IDLE_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)

# A loader's first batch may have been fetched before training began.
_CHECKED_BATCHES = 3


class CoarsePhases:
    """What the public hooks alone can tell, for a Lightning whose private names have changed."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._phase: str | None = None

    def switch_to(self, phase: str | None) -> None:
        if self._phase:
            self._training.end_phase(self._phase)
        self._phase = phase
        if phase:
            self._training.begin_phase(phase)


class Fit:
    @classmethod
    def begin(
        cls, trainer: Any, settings: Settings, topics: frozenset[str], ours: Collection[Any]
    ) -> Fit | None:
        fits: list[Fit] = []
        training = Training.begin(
            settings,
            partial(_describe_job, trainer, topics),
            lambda training: fits.append(cls(training, trainer, ours)),
        )
        return fits[0] if training else None

    def __init__(self, training: Training, trainer: Any, ours: Collection[Any]) -> None:
        self.training = training
        self.coarse: CoarsePhases | None = None
        self._trainer = trainer
        self._ours = ours
        self._in_batch = self._fetched = False
        self._unchecked_batches = _CHECKED_BATCHES
        self._actions = Actions(training, trainer, ours, self._on_fetch)
        self._books_validation = False
        self._hook_up()

    def _hook_up(self) -> None:
        trainer, training = self._trainer, self.training
        training.count_updates_with(lambda: trainer.global_step)
        # In manual optimisation Lightning turns DDP's flag off, and starts the reducer itself.
        is_manual = not trainer.lightning_module.automatic_optimization
        training.book_backward(trainer.precision_plugin, "backward", always_reduces=is_manual)
        training.book(trainer, "checkpoint", "save_checkpoint")
        training.book(trainer.strategy, "checkpoint", "remove_checkpoint")
        book_loggers(training, trainer)
        fit_loop, epoch_loop = trainer.fit_loop, getattr(trainer.fit_loop, "epoch_loop", None)
        validation_loop = getattr(epoch_loop, "val_loop", None)
        self._books_validation = training.book(validation_loop, "validation", "run")
        training.book(validation_loop, "validation/data", "reset")  # It starts the workers.
        found = [
            self._books_validation,
            training.book(getattr(trainer, "_logger_connector", None), "logging", "log_metrics"),
        ]
        # These two reload the loaders and start their workers, for which there is no action.
        for owner, name in ((fit_loop, "setup_data"), (epoch_loop, "on_run_start")):
            found.append(training.book(owner, "data", name))
            training.before(owner, name, self._on_epoch_start)
        if not all(found):
            self._warn_of_changed_names()
        if training.world_size > 1:
            training.book(epoch_loop, CONTROL, "_broadcast_sigterm_tensor")
            training.book(trainer.strategy, COLLECTIVES, *_COLLECTIVES)
            home = sys.modules.get(type(trainer.strategy).reduce.__module__)
            training.book(home, COLLECTIVES, "_sync_ddp_if_available")
            training.before(fit_loop, "on_advance_end", training.data_ran_out)
        for loader in getattr(getattr(fit_loop, "_combined_loader", None), "flattened", ()):
            training.saw_loader(loader)

    def _on_epoch_start(self) -> None:
        self._in_batch, self._fetched = False, True
        self.training.epoch_begins()

    def _on_fetch(self) -> None:
        if not self._in_batch:  # With `dataloader_iter`, `training_step` does its own fetching.
            self._fetched = True
            self.training.next_batch()

    def batch_started(self) -> None:
        if not self._fetched:
            self.training.next_batch()
        self._in_batch, self._fetched = True, False
        if self.coarse:
            self.coarse.switch_to("forward")

    def batch_ended(self, batch: Any) -> None:
        self._in_batch = False
        self.training.saw_batch(batch)
        if self.coarse:
            self.coarse.switch_to(None)
        elif self._unchecked_batches and batch is not None:  # Lightning skips such a batch.
            self.training.guarded(self._check_actions)()

    def _check_actions(self) -> None:
        self._unchecked_batches -= 1
        if "forward" not in self._actions.slots_seen:
            self.coarse = CoarsePhases(self.training)
            self._actions.ignore_optimizer()
            self._warn_of_changed_names()
        elif not self._unchecked_batches:
            # Lightning skips a hook that is not callable, which saves microseconds for each.
            for callback in self._ours:
                for hook in IDLE_HOOKS:
                    self.training.replace(callback, hook, None)
            if not self._actions.has_seen_a_fetch:
                self._warn_of_changed_names()

    def _warn_of_changed_names(self) -> None:
        self.training.note(
            "This release of Lightning has changed names that perfkit relies on, so phases are "
            "coarser: some of their time may be in `other`, or in the phase next to them.",
            warning=True,
        )

    def finish(self, error: BaseException | None) -> None:
        self.training.finish(error, partial(self._close_progress_bar, failed=error is not None))

    def _close_progress_bar(self, *, failed: bool) -> None:
        """A rich one stays live until teardown or an error, and would end up below the report."""
        bar, callbacks = self._trainer.progress_bar_callback, self._trainer.callbacks
        called_before_ours = takewhile(lambda callback: callback not in self._ours, callbacks)
        if hasattr(bar, "_stop_progress") and not (failed and bar in called_before_ours):
            bar._stop_progress()

    def validating(self, starts: bool) -> None:
        if not self._books_validation:
            (self.training.begin_phase if starts else self.training.end_phase)("validation")


def _describe_job(trainer: Any, topics: frozenset[str]) -> Job:
    strategy = trainer.strategy
    replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    profiler = trainer.profiler
    traces = any(
        cls.__name__ in ("PyTorchProfiler", "XLAProfiler") for cls in type(profiler).__mro__
    )
    return Job(
        framework="lightning",
        device=strategy.root_device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        first_step=_first_step(trainer),
        last_step=_last_step(trainer),
        batch_variables={"advance": "batch", "_evaluation_step": "batch"},
        models=[strategy.model],
        optimizers=list(trainer.optimizers),
        ranks_per_replica=trainer.world_size // (replicas or trainer.world_size),
        other_profiler=f"Lightning's {type(profiler).__name__}" if traces else None,
        topics=topics,
        details={
            "strategy": type(strategy).__name__,
            "precision": str(trainer.precision),
            "accumulation": trainer.accumulate_grad_batches,
        },
        setting_names=_setting_names(trainer),
        intervals=_intervals(trainer),
        loggers=find_loggers(trainer),
    )


def _setting_names(trainer: Any) -> dict[str, str]:
    names = {"validation_batches": "limit_val_batches", "checkpoint_steps": "every_n_train_steps"}
    if getattr(trainer, "_detect_anomaly", False):
        names["torch.autograd.set_detect_anomaly"] = "detect_anomaly"
    return names


def _intervals(trainer: Any) -> dict[str, tuple[str, int]]:
    batches = getattr(trainer, "val_check_batch", None)
    is_within_epochs = (
        not trainer.check_val_every_n_epoch or batches != trainer.num_training_batches
    )
    found = {
        "logging": ("log_every_n_steps", trainer.log_every_n_steps),
        "validation": ("val_check_interval", batches)
        if is_within_epochs
        else ("check_val_every_n_epoch", trainer.check_val_every_n_epoch),
    }
    for callback in trainer.checkpoint_callbacks:
        for name in ("every_n_epochs", "every_n_train_steps"):
            if value := getattr(callback, f"_{name}", None):
                found["checkpoint"] = name, value
    if bar := trainer.progress_bar_callback:
        found[f"callbacks/{type(bar).__name__}"] = "refresh_rate", getattr(bar, "refresh_rate", 0)
    return {slot: pair for slot, pair in found.items() if type(pair[1]) is int and pair[1] > 0}


def _last_step(trainer: Any) -> int | None:
    """None where nothing ends the run but its data, or a time limit may."""
    if any(getattr(each, "_duration", None) for each in trainer.callbacks):
        return None
    limits = []
    if trainer.max_steps > 0:
        is_automatic = trainer.lightning_module.automatic_optimization
        limits.append(trainer.max_steps // (1 if is_automatic else len(trainer.optimizers) or 1))
    if (trainer.max_epochs or 0) > 0 and math.isfinite(batches := trainer.num_training_batches):
        done = trainer.fit_loop.epoch_loop.batch_progress.current.processed % max(batches, 1)
        an_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        left = (trainer.max_epochs - trainer.current_epoch) * an_epoch
        limits.append(_first_step(trainer) + left - done // trainer.accumulate_grad_batches)
    return min(limits, default=None)


def _first_step(trainer: Any) -> int:
    """`global_step` counts each optimizer's updates, but a batch is at most one step."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return int(min(trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.processed))
