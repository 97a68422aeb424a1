"""On an injected clock. The test's own thread is the one that is sampled."""

from types import SimpleNamespace

import pytest

from perfkit.recording.ledger import Ledger
from perfkit.recording.sampler import Sampler
from perfkit.recording.tape import DATA, VALIDATION, Slots
from tests.recording.clock import Clock


@pytest.fixture
def rig():
    clock, rows = Clock(), []
    ledger, pauses = Ledger(Slots(), pytest.fail, clock), SimpleNamespace(compiling=False)
    ledger.start(0)
    host = SimpleNamespace(
        recent_steps=lambda _: [(0, 0.1)], write=lambda _, **line: rows.extend(line["rows"])
    )
    sampler = Sampler(host, ledger, pauses, frozenset())

    def sample_after(seconds):
        clock.pass_us(seconds * 1e6)
        return sampler.sample()

    return SimpleNamespace(**locals())


def test_a_long_step_is_sampled_faster_for_a_second(rig):
    assert 0.025 <= rig.sample_after(0.19) <= 0.075
    assert rig.sample_after(0.02) == 0.01
    assert rig.sample_after(1.0) >= 0.025


def test_samples_come_more_rarely_as_the_run_ages_up_to_a_limit(rig):
    assert 0.1 <= rig.sample_after(20) <= 0.3
    assert 0.2 <= rig.sample_after(3600) <= 0.6


def test_validation_is_no_long_step(rig):
    rig.ledger.open(VALIDATION)
    assert rig.sample_after(0.5) >= 0.025


def test_rows_hold_locations_by_phase_and_the_step_only_where_it_was_long(rig):
    rig.ledger.open(DATA)
    for seconds in (0.1, 0.1, 0.5):
        rig.sample_after(seconds)
        rig.clock.pass_us(1)
        rig.ledger.cut(ends_step=True)
    rig.sample_after(0.1)
    rig.sampler.write()
    assert [(step, slot, seconds) for step, slot, _, seconds in rig.rows] == [
        (None, "data", 0.2),
        (2, "data", 0.5),
    ]
    assert all(row[2].startswith("test_sampler.py:") for row in rig.rows)
