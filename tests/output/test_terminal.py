import io
import re

import pytest
from rich.cells import cell_len

from perfkit.analysis.summary import summarise
from perfkit.output.terminal import print_report
from perfkit.runs.reader import read_run
from perfkit.text import plain_console
from tests.rigs.records import HEALTHY_US, write_run


def printed(path, width=80, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = plain_console(file)
    console.width = width
    print_report(summarise(read_run(path)), console)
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


def test_a_run_is_called_healthy_only_if_it_was_all_seen(tmp_path):
    assert "looks healthy" in printed(write_run(tmp_path, ranks=3))
    (tmp_path / "attempt001-rank00001.jsonl").unlink()
    assert "looks healthy" not in printed(tmp_path)
    assert "Too few steps" in printed(write_run(tmp_path, steps=3))
    out = printed(write_run(tmp_path, steps=0))
    assert "No steps were recorded" in out
    assert not re.search(r"nan|0\.00|looks healthy", out)
