"""A `transformers.Trainer`, told to the backend. Every private name of transformers' is here.

Nothing here imports transformers: where there is a Trainer, it is loaded already.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from torch.nn import Module

from accelerate_perfkit._methods import book_accelerator
from accelerate_perfkit._trainer_batches import count_batches
from accelerate_perfkit._trainer_trackers import find_sinks
from accelerate_perfkit._trainer_validation import split_validation
from perfkit.integration import (
    COLLECTIVES,
    EarlyWorkers,
    Function,
    Handle,
    Job,
    Loggers,
    Training,
    as_failure,
    callers_in,
    expect_training,
    instances_of,
    is_out_of_memory,
    preceded_by,
    stand_down,
    warn,
)
from perfkit.settings import Settings
from perfkit.settings.sources import Sources

_MODULE = "transformers.trainer"
_METHODS = {
    "data": ("get_batch_samples",),
    "forward": ("training_step",),
    # TRL's, which hold whichever engine samples.
    "generation": ("_generate_single_turn",),
    "optimizer": ("_clip_grad_norm", "_get_grad_norm"),
    "validation": ("_evaluate", "evaluate", "predict"),
    "checkpoint": ("_save_checkpoint", "save_model", "_load_best_model", "_load_rng_state"),
    "logging": ("_maybe_log_save_evaluate", "log"),
}
# As `TrainingArguments` has them.
_SETTING_NAMES = {
    "num_workers": "dataloader_num_workers",
    "pin_memory": "dataloader_pin_memory",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "broadcast_buffers": "ddp_broadcast_buffers",
    "dispatch_batches": "accelerator_config.dispatch_batches",
    "find_unused_parameters": "ddp_find_unused_parameters",
    "non_blocking": "accelerator_config.non_blocking",
    "fused": None,
    "batch_size": "per_device_train_batch_size",
    "checkpoint_steps": "save_steps",
    "skip_no_batches": "ignore_data_skip",
}
_HOLD_THE_BATCH = ("_inner_training_loop", "_run_epoch", "evaluation_loop")
# Without these there are no steps, or no forward.
_NEEDED = ("get_batch_samples", "training_step")


def calling_trainer() -> Any:
    """The innermost Trainer with a method under way on this thread, or None."""
    return next((trainer for trainer, _ in callers_in(_MODULE)), None)


def inside_followed_trainer() -> bool:
    return TrainerAttachment.find(calling_trainer()) is not None


def trainer_making_one() -> Any:
    """The Trainer that is making its accelerator just now, or None."""
    for trainer, method in callers_in(_MODULE):
        if method == "create_accelerator_and_postprocess" or "accelerator" not in vars(trainer):
            return trainer
    return None


def trainer_of(accelerator: Any) -> Any:
    """An Accelerator does not know its Trainer."""
    trainer_class = getattr(sys.modules.get(_MODULE), "Trainer", None)
    if trainer_class is None:
        return None
    trainers: list[Any] = instances_of(trainer_class)
    return next((each for each in trainers if vars(each).get("accelerator") is accelerator), None)


class TrainerAttachment(Handle):
    """Stays with a Trainer, and makes one run of each `train`."""

    @classmethod
    def for_callbacks(cls, trainer: Any) -> None:
        if cls.find(trainer) is None:
            cls.of(trainer, Sources())._needs_callback = True

    def __init__(self, trainer: Any, sources: Sources) -> None:
        super().__init__(trainer, sources)
        self._training: Training | None = None
        self._handler: Callable[[], Any] = lambda: None
        self._needs_callback = self._started = False

    def _attach(self, trainer: Any) -> None:
        # The second is for a callback that first hears of the Trainer inside the first.
        self._own_patches.wrap(trainer, "_inner_training_loop", self._follow_loop)
        self._own_patches.wrap(trainer, "_run_epoch", self._fail_with)
        self._watch_handler()

    def _add_sources(self, sources: Sources) -> None:
        # Being off is decided at each `train`, when the callbacks have had their say.
        self._sources, self._needs_callback = self._sources.then(sources), False

    def _watch_handler(self) -> None:
        """A Trainer that is still being made has none yet."""
        handler = getattr(self._owner(), "callback_handler", None)
        if handler is not None and handler is not self._handler():
            self._handler = weakref.ref(handler)
            self._own_patches.wrap(handler, "on_epoch_begin", preceded_by(self._start))

    def _follow_loop(self, loop: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._watch_handler()
        if self._own_settings().enabled:
            expect_training(self._owner(), self._own_settings().hang_after_s)
        early_workers = EarlyWorkers()  # Those that `eval_on_start` starts may persist.
        try:
            result = self._fail_with(loop, *args, **kwargs)
        finally:
            early_workers.release()
        self._end_run(None)
        return result

    def _fail_with(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if self._training and _tries_a_smaller_batch(self._owner(), error):
                self._training.finish_quietly(
                    "This try ran out of memory, and `auto_find_batch_size` went on with a smaller "
                    "batch."
                )
            self._end_run(as_failure(error))
            raise

    def _callbacks(self) -> list[Any]:
        return list(filter(_is_ours, self._owner().callback_handler.callbacks))

    def _own_settings(self) -> Settings:
        given = [each._perfkit_sources for each in self._callbacks()]
        if self._needs_callback and not given:
            return Settings(enabled=False)
        return reduce(Sources.then, given, self._sources).settings

    def _start(self) -> None:
        """At the first epoch, so that the callbacks' set-up and `eval_on_start` are start-up."""
        if self._started:
            return
        self._started = True
        trainer, settings = self._owner(), self._own_settings()
        if not settings.enabled:
            stand_down()
            return
        if missing := [name for name in _NEEDED if not hasattr(trainer, name)]:
            warn(f"this release of transformers has no Trainer.{missing[0]}; nothing is recorded")
            return
        self._training = Training.begin(settings, partial(_describe_job, trainer), self._hook_up)
        if self._training:
            self._result = self._training.result
            for callback in self._callbacks():
                callback._perfkit_result = self._result
            self._training.epoch_begins()

    def _hook_up(self, training: Training) -> None:
        trainer = self._owner()
        _book_methods(training, trainer)
        _book_callbacks(training, trainer)
        _follow_steps(training, trainer)
        training.wrap(trainer.callback_handler, "on_train_end", preceded_by(self._close))

    def _close(self) -> None:
        """Before the integrations close."""
        self._end_run(None, partial(_close_progress_bars, self._owner()))

    def _end_run(
        self, error: BaseException | None, close_progress_bar: Callable[[], object] = tuple
    ) -> None:
        training, self._training, self._started = self._training, None, False
        if training:
            training.finish(error, close_progress_bar)

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        self._end_run(error)


def _tries_a_smaller_batch(trainer: Any, error: BaseException) -> bool:
    """Accelerate tries again only after a `RuntimeError`, and not below a batch of 1."""
    can_shrink = trainer.args.auto_find_batch_size and getattr(trainer, "_train_batch_size", 2) > 1
    return bool(can_shrink) and isinstance(error, RuntimeError) and is_out_of_memory(error)


def _book_methods(training: Training, trainer: Any) -> None:
    book_accelerator(training, trainer.accelerator)
    training.book_backward(trainer.accelerator, "backward")
    for slot, names in _METHODS.items():
        training.book(trainer, slot, *names)
    # TRL's `_prepare_inputs` samples, scores and runs a reference model. The other one only copies.
    does_more = any(
        cls.__module__.startswith("trl.") and "_prepare_inputs" in vars(cls)
        for cls in type(trainer).__mro__
    )
    training.book(trainer, "h2d", "_prepare_input" if does_more else "_prepare_inputs")
    # TRL scores inside `training_step`. A reward model's pass is a forward, but a function is not.
    if not any(isinstance(each, Module) for each in vars(trainer).get("reward_funcs", ())):
        training.book(trainer, "other", "_calculate_rewards")
    split_validation(training, trainer)
    if training.world_size > 1:
        training.book(trainer, COLLECTIVES, "store_flos")
        if not training.book(trainer, COLLECTIVES, "_nested_gather"):  # Before release 5.
            training.book(sys.modules[_MODULE], COLLECTIVES, "nested_gather")


def _book_callbacks(training: Training, trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        if _is_ours(callback) or name == "DefaultFlowCallback":
            continue
        reports = any(
            cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__
        )
        for hook in _overridden_hooks(callback):
            phase = "logging" if reports or hook == "on_log" else "callbacks"
            training.book(callback, f"{phase}/{name}", hook)


def _follow_steps(training: Training, trainer: Any) -> None:
    handler = trainer.callback_handler

    training.count_updates_with(lambda: trainer.state.global_step)
    training.saw_loader(handler.train_dataloader)
    training.before(trainer, "get_batch_samples", training.next_batch)
    count_batches(training, trainer)
    # For a subclass with a loop of its own, which may fetch in some other way.
    training.before(handler, "on_step_begin", training.next_batch)
    training.before(trainer, "prediction_step", training.saw_validation_batch)
    training.before(handler, "on_epoch_begin", training.epoch_begins)
    training.before(handler, "on_epoch_end", training.data_ran_out)
    # Between these two lie the update, the scheduler and `zero_grad`.
    training.after(handler, "on_pre_optimizer_step", lambda _: training.begin_phase("optimizer"))
    training.before(handler, "on_step_end", partial(training.end_phase, "optimizer"))


def _is_ours(callback: Any) -> bool:
    return hasattr(callback, "_perfkit_sources")


def _overridden_hooks(callback: Any) -> list[str]:
    """An empty hook that is merely inherited gets no boundary, and so costs no device event."""
    base, cls = sys.modules["transformers.trainer_callback"].TrainerCallback, type(callback)
    hooks = [name for name in vars(base) if name.startswith("on_")]
    return [name for name in hooks if getattr(cls, name, None) is not getattr(base, name)]


def _close_progress_bars(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        if type(callback).__name__ == "ProgressCallback" and callback.training_bar is not None:
            callback.training_bar.close()


def _setting_names(trainer: Any) -> dict[str, str | None]:
    """Where a release has both names for checkpointing, the old one cannot turn off the new."""
    if hasattr(trainer.args, "activation_checkpointing"):
        return _SETTING_NAMES | {"gradient_checkpointing": "activation_checkpointing"}
    return _SETTING_NAMES


def _describe_job(trainer: Any) -> Job:
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator.state, "parallelism_config", None)
    tensor_parallel = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return Job(
        framework="transformers",
        device=accelerator.device,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        first_step=trainer.state.global_step,
        last_step=trainer.state.max_steps or None,
        skipped_batches=_skipped_batches(trainer),
        batch_variables=dict.fromkeys(_HOLD_THE_BATCH, "inputs"),
        models=[trainer.model_wrapped],
        optimizers=[trainer.optimizer],
        ranks_per_replica=max(getattr(parallelism, "non_data_parallel_size", 1), tensor_parallel),
        details={
            "strategy": accelerator.distributed_type.value,
            "precision": accelerator.mixed_precision,
            "accumulation": trainer.args.gradient_accumulation_steps,
        },
        setting_names=_setting_names(trainer),
        intervals=_intervals(trainer),
        loggers=Loggers(partial(find_sinks, trainer)),
    )


def _skipped_batches(trainer: Any) -> int:
    """Those of the epoch that a resumed run has been through."""
    if trainer.args.ignore_data_skip:
        return 0
    accumulation, steps = trainer.args.gradient_accumulation_steps, trainer.state.global_step
    with suppress(TypeError):  # A stream has no length, and is one epoch.
        steps %= max(math.ceil(len(trainer.callback_handler.train_dataloader) / accumulation), 1)
    return int(steps * accumulation)


def _intervals(trainer: Any) -> dict[str, tuple[str, int]]:
    """The state has them in steps, even where the arguments give a share of the run."""
    words = {"validation": "eval", "checkpoint": "save", "logging": "logging"}
    return {
        phase: (f"{word}_steps", int(steps))
        for phase, word in words.items()
        if getattr(trainer.args, f"{word}_strategy", None) == "steps"
        and (steps := getattr(trainer.state, f"{word}_steps", None) or 0) >= 1
    }
