"""Goodput, restarts, start-up findings, the time left and a kill for memory, on written records."""

import socket
import time

import pytest

from perfkit import read_report
from perfkit.analysis.summary import summarise
from perfkit.analysis.time_left import TimeLeft
from perfkit.core import stages
from perfkit.core.phases import PHASES
from perfkit.runs.reader import read_run
from tests.rigs.processes import run_cli
from tests.rigs.records import write_run

STEP_US = {"forward": 100_000}
SAVING = {**STEP_US, "checkpoint": lambda rank, step: 2e6 * (step % 100 == 99)}
LIGHTNING = {"framework": "lightning"}


def row(where, seconds, stage=None, kind="code", helper=None):
    fields = {"stage": stage, "function": None, "helper": helper}
    return {"kind": kind, "where": where, "seconds": seconds, **fields}


def start(*rows, at_s=0.0):
    return {
        "kind": "start",
        "startup_s": sum(r["seconds"] for r in rows),
        "at_s": at_s,
        "rows": rows,
    }


def attempt(path, at_s, first_step, steps, status=None, environment=LIGHTNING, us=SAVING):
    rows = [
        row("torch", 8, kind="imports"),
        row("a.py:1 in f", 2 * bool(first_step), stages.RESTORING),
    ]
    header = {"setting_names": {"checkpoint_steps": "every_n_train_steps"}}
    options = {"status": status, "environment": environment, "header": header, "us": us}
    write_run(path, first_step=first_step, steps=steps, lines=[start(*rows, at_s=at_s)], **options)
    return read_report(path)


def found(report, cause):
    return [finding for finding in report["findings"] if finding["cause"] == cause]


def test_every_second_of_a_job_that_was_killed_twice_is_accounted_for(tmp_path):
    attempt(tmp_path, 8, 0, 380)  # Until 52.
    attempt(tmp_path, 100, 300, 190)  # Until 121.
    report = attempt(tmp_path, 140, 400, 200, "finished")  # Until 164.
    goodput, finding = report["goodput"], report["findings"][0]
    lost_s = {
        "startup": 24,
        "restoring": 4,
        "repeated_steps": 17,
        "checkpoints": 12,
        "downtime": 47,
    }
    assert {kind: s for kind, s in goodput["lost_s"].items() if s} == pytest.approx(lost_s)
    assert (goodput["share"], goodput["repeated_steps"]) == (pytest.approx(60 / 164), 170)
    assert (finding["cause"], finding["lost_s"]) == ("restarts", pytest.approx(17 + 20 + 47))
    # The root of twice a save of 2 s, times 44.5 s for each failure, in steps of 0.1 s.
    assert finding["action"] == {"setting": "every_n_train_steps", "value": 130}
    assert read_report(tmp_path, 2)["goodput"]["attempts"] == [1, 2]


def test_a_save_is_advised_well_before_the_run_ends(tmp_path):
    us = {**STEP_US, "checkpoint": lambda rank, step: 20e6 * (step % 10 == 9)}
    header = {"last_step": 40, "setting_names": {"checkpoint_steps": "save_steps"}}
    for at_s, first_step, steps, status in ((8, 0, 15, None), (90, 10, 30, "finished")):
        lines = [start(row("torch", 8, kind="imports"), at_s=at_s)]
        options = {"status": status, "environment": LIGHTNING, "header": header, "us": us}
        write_run(tmp_path, first_step=first_step, steps=steps, lines=lines, **options)
    (finding,) = found(read_report(tmp_path), "restarts")
    assert finding["action"] == {"setting": "save_steps", "value": 20}


def test_steps_that_a_checkpoint_has_and_the_record_lost_are_kept(tmp_path):
    attempt(tmp_path, 8, 0, 80, us=STEP_US)
    goodput = attempt(tmp_path, 40, 100, 100, "finished", us=STEP_US)["goodput"]
    assert (goodput["kept_s"], goodput["repeated_steps"]) == (pytest.approx(20), 0)


def test_a_fresh_start_is_a_new_job_after_a_finished_run_and_a_loss_after_a_kill(tmp_path):
    attempt(tmp_path, 8, 0, 90, "finished")
    report = attempt(tmp_path, 1_000, 0, 90)
    assert (report["goodput"]["attempts"], report["findings"]) == ([2], [])
    report = attempt(tmp_path, 1_020, 0, 90, "finished")
    assert (report["goodput"]["attempts"], report["goodput"]["repeated_steps"]) == ([2, 3], 90)
    assert "no checkpoint was seen" in found(report, "restarts")[0]["advice"]


@pytest.mark.parametrize(("status", "first_step"), [("finished", 90), ("failed", 0)])
def test_a_planned_pause_or_a_mended_bug_is_no_restart(tmp_path, status, first_step):
    attempt(tmp_path, 8, 0, 90, status)
    report = attempt(tmp_path, 1_000, first_step, 9, "finished")
    assert report["goodput"]["lost_s"]["downtime"] > 900 and not found(report, "restarts")


def test_a_loop_that_does_not_show_its_step_has_no_count_of_repeated_steps(tmp_path):
    attempt(tmp_path, 8, 0, 90, environment={"framework": "torch"})
    goodput = attempt(tmp_path, 30, 0, 90, "finished", {"framework": "torch"})["goodput"]
    assert (goodput["repeated_steps"], goodput["kept_s"]) == (None, pytest.approx(18))


def test_old_records_give_what_they_can(tmp_path):
    for clock, first_step, status in (("00", 0, None), ("30", 60, "finished")):
        header = {"started": f"2026-01-01T00:00:{clock}+0000"}
        write_run(tmp_path, us=STEP_US, first_step=first_step, status=status, header=header)
    report = read_report(tmp_path)
    assert (report["goodput"]["total_s"], report["goodput"]["repeated_steps"]) == pytest.approx(
        (42.5, 40)
    )
    assert [(each["where"], each["seconds"]) for each in report["startup"]] == [
        ("all of start-up", 2.5)
    ]
    assert "start-up" in report["not_checked"]


def test_earlier_attempts_that_are_damaged_or_too_large_do_not_cost_the_report(tmp_path):
    attempt(tmp_path, 8, 0, 90)
    attempt(tmp_path, 30, 50, 90, "finished")
    (run := read_run(tmp_path)).most_earlier_bytes = 10
    report = summarise(run)
    assert report["goodput"] is None and "too large" in report["notes"][0]
    (tmp_path / "attempt001-rank00000.jsonl").write_text("damaged")
    assert read_report(tmp_path)["goodput"]["attempts"] == [2]


def slow_starts(path, *rows, steps=100, **options):
    lines = options.pop("lines", [start(*rows)])
    return found(
        read_report(write_run(path, us=STEP_US, steps=steps, lines=lines, **options)), "startup"
    )


@pytest.mark.parametrize(
    ("rows", "steps", "is_found"),
    [
        ([row("a.py:1 in f", 5)], 100, True),
        ([row("a.py:1 in f", 5)], 1_000, False),
        ([row("a.py:1 in f", 0.9)], 6, False),
        ([row("torch", 60, kind="imports")], 100, False),
        ([row("outside the script", 60, stages.UNSEEN), row("ours", 60, stages.OWN)], 100, False),
        ([row(f"a.py:{line} in main", 0.8) for line in range(6)], 100, False),
        ([row(f"a.py:{line} in f", 0.8, helper="a.py in f") for line in range(6)], 100, True),
    ],
)
def test_one_place_is_blamed_from_a_second_and_a_share_of_the_job(tmp_path, rows, steps, is_found):
    assert len(slow_starts(tmp_path, *rows, steps=steps)) == is_found


def test_a_job_that_is_still_running_is_judged_by_its_whole_length(tmp_path):
    for last_step, count in ((None, 0), (10_000, 0), (120, 1)):
        header = {"last_step": last_step}
        assert len(slow_starts(tmp_path, row("a.py:1", 5), status=None, header=header)) == count


@pytest.mark.parametrize(("last_waits_s", "count"), [(0.1, 0), (5, 1)])
def test_a_wait_for_another_ranks_imports_is_not_blamed(tmp_path, last_waits_s, count):
    def lines(rank):
        return [start(row("a.py:1 in f", (9, last_waits_s)[rank], stages.PROCESS_GROUP))]

    assert len(slow_starts(tmp_path, ranks=2, lines=lines)) == count


@pytest.mark.parametrize(
    ("slow_steps", "batches", "stage"),
    [((0,), 500, stages.SKIPPING), ((0,), 1, stages.DATA), ((0, 50), 1, None)],
)
def test_a_long_first_fetch_is_blamed_unless_it_recurs(tmp_path, slow_steps, batches, stage):
    us = {**STEP_US, "data": lambda rank, step: 100 + sum(5e6 * (step == s) for s in slow_steps)}
    nodes, rows = [[None, "a.py", 3, "__iter__", "", 0]], [[0, "data", 0, 5, 50]]
    sampled = {"kind": "calls", "first": 0, "nodes": nodes, "rows": rows}
    facts = {"batches": lambda rank, step: 1 + (batches - 1) * (step == 0)}
    report = read_report(write_run(tmp_path, us=us, facts=facts, lines=[sampled]))
    assert [f["evidence"]["stage"] for f in found(report, "startup")] == [stage] * bool(stage)


def test_the_time_left_counts_the_validations_and_checkpoints_to_come(tmp_path):
    us = {**SAVING, "validation": lambda rank, step: 30e6 * (step % 250 == 249)}
    write_run(tmp_path, us=us, steps=420, status=None, header={"last_step": 1_000})
    assert read_report(tmp_path)["eta_s"] == pytest.approx(58 + 6 * 2 + 3 * 30)
    assert "about 2.67 min left" in " ".join(run_cli("report", tmp_path).stdout.split())
    assert read_report(write_run(tmp_path, status=None))["eta_s"] is None


def test_the_live_time_left_is_the_same_by_windows():
    left = TimeLeft(0, 1_000)
    for step in range(50, 401, 50):
        phases_ms = dict.fromkeys(PHASES, 0) | {"forward": 100, "compile": 500 * (step == 50)}
        phases_ms |= {"checkpoint": 40 * (step % 100 == 0), "validation": 600 * (step == 250)}
        seconds = left.after_window(step, 50, phases_ms)
    assert seconds == pytest.approx(60 + 6 * 2 + 3 * 30)


@pytest.mark.parametrize(
    ("nearness", "is_alive", "status", "is_found"),
    [
        ([True], False, None, True),
        ([True], True, None, False),
        ([True, False], False, None, False),
        ([True], False, "finished", False),
    ],
)
def test_a_run_that_was_killed_near_its_limit_says_so(
    tmp_path, nearness, is_alive, status, is_found
):
    sizes = {"step": 99, "used_bytes": 7_900_000_000, "limit_bytes": 8_000_000_000}
    lines = [{"kind": "memory_limit", "is_near": is_near, **sizes} for is_near in nearness]
    process = {"host": socket.gethostname(), "pid": 1 if is_alive else (1 << 31) - 1}
    lines += [start(row("torch", 1, kind="imports"), at_s=time.time())]
    report = read_report(write_run(tmp_path, lines=lines, status=status, environment=process))
    expected = "The run was killed with host memory near its limit: 7.90 GB of 8.00 GB in step 99."
    assert [f["message"][: len(expected)] for f in report["findings"]] == [expected] * is_found
