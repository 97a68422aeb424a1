"""The pause between cells, on an injected clock. `tick` stands for the background threads."""

import gc
import weakref
from types import SimpleNamespace

import pytest

from perfkit.core.guard import Guard
from perfkit.monitors.watchdog import Watchdog
from perfkit.recording.aggregator import Aggregator
from perfkit.recording.gauge_sampler import GaugeSampler
from perfkit.recording.timeline import FORWARD, GC
from tests.rigs.context import Context

STEP_US, LIMIT_S = 10_000, 300


_watchdogs = []


@pytest.fixture(autouse=True)
def _release_watchdogs():
    yield
    while _watchdogs:
        _watchdogs.pop().release()


class Rig:
    def __init__(self, world_size=1):
        context, self.blocks = Context(hang_after_s=LIMIT_S), []
        context.world_size = world_size
        self.clock, self.lines, recorder = context.clock, context.lines, context.recorder
        self.recorder, self.ledger = recorder, recorder.ledger
        self.aggregator = Aggregator(
            slots=recorder.slots,
            meter=recorder.meter,
            workload=SimpleNamespace(take=lambda: None),
            gauges=GaugeSampler((), lambda: 0),
            untimed_steps=recorder.untimed_steps,
            record_writer=SimpleNamespace(write=context.write, flush=dict),
            windows=SimpleNamespace(
                add_block=self.blocks.append,
                add_count=None,
                add_workload=None,
                send_complete=lambda *_: None,
            ),
            guard=Guard(),
            every_n=1_000,
        )
        self.watchdog = Watchdog(context)
        recorder.step_calls.listeners.append(self.watchdog.between_steps)
        self.names = {"train": self.train, "wait": self.wait, "rig": self}

    def train(self, steps=10, updates=True):
        if self.ledger.thread is None:
            self.recorder.start(self.aggregator.queues)
            self.watchdog.begin(0)
            _watchdogs.append(self.watchdog)
        for _ in range(steps):
            self.recorder.next_batch()
            self.recorder.saw_batch([1])
            self.ledger.open(FORWARD)
            self.clock.pass_us(STEP_US)
            self.ledger.close(FORWARD)
            self.recorder.step_is_done = updates

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock.pass_us(0.5e6)
            self.watchdog.tick()
            self.clock.pass_us(0.5e6)

    def cell(self, source):
        exec(source, self.names)

    def finish(self):
        """The microseconds in the record by slot, and the pauses."""
        self.recorder.stop(at_last_boundary=True)
        self.watchdog.close()
        self.aggregator.close()
        us = {slot: sum(column) for block in self.blocks for slot, column in block.us.items()}
        for line in self.of_kind("tail"):
            us |= {f"tail {slot}": value for slot, value in line["us"].items()}
        return us, [(line["step"], line["seconds"]) for line in self.of_kind("between_cells")]

    def of_kind(self, kind):
        return [line for line in self.lines if line["kind"] == kind]


@pytest.fixture
def rig():
    return Rig()


def test_a_pause_is_in_no_step_and_no_hang(rig, capsys):
    for seconds in (2 * LIMIT_S, 5, 7):  # The last is after the run's end.
        rig.cell("train()")
        rig.wait(seconds)
    assert rig.finish() == ({"forward": 30 * STEP_US}, [(9, 2 * LIMIT_S), (19, 5)])
    assert max(seconds for _, seconds in rig.aggregator.recent.latest(30)) == STEP_US / 1e6
    assert not rig.of_kind("stuck") and not rig.of_kind("stacks") and not capsys.readouterr().err


def test_so_is_a_cell_that_does_something_else_with_its_collections(rig):
    rig.cell("train()")
    rig.ledger.pauses.append((rig.clock() + 10**6, rig.clock() + 10**8, GC))
    rig.cell("wait(3)")
    rig.cell("train()")
    assert rig.finish() == ({"forward": 20 * STEP_US}, [(9, 3)])


def test_a_pause_in_the_middle_of_a_step_or_after_the_last(rig):
    rig.cell("train(1, updates=False)")
    rig.wait(2 * LIMIT_S)
    rig.cell("train(1, updates=False); rig.watchdog.check(); train(); train(1, updates=False)")
    rig.wait(4)
    rig.cell("train(1, updates=False)")
    us = {"forward": 12 * STEP_US, "tail forward": 2 * STEP_US}
    assert rig.finish() == (us, [(0, 2 * LIMIT_S), (10, 4)])
    assert not rig.of_kind("stuck")


def test_the_device_clock_leaves_it_out_too(rig):
    rig.cell("train(1)")
    rig.wait(2)
    timeline = rig.ledger.timeline
    rig.cell("train(1)")
    timeline.device_ms = [0, 12, 1_998]
    rig.aggregator.queues["device"].add(timeline)
    assert rig.finish()[1] == [(0, 2)]
    assert [block.us for block in rig.blocks if block.clock == "device"] == [{"forward": [12_000]}]


def test_a_cell_that_is_run_again(rig):
    code = compile("train()", "<cell>", "exec")
    for _ in range(2):
        rig.cell(code)
        rig.wait(2)
    assert rig.finish() == ({"forward": 20 * STEP_US}, [(9, 2)])


@pytest.mark.parametrize("pause_s", [0, 2])
def test_a_stall_inside_a_later_cell_stays_and_can_be_a_hang(rig, pause_s, capsys):
    rig.cell("train()")
    rig.wait(pause_s)
    rig.cell(f"train(); wait({LIMIT_S + 1}); train()")
    us, pauses = rig.finish()
    assert (us["other"], pauses) == ((LIMIT_S + 1) * 10**6, [(9, pause_s)] * bool(pause_s))
    assert "no progress in other" in capsys.readouterr().err


@pytest.mark.parametrize("pause_s", [0, 2])
def test_so_does_one_in_a_cells_first_step(rig, pause_s):
    rig.cell("train(); rig.recorder.next_batch()")  # The fetch that finds no more data.
    rig.wait(pause_s)
    rig.cell("train(1, updates=False); wait(3); train()")
    us, pauses = rig.finish()
    assert (us["other"], pauses) == (3 * 10**6, [(10, pause_s)] * bool(pause_s))


def test_a_stall_in_a_script_stays_even_inside_an_exec(rig):
    rig.train()
    rig.wait(2)
    rig.cell("wait(1)")
    rig.train()
    assert rig.finish() == ({"forward": 20 * STEP_US, "other": 3 * 10**6}, [])


def test_a_stall_after_importing_a_module_that_trains_stays(rig):
    exec(compile("train()", "first.py", "exec"), {**rig.names, "__file__": "first.py"})
    rig.wait(2)
    rig.train()
    assert rig.finish()[0]["other"] == 2 * 10**6


def test_a_rank_that_others_may_wait_for_says_that_it_is_between_cells(capsys):
    rig = Rig(world_size=2)
    rig.cell("train()")
    rig.wait(2 * LIMIT_S)
    assert [line["between_cells"] for line in rig.of_kind("stuck")] == [True, True]
    rig.cell("train(); wait(1)")
    assert len(rig.of_kind("moved")) == 1 and not capsys.readouterr().err


def test_nothing_of_a_cell_is_kept(rig):
    class Tensor:
        pass

    names, code = {**rig.names, "tensor": Tensor()}, compile("train(); wait(1)", "<cell>", "exec")
    references = weakref.ref(names["tensor"]), weakref.ref(code)
    gc.disable()
    try:
        exec(code, names)
        del names, code
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    rig.wait(1)
    rig.cell("train()")
    assert rig.finish()[1] == [(9, 2)]


def test_a_cell_is_sampled_as_rarely_as_a_script_and_not_before_a_sample_is_due(rig):
    rig.cell("train(); wait(1); train(6_000); wait(1); rig.period_s = rig.watchdog.period_s")
    assert rig.period_s > 0.1
    rig.cell("train()\nfor _ in range(20): rig.clock.pass_us(1000); rig.watchdog.tick()")
    rig.train()
    rig.finish()
    assert sum(row[-1] for line in rig.of_kind("calls") for row in line["rows"]) <= 3
