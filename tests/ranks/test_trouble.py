"""Hangs and deaths in real processes. The watchdog's timing is tested on an injected clock."""

import contextlib
import signal
from pathlib import Path

import pytest

from perfkit import PerfKitError
from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.rigs.ranks import Ranks, wait_for

SCRIPT = Path(__file__).with_name("troubled.py")


def report(folder):
    return summarise(read_run(folder / "run"))


def hang_with_a_culprit(folder):
    with contextlib.suppress(PerfKitError):
        findings = report(folder)["findings"]
        if findings and findings[0]["cause"] == "hang" and findings[0]["ranks"]:
            return findings[0]


def test_a_hang_is_reported_live_with_rank_and_line_until_it_ends(tmp_path):
    lines = SCRIPT.read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "The line that hangs" in text)
    with Ranks(2, SCRIPT, "hang", "run", folder=tmp_path) as ranks:
        finding = wait_for(lambda: hang_with_a_culprit(tmp_path))
        assert finding["ranks"] == [1]
        assert finding["where"] in [
            f"troubled.py:{n} in block_until_told" for n in (line - 1, line)
        ]
        assert "rank 0 waits for rank 1 in an all-reduce" in finding["message"]
        assert ranks.wait(0) == [None, None]
        stuck = read_run(tmp_path / "run").ranks[1].lines.get("stuck", [])
        first = next(line for line in stuck if "stacks" in line)
        assert first["idle_s"] < 2 * 2
        assert "block_until_told" in first["stacks"]["MainThread"][0]
        (tmp_path / "go").touch()
        assert ranks.wait() == [0, 0]
        assert ranks.output(1).count("rank 1 has made no progress in forward") == 1
    after = report(tmp_path)
    assert after["status"] == "finished"
    assert "hang" not in [finding["cause"] for finding in after["findings"]]


def test_a_rank_that_went_silent_is_named(tmp_path):
    with Ranks(2, SCRIPT, "freeze", "run", folder=tmp_path) as ranks:
        finding = wait_for(lambda: hang_with_a_culprit(tmp_path))
        assert finding["ranks"] == [1] and "went silent" in finding["message"]
        ranks.processes[1].send_signal(signal.SIGCONT)
        assert ranks.wait() == [0, 0]


def test_a_rank_that_ran_out_of_data_is_named(tmp_path):
    with Ranks(2, SCRIPT, "out_of_data", "run", folder=tmp_path):
        finding = wait_for(lambda: hang_with_a_culprit(tmp_path))
    assert finding["ranks"] == [1]
    assert "ran out of data after 10 steps" in finding["message"]


@pytest.mark.parametrize(
    ("kind", "status", "steps"),
    [("uneven", "finished", 12), ("raise", "failed", 6), ("kill", "failed", 6)],
)
def test_a_job_ends_as_it_does_without_perfkit(tmp_path, kind, status, steps):
    def ending(folder):
        for _ in range(3):  # Even without perfkit, a rank now and then aborts as it exits.
            with Ranks(2, SCRIPT, kind, folder, folder=tmp_path) as ranks:
                codes, output = ranks.wait(), ranks.output()
            assert "PerfKitWarning" not in output
            if -signal.SIGABRT not in codes:
                break
        return codes, output.count("trained\n")

    endings = ending("off"), ending("run")
    assert endings[1] == endings[0] and None not in endings[0][0]
    assert (report(tmp_path)["status"], report(tmp_path)["steps"]) == (status, steps)
    if kind == "kill":  # The last two windows may be lost, but not one that is a second old.
        assert report(tmp_path)["ranks"][1]["steps"] >= 6 - 2 * 2
