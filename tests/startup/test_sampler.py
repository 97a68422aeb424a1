"""Start-up's rows and complaints, on an injected clock, and what a stack is taken for."""

import sys
import time

import pytest

from perfkit.core import locations, stages
from perfkit.startup import watch
from perfkit.startup.places import OUTSIDE, Place, never_trains, place_of
from perfkit.startup.rows import as_rows
from perfkit.startup.sampler import StartupSampler

LOAD = Place("code", "a.py:3 in load", stages.DATA, None, ("/x/a.py", "load"))
TORCH = Place("imports", "torch")


def sampled(moments, hang_after_s=300):
    times = iter([0, *(at_s for at_s, _ in moments)])
    sampler = StartupSampler(lambda: True, hang_after_s, {}, lambda: next(times))
    for _, place in moments:
        sampler.add(place)
    return sampler.seconds


def stack(*frames):
    """Outermost first, as "file:function". A file with a folder is a library's."""
    positions = []
    for frame in reversed(frames):
        file, _, function = frame.partition(":")
        path = f"/env/site-packages/{file}" if "/" in file else file
        code = stack.__code__.replace(co_filename=path, co_name=function)
        if sys.version_info >= (3, 11):
            code = code.replace(co_qualname=function)
        positions.append((code, 0, 7))
    return positions


def test_a_sample_that_the_gil_delayed_stands_for_all_of_the_delay():
    assert sampled([(0.02, TORCH), (3.02, LOAD), (3.04, TORCH)]) == pytest.approx(
        {TORCH: 0.04, LOAD: 3.0}
    )


@pytest.mark.parametrize("whole_s", [9.999, 5.2, 4.9])
def test_the_rows_add_up_however_much_was_watched(whole_s):
    tiny = {Place("code", f"a.py:{line} in f"): 0.001 for line in range(100)}
    rows = as_rows({TORCH: 2, LOAD: 3} | tiny, whole_s, "the rest", running=[])
    assert sum(row["seconds"] for row in rows) == pytest.approx(whole_s, abs=1e-9)
    by_place = {row["where"]: row for row in rows}
    assert by_place.keys() - {"the rest"} == {"torch", LOAD.where, "other lines"}
    assert by_place[LOAD.where]["helper"] == "a.py in load"


def test_a_function_that_training_runs_inside_is_no_helper():
    (row,) = as_rows({LOAD: 3}, 3, "the rest", running=[LOAD.inside])
    assert row["helper"] is None


def test_only_a_long_stay_in_one_place_is_complained_of_and_only_once(capsys):
    sampled([(at_s, (LOAD, TORCH)[at_s % 2]) for at_s in range(1, 50)], hang_after_s=5)
    sampled([(at_s, OUTSIDE) for at_s in range(1, 50)], hang_after_s=5)
    assert capsys.readouterr().err == ""
    sampled([(at_s, LOAD) for at_s in range(1, 50)], hang_after_s=5)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("has been at a.py:3 in load (data preparation) for 5 s.")


IMPORT = "<frozen importlib._bootstrap>:_find_and_load"
FIT = ("a.py:main", "lightning/pytorch/trainer/trainer.py:fit")


@pytest.mark.parametrize(
    ("frames", "where", "stage"),
    [
        (
            ("a.py:<module>", IMPORT, "big/x.py:<module>", IMPORT, "torch/y.py:<module>"),
            "big",
            None,
        ),
        (
            ("a.py:f", "transformers/modeling_utils.py:g", IMPORT, "peft/x.py:<module>"),
            "peft",
            None,
        ),
        (("a.py:<module>", IMPORT, "b.py:<module>", "pandas/io.py:read"), "b.py:7", stages.DATA),
        (("a.py:f", "a.py:<listcomp>"), "a.py:7 in f", None),
        ((*FIT, "lightning/t.py:_run_sanity_check", "b.py:step"), "b.py:7", stages.SANITY_CHECK),
        ((*FIT, "lightning/t.py:restore_training_state"), "a.py:7", stages.RESTORING),
        ((*FIT, "torch/distributed/rendezvous.py:f"), "a.py:7", stages.PROCESS_GROUP),
        (("a.py:f", "transformers/modeling_utils.py:from_pretrained"), "a.py:7", stages.MODEL),
        (("ipykernel/kernelapp.py:start",), OUTSIDE.where, stages.UNSEEN),
    ],
)
def test_what_a_stack_is_taken_for(frames, where, stage):
    place = place_of(stack(*frames))
    assert place.where.startswith(where) and place.stage == stage
    assert place.kind == ("imports" if where in ("big", "peft") else "code")


def test_a_launcher_and_a_worker_are_told_from_a_process_that_imports_them():
    assert never_trains(stack("torchrun:<module>", "torch/distributed/launcher/api.py:__call__"))
    assert never_trains(stack("torch/utils/data/_utils/worker.py:_worker_loop"))
    assert not never_trains(stack("a.py:<module>", "torch/utils/data/_utils/worker.py:<module>"))


def test_the_watch_ends_when_its_callback_is_dropped(monkeypatch):
    class Callback:
        pass

    def is_sampling():
        frames = (f for top in sys._current_frames().values() for f in locations.frames(top))
        return any(frame.f_code is StartupSampler._run.__code__ for frame in frames)

    def becomes(wanted):
        deadline_s = time.monotonic() + 30
        while is_sampling() != wanted and time.monotonic() < deadline_s:
            time.sleep(0.01)
        return is_sampling() == wanted

    watch.stop()
    monkeypatch.setattr(watch, "_owners", type(watch._owners)())
    watch.expect_training(callback := Callback(), 300)
    assert becomes(True)
    del callback
    assert becomes(False)
