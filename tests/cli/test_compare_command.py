import json
import re
import sys

import pytest

from perfkit.cli import main
from tests.rigs.records import noisy, write_run

SETUP = {"kind": "setup", "activation_checkpointing": False, "trainable_parameters": 1000}


@pytest.fixture
def compare(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["perfkit", "compare", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return json.loads(out) if "--json" in args else " ".join((out + err).split())

    return call


def sides(result):
    return [(result[side]["path"].rpartition("/")[2], result[side]["attempt"]) for side in "ab"]


@pytest.mark.parametrize("folder", ["runs", "runs/", "file://{}/runs"])
def test_a_folder_of_runs_gives_the_two_that_began_last(compare, tmp_path, folder):
    began = {"zero": "08:00:00+0000", "before": "11:00:00+0200", "after": "10:00:00+0000"}
    for name, time in began.items():
        write_run(tmp_path / "runs" / name, header={"started": f"2026-01-01T{time}"})
    (tmp_path / "runs/zz-plots").mkdir()
    assert sides(compare(folder.format(tmp_path), "--json")) == [("before", 1), ("after", 1)]


def test_runs_of_one_second_go_by_name_and_attempts_can_still_be_chosen(compare, tmp_path):
    for name in "abcc":
        write_run(tmp_path / "runs" / name)
    assert sides(compare("runs", "--json")) == [("b", 1), ("c", 2)]
    assert sides(compare("runs", "--attempt-a", 1, "--json")) == [("c", 1), ("c", 2)]
    assert sides(compare("runs/c", "--json")) == [("c", 1), ("c", 2)]


def test_a_folder_of_one_run_says_what_is_missing(compare, tmp_path):
    write_run(tmp_path / "runs/a")
    assert "name a second run" in compare("runs", code=2)


def test_a_gate_does_not_pass_on_older_runs_when_the_last_left_nothing(compare, tmp_path):
    for name in "abc":
        write_run(tmp_path / "runs" / name)
    (tmp_path / "runs/c/attempt001-rank00000.jsonl").write_text("")
    assert "runs/c" in compare("runs", "--max-slowdown", 5, code=2)


def test_the_set_up_differs_in_plain_words(compare, tmp_path):
    write_run(tmp_path / "a", lines=[SETUP])
    changed = {"activation_checkpointing": True, "debug_modes": ["[red]x"]}
    changed["unused_gradients"] = {"module": "teacher", "parameters": 9, "share": 0.01}
    write_run(tmp_path / "b", lines=[SETUP | changed], environment={"precision": "bf16"})
    out = compare("a", "b")
    assert "activation checkpointing off on" in out
    assert "debug modes none [red]x" in out and "teacher" not in out
    assert (out.count("precision"), "trainable" in out, "same" in out) == (1, False, False)
    row = {"name": "setup.activation_checkpointing", "a": False, "b": True}
    assert row in compare("a", "b", "--json")["environment"]


def test_a_set_up_that_only_one_run_recorded_is_no_difference(compare, tmp_path):
    write_run(tmp_path / "old")
    write_run(tmp_path / "new", lines=[SETUP])
    for a, b, name in [("old", "new", "A"), ("new", "old", "B")]:
        result = compare(a, b, "--json")
        assert result["environment"] == []
        assert result["notes"][0].startswith(f"{name} did not record its set-up")


def test_a_shortage_of_cores_warns_and_leaves_the_gate_alone(compare, tmp_path):
    def load(queued_s):
        return [{"kind": "load", "seconds": 3.0, "host_available_bytes": 1, "queued_s": queued_s}]

    write_run(tmp_path / "free", lines=load(0.03))
    write_run(tmp_path / "crowded", lines=load(1.2))
    out = compare("free", "crowded", "--max-slowdown", 1)
    assert "B was short of cores: a training thread waited for a core 40%" in out
    assert (out.count("short of cores"), "Passed" in out) == (1, True)
    assert compare("crowded", "free", "--json")["warnings"][0].startswith("A was short")


def test_without_a_reading_more_threads_than_cores_warn(compare, tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", environment={"threads": 64})
    (warning,) = compare("a", "b", "--json")["warnings"]
    assert "64 threads competes for 16 cores" in warning


def test_the_gate_judges_the_change_and_not_its_interval(compare, tmp_path):
    write_run(tmp_path / "a", us={"forward": noisy(10_000, 0.15)})
    write_run(tmp_path / "b", us={"forward": noisy(12_000, 0.15)})
    change = compare("a", "b", "--json")["change_percent"]
    for limit, code in [(change - 0.1, 1), (change + 0.1, 0)]:
        out = compare("a", "b", "--max-slowdown", limit, code=code)
        assert re.search(r"95% interval: \+[\d.]+% to \+[\d.]+%, which holds the limit", out)
    assert "noise may" not in compare("a", "b", "--max-slowdown", 0, code=1)
    assert "the change may be noise" in compare("a", "a")
