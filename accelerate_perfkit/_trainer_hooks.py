"""A `transformers.Trainer`, told to the backend. Every private name of transformers' is here.

Nothing here imports transformers: where there is a Trainer, it is loaded already.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from accelerate_perfkit._methods import book_accelerator
from perfkit import session as sessions
from perfkit.attachment import Handle, as_failure, callers_in
from perfkit.guard import Guard, warn
from perfkit.job import Job
from perfkit.output.metrics import Row
from perfkit.output.publisher import Publisher, Sink
from perfkit.phases import COLLECTIVES
from perfkit.recording import batches
from perfkit.recording.part import Host, Part
from perfkit.recording.patches import Function
from perfkit.recording.recorder import LEDGER
from perfkit.recording.tape import OPTIMIZER
from perfkit.session import Session
from perfkit.settings.sources import Sources

_MODULE = "transformers.trainer"
_METHODS = {
    "data": ("get_batch_samples",),
    "h2d": ("_prepare_inputs",),
    "forward": ("training_step",),
    "optimizer": ("_clip_grad_norm", "_get_grad_norm"),
    "validation": ("_evaluate", "evaluate", "predict"),
    "checkpoint": ("_save_checkpoint", "save_model", "_load_best_model", "_load_rng_state"),
    "logging": ("_maybe_log_save_evaluate", "log"),
}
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
    """An Accelerator does not know its Trainer. The search takes about a tenth of a second."""
    trainer_class = getattr(sys.modules.get(_MODULE), "Trainer", None)
    if trainer_class is None:
        return None
    # Not `isinstance`, which would wake every lazy proxy on the heap.
    trainers = (each for each in gc.get_objects() if trainer_class in type(each).__mro__)
    return next((each for each in trainers if vars(each).get("accelerator") is accelerator), None)


class TrainerAttachment(Handle):
    """Stays with a Trainer, and makes one run of each `train`."""

    @classmethod
    def for_callbacks(cls, trainer: Any) -> None:
        if cls.find(trainer) is None:
            cls.of(trainer, Sources())._needs_callback = True

    def __init__(self, trainer: Any, sources: Sources) -> None:
        super().__init__(trainer, sources)
        self._trainer = trainer
        self._session: Session | None = None
        self._handler: Any = None
        self._needs_callback = self._started = False

    def _attach(self) -> None:
        # The second is for a callback that first hears of the Trainer inside the first.
        self._own_patches.wrap(self._trainer, "_inner_training_loop", self._following_loop)
        self._own_patches.wrap(self._trainer, "_run_epoch", self._failing_with)
        self._watch_handler()

    def _add_sources(self, sources: Sources) -> None:
        # Being off is decided at each `train`, when the callbacks have had their say.
        self._sources, self._needs_callback = self._sources.then(sources), False

    def _watch_handler(self) -> None:
        """A Trainer that is still being made has none yet."""
        handler = getattr(self._trainer, "callback_handler", None)
        if handler is not None and handler is not self._handler:
            self._handler = handler
            self._own_patches.wrap(handler, "on_epoch_begin", _preceded_by(self._start))

    def _following_loop(self, loop: Function) -> Function:
        failing = self._failing_with(loop)

        def followed(*args: Any, **kwargs: Any) -> Any:
            self._watch_handler()
            result = failing(*args, **kwargs)
            self._end_run(None)
            return result

        return followed

    def _failing_with(self, function: Function) -> Function:
        def failing(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                self._end_run(as_failure(error))
                raise

        return failing

    def _start(self) -> None:
        """At the first epoch, so that the callbacks' set-up and `eval_on_start` are start-up."""
        if self._started:
            return
        self._started = True
        trainer = self._trainer
        callbacks = trainer.callback_handler.callbacks
        given = [each._perfkit_sources for each in callbacks if _is_ours(each)]
        settings = reduce(Sources.then, given, self._sources).settings
        if not settings.enabled or (self._needs_callback and not given):
            return
        if missing := [name for name in _NEEDED if not hasattr(trainer, name)]:
            warn(f"this release of transformers has no Trainer.{missing[0]}; nothing is recorded")
        elif job := Guard().run("recording", _describe_job, trainer):
            self._session = sessions.begin(settings, job, self._hook_up)
            if self._session:
                self._session.recorder.ledger.tape.starts_epoch = True

    def _hook_up(self, session: Session) -> None:
        _Training(session, self._trainer)
        session.patches.wrap(
            self._trainer.callback_handler, "on_train_end", _preceded_by(self._close)
        )

    def _close(self) -> None:
        """Before the integrations close, and on a line of its own under the progress bar."""
        if self._session:
            self._session.stop()
            self._session.guard.run("closing the progress bar", _close_progress_bars, self._trainer)
        self._end_run(None)

    def _end_run(self, error: BaseException | None) -> None:
        session, self._session, self._started = self._session, None, False
        if session:
            session.finish(error)

    def _end(self, error: BaseException | None) -> None:
        self._end_run(error)
        super()._end(error)


class _Training:
    """One run's hooks. None is on the scheduler, which saves all its attributes in checkpoints."""

    def __init__(self, session: Session, trainer: Any) -> None:
        self._session, self._recorder, self._trainer = session, session.recorder, trainer
        self._global_step = trainer.state.global_step
        self._book_methods()
        self._book_callbacks()
        self._follow_steps()
        loader = trainer.callback_handler.train_dataloader
        session.write("loader", **batches.describe_loader(loader))

    def _book_methods(self) -> None:
        session, trainer = self._session, self._trainer
        wrap, booking = session.patches.wrap, self._recorder.booking
        book_accelerator(session, trainer.accelerator)
        if after_backward := session.after_backward:
            wrap(trainer.accelerator, "backward", _followed_by(lambda _: after_backward()))
        wrap(trainer.accelerator, "backward", booking("backward"))
        for slot, names in _METHODS.items():
            for name in names:
                wrap(trainer, name, booking(slot))
        if session.world_size > 1:
            wrap(trainer, "store_flos", booking(COLLECTIVES))
            if not wrap(trainer, "_nested_gather", booking(COLLECTIVES)):  # Before release 5.
                wrap(sys.modules[_MODULE], "nested_gather", booking(COLLECTIVES))

    def _book_callbacks(self) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if _is_ours(callback) or name == "DefaultFlowCallback":
                continue
            reports = any(
                cls.__module__.startswith("transformers.integrations")
                for cls in type(callback).__mro__
            )
            for hook in _overridden_hooks(callback):
                phase = "logging" if reports or hook == "on_log" else "callbacks"
                booking = self._recorder.booking(f"{phase}/{name}")
                self._session.patches.wrap(callback, hook, booking)

    def _follow_steps(self) -> None:
        session, recorder, trainer = self._session, self._recorder, self._trainer
        wrap, handler = session.patches.wrap, trainer.callback_handler

        def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
            return session.guarded(LEDGER, function)

        wrap(trainer, "get_batch_samples", _preceded_by(guarded(self._on_fetch)))
        wrap(trainer, "get_batch_samples", _followed_by(guarded(self._on_batches)))
        # For a subclass with a loop of its own, which may fetch in some other way.
        wrap(handler, "on_step_begin", _preceded_by(guarded(self._on_fetch)))
        wrap(trainer, "prediction_step", _preceded_by(guarded(self._on_validation_batch)))
        wrap(handler, "on_epoch_begin", _preceded_by(guarded(self._on_epoch_begin)))
        wrap(handler, "on_epoch_end", _preceded_by(guarded(self._on_epoch_end)))
        # Between these two lie the update, the scheduler and `zero_grad`.
        wrap(handler, "on_pre_optimizer_step", _followed_by(lambda _: recorder.open(OPTIMIZER)))
        wrap(handler, "on_step_end", _preceded_by(lambda: recorder.close(OPTIMIZER)))
        session.on_stop.append(guarded(self._note_update))

    def _note_update(self) -> None:
        global_step = self._trainer.state.global_step
        if global_step != self._global_step:
            self._global_step = global_step
            self._recorder.step_is_done = True

    def _on_fetch(self) -> None:
        self._note_update()
        self._recorder.next_batch()

    def _on_batches(self, result: Any) -> None:
        for batch in result[0]:
            self._recorder.saw_batch(batch)

    def _on_validation_batch(self) -> None:
        if self._recorder.on_training_thread:
            self._recorder.moved()

    def _on_epoch_begin(self) -> None:
        self._on_fetch()
        self._recorder.progress.out_of_data = False
        self._recorder.ledger.tape.starts_epoch = True

    def _on_epoch_end(self) -> None:
        self._recorder.progress.out_of_data = True


def _preceded_by(ours: Callable[[], Any]) -> Callable[[Function], Function]:
    def make_wrapper(function: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            ours()
            return function(*args, **kwargs)

        return wrapper

    return make_wrapper


def _followed_by(ours: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """`ours` is given the result."""

    def make_wrapper(function: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            ours(result)
            return result

        return wrapper

    return make_wrapper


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
        models=[trainer.model_wrapped],
        optimizers=[trainer.optimizer],
        ranks_per_replica=max(getattr(parallelism, "non_data_parallel_size", 1), tensor_parallel),
        details={
            "strategy": accelerator.distributed_type.value,
            "precision": accelerator.mixed_precision,
            "accumulation": trainer.args.gradient_accumulation_steps,
        },
        parts=lambda host: _publishing_parts(host, trainer),
    )


def _publishing_parts(host: Host, trainer: Any) -> list[Part]:
    """Past `Trainer.log`, whose rows go into checkpoints, the progress bar and early stopping.

    The publisher finds the run of the wandb integration by itself.
    """

    def sinks() -> list[Sink]:
        writing = [c for c in trainer.callback_handler.callbacks if getattr(c, "tb_writer", None)]
        return [Sink(callback, _to_tensorboard) for callback in writing]

    return [Publisher(host, sinks)] if host.rank == 0 else []


def _to_tensorboard(callback: Any, row: Row, step: int) -> None:
    for key, value in row.items():
        callback.tb_writer.add_scalar(key, value, step)
