import io
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.summary import summarise
from perfkit.core.phases import PHASES
from perfkit.core.text import plain_console
from perfkit.render.page import render_page
from perfkit.render.terminal import print_report
from perfkit.render.work import describe_heaviest
from perfkit.runs.reader import read_run
from tests.rigs.calls import calls
from tests.rigs.records import HEALTHY_US, write_run


def printed(path, width=80, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = plain_console(file)
    console.width = width
    print_report(summarise(read_run(path)), console, **options)
    file.seek(0)
    return file.read()


def named(path, name):
    us = {**HEALTHY_US, f"callbacks/{name}": 9_000}
    timer = {"count": 9, "total_s": 1, "min_s": 0, "max_s": 1, "buckets": [-99], "counts": [9]}
    lines = [
        {"kind": "timers", "timers": {name: {"host": timer}}},
        {"kind": "counts", "name": name, "steps": [5], "values": [3], "in_validation": 0},
        {"kind": "note", "message": name},
    ]
    return write_run(path, ranks=2, us=us, device_us=us, lines=lines)


def test_the_rows_add_up_with_the_warm_up_apart(tmp_path):
    us = {"forward": 30_000, "data": 10_000, "compile": lambda rank, step: 1e6 * (step == 0)}
    table = printed(write_run(tmp_path, us=us)).split("\n\n")[2]
    assert [line.replace("=", "").split() for line in table.splitlines()[1:]] == [
        ["forward", "30.00", "2.97", "59.4%"],
        ["data", "10.00", "0.99", "19.8%"],
        ["warm-up", "(1", "step)", "1.04", "20.8%"],
        ["total", "40.00", "5.00", "100.0%"],
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("width", [60, 80, 200])
def test_long_names_fold_and_no_figure_is_cut(tmp_path, width, encoding):
    out = printed(named(tmp_path / "é模", "模型é" + "Long" * 40), width, encoding)
    *lines, folder = out.splitlines()
    assert max(map(cell_len, lines)) <= width
    assert not any(line.endswith(" ") for line in lines)
    assert re.search(r"callbacks +9\.00 +9\.00 +0\.90 +21\.\d%", out)
    assert folder.startswith(f"Run folder: {tmp_path}")
    assert ("模型" if encoding == "utf-8" else r"\u6a21\u578b") in out


def test_escape_codes_and_markup_in_names_stay_text(tmp_path):
    out = printed(named(tmp_path, "\x1b[2J[red]:x:\r"), width=200)
    assert "\x1b" not in out
    assert out.count(r"\x1b[2J[red]:x:\r") == 5  # Finding, table, counter, timer and note.


def test_with_no_finding_the_report_says_what_takes_the_time_and_what_was_not_checked(tmp_path):
    out = printed(write_run(tmp_path, ranks=3), width=300)
    assert "No known cause of slowness was found. After warm-up, time goes to backward (6" in out
    assert "its FLOPs were not counted" in out and "healthy" not in out
    assert re.search(r"Not checked: .*operator counts.*\nNext: .*perfkit analyze", out)


@pytest.mark.parametrize(("recomputed_flops", "is_named"), [(30, True), (5, False)])
def test_with_no_finding_costly_recomputation_is_named(tmp_path, recomputed_flops, is_named):
    flops = {"linear_flops": 100, "attention_flops": 0, "recomputed_flops": recomputed_flops}
    line = {"kind": "inspection", "step": 7, "operators": 9, "flops_by_dtype": {}, **flops}
    out = printed(write_run(tmp_path, lines=[line]), width=300)
    assert (f"checkpointing adds {recomputed_flops}% to the model's FLOPs" in out) == is_named


def test_with_no_finding_a_long_warm_up_is_named(tmp_path):
    us = {"forward": 40_000, "compile": lambda rank, step: 36e6 * (step == 0)}
    out = printed(write_run(tmp_path, us=us), width=300)
    assert (
        "forward (100%)" in out and "warm-up was 90% of the run, and compiling took 36.0 s" in out
    )


@pytest.mark.parametrize("slow_us", [{}, {"callbacks/Slow": 15_000}])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_wait_for_workers_first_batches_is_named(tmp_path, slow_us, workers):
    us = HEALTHY_US | slow_us | {"data": lambda rank, step: 5e6 * (step == 0) + 1e6 * (step == 1)}
    path = write_run(tmp_path, us=us, lines=[{"kind": "loader", "num_workers": workers}])
    out = " ".join(printed(path).split())
    named = "the loader workers' start and first batches"
    assert f"s: {named if workers else 'data'} 6.00 s" in out
    assert (f"6.00 s of it went to {named}" in out) == (workers and not slow_us)


def test_no_finding_means_little_unless_the_whole_run_was_seen(tmp_path):
    write_run(tmp_path, ranks=3)
    (tmp_path / "attempt001-rank00001.jsonl").unlink()
    assert "the cause may be elsewhere" in printed(tmp_path, width=300)
    assert "Too few steps" in printed(write_run(tmp_path, steps=3))
    out = printed(write_run(tmp_path, steps=0))
    assert "No steps were recorded" in out
    assert not re.search(r"nan|0\.00|No known cause", out)


def test_hot_lines_stand_under_their_phases_with_shares_of_the_same_total(tmp_path):
    line = calls(
        ("forward", 1, "a.py:1 in \x1b[2J[red]"),
        ("forward", 3, "a.py:2 in step > os.stat"),
        ("backward", 1, "a.py:3 in step"),
    )
    us = {"forward": 40_000, "backward": 60_000}
    out = printed(write_run(tmp_path, us=us, lines=[line]))
    assert "of the run is in" not in out
    alone = write_run(tmp_path, us=us, lines=[calls(("forward", 1, "a.py:1 in f"))])
    assert "40% of the run is in a.py:1 in f itself." in printed(alone)
    assert out.split("\n\n")[3].splitlines() == [
        "hot lines  share",
        "backward     60%  a.py:3 in step",
        "forward      30%  a.py:2 in step > os.stat",
        r"             10%  a.py:1 in \x1b[2J[red]",
    ]


@pytest.mark.parametrize(
    ("by", "shares", "expected"),
    [
        ("time_share", (0.87, 0.129, 0.001), "a 87%, b 13% of forward and backward"),
        ("flops_share", (1.0, 0.0, None), "a 100% of the FLOPs"),
        ("flops_share", (None, None, None), ""),
    ],
)
def test_a_module_with_no_share_is_not_among_the_heaviest(by, shares, expected):
    modules = [
        {"name": name, "type": "Linear", "time_share": None, "flops_share": None, by: share}
        for name, share in zip("abc", shares, strict=True)
    ]
    assert describe_heaviest({"model": {"heaviest_modules": modules}}) == expected


def usual_run(path, ranks, slow_us):
    us = dict.fromkeys(PHASES, 500) | HEALTHY_US | slow_us
    del us["wait"], us["comm"], us["compile"]
    us["other"] = lambda rank, step: 2e6 * (step == 0) + 9e4 * (step == 500)
    hot = [(phase, 3, f"train.py:{n} in f") for phase in ("backward", "forward") for n in range(3)]
    memory = {"kind": "memory", "steps": [5, 900], "bytes": {"host": [5 * 10**8] * 2}}
    peak = {"kind": "host_peak", "bytes": 987 * 10**6, "is_lower_bound": False}
    return write_run(path, ranks=ranks, steps=1_000, us=us, lines=[calls(*hot), memory, peak])


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("slow_us", [{}, {"data": 15_000}, {"data": 15_000, "checkpoint": 9_000}])
def test_a_usual_report_fits_a_screen_and_leads_with_the_answer(tmp_path, ranks, slow_us):
    out = printed(usual_run(tmp_path, ranks, slow_us))
    lines = out.splitlines()
    assert len(re.findall(r"^\d\. ", out, re.M)) == len(slow_us)
    assert lines[2].startswith("1. " if slow_us else "No known cause")
    assert len([*lines, "HTML report"]) <= 30
    assert re.search(r"^backward +\d+%  train", out, re.M) and "samples/s" in out


def test_what_does_not_fit_is_in_the_full_report_and_on_the_page(tmp_path):
    path = usual_run(tmp_path, 1, {"data": 15_000, "checkpoint": 9_000})
    short, full = printed(path), printed(path, full=True)
    times = StepTimes(read_run(path))
    page = render_page(summarise(times.run, times), times).decode()
    for left_out in ("987 MB host", "1.00M parameters", "train.py:0 in f", "callbacks", "2.50 s"):
        assert short.count(left_out) < full.count(left_out) and left_out in page
    assert "--full" in short and "--full" not in full


def test_a_phase_that_a_finding_is_about_keeps_its_row(tmp_path):
    us = dict.fromkeys(("forward", "backward", "validation", "other"), 20_000)
    us |= {"forward": 60_000, "gc": 12_000, "h2d": 3_000, "logging": 3_000}
    out = printed(write_run(tmp_path, us=us))
    assert re.search(r"^gc +12\.00.*\n2 smaller phases +6\.00", out, re.M)


def test_a_validation_in_a_step_that_is_left_out_is_not_taken_for_our_cost(tmp_path):
    us = {"forward": 30_000, "validation": lambda rank, step: 1e6 * (step == 7)}
    facts = {"left_out": lambda rank, step: step == 7, "validating_us": us["validation"]}
    table = printed(write_run(tmp_path, us=us, facts=facts))
    rows = [line.split()[-3:] for line in table.splitlines()]
    assert rows[rows.index(["step)", "1.03", "25.8%"]) + 1] == ["validation", "1.00", "25.0%"]


@pytest.mark.parametrize(("height", "times"), [(15, 2), (60, 1)])
def test_a_short_terminal_gets_the_top_finding_again(tmp_path, height, times):
    console = Console(file=io.StringIO(), force_terminal=True, width=80, height=height)
    run = write_run(tmp_path, us={**HEALTHY_US, "data": 30_000})
    print_report(summarise(read_run(run)), console)
    assert console.file.getvalue().count("The run waits") == times
