"""`Loop` on an injected clock: real modules and optimizers, and exact times from the record."""

import contextlib
import gc
import inspect
import itertools
import threading
import weakref
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import perfkit
from perfkit.core.overrides import MODULE_CALL
from perfkit.integration import Job, Training
from perfkit.runs.reader import read_run
from perfkit.settings import Settings
from tests.rigs.clock import Clock

# Microseconds. Each has a digit of its own, so a sum shows what went into it.
FETCH, FORWARD, BACKWARD, UPDATE, USER = 1, 10, 100, 1_000, 10_000
TRAINING_SAMPLES, VALIDATION_SAMPLES = 4, 3

# What the record says of a step: microseconds by phase, and counts. These are added up.
COUNTS = ("batches", "samples", "starts_epoch")
BATCH = Counter(data=FETCH, batches=1, samples=TRAINING_SAMPLES)
GRADIENTS = Counter(forward=FORWARD, backward=BACKWARD)
OPTIMIZER = Counter(optimizer=UPDATE)
NEW_EPOCH = Counter(starts_epoch=1)
STEP = BATCH + GRADIENTS + OPTIMIZER
FIRST_STEP = STEP + NEW_EPOCH
STEP_WITHOUT_LOADER = GRADIENTS + OPTIMIZER
VALIDATION_FETCH = Counter({"validation/data": FETCH})
VALIDATION_FORWARD = Counter({"validation/model": FORWARD})
VALIDATION_BATCH = VALIDATION_FETCH + VALIDATION_FORWARD
TWO_VALIDATION_BATCHES = VALIDATION_BATCH + VALIDATION_BATCH

NO_LOADER_NOTE = "No training batch came from a `DataLoader`"
NO_MODEL_NOTE = "No prepared model was called directly"


class Batches(IterableDataset):
    def __init__(self, clock, batches, samples, end_us):
        self.clock, self.batches, self.samples, self.end_us = clock, batches, samples, end_us

    def __iter__(self):
        for _ in range(self.batches):
            self.clock.pass_us(FETCH)
            yield torch.ones(self.samples, 1)
        self.clock.pass_us(self.end_us)


class Model(torch.nn.Linear):
    def __init__(self, clock):
        super().__init__(1, 1)
        self.clock = clock
        self.weight.register_hook(lambda _: clock.pass_us(BACKWARD))

    def forward(self, batch):
        self.clock.pass_us(FORWARD)
        return super().forward(batch).sum()


class Optimizer(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.clock, self.updates = model.clock, True

    def step(self):
        self.clock.pass_us(UPDATE * self.updates)

    def zero_grad(self):
        self.clock.pass_us(USER)


class Rig:
    """A user's loop, and the least that an adapter does for it."""

    def __init__(self, folder):
        self.folder, self.clock = folder, Clock()
        self.model = Model(self.clock)
        self.optimizer = Optimizer(self.model)
        self.loader = self.make_loader(2)
        self.validation_loader = self.make_loader(2, VALIDATION_SAMPLES)

    def begin(self, knows_optimizer=True):
        def hook_up(training):
            self.loop = training.follow_loop()
            self.loop.watch_model(self.model)
            self.loop.watch_backward(self, "backward")
            if knows_optimizer:
                self.loop.watch_optimizer(self.optimizer, lambda: self.optimizer.updates)
            else:
                self.loop.watch_unknown_optimizers()

        job = Job(framework="torch", device=torch.device("cpu"), user_owns_loop=True)
        settings = Settings(dir=str(self.folder))
        self.training = Training.begin(settings, lambda: job, hook_up, clock_ns=self.clock)
        return self

    def make_loader(self, batches, samples=TRAINING_SAMPLES, end_us=0):
        return DataLoader(Batches(self.clock, batches, samples, end_us), batch_size=None)

    def batches(self, loader=None):
        loader = self.loader if loader is None else loader
        return self.loop.iterate(loader, loader.__iter__)

    def another_optimizer(self):
        optimizer = Optimizer(self.model)
        self.loop.watch_optimizer(optimizer)
        return optimizer

    def backward(self, loss):
        loss.backward()

    def step(self, batch=None):
        self.backward(self.model(torch.ones(1) if batch is None else batch))
        self.optimizer.step()

    def epoch(self, loader=None):
        for batch in self.batches(loader):
            self.step(batch)

    @contextlib.contextmanager
    def evaluating(self, mode="eval no_grad"):
        self.model.train("eval" not in mode)
        with torch.set_grad_enabled("no_grad" not in mode):
            yield
        self.model.train()

    def validate(self, mode="eval no_grad", break_off=False):
        with self.evaluating(mode):
            for number, batch in enumerate(self.batches(self.validation_loader), 1):
                self.model(batch)
                if break_off and number == 2:
                    break

    def expect(self, *steps, after=(), notes=()):
        """End the run. The record must have just these steps, and this time `after` the last."""
        self.training.finish()
        self.record = read_run(self.folder).ranks[0]
        host = self.record.host
        columns = host.us | {name: host.fact(name) for name in COUNTS}
        assert [
            {name: int(column[row]) for name, column in columns.items() if column[row]}
            for row in range(len(host.steps))
        ] == list(map(dict, steps))
        assert host.tail_us == dict(after)
        written = [line["message"] for line in self.record.lines.get("note", [])]
        assert len(written) == len(notes) and all(map(str.startswith, written, notes)), written


@pytest.fixture
def idle_rig(tmp_path):
    rig = Rig(tmp_path)
    gc.disable()  # The injected clock could move during another thread's collection.
    yield rig
    gc.enable()
    rig.training.finish()


@pytest.fixture
def rig(idle_rig):
    return idle_rig.begin()


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


# Training.


def test_each_epoch_marks_its_first_step_and_its_loader_is_described_once(rig):
    rig.epoch()
    rig.validate()
    rig.epoch()
    rig.expect(FIRST_STEP, STEP, FIRST_STEP + TWO_VALIDATION_BATCHES, STEP)
    assert [line["dataset"] for line in rig.record.lines["loader"]] == ["Batches"]


def test_the_users_own_code_is_other_and_zero_grad_is_the_optimizers(rig):
    for batch in rig.batches():
        rig.clock.pass_us(USER)
        rig.step(batch)
        rig.optimizer.zero_grad()
    extra = Counter(other=USER, optimizer=USER)
    rig.expect(FIRST_STEP + extra, STEP + extra)


def test_watching_twice_changes_nothing(rig):
    rig.loop.watch_model(rig.model)
    rig.loop.watch_optimizer(rig.optimizer)
    rig.epoch()
    rig.expect(FIRST_STEP, STEP)


@pytest.mark.parametrize("calls_step_each_time", [False, True])
def test_accumulated_batches_share_a_step(rig, calls_step_each_time):
    for number, batch in enumerate(rig.batches(rig.make_loader(5)), 1):
        rig.backward(rig.model(batch))
        rig.optimizer.updates = number % 2 == 0
        if rig.optimizer.updates or calls_step_each_time:
            rig.optimizer.step()
    extra = BATCH + GRADIENTS
    rig.expect(FIRST_STEP + extra, STEP + extra, after=GRADIENTS + Counter(data=FETCH))


def test_each_update_on_one_batch_is_a_step(rig):
    for batch in rig.batches(rig.make_loader(1)):
        rig.step(batch)
        rig.step(batch)
        rig.optimizer.step()
    rig.expect(FIRST_STEP, STEP_WITHOUT_LOADER, OPTIMIZER)


def test_a_second_backward_of_one_loss_begins_the_next_step(rig):
    for batch in rig.batches(rig.make_loader(1)):
        losses = [rig.model(batch), rig.model(batch)]
        for loss in losses:
            rig.backward(loss)
            rig.optimizer.step()
    rig.expect(FIRST_STEP + Counter(forward=FORWARD), OPTIMIZER + Counter(backward=BACKWARD))


@pytest.mark.parametrize(
    ("batches", "steps"),
    [(1, [FIRST_STEP]), (3, [FIRST_STEP + BATCH, STEP, STEP_WITHOUT_LOADER])],
)
def test_a_loop_that_fetches_one_batch_ahead(rig, batches, steps):
    iterator = rig.batches(rig.make_loader(batches))
    batch = next(iterator)
    while batch is not None:
        following = next(iterator, None)
        rig.step(batch)
        batch = following
    rig.expect(*steps)


def test_two_loaders_that_feed_one_step(rig):
    for batch, _ in zip(rig.batches(), rig.batches(rig.make_loader(2)), strict=True):
        rig.step(batch)
    rig.expect(FIRST_STEP + BATCH, STEP + BATCH)
    assert len(rig.record.lines["loader"]) == 2


@pytest.mark.parametrize("batches", [0, 1])
def test_a_look_at_a_loader_with_no_forward_is_not_validation(rig, batches):
    next(rig.batches(rig.make_loader(batches, end_us=FETCH)), None)
    rig.epoch()
    rig.expect(FIRST_STEP + (BATCH if batches else Counter(data=FETCH)), STEP)


def test_a_frozen_teacher_is_forward(rig):
    teacher = Model(rig.clock).eval()
    rig.loop.watch_model(teacher)
    for batch in rig.batches():
        with torch.no_grad():
            teacher(batch)
        rig.step(batch)
        with torch.no_grad():
            teacher(batch)
    extra = Counter(forward=2 * FORWARD)
    rig.expect(FIRST_STEP + extra, STEP + extra)


def test_a_target_without_gradients_does_not_make_a_batch_validation(rig):
    for batch in rig.batches():
        with torch.no_grad():
            rig.model(batch)
        loss = rig.model(batch)
        with torch.no_grad():
            rig.model(batch)
        next(other := rig.batches(rig.loader))
        rig.backward(loss)
        rig.optimizer.step()
        other.close()
    extra = BATCH + Counter(forward=2 * FORWARD)
    rig.expect(FIRST_STEP + extra, FIRST_STEP + extra)


def test_backward_called_on_the_loss_itself_is_other_and_the_batch_still_trains(rig):
    for batch in rig.batches():
        rig.model(batch).backward()
        rig.optimizer.step()
    step = BATCH + OPTIMIZER + Counter(forward=FORWARD, other=BACKWARD)
    rig.expect(step + NEW_EPOCH, step)


def test_with_no_call_of_the_model_forward_is_the_time_from_fetch_to_backward(rig):
    for batch in rig.batches():
        rig.clock.pass_us(USER)
        rig.backward(rig.model.forward(batch))
        rig.clock.pass_us(USER)
        rig.optimizer.step()
    extra = Counter(forward=USER, other=USER)
    rig.expect(FIRST_STEP + extra, STEP + extra, notes=[NO_MODEL_NOTE])


@pytest.mark.parametrize(("lost", "first"), [("before", "other"), ("after", "forward")])
def test_a_wrapper_that_is_lost_around_a_fetch_is_put_back(rig, lost, first):
    iterator = rig.batches()
    if lost == "before":
        delattr(Model, MODULE_CALL)
    batch = next(iterator)
    if lost == "after":
        delattr(Model, MODULE_CALL)
    rig.clock.pass_us(USER)
    rig.step(batch)
    for batch in iterator:
        rig.clock.pass_us(USER)
        rig.step(batch)
    rig.expect(FIRST_STEP + Counter({first: USER}), STEP + Counter(other=USER))


def test_an_error_in_a_fetch_or_a_forward_closes_its_phase(rig):
    with pytest.raises(ZeroDivisionError):
        next(rig.loop.iterate(rig.loader, lambda: 1 / 0))
    rig.clock.pass_us(USER)
    with pytest.raises(TypeError):
        rig.model(None)
    rig.clock.pass_us(USER)
    rig.expect(after={"forward": FORWARD, "other": 2 * USER})


# Validation that is found after the fact.

MODES = ["eval no_grad", "no_grad", "eval", "neither"]


@pytest.mark.parametrize("break_off", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_pass_with_no_backward_is_validation(rig, mode, break_off):
    for _ in range(2):
        rig.validate(mode, break_off)
        rig.clock.pass_us(USER)
        rig.epoch()
    rig.validate(mode, break_off)
    first = FIRST_STEP + TWO_VALIDATION_BATCHES + Counter(other=USER)
    rig.expect(first, STEP, first, STEP, after=TWO_VALIDATION_BATCHES)


WITHIN_A_STEP = ["before forward", "before backward", "before the update"]


def validate_in_the_second_of_three_steps(rig, mode, place, break_off=False):
    def at(here, number):
        if (here, number) == (place, 2):
            rig.validate(mode, break_off)

    for number, batch in enumerate(rig.batches(rig.make_loader(3)), 1):
        at("before forward", number)
        loss = rig.model(batch)
        at("before backward", number)
        rig.backward(loss)
        at("before the update", number)
        rig.optimizer.step()
        at("after the update", number)


@pytest.mark.parametrize("mode", MODES)
def test_validation_in_mid_epoch_is_booked_with_the_next_step(rig, mode):
    validate_in_the_second_of_three_steps(rig, mode, "after the update")
    rig.expect(FIRST_STEP, STEP, STEP + TWO_VALIDATION_BATCHES)


@pytest.mark.parametrize("place", WITHIN_A_STEP)
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("break_off", [False, True])
def test_validation_within_a_step_leaves_the_training_batch_alone(rig, mode, place, break_off):
    validate_in_the_second_of_three_steps(rig, mode, place, break_off)
    rig.expect(FIRST_STEP, STEP + TWO_VALIDATION_BATCHES, STEP)


@pytest.mark.parametrize("place", WITHIN_A_STEP)
def test_a_pass_with_gradients_within_a_step_is_training(rig, place):
    """Nothing tells it from a second loader whose losses are part of this update."""
    validate_in_the_second_of_three_steps(rig, "neither", place)
    extra = Counter(data=2 * FETCH, forward=2 * FORWARD, batches=2, samples=2 * VALIDATION_SAMPLES)
    rig.expect(FIRST_STEP, FIRST_STEP + extra, STEP)


@pytest.mark.parametrize("mode", MODES[:3])
def test_validation_from_an_iterator_that_is_kept(rig, mode):
    kept = rig.batches(rig.make_loader(9, VALIDATION_SAMPLES))
    for batch in rig.batches():
        rig.step(batch)
        with rig.evaluating(mode):
            for batch in itertools.islice(kept, 2):
                rig.model(batch)
    rig.expect(FIRST_STEP, STEP + TWO_VALIDATION_BATCHES, after=TWO_VALIDATION_BATCHES)


@pytest.mark.parametrize(("mode", "break_off"), [("no_grad", True), ("neither", False)])
def test_validation_that_never_calls_the_model_directly(rig, mode, break_off):
    with rig.evaluating(mode):
        for number, batch in enumerate(rig.batches(rig.validation_loader), 1):
            rig.model.forward(batch)
            if break_off and number == 2:
                break
    rig.epoch()
    batch = VALIDATION_FETCH + Counter(validation=FORWARD)
    rig.expect(FIRST_STEP + batch + batch, STEP)


def test_validation_batches_that_are_all_fetched_before_the_first_forward(rig):
    kept = rig.batches(rig.validation_loader)
    with rig.evaluating("eval"):
        for batch in [next(kept), next(kept)]:
            rig.model(batch)
    rig.epoch()
    rig.expect(FIRST_STEP + TWO_VALIDATION_BATCHES, STEP)


def test_validation_leaves_no_mark_on_the_batches_that_follow(rig):
    rig.validate()
    rig.clock.pass_us(USER)
    kept = rig.batches(rig.validation_loader)
    with rig.evaluating():
        for batch in itertools.islice(kept, 2):
            rig.model(batch)
    rig.step(torch.cat(list(rig.batches())))
    validation = TWO_VALIDATION_BATCHES + TWO_VALIDATION_BATCHES
    rig.expect(FIRST_STEP + BATCH + validation + Counter(other=USER))


def test_a_look_at_the_training_loader_just_before_validation_is_no_training_batch(rig):
    rig.epoch()
    next(rig.batches())
    rig.validate()
    rig.epoch()
    second = FIRST_STEP + TWO_VALIDATION_BATCHES + VALIDATION_FETCH
    rig.expect(FIRST_STEP, STEP, second, STEP)


def test_training_within_the_users_validation_does_not_begin_a_step(rig):
    for batch in rig.batches(rig.make_loader(1)):
        rig.step(batch)
        with perfkit.phase("validation"):
            rig.step(batch)
    rig.expect(FIRST_STEP + OPTIMIZER + VALIDATION_FORWARD + Counter(backward=BACKWARD))


def test_a_pass_that_began_in_the_users_validation_is_not_counted_as_it_ends(rig):
    with perfkit.phase("validation"):
        next(iterator := rig.batches())
    iterator.close()
    rig.epoch()
    assert rig.training.is_between_epochs


def test_the_fetch_that_finds_a_loaders_end_belongs_to_its_own_pass(rig):
    rig.validation_loader = rig.make_loader(2, VALIDATION_SAMPLES, end_us=USER)
    rig.epoch(rig.make_loader(1, end_us=2 * USER))
    rig.validate()
    ends = Counter({"data": 2 * USER, "validation/data": USER})
    rig.expect(FIRST_STEP, after=TWO_VALIDATION_BATCHES + ends)


def test_a_checkpoint_within_validation_keeps_its_phase(rig):
    with rig.evaluating():
        for batch in rig.batches(rig.validation_loader):
            rig.model(batch)
            with perfkit.phase("checkpoint"):
                rig.clock.pass_us(USER)
    rig.expect(after=TWO_VALIDATION_BATCHES + Counter(checkpoint=2 * USER))


def test_what_the_user_calls_validation_is_left_alone(rig):
    for batch in rig.batches():
        with perfkit.phase("validation"):
            rig.validate("neither")
            rig.clock.pass_us(USER)
        rig.step(batch)
    extra = TWO_VALIDATION_BATCHES + Counter(validation=USER)
    rig.expect(FIRST_STEP + extra, STEP + extra)


@pytest.mark.parametrize(
    ("mode", "phase"),
    [("eval no_grad", "validation/model"), ("no_grad", "forward"), ("eval", "forward")],
)
def test_evaluation_without_a_loader_needs_both_eval_and_no_grad(rig, mode, phase):
    rig.epoch()
    with rig.evaluating(mode):
        rig.model(torch.ones(1))
    rig.expect(FIRST_STEP, STEP, after={phase: FORWARD})


def test_a_long_validation_shows_the_watchdog_progress(rig):
    progress = perfkit.api.active.progress
    with perfkit.phase("validation"):
        for _ in rig.batches():
            assert progress.moved_ns == rig.clock() - FETCH * 1000
    rig.epoch()
    with rig.evaluating():
        rig.clock.pass_us(USER)
        rig.model(torch.ones(1))
    assert progress.moved_ns == rig.clock() - FORWARD * 1000


def test_the_data_has_run_out_when_no_pass_is_open(rig):
    seen = []
    for _ in range(2):
        for batch in rig.batches(rig.make_loader(1)):
            seen.append(rig.training.is_between_epochs)
            rig.step(batch)
            rig.validate()
            seen.append(rig.training.is_between_epochs)
        seen.append(rig.training.is_between_epochs)
    assert seen == [False, False, True] * 2


# Several optimizers, unknown ones, and no loader.


@pytest.mark.parametrize("has_loader", [True, False])
def test_two_optimizers_share_a_step(rig, has_loader):
    second = rig.another_optimizer()
    for batch in rig.batches() if has_loader else [torch.ones(1)] * 2:
        rig.step(batch)
        rig.backward(rig.model(batch))
        second.step()
    step = STEP_WITHOUT_LOADER + STEP_WITHOUT_LOADER
    if has_loader:
        rig.expect(step + BATCH + NEW_EPOCH, step + BATCH)
    else:
        rig.expect(step, step, notes=[NO_LOADER_NOTE])


def test_two_optimizers_with_a_loader_for_validation_alone(rig):
    second = rig.another_optimizer()
    for _ in range(2):
        rig.step()
        rig.backward(rig.model(torch.ones(1)))
        second.step()
        rig.validate()
    step = STEP_WITHOUT_LOADER + STEP_WITHOUT_LOADER
    validation = TWO_VALIDATION_BATCHES
    rig.expect(step, step + validation, after=validation, notes=[NO_LOADER_NOTE])


def test_with_two_optimizers_and_a_loader_only_a_fetch_ends_the_step(rig):
    second = rig.another_optimizer()
    for batch in rig.batches():
        second.step()
        rig.step(batch)
        rig.step(batch)
    extra = OPTIMIZER + STEP_WITHOUT_LOADER
    rig.expect(FIRST_STEP + extra, STEP + extra)


def test_with_no_loader_an_optimizers_second_update_begins_the_next_step(rig):
    _unused = rig.another_optimizer()
    rig.step()
    rig.step()
    rig.expect(STEP_WITHOUT_LOADER + GRADIENTS, OPTIMIZER, notes=[NO_LOADER_NOTE])


def test_an_optimizer_that_is_dropped_is_freed_and_no_longer_waited_for(rig):
    second = rig.another_optimizer()
    second.step()
    reference = weakref.ref(second)
    del second
    if reference():
        gc.collect()
    assert reference() is None
    rig.step()
    rig.step()
    rig.expect(OPTIMIZER, STEP_WITHOUT_LOADER, STEP_WITHOUT_LOADER, notes=[NO_LOADER_NOTE])


@pytest.mark.parametrize("knows_optimizer", [True, False])
def test_with_no_loader_a_forward_with_gradients_begins_the_step(idle_rig, knows_optimizer):
    rig = idle_rig.begin(knows_optimizer)
    for _ in range(2):
        rig.step()
        rig.clock.pass_us(USER)
        with rig.evaluating():
            rig.model(torch.ones(1))
    step = STEP_WITHOUT_LOADER + Counter(other=USER) + VALIDATION_FORWARD
    rig.expect(step, step, notes=[NO_LOADER_NOTE])


def test_an_unknown_optimizer_ends_steps_as_a_known_one_does(idle_rig):
    rig = idle_rig.begin(knows_optimizer=False)
    rig.epoch()
    rig.expect(FIRST_STEP, STEP)


@pytest.mark.parametrize("knows_optimizer", [True, False])
def test_a_compiled_update_still_ends_its_step(idle_rig, knows_optimizer):
    rig = idle_rig
    rig.optimizer = torch.optim.SGD(rig.model.parameters())
    rig.optimizer.updates = True
    rig.begin(knows_optimizer)
    update = torch.compile(lambda: rig.optimizer.step(), backend="eager")
    for batch in rig.batches():
        rig.backward(rig.model(batch))
        update()
    torch.compiler.reset()
    rig.expect(BATCH + GRADIENTS + NEW_EPOCH, BATCH + GRADIENTS)


# Other threads, and the end of the run.


def test_calls_from_another_thread_are_the_training_threads_other(rig):
    def elsewhere():
        rig.validate()
        rig.backward(rig.model(torch.ones(1)))

    for batch in rig.batches():
        rig.step(batch)
        on_another_thread(elsewhere)
    extra = Counter(other=2 * (FETCH + FORWARD) + FORWARD + BACKWARD)
    rig.expect(FIRST_STEP + extra, STEP + extra)


def test_evaluation_on_another_thread_does_not_make_a_batch_validation(rig):
    iterator = rig.batches()
    batch = next(iterator)
    on_another_thread(torch.no_grad()(lambda: rig.model(batch)))
    next(iterator)
    rig.step(batch)
    rig.expect(FIRST_STEP + BATCH + Counter(other=FORWARD))


def test_batches_that_another_thread_fetches_are_other_and_a_note_says_so(rig):
    iterator, fetched = rig.batches(), []
    for _ in range(2):
        on_another_thread(lambda: fetched.append(next(iterator)))
        rig.step(fetched.pop())
    first = STEP_WITHOUT_LOADER + Counter(other=2 * FETCH)
    rig.expect(first, STEP_WITHOUT_LOADER, notes=[NO_LOADER_NOTE])


def test_a_pass_that_another_thread_closes_is_not_the_end_of_the_data(rig):
    iterator = rig.batches()
    rig.step(next(iterator))
    on_another_thread(iterator.close)
    assert not rig.training.is_between_epochs
    rig.expect(FIRST_STEP)


def test_the_loop_goes_on_unwrapped_after_the_run_has_ended(rig):
    iterator = rig.batches()
    rig.step(next(iterator))
    rig.training.stop()
    assert MODULE_CALL not in vars(Model)
    assert all(map(inspect.isfunction, (vars(Optimizer)["step"], vars(Rig)["backward"])))
    rig.step(next(iterator))
    rig.expect(FIRST_STEP)


def test_a_pass_that_another_thread_closes_is_over(rig):
    batches = rig.batches()
    rig.step(next(batches))
    on_another_thread(batches.close)
    rig.epoch()
    assert rig.training.is_between_epochs
