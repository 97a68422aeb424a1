import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from perfkit.cli import main
from tests.rigs.processes import ROOT, child_env, run_python
from tests.rigs.records import HEALTHY_US, write_run


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["perfkit", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_each_attempt_gets_its_own_page_and_json_stays_json(cli, tmp_path):
    write_run(tmp_path, steps=30)
    write_run(tmp_path, steps=40)
    code, out, _ = cli("report", tmp_path, "--html", "--attempt", 1)
    assert (code, out.splitlines()[-1]) == (0, f"HTML report: {tmp_path}/attempt001-report.html")
    code, out, err = cli("report", tmp_path, "--html", "--json")
    assert (code, json.loads(out)["steps"]) == (0, 40)
    assert "attempt002-report.html" in err
    assert "30 steps in" in (tmp_path / "attempt001-report.html").read_text()
    assert "40 steps in" in (tmp_path / "attempt002-report.html").read_text()


def test_the_full_report_has_the_rows_that_do_not_bear_on_the_run(cli, tmp_path):
    write_run(tmp_path, us={**HEALTHY_US, "data": 30_000})
    assert "parameters" not in cli("report", tmp_path)[1]
    assert "1.00M parameters" in cli("report", tmp_path, "--full")[1]


def test_the_page_sums_up_traces_and_names_those_that_are_gone(cli, tmp_path):
    def window(rank):
        where = {"path": f"rank{rank}.json", "status": "captured", "first_step": 5, "steps": 1}
        return [{"kind": "trace", "window": 1, "start": 5, "end": 6, **where}]

    write_run(tmp_path, ranks=2, lines=window)
    event = {
        "ph": "X",
        "cat": "cpu_op",
        "name": "aten::<mm>",
        "ts": 0,
        "dur": 2500,
        "pid": 1,
        "tid": 1,
    }
    (tmp_path / "rank0.json").write_text(json.dumps({"traceEvents": [event]}))
    assert cli("report", tmp_path, "--output", tmp_path / "new" / "page.html")[0] == 0
    page = (tmp_path / "new" / "page.html").read_text()
    assert re.search(r"aten::&lt;mm&gt;</td>.*>2\.50<", page)
    assert re.search(r"Not summarised: .*rank1\.json", page)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("report nowhere", "does not exist"),
        ("report run --attempt 4", "no attempt 4"),
        ("report run --output run", "is a folder"),
        ("report run --output run/attempt001-rank00000.jsonl", "name of a record"),
        ("report run --output run/attempt001-rank00000.jsonl/page.html", "cannot write"),
        ("report run/attempt001-rank00000.jsonl --follow", "is a file"),
        ("compare run nowhere", "does not exist"),
        ("compare run", "no attempt before 1"),
        ("compare run run --max-slowdown nan", "percentage"),
        ("compare run run --max-slowdown -1", "percentage"),
        ("compare run empty --max-slowdown 5", "no timed steps"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run")
    write_run(tmp_path / "empty", steps=0)
    code, _, err = cli(*args.split())
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err


def test_the_gate_on_attempts_of_one_folder(cli, tmp_path):
    write_run(tmp_path)
    write_run(tmp_path, us={**HEALTHY_US, "data": 8_000}, environment={"precision": "bf16"})
    code, out, _ = cli("compare", tmp_path, "--max-slowdown", 10)
    assert code == 1
    assert re.search(r"data +0\.20 +8\.00 +\+7\.80", out)
    assert re.search("precision +none +bf16", out)
    assert "Failed" in out
    backwards = "--attempt-a", 2, "--attempt-b", 1
    code, out, _ = cli("compare", tmp_path, tmp_path, *backwards, "--max-slowdown", 10, "--json")
    assert (code, json.loads(out)["gate"]["passed"]) == (0, True)


def test_the_docs_name_every_key(cli, tmp_path):
    docs = (ROOT / "docs" / "reference" / "json.md").read_text()
    real = Path(__file__).parents[1] / "runs" / "format1"
    report = json.loads(cli("report", real, "--json")[1])
    comparison = json.loads(cli("compare", real, real, "--json", "--max-slowdown", 0)[1])
    rank = report["ranks"][0]
    objects = [report, rank, rank["timers"]["model"], report["findings"][0], report["traces"][0]]
    objects += [report["throughput"], report["dataloader"], comparison, comparison["a"]]
    objects += [comparison["gate"], comparison["phases"][0]]
    assert [key for fields in objects for key in fields if f"`{key}`" not in docs] == []


def test_no_form_of_the_report_imports_torch(tmp_path):
    script = (
        "import atexit, sys; from perfkit.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    done = run_python("-c", script, "report", write_run(tmp_path), "--html", "--follow")
    assert done.stdout.endswith("report.html\nFalse\n")


@pytest.fixture
def following(tmp_path):
    children = []

    def start(*args, stdout=subprocess.PIPE):
        command = [sys.executable, "-m", "perfkit", "report", tmp_path / "run", "--follow", *args]
        children.append(
            subprocess.Popen(
                command,
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                env=child_env(TERM="xterm", COLUMNS=100, LINES=40),
                # A shell's background job ignores Ctrl-C, and its children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


def test_follow_with_json_prints_a_report_a_line_until_the_run_ends(following, tmp_path):
    child = following("--json")
    assert child.stderr.readline().startswith("Waiting:")
    write_run(tmp_path / "run", attempt=1, steps=50, status=None)
    assert json.loads(child.stdout.readline())["status"] == "incomplete"
    write_run(tmp_path / "run", attempt=1, steps=80)
    last = json.loads(child.stdout.readlines()[-1])
    assert (child.wait(60), last["status"], last["steps"]) == (0, "finished", 80)


def test_follow_into_a_log_writes_plain_lines_and_then_the_report(following, tmp_path):
    write_run(tmp_path / "run", status=None)
    child = following()
    assert child.stdout.readline().startswith("perfkit: still running")
    write_run(tmp_path / "run", attempt=1)
    rest = child.stdout.read()
    assert (child.wait(60), rest.count("ms a step"), "\x1b" in rest) == (0, 1, False)


def test_ctrl_c_gives_the_terminal_back_and_leaves_the_last_report(following, tmp_path):
    def read_until(words):
        seen = b""
        while words not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 65536)
        return seen

    write_run(tmp_path / "run", status=None)
    ours, theirs = pty.openpty()
    try:
        child = following(stdout=theirs)
        read_until(b"Updated")
        child.send_signal(signal.SIGINT)
        after_the_live_view = read_until(b"Run folder").partition(b"\x1b[?1049l")[2]
        assert b"backward" in after_the_live_view
        assert (child.wait(60), child.stderr.read()) == (0, "")
    finally:
        os.close(ours)
        os.close(theirs)
