"""One `Trainer.fit`, told to the backend. Every private attribute of Lightning's is used here."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_perfkit._actions import Actions
from lightning_perfkit._loggers import publishing_parts
from perfkit import session as sessions
from perfkit.guard import Guard
from perfkit.job import Job
from perfkit.phases import COLLECTIVES, CONTROL
from perfkit.recording import batches, dynamo
from perfkit.recording.patches import Function
from perfkit.recording.recorder import LEDGER, Recorder
from perfkit.recording.tape import BACKWARD, DATA, VALIDATION
from perfkit.session import Session
from perfkit.settings import Settings

# Not `reduce`: `self.log` keeps that function, and refuses a metric whose function has changed.
# What `reduce` calls is wrapped instead.
_COLLECTIVES = ("barrier", "broadcast", "all_gather", "reduce_boolean_decision")
_IDLE_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)

# A loader's first batch may have been fetched before training began.
_CHECKED_BATCHES = 3


class CoarsePhases:
    """What the public hooks alone can tell, for a Lightning whose private names have changed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._label: int | None = None

    def switch_to(self, slot: str | None) -> None:
        if self._label is not None:
            self._recorder.close(self._label)
        self._label = None if slot is None else self._recorder.slots.label(slot)
        if self._label is not None:
            self._recorder.open(self._label)


class Fit:
    @classmethod
    def begin(
        cls, trainer: Any, settings: Settings, topics: frozenset[str], ours: Collection[Any]
    ) -> Fit | None:
        fits: list[Fit] = []
        job = Guard().run("recording", _describe_job, trainer, topics)
        if job and sessions.begin(settings, job, lambda run: fits.append(cls(run, trainer, ours))):
            return fits[0]
        return None

    def __init__(self, session: Session, trainer: Any, ours: Collection[Any]) -> None:
        self.session = session
        self.coarse: CoarsePhases | None = None
        self._trainer = trainer
        self._ours = ours
        self._recorder = session.recorder
        self._global_step = trainer.global_step
        self._in_batch = self._fetched = False
        self._unchecked_batches = _CHECKED_BATCHES
        self._next_batch = session.guarded(LEDGER, self._on_next_batch)
        self.batch_started = session.guarded(LEDGER, self._on_batch_start)
        self.batch_ended = session.guarded(LEDGER, self._on_batch_end)
        self.validation_batch_ended = session.guarded(LEDGER, self._recorder.moved)
        self._actions = Actions(session, trainer, ours, self._next_batch)
        self._wraps_validation = False
        self._wrap()
        session.on_stop.append(session.guarded(LEDGER, self._note_update))
        loaders = getattr(getattr(trainer.fit_loop, "_combined_loader", None), "flattened", ())
        for loader in loaders:
            session.write("loader", **batches.describe_loader(loader))

    def _wrap(self) -> None:
        trainer, wrap, booking = self._trainer, self.session.patches.wrap, self._recorder.booking
        epoch_loop = getattr(trainer.fit_loop, "epoch_loop", None)
        wrap(trainer.precision_plugin, "backward", self._booking_backward)
        wrap(trainer, "save_checkpoint", booking("checkpoint"))
        wrap(trainer.strategy, "remove_checkpoint", booking("checkpoint"))
        connector = getattr(trainer, "_logger_connector", None)
        wraps_logging = wrap(connector, "log_metrics", booking("logging"))
        for logger in trainer.loggers:
            for name in ("log_metrics", "save"):
                wrap(logger, name, booking(f"logging/{type(logger).__name__}"))
        validation_loop = getattr(epoch_loop, "val_loop", None)
        self._wraps_validation = wrap(validation_loop, "run", booking("validation"))
        # These two reload the loaders and start their workers, for which there is no action.
        wraps_reload = wrap(trainer.fit_loop, "setup_data", self._booking_new_epoch)
        wraps_start = wrap(epoch_loop, "on_run_start", self._booking_new_epoch)
        if not (wraps_logging and self._wraps_validation and wraps_reload and wraps_start):
            self._warn_of_changed_names()
        if trainer.world_size > 1:
            wrap(epoch_loop, "_broadcast_sigterm_tensor", booking(CONTROL))
            for name in _COLLECTIVES:
                wrap(trainer.strategy, name, booking(COLLECTIVES))
            home = sys.modules.get(type(trainer.strategy).reduce.__module__)
            wrap(home, "_sync_ddp_if_available", booking(COLLECTIVES))
            wrap(trainer.fit_loop, "on_advance_end", self._noting_end_of_data)

    def _booking_backward(self, function: Function) -> Function:
        ledger, after = self._recorder.ledger, self.session.after_backward
        # In manual optimisation Lightning turns DDP's flag off, and starts the reducer itself.
        always_reduces = not self._trainer.lightning_module.automatic_optimization

        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            ledger.open(BACKWARD)
            try:
                return function(*args, **kwargs)
            finally:
                if after:
                    after(always_reduces)
                ledger.close(BACKWARD)

        dynamo.never_compile(backward, nor_callees=False)
        return backward

    def _booking_new_epoch(self, function: Function) -> Function:
        recorder = self._recorder

        def new_epoch(*args: Any, **kwargs: Any) -> Any:
            self._in_batch = recorder.progress.out_of_data = False
            self._next_batch()
            recorder.ledger.tape.starts_epoch = True
            recorder.open(DATA)
            try:
                return function(*args, **kwargs)
            finally:
                recorder.close(DATA)

        return new_epoch

    def _noting_end_of_data(self, function: Function) -> Function:
        def end_of_epoch(*args: Any, **kwargs: Any) -> Any:
            self._recorder.progress.out_of_data = True
            return function(*args, **kwargs)

        return end_of_epoch

    def _note_update(self) -> None:
        """Any rise of `global_step` is one step, however many optimizers were updated."""
        global_step = self._trainer.global_step
        if global_step != self._global_step:
            self._global_step = global_step
            self._recorder.step_is_done = True

    def _on_next_batch(self) -> None:
        if not self._in_batch:  # With `dataloader_iter`, `training_step` does its own fetching.
            self._fetched = True
            self._note_update()
            self._recorder.next_batch()

    def _on_batch_start(self) -> None:
        self._in_batch = False
        if not self._fetched:
            self._on_next_batch()
        self._in_batch, self._fetched = True, False
        if self.coarse:
            self.coarse.switch_to("forward")

    def _on_batch_end(self, batch: Any) -> None:
        self._in_batch = False
        self._recorder.saw_batch(batch)
        if self.coarse:
            self.coarse.switch_to(None)
        elif self._unchecked_batches:
            self._check_actions()

    def _check_actions(self) -> None:
        self._unchecked_batches -= 1
        if "forward" not in self._actions.slots_seen:
            self.coarse = CoarsePhases(self._recorder)
            self._actions.ignore_optimizer()
            self._warn_of_changed_names()
        elif not self._unchecked_batches:
            # Lightning skips a hook that is not callable, which saves microseconds for each.
            for callback in self._ours:
                for hook in _IDLE_HOOKS:
                    self.session.patches.set(callback, hook, None)
            if not self._actions.has_seen_a_fetch:
                self._warn_of_changed_names()

    def _warn_of_changed_names(self) -> None:
        self.session.note(
            "This release of Lightning has changed names that perfkit relies on, so phases are "
            "coarser: some of their time may be in `other`, or in the phase next to them.",
            warning=True,
        )

    def finish(self, error: BaseException | None) -> None:
        self.session.stop(error)
        # A rich progress bar stays live until teardown, and would end up below the report.
        if stop_bar := getattr(self._trainer.progress_bar_callback, "_stop_progress", None):
            self.session.guard.run("closing the progress bar", stop_bar)
        self.session.finish(error)

    def validating(self, starts: bool) -> None:
        if not self._wraps_validation:
            (self._recorder.open if starts else self._recorder.close)(VALIDATION)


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
        parts=lambda host: publishing_parts(host, trainer),
    )


def _first_step(trainer: Any) -> int:
    """`global_step` counts each optimizer's updates, but a batch is at most one step."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return int(min(trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.processed))
